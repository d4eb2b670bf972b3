import pytest
import torch
from helpers import SMALL_FLAGS, tensors_of
from hypothesis import given, settings
from hypothesis import strategies as st

from cosmos3.quant import gptq
from cosmos3.quant.formats import Format
from cosmos3.quant.registry import LINEARS

formats = pytest.mark.parametrize("fmt", [Format.FP8, Format.NVFP4])


def case(fmt, seed, width):
    """A weight, its plain packing, and inputs whose channels are correlated."""
    rng = torch.Generator().manual_seed(seed)
    weight, x, mixing = (torch.randn(shape, generator=rng) for shape in ((24, width), (300, 12), (12, width)))
    return weight, LINEARS[fmt].pack(weight, torch.ones(())), x @ mixing + torch.randn(300, width, generator=rng)


def decoded(fmt, packed):
    linear = LINEARS[fmt](1, 1)
    for name, tensor in packed.items():
        setattr(linear, name, tensor)
    return linear.decode(slice(None), torch.float32)


@formats
def test_each_span_is_rounded_as_modelopt_rounds_it(fmt, monkeypatch):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor
    from modelopt.torch.quantization.utils.calib_utils import compute_hessian_inverse, gptq_blockwise_update

    monkeypatch.setattr(gptq, "MAX_SPAN", 40)
    weight, packed, x = case(fmt, 0, 96)
    ours = decoded(fmt, packed | {"weight": LINEARS[fmt].export(weight, torch.ones(()), gptq.gram(x))["weight"]})
    if fmt is Format.FP8:
        steps = packed["weight_scale"].expand_as(weight)
    else:
        steps = (packed["weight_scale"].float() * packed["weight_scale_2"]).repeat_interleave(16, 1)

    def nearest(scaled):
        if fmt is Format.FP8:
            return scaled.clamp(-448, 448).to(torch.float8_e4m3fn).float()
        return NVFP4QTensor.get_e2m1_values("cpu")[NVFP4QTensor._cast_fp4(scaled).long()]

    for span in torch.arange(96).split(32):
        order = span[x[:, span].square().sum(0).argsort(descending=True)]
        theirs, step = weight[:, order], steps[:, order]
        inverse = compute_hessian_inverse(x[:, order].T @ x[:, order], theirs, 0.01)
        gptq_blockwise_update(theirs, inverse, 16, lambda w, step=step: nearest(w / step) * step)
        torch.testing.assert_close(ours[:, order], theirs)


@formats
@settings(max_examples=10)
@given(seed=st.integers(0, 2**16), width=st.sampled_from([48, 128, 528]))
def test_the_outputs_come_closer_than_by_plain_rounding(fmt, seed, width):
    weight, packed, x = case(fmt, seed, width)
    fitted = packed | {"weight": LINEARS[fmt].export(weight, torch.ones(()), gptq.gram(x))["weight"]}
    plain, closer = ((x @ (decoded(fmt, tensors) - weight).T).norm() for tensors in (packed, fitted))
    assert closer < 0.9 * plain


@formats
def test_inputs_of_zeros_give_plain_rounding(fmt):
    weight, packed, x = case(fmt, 0, 64)
    fitted = packed | {"weight": LINEARS[fmt].export(weight, torch.ones(()), gptq.gram(0 * x))["weight"]}
    assert torch.equal(decoded(fmt, fitted), decoded(fmt, packed))


@formats
def test_the_flag_changes_only_the_generators_codes(checkpoints, cli, tmp_path, fmt):
    command = ("quantize", checkpoints() / "dense", "--format", fmt.value, *SMALL_FLAGS)
    assert (cli(*command, "plain").code, cli(*command, "--gptq", "fitted").code) == (0, 0)
    plain, fitted = tensors_of(tmp_path / "plain"), tensors_of(tmp_path / "fitted")
    assert {key: (t.dtype, t.shape) for key, t in plain.items()} == {k: (t.dtype, t.shape) for k, t in fitted.items()}
    changed = {key for key in plain if not torch.equal(plain[key].float(), fitted[key].float())}
    linears = {key.replace("input_scale", "weight") for key in plain if key.endswith(".input_scale")}
    assert changed == {key for key in linears if "add_" in key or "moe_gen" in key}


def test_int8_refuses_it(cli):
    finished = cli("quantize", "tiny-world", "out", "--format", "int8", "--gptq")
    assert (finished.code, "--gptq works with fp8 and nvfp4" in finished.err) == (2, True)

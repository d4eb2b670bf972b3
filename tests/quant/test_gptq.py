"""The rounding itself. `test_quantize_fitted.py` has the command."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cosmos3.quant import gptq, nvfp4, torch_ops
from cosmos3.quant.formats import Format
from cosmos3.quant.registry import LINEARS
from cosmos3.quant.smoothing import smoothed_norm

formats = pytest.mark.parametrize("fmt", [Format.FP8, Format.NVFP4])
seeds = st.integers(0, 2**16)
ONE = torch.ones(())


def case(seed, width, rows=300):
    """A weight, and inputs whose channels are correlated and differ in size."""
    rng = torch.Generator().manual_seed(seed)
    weight, x, mixing = (torch.randn(shape, generator=rng) for shape in ((24, width), (rows, 12), (12, width)))
    return weight, (x @ mixing + torch.randn(rows, width, generator=rng)) * torch.randn(width, generator=rng).exp()


def hessian_of(x):
    return gptq.Hessian.of(gptq.damped(x.T @ x, len(x)))


def rounded(fmt, weight, hessian=None):
    linear = LINEARS[fmt](*weight.shape[::-1])
    linear.load_state_dict(LINEARS[fmt].export(weight, ONE, hessian), strict=False)
    return linear.decode(slice(None), torch.float32)


def error(x, weight, other):
    return (x @ (other - weight).T).norm()


@formats
def test_under_the_scales_that_it_chose_it_rounds_as_modelopt_does(fmt):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor
    from modelopt.torch.quantization.utils.calib_utils import compute_hessian_inverse, gptq_blockwise_update

    weight, x = case(0, 96)
    hessian = hessian_of(x)
    order, stored = hessian.order, LINEARS[fmt].export(weight, ONE, hessian)
    if fmt is Format.FP8:
        steps = stored["weight_scale"]
    else:
        steps = (stored["weight_scale"].float() * stored["weight_scale_2"]).repeat_interleave(16, 1)[:, order]

    def nearest(scaled):
        if fmt is Format.FP8:
            return scaled.clamp(-448, 448).to(torch.float8_e4m3fn).float()
        return NVFP4QTensor.get_e2m1_values("cpu")[NVFP4QTensor._cast_fp4(scaled).long()]

    theirs = weight[:, order]
    inverse = compute_hessian_inverse(gptq.damped(x.T @ x, len(x))[order][:, order], theirs, 0.0)
    gptq_blockwise_update(theirs, inverse, 16, lambda w: nearest(w / steps) * steps)
    torch.testing.assert_close(rounded(fmt, weight, hessian)[:, order], theirs)


@formats
@settings(max_examples=10)
@given(seed=seeds, width=st.sampled_from([48, 128]))
def test_unseen_inputs_come_out_closer_than_by_plain_rounding(fmt, seed, width):
    weight, x = case(seed, width, 600)
    fitted = rounded(fmt, weight, hessian_of(x[:300]))
    assert error(x[300:], weight, fitted) < 0.8 * error(x[300:], weight, rounded(fmt, weight))


def test_the_search_for_scales_gains_and_more_so_when_weighted(monkeypatch):
    weight, x = case(0, 128)
    weighted, alike = (rounded(Format.NVFP4, weight, hessian_of(inputs)) for inputs in (x, torch.eye(128)))
    monkeypatch.setattr(nvfp4, "SCALE_OFFSETS", [0])
    assert error(x, weight, weighted) < 0.8 * error(x, weight, rounded(Format.NVFP4, weight, hessian_of(x)))
    assert error(x, weight, weighted) < 0.6 * error(x, weight, alike)


@settings(max_examples=15)
@given(seed=seeds, size=st.sampled_from([1e-12, 1.0, 1e6]))
def test_without_inputs_no_block_is_further_off_than_by_plain_rounding(seed, size):
    weight, x = case(seed, 64)
    weight = size * weight * (torch.arange(64) >= 16)
    fitted, plain = (rounded(Format.NVFP4, weight, hessian) for hessian in (hessian_of(0 * x), None))
    errors = [((other - weight) / size).square().view(-1, 16).sum(1) for other in (fitted, plain)]
    assert (errors[0] <= errors[1] * (1 + 1e-4)).all()
    assert errors[0].sum() < 0.9 * errors[1].sum()


@given(st.lists(st.floats(-8, 8, width=32) | st.sampled_from([0.25, 0.75, 1.25, -1.75, 2.5, 3.5, -5.0]), min_size=1))
def test_the_loop_rounds_to_the_formats_codes(values):
    x = torch.tensor(values)
    assert torch.equal(nvfp4._nearest_e2m1(x.clone()), torch.tensor(torch_ops.E2M1)[torch_ops.e2m1_codes(x).int()])


@settings(max_examples=10)
@given(seed=seeds, dtype=st.sampled_from([torch.bfloat16, torch.float32]))
def test_smoothing_keeps_the_product_for_the_norm_as_it_is_stored(seed, dtype):
    rng = torch.Generator().manual_seed(seed)
    weight, x = torch.randn(24, 64, generator=rng), torch.randn(200, 64, generator=rng)
    norm = torch.ones(64, dtype=dtype)
    norm[::16], norm[1], weight[:, 2] = 10, 0, 0
    smoothed, factors = smoothed_norm(norm, weight, (x * norm).square().mean(0), x * norm)
    assert (smoothed.dtype, bool((smoothed[::16] < 6).all())) == (dtype, True)
    torch.testing.assert_close((x * smoothed) @ (weight * factors).T, (x * norm) @ weight.T, atol=1e-4, rtol=1e-5)


def test_inputs_that_round_exactly_are_not_smoothed():
    weight, x = torch.randn(24, 64, generator=torch.Generator().manual_seed(0)), torch.tensor([6.0, 1, 4, 0.5] * 16)
    assert smoothed_norm(torch.ones(64), weight, x.square(), x[None]) is None

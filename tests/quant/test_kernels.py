"""Every Triton kernel against its torch version, under Triton's interpreter."""

import os

import pytest
import torch

pytest.importorskip("triton")

import kernel_rig

from cosmos3.model.attention.backends import attention_8bit
from cosmos3.model.attention.dense import attention
from cosmos3.quant import ops, torch_ops
from cosmos3.quant.formats import Format
from cosmos3.quant.kernels.selfcheck import difference, probe, reference, values_of
from cosmos3.quant.kernels.variants import Variant, all_variants, paired_variants

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
# No width is a power of two, and the wider ones take several tiles and end inside one.
RAGGED = {"hidden": 1104, "mlp": 2096, "head_dim": 24, "kv_heads": 3}
CASES = [
    *((variant, 9) for variant in all_variants(BF16, **RAGGED)),
    *((variant, 37) for variant in all_variants(torch.float32, 80, 112, 128, 2) if variant.has_kernel),
    *((variant, 1) for variant in all_variants(torch.float16, 128, 256, 64, 1)),
    *((variant, 5) for variant in paired_variants(3, BF16, 80, 112, 24)),
    *((Variant("activate_quantize", BF16, 112, Format.FP8, branches=count), 5) for count in (2, 3)),
    *((Variant("decode_matmul", BF16, 144, fmt), 37) for fmt in (Format.FP8, Format.INT8, Format.NVFP4)),
]
# These take no sum and no exponential, so nothing excuses a difference.
EXACT = ("quantize", "unpair", "decode_fp8", "decode_fp8_dynamic", "decode_int8", "decode_nvfp4", "scale_sums")


@pytest.fixture(scope="module")
def interpret():
    with kernel_rig.interpreter_process() as run:
        yield run


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_same(result, expected):
    if type(expected) is tuple:
        return [assert_same(*pair) for pair in zip(result, expected, strict=True)]
    got, wanted = (values_of(x).nan_to_num(torch.inf, torch.inf, torch.inf) for x in (result, expected))
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def relative_error(value, expected):
    return float((value.double() - expected.double()).norm() / expected.double().norm())


@pytest.mark.parametrize("dtype", [BF16, FP8])
def test_the_interpreter_miscasts_until_corrected(interpret, dtype):
    x = normal(1024)
    expected = x.to(dtype).float()
    assert not torch.equal(interpret(kernel_rig.plain_cast, x, dtype, corrected=False).float(), expected)
    assert torch.equal(interpret(kernel_rig.plain_cast, x, dtype).float(), expected)


def test_the_interpreter_multiplies_bfloat16_wrongly_until_corrected(interpret):
    x = normal(16, 16).to(BF16)
    expected = x.float() @ x.float()
    assert relative_error(interpret(kernel_rig.plain_square, x, corrected=False), expected) > 1
    assert relative_error(interpret(kernel_rig.plain_square, x), expected) < 1e-6


def test_the_interpreter_stays_in_its_own_process(interpret):
    assert interpret(os.getenv, "TRITON_INTERPRET") == "1"
    assert "TRITON_INTERPRET" not in os.environ


@pytest.mark.parametrize(("variant", "rows"), CASES, ids=str)
def test_kernel_equals_torch(interpret, variant, rows):
    args = probe(variant, rows)
    result, expected = interpret(variant.kernel(), *args), reference(variant.op)(*args)
    assert difference(result, expected) is None
    if variant.op in EXACT:
        assert_same(result, expected)
    elif variant.dtype != torch.float32 and variant.op != "attention_8bit":
        # A kernel that rounded at another point than torch would miss about a quarter of the values.
        got, wanted = (values_of(x).nan_to_num(0, 0, 0) for x in (result, expected))
        assert (got != wanted).float().mean() <= (0.1 if variant.op == "decode_matmul" else 0.005)


@pytest.mark.parametrize("fmt", [Format.FP8, Format.INT8, Format.NVFP4])
def test_ties_saturation_and_underflow_round_as_in_torch(interpret, fmt):
    e4m3 = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = {
        Format.FP8: torch.cat(((e4m3[1:] + e4m3[:-1]) / 2, torch.tensor([464.0, 3e38]))).view(8, 16),
        Format.INT8: torch.cat((torch.arange(127) + 0.5, torch.tensor([127.0])))[None],
        Format.NVFP4: torch.arange(9, 25)[None] / 4 * torch.tensor([[1.0], [2.0**-12], [1e4]]),
    }[fmt]
    if fmt is Format.NVFP4:
        ties = torch.cat((ties, torch.cat((torch.arange(15) / 4, torch.tensor([6.0])))[None]))
    x = torch.cat((ties, -ties, ties.nextafter(torch.tensor(0.0)), ties.nextafter(torch.tensor(torch.inf)))) / 2
    target = torch_ops.InputFormat(fmt, None if fmt is Format.INT8 else torch.tensor(0.5))
    kernel = Variant("quantize", x.dtype, 16).kernel()
    for result in (interpret(kernel, x, target), interpret(kernel_rig.as_on_sm_89, kernel, x, target)):
        assert torch.equal(result.codes.view(torch.uint8), ops.quantize(x, target).codes.view(torch.uint8))


def test_every_stored_byte_decodes(interpret):
    byte, scale = torch.arange(256, dtype=torch.uint8), torch.tensor(0.3)
    fp8 = interpret(Variant("decode_fp8", BF16, 256).kernel(), byte[None].view(FP8), scale, torch.float32)
    assert_same(fp8, byte[None].view(FP8).float() * scale)
    args = byte.repeat(8, 1), byte.view(8, 32).view(FP8), scale, torch.float32
    assert_same(interpret(Variant("decode_nvfp4", BF16, 256).kernel(), *args), ops.decode_nvfp4(*args))


@pytest.mark.parametrize("variant", list({v.op: v for v in all_variants(BF16, 64, 96, 32, 2)}.values()), ids=str)
def test_kernel_takes_strided_tensors(interpret, variant):
    args = probe(variant, 5)
    strided = [torch.stack((x, x), -1)[..., 0] if isinstance(x, torch.Tensor) else x for x in args]
    assert_same(interpret(variant.kernel(), *strided), interpret(variant.kernel(), *args))


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "kv_heads", "head_dim"),
    [(130, 200, 4, 2, 128), (128, 128, 1, 1, 64), (3, 1, 2, 1, 16), (1, 65, 6, 2, 80)],
)
def test_attention_kernel_rounds_queries_and_keys(interpret, queries, keys, heads, kv_heads, head_dim):
    q = normal(queries, heads, head_dim).half()
    k, v = (normal(keys, kv_heads, head_dim, seed=seed).half() for seed in (1, 2))
    result, lse = interpret(Variant("attention_8bit", q.dtype, head_dim).kernel(), q, k, v)
    wide = q.float(), k.float(), v.float()
    expected, expected_lse = attention_8bit(*wide)
    assert relative_error(result, expected) < 6e-4  # A tenth of what INT8 itself changes.
    torch.testing.assert_close(lse, expected_lse)
    assert relative_error(result, attention(*wide)) < 2e-2


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("operand", range(3), ids="qkv".__getitem__)
def test_attention_keeps_non_finite_values(interpret, operand, bad):
    qkv = [normal(70, 1, 32, seed=seed).to(BF16) for seed in range(3)]
    qkv[operand][5, 0, 7] = bad
    assert not interpret(Variant("attention_8bit", BF16, 32).kernel(), *qkv)[0].isfinite().all()
    assert not attention_8bit(*qkv)[0].isfinite().all()
    assert not attention(*qkv).isfinite().all()

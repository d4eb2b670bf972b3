"""The quantized linears against references that share no code with them."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import fake_fp8, fake_nvfp4, relative_l2

from cosmos3.quant import ops, torch_ops
from cosmos3.quant.formats import Format
from cosmos3.quant.kernels.selfcheck import values_of
from cosmos3.quant.linear import TILE_ROWS, LinearGroup
from cosmos3.quant.registry import LINEARS

QUANTIZED = [Format.FP8, Format.FP8_DYNAMIC, Format.NVFP4, Format.INT8]
FP8 = torch.float8_e4m3fn
seeded = settings(max_examples=25, deadline=None, derandomize=True, database=None)


@st.composite
def problems(draw):
    """Activations, a weight, and a calibrated maximum that may clip the activations or dwarf them."""
    rng = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    rows, width = draw(st.integers(1, 40)), 32 * draw(st.integers(1, 5))
    features = draw(st.sampled_from([16, 48, 144, TILE_ROWS + 16]))

    def matrix(count):
        channels = (draw(st.sampled_from([0, 1, 3])) * torch.randn(width, generator=rng)).exp()
        values = torch.randn(count, width, generator=rng) * channels * 10.0 ** draw(st.integers(-4, 3))
        values[0, : draw(st.sampled_from([0, 16]))] = 0
        return values

    x = matrix(rows)
    return x, matrix(features).bfloat16(), x.abs().max() * draw(st.sampled_from([0.1, 1.0, 30.0]))


def linear_of(fmt, weight, input_amax):
    linear = LINEARS[fmt](*weight.shape[::-1])
    tensors = linear.pack(weight, input_amax)
    assert {name: (x.shape, x.dtype) for name, x in tensors.items()} == linear.layout(*weight.shape[::-1])
    linear.load_state_dict(tensors)
    return linear


def unpack_e2m1(packed):
    codes = torch.stack((packed & 15, packed >> 4), -1).flatten(-2).long()
    return torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)[codes & 7] * (1 - 2 * (codes >> 3))


def dequantized(linear):
    if linear.format is Format.NVFP4:
        scales = linear.weight_scale.double().repeat_interleave(16, -1)
        return unpack_e2m1(linear.weight) * scales * linear.weight_scale_2
    return linear.weight.double() * linear.weight_scale


def rounded(x, linear):
    if linear.format is Format.INT8:
        step = x.abs().amax(-1, keepdim=True) / 127
        return (x / step).round() * step
    if linear.format is Format.FP8_DYNAMIC:
        return fake_fp8(x, x.abs().amax(-1, keepdim=True) / 448)
    return (fake_fp8 if linear.format is Format.FP8 else fake_nvfp4)(x, linear.input_scale)


def bits(x):
    return x.flatten().view(torch.uint8)


@pytest.mark.parametrize("fmt", QUANTIZED)
@seeded
@given(problems())
def test_both_paths_equal_a_float64_matmul(fmt, problem):
    x, weight, amax = problem
    linear = linear_of(fmt, weight, amax)
    assert torch.equal(values_of(ops.quantize(x, linear.input_format())), rounded(x, linear))
    assert relative_l2(linear(x, native=True), rounded(x, linear).double() @ dequantized(linear).T) < 1e-5
    for a16 in (linear(x), ops.decode_matmul(x, linear.stored())):
        assert relative_l2(a16, x.double() @ dequantized(linear).T) < 1e-5


@pytest.mark.parametrize("fmt", QUANTIZED)
@pytest.mark.parametrize("native", [False, True])
def test_bfloat16_stays_bfloat16(fmt, native):
    x, weight = torch.randn(2, 48, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    linear = linear_of(fmt, weight, x.abs().max())
    result = linear(x, native)
    assert result.dtype == torch.bfloat16
    assert relative_l2(result, linear(x.float(), native)) < 4e-3


@pytest.mark.parametrize("fmt", [Format.FP8, Format.FP8_DYNAMIC, Format.INT8])
@seeded
@given(problems())
def test_the_call_for_a_gpu_gives_the_same_on_torchs_cpu_matmuls(fmt, problem):
    x, weight, amax = problem
    linear = linear_of(fmt, weight, amax)
    assert relative_l2(linear.scaled_mm(ops.quantize(x, linear.input_format())), linear(x, native=True)) < 1e-5


def cublas_offset(row, column, columns):
    """Where cuBLAS looks for a block scale: tiles of 128 rows by 4 scales, in row-major order, 512 bytes each."""
    tile = row // 128 * -(-columns // 4) + column // 4
    return tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4


@seeded
@given(st.integers(1, 300), st.integers(1, 13))
def test_swizzle_puts_each_scale_where_cublas_reads_it(rows, columns):
    scales = torch.randint(1, 127, (rows, columns), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    expected = [0] * (-(-rows // 128) * -(-columns // 4) * 512)
    for (row, column), scale in zip(itertools.product(range(rows), range(columns)), bits(scales).tolist(), strict=True):
        expected[cublas_offset(row, column, columns)] = scale
    assert bits(torch_ops.swizzle(scales.view(FP8))).tolist() == expected


@seeded
@given(problems())
def test_the_nvfp4_call_for_a_gpu_gives_the_same_on_a_model_of_cublas(problem):
    def operand(packed, scales):
        values = unpack_e2m1(packed.view(torch.uint8))
        rows, width = values.shape
        where = cublas_offset(torch.arange(rows)[:, None], torch.arange(width) // 16, width // 16)
        return values * scales[0].double()[where] * scales[1]

    def scaled_mm(a, b, scale_a, recipe_a, scale_b, recipe_b, swizzle_a, swizzle_b, output_dtype):
        # CUDA wants a swizzle for each level of scales; the check on `meta` reads only the first.
        assert len(scale_a) == len(recipe_a) == len(swizzle_a) == len(scale_b) == len(recipe_b) == len(swizzle_b) == 2
        return (operand(a, scale_a) @ operand(b.T, scale_b).T).to(output_dtype)

    x, weight, amax = problem
    linear = linear_of(Format.NVFP4, weight, amax)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(F, "scaled_mm", scaled_mm)
        result = linear.scaled_mm(ops.quantize(x, linear.input_format()))
    assert relative_l2(result, linear(x, native=True)) < 1e-5


@pytest.fixture(scope="module")
def modelopt():
    return pytest.importorskip("modelopt.torch.quantization.qtensor")


@seeded
@given(problem=problems())
def test_fp8_packs_as_modelopt_does(modelopt, problem):
    _, weight, amax = problem
    ours = LINEARS[Format.FP8].pack(weight, amax)
    theirs, scale = modelopt.FP8QTensor.quantize(weight.float())  # Its exporter, too, divides in float32.
    assert torch.equal(bits(ours["weight"]), bits(theirs._quantized_data))
    assert ours["weight_scale"] == scale
    assert ours["input_scale"] == modelopt.FP8QTensor.quantize(amax[None])[1]


@seeded
@given(problem=problems())
def test_nvfp4_packs_and_decodes_as_modelopt_does(modelopt, problem):
    _, weight, amax = problem
    ours = linear_of(Format.NVFP4, weight, amax)
    theirs, block_scale, scale = modelopt.NVFP4QTensor.quantize(weight, 16)
    assert torch.equal(ours.weight, theirs._quantized_data)
    assert torch.equal(bits(ours.weight_scale), bits(block_scale))
    assert ours.weight_scale_2 == scale
    assert ours.input_scale == modelopt.NVFP4QTensor.get_weights_scaling_factor_2(amax[None])
    decoded = theirs.dequantize(torch.float32, scale=block_scale, double_scale=scale, block_sizes={-1: 16})
    assert torch.equal(ours.decode(slice(None), torch.float32), decoded)


def test_e2m1_ties_round_as_in_modelopt(modelopt):
    ties = torch.arange(-28, 28)[None] / 4
    x = torch.cat((ties, ties.nextafter(torch.tensor(9.0)), ties.nextafter(torch.tensor(-9.0))))
    codes = modelopt.NVFP4QTensor._cast_fp4(x.clone())
    assert torch.equal(torch_ops.pack_e2m1(x), codes[:, 0::2] + 16 * codes[:, 1::2])


def test_every_fp8_code_decodes_on_the_fast_and_the_slow_path():
    codes, scale = torch.arange(256, dtype=torch.uint8), torch.tensor(0.3)
    for some in (codes[codes & 0x7F != 0x7F], codes[:128], codes[128:]):
        values = ops.decode_fp8(some.view(FP8), scale, torch.float32)
        torch.testing.assert_close(values, some.view(FP8).float() * scale, rtol=0, atol=0, equal_nan=True)


def assert_int8_is_exact(linear, codes):
    sums = codes.long() @ linear.weight.long().T
    x = torch_ops.Quantized(codes, torch.ones(len(codes), 1), None, torch.float32)
    for result in (linear.native(x), linear.scaled_mm(x)):
        torch.testing.assert_close(result.double(), sums * linear.weight_scale.double().T, rtol=3e-7, atol=0)


@seeded
@given(problems())
def test_int8_equals_int64_sums(problem):
    x, weight, amax = problem
    linear = linear_of(Format.INT8, weight, amax)
    assert linear.weight.long().unflatten(-1, (-1, 2)).sum(-1).abs().max() <= 128
    assert ((dequantized(linear) - weight.double()).abs() <= 0.5001 * linear.weight_scale).all()
    assert_int8_is_exact(linear, ops.quantize(x, linear.input_format()).codes)


def test_int8_is_exact_at_its_extremes_and_nanos_widest_input():
    pairs = torch.tensor([[1.0, 1], [-1, -1], [1, -1], [-1, 1], [1, 0], [0, -1], [0, 0], [63.5, 63.5]]).repeat(2, 6144)
    assert_int8_is_exact(linear_of(Format.INT8, pairs, torch.tensor(1.0)), (127 * pairs.sign()).to(torch.int8))


@pytest.mark.parametrize("fmt", QUANTIZED)
@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_input_spoils_its_row_and_no_other(fmt, native, bad):
    x, weight = torch.randn(2, 16, 64, generator=torch.Generator().manual_seed(0))
    x[3, 21], x[4], x[5, 0] = bad, 0, 1e30
    finite = linear_of(fmt, weight, torch.tensor(4.0))(x, native).isfinite()
    assert torch.equal(finite, (torch.arange(16) != 3)[:, None].expand(-1, 16))


@pytest.mark.parametrize("fmt", QUANTIZED)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 0.0])
def test_packing_keeps_a_weight_non_finite_or_zero(fmt, value):
    weight = torch.zeros(16, 32)
    weight[3, 5] = value
    result = linear_of(fmt, weight, torch.tensor(0.0))(torch.ones(1, 32), native=True)[0, 3]
    assert result == 0 if value == 0 else not result.isfinite()


@pytest.mark.parametrize("fmt", [Format.FP8, Format.NVFP4])
@pytest.mark.parametrize(("maxima", "quantizations"), [((3.0, 3.0), 1), ((3.0, 0.5), 2)])
def test_a_group_shares_a_quantization_only_under_equal_scales(monkeypatch, fmt, maxima, quantizations):
    x, *weights = torch.randn(3, 16, 64, generator=torch.Generator().manual_seed(0))
    up, gate = (linear_of(fmt, weight, torch.tensor(amax)) for weight, amax in zip(weights, maxima, strict=True))
    group, expected = LinearGroup(up=up, gate=gate), [up(x, native=True), gate(x, native=True)]
    group.compare_input_scales()
    calls, quantize = [], ops.quantize
    monkeypatch.setattr(ops, "quantize", lambda *args: calls.append(args) or quantize(*args))
    assert all(map(torch.equal, group(x, native=True), expected))
    assert len(calls) == quantizations


@pytest.mark.parametrize(("seconds", "is_fused"), [((1.0, 2.0), True), ((1.0, 1.01), False), ((2.0, 1.0), False)])
def test_a_few_hundred_rows_take_the_fused_kernel_if_it_timed_faster(monkeypatch, seconds, is_fused):
    def fuses(rows):
        with mock.patch.object(ops, "decode_matmul") as fused:
            layer(torch.empty(rows, 64, dtype=torch.bfloat16, device="meta"))
        return fused.called

    with torch.device("meta"):
        layer = LINEARS[Format.FP8](64, 32)
    timer, capturing = mock.Mock(side_effect=seconds), mock.Mock(return_value=True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", capturing)
    with mock.patch.multiple(
        "cosmos3.quant.linear", trusted_kernel=lambda *args: print, seconds_per_call=timer, _fused_wins={}
    ):
        assert [fuses(rows) for rows in (64, 300, 513)] == [True, False, False] and not timer.called
        capturing.return_value = False
        assert [fuses(rows) for rows in (300, 384, 513)] == [is_fused, is_fused, False]
    assert timer.call_count == 2

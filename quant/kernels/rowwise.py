"""Kernels that read activations once: an optional norm or activation, then an optional quantization."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cosmos3.quant.formats import NVFP4_BLOCK, Format
from cosmos3.quant.kernels.numbers import indices, magnitude, round_like, to_e2m1, to_e4m3, to_int8
from cosmos3.quant.torch_ops import InputFormat, Quantized

TILE = 2048  # Elements for one program, unless a row that must stay whole is longer.
TINY = tl.constexpr(torch.finfo(torch.float32).tiny)


@triton.jit(do_not_specialize=["count"])
def _transform_rows(
    source: tl.tensor,
    other: tl.tensor,  # The norm's weight, or the gate.
    out: tl.tensor,
    scale: tl.tensor,  # Read for FP8 and NVFP4, written for INT8.
    block_scale: tl.tensor,
    count: int,
    eps: float,
    WIDTH: tl.constexpr,
    STAGE: tl.constexpr,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = indices(tl.program_id(0), ROWS)[:, None]
    columns = indices(tl.program_id(1), COLUMNS)[None, :]
    offsets, mask = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
    x = tl.load(source + offsets, mask, other=0.0).to(tl.float32)

    # Each stage rounds where torch does, so that fusing it with the quantization changes no code.
    if STAGE == "rms_norm":
        weight = tl.load(other + columns, columns < WIDTH, other=0.0).to(tl.float32)
        x = round_like(x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps) * weight, source)
    elif STAGE == "silu":
        gate = tl.load(other + offsets, mask, other=0.0).to(tl.float32)
        x = round_like(round_like(gate / (1.0 + tl.exp(-gate)), source) * x, source)
    elif STAGE == "relu2":
        x = round_like(tl.where(x < 0, 0.0, x * x), source)

    if FORMAT == "dense":
        tl.store(out + offsets, x.to(out.dtype.element_ty), mask)
    elif FORMAT == "fp8":
        tl.store(out + offsets, to_e4m3(x, tl.load(scale)), mask)
    elif FORMAT == "int8":
        row_scale = tl.maximum(tl.div_rn(tl.max(magnitude(x), 1, keep_dims=True), 127.0), TINY)
        tl.store(scale + rows, row_scale, rows < count)
        tl.store(out + offsets, to_int8(tl.div_rn(x, row_scale)), mask)
    else:
        tensor_scale = tl.load(scale)
        blocks = tl.reshape(x, (ROWS, COLUMNS // 16, 16))
        scales = to_e4m3(tl.max(magnitude(blocks), 2), 6.0 * tensor_scale)
        groups = indices(tl.program_id(1), COLUMNS // 16)[None, :]
        tl.store(block_scale + rows * (WIDTH // 16) + groups, scales, (rows < count) & (groups < WIDTH // 16))
        step = (scales.to(tl.float32) * tensor_scale)[:, :, None]
        codes = to_e2m1(tl.where(step > 0, tl.div_rn(blocks, step), 0.0))
        even, odd = tl.split(tl.reshape(codes, (ROWS, COLUMNS // 2, 2)))
        pairs = indices(tl.program_id(1), COLUMNS // 2)[None, :]
        tl.store(out + rows * (WIDTH // 2) + pairs, even | (odd << 4), (rows < count) & (pairs < WIDTH // 2))


def _launch(stage: str, x: Tensor, other: Tensor | None, eps: float, fmt: Format, *outputs: Tensor | None) -> None:
    width = x.shape[-1]
    count, whole_row = x.numel() // width, triton.next_power_of_2(width)
    columns = whole_row if stage == "rms_norm" or fmt is Format.INT8 else min(whole_row, TILE)
    rows = max(TILE // columns, 1)
    _transform_rows[triton.cdiv(count, rows), triton.cdiv(width, columns)](
        x.contiguous(),
        None if other is None else other.contiguous(),
        *outputs,
        count,
        float(eps),
        WIDTH=width,
        STAGE=stage,
        FORMAT=fmt.value,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=min(rows * columns // 512, 16),
    )


def _dense(stage: str, x: Tensor, other: Tensor | None, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    _launch(stage, x, other, eps, Format.DENSE, out, None, None)
    return out


def _quantized(stage: str, x: Tensor, other: Tensor | None, eps: float, target: InputFormat) -> Quantized:
    *rows, width = x.shape
    scale, block_scale = target.scale, None
    if scale is None:
        codes, scale = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(*rows, 1, dtype=torch.float32)
    elif target.format is Format.FP8:
        codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    else:
        codes = x.new_empty(*rows, width // 2, dtype=torch.uint8)
        block_scale = x.new_empty(*rows, width // NVFP4_BLOCK, dtype=torch.float8_e4m3fn)
    _launch(stage, x, other, eps, target.format, codes, scale, block_scale)
    return Quantized(codes, scale, block_scale, x.dtype)


def quantize(x: Tensor, target: InputFormat) -> Quantized:
    return _quantized("none", x, None, 0.0, target)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _dense("rms_norm", x, weight, eps)


def rms_norm_quantize(x: Tensor, weight: Tensor, eps: float, target: InputFormat) -> Quantized:
    return _quantized("rms_norm", x, weight, eps, target)


def activate(up: Tensor, gate: Tensor | None) -> Tensor:
    return _dense("relu2" if gate is None else "silu", up, gate, 0.0)


def activate_quantize(up: Tensor, gate: Tensor | None, target: InputFormat) -> Quantized:
    return _quantized("relu2" if gate is None else "silu", up, gate, 0.0, target)

"""Kernels on the weights' side of a matmul: decoding them, multiplying while decoding, and applying their scales."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cosmos3.quant.formats import Format
from cosmos3.quant.kernels.numbers import from_e2m1, from_e4m3, indices
from cosmos3.quant.kernels.variants import FEW_ROWS
from cosmos3.quant.torch_ops import StoredWeight

TILE_ROWS, TILE_COLUMNS = 4, 512  # Of the elementwise kernels.
# With few rows, tiles are narrow, so that a weight of 4,096 outputs gives work to 128 multiprocessors.
SHORT_TILE = {"ROWS": 32, "OUTPUTS": 32, "DEPTH": 128}
# Each tile of rows decodes the weight again, so with many rows tiles are tall.
TALL_TILE = {"ROWS": 128, "OUTPUTS": 64, "DEPTH": 64}


@triton.jit
def _decoded_tile(
    codes: tl.tensor,
    scale: tl.tensor,
    block_scale: tl.tensor,
    rows: tl.tensor,  # [ROWS, 1]
    tile: tl.tensor,
    count: int,
    WIDTH: tl.constexpr,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:  # [ROWS, COLUMNS] float32, zero outside the weight
    if FORMAT == "nvfp4":
        pairs, groups = indices(tile, COLUMNS // 2)[None, :], indices(tile, COLUMNS // 16)[None, :]
        packed = tl.load(codes + rows * (WIDTH // 2) + pairs, (rows < count) & (pairs < WIDTH // 2), other=0)
        scales = tl.load(block_scale + rows * (WIDTH // 16) + groups, (rows < count) & (groups < WIDTH // 16), other=0)
        blocks = tl.reshape(tl.join(from_e2m1(packed), from_e2m1(packed >> 4)), (ROWS, COLUMNS // 16, 16))
        values = tl.reshape(blocks * (from_e4m3(scales) * tl.load(scale))[:, :, None], (ROWS, COLUMNS))
    else:
        columns = indices(tile, COLUMNS)[None, :]
        stored = tl.load(codes + rows * WIDTH + columns, (rows < count) & (columns < WIDTH), other=0)
        if FORMAT == "fp8":
            values = from_e4m3(stored) * tl.load(scale)
        elif FORMAT == "fp8_dynamic":
            values = from_e4m3(stored) * tl.load(scale + rows, rows < count, other=0.0)
        else:
            values = stored.to(tl.float32) * tl.load(scale + rows, rows < count, other=0.0)
    return values


@triton.jit(do_not_specialize=["count"])
def _decode(
    codes: tl.tensor,
    scale: tl.tensor,
    block_scale: tl.tensor,
    out: tl.tensor,
    count: int,
    WIDTH: tl.constexpr,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns = indices(tl.program_id(0), ROWS)[:, None], indices(tl.program_id(1), COLUMNS)[None, :]
    values = _decoded_tile(codes, scale, block_scale, rows, tl.program_id(1), count, WIDTH, FORMAT, ROWS, COLUMNS)
    tl.store(out + rows * WIDTH + columns, values.to(out.dtype.element_ty), (rows < count) & (columns < WIDTH))


@triton.jit(do_not_specialize=["count", "features"])
def _decode_matmul(
    source: tl.tensor,
    codes: tl.tensor,
    scale: tl.tensor,
    block_scale: tl.tensor,
    out: tl.tensor,
    count: int,
    features: int,
    WIDTH: tl.constexpr,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # The product is transposed: tensor cores take their left operand from registers, where the weight is decoded.
    rows, outputs = indices(tl.program_id(0), ROWS), indices(tl.program_id(1), OUTPUTS)[:, None]
    sums = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for tile in range((WIDTH + DEPTH - 1) // DEPTH):
        columns = indices(tile, DEPTH)[None, :]
        x = tl.load(source + rows[:, None] * WIDTH + columns, (rows[:, None] < count) & (columns < WIDTH), other=0.0)
        weight = _decoded_tile(codes, scale, block_scale, outputs, tile, features, WIDTH, FORMAT, OUTPUTS, DEPTH)
        sums = tl.dot(weight.to(x.dtype), tl.trans(x), sums)
    mask = (rows[None, :] < count) & (outputs < features)
    tl.store(out + rows[None, :] * features + outputs, sums.to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["count"])
def _scale_sums(
    sums: tl.tensor,
    row_scale: tl.tensor,
    column_scale: tl.tensor,
    out: tl.tensor,
    count: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns = indices(tl.program_id(0), ROWS)[:, None], indices(tl.program_id(1), COLUMNS)[None, :]
    offsets, mask = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
    values = tl.load(sums + offsets, mask).to(tl.float32) * tl.load(column_scale + columns, columns < WIDTH)
    tl.store(out + offsets, (values * tl.load(row_scale + rows, rows < count)).to(out.dtype.element_ty), mask)


def _pointers(weight: StoredWeight) -> list[Tensor | None]:
    """FP8 goes in as bytes: Triton refuses even a pointer to it before sm_89."""
    return [
        None if x is None else (x.view(torch.uint8) if x.dtype == torch.float8_e4m3fn else x).contiguous()
        for x in (weight.codes, weight.scale, weight.block_scale)
    ]


def _grid(out: Tensor) -> tuple[int, int]:
    return triton.cdiv(out.shape[0], TILE_ROWS), triton.cdiv(out.shape[1], TILE_COLUMNS)


def _decoded(weight: StoredWeight, dtype: torch.dtype) -> Tensor:
    count, width = len(weight.codes), weight.codes.shape[1] * 8 // weight.format.bits
    out = weight.codes.new_empty(count, width, dtype=dtype)
    _decode[_grid(out)](*_pointers(weight), out, count, width, weight.format.value, TILE_ROWS, TILE_COLUMNS)
    return out


def decode_fp8(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return _decoded(StoredWeight(Format.FP8, codes, scale), dtype)


def decode_fp8_dynamic(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return _decoded(StoredWeight(Format.FP8_DYNAMIC, codes, scale), dtype)


def decode_nvfp4(packed: Tensor, block_scale: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return _decoded(StoredWeight(Format.NVFP4, packed, scale, block_scale), dtype)


def decode_int8(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return _decoded(StoredWeight(Format.INT8, codes, scale), dtype)


def decode_matmul(x: Tensor, weight: StoredWeight) -> Tensor:
    (count, width), features = x.shape, len(weight.codes)
    out, tile = x.new_empty(count, features), SHORT_TILE if count <= FEW_ROWS else TALL_TILE
    _decode_matmul[triton.cdiv(count, tile["ROWS"]), triton.cdiv(features, tile["OUTPUTS"])](
        x.contiguous(), *_pointers(weight), out, count, features, width, weight.format.value, **tile
    )
    return out


def scale_sums(sums: Tensor, row_scale: Tensor, column_scale: Tensor, dtype: torch.dtype) -> Tensor:
    out = sums.new_empty(sums.shape, dtype=dtype)
    inputs = (x.contiguous() for x in (sums, row_scale, column_scale))
    _scale_sums[_grid(out)](*inputs, out, *out.shape, TILE_ROWS, TILE_COLUMNS)
    return out

"""Kernels that read activations once: a norm, an activation or a sum, then a quantization or a rotation.

A program reads its tokens in all paired branches, so pairing and unpairing happen in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cosmos3.quant.formats import NVFP4_BLOCK, Format
from cosmos3.quant.kernels.numbers import (
    from_e2m1,
    indices,
    load_branch,
    magnitude,
    round_like,
    to_e2m1,
    to_e4m3,
    to_int8,
)
from cosmos3.quant.torch_ops import InputFormat, Paired, Quantized, Rows, as_stored

TILE = 2048  # Elements of each branch for one program, unless a row that must stay whole is longer.
TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
DENSE = InputFormat(Format.DENSE, None)
TOKEN_CODES = {Format.INT8: torch.int8, Format.FP8_DYNAMIC: torch.float8_e4m3fn}  # Of formats that scale each token.


@triton.jit(do_not_specialize=["count"])
def _transform_rows(
    source: tl.tensor,
    other: tl.tensor,  # The norm's weight, the gate, or the residual.
    out: tl.tensor,
    scale: tl.tensor,  # Read if it is calibrated, written if each token has one.
    block_scale: tl.tensor,
    count: int,
    eps: float,
    feedback: float,
    WIDTH: tl.constexpr,
    STAGE: tl.constexpr,
    FORMAT: tl.constexpr,
    BRANCHES: tl.constexpr,
    READS_PAIRED: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = indices(tl.program_id(0), TOKENS)[:, None] * BRANCHES  # Of the first branch.
    columns = indices(tl.program_id(1), COLUMNS)[None, :]
    offsets, mask = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)

    tiles = ()  # type: tuple  # Triton would evaluate an annotation.
    for branch in tl.static_range(BRANCHES):
        x = _load(source + offsets, mask, branch, WIDTH, BRANCHES, READS_PAIRED)
        # Each stage rounds where torch does, so that fusing it with the quantization changes no code.
        if STAGE == "rms_norm":
            weight = tl.load(other + columns, columns < WIDTH, other=0.0).to(tl.float32)
            x = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps) * weight
        elif STAGE == "silu":
            gate = _load(other + offsets, mask, branch, WIDTH, BRANCHES, READS_PAIRED)
            x = round_like(gate / (1.0 + tl.exp(-gate)), source) * x
        elif STAGE == "relu2":
            x = tl.where(x < 0, 0.0, x * x)
        elif STAGE == "add":
            x += _load(other + offsets, mask, branch, WIDTH, BRANCHES, False)
        tiles += (round_like(x, source),)

    if FORMAT == "dense":
        for branch in tl.static_range(BRANCHES):
            tl.store(out + offsets + branch * WIDTH, tiles[branch].to(out.dtype.element_ty), mask)
    else:
        total = tiles[BRANCHES - 1]
        for branch in tl.static_range(BRANCHES - 1):
            total += tiles[branch]
        mean = total * (1.0 / BRANCHES)
        last = rows + BRANCHES - 1
        rounded_mean = _store_codes(mean, out, scale, block_scale, last, count, WIDTH, FORMAT, TOKENS, COLUMNS)
        for branch in tl.static_range(BRANCHES - 1):
            x = tiles[branch] - mean
            if branch == 0:
                x += feedback * (mean - rounded_mean)
            _store_codes(x, out, scale, block_scale, rows + branch, count, WIDTH, FORMAT, TOKENS, COLUMNS)


@triton.jit
def _load(
    first: tl.tensor, mask: tl.tensor, branch: int, WIDTH: tl.constexpr, BRANCHES: tl.constexpr, PAIRED: tl.constexpr
) -> tl.tensor:
    if PAIRED:
        x = load_branch(first, mask, branch, WIDTH, BRANCHES)
    else:
        x = tl.load(first + branch * WIDTH, mask, other=0.0).to(tl.float32)
    return x


@triton.jit
def _store_codes(
    x: tl.tensor,  # [ROWS, COLUMNS] float32
    out: tl.tensor,
    scale: tl.tensor,
    block_scale: tl.tensor,
    rows: tl.tensor,  # [ROWS, 1]
    count: int,
    WIDTH: tl.constexpr,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Returns the values that the codes stand for. Where nothing reads them, the compiler drops that work."""
    columns = indices(tl.program_id(1), COLUMNS)[None, :]
    offsets, mask = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
    if FORMAT == "fp8":
        step = tl.load(scale)
    elif FORMAT != "nvfp4":
        step = tl.maximum(
            tl.div_rn(tl.max(magnitude(x), 1, keep_dims=True), 127.0 if FORMAT == "int8" else 448.0), TINY
        )
        tl.store(scale + rows, step, rows < count)

    if FORMAT == "int8":
        codes = to_int8(tl.div_rn(x, step))
        tl.store(out + offsets, codes, mask)
        values = codes.to(tl.float32) * step
    elif FORMAT != "nvfp4":
        codes = to_e4m3(x, step)
        tl.store(out + offsets, codes, mask)
        values = codes.to(tl.float32) * step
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
        values = tl.reshape(from_e2m1(codes) * step, (ROWS, COLUMNS))
    return values


def _launch(stage: str, y: Rows, other: Rows | None, eps: float, target: InputFormat, *outputs: Tensor | None) -> None:
    x, branches_read = as_stored(y)
    branches = max(branches_read, target.pairing.branches)
    width = x.shape[-1]
    count, whole_row = x.numel() // width, triton.next_power_of_2(width)
    columns = whole_row if stage == "rms_norm" or target.format in TOKEN_CODES else min(whole_row, TILE)
    tokens = max(TILE // columns, 1)
    _transform_rows[triton.cdiv(count, tokens * branches), triton.cdiv(width, columns)](
        x.contiguous(),
        None if other is None else as_stored(other)[0].contiguous(),
        *outputs,
        count,
        float(eps),
        float(target.pairing.feedback),
        WIDTH=width,
        STAGE=stage,
        FORMAT=target.format.value,
        BRANCHES=branches,
        READS_PAIRED=branches_read > 1,
        TOKENS=tokens,
        COLUMNS=columns,
        num_warps=min(tokens * columns // (512 if branches == 1 else 256), 16),
    )


def _dense(stage: str, y: Rows, other: Rows | None, eps: float) -> Tensor:
    x, _ = as_stored(y)
    out = x.new_empty(x.shape)
    _launch(stage, y, other, eps, DENSE, out, None, None)
    return out


def _quantized(stage: str, y: Rows, other: Rows | None, eps: float, target: InputFormat) -> Quantized:
    x, _ = as_stored(y)
    *rows, width = x.shape
    scale, block_scale = target.scale, None
    if scale is None:
        codes = x.new_empty(x.shape, dtype=TOKEN_CODES[target.format])
        scale = x.new_empty(*rows, 1, dtype=torch.float32)
    elif target.format is Format.FP8:
        codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    else:
        codes = x.new_empty(*rows, width // 2, dtype=torch.uint8)
        block_scale = x.new_empty(*rows, width // NVFP4_BLOCK, dtype=torch.float8_e4m3fn)
    _launch(stage, y, other, eps, target, codes, scale, block_scale)
    return Quantized(codes, scale, block_scale, x.dtype, target.pairing.branches)


def quantize(x: Tensor, target: InputFormat) -> Quantized:
    return _quantized("none", x, None, 0.0, target)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _dense("rms_norm", x, weight, eps)


def rms_norm_quantize(x: Tensor, weight: Tensor, eps: float, target: InputFormat) -> Quantized:
    return _quantized("rms_norm", x, weight, eps, target)


def activate(up: Rows, gate: Rows | None) -> Tensor:
    return _dense("relu2" if gate is None else "silu", up, gate, 0.0)


def activate_quantize(up: Rows, gate: Rows | None, target: InputFormat) -> Quantized:
    return _quantized("relu2" if gate is None else "silu", up, gate, 0.0, target)


def unpair(y: Paired, residual: Tensor | None) -> Tensor:
    rows = Paired(y.rows.flatten(1), y.branches)
    return _dense("none" if residual is None else "add", rows, residual, 0.0).view(y.rows.shape)


@triton.jit(do_not_specialize=["count", "heads"])
def _norm_rope(
    source: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    count: int,  # tokens x heads
    heads: int,
    eps: float,
    HALF: tl.constexpr,
    BRANCHES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns = indices(tl.program_id(0), ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    offsets, mask = rows * (2 * HALF) + columns, (rows < count) & (columns < HALF)
    branch, stride = rows // heads % BRANCHES, tl.cast(heads, tl.int64) * (2 * HALF)
    first = source + offsets - branch * stride
    low = load_branch(first, mask, branch, stride, BRANCHES)
    high = load_branch(first + HALF, mask, branch, stride, BRANCHES)
    if weight is not None:
        inverse = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
        low = low * inverse * tl.load(weight + columns, columns < HALF).to(tl.float32)
        high = high * inverse * tl.load(weight + columns + HALF, columns < HALF).to(tl.float32)
    angles = rows // heads * HALF + columns
    c, s = tl.load(cos + angles, mask), tl.load(sin + angles, mask)
    tl.store(out + offsets, (low * c - high * s).to(out.dtype.element_ty), mask)
    tl.store(out + offsets + HALF, (high * c + low * s).to(out.dtype.element_ty), mask)


def norm_rope(x: Rows, weight: Tensor | None, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    x, branches = as_stored(x)
    tokens, heads, head_dim = x.shape
    out, columns = x.new_empty(x.shape), triton.next_power_of_2(head_dim // 2)
    rows = max(TILE // (2 * columns), 1)
    _norm_rope[(triton.cdiv(tokens * heads, rows),)](
        x.contiguous(),
        None if weight is None else weight.contiguous(),
        cos.contiguous(),
        sin.contiguous(),
        out,
        tokens * heads,
        heads,
        float(eps),
        HALF=head_dim // 2,
        BRANCHES=branches,
        ROWS=rows,
        COLUMNS=columns,
    )
    return out

"""Activations are rounded just before each matmul, and that is where guidance branches are paired.

Guidance amplifies whatever differs between its branches, rounding errors included. **Paired rounding** therefore
quantizes the branches' mean, whose error they all share, and their differences from it, which are small. A linear
maps these to the mean and the differences of its outputs, so the matmul has as many rows as before.

At a guidance scale of s, the guided result is the mean plus 2s - 1 times the half-difference. So the mean is rounded
first, and its error divided by 2s - 1 is added to the half-difference, whose finer steps can carry it. The mean's error
then cancels in the guided result, as far as the rest of the model treats both branches alike.

It works in FP8, NVFP4 and INT8, with adapters, and never mixes requests. Transfer's three branches use their mean and
two differences from it. All the branches' activations are in memory at once, which the memory plan counts.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cosmos3.quant.formats import FP4_MAX, FP8_MAX, INT8_MAX, NVFP4_BLOCK, Format
from cosmos3.quant.precision import UNPAIRED, Pairing

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
CPU_TILE = 2**17  # Activations of each branch that a CPU rounds at once, so that the temporaries stay in its cache.


class InputFormat(NamedTuple):
    """How a native linear wants its activations."""

    format: Format
    scale: Tensor | None  # [] float32, calibrated; None scales each token as it comes
    pairing: Pairing = UNPAIRED


class Paired(NamedTuple):
    """A linear's output for paired rows. Whichever operation reads it recovers the branches on the way."""

    rows: Tensor  # For each token: every branch but the last, less the mean of all; then that mean.
    branches: int

    def unflatten(self, dim: int, sizes: tuple[int, ...]) -> "Paired":
        return Paired(self.rows.unflatten(dim, sizes), self.branches)


Rows = Tensor | Paired


def as_stored(y: Rows) -> tuple[Tensor, int]:
    """The tensor, and how many branches are paired in it."""
    return y if isinstance(y, Paired) else (y, 1)


class Quantized(NamedTuple):
    """Activations `[rows, in]`, ready for a native matmul."""

    codes: Tensor  # [rows, in] float8_e4m3fn or int8; NVFP4: [rows, in // 2] uint8
    scale: Tensor  # [] float32, or [rows, 1]
    block_scale: Tensor | None  # NVFP4: [rows, in // 16] float8_e4m3fn, row-major
    dtype: torch.dtype  # what they were, and so what the matmul returns
    branches: int = 1

    def output(self, product: Tensor) -> Rows:
        """What the `product` of these activations and a weight stands for."""
        return product if self.branches == 1 else Paired(product, self.branches)

    def values(self) -> Tensor:
        """What the codes stand for, in float32."""
        if self.block_scale is not None:
            return decode_nvfp4(self.codes, self.block_scale, self.scale, torch.float32)
        decode = decode_int8 if self.codes.dtype == torch.int8 else decode_fp8
        return decode(self.codes, self.scale, torch.float32)


class StoredWeight(NamedTuple):
    """A quantized weight `[out, in]`, as a linear holds it."""

    format: Format
    codes: Tensor  # [out, in] float8_e4m3fn or int8; NVFP4: [out, in // 2] uint8
    scale: Tensor  # [] float32, or [out, 1]
    block_scale: Tensor | None = None  # NVFP4: [out, in // 16] float8_e4m3fn


def to_e4m3(x: Tensor, scale: Tensor | float = 1.0) -> Tensor:
    """Round x / scale. Finite values saturate; an infinity becomes NaN, so that an overflow is not hidden."""
    return (x / scale).clamp_(-FP8_MAX, FP8_MAX).masked_fill_(x.isinf(), torch.nan).to(torch.float8_e4m3fn)


def e2m1_codes(x: Tensor) -> Tensor:
    """Round float32 to an index into `E2M1`, ties to the even code."""
    size = x.abs().clamp_(max=FP4_MAX)
    # Codes are 0.5 apart up to 2, 1 apart up to 4 and 2 apart above: three lines, of which the lowest holds.
    index = (2 * size).round_()
    index.clamp_(max=size.round().add_(2))
    index.clamp_(max=size.div_(2).round_().add_(4))
    return index.add_(x < 0, alpha=8).to(torch.uint8)


def pack_e2m1(x: Tensor) -> Tensor:
    """Round float32 `[rows, n]` to E2M1, and put the even column in the low nibble."""
    codes = e2m1_codes(x)
    return codes[:, 0::2] | (codes[:, 1::2] << 4)


def _by_branch(rows: Tensor, branches: int) -> tuple[Tensor, ...]:
    return rows.unflatten(0, (-1, branches)).unbind(1)


def _interleave(branches: list[Tensor]) -> Tensor:
    return torch.stack(branches, 1).flatten(0, 1)


def unpair(y: Rows, residual: Tensor | None = None) -> Tensor:
    """Each branch's own rows, added to `residual`."""
    if isinstance(y, Paired):
        *differences, mean = _by_branch(y.rows, y.branches)
        others = [mean + difference for difference in differences]
        last = reduce(torch.sub, differences, mean.float()).to(mean.dtype)  # Rounded once, as the others are.
        y = _interleave([*others, last])
    return y if residual is None else residual + y


def unpair_into(out: Tensor, values: Tensor, branches: int) -> None:
    """As `unpair` of float32 `values`, at the cost of a copy to `out`."""
    *differences, mean = _by_branch(values, branches)
    *others, last = _by_branch(out, branches)
    for difference, other in zip(differences, others, strict=True):
        torch.add(mean, difference, out=other)
    torch.sub(reduce(torch.sub, differences[:-1], mean), differences[-1], out=last)


def largest_magnitude(values: Tensor) -> Tensor:
    return values.abs().amax(-1, keepdim=True)


def quantize(x: Tensor, target: InputFormat) -> Quantized:
    return _quantize_tiles(lambda rows: x[rows], x, target)


def _quantize_tiles(produce: Callable[[slice], Tensor], like: Tensor, target: InputFormat) -> Quantized:
    """`produce` gives some rows of activations that are shaped `like` this. A GPU takes them all at once."""
    size = max(CPU_TILE // like.shape[-1], 1) * target.pairing.branches
    if not like.is_cpu or torch.compiler.is_compiling() or len(like) <= size:
        return quantize_with(largest_magnitude, produce(slice(None)), target)
    tiles = (produce(slice(start, start + size)) for start in range(0, len(like), size))
    return _join(torch.cat, [quantize_with(largest_magnitude, tile, target) for tile in tiles])


def quantize_with(reach: Callable[[Tensor], Tensor], x: Tensor, target: InputFormat) -> Quantized:
    """`reach` gives the magnitude that each row's scale must cover, in formats that scale each token."""

    def rounded(values: Tensor) -> Quantized:
        return Quantized(*_codes(values, target, reach), x.dtype, branches)

    branches, feedback = target.pairing
    if branches == 1:
        return rounded(x.float())
    *others, last = _by_branch(x, branches)
    mean = sum(others, last.float()).mul_(1 / branches)
    rounded_mean = rounded(mean)
    error = rounded_mean.values().sub_(mean)
    differences = [other - mean for other in others]
    differences[0] -= error * feedback  # As `alpha`, each guidance scale would be compiled anew.
    return _join(_interleave, [*map(rounded, differences), rounded_mean])


def _codes(
    values: Tensor, target: InputFormat, reach: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The first three fields of `Quantized`, for float32 rows."""
    scale = target.scale
    if scale is None:
        largest_code = INT8_MAX if target.format is Format.INT8 else FP8_MAX
        scale = (reach(values) / largest_code).clamp_(min=torch.finfo(torch.float32).tiny)
    if target.format is Format.INT8:
        return (values / scale).round_().to(torch.int8), scale, None
    if target.format is not Format.NVFP4:
        return to_e4m3(values, scale), scale, None
    blocks = values.unflatten(-1, (-1, NVFP4_BLOCK))
    block_scale = to_e4m3(blocks.abs().amax(-1), FP4_MAX * scale)
    step = (block_scale.float() * scale)[..., None]
    return pack_e2m1(torch.where(step > 0, blocks / step, 0).flatten(-2)), scale, block_scale


def _join(join: Callable[[list[Tensor]], Tensor], parts: Sequence[Quantized]) -> Quantized:
    """The rows of all `parts`, in the order that `join` gives them."""
    first = parts[0]
    block_scales = [part.block_scale for part in parts if part.block_scale is not None]
    return first._replace(
        codes=join([part.codes for part in parts]),
        scale=join([part.scale for part in parts]) if first.scale.ndim else first.scale,
        block_scale=join(block_scales) if block_scales else None,
    )


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], weight.float(), eps).to(x.dtype)


def rms_norm_quantize(x: Tensor, weight: Tensor, eps: float, target: InputFormat) -> Quantized:
    return _quantize_tiles(lambda rows: rms_norm(x[rows], weight, eps), x, target)


def activate(up: Rows, gate: Rows | None) -> Tensor:
    """SiLU(gate) x up, or ReLU(up) squared in a model without gates."""
    return F.relu(unpair(up)).square() if gate is None else F.silu(unpair(gate)) * unpair(up)


def activate_quantize(up: Rows, gate: Rows | None, target: InputFormat) -> Quantized:
    def produce(rows: slice) -> Tensor:
        return activate(_some_rows(up, rows), None if gate is None else _some_rows(gate, rows))

    return _quantize_tiles(produce, as_stored(up)[0], target)


def _some_rows(y: Rows, rows: slice) -> Rows:
    return Paired(y.rows[rows], y.branches) if isinstance(y, Paired) else y[rows]


def norm_rope(
    x: Rows,  # [tokens, heads, head_dim]
    weight: Tensor | None,  # [head_dim]; None skips the norm
    eps: float,
    cos: Tensor,  # [tokens, head_dim // 2] float32
    sin: Tensor,
) -> Tensor:
    """Normalise each head, then rotate channel j with channel j + head_dim / 2."""
    x = unpair(x)
    values = x.float() if weight is None else rms_norm(x.float(), weight, eps)
    (low, high), cos, sin = values.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat((low * cos - high * sin, high * cos + low * sin), -1).to(x.dtype)


def decode_fp8(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    readable = codes.is_cpu and codes.numel() and not torch.compiler.is_compiling()
    if readable and codes.view(torch.int8).max() < 0x7F and codes.view(torch.uint8).max() < 0xFF:
        # torch's CPU cast is not vectorised. Moved into a float16, every code but NaN reads as its value / 256.
        halves = codes.view(torch.int8).to(torch.int16).mul_(128).bitwise_and_(~0x4000).view(torch.float16)
        return halves.float().mul_(scale * 256).to(dtype)
    return (codes.float() * scale).to(dtype)


def decode_fp8_dynamic(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """With a scale for each row, which takes another kernel."""
    return decode_fp8(codes, scale, dtype)


def _e2m1_on(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.tensor(E2M1, device=device)
    return torch.stack(
        [torch.full((), value, device=device) for value in E2M1]
    )  # A CUDA graph cannot hold a host copy.


def look_up(packed: Tensor, pairs: Tensor, group: int) -> Tensor:
    """The float32 values `[rows, groups, group]` of 4-bit codes. `pairs` `[256, 2]` has those of each byte."""
    values = pairs.view(torch.int64).flatten().index_select(0, packed.flatten().int()).view(torch.float32)
    return values.view(len(packed), -1, group)


def decode_nvfp4(
    packed: Tensor,  # [rows, n // 2] uint8
    block_scale: Tensor,  # [rows, n // 16] float8_e4m3fn
    scale: Tensor,  # [] float32
    dtype: torch.dtype,
) -> Tensor:  # [rows, n]
    values = _e2m1_on(packed.device)
    pairs = torch.stack((values.repeat(16), values.repeat_interleave(16)), -1)  # [256, 2]: what each byte holds
    blocks = look_up(packed, pairs, NVFP4_BLOCK)
    return blocks.mul_((block_scale.float() * scale)[..., None]).flatten(-2).to(dtype)


def decode_int8(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (codes * scale).to(dtype)


def swizzle(block_scale: Tensor) -> Tensor:
    """Lay NVFP4 block scales out as cuBLAS reads them: tiles of 128 x 4, each stored as 32 x 4 x 4."""
    rows, columns = block_scale.shape
    padded = F.pad(block_scale.view(torch.uint8), (0, -columns % 4, 0, -rows % 128))
    tiles = padded.view(len(padded) // 128, 4, 32, -1, 4)  # [tile row, row // 32, row % 32, tile column, column]
    return tiles.permute(0, 3, 2, 1, 4).flatten().view(torch.float8_e4m3fn)


def unswizzle(block_scale: Tensor) -> Tensor:
    """The inverse of `swizzle`, for scales that were saved in their padded shape."""
    tiles = block_scale.view(torch.uint8).view(len(block_scale) // 128, -1, 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(block_scale.shape).view(torch.float8_e4m3fn)


def scale_sums(sums: Tensor, row_scale: Tensor, column_scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn a matmul's unscaled `[rows, out]` into values; the scales are `[rows, 1]` and `[out, 1]`."""
    return (sums * column_scale.T * row_scale).to(dtype)

"""The operations around the matmuls, in plain torch. They define the rounding of every format."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cosmos3.quant.formats import FP4_MAX, FP8_MAX, INT8_MAX, NVFP4_BLOCK, Format

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


class InputFormat(NamedTuple):
    """How a native linear wants its activations."""

    format: Format
    scale: Tensor | None  # [] float32, calibrated; INT8 scales each token as it comes


class Quantized(NamedTuple):
    """Activations `[rows, in]`, ready for a native matmul."""

    codes: Tensor  # [rows, in] float8_e4m3fn or int8; NVFP4: [rows, in // 2] uint8
    scale: Tensor  # [] float32; INT8: [rows, 1]
    block_scale: Tensor | None  # NVFP4: [rows, in // 16] float8_e4m3fn, row-major
    dtype: torch.dtype  # what they were, and so what the matmul returns


class StoredWeight(NamedTuple):
    """A quantized weight `[out, in]`, as a linear holds it."""

    format: Format
    codes: Tensor  # [out, in] float8_e4m3fn or int8; NVFP4: [out, in // 2] uint8
    scale: Tensor  # [] float32; INT8: [out, 1]
    block_scale: Tensor | None = None  # NVFP4: [out, in // 16] float8_e4m3fn


def to_e4m3(x: Tensor, scale: Tensor | float = 1.0) -> Tensor:
    """Round x / scale. Finite values saturate; an infinity becomes NaN, so that an overflow is not hidden."""
    return (x / scale).clamp_(-FP8_MAX, FP8_MAX).masked_fill_(x.isinf(), torch.nan).to(torch.float8_e4m3fn)


def e2m1_codes(x: Tensor) -> Tensor:
    """Round float32 to an index into `E2M1`, ties to the even code."""
    size = x.abs().clamp(max=FP4_MAX)
    # Codes are 0.5 apart up to 2, 1 apart up to 4 and 2 apart above: three lines, of which the lowest holds.
    index = torch.minimum(torch.minimum((2 * size).round(), size.round() + 2), (size / 2).round() + 4)
    return (index + 8 * (x < 0)).to(torch.uint8)


def pack_e2m1(x: Tensor) -> Tensor:
    """Round float32 `[rows, n]` to E2M1, and put the even column in the low nibble."""
    codes = e2m1_codes(x)
    return codes[:, 0::2] | (codes[:, 1::2] << 4)


def quantize(x: Tensor, target: InputFormat) -> Quantized:
    values = x.float()
    if target.scale is None:
        scale = (values.abs().amax(-1, keepdim=True) / INT8_MAX).clamp(min=torch.finfo(torch.float32).tiny)
        return Quantized((values / scale).round().to(torch.int8), scale, None, x.dtype)
    if target.format is Format.FP8:
        return Quantized(to_e4m3(values, target.scale), target.scale, None, x.dtype)
    blocks = values.unflatten(-1, (-1, NVFP4_BLOCK))
    block_scale = to_e4m3(blocks.abs().amax(-1), FP4_MAX * target.scale)
    step = (block_scale.float() * target.scale)[..., None]
    codes = pack_e2m1(torch.where(step > 0, blocks / step, 0).flatten(-2))
    return Quantized(codes, target.scale, block_scale, x.dtype)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], weight.float(), eps).to(x.dtype)


def rms_norm_quantize(x: Tensor, weight: Tensor, eps: float, target: InputFormat) -> Quantized:
    return quantize(rms_norm(x, weight, eps), target)


def activate(up: Tensor, gate: Tensor | None) -> Tensor:
    """SiLU(gate) x up, or ReLU(up) squared in a model without gates."""
    return F.relu(up).square() if gate is None else F.silu(gate) * up


def activate_quantize(up: Tensor, gate: Tensor | None, target: InputFormat) -> Quantized:
    return quantize(activate(up, gate), target)


def norm_rope(
    x: Tensor,  # [tokens, heads, head_dim]
    weight: Tensor | None,  # [head_dim]; None skips the norm
    eps: float,
    cos: Tensor,  # [tokens, head_dim // 2] float32
    sin: Tensor,
) -> Tensor:
    """Normalise each head, then rotate channel j with channel j + head_dim / 2."""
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


def _e2m1_on(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.tensor(E2M1, device=device)
    return torch.stack(
        [torch.full((), value, device=device) for value in E2M1]
    )  # A CUDA graph cannot hold a host copy.


def decode_nvfp4(
    packed: Tensor,  # [rows, n // 2] uint8
    block_scale: Tensor,  # [rows, n // 16] float8_e4m3fn
    scale: Tensor,  # [] float32
    dtype: torch.dtype,
) -> Tensor:  # [rows, n]
    values = _e2m1_on(packed.device)
    pairs = torch.stack((values.repeat(16), values.repeat_interleave(16)), -1)  # [256, 2]: what each byte holds
    blocks = pairs.view(torch.int64).flatten().index_select(0, packed.flatten().int()).view(torch.float32)
    blocks = blocks.view(len(packed), -1, NVFP4_BLOCK)
    return blocks.mul_((block_scale.float() * scale)[..., None]).flatten(-2).to(dtype)


def decode_int8(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (codes * scale).to(dtype)


def swizzle(block_scale: Tensor) -> Tensor:
    """Lay NVFP4 block scales out as cuBLAS reads them: tiles of 128 x 4, each stored as 32 x 4 x 4."""
    rows, columns = block_scale.shape
    padded = F.pad(block_scale.view(torch.uint8), (0, -columns % 4, 0, -rows % 128))
    tiles = padded.view(len(padded) // 128, 4, 32, -1, 4)  # [tile row, row // 32, row % 32, tile column, column]
    return tiles.permute(0, 3, 2, 1, 4).flatten().view(torch.float8_e4m3fn)


def scale_sums(sums: Tensor, row_scale: Tensor, column_scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn an integer matmul's int32 `[rows, out]` into values; the scales are `[rows, 1]` and `[out, 1]`."""
    return (sums * column_scale.T * row_scale).to(dtype)

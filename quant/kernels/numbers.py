"""What the kernels share: 64-bit indices, reading paired rows, and conversions that round exactly as torch's."""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))
NAN_BITS = tl.constexpr(0x7FC00000)  # Triton takes a NaN constant for a global that has changed since compiling.
E4M3_SHIFT = tl.constexpr(2.0**120)  # Between the exponent biases of E4M3 and float32.
ROUNDER = tl.constexpr(1.5 * 2**23)  # Adding it leaves the nearest integer, ties to even, in a float32's low bits.


@triton.jit
def indices(tile: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The indices in a tile. They are 64-bit, and so is every offset made from them."""
    return tl.cast(tile, tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def round_like(x: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    return x.to(pointer.dtype.element_ty).to(tl.float32)


@triton.jit
def load_branch(first: tl.tensor, mask: tl.tensor, branch: tl.tensor, stride: int, BRANCHES: tl.constexpr) -> tl.tensor:
    """One branch's values in float32, from paired rows. `first` points into their token's first row."""
    x = tl.load(first + (BRANCHES - 1) * stride, mask, other=0.0).to(tl.float32)
    for index in tl.static_range(BRANCHES - 1):
        difference = tl.load(first + index * stride, mask, other=0.0).to(tl.float32)
        x = tl.where(branch == index, x + difference, tl.where(branch == BRANCHES - 1, x - difference, x))
    return round_like(x, first)


@triton.jit
def nan_where(condition: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(condition, NAN_BITS, x.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """|x|, with infinity for NaN, which `tl.max` would skip."""
    return tl.where(x == x, tl.abs(x), INF)


@triton.jit
def to_int8(x: tl.tensor) -> tl.tensor:
    return (x + ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def to_e4m3(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """x / scale. The cast saturates, so an infinite x is first made NaN."""
    bits = nan_where(tl.abs(x) == INF, tl.div_rn(x, scale)).to(tl.int32, bitcast=True)
    # On sm_89 Triton casts by way of a truncated float16, which would take a value just above a tie for the tie.
    # So the lowest bit that survives is set if any of the 13 below it is.
    return (bits | (((bits & 0x1FFF) + 0x1FFF) & 0x2000)).to(tl.float32, bitcast=True).to(tl.float8e4nv)


@triton.jit
def to_e2m1(x: tl.tensor) -> tl.tensor:
    """One code per byte, by the three lines of `torch_ops.pack_e2m1`."""
    size = tl.minimum(tl.abs(x), 6.0)
    index = tl.minimum(tl.minimum(2.0 * size + ROUNDER, size + ROUNDER + 2.0), 0.5 * size + ROUNDER + 4.0)
    return (index.to(tl.int32, bitcast=True) | tl.where(x < 0, 8, 0)).to(tl.uint8)


@triton.jit
def from_e4m3(byte: tl.tensor) -> tl.tensor:
    """Moved into a float32, a code reads as its value / 2**120. This needs no FP8 instruction, so it runs on sm_80."""
    bits = (byte.to(tl.int8, bitcast=True).to(tl.int32) << 20) & ~0x78000000  # One copy of the sign stays.
    value = bits.to(tl.float32, bitcast=True) * E4M3_SHIFT
    return nan_where(tl.abs(value) == 480.0, value)  # What the code for NaN would be as a number.


@triton.jit
def from_e2m1(nibble: tl.tensor) -> tl.tensor:
    """Moved into a float16, the low four bits read as their value / 2**14."""
    bits = nibble.to(tl.int32)
    half = (((bits & 8) << 12) | ((bits & 7) << 9)).to(tl.uint16).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * 16384.0

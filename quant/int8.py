"""INT8 W8A8: a scale per output channel for weights, and per token for activations."""

import functools
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from cosmos3.quant import ops
from cosmos3.quant.formats import INT8_MAX, Format
from cosmos3.quant.fp8 import static_scale
from cosmos3.quant.linear import TILE_ROWS, Linear
from cosmos3.quant.torch_ops import Quantized, Rows

MIN_CUDA_ROWS = 32  # cuBLAS's integer matmul refuses 16 rows or fewer.


class Int8Linear(Linear):
    format, quantizing_copies = Format.INT8, 2

    @staticmethod
    def layout(in_features: int, out_features: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        return {"weight": ((out_features, in_features), torch.int8), "weight_scale": ((out_features, 1), torch.float32)}

    @staticmethod
    def pack(weight: Tensor, input_amax: Tensor) -> dict[str, Tensor]:
        """Scale each row so that columns 2i and 2i + 1 also *sum* to a code.

        AVX2 adds the products of such a pair in 16 bits and saturates. With |sum| <= 128 that cannot happen,
        so its kernel is exact on full-range activations. It costs about half a bit of weight precision.
        """
        codes, scales = [], []
        for rows in map(Tensor.float, weight.split(TILE_ROWS)):
            pair_sums = rows.unflatten(-1, (-1, 2)).sum(-1)
            reach = torch.maximum(rows.abs().amax(-1, keepdim=True), pair_sums.abs().amax(-1, keepdim=True))
            scales.append(static_scale(reach, INT8_MAX))
            codes.append((rows / scales[-1]).round().to(torch.int8))
        return {"weight": torch.cat(codes), "weight_scale": torch.cat(scales)}

    def decode(self, rows: slice, dtype: torch.dtype) -> Tensor:
        return ops.decode_int8(self.weight[rows], self.weight_scale[rows], dtype)

    def native(self, x: Quantized) -> Rows:
        if not x.codes.is_cpu:
            return x.output(self.scaled_mm(x))
        multiply = fastest_kernel()(x.codes)

        def tile(rows: slice) -> Tensor:
            return multiply(self.weight[rows]).mul_(self.weight_scale[rows].T).mul_(x.scale)

        if torch.compiler.is_compiling():  # It cannot write to every other row, and fuses the unpairing by itself.
            return x.output(self.by_tiles(tile, len(x.codes), x.dtype))
        return self.by_tiles(tile, len(x.codes), x.dtype, x.branches)

    def scaled_mm(self, x: Quantized) -> Tensor:
        count = x.codes.shape[0]
        codes = x.codes.contiguous() if count >= MIN_CUDA_ROWS else F.pad(x.codes, (0, 0, 0, MIN_CUDA_ROWS - count))
        return ops.scale_sums(torch._int_mm(codes, self.weight.T)[:count], x.scale, self.weight_scale, x.dtype)


# Which integer matmul is fastest on a CPU, or even right, depends on the processor, so they are tried.
# Each takes activations `[rows, in]` int8; its result takes weights `[out, in]` int8 and gives float32 sums.
Kernel = Callable[[Tensor], Callable[[Tensor], Tensor]]


def onednn(codes: Tensor) -> Callable[[Tensor], Tensor]:
    unsigned = codes.view(torch.uint8) ^ 0x80  # Adds 128, which the zero point takes off again.

    def multiply(weight: Tensor) -> Tensor:
        packed = torch.ops.onednn.qlinear_prepack(weight, list(codes.shape))
        scales, zeros = torch.ones(len(weight)), torch.zeros(len(weight), dtype=torch.int64)
        return torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 128, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )

    return multiply


def int_mm(codes: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda weight: torch._int_mm(codes, weight.T).float()


def float32(codes: Tensor) -> Callable[[Tensor], Tensor]:
    """The last resort, for a processor on which no integer kernel is right."""
    values = codes.float()
    return lambda weight: F.linear(values, weight.float())


@functools.cache
def fastest_kernel() -> Kernel:
    rng = torch.Generator().manual_seed(0)
    codes = torch.randint(-127, 128, (256, 1024), generator=rng, dtype=torch.int8)
    weight = torch.randint(-64, 65, (512, 1024), generator=rng, dtype=torch.int8)
    codes[0], weight[0], weight[1, ::2], weight[1, 1::2] = 127, 64, -127, -1  # The extremes that the format allows.
    expected = float32(codes)(weight)  # Exact: no sum here passes 2**24.

    def seconds(kernel: Kernel) -> float:
        try:
            if not torch.equal(kernel(codes)(weight), expected):
                return float("inf")
        except (RuntimeError, AttributeError):  # This build of torch lacks it.
            return float("inf")
        start = time.perf_counter()
        kernel(codes)(weight)
        return time.perf_counter() - start

    times: dict[Kernel, float] = {kernel: min(seconds(kernel) for _ in range(2)) for kernel in (onednn, int_mm)}
    best = min(times, key=times.__getitem__)
    return best if times[best] < float("inf") else float32

"""INT8 W8A8: a scale per output channel for weights, and per token for activations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cosmos3.quant import ops
from cosmos3.quant.formats import INT8_MAX, Format
from cosmos3.quant.fp8 import static_scale
from cosmos3.quant.int8_cpu import fastest_kernel
from cosmos3.quant.linear import Linear
from cosmos3.quant.torch_ops import Quantized, Rows, unpair_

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
        weight = weight.float()
        pair_sums = weight.unflatten(-1, (-1, 2)).sum(-1)
        reach = torch.maximum(weight.abs().amax(-1, keepdim=True), pair_sums.abs().amax(-1, keepdim=True))
        scale = static_scale(reach, INT8_MAX)
        return {"weight": (weight / scale).round().to(torch.int8), "weight_scale": scale}

    def decode(self, rows: slice, dtype: torch.dtype) -> Tensor:
        return ops.decode_int8(self.weight[rows], self.weight_scale[rows], dtype)

    def native(self, x: Quantized) -> Rows:
        if not x.codes.is_cpu:
            return x.output(self.scaled_mm(x))
        multiply = fastest_kernel()(x.codes)

        def tile(rows: slice) -> Tensor:
            values = multiply(self.weight[rows]).mul_(self.weight_scale[rows].T).mul_(x.scale)
            return unpair_(values, x.branches)  # Here it is still in the cache.

        return self.by_tiles(tile, len(x.codes), x.dtype)

    def scaled_mm(self, x: Quantized) -> Tensor:
        count = x.codes.shape[0]
        codes = x.codes.contiguous() if count >= MIN_CUDA_ROWS else F.pad(x.codes, (0, 0, 0, MIN_CUDA_ROWS - count))
        return ops.scale_sums(torch._int_mm(codes, self.weight.T)[:count], x.scale, self.weight_scale, x.dtype)

"""FP8 (E4M3) weights and activations under one static scale each, as ModelOpt stores them."""

import torch
from torch import Tensor

from cosmos3.quant import ops
from cosmos3.quant.formats import FP8_MAX, Format
from cosmos3.quant.kernels.cublas import scaled_matmul
from cosmos3.quant.linear import Linear
from cosmos3.quant.ops import InputFormat, Quantized, StoredWeight


def static_scale(amax: Tensor, largest_code: float) -> Tensor:
    """The scale that maps `amax` to the largest code. Any scale serves a tensor of zeros."""
    return torch.where(amax == 0, 1.0, amax.float() / largest_code)


class Fp8Linear(Linear):
    format = Format.FP8
    weight_scale: Tensor
    input_scale: Tensor

    @staticmethod
    def layout(in_features: int, out_features: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        return {
            "weight": ((out_features, in_features), torch.float8_e4m3fn),
            "weight_scale": ((), torch.float32),
            "input_scale": ((), torch.float32),
        }

    @staticmethod
    def pack(weight: Tensor, input_amax: Tensor) -> dict[str, Tensor]:
        scale = static_scale(weight.abs().max(), FP8_MAX)
        codes = ops.to_e4m3(weight.float(), scale)
        return {"weight": codes, "weight_scale": scale, "input_scale": static_scale(input_amax, FP8_MAX)}

    def decode(self, rows: slice, dtype: torch.dtype) -> Tensor:
        return ops.decode_fp8(self.weight[rows], self.weight_scale, dtype)

    def stored(self) -> StoredWeight:
        return StoredWeight(self.format, self.weight, self.weight_scale)

    def input_format(self) -> InputFormat:
        return InputFormat(self.format, self.input_scale)

    def native(self, x: Quantized) -> Tensor:
        if x.codes.is_cpu:
            return self.a16(ops.decode_fp8(x.codes, x.scale, torch.float32)).to(x.dtype)
        return self.scaled_mm(x)

    def scaled_mm(self, x: Quantized) -> Tensor:
        return scaled_matmul(x.codes, self.weight, [x.scale], [self.weight_scale], x.dtype)

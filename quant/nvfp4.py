"""NVFP4: E2M1 codes with an E4M3 scale per 16 channels and a float32 scale per tensor, as ModelOpt stores them."""

import torch
from torch import Tensor

from cosmos3.quant import gptq, ops, torch_ops
from cosmos3.quant.formats import FP4_MAX, FP8_MAX, NVFP4_BLOCK, Format
from cosmos3.quant.fp8 import modelopt_declaration, scaled_matmul, static_scale
from cosmos3.quant.linear import Linear
from cosmos3.quant.torch_ops import Quantized, Rows, StoredWeight

SMALLEST_E4M3 = 2.0**-9
# The block scales that GPTQ tries, counted from the smallest that clips nothing. E4M3 has eight to an octave.
SCALE_OFFSETS = range(-4, 8)


class Nvfp4Linear(Linear):
    format, is_calibrated, quantizing_copies = Format.NVFP4, True, 4
    declaration = modelopt_declaration(format, group_size=NVFP4_BLOCK)
    weight_scale_2: Tensor

    @staticmethod
    def layout(in_features: int, out_features: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        return {
            "weight": ((out_features, in_features // 2), torch.uint8),
            "weight_scale": ((out_features, in_features // NVFP4_BLOCK), torch.float8_e4m3fn),
            "weight_scale_2": ((), torch.float32),
            "input_scale": ((), torch.float32),
        }

    @staticmethod
    def pack(weight: Tensor, input_amax: Tensor) -> dict[str, Tensor]:
        scale = static_scale(weight.abs().max(), FP4_MAX * FP8_MAX)
        blocks = weight.float().unflatten(-1, (-1, NVFP4_BLOCK))
        block_scale = blocks.abs().amax(-1) / (FP4_MAX * scale)
        block_scale = torch_ops.to_e4m3(torch.where(block_scale > 0, block_scale, 1.0).clamp(min=SMALLEST_E4M3))
        return {
            "weight": torch_ops.pack_e2m1((blocks / (block_scale.float() * scale)[..., None]).flatten(-2)),
            "weight_scale": block_scale,
            "weight_scale_2": scale,
            "input_scale": static_scale(input_amax, FP4_MAX * FP8_MAX),
        }

    @classmethod
    def export(cls, weight: Tensor, input_amax: Tensor, hessian: gptq.Hessian | None = None) -> dict[str, Tensor]:
        tensors = cls.pack(weight, input_amax)
        if hessian is None:
            return tensors
        scale = 2 * tensors["weight_scale_2"]  # Leaves the largest block an octave of scales to try.
        every = torch.arange(1, 0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
        steps, offsets = (tensor.to(hessian.order.device) for tensor in (every * scale, torch.tensor(SCALE_OFFSETS)))

        def scales_to_try(block: Tensor) -> Tensor:
            unclipped = torch.searchsorted(steps, block.abs().amax(0) / FP4_MAX)
            return steps[(unclipped + offsets[:, None]).clamp_(0, len(steps) - 1)]

        values, block_steps = gptq.rounded(weight, hessian, scales_to_try, _nearest_e2m1)
        codes, block_scale = torch_ops.pack_e2m1(values).cpu(), torch_ops.to_e4m3(block_steps.cpu(), scale)
        return tensors | {"weight": codes, "weight_scale": block_scale, "weight_scale_2": scale}

    def decode(self, rows: slice, dtype: torch.dtype) -> Tensor:
        return ops.decode_nvfp4(self.weight[rows], self.weight_scale[rows], self.weight_scale_2, dtype)

    def stored(self) -> StoredWeight:
        return StoredWeight(self.format, self.weight, self.weight_scale_2, self.weight_scale)

    def native(self, x: Quantized) -> Rows:
        assert x.block_scale is not None
        if x.codes.is_cpu:
            return x.output(self.a16(ops.decode_nvfp4(x.codes, x.block_scale, x.scale, torch.float32)).to(x.dtype))
        return x.output(self.scaled_mm(x))

    def scaled_mm(self, x: Quantized) -> Tensor:
        assert x.block_scale is not None
        # The weight's scales are swizzled at each call, which keeps one copy of them for both paths.
        scales = [torch_ops.swizzle(x.block_scale), x.scale]
        weight_scales = [torch_ops.swizzle(self.weight_scale), self.weight_scale_2]
        return scaled_matmul(x.codes, self.weight, scales, weight_scales, x.dtype)


def _nearest_e2m1(x: Tensor) -> Tensor:
    """The values of `e2m1_codes`, in a third of the operations. It overwrites `x`."""
    power_of_two = (x.clamp_(-FP4_MAX, FP4_MAX).view(torch.int32) & 0x7F800000).view(torch.float32)
    spacing = power_of_two.clamp_(min=1).mul_(0.5)
    return x.div_(spacing).round_().mul_(spacing)

"""Formats that other tools write, and that only save memory: activations stay at 16 bits in every step."""

import math

import torch
from torch import Tensor

from cosmos3.quant import ops
from cosmos3.quant.formats import Format
from cosmos3.quant.linear import Linear
from cosmos3.quant.torch_ops import look_up

MAX_ROTATION = 256  # Columns that are rotated together.


class Nf4Linear(Linear):
    """bitsandbytes' NormalFloat (Dettmers et al., 2023): 16 levels, under a scale for each 64 columns."""

    format, column_group = Format.NF4, 64
    weight_levels: Tensor  # The two values that each byte stands for.

    @classmethod
    def layout(cls, in_features: int, out_features: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        return {
            "weight": ((out_features, in_features // 2), torch.uint8),
            "weight_scale": ((out_features, in_features // cls.column_group), torch.float32),
            "weight_levels": ((256, 2), torch.float32),
        }

    def decode(self, rows: slice, dtype: torch.dtype) -> Tensor:
        groups = look_up(self.weight[rows], self.weight_levels, self.column_group)
        return groups.mul_(self.weight_scale[rows, :, None]).flatten(1).to(dtype)


class RotatedLinear(Linear):
    """ComfyUI's ConvRot: a Hadamard matrix has turned each group of the weight's columns, to spread its outliers.

    That matrix is symmetric and its own inverse, so turning the input in the same way cancels it.
    """

    weight_rotation: Tensor  # Block-diagonal, if the groups are smaller than it is.

    @classmethod
    def layout(cls, in_features: int, out_features: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        side = math.gcd(in_features, MAX_ROTATION)
        return {"weight_rotation": ((side, side), torch.float32)}

    def rotate(self, x: Tensor) -> Tensor:
        rotation = self.weight_rotation.to(torch.float32 if x.is_cpu else x.dtype)
        return (x.reshape(-1, len(rotation)).to(rotation.dtype) @ rotation).view(x.shape).to(x.dtype)

    def a16(self, x: Tensor) -> Tensor:
        return super().a16(self.rotate(x))


class RotatedInt8Linear(RotatedLinear):
    format = Format.CONVROT_INT8

    @classmethod
    def layout(cls, in_features: int, out_features: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        return super().layout(in_features, out_features) | {
            "weight": ((out_features, in_features), torch.int8),
            "weight_scale": ((out_features, 1), torch.float32),
        }

    def decode(self, rows: slice, dtype: torch.dtype) -> Tensor:
        return ops.decode_int8(self.weight[rows], self.weight_scale[rows], dtype)


class RotatedInt4Linear(RotatedLinear):
    format, column_group = Format.CONVROT_INT4, 32
    weight_levels: Tensor
    weight_zeros: Tensor

    @classmethod
    def layout(cls, in_features: int, out_features: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        groups = (out_features, in_features // cls.column_group), torch.bfloat16
        return super().layout(in_features, out_features) | {
            "weight": ((out_features, in_features // 2), torch.uint8),
            "weight_scale": groups,
            "weight_zeros": groups,
            "weight_levels": ((256, 2), torch.float32),
        }

    def decode(self, rows: slice, dtype: torch.dtype) -> Tensor:
        groups = look_up(self.weight[rows], self.weight_levels, self.column_group)
        groups.mul_(self.weight_scale[rows, :, None]).add_(self.weight_zeros[rows, :, None])
        return groups.flatten(1).to(dtype)

"""FP8 (E4M3): under ModelOpt's static scales, or under dynamic ones. NVFP4 shares the call of the matmul."""

import sys
import threading
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cosmos3.quant import gptq, ops, torch_ops
from cosmos3.quant.formats import FP8_MAX, Format
from cosmos3.quant.linear import TILE_ROWS, Linear
from cosmos3.quant.torch_ops import Quantized, Rows

# torch copies the product of NVFP4's tensor scales into one buffer per GPU, which the matmul then reads.
_nvfp4_lock = threading.Lock()


def static_scale(amax: Tensor, largest_code: float) -> Tensor:
    """The scale that maps `amax` to the largest code. Any scale serves a tensor of zeros."""
    return torch.where(amax == 0, 1.0, amax.float() / largest_code)


def modelopt_declaration(fmt: Format, **grouping: int) -> dict[str, Any]:
    numbers = {"dynamic": False, "num_bits": fmt.bits, "type": "float"} | grouping
    group = {"input_activations": numbers, "weights": numbers, "targets": ["Linear"]}
    return {"quant_method": "modelopt", "config_groups": {"group_0": group}} | grouping


class Fp8Linear(Linear):
    format, is_calibrated, quantizing_copies = Format.FP8, True, 2
    declaration = modelopt_declaration(format) | {"quant_type": "FP8_FP8", "weight_only": False}
    declaration |= {"calib_cfg": {"method": "max"}}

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
        codes = torch_ops.to_e4m3(weight.float(), scale)
        return {"weight": codes, "weight_scale": scale, "input_scale": static_scale(input_amax, FP8_MAX)}

    @classmethod
    def export(cls, weight: Tensor, input_amax: Tensor, hessian: gptq.Hessian | None = None) -> dict[str, Tensor]:
        scale = (tensors := cls.pack(weight, input_amax))["weight_scale"]
        if hessian is not None:
            steps = scale.to(hessian.order.device).expand(1, len(weight))
            values, _ = gptq.rounded(weight, hessian, lambda _: steps, lambda x: torch_ops.to_e4m3(x).float())
            tensors["weight"] = torch_ops.to_e4m3(values).cpu()
        return tensors | {  # NVIDIA's checkpoints repeat the scales under ModelOpt's own names.
            "weight_quantizer._scale": scale.clone(),
            "weight_quantizer._amax": scale * FP8_MAX,
            "input_quantizer._amax": tensors["input_scale"] * FP8_MAX,
        }

    def decode(self, rows: slice, dtype: torch.dtype) -> Tensor:
        return ops.decode_fp8(self.weight[rows], self.weight_scale, dtype)

    def native(self, x: Quantized) -> Rows:
        if x.codes.is_cpu:
            return x.output(self.a16(ops.decode_fp8(x.codes, x.scale, torch.float32)).to(x.dtype))
        return x.output(self.scaled_mm(x))

    def scaled_mm(self, x: Quantized) -> Tensor:
        return scaled_matmul(x.codes, self.weight, [x.scale], [self.weight_scale], x.dtype)


class DynamicFp8Linear(Linear):
    """A scale for each output channel and for each token, so it needs no calibration."""

    format, quantizing_copies = Format.FP8_DYNAMIC, 2

    @staticmethod
    def layout(in_features: int, out_features: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        return {
            "weight": ((out_features, in_features), torch.float8_e4m3fn),
            "weight_scale": ((out_features, 1), torch.float32),
        }

    @staticmethod
    def pack(weight: Tensor, input_amax: Tensor) -> dict[str, Tensor]:
        """Each row's scale is the whole weight's, halved as often as the row allows.

        A float's precision is relative, so a row's own scale adds only range. Halving gives that range, and leaves
        every other value as a stored FP8 checkpoint has it.
        """
        largest = torch.cat([rows.abs().amax(-1, keepdim=True) for rows in weight.split(TILE_ROWS)]).float()
        halvings = (largest.max() / largest).log2().floor().nan_to_num(0, posinf=0)
        scale = static_scale(largest.max(), FP8_MAX) / 2**halvings  # An infinite weight shows in it.
        tiles = zip(weight.split(TILE_ROWS), scale.split(TILE_ROWS), strict=True)
        codes = [torch_ops.to_e4m3(rows.float(), own) for rows, own in tiles]
        return {"weight": torch.cat(codes), "weight_scale": scale}

    def decode(self, rows: slice, dtype: torch.dtype) -> Tensor:
        return ops.decode_fp8_dynamic(self.weight[rows], self.weight_scale[rows], dtype)

    def native(self, x: Quantized) -> Rows:
        if x.codes.is_cpu:
            return x.output(self.a16(ops.decode_fp8_dynamic(x.codes, x.scale, torch.float32)).to(x.dtype))
        return x.output(self.scaled_mm(x))

    def scaled_mm(self, x: Quantized) -> Tensor:
        if x.dtype == torch.bfloat16 and sys.platform != "win32":  # Only there has torch a matmul with such scales.
            return scaled_matmul(x.codes, self.weight, [x.scale], [self.weight_scale.T], x.dtype)
        one = [x.scale.new_ones(())]
        sums = scaled_matmul(x.codes, self.weight, one, one, torch.float32)
        return torch_ops.scale_sums(sums, x.scale, self.weight_scale, x.dtype)


def scaled_matmul(
    codes: Tensor,  # [rows, in] float8_e4m3fn; NVFP4: [rows, in // 2] uint8
    weight: Tensor,  # [out, in], likewise
    scales: list[Tensor],  # FP8: the tensor's scale, or each row's. NVFP4: swizzled block scales, then the tensor's.
    weight_scales: list[Tensor],
    dtype: torch.dtype,
) -> Tensor:
    # The compiler gets an opaque call: torch 2.11 cannot trace `F.scaled_mm`, and 2.13 cannot lower swizzled scales.
    multiply = _opaque_scaled_mm if torch.compiler.is_compiling() else _scaled_mm
    return multiply(codes, weight, scales, weight_scales, dtype)


def _scaled_mm(
    codes: Tensor, weight: Tensor, scales: list[Tensor], weight_scales: list[Tensor], dtype: torch.dtype
) -> Tensor:
    codes = codes.contiguous().flatten().view(codes.shape)  # A lone row is contiguous under any stride.
    whole = F.ScalingType.TensorWise
    if codes.dtype == torch.float8_e4m3fn:
        kind = F.ScalingType.RowWise if scales[0].ndim else whole
        # Tensor cores keep their own, narrower sums, as in NVIDIA's framework and ModelOpt.
        return F.scaled_mm(codes, weight.T, scales, kind, weight_scales, kind, output_dtype=dtype, use_fast_accum=True)
    a, b = codes.view(torch.float4_e2m1fn_x2), weight.view(torch.float4_e2m1fn_x2).T
    levels = [F.ScalingType.BlockWise1x16, whole]
    swizzles = [F.SwizzleType.SWIZZLE_32_4_4, F.SwizzleType.NO_SWIZZLE]  # CUDA insists on one for each level.
    with _nvfp4_lock:
        return F.scaled_mm(a, b, scales, levels, weight_scales, levels, swizzles, swizzles, output_dtype=dtype)


_opaque_scaled_mm = torch.library.custom_op("cosmos3::scaled_mm", _scaled_mm, mutates_args=())
_opaque_scaled_mm.register_fake(_scaled_mm)

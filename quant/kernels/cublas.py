"""The call into cuBLAS's FP8 and NVFP4 matmuls, with the layouts that they demand."""

import threading

import torch
import torch.nn.functional as F
from torch import Tensor

# torch copies the product of NVFP4's tensor scales into one buffer per GPU, which the matmul then reads.
_nvfp4_lock = threading.Lock()


def scaled_matmul(
    codes: Tensor,  # [rows, in] float8_e4m3fn; NVFP4: [rows, in // 2] uint8
    weight: Tensor,  # [out, in], likewise
    scales: list[Tensor],  # FP8: the tensor's scale. NVFP4: the swizzled block scales, then the tensor's.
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
        # Tensor cores keep their own, narrower sums, as in NVIDIA's framework and ModelOpt.
        return F.scaled_mm(
            codes, weight.T, scales, whole, weight_scales, whole, output_dtype=dtype, use_fast_accum=True
        )
    a, b = codes.view(torch.float4_e2m1fn_x2), weight.view(torch.float4_e2m1fn_x2).T
    levels = [F.ScalingType.BlockWise1x16, whole]
    swizzles = [F.SwizzleType.SWIZZLE_32_4_4, F.SwizzleType.NO_SWIZZLE]  # CUDA insists on one for each level.
    with _nvfp4_lock:
        return F.scaled_mm(a, b, scales, levels, weight_scales, levels, swizzles, swizzles, output_dtype=dtype)


_opaque_scaled_mm = torch.library.custom_op("cosmos3::scaled_mm", _scaled_mm, mutates_args=())
_opaque_scaled_mm.register_fake(_scaled_mm)

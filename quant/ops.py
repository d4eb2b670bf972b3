"""The operations that run as Triton kernels on a GPU, once those have been checked against `torch_ops`."""

import torch.nn.functional as F
from torch import Tensor

from cosmos3.quant import torch_ops
from cosmos3.quant.formats import Format
from cosmos3.quant.kernels.dispatch import with_kernel
from cosmos3.quant.torch_ops import Paired, Rows

quantize = with_kernel(torch_ops.quantize)
rms_norm = with_kernel(torch_ops.rms_norm)
rms_norm_quantize = with_kernel(torch_ops.rms_norm_quantize)
activate = with_kernel(torch_ops.activate)
activate_quantize = with_kernel(torch_ops.activate_quantize)
norm_rope = with_kernel(torch_ops.norm_rope)
unpair = with_kernel(torch_ops.unpair)
decode_fp8 = with_kernel(torch_ops.decode_fp8)
decode_fp8_dynamic = with_kernel(torch_ops.decode_fp8_dynamic)
decode_nvfp4 = with_kernel(torch_ops.decode_nvfp4)
decode_int8 = with_kernel(torch_ops.decode_int8)
scale_sums = with_kernel(torch_ops.scale_sums)


def plain(y: Rows) -> Tensor:
    return unpair(y, None) if isinstance(y, Paired) else y


def add(residual: Tensor, y: Rows) -> Tensor:
    return unpair(y, residual) if isinstance(y, Paired) else residual + y


@with_kernel
def decode_matmul(x: Tensor, weight: torch_ops.StoredWeight) -> Tensor:
    """A16: `x` times the decoded weight. The kernel never writes that weight out, which pays when rows are few."""
    if weight.block_scale is not None:
        return F.linear(x, decode_nvfp4(weight.codes, weight.block_scale, weight.scale, x.dtype))
    decode = {Format.FP8: decode_fp8, Format.FP8_DYNAMIC: decode_fp8_dynamic, Format.INT8: decode_int8}[weight.format]
    return F.linear(x, decode(weight.codes, weight.scale, x.dtype))

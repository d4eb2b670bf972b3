"""These operations run as Triton kernels on a GPU, or call one of torch's matmuls.

| Work | Runs on | Needs |
|---|---|---|
| W8A8 in FP8 | `F.scaled_mm`, with fast accumulation as in NVIDIA's framework | sm_89, and multiples of 16 |
| W4A4 in NVFP4 | `F.scaled_mm` | sm_100, and multiples of 32 |
| W8A8 in INT8 | `torch._int_mm`, then the `scale_sums` kernel | sm_80, and multiples of 8 |
| W8A16 and W4A16 | a `decode_*` kernel, then cuBLAS | sm_80 |
| The same up to 64 rows, and up to 512 where it is faster | `decode_matmul` | sm_80 |
| RMS norm or the activation, with or without quantization | one kernel each | the format's GPU |
| Head norm and rotary embedding | `norm_rope` | sm_80 |
| The residual sum after a paired linear | `unpair` | sm_80 |
| 8-bit attention | `attention_8bit`, with INT8 queries and keys and 16-bit values | sm_80 |

The torch functions in `quant/torch_ops.py` define the rounding, and the kernels mirror them. Finite values saturate at
a format's limit. Others stay non-finite, except that ReLU² of minus infinity is zero.

Paired rounding happens inside these kernels. One that quantizes forms the mean of the guidance branches and their
differences in registers, and whichever kernel reads the matmul's result recovers the branches.

Threads that run NVFP4 on one GPU must share a CUDA stream, because torch passes that matmul's scale through one buffer.
"""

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

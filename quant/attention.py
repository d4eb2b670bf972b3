"""Attention at 16 bits, and with 8-bit queries and keys."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from cosmos3.quant import ops
from cosmos3.quant.formats import Format, cpu_has_fast_bfloat16

BY_SPEED = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention(
    q: Tensor,  # [queries, heads, head_dim]
    k: Tensor,  # [keys, kv_heads, head_dim]
    v: Tensor,
    causal: bool = False,
) -> Tensor:  # [queries, heads, head_dim]
    """No mask is built, and keys and values are never copied per query head."""
    dtype = q.dtype
    if q.is_cpu and not (dtype == torch.bfloat16 and cpu_has_fast_bfloat16()):
        q, k, v = q.float(), k.float(), v.float()
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    with sdpa_kernel(BY_SPEED, set_priority=True):
        out = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    return out[0].transpose(0, 1).to(dtype)


def attention_8bit(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention whose scores come from INT8 queries and keys, scaled per token and head. Values keep 16 bits.

    Keys lose their mean first: softmax does not notice, and their shared outliers go with it.
    """

    def rounded(x: Tensor) -> Tensor:
        codes, scale, *_ = ops.quantize(x.flatten(0, 1), ops.InputFormat(Format.INT8, None))
        return (codes * scale).view(x.shape).to(v.dtype)

    return attention(rounded(q), rounded(k.float() - k.float().mean(0)), v)

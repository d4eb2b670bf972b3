"""Attention at 16 bits, and with 8-bit queries and keys."""

import threading

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from cosmos3.quant import ops
from cosmos3.quant.formats import Format, cpu_has_fast_bfloat16
from cosmos3.quant.kernels.dispatch import with_kernel

# All of them, so that another thread's attention, which sees this list too, loses no backend.
BY_SPEED = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# `sdpa_kernel` saves and restores flags of the whole process, so two threads inside it would restore each other's.
_backend_lock = threading.Lock()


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
    if q.is_meta:  # There SDPA would form every score, and a traced run would show memory that no card needs.
        out = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=causal)[0]
    elif q.is_cuda and not torch.compiler.is_compiling():
        out = _on_card(q, k, v, causal)
    else:
        out = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    return out[0].transpose(0, 1).to(dtype)


@with_kernel
def attention_8bit(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention whose scores come from INT8 queries and keys, scaled per token and head. Values keep 16 bits.

    Keys lose their mean first: softmax does not notice, and their shared outliers go with it.
    """

    def rounded(x: Tensor) -> Tensor:
        codes, scale, *_ = ops.quantize(x.flatten(0, 1), ops.InputFormat(Format.INT8, None))
        return (codes * scale).view(x.shape).to(v.dtype)

    return attention(rounded(q), rounded(k.float() - k.float().mean(0)), v)


def attention_backend(device: torch.device) -> str:
    """What `attention` runs on `device` for Nano's heads in bfloat16."""
    if device.type != "cuda":
        return "torch SDPA"
    q, kv = (torch.empty(1, heads, 256, 128, dtype=torch.bfloat16, device=device) for heads in (32, 8))
    with _backend_lock, sdpa_kernel(BY_SPEED, set_priority=True):
        return f"torch SDPA ({_grouped_backend(q, kv, kv, False) or 'neither cuDNN nor FlashAttention'})"


def _grouped_backend(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> str | None:
    """The first backend that can run these and reads grouped keys and values in place."""
    params = cuda.SDPAParams(q, k, v, None, 0.0, causal, True)
    if cuda.can_use_cudnn_attention(params):
        return "cuDNN"
    return "FlashAttention" if cuda.can_use_flash_attention(params) else None


def _on_card(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:  # [1, heads, tokens, head_dim] each
    with _backend_lock, sdpa_kernel(BY_SPEED, set_priority=True):
        if _grouped_backend(q, k, v, causal):
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
        # Float32, or an old card. With `enable_gqa` SDPA would copy keys and form every score. Instead each group
        # is a batch entry whose heads view the same keys, which the memory-efficient backend takes.
        groups = q[0].unflatten(0, (k.shape[1], -1))
        k, v = (x[0, :, None].expand(-1, groups.shape[1], -1, -1) for x in (k, v))
        return F.scaled_dot_product_attention(groups, k, v, is_causal=causal).flatten(0, 1)[None]

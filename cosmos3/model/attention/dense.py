"""Exact attention through torch's SDPA."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from cosmos3.model.interrupt import check_interrupt
from cosmos3.quant.formats import cpu_has_fast_bfloat16

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

# Each names all of them, so that another thread's attention, which sees the list too, loses no backend.
CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
CUDNN_LAST = [*CUDNN_FIRST[1:], SDPBackend.CUDNN_ATTENTION]
CPU_QUERIES = 1024  # For each thread, in one call. All of a large clip's could take minutes, and not be cancelled.

# `sdpa_kernel` saves and restores flags of the whole process, so two threads inside it would restore each other's.
_backend_lock = threading.Lock()


def attention(
    q: Tensor,  # [queries, heads, head_dim]
    k: Tensor,  # [keys, kv_heads, head_dim]
    v: Tensor,
    causal: bool = False,
    avoid_cudnn: bool = False,  # For lengths that never repeat, as in text decoding: cuDNN builds a plan for each.
) -> Tensor:  # [queries, heads, head_dim]
    """No mask is built, and keys and values are never copied per query head."""
    dtype = q.dtype
    q, k, v = (x.to(working_dtype(q)).transpose(0, 1)[None] for x in (q, k, v))
    if q.is_meta:  # There SDPA would form every score, and a traced run would show memory that no GPU needs.
        out = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=causal)[0]
    elif torch.compiler.is_compiling():
        out = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    elif q.is_cuda:
        out = _on_gpu(q, k, v, causal, avoid_cudnn)
    else:
        out = _on_cpu(q, k, v, causal)
    return out[0].transpose(0, 1).to(dtype)


def attention_in_batch(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """On a CPU, for several sequences at once: each is `[sequences, tokens, heads, head_dim]`."""
    dtype = q.dtype
    q, k, v = (x.to(working_dtype(q)).transpose(1, 2) for x in (q, k, v))
    return _on_cpu(q, k, v, causal=False).transpose(1, 2).to(dtype)


def attention_with_lse(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Also the log-sum-exp of each query's scores, float32 `[queries, heads]`. SDPA itself does not return it."""
    dtype = q.dtype
    q, k, v = (x.to(working_dtype(q)).transpose(0, 1)[None] for x in (q, k, v))
    if q.is_cpu:
        parts = []
        for queries in q.split(CPU_QUERIES * torch.get_num_threads(), 2):
            check_interrupt()
            parts.append(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(queries, k, v))
        out, lse = (torch.cat(each, 2) for each in zip(*parts, strict=True))
        out += nan_unless_finite(q, k)
    elif q.is_meta or _grouped_backend(q, k, v, causal=False, avoid_cudnn=True):
        out, lse, *_ = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v)
    else:
        out, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(*_by_group(q, k, v), None, True)
        lse = lse[..., : q.shape[2]]  # It is padded.
    return out.flatten(0, 1).transpose(0, 1).to(dtype), lse.flatten(0, 1).T


def working_dtype(x: Tensor) -> torch.dtype:
    return torch.float32 if x.is_cpu and not (x.dtype == torch.bfloat16 and cpu_has_fast_bfloat16()) else x.dtype


def nan_unless_finite(q: Tensor, k: Tensor) -> Tensor:
    """Zero for each query, `[..., 1]`, or NaN if it or any of its keys is not finite. It exposes a broken step."""
    total = q.sum(-1, keepdim=True, dtype=torch.float32) + k.sum((1, 2, 3), keepdim=True, dtype=torch.float32)
    return (0 * total).to(q.dtype)


@contextmanager
def sdpa_priority(avoid_cudnn: bool) -> Iterator[None]:
    """Order SDPA's GPU backends, for a call that `attention` cannot make, such as one with a mask."""
    with _backend_lock, sdpa_kernel(CUDNN_LAST if avoid_cudnn else CUDNN_FIRST, set_priority=True):
        yield


def grouped_backend(q: Tensor, k: Tensor, v: Tensor, avoid_cudnn: bool = False) -> str | None:
    """Which of "cudnn" and "flash" `attention` would run on these, if either."""
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    with sdpa_priority(avoid_cudnn):
        return _grouped_backend(q, k, v, False, avoid_cudnn)


def _grouped_backend(q: Tensor, k: Tensor, v: Tensor, causal: bool, avoid_cudnn: bool) -> str | None:
    """The first backend that can run these and reads grouped keys and values in place."""
    params = cuda.SDPAParams(q, k, v, None, 0.0, causal, True)
    if not avoid_cudnn and cuda.can_use_cudnn_attention(params):
        return "cudnn"
    return "flash" if cuda.can_use_flash_attention(params) else None


def _on_cpu(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:  # [sequences, heads, tokens, dim]
    if causal or q.shape[2] <= (rows := CPU_QUERIES * torch.get_num_threads()):
        out = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    else:
        out = torch.empty_like(q)
        for start in range(0, q.shape[2], rows):
            check_interrupt()
            own = slice(start, start + rows)
            out[:, :, own] = F.scaled_dot_product_attention(q[:, :, own], k, v, enable_gqa=True)
    # The kernel turns some rows with non-finite scores into zeros.
    return out if out[..., 0].all() else out + nan_unless_finite(q, k)


def _on_gpu(q: Tensor, k: Tensor, v: Tensor, causal: bool, avoid_cudnn: bool) -> Tensor:  # [1, heads, tokens, dim]
    with sdpa_priority(avoid_cudnn):
        if _grouped_backend(q, k, v, causal, avoid_cudnn):
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
        return F.scaled_dot_product_attention(*_by_group(q, k, v), is_causal=causal).flatten(0, 1)[None]


def _by_group(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For float32 or an old GPU, where `enable_gqa` would copy keys and form every score.

    Each group becomes a batch entry whose heads view the same keys, which the memory-efficient backend takes.
    """
    groups = q[0].unflatten(0, (k.shape[1], -1))
    k, v = (x[0, :, None].expand(-1, groups.shape[1], -1, -1) for x in (k, v))
    return groups, k, v

"""Flash-style attention whose scores come from INT8 queries and keys."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from cosmos3.quant.formats import Format
from cosmos3.quant.kernels.numbers import INF, indices
from cosmos3.quant.kernels.rowwise import quantize
from cosmos3.quant.torch_ops import InputFormat

QUERIES, KEYS = 128, 64  # Per tile. With three stages, heads of 128 fit the 99 KB of the smallest GPUs.
MIN_CHANNELS = 32  # Of the INT8 matmul instruction.
LN_2 = tl.constexpr(math.log(2))


@triton.jit
def _attend_to_tile(
    queries: tl.tensor,  # [QUERIES, CHANNELS] int8
    query_scale: tl.tensor,  # [QUERIES]
    peak: tl.tensor,  # [QUERIES]: the highest score so far,
    total: tl.tensor,  # the sum of the weights relative to it,
    mixed: tl.tensor,  # and [QUERIES, CHANNELS], the values under those weights.
    k: tl.tensor,
    k_scale: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,  # [KEYS]
    key_count: int,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    channels = tl.arange(0, CHANNELS)[None, :]
    present = keys < key_count if RAGGED else tl.full(keys.shape, True, tl.int1)
    offsets = keys[:, None] * (KV_HEADS * HEAD_DIM) + channels
    mask = present[:, None] & (channels < HEAD_DIM)
    sums = tl.dot(queries, tl.trans(tl.load(k + offsets, mask, other=0)), out_dtype=tl.int32)
    scores = sums.to(tl.float32) * tl.load(k_scale + keys, present, other=0.0)[None, :] * query_scale[:, None]
    if RAGGED:
        scores = tl.where(present[None, :], scores, -INF)
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    values = tl.load(v + offsets, mask, other=0.0)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None])
    return new_peak, total * decay + tl.sum(weights, 1), mixed


@triton.jit(do_not_specialize=["query_count", "key_count", "heads"])
def _attention(
    q: tl.tensor,
    q_scale: tl.tensor,  # [queries, heads]
    k: tl.tensor,
    k_scale: tl.tensor,  # [kv_heads, keys]
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,  # [queries, heads]
    query_count: int,
    key_count: int,
    heads: int,
    temperature: float,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    head = tl.program_id(1).to(tl.int64)
    kv_head = head // (heads // KV_HEADS)  # The heads of a group read the same memory.
    k += kv_head * HEAD_DIM
    v += kv_head * HEAD_DIM
    k_scale += kv_head * key_count

    tokens = indices(tl.program_id(0), QUERIES)
    channels = tl.arange(0, CHANNELS)[None, :]
    rows = tokens * heads + head
    present = tokens < query_count
    offsets = rows[:, None] * HEAD_DIM + channels
    mask = present[:, None] & (channels < HEAD_DIM)
    queries = tl.load(q + offsets, mask, other=0)
    scale = tl.load(q_scale + rows, present, other=0.0) * temperature

    peak = tl.full((QUERIES,), -INF, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, CHANNELS), tl.float32)
    # Only the last tile pays for a mask. It goes first: after the loop, it makes ptxas serialise sm_90's matmuls.
    last = (key_count - 1) // KEYS
    rest = indices(last, KEYS)
    peak, total, mixed = _attend_to_tile(
        queries, scale, peak, total, mixed, k, k_scale, v, rest, key_count, KV_HEADS, HEAD_DIM, CHANNELS, True
    )
    for tile in range(last):
        keys = indices(tile, KEYS)
        peak, total, mixed = _attend_to_tile(
            queries, scale, peak, total, mixed, k, k_scale, v, keys, key_count, KV_HEADS, HEAD_DIM, CHANNELS, False
        )
    tl.store(out + offsets, (mixed / total[:, None]).to(out.dtype.element_ty), mask)
    tl.store(lse + rows, (peak + tl.log2(total)) * LN_2, present)


def attention_8bit(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The result, and the log-sum-exp of each query's scores."""
    query_count, heads, head_dim = q.shape
    key_count, kv_heads, _ = k.shape
    per_row = InputFormat(Format.INT8, None)
    queries, keys = quantize(q, per_row), quantize(k, per_row)
    out = v.new_empty(q.shape)
    lse = v.new_empty(query_count, heads, dtype=torch.float32)
    _attention[triton.cdiv(query_count, QUERIES), heads](
        queries.codes,
        queries.scale,
        keys.codes,
        keys.scale[..., 0].T.contiguous(),
        v.contiguous(),
        out,
        lse,
        query_count,
        key_count,
        heads,
        math.log2(math.e) / math.sqrt(head_dim),  # The kernel's exponentials are in base 2.
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        CHANNELS=max(triton.next_power_of_2(head_dim), MIN_CHANNELS),
        QUERIES=QUERIES,
        KEYS=KEYS,
        num_warps=8,
        num_stages=3,
    )
    return out, lse

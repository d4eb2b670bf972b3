"""Exact attention to chosen blocks of keys: gathered on a CPU, through FlexAttention on a GPU."""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from cosmos3.errors import warn
from cosmos3.quant.kernels.selfcheck import difference, fault_of

BLOCK = 64
GATHERED_KEYS = 4096  # At once, for each thread: they and their values stay in its share of the cache.
# FlexAttention's own tiles are wider than a block, and it would take its decoding kernel for few queries.
FLEX_OPTIONS = {"BLOCK_M": BLOCK, "BLOCK_N": BLOCK, "num_warps": 4, "num_stages": 2, "BACKEND": "TRITON"}
MAX_GRAPHS = 64  # Sizes of one, and sizes that happen to be equal, each get a graph: torch's limit of 8 is too low.

_compile_lock = threading.Lock()


def in_blocks(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of `[tokens, heads, head_dim]` as `[heads, blocks, BLOCK, head_dim]`, padded with zeros."""
    tokens, heads, head_dim = x.shape
    padded = x.new_empty(heads, tokens + -tokens % BLOCK, head_dim, dtype=dtype)
    padded[:, :tokens] = x.transpose(0, 1)
    padded[:, tokens:].zero_()
    return padded.unflatten(1, (-1, BLOCK))


def attend_to_kept(
    q: Tensor,  # [heads, query blocks, BLOCK, head_dim]
    k: Tensor,  # [kv_heads, key blocks, BLOCK, head_dim]
    v: Tensor,
    kept: Tensor,  # [heads, query blocks, key blocks] bool, with at least one in each row
    tokens: int,  # The keys that are not padding.
) -> tuple[Tensor, Tensor]:  # Like q, and the log-sum-exp of each query's scores in float32
    if q.is_meta:
        return torch.empty_like(q), q.new_empty(q.shape[:-1], dtype=torch.float32)
    if q.is_cuda:
        with _compile_lock, torch.cuda.device_of(q), torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS):
            return by_flex(q, k, v, kept, tokens)
    return by_gathering(q, k, v, kept, tokens)


def by_gathering(q: Tensor, k: Tensor, v: Tensor, kept: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Blocks of queries that keep equally many keys form a batch, so nothing is padded or masked."""
    rows, queries, keys, values = (x.flatten(0, 1) for x in (kept, q, k, v))
    first_key_block = torch.arange(len(k)).repeat_interleave(len(rows) // len(k))[:, None] * k.shape[1]
    lengths = rows.count_nonzero(-1) * BLOCK - rows[:, -1] * (-tokens % BLOCK)
    out, lse = torch.empty_like(queries), torch.empty(queries.shape[:-1], dtype=torch.float32)
    budget = GATHERED_KEYS * torch.get_num_threads()
    scratch = k.new_empty(2, max(budget // BLOCK, k.shape[1]), *k.shape[2:])
    for length in lengths.unique().tolist():
        alike, count = (lengths == length).nonzero()[:, 0], math.ceil(length / BLOCK)
        chosen = rows[alike].nonzero()[:, 1].view(-1, count) + first_key_block[alike]
        size = max(budget // (count * BLOCK), 1)
        for batch, blocks in zip(alike.split(size), chosen.split(size), strict=True):
            gathered = (
                torch.index_select(x, 0, blocks.flatten(), out=room[: blocks.numel()])
                for x, room in zip((keys, values), scratch, strict=True)
            )
            seen = (x.view(len(batch), 1, count * BLOCK, -1)[:, :, :length] for x in gathered)
            attended, sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(queries[batch, None], *seen)
            out[batch], lse[batch] = attended[:, 0], sums[:, 0]
    return out.view(q.shape), lse.view(q.shape[:-1])


def by_flex(q: Tensor, k: Tensor, v: Tensor, kept: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    keys, values = (x.flatten(1, 2)[None, :, :tokens] for x in (k, v))
    out, extras = _compiled_flex()(
        q.flatten(1, 2)[None],
        keys,
        values,
        block_mask=block_mask(kept, tokens),
        enable_gqa=True,
        kernel_options=FLEX_OPTIONS,
        return_aux=AuxRequest(lse=True),
    )
    return out.view(q.shape), extras.lse.view(q.shape[:-1])


def block_mask(kept: Tensor, tokens: int) -> BlockMask:
    """The compiled kernel reads the lists of whole blocks. Uncompiled, FlexAttention reads only the function."""
    counts = kept.sum(-1, dtype=torch.int32)[None]
    kept_first = kept.view(torch.uint8).argsort(dim=-1, descending=True, stable=True).int()[None]

    def is_kept(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return kept[head, query // BLOCK, key // BLOCK]

    partial = torch.zeros_like(counts), torch.zeros_like(kept_first)
    lengths = kept.shape[1] * BLOCK, tokens
    return BlockMask.from_kv_blocks(*partial, counts, kept_first, BLOCK, is_kept, lengths, compute_q_blocks=False)


@functools.cache
def _compiled_flex() -> Callable[..., Any]:
    return torch.compile(flex_attention, fullgraph=True, dynamic=True)


@functools.cache
def passes_check(device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, head_dim: int) -> bool:
    """Whether FlexAttention compiles on this GPU and agrees with the CPU. It warns once if not."""
    rng, tokens, group = torch.Generator().manual_seed(0), 10 * BLOCK + 37, heads // kv_heads
    with torch.device("cpu"):
        sizes = (5 * BLOCK, 2 * group), (tokens, 2), (tokens, 2)
        q, k, v = (in_blocks(torch.randn(*size, head_dim, generator=rng), dtype) for size in sizes)
        kept = (torch.rand(2 * group, 5, 11, generator=rng) < 0.4) | torch.eye(5, 11, dtype=torch.bool)
        out, lse = by_gathering(q.float(), k.float(), v.float(), kept, tokens)

    def compare() -> str | None:
        got, got_lse = attend_to_kept(q.to(device), k.to(device), v.to(device), kept.to(device), tokens)
        return difference(got, out.to(dtype)) or difference(got_lse.half(), lse.half())

    if fault := fault_of(compare):
        warn(f"Sparse attention failed its check on {device}: {fault}. The slower dense attention runs instead.")
    return not fault

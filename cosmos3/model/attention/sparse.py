"""Sparse attention is Sol-Attn (arXiv 2607.24027), and works with every precision and split.

Each block of 64 queries attends exactly to its neighbours, and to the blocks of keys that score a standard deviation
above the mean. That mean is over the blocks that may be approximated, so the prompt cannot skew it. Every other block
enters the same softmax as one term, made of its mean key and its mean value.

The kept blocks are gathered on a CPU, and go through FlexAttention on a GPU. If that kernel does not compile or differs
from the CPU's result, attention stays dense, with a warning. The record's `run.sparse_attention_from_step` is the first
sparse step.
"""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from cosmos3.errors import warn
from cosmos3.model.attention.dense import Attend, attention, working_dtype
from cosmos3.quant.kernels.selfcheck import difference, fault_of

TAU = 1.0  # A block is kept if it scores this many standard deviations above the mean: about a sixth of them.
EPSILON = 1e-6 * math.log(2) ** 2  # Where all blocks are alike, rounding keeps none. The method scores in base 2.
HEAD_CHUNKS = 4  # With the result written over the queries, a quarter of the heads takes no more memory than SDPA.
BLOCK = 64
GATHERED_KEYS = 4096  # At once, for each thread: they and their values stay in its share of the cache.
# FlexAttention's own tiles are wider than a block, and it would take its decoding kernel for few queries.
FLEX_OPTIONS = {"BLOCK_M": BLOCK, "BLOCK_N": BLOCK, "num_warps": 4, "num_stages": 2, "BACKEND": "TRITON"}
MAX_GRAPHS = 64  # Sizes of one, and sizes that happen to be equal, each get a graph: torch's limit of 8 is too low.

_compile_lock = threading.Lock()


class KeyBlocks(NamedTuple):
    """Keys that have lost their mean, which softmax does not notice, with their values and a summary of each block."""

    keys: Tensor  # [kv_heads, blocks, BLOCK, head_dim], padded
    values: Tensor
    mean_keys: Tensor  # [kv_heads, 1, blocks, head_dim] float32
    mean_values: Tensor
    variance: Tensor  # [kv_heads, 1, 1, head_dim], of the mean keys
    is_exact: Tensor  # [blocks] bool
    tokens: int

    @classmethod
    def of(cls, k: Tensor, v: Tensor, exact: Sequence[range]) -> "KeyBlocks":
        """The `exact` blocks count in neither the mean nor the variance: the prompt's come from other weights."""
        keys, values = (in_blocks(x, working_dtype(x)) for x in (k, v))
        mean_keys, mean_values = (_block_means(x, len(k))[:, None] for x in (keys, values))
        is_exact = torch.zeros(keys.shape[1], dtype=torch.bool, device=k.device)
        for blocks in exact:
            is_exact[blocks.start : blocks.stop].fill_(True)
        weights = (~is_exact / (~is_exact).sum().clamp(min=1))[:, None]  # Indexing by a mask would wait for a GPU.
        centre = (weights * mean_keys).sum(2, keepdim=True)
        mean_keys -= centre
        variance = (weights * mean_keys.square()).sum(2, keepdim=True)
        return cls(keys.sub_(centre), values, mean_keys, mean_values, variance, is_exact, len(k))


def sparse_attention_(
    q: Tensor,  # [queries, heads, head_dim]; overwritten with the result
    k: Tensor,  # [keys, kv_heads, head_dim]: the prompt's, then one for each query
    v: Tensor,
    exact: Sequence[range] = (),  # Queries that attend exactly, and whose keys everyone attends to exactly.
    dense: Attend = attention,
    tau: float = TAU,
) -> Tensor:
    prompt = len(k) - len(q)
    group = q.shape[1] // k.shape[1]
    exact_keys = [_blocks(span, prompt) for span in (range(-prompt, 0), *exact)]
    exact_queries = {block for span in exact for block in _blocks(span, 0)}
    sparse_rows = []
    for is_exact, run in groupby(_blocks(range(len(q)), 0), exact_queries.__contains__):
        blocks = list(run)
        rows = slice(blocks[0] * BLOCK, (blocks[-1] + 1) * BLOCK)
        if is_exact:
            q[rows] = dense(q[rows], k, v)
        else:
            sparse_rows.append(rows)
    step = math.ceil(k.shape[1] / HEAD_CHUNKS)
    parts = zip(q.split(step * group, 1), k.split(step, 1), v.split(step, 1), strict=True)
    for queries, own_keys, own_values in parts:
        keys = KeyBlocks.of(own_keys, own_values, exact_keys)
        for rows in sparse_rows:
            queries[rows] = _approximate(queries[rows], keys, prompt + rows.start, tau)
    return q


def _approximate(q: Tensor, keys: KeyBlocks, position: int, tau: float) -> Tensor:
    """`position` is that of the first query's own key."""
    queries = in_blocks(q, keys.keys.dtype)
    means = _block_means(queries, len(q)).unflatten(0, (len(keys.keys), -1)) / math.sqrt(q.shape[-1])
    scores = means @ keys.mean_keys.mT  # [kv_heads, group, query blocks, key blocks]
    variance = (means.square() * keys.variance).sum(-1, keepdim=True)
    kept = scores > tau * (variance + EPSILON).sqrt()
    kept |= keys.is_exact | _neighbours(scores.shape[2], scores.shape[3], position, q.device)
    scores += _block_lengths(keys.tokens, q.device).log()
    scores.masked_fill_(kept, torch.finfo(scores.dtype).min)  # Minus infinity gives NaN where every block is kept.
    rest = (scores.softmax(-1) @ keys.mean_values).flatten(0, 1)
    rest_lse = scores.logsumexp(-1).flatten(0, 1)
    del scores
    out, lse = attend_to_kept(queries, keys.keys, keys.values, kept.flatten(0, 1), keys.tokens)
    share = (rest_lse[..., None] - lse).sigmoid()  # Of each query's softmax, for the blocks that were not kept.
    out.lerp_(rest[:, :, None].to(out.dtype), share[..., None].to(out.dtype))
    return out.flatten(1, 2)[:, : len(q)].transpose(0, 1)


def _neighbours(query_blocks: int, key_blocks: int, position: int, device: torch.device) -> Tensor:
    """For each block of queries, the blocks with its own keys or with any of the BLOCK keys on either side."""
    near = _blocks(range(-BLOCK, 2 * BLOCK), position)
    return torch.ones(query_blocks, key_blocks, dtype=torch.bool, device=device).triu_(near[0]).tril_(near[-1])


def _blocks(tokens: range, offset: int) -> range:
    return range((offset + tokens.start) // BLOCK, math.ceil((offset + tokens.stop) / BLOCK)) if tokens else range(0)


def _block_lengths(tokens: int, device: torch.device) -> Tensor:
    return torch.arange(tokens, 0, -BLOCK, dtype=torch.float32, device=device).clamp_(max=BLOCK)


def _block_means(blocks: Tensor, tokens: int) -> Tensor:
    return blocks.sum(2, dtype=torch.float32) / _block_lengths(tokens, blocks.device)[:, None]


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
    out = torch.empty_like(queries)
    lse = torch.empty(queries.shape[:-1], dtype=torch.float32)
    budget = GATHERED_KEYS * torch.get_num_threads()
    scratch = k.new_empty(2, max(budget // BLOCK, k.shape[1]), *k.shape[2:])
    for length in lengths.unique().tolist():
        alike = (lengths == length).nonzero()[:, 0]
        count = math.ceil(length / BLOCK)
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
    rng = torch.Generator().manual_seed(0)
    tokens = 10 * BLOCK + 37
    group = heads // kv_heads
    with torch.device("cpu"):
        sizes = (5 * BLOCK, 2 * group), (tokens, 2), (tokens, 2)
        q, k, v = (in_blocks(torch.randn(*size, head_dim, generator=rng), dtype) for size in sizes)
        kept = (torch.rand(2 * group, 5, 11, generator=rng) < 0.4) | torch.eye(5, 11, dtype=torch.bool)
        out, lse = by_gathering(q.float(), k.float(), v.float(), kept, tokens)

    def compare() -> str | None:
        result = attend_to_kept(q.to(device), k.to(device), v.to(device), kept.to(device), tokens)
        return difference(result, (out.to(dtype), lse))

    if fault := fault_of(compare):
        warn(f"Sparse attention failed its check on {device}: {fault}. The slower dense attention runs instead.")
    return not fault

"""Sol-Attn (arXiv 2607.24027): each block of queries attends exactly to the blocks of keys that matter most to it.

Every other block of keys enters the same softmax as one term, made of its mean key and its mean value.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from cosmos3.model.attention.dense import Attend, attention, working_dtype
from cosmos3.model.attention.kept_blocks import BLOCK, attend_to_kept, in_blocks

TAU = 1.0  # A block is kept if it scores this many standard deviations above the mean: about a sixth of them.
EPSILON = 1e-6 * math.log(2) ** 2  # Where all blocks are alike, rounding keeps none. The method scores in base 2.
HEAD_CHUNKS = 4  # With the result written over the queries, a quarter of the heads takes no more memory than SDPA.


class Keys(NamedTuple):
    """Keys that have lost their mean, which softmax does not notice, with their values and a summary of each block."""

    keys: Tensor  # [kv_heads, blocks, BLOCK, head_dim], padded
    values: Tensor
    mean_keys: Tensor  # [kv_heads, 1, blocks, head_dim] float32
    mean_values: Tensor
    tokens: int

    @classmethod
    def of(cls, k: Tensor, v: Tensor) -> "Keys":
        keys, values = (in_blocks(x, working_dtype(x)) for x in (k, v))
        mean_keys, mean_values = (_block_means(x, len(k))[:, None] for x in (keys, values))
        centre = mean_keys.mean(2, keepdim=True)
        return cls(keys.sub_(centre), values, mean_keys - centre, mean_values, len(k))


def sparse_attention_(
    q: Tensor,  # [queries, heads, head_dim]; overwritten with the result
    k: Tensor,  # [keys, kv_heads, head_dim]: the prompt's, then one for each query
    v: Tensor,
    exact: Sequence[range] = (),  # Queries that attend exactly, and whose keys everyone attends to exactly.
    dense: Attend = attention,
    tau: float = TAU,
) -> Tensor:
    prompt, group = len(k) - len(q), q.shape[1] // k.shape[1]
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
    for queries, *pair in zip(q.split(step * group, 1), k.split(step, 1), v.split(step, 1), strict=True):
        keys = Keys.of(*pair)
        for rows in sparse_rows:
            queries[rows] = _approximate(queries[rows], keys, prompt + rows.start, exact_keys, tau)
    return q


def _approximate(q: Tensor, keys: Keys, position: int, exact_keys: Sequence[range], tau: float) -> Tensor:
    """`position` is that of the first query's own key."""
    queries = in_blocks(q, keys.keys.dtype)
    means = _block_means(queries, len(q)).unflatten(0, (len(keys.keys), -1)) / math.sqrt(q.shape[-1])
    scores = means @ keys.mean_keys.mT  # [kv_heads, group, query blocks, key blocks]
    variance = (means.square() * keys.mean_keys.square().mean(2, keepdim=True)).sum(-1, keepdim=True)
    kept = (scores > tau * (variance + EPSILON).sqrt()) | _neighbours(
        scores.shape[2], scores.shape[3], position, q.device
    )
    for blocks in exact_keys:
        kept[..., blocks.start : blocks.stop].fill_(True)
    # Not minus infinity, which gives NaN where every block is kept.
    scores.add_(_block_lengths(keys.tokens, q.device).log()).masked_fill_(kept, torch.finfo(scores.dtype).min)
    rest, rest_lse = (scores.softmax(-1) @ keys.mean_values).flatten(0, 1), scores.logsumexp(-1).flatten(0, 1)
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

"""The attention of one guidance branch in one block: which keys it sees, and which kernel runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from cosmos3.model.attention.backends import dense_attention
from cosmos3.model.attention.dense import Attend, attention_in_batch
from cosmos3.model.attention.kv_cache import KV, BlockHistory
from cosmos3.model.attention.sparse import sparse_attention_


class BlockAttention(NamedTuple):
    backend: str
    in_8_bits: bool
    is_sparse: bool


@dataclass(frozen=True)
class PassAttention:
    backend: str = "sdpa"  # Of dense attention.
    in_8_bits: bool = False
    sparse_blocks: frozenset[int] = frozenset()

    def of_block(self, index: int) -> BlockAttention:
        return BlockAttention(self.backend, self.in_8_bits, index in self.sparse_blocks)


class BranchContext(NamedTuple):
    """What a branch attends to beside itself, and what its own tokens are."""

    keys: Tensor  # The prompt's.
    values: Tensor
    tokens: int  # The branch's own.
    control_weights: tuple[float, ...]
    exact: tuple[range, ...]  # Own tokens that sparse attention may not approximate.
    history: BlockHistory | None = None


def attend_branch(method: BlockAttention, context: BranchContext, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """It may overwrite `q`."""
    history = context.history
    backend = method.backend
    if backend in ("cudnn", "sdpa") and history is not None and history.room:
        backend = "flash"  # cuDNN would build a plan for each length.
    attend = dense_attention("8bit" if method.in_8_bits else backend, len(context.keys))
    if method.is_sparse:
        exact = spans_of_pair(context.exact, len(q), len(context.control_weights))
        attend = partial(sparse_attention_, exact=exact, dense=attend)
    if history is not None:
        with history.between(KV(context.keys, context.values), KV(k, v)) as seen:
            return attend(q, seen.keys, seen.values)
    keys = torch.cat((context.keys, k))
    values = torch.cat((context.values, v))
    return attend_by_control(attend, q, keys, values, context.control_weights)


def attend_batch_(contexts: Sequence[BranchContext], q: Tensor, k: Tensor, v: Tensor, skipped: int) -> None:
    """Like branches that follow each other, in one exact call. It overwrites all but the first `skipped` of each."""
    q, k, v = (x.unflatten(0, (len(contexts), -1)) for x in (q, k, v))
    keys = torch.cat((torch.stack([context.keys for context in contexts]), k), 1)
    values = torch.cat((torch.stack([context.values for context in contexts]), v), 1)
    q[:, skipped:] = attention_in_batch(q[:, skipped:], keys, values)


def attend_by_control(
    attend: Attend,
    queries: Tensor,  # Of each control, then of the target. All are equally long.
    keys: Tensor,  # The prompt's, then as the queries.
    values: Tensor,
    weights: Sequence[float],  # They sum to one. With none, this is plain attention.
) -> Tensor:
    """Each control meets the prompt and the target, but no other control. The target takes the weighted mean."""
    if not weights:
        return attend(queries, keys, values)
    rows = len(queries) // (len(weights) + 1)
    prompt = len(keys) - len(queries)
    attended = torch.zeros_like(queries)
    for index, weight in enumerate(weights):
        own = slice(index * rows, (index + 1) * rows)
        seen = (torch.cat((x[:prompt], x[prompt:][own], x[-rows:])) for x in (keys, values))
        attended[own], target = attend(torch.cat((queries[own], queries[-rows:])), *seen).split(rows)
        attended[-rows:] += weight * target
    return attended


def spans_of_pair(spans: Sequence[range], tokens: int, controls: int) -> list[range]:
    """Where `spans` of all the queries lie among those of one control and the target. Controls are all alike."""
    skipped = max(controls - 1, 0) * tokens // (controls + 1)
    return [range(max(span.start - skipped, 0), span.stop - skipped) for span in spans if span.stop > skipped]

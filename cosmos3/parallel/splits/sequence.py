"""Ulysses sequence parallelism (Jacobs et al., 2023).

Around attention a rank has some tokens with all their heads; inside it, all tokens of some heads. Ranks may hold
unequal numbers of tokens, so nothing is padded or masked.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from torch import Tensor

from cosmos3.model.packing import Packing
from cosmos3.model.rope import Rope
from cosmos3.parallel.group import Group
from cosmos3.parallel.layout import portions


def split_tokens(
    group: Group, run_blocks: Callable[[Tensor, Rope, Packing], Tensor], x: Tensor, rope: Rope, packing: Packing
) -> Tensor:
    """Run the blocks on this rank's rows of `x`, and overwrite it with the results of all ranks."""
    if group.size == 1:
        return run_blocks(x, rope, packing)
    parts = _rows_by_rank(packing, group.size)
    held = parts[group.rank]
    own = slice(held.start, held.stop)
    x[own] = run_blocks(x[own], rope.of(own), replace(packing, held=held))
    for rank, rows in enumerate(parts):
        group.broadcast(x[rows.start : rows.stop], rank)
    return x


def _rows_by_rank(packing: Packing, ranks: int) -> list[range]:
    total = packing.spans[-1].stop
    starts = [packing.token_start(rows.start) for rows in portions(total, ranks)]
    return [range(start, stop) for start, stop in pairwise([*starts, total])]


def attend_by_heads(
    group: Group,
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
    packing: Packing,
    q: Tensor,  # [this rank's tokens, heads, head_dim]
    k: Tensor,
    v: Tensor,
) -> Tensor:
    if group.size == 1:
        return attend(q, k, v)
    theirs, own = [len(rows) for rows in _rows_by_rank(packing, group.size)], [len(q)] * group.size

    def to_heads(x: Tensor) -> Tensor:  # -> [tokens, heads / ranks, head_dim]
        return group.exchange(_by_rank(x, group.size).transpose(0, 1).flatten(0, 1), own, theirs)

    attended = group.exchange(attend(to_heads(q), to_heads(k), to_heads(v)), theirs, own)
    return attended.unflatten(0, (group.size, len(q))).transpose(0, 1).flatten(1, 2)


def own_heads(group: Group, x: Tensor) -> Tensor:
    """This rank's heads of keys or values `[tokens, heads, head_dim]` that every rank has."""
    return _by_rank(x, group.size)[:, group.rank]


def _by_rank(x: Tensor, ranks: int) -> Tensor:  # [tokens, heads, head_dim] -> [tokens, ranks, heads each, head_dim]
    """A key or value head whose queries lie on several ranks is repeated for each."""
    if (repeats := ranks // math.gcd(ranks, x.shape[1])) > 1:
        x = x.repeat_interleave(repeats, dim=1)
    return x.unflatten(1, (ranks, x.shape[1] // ranks))

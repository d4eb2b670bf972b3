"""Ulysses sequence parallelism (Jacobs et al., 2023).

Around attention a rank has some tokens with all their heads; inside it, all tokens of some heads. Ranks may hold
unequal numbers of tokens, so nothing is padded or masked.
"""

import math
from collections.abc import Callable

from torch import Tensor

from cosmos3.model.rope import Rope
from cosmos3.parallel.group import Group
from cosmos3.parallel.layout import portions


def split_tokens(group: Group, run_blocks: Callable[[Tensor, Rope], Tensor], x: Tensor, rope: Rope) -> Tensor:
    """Run the blocks on this rank's rows of `x`, and overwrite it with the results of all ranks."""
    if group.size == 1:
        return run_blocks(x, rope)
    parts = [slice(rows.start, rows.stop) for rows in portions(len(x), group.size)]
    own = parts[group.rank]
    x[own] = run_blocks(x[own], rope.of(own))
    for rank, rows in enumerate(parts):
        group.broadcast(x[rows], rank)
    return x


def attend_by_heads(
    group: Group,
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
    tokens: int,  # Of all ranks together.
    q: Tensor,  # [this rank's tokens, heads, head_dim]
    k: Tensor,
    v: Tensor,
) -> Tensor:
    if group.size == 1:
        return attend(q, k, v)
    theirs, own = [len(rows) for rows in portions(tokens, group.size)], [len(q)] * group.size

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

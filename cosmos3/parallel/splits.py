"""The generator under the four splits, which combine freely. Outermost first, ranks share:

- guidance: whole branches, of which only the velocities travel;
- pipeline: consecutive blocks, each stage handing the hidden states on to the next;
- sequence (Ulysses; Jacobs et al., 2023): around attention, some tokens with all their heads, and inside it, all tokens
  of some heads. Ranks may hold unequal numbers of tokens, so nothing is padded or masked;
- tensor: slices of the weights, which `tensor.py` cuts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise

import torch
from torch import Tensor

from cosmos3.model.attention.branch import BlockAttention, BranchContext
from cosmos3.model.generator import Branch, Generator, Packing, PassPlan, paired_groups
from cosmos3.model.lora import Lora
from cosmos3.model.streams import Rope
from cosmos3.parallel.group import Mesh
from cosmos3.parallel.layout import portions


@dataclass
class SplitGenerator(Generator):
    """One rank's part: its stage's blocks, cut by `split_block`, under a `narrowed` config.

    All ranks of the mesh call `evaluate` with the same arguments, and all get the whole result.
    """

    mesh: Mesh = field(kw_only=True)

    def evaluate(
        self, branches: Sequence[Branch], plan: PassPlan, chunk_rows: int, lora: Lora | None
    ) -> list[list[Tensor]]:
        """Branches are dealt out in turn, paired ones together."""
        ranks, groups = self.mesh.guidance, paired_groups(branches, plan.precision)
        own = iter(self._feed_stages(groups[ranks.rank :: ranks.size], plan, chunk_rows, lora))
        velocities = []
        for index, group in enumerate(groups):
            owner = index % ranks.size
            for branch in group:
                blanks = (torch.empty_like(stream.latents).float() for stream in branch.streams)
                parts = next(own) if owner == ranks.rank else blanks
                velocities.append([ranks.broadcast(part.contiguous(), owner) for part in parts])
        return velocities

    def _feed_stages(
        self, groups: Sequence[Sequence[Branch]], plan: PassPlan, chunk_rows: int, lora: Lora | None
    ) -> list[list[Tensor]]:
        """Groups enter one by one, so that a stage starts on the next while later stages work on this one."""
        stages = self.mesh.pipeline
        if stages.size == 1:
            return super().evaluate(list(chain(*groups)), plan, chunk_rows, lora)
        velocities = [parts for group in groups for parts in self(group, plan, chunk_rows, lora)]
        return [[stages.broadcast(part.contiguous(), stages.size - 1) for part in parts] for parts in velocities]

    def run_blocks(
        self,
        x: Tensor,
        rope: Rope,
        contexts: Sequence[Sequence[BranchContext]],
        plan: PassPlan,
        packing: Packing,
        lora: Lora | None,
    ) -> Tensor:
        """Only the last stage returns the tower's output."""
        stages, ranks = self.mesh.pipeline, self.mesh.sequence
        shares = _rows_by_rank(packing, ranks.size)
        held = shares[ranks.rank]
        own = slice(held.start, held.stop)
        if stages.rank > 0:
            stages.receive(x[own], stages.rank - 1)
        super().run_blocks(x[own], rope.of(own), contexts, plan, replace(packing, held=held), lora)
        if stages.rank < stages.size - 1:
            stages.send(x[own], stages.rank + 1)
        for rank, rows in enumerate(shares):
            ranks.broadcast(x[rows.start : rows.stop], rank)
        return x

    def attend(
        self,
        q: Tensor,  # [this rank's tokens, heads, head_dim]
        k: Tensor,
        v: Tensor,
        contexts: Sequence[BranchContext],
        method: BlockAttention,
        packing: Packing,
    ) -> Tensor:
        ranks = self.mesh.sequence
        contexts = [self._with_own_heads(context) for context in contexts]
        if ranks.size == 1:
            return super().attend(q, k, v, contexts, method, packing)
        theirs, ours = [len(rows) for rows in _rows_by_rank(packing, ranks.size)], [len(q)] * ranks.size

        def to_heads(x: Tensor) -> Tensor:  # -> [tokens, heads / ranks, head_dim]
            return ranks.exchange(_by_rank(x, ranks.size).transpose(0, 1).flatten(0, 1), ours, theirs)

        attended = super().attend(to_heads(q), to_heads(k), to_heads(v), contexts, method, packing)
        attended = ranks.exchange(attended, theirs, ours)
        return attended.unflatten(0, (ranks.size, len(q))).transpose(0, 1).flatten(1, 2)

    def _with_own_heads(self, context: BranchContext) -> BranchContext:
        """Every rank has the prompt's whole keys and values."""
        for ranks in (self.mesh.tensor, self.mesh.sequence):
            keys, values = (_by_rank(x, ranks.size)[:, ranks.rank] for x in (context.keys, context.values))
            context = context._replace(keys=keys, values=values)
        return context


def _rows_by_rank(packing: Packing, ranks: int) -> list[range]:
    total = packing.spans[-1].stop
    starts = [packing.token_start(rows.start) for rows in portions(total, ranks)]
    return [range(start, stop) for start, stop in pairwise([*starts, total])]


def _by_rank(x: Tensor, ranks: int) -> Tensor:  # [tokens, heads, head_dim] -> [tokens, ranks, heads each, head_dim]
    """A key or value head whose queries lie on several ranks is repeated for each."""
    if (repeats := ranks // math.gcd(ranks, x.shape[1])) > 1:
        x = x.repeat_interleave(repeats, dim=1)
    return x.unflatten(1, (ranks, x.shape[1] // ranks))

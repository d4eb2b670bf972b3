"""The generator under the four splits, which combine freely. Outermost first, ranks share:

- guidance: whole branches, of which only the velocities travel;
- pipeline: consecutive blocks, each stage handing the hidden states on to the next;
- sequence (Ulysses; Jacobs et al., 2023): around attention, some tokens with all their heads, and inside it, all tokens
  of some heads. Ranks may hold unequal numbers of tokens, so nothing is padded or masked;
- tensor (Shoeybi et al., 2019): some heads and some of the MLP's width of every block.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from typing import Self

import torch
from torch import Tensor

from cosmos3.model.attention.branch import BlockAttention, BranchContext
from cosmos3.model.block import Block
from cosmos3.model.config import ModelConfig
from cosmos3.model.generator import Branch, Generator, Packing, PassPlan, paired_groups
from cosmos3.model.lora import Adapter, BlockLora, Lora
from cosmos3.model.streams import Rope, upload
from cosmos3.parallel.layout import AXES, Layout, portions
from cosmos3.parallel.workers import Group
from cosmos3.quant.formats import Format
from cosmos3.quant.precision import LINEAR_GROUPS, BlockPrecision
from cosmos3.quant.torch_ops import InputFormat, Paired, Quantized, Rows, largest_magnitude, quantize_with

# These read a part of their input, so each rank's output is one term of a sum. The others write a part of their output.
SUMMED = ("out", "down")


@dataclass(frozen=True)
class Mesh:
    """For each axis, the ranks that differ from this one along that axis alone."""

    guidance: Group
    pipeline: Group
    sequence: Group
    tensor: Group

    @classmethod
    def of(cls, layout: Layout, backend: str) -> Self:
        """Every rank must make the same call."""
        grid = torch.arange(layout.ranks).view(*layout.degrees.values())
        teams = (grid.movedim(axis, -1).flatten(0, -2).tolist() for axis in range(len(AXES)))
        return cls(*(Group.among(along, backend, layout.timeout) for along in teams))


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


def narrowed(config: ModelConfig, ranks: int) -> ModelConfig:
    """The model of which one rank's part of a block is a whole block."""
    widths = ("num_attention_heads", "num_key_value_heads", "intermediate_size")
    return replace(config, **{name: getattr(config, name) // ranks for name in widths})


def split_block(group: Group, whole: Block, config: ModelConfig, device: torch.device) -> Block:
    """Copy this rank's part of a generator block to `device`. Codes and scales are cut, never rounded again."""
    formats = {name: x.format for g in LINEAR_GROUPS for name, x in getattr(whole, g).named_children()}
    with torch.device("meta"):
        part = PartialBlock(group, narrowed(config, group.size), formats)
    tensors = whole.state_dict()
    for name, like in part.state_dict().items():
        for axis, size in enumerate(like.shape):
            if size != tensors[name].shape[axis]:
                tensors[name] = tensors[name].narrow(axis, group.rank * size, size)
    part.assign({name: upload(x.clone(memory_format=torch.contiguous_format), device) for name, x in tensors.items()})
    return part


class PartialBlock(Block):
    """A narrower block, which adds up its two outputs with the other ranks'. It takes whole adapters."""

    def __init__(self, group: Group, config: ModelConfig, formats: Mapping[str, Format]) -> None:
        super().__init__(config, "generator", formats)
        self.peers = group

    def _fused_format(self, group: str, precision: BlockPrecision, lora: BlockLora | None) -> InputFormat | None:
        return None if self._scales_tokens(group, precision) else super()._fused_format(group, precision, lora)

    def _multiply(self, group: str, x: Tensor | Quantized, precision: BlockPrecision) -> list[Rows]:
        if isinstance(x, Tensor) and (target := self._scales_tokens(group, precision)):
            x = quantize_with(lambda values: self.peers.max(largest_magnitude(values)), x, target)
        return super()._multiply(group, x, precision)

    def _project(
        self, group: str, x: Tensor | Quantized, precision: BlockPrecision, lora: BlockLora | None
    ) -> list[Rows]:
        if lora and group in lora:
            lora = {group: {name: self._own_part(group, adapter) for name, adapter in lora[group].items()}}
        outputs = super()._project(group, x, precision, lora)
        return [self._sum(y) for y in outputs] if group in SUMMED else outputs

    def _sum(self, y: Rows) -> Rows:
        return y._replace(rows=self.peers.sum(y.rows)) if isinstance(y, Paired) else self.peers.sum(y)

    def _scales_tokens(self, group: str, precision: BlockPrecision) -> InputFormat | None:
        """The format, if it scales a token by its largest channel, and that may lie on another rank."""
        target = super()._fused_format(group, precision, None)
        return target if group in SUMMED and target is not None and target.scale is None else None

    def _own_part(self, group: str, adapter: Adapter) -> Adapter:
        rank, ranks = self.peers.rank, self.peers.size
        if group in SUMMED:
            return adapter._replace(down=adapter.down.chunk(ranks, dim=1)[rank])
        return adapter._replace(up=adapter.up.chunk(ranks)[rank])

"""The tower that denoises: it attends to its own tokens and to the prompt's keys and values."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from cosmos3.model.attention.branch import BlockAttention, BranchContext, PassAttention, attend_batch_, attend_branch
from cosmos3.model.block import Block
from cosmos3.model.config import ModelConfig
from cosmos3.model.heads import Heads
from cosmos3.model.history import CachedFrame, History
from cosmos3.model.interrupt import check_interrupt
from cosmos3.model.lora import Lora
from cosmos3.model.reasoner import PromptKV
from cosmos3.model.streams import TIME_AXIS, Rope, Stream, rope_at
from cosmos3.quant.precision import UNPAIRED, Pairing, Precision

MOST_BRANCHES = 3  # Of one request.


@dataclass(frozen=True)
class PassPlan:
    """How one pass over the weights runs."""

    precision: Precision
    attention: PassAttention = field(default_factory=PassAttention)


@dataclass(frozen=True)
class Branch:
    """One evaluation of the model: these streams, under this prompt, at this noise level."""

    streams: Sequence[Stream]
    prompt: PromptKV
    timestep: float
    control_weights: tuple[float, ...] = ()  # Of all streams but the last. Without them, every stream sees every other.
    history: History | None = None  # The earlier frames that it attends to, on a causal model.
    written: CachedFrame | None = None  # Where a clean pass stores its keys and values.
    paired: bool = False  # Whether native linears round it together with the branch before it, of the same request.
    feedback: float = 0.0  # Of the `Pairing` that it leads, if others are paired with it.
    skips_video: bool = False  # Nothing will read the first stream's velocity, so the last block leaves its rows out.

    def positions(self, config: ModelConfig) -> list[Tensor]:
        start = self.prompt.length if self.history is None else self.history.prompt_length
        return [stream.positions(start, config) for stream in self.streams]

    def token_counts(self, config: ModelConfig) -> list[int]:
        return [math.prod(stream.grid(config)) for stream in self.streams]

    def embed(self, heads: Heads, time: Tensor) -> Tensor:
        return torch.cat([heads.embed(stream, time) for stream in self.streams])

    def velocities(self, heads: Heads, x: Tensor) -> list[Tensor]:
        """Of each stream, from the tower's output."""
        outputs = x.split(self.token_counts(heads.config))
        streams = list(self.streams)
        if self.skips_video:  # A given stream's is zero.
            streams[0] = streams[0].steps(0, streams[0].length)
        return [heads.velocity(stream, output) for stream, output in zip(streams, outputs, strict=True)]

    def exact_tokens(self, config: ModelConfig) -> tuple[range, ...]:
        """Given frames, sound and actions: all but the video that is being denoised."""
        spans, start = [], 0
        for stream, count in zip(self.streams, self.token_counts(config), strict=True):
            if stream.kind != "vision" or stream.is_given:
                spans.append(range(start, start + count))
            else:
                frame = count // stream.length
                spans += [range(start + step * frame, start + (step + 1) * frame) for step in stream.clean]
            start += count
        return tuple(spans)

    def contexts(self, config: ModelConfig) -> list[BranchContext]:
        """One for each block of the tower."""
        own = sum(self.token_counts(config)), self.control_weights, self.exact_tokens(config)
        prompts = zip(self.prompt.keys, self.prompt.values, strict=True)
        contexts = [BranchContext(keys, values, *own) for keys, values in prompts]
        if self.history is None:
            return contexts
        null_tokens = self.streams[0].is_null * self.streams[0].length
        past = self.history.by_block(len(contexts), self.streams[-1].first_step, null_tokens, self.written)
        return [context._replace(history=own) for context, own in zip(contexts, past, strict=True)]


def paired_groups(branches: Sequence[Branch], precision: Precision) -> list[list[Branch]]:
    """The branches that must share a pass. A step that rounds no activations pairs none."""
    groups: list[list[Branch]] = []
    for branch in branches:
        if not (branch.paired and precision.native):
            groups.append([])
        groups[-1].append(branch)
    return groups


def is_batch(branches: Sequence[Branch]) -> bool:
    """Whether they are plain ones of several requests that differ only in their values, as a batch of policies'."""
    first = branches[0]
    shape = first.timestep, first.prompt.length, first.skips_video, len(first.streams)
    return len(branches) > MOST_BRANCHES and all(
        not (branch.paired or branch.control_weights or branch.history is not None)
        and (branch.timestep, branch.prompt.length, branch.skips_video, len(branch.streams)) == shape
        and all(map(Stream.is_like, branch.streams, first.streams))
        for branch in branches
    )


class Span(NamedTuple):
    """Consecutive rows whose tokens are all paired alike."""

    start: int
    stop: int
    pairing: Pairing


@dataclass(frozen=True)
class Packing:
    """Where the tokens of several branches lie among the rows of one pass.

    Branches follow each other, except paired ones, which take turns token by token. So any cut between two tokens,
    into chunks or among ranks, keeps a pair together.
    """

    spans: tuple[Span, ...]
    branch_rows: Sequence[Sequence[slice]]  # For each branch, in the order of its tokens.
    chunk_rows: int  # How many go through the linears at once, which is where activations are widest.
    held: range  # The rows that this rank takes through them.
    skipped: Sequence[int] = ()  # For each branch, how many of its first tokens need only their keys and values.
    is_batch: bool = False  # As `is_batch` says of the branches.

    @classmethod
    def of(cls, groups: Sequence[Sequence[int]], chunk_rows: int, feedbacks: Sequence[float] = ()) -> Packing:
        """For the token counts of groups of paired branches. A shorter branch lacks the first tokens: the controls."""
        spans: list[Span] = []
        branch_rows: list[list[slice]] = []
        start = 0
        for counts, feedback in zip(groups, feedbacks or [0.0] * len(groups), strict=True):
            group_rows: list[list[slice]] = [[] for _ in counts]
            for length, shorter in pairwise(sorted({*counts, 0}, reverse=True)):
                present = [rows for rows, count in zip(group_rows, counts, strict=True) if count >= length]
                stop = start + (length - shorter) * len(present)
                for turn, rows in enumerate(present):
                    rows.append(slice(start + turn, stop, len(present)))
                pairing = Pairing(len(present), feedback) if len(present) > 1 else UNPAIRED
                if spans and spans[-1].pairing == pairing:  # Then they can share a matmul.
                    start = spans.pop().start
                spans.append(Span(start, stop, pairing))
                start = stop
            branch_rows += group_rows
        return cls(tuple(spans), branch_rows, chunk_rows, range(start))

    @cached_property
    def chunks(self) -> list[tuple[slice, Pairing]]:
        """Of the held rows, counted from the first, each with its pairing."""
        chunks = []
        for span in self.spans:
            start = max(span.start, self.held.start) - self.held.start
            stop = min(span.stop, self.held.stop) - self.held.start
            size = max(self.chunk_rows // span.pairing.branches, 1) * span.pairing.branches
            chunks += [(slice(row, min(row + size, stop)), span.pairing) for row in range(start, stop, size)]
        return chunks

    def chunks_not_skipped(self) -> list[tuple[slice, Pairing]]:
        spans = self.spans
        for (rows, *_), count in zip(self.branch_rows, self.skipped, strict=False):
            if count:
                start = self.token_start(rows.start)
                stop = start + count * rows.step
                before = [span._replace(stop=min(span.stop, start)) for span in spans if span.start < start]
                after = [span._replace(start=max(span.start, stop)) for span in spans if span.stop > stop]
                spans = (*before, *after)
        return replace(self, spans=spans).chunks

    def token_start(self, row: int) -> int:
        """The first row of the token that `row` belongs to."""
        for span in self.spans:
            if span.start <= row < span.stop:
                return row - (row - span.start) % span.pairing.branches
        return row

    def pack(self, branches: Sequence[Tensor]) -> Tensor:
        """A lone branch is returned as it is."""
        if len(branches) == 1:
            return branches[0]
        packed = branches[0].new_empty(self.spans[-1].stop, *branches[0].shape[1:])
        for index, values in enumerate(branches):
            self.write(packed, index, values)
        return packed

    def read(self, packed: Tensor, branch: int) -> Tensor:
        """A view where that is possible."""
        if len(self.branch_rows) == 1:
            return packed
        parts = [packed[rows] for rows in self.branch_rows[branch]]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def write(self, packed: Tensor, branch: int, values: Tensor) -> None:
        start = 0
        for rows in self.branch_rows[branch]:
            part = packed[rows]
            stop = start + part.shape[0]
            part.copy_(values[start:stop])
            start = stop


@dataclass
class Generator:
    config: ModelConfig
    heads: Heads
    blocks: Iterable[Block]
    first_block: int = 0  # Where `blocks` begin in the tower.

    # Named here so that `CompiledGenerator` can replace them for all blocks at once.
    before_attention = staticmethod(Block.before_attention)
    after_attention = staticmethod(Block.after_attention)

    def evaluate(
        self, branches: Sequence[Branch], plan: PassPlan, chunk_rows: int, lora: Lora | None
    ) -> list[list[Tensor]]:
        """The velocity of each stream of each branch, in as many passes as their sizes call for."""
        passes: list[list[Branch]] = []
        filled = chunk_rows
        for group in paired_groups(branches, plan.precision):
            tokens = sum(self._tokens(group))
            if filled + tokens > chunk_rows:  # Past one chunk, sharing a pass saves no weight traffic and costs memory.
                passes.append([])
                filled = 0
            passes[-1] += group
            filled += tokens
        return [velocities for packed in passes for velocities in self(packed, plan, chunk_rows, lora)]

    def __call__(
        self, branches: Sequence[Branch], plan: PassPlan, chunk_rows: int = 2**14, lora: Lora | None = None
    ) -> list[list[Tensor]]:
        """The velocity of each stream of each branch. Branches share one pass over the weights."""
        heads = self.heads if lora is None or lora.heads is None else lora.heads
        groups = paired_groups(branches, plan.precision)
        packing = Packing.of([self._tokens(group) for group in groups], chunk_rows, [own[0].feedback for own in groups])
        if any(branch.skips_video for branch in branches):
            skipped = [branch.skips_video * branch.token_counts(self.config)[0] for branch in branches]
            packing = replace(packing, skipped=skipped)
        contexts = [branch.contexts(self.config) for branch in branches]
        if is_batch(branches):
            return self._run_batch(branches, heads, contexts, plan, replace(packing, is_batch=True), lora)
        times = {timestep: heads.embed_time(timestep) for timestep in {branch.timestep for branch in branches}}
        x = packing.pack([branch.embed(heads, times[branch.timestep]) for branch in branches])
        positions = packing.pack([torch.cat(branch.positions(self.config)) for branch in branches])
        x = self.run_blocks(x, rope_at(positions, self.config), contexts, plan, packing, lora)
        return [branch.velocities(heads, packing.read(x, index)) for index, branch in enumerate(branches)]

    def run_blocks(
        self,
        x: Tensor,  # [tokens of all branches, hidden]; overwritten
        rope: Rope,
        contexts: Sequence[Sequence[BranchContext]],  # [branch][block]
        plan: PassPlan,
        packing: Packing,
        lora: Lora | None,
    ) -> Tensor:
        heads = (self.config.num_attention_heads, self.config.num_key_value_heads, self.config.num_key_value_heads)
        q, k, v = (x.new_empty(len(x), count, self.config.head_dim) for count in heads)
        whole = replace(packing, skipped=()) if packing.skipped else packing
        for index, block in enumerate(self.blocks, self.first_block):
            check_interrupt(x)
            adapters = lora.generator[index] if lora else None
            chunks = [(rows, plan.precision.of_block(index, pairing)) for rows, pairing in packing.chunks]
            for rows, mode in chunks:
                q[rows], k[rows], v[rows] = self.before_attention(block, x[rows], rope.of(rows), mode, adapters)[:3]
            skips = packing.skipped and index == len(contexts[0]) - 1
            method = plan.attention.of_block(index)
            q = self.attend(q, k, v, [own[index] for own in contexts], method, packing if skips else whole)
            if skips:
                kept = packing.chunks_not_skipped()
                chunks = [(rows, plan.precision.of_block(index, pairing)) for rows, pairing in kept]
            for rows, mode in chunks:
                x[rows] = self.after_attention(block, x[rows], q[rows], mode, adapters)
        return x

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        contexts: Sequence[BranchContext],
        method: BlockAttention,
        packing: Packing,
    ) -> Tensor:
        """Each branch attends to its prompt and to itself. The result overwrites `q`, which is read only once."""
        if packing.is_batch and q.is_cpu and not (method.in_8_bits or method.is_sparse):
            attend_batch_(contexts, q, k, v, max(packing.skipped, default=0))
            return q
        for index, context in enumerate(contexts):
            queries, keys, values = (packing.read(y, index) for y in (q, k, v))
            check_interrupt(queries)
            if packing.skipped and packing.skipped[index]:  # The rest are actions, which always attend densely.
                rest = queries[packing.skipped[index] :]
                rest.copy_(attend_branch(method._replace(is_sparse=False), context, rest, keys, values))
            else:
                packing.write(q, index, attend_branch(method, context, queries, keys, values))
        return q

    def _run_batch(
        self,
        branches: Sequence[Branch],
        heads: Heads,
        contexts: Sequence[Sequence[BranchContext]],
        plan: PassPlan,
        packing: Packing,
        lora: Lora | None,
    ) -> list[list[Tensor]]:
        """The heads treat each time step alone, so they take the streams of all branches at once."""
        first, count = branches[0], len(branches)
        streams = [Stream.joined(alike) for alike in zip(*(branch.streams for branch in branches), strict=True)]
        time = heads.embed_time(first.timestep)
        x = torch.cat([heads.embed(stream, time).unflatten(0, (count, -1)) for stream in streams], 1)
        cos, sin = rope_at(torch.cat(first.positions(self.config)), self.config)
        rope = Rope(cos.repeat(count, 1), sin.repeat(count, 1))
        x = self.run_blocks(x.flatten(0, 1), rope, contexts, plan, packing, lora).view_as(x)
        if first.skips_video:
            streams[0] = streams[0].steps(0, streams[0].length)
        by_stream = [
            heads.velocity(stream, output.flatten(0, 1)).chunk(count, TIME_AXIS[stream.kind])
            for stream, output in zip(streams, x.split(first.token_counts(self.config), 1), strict=True)
        ]
        return [list(velocities) for velocities in zip(*by_stream, strict=True)]

    def _tokens(self, branches: Sequence[Branch]) -> list[int]:
        return [sum(branch.token_counts(self.config)) for branch in branches]

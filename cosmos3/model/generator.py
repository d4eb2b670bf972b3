"""The tower that denoises: it attends to its own tokens and to the prompt's keys and values."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cosmos3.model.attention.branch import BlockAttention, BranchContext, PassAttention, attend_branch
from cosmos3.model.attention.kv_cache import BlockHistory
from cosmos3.model.block import Block
from cosmos3.model.config import ModelConfig
from cosmos3.model.heads import Heads
from cosmos3.model.history import CachedFrame, History
from cosmos3.model.interrupt import check_interrupt
from cosmos3.model.lora import Lora
from cosmos3.model.reasoner import PromptKV
from cosmos3.model.rope import Rope, rope_at
from cosmos3.model.streams import Stream
from cosmos3.quant.precision import Precision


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

    def positions(self, config: ModelConfig) -> list[Tensor]:
        start = self.prompt.length if self.history is None else self.history.prompt_length
        return [stream.positions(start, config) for stream in self.streams]

    def token_counts(self, config: ModelConfig) -> list[int]:
        return [math.prod(stream.grid(config)) for stream in self.streams]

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
        first, is_full = self.streams[0], self.history.is_full_at(self.streams[-1].first_step)
        past = len(contexts), self.history.frames, is_full, first.is_null * first.length, self.written
        return [context._replace(history=BlockHistory(block, *past)) for block, context in enumerate(contexts)]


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
        for branch in branches:
            tokens = sum(branch.token_counts(self.config))
            if filled + tokens > chunk_rows:  # Past one chunk, sharing a pass saves no weight traffic and costs memory.
                passes.append([])
                filled = 0
            passes[-1].append(branch)
            filled += tokens
        return [velocities for packed in passes for velocities in self(packed, plan, chunk_rows, lora)]

    def __call__(
        self, branches: Sequence[Branch], plan: PassPlan, chunk_rows: int = 2**14, lora: Lora | None = None
    ) -> list[list[Tensor]]:
        """The velocity of each stream of each branch. Branches share one pass over the weights.

        `chunk_rows` bounds how many tokens go through the linears at once, which is where activations are widest.
        """
        heads = self.heads if lora is None or lora.heads is None else lora.heads
        streams = [(branch, stream) for branch in branches for stream in branch.streams]
        x = torch.cat([heads.embed(stream, branch.timestep) for branch, stream in streams])
        positions = torch.cat([own for branch in branches for own in branch.positions(self.config)])
        rope = rope_at(positions, self.config)
        x = self.run_blocks(x, rope, [branch.contexts(self.config) for branch in branches], plan, chunk_rows, lora)
        outputs = iter(x.split([tokens for branch in branches for tokens in branch.token_counts(self.config)]))
        return [[heads.velocity(stream, next(outputs)) for stream in branch.streams] for branch in branches]

    def run_blocks(
        self,
        x: Tensor,  # [tokens of all branches, hidden]; overwritten
        rope: Rope,
        contexts: Sequence[Sequence[BranchContext]],  # [branch][block]
        plan: PassPlan,
        chunk_rows: int,
        lora: Lora | None,
    ) -> Tensor:
        chunks = [slice(start, start + chunk_rows) for start in range(0, len(x), chunk_rows)]
        heads = (self.config.num_attention_heads, self.config.num_key_value_heads, self.config.num_key_value_heads)
        q, k, v = (x.new_empty(len(x), count, self.config.head_dim) for count in heads)
        for index, block in enumerate(self.blocks, self.first_block):
            check_interrupt(x)
            mode, adapters = plan.precision.of_block(index), lora.generator[index] if lora else None
            for rows in chunks:
                q[rows], k[rows], v[rows] = self.before_attention(block, x[rows], rope.of(rows), mode, adapters)[:3]
            q = self.attend(q, k, v, [own[index] for own in contexts], plan.attention.of_block(index))
            for rows in chunks:
                x[rows] = self.after_attention(block, x[rows], q[rows], mode, adapters)
        return x

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, contexts: Sequence[BranchContext], method: BlockAttention
    ) -> Tensor:
        """Each branch attends to its prompt and to itself. The result overwrites `q`, which is read only once."""
        lengths = [context.tokens for context in contexts]
        for context, queries, keys, values in zip(contexts, *(y.split(lengths) for y in (q, k, v)), strict=True):
            check_interrupt(queries)
            queries.copy_(attend_branch(method, context, queries, keys, values))
        return q

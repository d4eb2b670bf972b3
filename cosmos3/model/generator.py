"""The tower that denoises: it attends to its own tokens and to the prompt's keys and values."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cosmos3.model.block import Block
from cosmos3.model.config import ModelConfig
from cosmos3.model.heads import Heads
from cosmos3.model.reasoner import PromptKV
from cosmos3.model.rope import Rope, rope_at
from cosmos3.model.streams import Stream
from cosmos3.quant.attention import attention, attention_8bit
from cosmos3.quant.precision import Precision


@dataclass(frozen=True)
class Branch:
    """One evaluation of the model: these streams, under this prompt, at this noise level."""

    streams: Sequence[Stream]
    prompt: PromptKV
    timestep: float

    def token_counts(self, config: ModelConfig) -> list[int]:
        return [math.prod(stream.grid(config)) for stream in self.streams]


@dataclass
class Generator:
    config: ModelConfig
    heads: Heads
    blocks: Iterable[Block]

    def __call__(
        self, branches: Sequence[Branch], precision: Precision, chunk_rows: int | None = None
    ) -> list[list[Tensor]]:
        """The velocity of each stream of each branch. Branches share one pass over the weights.

        `chunk_rows` bounds how many tokens are in the MLP at once, which is where activations are widest.
        """
        streams = [(branch, stream) for branch in branches for stream in branch.streams]
        x = torch.cat([self.heads.embed(stream, branch.timestep) for branch, stream in streams])
        positions = torch.cat([stream.positions(branch.prompt.length, self.config) for branch, stream in streams])
        rope = rope_at(positions.to(x.device), self.config)
        counts = [branch.token_counts(self.config) for branch in branches]
        prompts = [branch.prompt for branch in branches]
        x = self.run_blocks(x, rope, prompts, [sum(count) for count in counts], precision, chunk_rows)
        outputs = iter(x.split([tokens for count in counts for tokens in count]))
        return [[self.heads.velocity(stream, next(outputs)) for stream in branch.streams] for branch in branches]

    def run_blocks(
        self,
        x: Tensor,  # [tokens of all branches, hidden]; overwritten
        rope: Rope,
        prompts: Sequence[PromptKV],
        lengths: Sequence[int],  # tokens of each branch
        precision: Precision,
        chunk_rows: int | None,
    ) -> Tensor:
        for index, block in enumerate(self.blocks):
            block_precision = precision.of_block(index)
            attend = attention_8bit if block_precision.attention else attention
            q, k, v, _ = block.before_attention(x, rope, block_precision)
            for prompt, queries, keys, values in zip(prompts, *(y.split(lengths) for y in (q, k, v)), strict=True):
                keys, values = torch.cat((prompt.keys[index], keys)), torch.cat((prompt.values[index], values))
                queries.copy_(attend(queries, keys, values))  # In place: each query is read once.
            for rows, attended in zip(x.split(chunk_rows or len(x)), q.split(chunk_rows or len(x)), strict=True):
                rows.copy_(block.after_attention(rows, attended, block_precision))
        return x

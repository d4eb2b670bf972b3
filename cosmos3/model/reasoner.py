"""The tower that reads the prompt. It never sees the noise, so it runs once per prompt."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from cosmos3.model.attention.dense import attention
from cosmos3.model.block import Block
from cosmos3.model.config import ModelConfig
from cosmos3.model.interrupt import check_interrupt
from cosmos3.model.lora import Lora
from cosmos3.model.streams import rope_at
from cosmos3.quant.precision import Precision


@dataclass(frozen=True)
class PromptKV:
    """All that the generator needs of a prompt: for each layer, `[tokens, kv_heads, head_dim]`."""

    keys: tuple[Tensor, ...]
    values: tuple[Tensor, ...]

    @property
    def length(self) -> int:
        return len(self.keys[0])


@dataclass
class Reasoner:
    config: ModelConfig
    embedding: Tensor  # [vocab, hidden]. A prompt reads few of its rows, so it stays on the host.
    blocks: Iterable[Block]
    device: torch.device
    dtype: torch.dtype

    def read(self, prompts: Sequence[Sequence[int]], precision: Precision, lora: Lora | None = None) -> list[PromptKV]:
        """Read several prompts in one pass over the weights."""
        lengths = [len(prompt) for prompt in prompts]
        # Stopping at the last block's keys and values skips its attention and MLP, which nothing reads.
        layers = list(islice(self.layers(prompts, precision, lora), self.config.num_hidden_layers))
        keys = zip(*(k.split(lengths) for k, _ in layers), strict=True)
        values = zip(*(v.split(lengths) for _, v in layers), strict=True)
        return [PromptKV(k, v) for k, v in zip(keys, values, strict=True)]

    def layers(
        self, prompts: Sequence[Sequence[int]], precision: Precision, lora: Lora | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Run the blocks one by one, and yield the keys and values of each for the packed prompts."""
        lengths = [len(prompt) for prompt in prompts]
        x = self.embedding[[token for prompt in prompts for token in prompt]].to(self.device, self.dtype)
        positions = torch.cat([torch.arange(length, dtype=torch.float32) for length in lengths])
        rope = rope_at(positions[:, None].expand(-1, 3).to(self.device), self.config)
        for index, block in enumerate(self.blocks):
            check_interrupt(x)
            adapters = lora.reasoner[index] if lora else None
            q, k, v, shared_keys = block.before_attention(x, rope, precision.of_block(index), adapters)
            yield shared_keys, v
            each_prompt = zip(q.split(lengths), k.split(lengths), v.split(lengths), strict=True)
            attended = torch.cat([attention(*qkv, causal=True, avoid_cudnn=True) for qkv in each_prompt])
            x = block.after_attention(x, attended, precision.of_block(index), adapters)

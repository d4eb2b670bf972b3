"""The generator under `torch.compile`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cosmos3.model.block import Block
from cosmos3.model.graphs import GraphedGenerator
from cosmos3.model.rope import Rope

# Each half has a graph for each format and precision that it meets, which can pass torch's limit of 8.
MAX_GRAPHS = 64


def _compiled(half: Callable[..., Any]) -> Callable[..., Any]:
    """One compilation serves every block, since weights are inputs, and every length, since rows are dynamic."""
    compiled = torch.compile(half, fullgraph=True)

    def call(block: Block, x: Tensor, other: Tensor | Rope, *options: Any) -> Any:
        for tensor in (x, *(other if isinstance(other, Rope) else (other,))):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        with torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS):
            return compiled(block, x, other, *options)

    return call


@dataclass
class CompiledGenerator(GraphedGenerator):
    """Attention stays outside the compiled halves, so that a prompt's length never causes a recompilation."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.before_attention = _compiled(Block.before_attention)
        self.after_attention = _compiled(Block.after_attention)

    def run_blocks(self, *args: Any) -> Tensor:
        with self._lock:  # Compiling is not safe for two threads.
            return super().run_blocks(*args)

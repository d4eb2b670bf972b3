"""The generator under `torch.compile`, and on a GPU under CUDA graphs."""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cosmos3.model.attention.branch import Context
from cosmos3.model.block import Block
from cosmos3.model.generator import Generator, PassPlan
from cosmos3.model.lora import Lora
from cosmos3.model.rope import Rope

# Each half has a graph for each format and precision that it meets, which can pass torch's limit of 8.
MAX_GRAPHS = 64
# Above this many tokens kernels outlast their launches, and a CUDA graph would only hold memory.
MAX_CAPTURED_TOKENS = 4096


def _compiled(half: Callable[..., Any]) -> Callable[..., Any]:
    """One compilation serves every block, since weights are inputs, and every length, since rows are dynamic."""
    compiled = torch.compile(half, fullgraph=True)

    def call(block: Block, x: Tensor, other: Tensor | Rope, *options: Any) -> Any:
        for tensor in (x, *(other if isinstance(other, Rope) else (other,))):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        with torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS):
            return compiled(block, x, other, *options)

    return call


class CapturedPass:
    """All blocks as one CUDA graph, for fixed prompts, lengths and precision."""

    def __init__(self, run: Callable[[Tensor, Rope], Tensor], x: Tensor, rope: Rope, blocks: list[Block]) -> None:
        self.blocks = blocks  # The graph reads their memory, so they must outlive it.
        self.x, self.rope = x.clone(), Rope(rope.cos.clone(), rope.sin.clone())
        run(x.clone(), rope)  # Compiles, and lets libraries allocate, before the capture.
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
            self.out = run(self.x, self.rope)

    def replay(self, x: Tensor, rope: Rope) -> Tensor:
        for static, new in zip((self.x, *self.rope), (x, *rope), strict=True):
            static.copy_(new)
        self.graph.replay()
        return self.out.clone()


@dataclass
class CompiledGenerator(Generator):
    """Attention stays outside the compiled halves, so that a prompt's length never causes a recompilation."""

    def __post_init__(self) -> None:
        self.before_attention = _compiled(Block.before_attention)
        self.after_attention = _compiled(Block.after_attention)
        self._captured: dict[tuple[Any, ...], CapturedPass] = {}
        self._lock = threading.Lock()

    def run_blocks(
        self,
        x: Tensor,
        rope: Rope,
        contexts: Sequence[Sequence[Context]],
        plan: PassPlan,
        chunk_rows: int,
        lora: Lora | None,
    ) -> Tensor:
        def run(x: Tensor, rope: Rope) -> Tensor:
            return Generator.run_blocks(self, x, rope, contexts, plan, chunk_rows, lora)

        with self._lock:  # Neither compiling nor a graph's static tensors are safe for two threads.
            if not (resident := getattr(self.blocks, "is_resident", True)):
                self._captured.clear()  # They hold the blocks that were dropped, which are about to be loaded again.
            if not x.is_cuda or len(x) > MAX_CAPTURED_TOKENS or not resident:
                return run(x, rope)
            prompts = [own[0].keys for own in contexts]
            key = (*map(id, prompts), *(own[0][2:] for own in contexts), plan, lora)
            with torch.cuda.device(x.device):
                if key not in self._captured:
                    self._captured[key] = CapturedPass(run, x, rope, list(self.blocks))
                    for prompt in prompts:  # The graph reads the prompt's memory, so it goes when the prompt does.
                        weakref.finalize(prompt, self._captured.pop, key, None)
                return self._captured[key].replay(x, rope)

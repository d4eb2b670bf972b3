"""Passes through a tower, held on the host between two blocks. They let calibration study one block at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cosmos3.model.attention.branch import BranchContext
from cosmos3.model.attention.dense import attention
from cosmos3.model.block import Block
from cosmos3.model.generator import Generator, Packing, PassPlan
from cosmos3.model.lora import Lora
from cosmos3.model.streams import Rope, rope_at
from cosmos3.quant.precision import A16
from cosmos3.runtime.model import Model

MAX_HELD_BYTES = 2**32  # Of the generator's passes. At Nano's width, half a million tokens.
GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(eq=False)
class Pass:
    x: Tensor  # [tokens, hidden]: the input of the block that comes next.
    lora: Lora | None

    def through(self, model: Model, block: Block, index: int) -> Tensor:
        """The output of `block`, as the tower's block `index`, on the device. The pass stays where it is."""
        raise NotImplementedError


class ReasonerPass(Pass):
    def through(self, model: Model, block: Block, index: int) -> Tensor:
        x, adapters = self.x.to(model.device), self.lora.reasoner[index] if self.lora else None
        rope = rope_at(torch.arange(len(x), device=x.device).float()[:, None].expand(-1, 3), model.config)
        q, k, v, _ = block.before_attention(x, rope, A16.of_block(index), adapters)
        return block.after_attention(
            x, attention(q, k, v, causal=True, avoid_cudnn=True), A16.of_block(index), adapters
        )


@dataclass(eq=False)
class GeneratorPass(Pass):
    rope: Rope
    contexts: Sequence[BranchContext]  # One for each block.
    chunk_rows: int

    def through(self, model: Model, block: Block, index: int) -> Tensor:
        device, contexts = model.device, list(self.contexts)
        own = contexts[index]
        contexts[index] = own._replace(keys=own.keys.to(device), values=own.values.to(device))
        x, rope = self.x.to(device, copy=True), Rope(*(table.to(device) for table in self.rope))
        alone = Generator(model.config, model.generator.heads, [block], first_block=index)
        packing = Packing.of([[len(x)]], self.chunk_rows)
        return alone.run_blocks(x, rope, [contexts], PassPlan(A16), packing, self.lora)

    def held(self) -> dict[int, int]:
        """The bytes that it keeps alive, by the identity of their owner: passes share prompts and past frames."""
        first, blocks = self.contexts[0], len(self.contexts)
        frames = first.history.frames if first.history else ()
        shared = [first.keys, *(keys for frame in frames for keys in frame.keys[:1])]
        return {id(self): self.x.nbytes + 2 * self.rope.cos.nbytes} | {id(k): 2 * blocks * k.nbytes for k in shared}


@dataclass
class RecordingGenerator(Generator):
    """Keeps as many of its passes as `MAX_HELD_BYTES` allows, spread evenly over all that it runs."""

    _kept: dict[float, GeneratorPass] = field(default_factory=dict)  # By rank. The highest go first.
    _prompts: dict[Tensor, list[tuple[Tensor, Tensor]]] = field(default_factory=dict)  # Their copies on the host.
    _count: int = 0
    _cutoff: float = 1.0

    @property
    def passes(self) -> list[Pass]:
        return list(self._kept.values())

    def run_blocks(
        self,
        x: Tensor,
        rope: Rope,
        contexts: Sequence[Sequence[BranchContext]],
        plan: PassPlan,
        packing: Packing,
        lora: Lora | None,
    ) -> Tensor:
        for index, own in enumerate(contexts):
            self._count += 1
            # Multiples of the golden ratio never bunch up, so any cutoff leaves evenly spaced passes.
            if (rank := self._count * GOLDEN_RATIO % 1) < self._cutoff:
                x_rows, cos, sin = (packing.read(tensor, index).to("cpu", copy=True) for tensor in (x, *rope))
                self._keep(rank, GeneratorPass(x_rows, lora, Rope(cos, sin), self._on_host(own), packing.chunk_rows))
        return super().run_blocks(x, rope, contexts, plan, packing, lora)

    def _on_host(self, contexts: Sequence[BranchContext]) -> list[BranchContext]:
        if (prompt := contexts[0].keys) not in self._prompts:
            last = dict(list(self._prompts.items())[-1:])  # Two serve a sample, and each one here stays on the device.
            self._prompts = last | {prompt: [(own.keys.cpu(), own.values.cpu()) for own in contexts]}
        return [own._replace(keys=k, values=v) for own, (k, v) in zip(contexts, self._prompts[prompt], strict=True)]

    def _keep(self, rank: float, new: GeneratorPass) -> None:
        self._kept[rank] = new
        while len(self._kept) > 1 and self._held_bytes() > MAX_HELD_BYTES:
            del self._kept[cutoff := max(self._kept)]
            self._cutoff = cutoff

    def _held_bytes(self) -> int:
        return sum({owner: size for kept in self._kept.values() for owner, size in kept.held().items()}.values())

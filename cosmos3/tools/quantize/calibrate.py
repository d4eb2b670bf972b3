"""Running the dense model on the samples, to learn how large each linear's inputs get.

Passes through a tower can be held on the host between two blocks, so that fitting studies one block at a time.
"""

import functools
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor
from tqdm.auto import tqdm

from cosmos3.checkpoint.names import TOWERS
from cosmos3.errors import InputError
from cosmos3.model.attention.branch import BranchContext
from cosmos3.model.attention.dense import attention
from cosmos3.model.block import Block, Tower
from cosmos3.model.generator import Generator, Packing, PassPlan
from cosmos3.model.lora import Lora
from cosmos3.model.reasoner import PromptKV
from cosmos3.model.streams import Rope, rope_at
from cosmos3.pipelines import loop
from cosmos3.pipelines.resolve import read_inputs
from cosmos3.quant.linear import LinearGroup
from cosmos3.quant.precision import A16, LINEAR_GROUPS, Precision
from cosmos3.request.documents import read_text
from cosmos3.request.schema import Request
from cosmos3.runtime.model import Model

MAX_HELD_BYTES = 2**32  # Of the generator's passes. At Nano's width, half a million tokens.
GOLDEN_RATIO = (5**0.5 - 1) / 2
BUILT_IN_PROMPTS = (
    "A robot arm lifts a red cube from a cluttered workbench and sets it in a blue bin.",
    "A car drives through heavy rain at night, seen from its dashboard, with headlights glaring on the wet road.",
    "A yellow ball falls and bounces.",
    "A forklift moves left along a bright warehouse aisle while two workers step aside.",
)
MAX_TEXT = 2**20  # Characters, in all. Each token's hidden state is held on the host.
PIECE = 2000  # Characters of a text that are read as one prompt.

GroupKey = tuple[Tower, int, str]  # The linears of one block that share an input.


@dataclass(eq=False)
class Pass:
    x: Tensor  # [tokens, hidden]: the input of the block that comes next.
    lora: Lora | None

    def through(self, model: Model, block: Block, index: int) -> Tensor:
        """The output of `block`, as the tower's block `index`, on the device. The pass stays where it is."""
        raise NotImplementedError


class ReasonerPass(Pass):
    def through(self, model: Model, block: Block, index: int) -> Tensor:
        x = self.x.to(model.device)
        adapters = self.lora.reasoner[index] if self.lora else None
        rope = rope_at(torch.arange(len(x), device=x.device).float()[:, None].expand(-1, 3), model.config)
        q, k, v, _ = block.before_attention(x, rope, A16.of_block(index), adapters)
        attended = attention(q, k, v, causal=True, avoid_cudnn=True)
        return block.after_attention(x, attended, A16.of_block(index), adapters)


@dataclass(eq=False)
class GeneratorPass(Pass):
    rope: Rope
    contexts: Sequence[BranchContext]  # One for each block.
    chunk_rows: int

    def through(self, model: Model, block: Block, index: int) -> Tensor:
        device, contexts = model.device, list(self.contexts)
        own = contexts[index]
        contexts[index] = own._replace(keys=own.keys.to(device), values=own.values.to(device))
        x = self.x.to(device, copy=True)
        rope = Rope(*(table.to(device) for table in self.rope))
        alone = Generator(model.config, model.generator.heads, [block], first_block=index)
        packing = Packing.of([[len(x)]], self.chunk_rows)
        return alone.run_blocks(x, rope, [contexts], PassPlan(A16), packing, self.lora)

    def held(self) -> dict[int, int]:
        """The bytes that it keeps alive, by the identity of their owner: passes share prompts and past frames."""
        first, blocks = self.contexts[0], len(self.contexts)
        frames = first.history.frames if first.history else ()
        shared = {id(own): own.keys for frame in frames for own in frame.blocks[:1]} | {id(first.keys): first.keys}
        sizes = {owner: 2 * blocks * keys.nbytes for owner, keys in shared.items()}
        return sizes | {id(self): self.x.nbytes + 2 * self.rope.cos.nbytes}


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
            self._cutoff = max(self._kept)
            del self._kept[self._cutoff]

    def _held_bytes(self) -> int:
        return sum({owner: size for kept in self._kept.values() for owner, size in kept.held().items()}.values())


@dataclass
class Calibration:
    # Of each input channel, over every step and guidance branch. Reading a block of the model updates it.
    largest: dict[GroupKey, Tensor] = field(default_factory=dict)
    passes: dict[Tower, list[Pass]] = field(default_factory=lambda: {tower: [] for tower in TOWERS})
    text_tokens: int = 0  # In the reasoner's passes.


def read_texts(paths: Sequence[Path]) -> list[str]:
    """The files' prose, in pieces of a prompt's length."""
    texts = []
    for path in paths:
        text = read_text(path, 4 * MAX_TEXT)
        texts.append(text)
        if not text.strip() or "\0" in text:
            raise InputError(f"{path}: holds no plain text. Give --text a UTF-8 file of prose.")
        if sum(map(len, texts)) > MAX_TEXT:
            raise InputError(f"{path}: takes --text past its limit of {MAX_TEXT:,} characters. Give less.")
    wrap = textwrap.TextWrapper(PIECE, expand_tabs=False, replace_whitespace=False).wrap
    return [piece for text in texts for piece in wrap(text)]


def calibrate(model: Model, requests: Sequence[Request], texts: Sequence[str], records: bool) -> Calibration:
    """With `records`, the samples' passes are kept. Those of `texts` always are, and have yet to run.

    Blocks stream as the memory plan says, so the model need not fit the memory. It is left with the hooks on.
    """
    found = Calibration()
    read: dict[tuple[tuple[int, ...], Lora | None], None] = {
        (model.tokenizer(text, None), None): None for text in texts
    }

    def observe(key: GroupKey, _: LinearGroup, args: tuple[Tensor, ...]) -> None:
        largest = args[0].abs().amax(0).float()
        found.largest[key] = torch.maximum(found.largest.get(key, largest), largest)

    def load_observed(load: Callable[[int], Block], tower: Tower, index: int) -> Block:
        block = load(index)
        for group in LINEAR_GROUPS:
            block.get_submodule(group).register_forward_pre_hook(functools.partial(observe, (tower, index, group)))
        return block

    def read_to_the_end(prompts: Sequence[Sequence[int]], precision: Precision, lora: Lora | None) -> list[PromptKV]:
        read.update({(tuple(prompt), lora): None for prompt in prompts if records})
        for _ in model.reasoner.layers(prompts, precision, lora):  # Also runs the last block's MLP, which chat uses.
            pass
        return model.reasoner.read(prompts, precision, lora)

    model.residency.evict()
    for tower, blocks in model.blocks.items():
        blocks.load = functools.partial(load_observed, blocks.load, tower)
    plain = model.generator
    recorder = RecordingGenerator(model.config, plain.heads, plain.blocks)
    model.generator = recorder if records else plain
    for request in tqdm(requests, "calibrating", unit="sample", disable=None):
        state = loop.prepare(model, *read_inputs(request, model.checkpoint), read_to_the_end)
        while not state.done:
            loop.step(model, [state])
        if state.error is not None:
            raise state.error
    model.generator = plain
    model.residency.evict()
    embedding, dtype = model.reasoner.embedding, model.placement.dtype
    found.passes["reasoner"] = [ReasonerPass(embedding[list(tokens)].to(dtype), lora) for tokens, lora in read]
    found.passes["generator"] = recorder.passes
    found.text_tokens = distinct_tokens(tokens for tokens, _ in read)
    return found


def distinct_tokens(prompts: Iterable[Sequence[int]]) -> int:
    """What prompts begin with in common, such as the chat template, counts once, as it gives the same inputs."""
    tree: dict[tuple[int, int], int] = {}
    for prompt in prompts:
        node = -1
        for token in prompt:
            node = tree.setdefault((node, token), len(tree))
    return len(tree)

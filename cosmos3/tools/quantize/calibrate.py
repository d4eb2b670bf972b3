"""Running the dense model on the samples, to learn how large each linear's inputs get."""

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
from cosmos3.model.block import Block, Tower
from cosmos3.model.lora import Lora
from cosmos3.model.reasoner import PromptKV
from cosmos3.pipelines import loop
from cosmos3.pipelines.inputs import read_inputs
from cosmos3.quant.linear import LinearGroup
from cosmos3.quant.precision import LINEAR_GROUPS, Precision
from cosmos3.request.documents import read_text
from cosmos3.request.schema import Request
from cosmos3.runtime.model import Model
from cosmos3.tools.quantize.passes import Pass, ReasonerPass, RecordingGenerator

BUILT_IN_PROMPTS = (
    "A robot arm lifts a red cube from a cluttered workbench and sets it in a blue bin.",
    "A car drives through heavy rain at night, seen from its dashboard, with headlights glaring on the wet road.",
    "A yellow ball falls and bounces.",
    "A forklift moves left along a bright warehouse aisle while two workers step aside.",
)
MAX_TEXT = 2**20  # Characters, in all. Each token's hidden state is held on the host.
PIECE = 2000  # Characters of a text that are read as one prompt.

GroupKey = tuple[Tower, int, str]  # The linears of one block that share an input.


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
        texts.append(text := read_text(path, 4 * MAX_TEXT))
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

"""Watching the inputs of each linear while the dense model runs."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm.auto import tqdm

from cosmos3.checkpoint.names import stored_name
from cosmos3.model.block import Block, Tower
from cosmos3.model.lora import Lora
from cosmos3.model.reasoner import PromptKV
from cosmos3.pipelines import loop
from cosmos3.pipelines.inputs import read_inputs
from cosmos3.quant import gptq
from cosmos3.quant.linear import LinearGroup
from cosmos3.quant.precision import Precision
from cosmos3.request.schema import Request
from cosmos3.runtime.model import Model

BUILT_IN_PROMPTS = (
    "A robot arm lifts a red cube from a cluttered workbench and sets it in a blue bin.",
    "A car drives through heavy rain at night, seen from its dashboard, with headlights glaring on the wet road.",
    "A yellow ball falls and bounces.",
    "A forklift moves left along a bright warehouse aisle while two workers step aside.",
)


@dataclass
class Seen:
    """The inputs of a group of linears, over every step and guidance branch."""

    largest: Tensor
    grams: Tensor | None = None  # On the host.


def calibrate(model: Model, requests: Sequence[Request], with_grams: bool) -> dict[str, Seen]:
    """By each linear's stored name. `model` is left with the hooks on.

    Blocks stream as the memory plan says, so the model need not fit the memory.
    """
    seen: dict[str, Seen] = {}

    def observe(tower: Tower, names: list[str], _: LinearGroup, args: tuple[Tensor, ...]) -> None:
        largest = args[0].abs().max().float()
        own = seen.get(names[0], Seen(largest))
        own.largest = torch.maximum(own.largest, largest)
        # A few prompts are too few tokens to fit the reasoner to, and it must still read any other text.
        if with_grams and tower == "generator":
            grams = gptq.gram(args[0]).cpu()
            own.grams = grams if own.grams is None else own.grams.add_(grams)
        seen.update(dict.fromkeys(names, own))

    def load_observed(load: Callable[[int], Block], tower: Tower, index: int) -> Block:
        block = load(index)
        for group, linears in model.config.linear_shapes.items():
            names = [stored_name(tower, index, f"{group}.{linear}") for linear in linears]
            block.get_submodule(group).register_forward_pre_hook(functools.partial(observe, tower, names))
        return block

    def read_to_the_end(prompts: Sequence[Sequence[int]], precision: Precision, lora: Lora | None) -> list[PromptKV]:
        for _ in model.reasoner.layers(prompts, precision, lora):  # Also runs the last block's MLP, which chat uses.
            pass
        return model.reasoner.read(prompts, precision, lora)

    model.residency.evict()
    for tower, blocks in model.blocks.items():
        blocks.load = functools.partial(load_observed, blocks.load, tower)
    for request in tqdm(requests, "calibrating", unit="sample", disable=None):
        state = loop.prepare(model, *read_inputs(request, model.checkpoint), read_to_the_end)
        while not state.done:
            loop.step(model, [state])
        if state.error is not None:
            raise state.error
    return {name: Seen(own.largest.cpu(), own.grams) for name, own in seen.items()}

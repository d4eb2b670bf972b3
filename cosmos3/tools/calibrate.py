"""Finding the largest input that each linear sees."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from tqdm.auto import tqdm

from cosmos3.checkpoint.load import Model
from cosmos3.checkpoint.names import stored_name
from cosmos3.model.block import Block, Tower
from cosmos3.model.lora import Lora
from cosmos3.model.reasoner import PromptKV
from cosmos3.pipelines import loop
from cosmos3.pipelines.inputs import read_inputs
from cosmos3.quant.linear import Linear
from cosmos3.quant.precision import Precision
from cosmos3.request.schema import Request

BUILT_IN_PROMPTS = (
    "A robot arm lifts a red cube from a cluttered workbench and sets it in a blue bin.",
    "A car drives through heavy rain at night, seen from its dashboard, with headlights glaring on the wet road.",
    "A yellow ball falls and bounces.",
    "A forklift moves left along a bright warehouse aisle while two workers step aside.",
)


def input_maxima(model: Model, requests: Sequence[Request]) -> dict[str, Tensor]:
    """By each linear's stored name, over every step and guidance branch. `model` is left with the hooks on.

    Blocks stream as the memory plan says, so the model need not fit the memory.
    """
    maxima: dict[str, Tensor] = {}

    def observe(name: str, _: Linear, args: tuple[Tensor, ...]) -> None:
        largest = args[0].abs().max().float()
        maxima[name] = torch.maximum(maxima.get(name, largest), largest)

    def load_observed(load: Callable[[int], Block], tower: Tower, index: int) -> Block:
        block = load(index)
        for name, module in block.named_modules():
            if isinstance(module, Linear):
                module.register_forward_pre_hook(functools.partial(observe, stored_name(tower, index, name)))
        return block

    def read_to_the_end(prompts: Sequence[Sequence[int]], precision: Precision, lora: Lora | None) -> list[PromptKV]:
        for _ in model.reasoner.layers(prompts, precision, lora):  # Also runs the last block's MLP, which chat uses.
            pass
        return model.reasoner.read(prompts, precision, lora)

    for tower, blocks in model.blocks.items():
        blocks.keep(0)
        blocks.load = functools.partial(load_observed, blocks.load, tower)
    for request in tqdm(requests, "calibrating", unit="sample", disable=None):
        state = loop.prepare(model, *read_inputs(request, model.checkpoint), read_to_the_end)
        while not state.done:
            loop.step(model, [state])
        if state.error is not None:
            raise state.error
    return {name: largest.cpu() for name, largest in maxima.items()}

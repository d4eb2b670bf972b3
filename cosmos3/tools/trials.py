"""Running one sample under several policies, beside a reference."""

import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.errors import InputError
from cosmos3.media.pixels import to_bytes
from cosmos3.pipelines import loop
from cosmos3.pipelines.inputs import read_inputs
from cosmos3.quant.policy import Cosmos3MixedPrecisionConfig
from cosmos3.request.schema import NO_SPEEDUPS, Request
from cosmos3.request.types import MAX_STEPS
from cosmos3.runtime.model import Model

ALL_A16 = Cosmos3MixedPrecisionConfig(first_steps=MAX_STEPS, last_steps=0)


@dataclass(frozen=True)
class Trial:
    frames: np.ndarray  # uint8 [frames, height, width, 3]
    action: Tensor | None
    steps: list[Tensor]  # All noisy latents after each step, flattened.
    trace: list[str]
    seconds: float  # Of the denoising alone, which is all that a policy changes.


def check_reference(checkpoint: Checkpoint, reference: Checkpoint) -> None:
    name = reference.source.name
    if reference.quantization.policy is not None:
        raise InputError(f"--reference {name} is quantized. Give the dense checkpoint, or none to use all-A16.")
    if (reference.model, reference.vae) != (checkpoint.model, checkpoint.vae):
        raise InputError(f"--reference {name} has another architecture. Give the checkpoint that was quantized.")


def exact(model: Model, request: Request) -> Request:
    """The request without anything lossy that can be turned off."""
    policy = None if model.checkpoint.quantization.policy is None else ALL_A16
    return request.model_copy(update={"policy": policy, **NO_SPEEDUPS})


def noisy_latents(state: loop.State) -> Tensor:
    return torch.cat([stream.latents.flatten() for stream in state.streams if not stream.is_given]).cpu()


def decoded(model: Model, state: loop.State) -> tuple[np.ndarray, Tensor | None]:
    result = loop.finish(model, state)
    return np.concatenate([to_bytes(chunk) for chunk in result.frames]), result.action


def make_room(model: Model, idle: Model | None) -> None:
    """A memory plan counts on the whole device, so the other model of a comparison leaves it."""
    if idle is not None and idle is not model:
        idle.residency.evict()


def run_trial(model: Model, request: Request, idle: Model | None = None) -> Trial:
    make_room(model, idle)
    state = loop.prepare(model, *read_inputs(request, model.checkpoint))
    for _ in model.blocks["generator"]:  # Loads those that stay, which is no part of a policy's time.
        pass
    steps, start = [], time.perf_counter()
    while not state.done:
        loop.step(model, [state])
        steps.append(noisy_latents(state))
    seconds = time.perf_counter() - start
    return Trial(*decoded(model, state), steps, state.trace, seconds)

"""Generating and timing one clip, to be judged beside a reference."""

import time
from collections.abc import Hashable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.errors import InputError
from cosmos3.media.pixels import to_bytes
from cosmos3.model.generator import PassPlan
from cosmos3.pipelines import loop
from cosmos3.pipelines.attention import AttentionSchedule
from cosmos3.pipelines.inputs import Inputs, read_inputs
from cosmos3.pipelines.precision import PrecisionPlan
from cosmos3.quant.policy import Cosmos3MixedPrecisionConfig
from cosmos3.request.schema import NO_SPEEDUPS, Request
from cosmos3.request.types import MAX_STEPS
from cosmos3.runtime.model import Model

ALL_A16 = Cosmos3MixedPrecisionConfig(first_steps=MAX_STEPS, last_steps=0)
_warm: WeakKeyDictionary[Model, set[Hashable]] = WeakKeyDictionary()  # The kinds of pass that each has run.


@dataclass(frozen=True)
class Trial:
    frames: np.ndarray  # uint8 [frames, height, width, 3]
    action: Tensor | None
    steps: list[Tensor]  # All noisy latents after each step, flattened.
    trace: list[str]
    passes: int
    seconds: float  # Of the denoising alone.
    clip_seconds: float  # Of the whole clip: encoding the inputs, reading the prompt, denoising and decoding.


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
        _warm.pop(idle, None)


def now(device: torch.device) -> float:
    """The time, once the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def run_trial(model: Model, request: Request, idle: Model | None = None) -> Trial:
    """The times are those of a warm model, without reading or writing files."""
    make_room(model, idle)
    request, inputs = read_inputs(request, model.checkpoint)
    _warm_up(model, request, inputs)
    began = now(model.device)
    state = loop.prepare(model, request, inputs)
    for _ in model.blocks["generator"]:  # Under a tight memory plan, some left for the last clip's decoding.
        pass
    preparing, denoising, steps = now(model.device) - began, 0.0, []
    while not state.done:
        began = now(model.device)
        loop.step(model, [state])
        denoising += now(model.device) - began
        steps.append(noisy_latents(state))
    began = now(model.device)
    frames, action = decoded(model, state)
    whole = preparing + denoising + now(model.device) - began
    return Trial(frames, action, steps, state.trace, state.passes, denoising, whole)


def _warm_up(model: Model, request: Request, inputs: Inputs) -> None:
    """Run each kind of pass that is new to the model, and decode: first runs load weights, compile and pick kernels."""
    precision = PrecisionPlan.of(request, model.weights.formats, model.device)
    attention = AttentionSchedule.of(model.checkpoint, model.placement, request)
    precisions = map(precision.at, range(request.num_inference_steps))
    plans = {PassPlan(at, attention.at(step, at)) for step, at in enumerate(precisions)}
    work = request.mode, request.size, request.chunk_frames, request.num_controls, request.enable_sound
    kinds = {(*work, request.lora_path, request.guidance_scale, precision.reasoner, plan): plan for plan in plans}
    warm = _warm.setdefault(model, set())
    if new := [plan for kind, plan in kinds.items() if kind not in warm]:
        state = loop.prepare(model, request, inputs)
        for plan in new:
            loop.velocities(model, [state], plan)
        loop.step(model, [state])  # For the solver.
        decoded(model, state)
        warm.update(kinds)

"""The one denoising loop: `prepare` a request, `step` it until it is done, then `finish` it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cosmos3.errors import GenerationError, InputError
from cosmos3.model.generator import PassPlan
from cosmos3.model.lora import Lora
from cosmos3.pipelines.attention import AttentionSchedule
from cosmos3.pipelines.guidance import guidance_by_step
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.memory import plan_memory
from cosmos3.pipelines.modes import mode_of
from cosmos3.pipelines.precision import PrecisionSchedule
from cosmos3.pipelines.skipping import SKIPPED
from cosmos3.pipelines.solver import noise_generator
from cosmos3.pipelines.state import PromptReader, State
from cosmos3.pipelines.stochastic import Trajectory
from cosmos3.request.schema import Request
from cosmos3.runtime.model import Model
from cosmos3.runtime.residency import MemoryPlan


@dataclass(frozen=True)
class Denoised:
    latents: Tensor  # Chunks follow each other in time.
    frames: Iterator[Tensor]  # Runs of [frames, 3, height, width] in [0, 1], decoded as they are read.
    sound: Tensor | None  # [channels, samples] in [-1, 1]
    action: Tensor | None  # [rows, width], if the mode predicts it
    trajectory: Trajectory | None


@torch.no_grad()
def prepare(
    model: Model, request: Request, inputs: Inputs, read: PromptReader | None = None, memory: MemoryPlan | None = None
) -> State:
    """`request` and `inputs` are as `read_inputs` returns them."""
    memory = memory or plan_memory(model.checkpoint, model.placement, request)
    model.residency.for_preparing(memory)
    state = State(
        request,
        inputs,
        PrecisionSchedule.of(request, model.weights.formats, model.device),
        AttentionSchedule.of(model.checkpoint, model.placement, request),
        guidance_by_step(model.checkpoint, request, inputs.scheduler),
        memory,
        model.lora(request.lora_path, request.lora_scale),
        noise_generator(request.seed, inputs),
        read or model.reasoner.read,
    )
    mode_of(request).begin_chunk(model, state)
    return state


def fork(model: Model, state: State, seed: int) -> State:
    """What `prepare` gives for another seed, sharing the encoded media and the prompts with an unstepped `state`."""
    forked = state.restarted(state.request.with_fields(seed=seed), state.inputs)
    mode_of(forked.request).begin_sampling(model, forked)
    return forked


@torch.no_grad()
def step(model: Model, states: Sequence[State]) -> None:
    """Advance each state by one step. Those with the same plan and adapter share their passes over the weights."""
    compatible: dict[tuple[PassPlan, Lora | None], list[State]] = {}
    for state in states:
        if state.is_chunk_done and not state.done:
            _begin_next_chunk(model, state)
        if state.done:
            continue
        if state.skipping.computes(state.step):
            compatible.setdefault((state.pass_plan(state.chunk_step), state.lora), []).append(state)
        else:
            advance(state, state.skipping.predict(state.step), SKIPPED)
    for (plan, _), group in compatible.items():
        for state, guided in zip(group, velocities(model, group, plan), strict=True):
            state.skipping.remember(state.step, guided)
            state.passes += state.guidance.passes
            advance(state, guided, state.precision.label(state.chunk_step))


@torch.no_grad()
def velocities(model: Model, states: Sequence[State], plan: PassPlan) -> list[list[Tensor]]:
    """The guided velocity of each stream of each state, which is left as it is. They share one adapter."""
    model.residency.for_denoising(state.memory for state in states)
    mode_of(states[0].request).before_pass(model, states)
    branches = [state.branches(plan.precision) for state in states]
    together = [branch for own in branches for branch in own]
    chunk_rows = min(state.memory.chunk_rows for state in states)
    outputs = iter(model.generator.evaluate(together, plan, chunk_rows, states[0].lora))
    return [state.guided([next(outputs) for _ in own]) for state, own in zip(states, branches, strict=True)]


def advance(state: State, guided: Sequence[Tensor], label: str) -> None:
    """Move each stream along its guided velocity. `label` goes into the trace."""
    # Solvers keep history, so a step that raises half way through them cannot be taken again.
    state.error = GenerationError(f"{state.request.name}: step {state.index} was interrupted.")
    streams = []
    for stream, solver, velocity in zip(state.streams, state.solvers, guided, strict=True):
        if not (stream.kind == "vision" and state.skips_video):
            stream = stream.with_noisy(solver.advance(stream.latents, velocity, state.chunk_step))
        streams.append(stream)
    state.error = None
    sums = torch.stack([stream.latents.sum() for stream in streams]).tolist()  # The step's one wait.
    is_finite = [math.isfinite(total) for total in sums]
    if not all(is_finite):
        state.error = GenerationError(
            f"{state.request.name}: the {streams[is_finite.index(False)].kind} latents are not finite after step "
            f"{state.index} (counting from 0) of {state.total_steps}, which ran at {label}. "
            "Try more A16 steps, bfloat16 or float32, or less guidance; else the checkpoint may be damaged."
        )
    state.streams = streams
    state.trace.append(label)


@torch.no_grad()
def finish(model: Model, state: State) -> Denoised:
    if state.error is not None:
        raise state.error
    mode = mode_of(state.request)
    videos = [streams[0].latents for streams in state.chunks]
    frames = mode.frames(model, state.request, state.inputs, videos, state.memory)
    return Denoised(state.latents, frames, mode.sound(model, state), mode.actions(state), state.trajectory())


def _begin_next_chunk(model: Model, state: State) -> None:
    model.residency.for_next_chunk(state.memory)
    try:
        mode_of(state.request).begin_chunk(model, state)
    except (InputError, GenerationError) as error:  # Other requests may share this step.
        state.error = GenerationError(f"{state.request.name}: chunk {len(state.chunks)} could not begin. {error}")

"""The one denoising loop: `prepare` a request, `step` it until it is done, then `finish` it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cosmos3.checkpoint.load import Model
from cosmos3.errors import GenerationError, InputError, warn
from cosmos3.model.lora import Lora
from cosmos3.model.reasoner import PromptKV
from cosmos3.pipelines.guidance import Guidance
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.memory import MemoryPlan, plan_memory
from cosmos3.pipelines.modes import task_of, transfer
from cosmos3.pipelines.noise import add_noise, noise_generator
from cosmos3.pipelines.precision import CACHED, PrecisionPlan
from cosmos3.pipelines.solver import Solver
from cosmos3.pipelines.state import State
from cosmos3.pipelines.step_cache import WARM_UP, StepCache
from cosmos3.quant.precision import Precision
from cosmos3.request.schema import Request

# Gives the keys and values of tokenized prompts: the reasoner itself, or a cache in front of it.
PromptReader = Callable[[Sequence[Sequence[int]], Precision, Lora | None], list[PromptKV]]


@dataclass(frozen=True)
class Result:
    latents: Tensor  # Chunks follow each other in time.
    frames: Iterator[Tensor]  # Chunks of [frames, 3, height, width] in [0, 1], decoded as they are read.
    sound: Tensor | None  # [channels, samples] in [-1, 1]
    action: Tensor | None  # [chunk, width], if the mode predicts it


@torch.no_grad()
def prepare(model: Model, request: Request, inputs: Inputs, read_prompts: PromptReader | None = None) -> State:
    """`request` and `inputs` are as `read_inputs` returns them."""
    memory = plan_memory(model.checkpoint, model.placement, request)
    precision = PrecisionPlan.of(request, model.weights.formats, model.device)
    model.blocks["reasoner"].keep(model.config.num_hidden_layers if memory.reasoner_stays else 0)
    model.blocks["generator"].keep(memory.blocks_preparing)
    generator = noise_generator(request, inputs)
    task = task_of(model, request, inputs)
    streams = add_noise(task.streams, request, inputs, generator)
    solvers = [Solver(model.checkpoint, request, generator, inputs.scheduler) for _ in streams]
    guided = any(Guidance.at(request, timestep).negative for timestep in solvers[0].timesteps.tolist())
    tokens = [
        model.tokenizer(text, task.texts.system) for text in (task.texts.positive, task.texts.negative)[: 1 + guided]
    ]
    lora = model.lora(request.lora_path, request.lora_scale)
    prompts = (read_prompts or model.reasoner.read)(tokens, precision.reasoner, lora)
    cache = StepCache(request.step_cache)
    return State(request, precision, memory, lora, prompts, streams, solvers, cache, task.controls, inputs, generator)


@torch.no_grad()
def step(model: Model, states: Sequence[State]) -> None:
    """Advance each state by one step. Those with the same precision and adapter share their passes over the weights."""
    compatible: dict[tuple[Precision, Lora | None], list[State]] = {}
    for state in states:
        if state.chunk_step == state.request.num_inference_steps:
            _begin_next_chunk(model, state)
        if state.error is not None:
            continue
        if (cached := _cached_velocities(state)) is not None:
            advance(state, cached, CACHED)
        else:
            compatible.setdefault((state.precision.at(state.index), state.lora), []).append(state)
    for (precision, _), group in compatible.items():
        for state, guided in zip(group, velocities(model, group, precision), strict=True):
            state.cache.remember(state.sigma, guided)
            advance(state, guided, state.precision.label(state.index))


@torch.no_grad()
def velocities(model: Model, states: Sequence[State], precision: Precision) -> list[list[Tensor]]:
    """The guided velocity of each stream of each state, which is left as it is. They share one adapter."""
    model.blocks["generator"].keep(min(state.memory.blocks_denoising for state in states))
    rows = min(state.memory.chunk_rows for state in states)
    branches = [state.branches() for state in states]
    together = [branch for own in branches for branch in own]
    outputs = iter(model.generator.evaluate(together, precision, rows, states[0].lora))
    return [
        state.guidance.combine(state.request, [next(outputs)[-len(state.streams) :] for _ in own])
        for state, own in zip(states, branches, strict=True)
    ]


@torch.no_grad()
def finish(model: Model, state: State) -> Result:
    if state.error is not None:
        raise state.error
    vision, sound, action = state.streams[0].latents, None, None
    for stream in state.streams[1:]:
        if stream.kind == "sound" and model.sound is not None:
            sound = model.sound.decode(stream.latents)
        elif stream.kind == "action" and not stream.is_given:
            action = stream.latents[len(stream.clean) :, : stream.width].cpu()
            action = action if (scale := state.inputs.action_scale) is None else scale.to_raw(action)
    if not state.request.hints:
        return Result(vision, _decode(model, vision, state.memory), sound, action)
    chunks, memory = [*state.earlier_chunks, vision.cpu()], state.memory
    decoded = (_decode(model, latents, memory) for latents in chunks)  # One at a time: a decoder holds history.
    return Result(torch.cat(chunks, dim=2), transfer.stitch(state.request, state.inputs, decoded), None, None)


def _begin_next_chunk(model: Model, state: State) -> None:
    """Only the finished chunk's latents are kept, and decoded again at the end: its frames are far larger."""
    request, latents, index = state.request, state.streams[0].latents, len(state.earlier_chunks) + 1
    model.blocks["generator"].keep(min(state.memory.blocks_preparing, state.memory.blocks_decoding))
    try:
        task = transfer.later_chunk(model, request, state.inputs, index, _decode(model, latents, state.memory))
    except (InputError, GenerationError) as error:  # Other requests may share this step.
        state.error = GenerationError(f"{request.name}: chunk {index} could not begin. {error}")
        return
    state.earlier_chunks = [*state.earlier_chunks, latents.cpu()]
    state.controls, state.streams = (
        task.controls,
        add_noise(task.streams, request, state.inputs, state.generator, index),
    )
    state.solvers = [Solver(model.checkpoint, request, state.generator, state.inputs.scheduler)]
    state.cache = StepCache(request.step_cache)


def _cached_velocities(state: State) -> list[Tensor] | None:
    index = state.chunk_step
    if index > 0 and state.guidance != Guidance.at(state.request, state.solvers[0].timesteps[index - 1].item()):
        state.cache.forget()  # Velocities jump where guidance starts or stops.
    count = state.request.num_inference_steps
    skippable = WARM_UP * count <= index < count - 1 and state.precision.may_cache(state.index)
    return state.cache.predict(state.sigma) if skippable else None


def advance(state: State, guided: Sequence[Tensor], label: str) -> None:
    streams = []
    # Solvers keep history, so a step that raises half way through them cannot be taken again.
    state.error = GenerationError(f"{state.request.name}: step {state.index} was interrupted.")
    for stream, solver, velocity in zip(state.streams, state.solvers, guided, strict=True):
        latents = solver.advance(stream.latents, velocity, state.chunk_step)
        streams.append(replace(stream, latents=torch.where(stream.noisy_mask(), latents, stream.latents)))
    state.error = None
    if broken := [stream.kind for stream in streams if not stream.latents.isfinite().all()]:
        state.error = GenerationError(
            f"{state.request.name}: the {broken[0]} latents are not finite after step {state.index} "
            f"(counting from 0) of {state.total_steps}, which ran at {label}. "
            "Try more A16 steps, bfloat16 or float32, or less guidance; else the checkpoint may be damaged."
        )
    state.streams = streams
    state.trace.append(label)


@torch.no_grad()
def _decode(model: Model, latents: Tensor, memory: MemoryPlan) -> Iterator[Tensor]:
    model.blocks["generator"].keep(memory.blocks_decoding)
    if memory.vae_tile is not None:
        warn("To fit the memory, the video is decoded in blended tiles, which changes its pixels slightly.")
    for frames in model.video.decode(latents.to(model.device), memory.vae_tile):
        if not frames.isfinite().all():
            raise GenerationError("The VAE decoded values that are not finite. Try bfloat16 or float32.")
        yield frames

"""The one denoising loop: `prepare` a request, `step` it until it is done, then `finish` it."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from cosmos3.errors import GenerationError, InputError, warn
from cosmos3.model.generator import Branch, PassPlan
from cosmos3.model.history import CachedFrame, CleanPass, History
from cosmos3.model.lora import Lora
from cosmos3.model.reasoner import PromptKV
from cosmos3.model.streams import Stream
from cosmos3.pipelines.attention import AttentionSchedule
from cosmos3.pipelines.guidance import Guidance
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.memory import plan_memory
from cosmos3.pipelines.modes import mode_of, task_of
from cosmos3.pipelines.modes.task import Task
from cosmos3.pipelines.noise import noise_generator
from cosmos3.pipelines.precision import PrecisionPlan
from cosmos3.pipelines.prompts import Texts
from cosmos3.pipelines.skipping import SKIPPED, skip_rule
from cosmos3.pipelines.state import PromptReader, State, StepPlan
from cosmos3.pipelines.stochastic import StochasticSolver, Trajectory
from cosmos3.request.schema import Request
from cosmos3.runtime.model import Model
from cosmos3.runtime.residency import MemoryPlan
from cosmos3.runtime.vae import VaeHistory

_committing = threading.Lock()  # Forks share their frames, and may run on different threads.


@dataclass(frozen=True)
class Result:
    latents: Tensor  # Chunks follow each other in time.
    frames: Iterator[Tensor]  # Chunks of [frames, 3, height, width] in [0, 1], decoded as they are read.
    sound: Tensor | None  # [channels, samples] in [-1, 1]
    action: Tensor | None  # [rows, width], if the mode predicts it
    trajectory: Trajectory | None


@torch.no_grad()
def prepare(model: Model, request: Request, inputs: Inputs, read_prompts: PromptReader | None = None) -> State:
    """`request` and `inputs` are as `read_inputs` returns them."""
    memory = plan_memory(model.checkpoint, model.placement, request)
    precision = PrecisionPlan.of(request, model.weights.formats, model.device)
    model.residency.for_preparing(memory)
    task, lora = task_of(model, request, inputs), model.lora(request.lora_path, request.lora_scale)
    attention = AttentionSchedule.of(model.checkpoint, model.placement, request)
    generator, read = noise_generator(request, inputs), read_prompts or model.reasoner.read
    state = State(request, precision, attention, memory, lora, [], inputs, generator, read, task.texts)
    _begin_chunk(model, state, task.controls, task.streams)
    guided = any(Guidance.at(request, timestep).negative for timestep in state.solvers[0].timesteps.tolist())
    state.prompts = _read(model, state, task.texts, 1 + guided)
    if mode_of(request).is_causal:
        state.history = History(request.window_frames, request.sink_frames or 0, state.prompts[0].length)
    _take_over(state, task, state.history)
    return state


@torch.no_grad()
def extend(model: Model, state: State, request: Request, inputs: Inputs) -> State:
    """A state that goes on where a done, causal one ended. That stays as it is, so it can be extended many times."""
    assert state.done and state.error is None and state.history is not None
    precision, generator = replace(state.precision, request=request), noise_generator(request, inputs)
    fresh: dict[str, Any] = {"earlier_chunks": [], "trace": [], "passes": 0}
    extended = replace(state, request=request, inputs=inputs, precision=precision, generator=generator, **fresh)
    task = task_of(model, request, inputs)
    _change_texts(model, extended, task.texts)
    _take_over(extended, task, state.history_after)
    _begin_chunk(model, extended, task.controls, task.streams)
    return extended


def fork(model: Model, state: State, seed: int) -> State:
    """What `prepare` gives for another seed, sharing the encoded media and the prompts with an unstepped `state`."""
    request = state.request.model_copy(update={"seed": seed})
    precision, generator = replace(state.precision, request=request), noise_generator(request, state.inputs)
    forked = replace(state, request=request, precision=precision, generator=generator, trace=[])
    _begin_chunk(model, forked, state.controls, state.streams)
    return forked


@torch.no_grad()
def step(model: Model, states: Sequence[State]) -> None:
    """Advance each state by one step. Those with the same plan and adapter share their passes over the weights."""
    compatible: dict[tuple[StepPlan, Lora | None], list[State]] = {}
    for state in states:
        if state.done:  # A causal clip of only its given frame has no step.
            continue
        if state.is_chunk_done:
            _begin_next_chunk(model, state)
        if state.error is not None:
            continue
        if (plan := state.plan_step()).computes:
            compatible.setdefault((plan, state.lora), []).append(state)
        else:
            advance(state, state.skipping.predict(state.step), SKIPPED)
    for (plan, _), group in compatible.items():
        for state, guided in zip(group, velocities(model, group, plan), strict=True):
            state.skipping.remember(state.step, guided)
            state.passes += state.guidance.passes
            advance(state, guided, state.precision.label(state.index))


@torch.no_grad()
def velocities(model: Model, states: Sequence[State], plan: PassPlan) -> list[list[Tensor]]:
    """The guided velocity of each stream of each state, which is left as it is. They share one adapter."""
    model.residency.for_denoising(state.memory for state in states)
    _run_clean_passes(model, [(state, state.history) for state in states])
    rows = min(state.memory.chunk_rows for state in states)
    branches = [state.branches(plan.precision) for state in states]
    together = [branch for own in branches for branch in own]
    outputs = iter(model.generator.evaluate(together, plan, rows, states[0].lora))
    return [
        state.guidance.combine(state.request, [next(outputs)[-len(state.streams) :] for _ in own])
        for state, own in zip(states, branches, strict=True)
    ]


@torch.no_grad()
def commit(model: Model, states: Sequence[State]) -> None:
    """Run now the clean passes that would otherwise begin the next step after these done states."""
    model.residency.for_denoising(state.memory for state in states)
    _run_clean_passes(model, [(state, state.history_after) for state in states])


@torch.no_grad()
def decode(
    model: Model, latents: Sequence[Tensor], histories: Sequence[VaeHistory | None], memory: MemoryPlan
) -> list[tuple[Tensor, VaeHistory]]:
    """For each causal clip, the frames of its next latents, and the history to pass next time. None begins a clip."""
    model.residency.for_decoding(memory)
    return [(_finite(frames), history) for frames, history in model.video.decode_on(latents, histories)]


@torch.no_grad()
def finish(model: Model, state: State) -> Result:
    if state.error is not None:
        raise state.error
    request, inputs, memory, mode = state.request, state.inputs, state.memory, mode_of(state.request)
    chunks = [*state.earlier_chunks, _on_host(state.streams) if state.earlier_chunks else state.streams]
    vision, sound, action = [streams[0].latents for streams in chunks], None, None
    for position, stream in enumerate(state.streams):
        if stream.kind == "sound" and model.sound is not None:
            sound = model.sound.decode(stream.latents)
        elif stream.kind == "action" and not stream.is_given:
            parts = [streams[position] for streams in chunks]
            action = mode.join_actions(request, [part.latents[len(part.clean) :, : part.width].cpu() for part in parts])
            action = action if inputs.action_scale is None else inputs.action_scale.to_raw(action)
    whole = state.latents
    # One at a time: a decoder holds history.
    decoded = (_decode(model, latents, memory) for latents in ([whole] if mode.is_causal else vision))
    return Result(whole, mode.join_frames(request, inputs, decoded), sound, action, _trajectory(model, state))


def _trajectory(model: Model, state: State) -> Trajectory | None:
    if not isinstance(solver := state.solvers[0], StochasticSolver):
        return None
    return solver.trajectory(state.streams[0], _tokens(model, state.texts, len(state.prompts)))


def _begin_next_chunk(model: Model, state: State) -> None:
    """Only the finished chunk's latents are kept, and decoded at the end: its frames are far larger."""
    request, index, next_chunk = state.request, len(state.earlier_chunks) + 1, mode_of(state.request).next_chunk
    assert next_chunk is not None
    model.residency.for_next_chunk(state.memory)
    history = state.remembering()  # Under the prompt that its frames were made with.
    try:
        task = next_chunk(model, request, state.inputs, index, _decode(model, state.streams[0].latents, state.memory))
        _change_texts(model, state, task.texts)
    except (InputError, GenerationError) as error:  # Other requests may share this step.
        state.error = GenerationError(f"{request.name}: chunk {index} could not begin. {error}")
        return
    state.earlier_chunks = [*state.earlier_chunks, _on_host(state.streams)]
    _take_over(state, task, history)
    _begin_chunk(model, state, task.controls, task.streams)


def _tokens(model: Model, texts: Texts, count: int) -> list[tuple[int, ...]]:
    return [model.tokenizer(text, texts.system) for text in (texts.positive, texts.negative)[:count]]


def _read(model: Model, state: State, texts: Texts, count: int) -> list[PromptKV]:
    return state.read_prompts(_tokens(model, texts, count), state.precision.reasoner, state.lora)


def _change_texts(model: Model, state: State, texts: Texts) -> None:
    if texts != state.texts:
        model.residency.for_preparing(state.memory)
        state.prompts, state.texts = _read(model, state, texts, len(state.prompts)), texts


def _take_over(state: State, task: Task, history: History | None) -> None:
    """What a chunk inherits: the frames before it, and what its mode hands on."""
    state.history = history.then([task.remembered], state.prompts[0]) if history and task.remembered else history
    state.inputs = task.inputs or state.inputs


def _run_clean_passes(model: Model, histories: Sequence[tuple[State, History | None]]) -> None:
    """Give keys and values to the frames that lack them, at the precision of a chunk's last step."""
    if not any(history and history.pending() for _, history in histories):
        return
    with _committing:
        groups: dict[tuple[PassPlan, Lora | None, int], dict[CachedFrame, CleanPass]] = {}
        for state, history in histories:
            pending = history.pending() if history else {}
            groups.setdefault((state.plan_clean_pass(), state.lora, state.memory.chunk_rows), {}).update(pending)
        for (plan, lora, rows), pending in groups.items():
            branches = []
            for frame, (streams, prompt, seen) in pending.items():
                if frame.pending:  # Else an earlier group had it too.
                    frame.clear()
                    branches.append(Branch(streams, prompt, 0.0, history=seen, written=frame))
            model.generator.evaluate(branches, plan, rows, lora)
            for frame in pending:
                frame.pending = None


def _on_host(streams: Sequence[Stream]) -> list[Stream]:
    return [replace(stream, latents=stream.latents.cpu()) for stream in streams]


def _begin_chunk(model: Model, state: State, controls: list[Stream], streams: list[Stream]) -> None:
    request, inputs = state.request, state.inputs
    state.controls, state.chunk_start = controls, state.index
    state.streams, state.solvers = mode_of(request).sampler(
        model.checkpoint, request, inputs, state.generator, streams, len(state.earlier_chunks)
    )
    heads = state.lora.heads if state.lora and state.lora.heads else model.generator.heads
    state.skipping = skip_rule(request, state.solvers[0].timesteps.tolist(), heads)


def advance(state: State, guided: Sequence[Tensor], label: str) -> None:
    streams = []
    # Solvers keep history, so a step that raises half way through them cannot be taken again.
    state.error = GenerationError(f"{state.request.name}: step {state.index} was interrupted.")
    for stream, solver, velocity in zip(state.streams, state.solvers, guided, strict=True):
        latents = solver.advance(stream.latents, velocity, state.chunk_step)
        streams.append(replace(stream, latents=torch.where(stream.noisy_mask(), latents, stream.latents)))
    state.error = None
    is_finite = torch.stack([stream.latents.isfinite().all() for stream in streams]).tolist()  # The step's one wait.
    if broken := [stream.kind for stream, finite in zip(streams, is_finite, strict=True) if not finite]:
        state.error = GenerationError(
            f"{state.request.name}: the {broken[0]} latents are not finite after step {state.index} "
            f"(counting from 0) of {state.total_steps}, which ran at {label}. "
            "Try more A16 steps, bfloat16 or float32, or less guidance; else the checkpoint may be damaged."
        )
    state.streams = streams
    state.trace.append(label)


@torch.no_grad()
def _decode(model: Model, latents: Tensor, memory: MemoryPlan) -> Iterator[Tensor]:
    model.residency.for_decoding(memory)
    if memory.vae_tile is not None:
        warn("To fit the memory, the video is decoded in blended tiles, which changes its pixels slightly.")
    yield from map(_finite, model.video.decode(latents.to(model.device), memory.vae_tile))


def _finite(frames: Tensor) -> Tensor:
    if not frames.isfinite().all():
        raise GenerationError("The VAE decoded values that are not finite. Try bfloat16 or float32.")
    return frames

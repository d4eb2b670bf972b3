"""The one denoising loop: `prepare` a request, `step` it until it is done, then `finish` it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from cosmos3.checkpoint.load import Model
from cosmos3.errors import GenerationError, warn
from cosmos3.model.generator import Branch
from cosmos3.model.lora import Lora
from cosmos3.model.reasoner import PromptKV
from cosmos3.model.streams import Stream
from cosmos3.pipelines.guidance import guide, is_guided
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.memory import MemoryPlan, plan_memory
from cosmos3.pipelines.modes import MODES
from cosmos3.pipelines.noise import add_noise, noise_generator
from cosmos3.pipelines.precision import CACHED, PrecisionPlan
from cosmos3.pipelines.solver import Solver
from cosmos3.pipelines.step_cache import StepCache
from cosmos3.quant.precision import Precision
from cosmos3.request.schema import Request

# Gives the keys and values of tokenized prompts: the reasoner itself, or a cache in front of it.
PromptReader = Callable[[Sequence[Sequence[int]], Precision, Lora | None], list[PromptKV]]


@dataclass(eq=False)
class State:
    """All that one request changes as it runs. The model holds nothing of it."""

    request: Request
    precision: PrecisionPlan
    memory: MemoryPlan
    lora: Lora | None
    prompts: list[PromptKV]  # The prompt's, then the negative prompt's if any step is guided.
    streams: list[Stream]
    solvers: list[Solver]
    cache: StepCache
    trace: list[str] = field(default_factory=list)
    error: GenerationError | None = None

    @property
    def index(self) -> int:
        return len(self.trace)

    @property
    def done(self) -> bool:
        return self.error is not None or self.index == self.request.num_inference_steps

    @property
    def timestep(self) -> float:
        return self.solvers[0].timesteps[self.index].item()

    @property
    def sigma(self) -> float:
        return self.solvers[0].sigma(self.index)

    def branches(self) -> list[Branch]:
        prompts = self.prompts if is_guided(self.request, self.timestep) else self.prompts[:1]
        return [Branch(self.streams, prompt, self.timestep) for prompt in prompts]


@dataclass(frozen=True)
class Result:
    latents: Tensor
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
    task = MODES[request.mode](model, request, inputs)
    streams = add_noise(task.streams, request, inputs, generator)
    solvers = [Solver(model.checkpoint, request, generator, inputs.scheduler) for _ in streams]
    guided = any(is_guided(request, timestep) for timestep in solvers[0].timesteps.tolist())
    tokens = [
        model.tokenizer(text, task.texts.system) for text in (task.texts.positive, task.texts.negative)[: 1 + guided]
    ]
    lora = model.lora(request.lora_path, request.lora_scale)
    prompts = (read_prompts or model.reasoner.read)(tokens, precision.reasoner, lora)
    return State(request, precision, memory, lora, prompts, streams, solvers, StepCache(request.step_cache))


@torch.no_grad()
def step(model: Model, states: Sequence[State]) -> None:
    """Advance each state by one step. Those with the same precision and adapter share their passes over the weights."""
    compatible: dict[tuple[Precision, Lora | None], list[State]] = {}
    for state in states:
        if (cached := _cached_velocities(state)) is not None:
            _advance(state, cached, CACHED)
        else:
            compatible.setdefault((state.precision.at(state.index), state.lora), []).append(state)
    for (precision, _), group in compatible.items():
        for state, guided in zip(group, velocities(model, group, precision), strict=True):
            state.cache.remember(state.sigma, guided)
            _advance(state, guided, state.precision.label(state.index))


@torch.no_grad()
def velocities(model: Model, states: Sequence[State], precision: Precision) -> list[list[Tensor]]:
    """The guided velocity of each stream of each state, which is left as it is. They share one adapter."""
    model.blocks["generator"].keep(min(state.memory.blocks_denoising for state in states))
    rows = min(state.memory.chunk_rows for state in states)
    branches = [state.branches() for state in states]
    passes: list[list[Branch]] = []
    filled = rows
    for branch in (branch for own in branches for branch in own):
        tokens = sum(branch.token_counts(model.config))
        if filled + tokens > rows:  # Past one chunk, sharing a pass saves no weight traffic and costs memory.
            passes.append([])
            filled = 0
        passes[-1].append(branch)
        filled += tokens
    outputs = iter([output for packed in passes for output in model.generator(packed, precision, rows, states[0].lora)])
    return [guide(state.request, [next(outputs) for _ in own]) for state, own in zip(states, branches, strict=True)]


@torch.no_grad()
def finish(model: Model, state: State) -> Result:
    if state.error is not None:
        raise state.error
    vision, sound, action = state.streams[0].latents, None, None
    for stream in state.streams[1:]:
        if stream.kind == "sound" and model.sound is not None:
            sound = model.sound.decode(stream.latents)
        elif stream.kind == "action" and not stream.is_given:
            action = stream.latents[:, : stream.width].cpu()
    return Result(vision, _decode(model, vision, state.memory), sound, action)


def _cached_velocities(state: State) -> list[Tensor] | None:
    if state.index > 0 and is_guided(state.request, state.timestep) != is_guided(
        state.request, state.solvers[0].timesteps[state.index - 1].item()
    ):
        state.cache.forget()  # Velocities jump where guidance starts or stops.
    is_last = state.index == state.request.num_inference_steps - 1
    return state.cache.predict(state.sigma) if state.precision.may_cache(state.index) and not is_last else None


def _advance(state: State, guided: Sequence[Tensor], label: str) -> None:
    streams = []
    for stream, solver, velocity in zip(state.streams, state.solvers, guided, strict=True):
        latents = solver.advance(stream.latents, velocity, state.index)
        streams.append(replace(stream, latents=torch.where(stream.noisy_mask(), latents, stream.latents)))
    if broken := [stream.kind for stream in streams if not stream.latents.isfinite().all()]:
        state.error = GenerationError(
            f"{state.request.name}: the {broken[0]} latents are not finite after step {state.index} "
            f"(counting from 0) of {state.request.num_inference_steps}, which ran at {label}. "
            "Try more A16 steps, bfloat16 or float32, or less guidance; else the checkpoint may be damaged."
        )
    state.streams = streams
    state.trace.append(label)


@torch.no_grad()
def _decode(model: Model, latents: Tensor, memory: MemoryPlan) -> Iterator[Tensor]:
    model.blocks["generator"].keep(memory.blocks_decoding)
    if memory.vae_tile is not None:
        warn("To fit the memory, the video is decoded in blended tiles, which changes its pixels slightly.")
    for frames in model.video.decode(latents, memory.vae_tile):
        if not frames.isfinite().all():
            raise GenerationError("The VAE decoded values that are not finite. Try bfloat16 or float32.")
        yield frames

"""What a mode is: its defaults, checks and inputs, and how its chunks begin, are decoded and join."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.errors import GenerationError, warn
from cosmos3.model.streams import FRAMES_PER_LATENT, Stream
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.prompts import Texts
from cosmos3.pipelines.skipping import skip_rule
from cosmos3.pipelines.solver import add_noise
from cosmos3.pipelines.state import RolloutState, State
from cosmos3.pipelines.stochastic import make_solver
from cosmos3.request.pending import Defaults, PendingRequest
from cosmos3.request.profile import ModelProfile
from cosmos3.request.schema import CausalPart, Request
from cosmos3.request.sources import ConfigSource
from cosmos3.runtime.residency import MemoryPlan

if TYPE_CHECKING:  # It imports diffusers, which a dry run does without.
    from cosmos3.runtime.model import Model

Frames = Iterator[Tensor]  # Runs of [frames, 3, height, width] in [0, 1]. Nothing is decoded until it is read.


@dataclass(frozen=True)
class Chunk:
    """What is denoised together."""

    texts: Texts
    streams: list[Stream]  # Vision first. Their latents hold what is given, and no noise yet.
    controls: list[Stream] = field(default_factory=list)  # Clips that are only read.


class Mode(ABC):
    """It holds nothing of any request. A new one needs `defaults` and the three abstract methods."""

    defaults: Defaults
    request_type: type[Request] = Request  # It counts the chunks and their steps.
    diffusers_lacks: str | None = None  # What keeps diffusers from running it, if anything does.
    is_real_time = False  # Its chunks are so short that a person can steer it while it runs.

    def __init__(self, *starts_from: str | None, is_chained: bool = False) -> None:
        self.starts_from = starts_from
        self.is_chained = is_chained  # It makes long clips, each chunk from the last frames of the one before.

    def stored_defaults(self, said: ConfigSource, model: ModelProfile) -> list[ConfigSource]:
        """The checkpoint's, which beat `defaults`."""
        return [model.defaults]

    def resolve_history(self, pending: PendingRequest) -> None:
        """Settle the fields that say what a chunk sees of those before it."""
        pending.drop(CausalPart.own_fields(), f"on {pending.model.name}, which is not causal")

    @abstractmethod
    def resolve(self, pending: PendingRequest) -> None:
        """Check the fields, fill in those that follow from others, and drop those that do not apply."""

    @abstractmethod
    def read_inputs(self, request: Request, checkpoint: Checkpoint, inputs: Inputs) -> tuple[Request, Inputs]:
        """Read the media, and fill in the fields that it decides."""

    @abstractmethod
    def chunk(self, model: Model, request: Request, inputs: Inputs, index: int, previous: Frames) -> Chunk:
        """`previous` holds the frames of the chunk before."""

    def begin_chunk(self, model: Model, state: State) -> None:
        """The first, or the one after that which `state` has finished. If this raises, it can be called again."""
        index = len(state.chunks)
        previous = decode(model, state.streams[0].latents, state.memory) if index else iter(())
        chunk = self.chunk(model, state.request, state.inputs, index, previous)
        if chunk.texts != state.texts:
            _read_prompts(model, state, chunk.texts)
        if index:  # Only its latents are kept, and decoded at the end: its frames are far larger.
            finished = [replace(stream, latents=stream.latents.cpu()) for stream in state.streams]
            state.earlier_chunks = [*state.earlier_chunks, finished]
        state.controls, state.streams, state.chunk_start = chunk.controls, chunk.streams, state.index
        self.begin_sampling(model, state)

    def begin_sampling(self, model: Model, state: State) -> None:
        """Give the chunk its noise, a solver for each stream, and a rule for skipping steps."""
        request, inputs, generator = state.request, state.inputs, state.generator
        index = len(state.earlier_chunks)
        state.streams = add_noise(state.streams, request.sampling, inputs.start or {}, generator, index)
        state.solvers = [make_solver(model.checkpoint, request, generator, inputs.scheduler) for _ in state.streams]
        heads = state.lora.heads if state.lora and state.lora.heads else model.generator.heads
        state.skipping = skip_rule(request.speed, state.guidance_by_step, heads)

    def before_pass(self, model: Model, states: Sequence[State]) -> None:  # noqa: B027
        """What the generator must do before it can evaluate these."""

    def chunk_offset(self, request: Request, index: int) -> int:
        """The frame of the clip at which a chunk begins."""
        return index * request.chunk_stride

    def frames(
        self, model: Model, request: Request, inputs: Inputs, chunks: Sequence[Tensor], memory: MemoryPlan
    ) -> Frames:
        """Decode the chunks' latents in turn, and join them without their overlap and padding."""
        done = 0
        for index, latents in enumerate(chunks):
            position = self.chunk_offset(request, index)
            for run in decode(model, latents, memory, request.tiny_decoder_path):
                new = run[done - position : request.num_frames - position]
                if len(new):
                    yield new
                done += len(new)
                position += len(run)
                if position >= request.num_frames:
                    break

    def sound(self, model: Model, state: State) -> Tensor | None:
        stream = state.streams[-1]
        return model.sound.decode(stream.latents) if model.sound and stream.kind == "sound" else None

    def actions(self, state: State) -> Tensor | None:
        """Those that it predicts."""
        return None


class Simulator(Mode):
    """A mode that a rollout can step, by whole chunks of actions."""

    needs_image: bool  # To start from.

    def rollout_fields(self, given: ConfigSource) -> dict[str, Any]:
        """What the request that opens a rollout sets."""
        return {"mode": "forward_dynamics"} | without_tiny_decoder(given)

    def opening_actions(self, request: Request) -> Tensor | None:
        """Stand-ins, if that request cannot be read without any."""
        return None

    def first_frame(self, request: Request, model: ModelProfile, inputs: Inputs) -> np.ndarray | None:
        """What a rollout shows before any step, unless the model has to make that."""
        return None

    def split_actions(self, request: Request, actions: Tensor) -> Sequence[Tensor]:
        """The rows of each request that a step makes in turn."""
        return actions.split(request.chunk_action_rows)

    @abstractmethod
    def check_actions(self, request: Request, model: ModelProfile, rows: Any, source: str) -> Tensor:
        """As `[rows, width]`."""

    @abstractmethod
    def continuation(self, start: RolloutState, model: ModelProfile, actions: Tensor) -> tuple[Request, Inputs]:
        """What follows these actions from `start`."""

    @abstractmethod
    def decode_steps(
        self, model: Model, states: Sequence[State], starts: Sequence[RolloutState], only_last: bool
    ) -> Iterator[tuple[np.ndarray, RolloutState]]:
        """For each finished continuation, its new frames as uint8 `[frames, height, width, 3]`, and where it ends."""


def without_tiny_decoder(given: ConfigSource) -> dict[str, Any]:
    """The field for a rollout whose chunks start from the frames that it returns."""
    if given.fields.get("tiny_decoder", "tiny_decoder_path" in given.fields):
        warn("The tiny decoder is not used, as each chunk of this rollout starts from the frames of the one before.")
    return {"tiny_decoder": False}


def blank_stream(model: Model, request: Request, latent_frames: range) -> Stream:
    height, width = (side // model.checkpoint.profile.pixels_per_latent for side in request.size)
    latents = torch.zeros(1, model.config.latent_channel, len(latent_frames), height, width, device=model.device)
    return Stream("vision", latents, request.fps, first_step=latent_frames[0])


def vision_stream(model: Model, request: Request, known: Tensor | None = None, clean: tuple[int, ...] = ()) -> Stream:
    """One chunk of the request's clip, starting with the `known` latents."""
    stream = blank_stream(model, request, range((request.chunk_frames - 1) // FRAMES_PER_LATENT + 1))
    if known is not None:
        height, width = stream.latents.shape[-2:]
        stream.latents[:, :, : known.shape[2]] = known[..., :height, :width]
    return replace(stream, clean=clean)


def given_clip(model: Model, request: Request, pixels: Tensor) -> Stream:
    """A chunk whose first frames, or all of them, are `pixels`."""
    known = model.video.encode(pixels)
    return vision_stream(model, request, known, tuple(range(known.shape[2])))


def last_frames(previous: Frames, count: int) -> Tensor:  # [count, 3, height, width] in [0, 1]
    return torch.stack(list(deque((frame for run in previous for frame in run), maxlen=count)))


@torch.no_grad()
def decode(model: Model, latents: Tensor, memory: MemoryPlan, tiny_path: str | None = None) -> Frames:
    """Frames that a later chunk starts from are always the VAE's."""
    model.residency.for_decoding(memory)
    if memory.vae_tile is not None and tiny_path is None:
        warn("To fit the memory, the video is decoded in blended tiles, which changes its pixels slightly.")
    yield from map(require_finite, model.video.decode(latents.to(model.device), memory.vae_tile, tiny_path))


def require_finite(frames: Tensor) -> Tensor:
    if not math.isfinite(frames.sum(dtype=torch.float32)):
        raise GenerationError("The VAE decoded values that are not finite. Try bfloat16 or float32.")
    return frames


def _read_prompts(model: Model, state: State, texts: Texts) -> None:
    used = [texts.positive]
    if any(guidance.negative for guidance in state.guidance_by_step):
        used.append(texts.negative)
    token_ids = [model.tokenizer(text, texts.system) for text in used]
    model.residency.for_preparing(state.memory)
    state.prompts = state.read_prompts(token_ids, state.precision.reasoner, state.lora)
    state.texts, state.token_ids = texts, token_ids

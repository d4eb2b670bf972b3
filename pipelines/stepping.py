"""Continuing a rollout by whole chunks of actions.

A step reads a `RolloutState` and makes a new one. So a fork is a second reference, and a failed step changes nothing.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.errors import InputError
from cosmos3.media.pixels import Frame, cover, frame_size, stretch, to_bytes
from cosmos3.pipelines import loop
from cosmos3.pipelines.actions import checked_rows, read_scale, warn_if_raw
from cosmos3.pipelines.canvas import fit_canvas, keeping_size
from cosmos3.pipelines.causal_actions import checked_actions
from cosmos3.pipelines.causal_inputs import following
from cosmos3.pipelines.footprint import Footprint
from cosmos3.pipelines.inputs import Inputs, read_inputs
from cosmos3.pipelines.memory import plan_memory
from cosmos3.pipelines.modes import mode_of
from cosmos3.pipelines.state import PromptReader, State
from cosmos3.request.resolve import resolve
from cosmos3.request.schema import Request
from cosmos3.request.sources import ConfigSource, parse_source, stack
from cosmos3.runtime.codecs import BATCH_AREA
from cosmos3.runtime.model import Model
from cosmos3.runtime.vae import VaeHistory

SOURCE = "the call"
DECODED_AT_ONCE = 8  # Latent frames of one clip, whose pixels are floats on the device until they are all made.


@dataclass(frozen=True)
class RolloutState:
    """How far a rollout has come."""

    request: Request  # Of its start, but with the prompt that holds now.
    inputs: Inputs  # What the next chunk starts from.
    frame: np.ndarray | None  # The latest, as the user saw it. None while the model has yet to make the first.
    pending: Tensor  # [rows, width]: actions that do not yet fill a chunk.
    chunks: int = 0
    checked_prompt: str | None = None  # The last that the guardrail has passed.
    history: Any = None  # `Histories`, if the model keeps them. Outside a replica, a handle stands in for them.


@dataclass(frozen=True, eq=False)
class Histories:
    """The generator's, which is in the last step's state, and the decoder's."""

    state: State
    decoder: VaeHistory

    def parts(self, model: Model) -> Iterator[tuple[object, int]]:
        """What takes device memory, with its bytes. Forks share the parts that they have in common."""
        state, size = self.state, Footprint(model.checkpoint, model.placement, self.state.request, 0).frame_history
        assert state.history is not None and state.history_after is not None
        yield self, sum(frame.nbytes for window in self.decoder.values() for frame in window)
        yield from ((prompt, 2 * sum(keys.nbytes for keys in prompt.keys)) for prompt in state.prompts)
        yield from ((frame, size) for frame in {*state.history.frames, *state.history_after.frames})


def first_state(checkpoint: Checkpoint, given: ConfigSource, image: Frame | None) -> RolloutState:
    """An image that is a file is named in `given`."""
    causal = checkpoint.profile.causal
    fields: dict[str, Any] = {"mode": "forward_dynamics"}
    if causal is None and image is None and not given.fields.get("vision_path"):
        raise InputError(f"{SOURCE}: image is missing, and steps start from one. Give it to rollout or reset.")
    if causal is not None:
        if causal.hints:
            raise InputError(f"{checkpoint.profile.name} follows a control video, not actions. Call the pipeline.")
        for name in given.fields.keys() & {"num_frames", "max_frames"}:
            raise given.error(name, "does not apply to steps, which go on for as long as actions come. Remove it.")
        fields["num_frames"] = 1
    given = stack([given, parse_source(fields, SOURCE)], SOURCE)
    request = resolve(given, "python", checkpoint.profile, None if image is None else "image")
    width = request.raw_action_dim
    if width is None:
        raise given.error("raw_action_dim", f"must be set, as the width of {request.domain_name!r} varies.")
    inputs, no_rows = Inputs(frames=None if image is None else [image]), torch.zeros(0, width)
    if causal is not None:  # Frame 0 is a chunk of its own.
        return RolloutState(*read_inputs(request, checkpoint, inputs), None, no_rows)
    row = read_scale(request).centre if request.action_stats_path else torch.zeros(width)  # It draws no warning.
    request, inputs = read_inputs(request, checkpoint, replace(inputs, actions=row.expand(chunk_rows(request), -1)))
    assert inputs.frames is not None
    return RolloutState(request, inputs, _as_output(checkpoint, request, inputs.frames[0]), no_rows)


def check_actions(checkpoint: Checkpoint, request: Request, rows: Any, source: str) -> Tensor:  # [rows, width]
    profile = checkpoint.profile
    if profile.causal:
        return checked_actions(rows, request, profile.causal, source)
    checked = checked_rows(rows, request, source, None, profile.action_dim)
    warn_if_raw(checked, request, source)
    return checked


def chunk_rows(request: Request) -> int:
    return request.action_chunk_size or request.chunk_frames


def added_bytes(footprint: Footprint, chunks: int, is_trial: bool) -> int:
    """What the history of a plan holds beyond the one that it continues."""
    frames = chunks * (footprint.request.latent_chunk_size or 0) * footprint.frame_history
    return min(frames + (0 if is_trial else footprint.decoder_history), footprint.history)


class PlanRun(ABC):
    """One plan on its way through the loop."""

    def __init__(self, start: RolloutState, state: State, is_trial: bool, only_last: bool) -> None:
        self.state, self.is_trial, self.only_last = state, is_trial, only_last
        self.steps = 0
        self.reached = start  # After the chunks that have been decoded.
        self.frames: list[np.ndarray] = []  # Runs of uint8 [frames, height, width, 3].

    @property
    def done(self) -> bool:
        return self.state.done

    def next_state(self) -> State:
        """The one whose step comes next. If this raises, it can be called again."""
        return self.state

    @classmethod
    @abstractmethod
    def decode(cls, model: Model, batch: Sequence[Self]) -> None:
        """Complete `frames` and `reached`."""

    def _add(self, frames: np.ndarray) -> None:
        self.frames = [frames[-1:].copy()] if self.only_last else [*self.frames, frames]


class FromLastFrame(PlanRun):
    """Each chunk is a request of its own. Chunk i takes seed + i."""

    def __init__(self, model: Model, start: RolloutState, actions: Tensor, read: PromptReader, *options: bool) -> None:
        self.model, self.read_prompts = model, read
        first, *self._waiting = actions.split(chunk_rows(start.request))
        super().__init__(start, self._prepare(start, first), *options)

    @property
    def done(self) -> bool:
        return self.state.error is not None or (self.state.done and not self._waiting)

    def next_state(self) -> State:
        if self.state.done:
            frames, reached = self._outcome()
            self.state = self._prepare(reached, self._waiting[0])
            self.reached, self._waiting = reached, self._waiting[1:]
            self._add(frames)
        return self.state

    @classmethod
    def decode(cls, model: Model, batch: Sequence[Self]) -> None:
        for run in batch:
            frames, run.reached = run._outcome()
            run._add(frames)

    def _prepare(self, start: RolloutState, actions: Tensor) -> State:
        assert start.request.seed is not None
        seed = start.request.seed + start.chunks
        request = start.request.model_copy(update={"seed": seed, "actions": tuple(map(tuple, actions.tolist()))})
        if start.chunks:
            request = request.model_copy(update={"action_state": None, "vision_path": None})
            request = keeping_size(request, self.model.checkpoint.profile.pixels_per_latent)
        return loop.prepare(self.model, request, replace(start.inputs, actions=actions), self.read_prompts)

    def _outcome(self) -> tuple[np.ndarray, RolloutState]:
        frames = np.concatenate([to_bytes(part) for part in loop.finish(self.model, self.state).frames])[1:]
        inputs = replace(self.reached.inputs, frames=[frames[-1].copy()])
        return frames, replace(self.reached, inputs=inputs, chunks=self.reached.chunks + 1)


class FromHistory(PlanRun):
    """The loop itself goes from chunk to chunk."""

    def __init__(self, model: Model, start: RolloutState, actions: Tensor, read: PromptReader, *options: bool) -> None:
        self.chunks = len(actions) // chunk_rows(start.request)
        if start.history is None:
            state = loop.prepare(model, start.request, start.inputs, read)
        else:
            last = start.history.state
            request, inputs = following(model.checkpoint, last.request, last.inputs, actions, start.request.prompt)
            state = loop.extend(model, last, request, inputs)
        super().__init__(start, state, *options)

    @classmethod
    def decode(cls, model: Model, batch: Sequence[Self]) -> None:
        """A few clips at a time, so that the decoder's histories of trials never add up."""
        height, width = batch[0].state.streams[0].latents.shape[-2:]
        size = max(BATCH_AREA // (height * width), 1)
        for start in range(0, len(batch), size):
            cls._decode_together(model, batch[start : start + size])

    @classmethod
    def _decode_together(cls, model: Model, batch: Sequence[Self]) -> None:
        decoders = [run.reached.history and run.reached.history.decoder for run in batch]
        for latents in zip(*(run.state.latents.split(DECODED_AT_ONCE, 2) for run in batch), strict=True):
            decoded = loop.decode(model, latents, decoders, batch[0].state.memory)
            decoders = [decoder for _, decoder in decoded]
            for run, (frames, _) in zip(batch, decoded, strict=True):
                run._add(to_bytes(frames[-1:] if run.only_last else frames))
        for run, decoder in zip(batch, decoders, strict=True):
            history = None if run.is_trial else Histories(run.state, decoder)
            run.reached = replace(run.reached, inputs=Inputs(), chunks=run.reached.chunks + run.chunks, history=history)


def begin(
    model: Model, start: RolloutState, plans: Tensor, read_prompts: PromptReader, is_trial: bool, only_last: bool
) -> list[PlanRun]:
    kind = FromHistory if model.checkpoint.profile.causal else FromLastFrame
    return [kind(model, start, actions, read_prompts, is_trial, only_last) for actions in plans]


def step(model: Model, runs: Sequence[PlanRun]) -> None:
    """Advance each by one step of the loop, in shared passes."""
    states = [run.next_state() for run in runs]
    before = [state.index for state in states]
    try:
        loop.step(model, states)
    finally:
        for run, index in zip(runs, before, strict=True):
            run.steps += run.state.index - index


def finish(model: Model, runs: Sequence[PlanRun]) -> None:
    """They are done without an error, and their plans have one length."""
    type(runs[0]).decode(model, runs)


def decode_chunk(model: Model, request: Request, latents: Tensor) -> Iterator[Tensor]:
    """The frames of a finished request of one chunk, as `loop.finish` would give them."""
    memory = plan_memory(model.checkpoint, model.placement, request)
    return mode_of(request).join_frames(request, Inputs(), iter([loop._decode(model, latents, memory)]))


def _as_output(checkpoint: Checkpoint, request: Request, image: Frame) -> np.ndarray:
    canvas = fit_canvas(request, frame_size(image), checkpoint.profile.pixels_per_latent)
    content = cover([(stretch([image], *canvas.source)[0] + 1) / 2], *canvas.content)
    return to_bytes((content[..., : request.height, : request.width] + 1) / 2)[0]

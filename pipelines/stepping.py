"""Continuing an episode by whole chunks of actions. The pipeline and the engine both step rollouts through this.

A step reads a `Past` and makes a new one. So a fork is a second reference, and a failed step has changed nothing.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from cosmos3.errors import GenerationError
from cosmos3.media.pixels import to_bytes
from cosmos3.pipelines import loop
from cosmos3.pipelines.canvas import keeping_size
from cosmos3.pipelines.causal_inputs import following
from cosmos3.pipelines.footprint import Footprint
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.state import PromptReader, State
from cosmos3.request.schema import Request
from cosmos3.runtime.codecs import BATCH_AREA
from cosmos3.runtime.model import Model
from cosmos3.runtime.vae import VaeHistory

DECODED_AT_ONCE = 8  # Latent frames of one clip, whose pixels are floats on the device until they are all made.


@dataclass(frozen=True)
class Past:
    """What the model remembers of an episode."""

    chunks: int = 0
    prompt: str | None = None  # Of the last chunk, so the guardrail has passed it.
    frame: np.ndarray | None = None  # An ordinary checkpoint starts each chunk from the last frame alone.
    history: Any = None  # A causal checkpoint's `Histories`. Outside a replica, a handle stands in for them.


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


@dataclass(frozen=True)
class Move:
    """Plans that each continue the same past. On a causal checkpoint the first move has no rows, and makes frame 0."""

    request: Request  # Of the episode's start, but with the prompt that holds now.
    inputs: Inputs
    past: Past
    plans: Tensor  # [plans, rows, width], in whole chunks
    is_trial: bool = False  # Nothing will continue from it.
    only_last: bool = False  # Of each plan's frames.

    @property
    def chunks(self) -> int:
        return self.plans.shape[1] // chunk_rows(self.request)

    def added_bytes(self, model: Model) -> int:
        """What the history of each plan holds beyond that of the past."""
        need = Footprint(model.checkpoint, model.placement, self.request, 0)
        frames = self.chunks * (self.request.latent_chunk_size or 0) * need.frame_history
        return min(frames + (0 if self.is_trial else need.decoder_history), need.history)


def chunk_rows(request: Request) -> int:
    return request.action_chunk_size or request.chunk_frames


class Continuation(ABC):
    """One plan of a move, on its way through the loop."""

    def __init__(self, move: Move, state: State) -> None:
        self.move, self.state, self.steps = move, state, 0
        self.past = move.past  # Once it is finished, the new one.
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
        """Complete `frames` and `past`."""

    def _add(self, frames: np.ndarray) -> None:
        self.frames = [frames[-1:].copy()] if self.move.only_last else [*self.frames, frames]


class FromLastFrame(Continuation):
    """On an ordinary checkpoint each chunk is a request of its own. Chunk i takes seed + i."""

    def __init__(self, model: Model, move: Move, actions: Tensor, read_prompts: PromptReader) -> None:
        self.model, self.read_prompts = model, read_prompts
        first, *self._waiting = actions.split(chunk_rows(move.request))
        super().__init__(move, self._prepare(move, move.past, first))

    @property
    def done(self) -> bool:
        return self.state.error is not None or (self.state.done and not self._waiting)

    def next_state(self) -> State:
        if self.state.done:
            frames, past = self._outcome()
            self.state = self._prepare(self.move, past, self._waiting[0])
            self.past, self._waiting = past, self._waiting[1:]
            self._add(frames)
        return self.state

    @classmethod
    def decode(cls, model: Model, batch: Sequence[Self]) -> None:
        for each in batch:
            frames, each.past = each._outcome()
            each._add(frames)

    def _prepare(self, move: Move, past: Past, actions: Tensor) -> State:
        assert move.request.seed is not None
        own = {"seed": move.request.seed + past.chunks, "actions": tuple(map(tuple, actions.tolist()))}
        request, inputs = move.request.model_copy(update=own), replace(move.inputs, actions=actions)
        if past.frame is not None:
            request = request.model_copy(update={"action_state": None, "vision_path": None})
            request = keeping_size(request, self.model.checkpoint.profile.pixels_per_latent)
            inputs = replace(inputs, frames=[past.frame])
        return loop.prepare(self.model, request, inputs, self.read_prompts)

    def _outcome(self) -> tuple[np.ndarray, Past]:
        frames = np.concatenate([to_bytes(part) for part in loop.finish(self.model, self.state).frames])[1:]
        return frames, Past(self.past.chunks + 1, self.move.request.prompt, frames[-1].copy())


class FromHistory(Continuation):
    """On a causal checkpoint the loop itself goes from chunk to chunk."""

    def __init__(self, model: Model, move: Move, actions: Tensor, read_prompts: PromptReader) -> None:
        if (history := move.past.history) is None:
            super().__init__(move, loop.prepare(model, move.request, move.inputs, read_prompts))
        else:
            state = history.state
            request, inputs = following(model.checkpoint, state.request, state.inputs, actions, move.request.prompt)
            super().__init__(move, loop.extend(model, state, request, inputs))

    @classmethod
    def decode(cls, model: Model, batch: Sequence[Self]) -> None:
        """A few clips at a time, so that the decoder's histories of trials never add up."""
        height, width = batch[0].state.streams[0].latents.shape[-2:]
        size = max(BATCH_AREA // (height * width), 1)
        for start in range(0, len(batch), size):
            cls._decode_together(model, batch[start : start + size])

    @staticmethod
    def _decode_together(model: Model, batch: Sequence[Continuation]) -> None:
        histories = [each.past.history and each.past.history.decoder for each in batch]
        for latents in zip(*(each.state.latents.split(DECODED_AT_ONCE, 2) for each in batch), strict=True):
            decoded = loop.decode(model, latents, histories, batch[0].state.memory)
            histories = [history for _, history in decoded]
            for each, (frames, _) in zip(batch, decoded, strict=True):
                each._add(to_bytes(frames[-1:] if each.move.only_last else frames))
        for each, decoder in zip(batch, histories, strict=True):
            history = None if each.move.is_trial else Histories(each.state, decoder)
            each.past = Past(each.past.chunks + each.move.chunks, each.move.request.prompt, history=history)


def begin(model: Model, move: Move, read_prompts: PromptReader) -> list[Continuation]:
    kind = FromHistory if model.checkpoint.profile.causal else FromLastFrame
    return [kind(model, move, actions, read_prompts) for actions in move.plans]


def step(model: Model, continuations: Sequence[Continuation]) -> None:
    """Advance each by one step of the loop, in shared passes."""
    states = [each.next_state() for each in continuations]
    before = [state.index for state in states]
    try:
        loop.step(model, states)
    finally:
        for each, index in zip(continuations, before, strict=True):
            each.steps += each.state.index - index


def finish(model: Model, continuations: Sequence[Continuation]) -> None:
    """They are done, and their plans have one length."""
    if error := error_of(continuations):
        raise GenerationError(str(error))  # The state's own would be in a cycle with its traceback.
    type(continuations[0]).decode(model, continuations)


def error_of(continuations: Sequence[Continuation]) -> GenerationError | None:
    return next((each.state.error for each in continuations if each.state.error), None)

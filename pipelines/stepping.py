"""Continuing an episode by whole chunks of actions. The pipeline and the engine both step rollouts through this.

A step reads a `Past` and makes a new one. So a fork is a second reference, and a failed step has changed nothing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cosmos3.media.pixels import to_bytes
from cosmos3.pipelines import loop
from cosmos3.pipelines.canvas import keeping_size
from cosmos3.pipelines.inputs import Inputs
from cosmos3.request.schema import Request
from cosmos3.runtime.model import Model


@dataclass(frozen=True)
class Past:
    """What the model remembers of an episode."""

    chunks: int = 0
    prompt: str | None = None  # Of the last chunk, so the guardrail has passed it.
    frame: np.ndarray | None = None  # An ordinary checkpoint starts each chunk from the last frame alone.
    history: Any = None  # A causal checkpoint's, on the device. Outside a replica, a handle stands in for it.


@dataclass(frozen=True)
class Move:
    """Plans that each continue the same past."""

    request: Request  # Of the episode's first chunk, but with the prompt that holds now.
    inputs: Inputs
    past: Past
    plans: Tensor  # [plans, rows, width], in whole chunks
    is_trial: bool = False  # Nothing will continue from it.
    only_last: bool = False  # Of each plan's frames.

    @property
    def chunks(self) -> int:
        assert self.request.action_chunk_size is not None
        return self.plans.shape[1] // self.request.action_chunk_size


class Continuation:
    """One plan of a move, on its way through the loop."""

    def __init__(self, model: Model, move: Move, actions: Tensor, read_prompts: loop.PromptReader) -> None:
        self.model, self.move, self.read_prompts = model, move, read_prompts
        self.past = move.past
        self.steps = 0
        self._waiting = list(actions.split(move.request.action_chunk_size))
        self._frames: list[Tensor] = []
        self.state = self._begin_chunk()

    @property
    def done(self) -> bool:
        return self.state.error is not None or (self.state.done and not self._waiting)

    def ready(self) -> loop.State:
        """The state whose step is next."""
        if self.state.done:
            self._end_chunk()
            self.state = self._begin_chunk()
        return self.state

    def finish(self) -> Iterator[Tensor]:
        """The new frames. Afterwards `past` holds them too."""
        self._end_chunk()
        return iter(self._frames)

    def _begin_chunk(self) -> loop.State:
        request, inputs = self.move.request, replace(self.move.inputs, actions=self._waiting.pop(0))
        assert request.seed is not None
        request = request.model_copy(update={"seed": request.seed + self.past.chunks, "actions": _rows(inputs)})
        if self.past.frame is not None:
            request = request.model_copy(update={"action_state": None, "vision_path": None})
            request = keeping_size(request, self.model.checkpoint.profile.pixels_per_latent)
            inputs = replace(inputs, frames=[self.past.frame])
        return loop.prepare(self.model, request, inputs, self.read_prompts)

    def _end_chunk(self) -> None:
        frames = torch.cat([part.cpu() for part in loop.finish(self.model, self.state).frames])[1:]
        self._frames = [frames[-1:]] if self.move.only_last else [*self._frames, frames]
        self.past = Past(self.past.chunks + 1, self.move.request.prompt, to_bytes(frames[-1:])[0])


def begin(model: Model, move: Move, read_prompts: loop.PromptReader) -> list[Continuation]:
    return [Continuation(model, move, actions, read_prompts) for actions in move.plans]


def step(model: Model, continuations: Sequence[Continuation]) -> None:
    """Advance each by one step of the loop, in shared passes."""
    states = [continuation.ready() for continuation in continuations]
    before = [state.index for state in states]
    try:
        loop.step(model, states)
    finally:
        for continuation, index in zip(continuations, before, strict=True):
            continuation.steps += continuation.state.index - index


def _rows(inputs: Inputs) -> tuple[tuple[float, ...], ...]:
    assert inputs.actions is not None
    return tuple(map(tuple, inputs.actions.tolist()))

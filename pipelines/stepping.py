"""Stepping a rollout by whole chunks of actions: `begin`, `step` until done, then `finish`.

A step reads a `RolloutState` and makes a new one, so a failed step changes nothing. The mode says how.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.errors import InputError
from cosmos3.media.pixels import FittedFrame, Frame
from cosmos3.pipelines import loop
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.modes import simulator_for
from cosmos3.pipelines.resolve import read_inputs, resolve
from cosmos3.pipelines.state import PromptReader, RolloutState, State
from cosmos3.request.sources import ConfigSource, parse_source, stack
from cosmos3.runtime.model import Model


def first_state(checkpoint: Checkpoint, given: ConfigSource, image: Frame | FittedFrame | None) -> RolloutState:
    """An image that is a file is named in `given`."""
    mode = simulator_for(checkpoint.profile)
    if mode.needs_image and image is None and not given.fields.get("vision_path"):
        raise InputError(f"{given.source}: image is missing, and steps start from one. Give it to rollout or reset.")
    given = stack([given, parse_source(mode.rollout_fields(given), given.source)], given.source)
    request = resolve(given, "python", checkpoint.profile, None if image is None else "image")
    width = request.raw_action_dim
    if width is None:
        raise given.error("raw_action_dim", f"must be set, as the width of {request.domain_name!r} varies.")
    inputs = Inputs(frames=None if image is None else [image], actions=mode.opening_actions(request))
    request, inputs = read_inputs(request, checkpoint, inputs)
    return RolloutState(request, inputs, mode.first_frame(request, checkpoint.profile, inputs), torch.zeros(0, width))


class ActionRun:
    """One sequence of actions on its way through the loop. Nothing will continue from a trial."""

    def __init__(
        self, model: Model, start: RolloutState, actions: Tensor, read: PromptReader, is_trial: bool, only_last: bool
    ) -> None:
        self.model, self.read_prompts = model, read
        self.is_trial, self.only_last = is_trial, only_last
        self.mode = simulator_for(model.checkpoint.profile)
        self._earlier_steps = 0  # Of the requests before `state`.
        self.reached = start  # After the frames that have been decoded.
        self.frames: list[np.ndarray] = []  # Runs of uint8 [frames, height, width, 3].
        parts = self.mode.split_actions(start.request, actions)
        self._waiting: Sequence[Tensor] = parts[1:]
        self.state = self._prepare(start, parts[0])

    @property
    def steps(self) -> int:
        return self._earlier_steps + self.state.index

    @property
    def done(self) -> bool:
        return self.state.error is not None or (self.state.done and not self._waiting)

    def next_state(self) -> State:
        """The one whose step comes next. If this raises, it can be called again."""
        if self.state.done:
            [(frames, reached)] = self.mode.decode_steps(self.model, [self.state], [self.reached], self.only_last)
            self._earlier_steps, self.state = self.steps, self._prepare(reached, self._waiting[0])
            self._waiting = self._waiting[1:]
            self.add(frames, reached)
        return self.state

    def add(self, frames: np.ndarray, reached: RolloutState) -> None:
        self.frames = [frames[-1:].copy()] if self.only_last else [*self.frames, frames]
        self.reached = replace(reached, history=None) if self.is_trial else reached

    @torch.no_grad()
    def _prepare(self, start: RolloutState, actions: Tensor) -> State:
        request, inputs = self.mode.continuation(start, self.model.checkpoint.profile, actions)
        if start.history is None:
            return loop.prepare(self.model, request, inputs, self.read_prompts)
        state = start.history.state.restarted(request, inputs)
        self.mode.begin_chunk(self.model, state)
        return state


def begin(
    model: Model, start: RolloutState, plans: Tensor, read_prompts: PromptReader, is_trial: bool, only_last: bool
) -> list[ActionRun]:
    return [ActionRun(model, start, actions, read_prompts, is_trial, only_last) for actions in plans]


def step(model: Model, runs: Sequence[ActionRun]) -> None:
    """Advance each by one step of the loop, in shared passes."""
    loop.step(model, [run.next_state() for run in runs])


def finish(model: Model, runs: Sequence[ActionRun]) -> None:
    """They are done without an error, and followed equally many rows."""
    states = [run.state for run in runs]
    starts = [run.reached for run in runs]
    decoded = runs[0].mode.decode_steps(model, states, starts, all(run.only_last for run in runs))
    for run, (frames, reached) in zip(runs, decoded, strict=True):
        run.add(frames, reached)

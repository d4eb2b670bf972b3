"""Stepping a world by actions. This is the caller's side, and the same wherever the model runs."""

import copy
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cosmos3.api import call
from cosmos3.checkpoint.config import Checkpoint
from cosmos3.engine.interface import Stepped
from cosmos3.errors import InputError
from cosmos3.media.pixels import Frame, cover, frame_size, stretch, to_bytes
from cosmos3.media.read import MAX_HELD_PIXELS
from cosmos3.pipelines.actions import checked_rows, read_scale, warn_if_raw
from cosmos3.pipelines.canvas import fit_canvas
from cosmos3.pipelines.causal_actions import checked_actions
from cosmos3.pipelines.inputs import Inputs, read_inputs
from cosmos3.pipelines.stepping import Move, Past, chunk_rows
from cosmos3.request.hints import HINTS
from cosmos3.request.resolve import resolve
from cosmos3.request.schema import Request
from cosmos3.request.sources import ConfigSource, parse_source, stack
from cosmos3.request.types import MAX_FRAMES

SET_BY_THE_ROLLOUT = (
    *("mode", "vision_path", "actions", "action_path", "enable_sound", "num_outputs", "rollout", *HINTS),
    *("num_chunks", "chunk_prompts", "num_video_frames_per_chunk"),
)
MAX_ROWS = MAX_FRAMES - 1  # Of one step or plan.
MAX_PLANS = 1024


@dataclass(frozen=True)
class Episode:
    """How far a session has come. A step that succeeds replaces it whole."""

    request: Request
    inputs: Inputs
    frame: np.ndarray  # The latest.
    pending: Tensor  # [rows, width]: actions that do not yet fill a chunk.
    past: Past


class Session(ABC):
    """What `rollout` returns, on a pipeline, an engine or replicas. See docs/simulation.md."""

    def __init__(self, checkpoint: Checkpoint, given: ConfigSource, image: Any) -> None:
        if refused := [name for name in SET_BY_THE_ROLLOUT if given.fields.get(name)]:
            raise given.error(refused[0], "does not apply to a rollout. Remove it, or call the pipeline itself.")
        self._checkpoint, self._given, self._image = checkpoint, given, _own(image)
        self._episode: Episode | None = None  # Made on first use: a rollout that only acts needs no image.
        self._turn, self._is_closed = threading.RLock(), False
        self.record: dict[str, Any] = {}  # Of the latest chunk.

    @property
    def frame(self) -> np.ndarray:
        """The latest frame, uint8 `[height, width, 3]`. Before any step, the episode's first."""
        return self._current().frame.copy()

    @property
    def chunk_shape(self) -> tuple[int, int]:
        """How many rows of actions are turned into frames together, and the width of a row."""
        request = self._current().request
        assert request.raw_action_dim
        return chunk_rows(request), request.raw_action_dim

    @property
    def fps(self) -> float:
        return self._current().request.fps

    def step(self, actions: Any, prompt: str | None = None) -> np.ndarray:
        """Take any number of rows, and return the frames now finished, uint8 `[frames, height, width, 3]`.

        Each row leads to one frame. Rows that do not fill a chunk wait. `prompt` holds from the next chunk on.
        """
        return step_together([self], [actions], prompt)[0]

    def predict(self, plans: Any, only_last: bool = False) -> np.ndarray:
        """What each of `[plans, rows, width]` would lead to from here, as one batch. The rollout stays where it is.

        Returns `[plans, frames, height, width, 3]`, or with `only_last`, `[plans, height, width, 3]`.
        """
        episode, (chunk, _) = self._current(), self.chunk_shape
        plans = list(plans) if isinstance(plans, list | tuple) or getattr(plans, "ndim", 0) > 0 else []
        if not 0 < len(plans) <= MAX_PLANS:
            raise InputError(f"{call.SOURCE}: plans must be 1 to {MAX_PLANS} arrays of rows, not {len(plans)}.")
        rows = [self._rows(episode, plan, f"plans[{index}]") for index, plan in enumerate(plans)]
        if len(lengths := {len(plan) for plan in plans}) > 1:
            raise InputError(f"{call.SOURCE}: plans have {min(lengths)} to {max(lengths)} rows. Give them one length.")
        if not (count := len(rows[0])) or count % chunk:
            raise InputError(
                f"{call.SOURCE}: plans end {count % chunk} rows into a chunk of {chunk}, counting the "
                f"{len(episode.pending)} that wait. Add {chunk - count % chunk} rows to each."
            )
        [outcomes] = self._run([self], [_move(episode, torch.stack(rows), is_trial=True, only_last=only_last)])
        return np.stack([outcome.frames[0] if only_last else outcome.frames for outcome in outcomes])

    def reset(self, image: Any = None, *, prompt: str | None = None, seed: int | None = None) -> np.ndarray:
        """Go back to the start, and return the first frame. What is given replaces what the rollout was made with."""
        with self._turn:
            self._require_open()
            given = stack([self._given, parse_source({"prompt": prompt, "seed": seed}, call.SOURCE)], call.SOURCE)
            image = self._image if image is None else _own(image)
            episode = self._begin(given, image)
            self._given, self._image = given, image
            return episode.frame.copy()

    def fork(self) -> Self:
        """A rollout that goes on from here by itself. It copies nothing, and draws the same noise as this one."""
        self._require_open()
        forked = copy.copy(self)
        forked._turn = threading.RLock()
        return forked

    def close(self) -> None:
        """Free what it holds, as dropping it does. A step that runs on another thread stops. Forks stay open."""
        self._is_closed, self._episode = True, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @classmethod
    @abstractmethod
    def _run(cls, sessions: Sequence[Self], moves: Sequence[Move]) -> list[Sequence[Stepped]]:
        """The outcome of each plan of each session's move. It gives up when one of the sessions is closed."""

    def _require_open(self) -> None:
        if self._is_closed:
            raise InputError("This rollout is closed. Make a new one, or fork it before you close it.")

    def _current(self) -> Episode:
        self._require_open()
        if (episode := self._episode) is not None:
            return episode
        with self._turn:
            return self._episode or self._begin(self._given, self._image)

    def _begin(self, given: ConfigSource, image: Any) -> Episode:
        request, inputs = _start(self._checkpoint, given, image)
        no_rows, past, record = torch.zeros(0, request.raw_action_dim or 0), Past(), {}
        if self._checkpoint.profile.causal:  # Frame 0 is a chunk of its own.
            [[first]] = self._run([self], [Move(request, inputs, past, no_rows[None])])
            inputs, frame, past, record = Inputs(), first.frames[0], first.past, first.record
        else:
            assert inputs.frames is not None
            frame = _as_output(self._checkpoint, request, inputs.frames[0])
        self._adopt(episode := Episode(request, inputs, frame, no_rows, past), record)
        return episode

    def _adopt(self, episode: Episode, record: dict[str, Any]) -> None:
        self._episode, self.record = episode, record
        if self._is_closed:  # Meanwhile, on another thread.
            self._episode = None

    def _rows(self, episode: Episode, actions: Any, name: str) -> Tensor:
        """The rows that wait, and then these."""
        source = f"{call.SOURCE}: {name}"
        if hasattr(actions, "__len__") and getattr(actions, "ndim", 1) > 0 and len(actions) > MAX_ROWS:
            raise InputError(f"{source}: has {len(actions)} rows, but the limit is {MAX_ROWS}. Give them in parts.")
        rows = _as_lists(actions)
        if isinstance(rows, list) and rows and not isinstance(rows[0], list):
            rows = [rows]
        profile = self._checkpoint.profile
        if profile.causal:
            checked = checked_actions(rows, episode.request, profile.causal, source)
        else:
            checked = checked_rows(rows, episode.request, source, None, profile.action_dim)
            warn_if_raw(checked, episode.request, source)
        return torch.cat([episode.pending, checked])

    def _given_more(self, actions: Any, prompt: str | None) -> tuple[Episode, Move | None]:
        """The episode with the rows that are left over, and the move that the others make."""
        episode, (chunk, _) = self._current(), self.chunk_shape
        rows = self._rows(episode, actions, "actions")
        if prompt is not None and prompt != episode.request.prompt:
            changed = parse_source({"prompt": prompt}, call.SOURCE).fields
            episode = replace(episode, request=episode.request.model_copy(update=changed))
        whole = len(rows) // chunk * chunk
        return replace(episode, pending=rows[whole:]), _move(episode, rows[None, :whole]) if whole else None


def step_together(sessions: Sequence[Session], actions: Sequence[Any], prompt: str | None = None) -> list[np.ndarray]:
    """`step` for sessions of one model and equally many rows, in shared passes. If any fails, none has moved."""
    with ExitStack() as turns:
        for session in sessions:
            turns.enter_context(session._turn)
        fed = [session._given_more(rows, prompt) for session, rows in zip(sessions, actions, strict=True)]
        moving = {session: move for session, (_, move) in zip(sessions, fed, strict=True) if move is not None}
        ran = type(sessions[0])._run(list(moving), list(moving.values())) if moving else []
        outcomes = {session: outcome for session, [outcome] in zip(moving, ran, strict=True)}
        made = []
        for session, (episode, _) in zip(sessions, fed, strict=True):
            if (outcome := outcomes.get(session)) is None:
                session._adopt(episode, session.record)
                made.append(episode.frame[None][:0].copy())
            else:
                inputs = replace(episode.inputs, frames=None)  # The image need not travel with every step.
                episode = replace(episode, inputs=inputs, frame=outcome.frames[-1].copy(), past=outcome.past)
                session._adopt(episode, outcome.record)
                made.append(outcome.frames)
        return made


def _start(checkpoint: Checkpoint, given: ConfigSource, image: Any) -> tuple[Request, Inputs]:
    """The request that an episode begins with. It has no actions yet."""
    causal, fields = checkpoint.profile.causal, dict[str, Any](mode="forward_dynamics")
    if causal is None and image is None:
        raise InputError(f"{call.SOURCE}: image is missing, and steps start from one. Give it to rollout or reset.")
    if causal is not None:
        if causal.hints:
            raise InputError(f"{checkpoint.profile.name} follows a control video, not actions. Call the pipeline.")
        for name in given.fields.keys() & {"num_frames", "max_frames"}:
            raise given.error(name, "does not apply to steps, which go on for as long as actions come. Remove it.")
        fields["num_frames"] = 1
    kind, frames = call.take_media(fields, image, None)
    given = stack([given, parse_source(fields, call.SOURCE)], call.SOURCE)
    request = resolve(given, "python", checkpoint.profile, kind)
    if (width := request.raw_action_dim) is None:
        raise given.error("raw_action_dim", f"must be set, as the width of {request.domain_name!r} varies.")
    if causal is not None:
        return read_inputs(request, checkpoint, Inputs(frames=frames))
    # Stand-ins, which draw no warning.
    row = read_scale(request).centre if request.action_stats_path else torch.zeros(width)
    return read_inputs(request, checkpoint, Inputs(frames=frames, actions=row.expand(chunk_rows(request), -1)))


def _as_output(checkpoint: Checkpoint, request: Request, image: Frame) -> np.ndarray:
    canvas = fit_canvas(request, frame_size(image), checkpoint.profile.pixels_per_latent)
    content = cover([(stretch([image], *canvas.source)[0] + 1) / 2], *canvas.content)
    return to_bytes((content[..., : request.height, : request.width] + 1) / 2)[0]


def _move(episode: Episode, plans: Tensor, is_trial: bool = False, only_last: bool = False) -> Move:
    request, move = episode.request, Move(episode.request, episode.inputs, episode.past, plans, is_trial, only_last)
    frames = len(plans) * (1 if only_last else plans.shape[1])
    if frames * math.prod(request.size) > MAX_HELD_PIXELS:
        raise InputError(f"{call.SOURCE}: {frames} frames are over the limit of {MAX_HELD_PIXELS:,} pixels at once.")
    bits = 32 if request.noise_source == "numpy" else 64
    if request.action_chunk_size and (request.seed or 0) + episode.past.chunks + move.chunks > 2**bits:
        raise InputError(f"{call.SOURCE}: seed is {request.seed}, which takes this chunk's past 2**{bits}. Lower it.")
    return move


def _as_lists(value: Any, depth: int = 2) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return [_as_lists(item, depth - 1) for item in value] if depth and isinstance(value, list | tuple) else value


def _own(image: Any) -> Any:
    """Simulators and cameras write each new picture into the same array."""
    return image.detach().clone() if isinstance(image, Tensor) else copy.deepcopy(image)

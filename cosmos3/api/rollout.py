"""One prompt, run chunk after chunk on any engine: a simulator, a robot's closed loop, or a long clip."""

import copy
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cosmos3.api.call import SOURCE, Media, read_request, take_media
from cosmos3.api.episodes import RecordedEpisode
from cosmos3.engine.cache import PromptMemo
from cosmos3.engine.interface import DecodeJob, Engine, MediaJob, Output, StepJob
from cosmos3.errors import InputError, warn
from cosmos3.media.atomic import atomic, check_writable
from cosmos3.media.pixels import FittedFrame
from cosmos3.media.read import MAX_HELD_PIXELS
from cosmos3.media.write import check_format, clip_of, encode
from cosmos3.pipelines import stepping
from cosmos3.pipelines.inputs import Inputs, frames_needed
from cosmos3.pipelines.modes import simulator_for
from cosmos3.pipelines.modes.mode import without_tiny_decoder
from cosmos3.pipelines.observations import robot_for, warn_if_never_native
from cosmos3.pipelines.resolve import resolve
from cosmos3.pipelines.state import RolloutState
from cosmos3.request.pending import CLEAN_FRAMES
from cosmos3.request.schema import HINTS, Request
from cosmos3.request.sources import ConfigSource, parse_source, stack
from cosmos3.request.types import MAX_FRAMES, as_lists

SET_BY_THE_ROLLOUT = (
    *("mode", "vision_path", "actions", "action_path", "enable_sound", "num_outputs", "rollout", *HINTS),
    *("num_chunks", "chunk_prompts", "num_video_frames_per_chunk"),
)
MAX_ROWS = MAX_FRAMES - 1  # Of one step or plan.
MAX_PLANS = 1024
MAX_PLANNED_ROWS = 2**17  # Of all the plans of one call.


class Rollout:
    """A world that is kept between calls and made a chunk at a time. Get one from the `rollout` method of a model.

    | | Causal checkpoint | Ordinary checkpoint |
    |---|---|---|
    | Rows in a chunk | the checkpoint's: 4 in tiny-sim, 8 in Sim-Bimanual | `action_chunk_size`, by default 16 |
    | A chunk sees | the history | only the last frame |
    | The first frame | the image after the VAE, or else made from the prompt | the image, which is required |
    | The same frames as | one call with all the actions | a `forward_dynamics` call for chunk i, with `seed` + i |

    The same seed and actions give the same frames, however the rows are split between calls. Rollouts that share a pass
    add their sums in another order, so their last bits may differ, and native steps on a quantized checkpoint can
    spread that difference.

    It reads its image when it is first stepped or looked at, so errors about the image come then. `act`, `frames` and
    `save` are separate from `step`: they do not start from its latest frame, and do not change it. `record` holds the
    settings and precision of the latest chunk, and `episodes` holds what `keep_episodes` has kept.

    On an engine or replicas, calls block, and those of different threads share passes. A full queue makes a step wait
    for up to `timeout` seconds. Histories count in the engine's memory, as `memory_rollouts_bytes` in `stats()`. A
    history stays on one replica, and is lost if that replica dies, sleeps or takes new weights. The next step then
    fails, and `reset` starts again.
    """

    def __init__(
        self,
        engine: Engine,
        config: ConfigSource,
        image: Any = None,
        timeout: float | None = None,
        check: Callable[[Request], object] = lambda request: None,
        keep_episodes: bool = False,
    ) -> None:
        # `config` holds a seed. `check` may refuse a request before it runs.
        check_rollout_fields(config)
        self.record: dict[str, Any] = {}  # Of the latest chunk.
        self.episodes: list[RecordedEpisode] = []
        self._keeps_episodes = keep_episodes
        self._engine, self._config, self._image = engine, config, _copy_of(image)
        self._timeout, self._check = timeout, check
        self._state: RolloutState | None = None
        self._prompt_memo = PromptMemo()
        self._calls = 0  # Chunks of `act` and `frames`. Chunk i takes seed + i.
        self._prediction: DecodeJob | list[Image.Image] = []
        self._lock = threading.RLock()
        self._is_closed = False

    @property
    def request(self) -> Request:
        return self._current().request

    @property
    def frame(self) -> np.ndarray:
        """The latest frame, as uint8 `[height, width, 3]`. Before any step, it is the first frame."""
        frame = self._current().frame
        assert frame is not None
        return frame.copy()

    @property
    def chunk_shape(self) -> tuple[int, int]:
        """How many rows of actions are turned into frames together, and the width of a row."""
        state = self._current()
        return state.request.chunk_action_rows, state.pending.shape[1]

    @property
    def fps(self) -> float:
        """The frame rate, which is also the number of rows in a second."""
        return self.request.fps

    def step(self, actions: Any, prompt: str | None = None) -> np.ndarray:
        """Take one row or up to 5,000, and return the frames now finished, as uint8 `[frames, height, width, 3]`.

        Each row leads to one frame. Rows that do not fill a chunk wait for more. `prompt` holds from the next chunk on.

        Bad rows or a blocked prompt raise `InputError`. Blocked frames, a timeout, or a history that is gone or has no
        room raise `GenerationError`. After any error, the rollout is as it was before the call.
        """
        return step_together([self], [actions], prompt)[0]

    def predict(self, plans: Any, only_last: bool = False) -> np.ndarray:
        """Return what each of `[plans, rows, width]` would lead to from here. The rollout stays where it is.

        The plans run as one batch. There may be 1,024 of one length, with 131,072 rows in all, and they must end where
        a chunk ends. The result is `[plans, frames, height, width, 3]`, or with `only_last`, `[plans, height, width,
        3]`. That saves memory and the guardrail's check of the other frames, though the VAE still decodes them.
        """
        state = self._current()
        plans = plans if isinstance(plans, list | tuple) or getattr(plans, "ndim", 0) > 0 else []
        if not 0 < len(plans) <= MAX_PLANS:
            raise InputError(f"{SOURCE}: plans must be 1 to {MAX_PLANS} arrays of rows, not {len(plans)}.")
        count = sum(len(plan) for plan in plans if isinstance(plan, list | tuple) or getattr(plan, "ndim", 0) > 1)
        if count > MAX_PLANNED_ROWS:  # Reading them takes seconds.
            raise InputError(f"{SOURCE}: plans have {count:,} rows, but the limit is {MAX_PLANNED_ROWS:,}. Give fewer.")
        plans = [self.check_actions(plan, f"plans[{index}]") for index, plan in enumerate(plans)]
        lengths = {len(plan) for plan in plans}
        if len(lengths) > 1:
            raise InputError(f"{SOURCE}: plans have {min(lengths)} to {max(lengths)} rows. Give them one length.")
        rows = torch.stack([torch.cat([state.pending, plan]) for plan in plans])
        chunk = state.request.chunk_action_rows
        left_over = rows.shape[1] % chunk
        if left_over or not rows.shape[1]:
            raise InputError(
                f"{SOURCE}: plans end {left_over} rows into a chunk of {chunk}, counting the "
                f"{len(state.pending)} that wait. Add {chunk - left_over} rows to each."
            )
        outputs = self._run(self._step_job(state, rows, is_trial=True, only_last=only_last))
        return np.stack([output.content[0] if only_last else output.content for output in outputs])

    def act(self, observation: Any, state: Any = None) -> np.ndarray:
        """Use the model as a policy, and return the next chunk of actions, as `[rows, width]`.

        Give an image, with `state` if the policy was trained with the robot's state, or give a whole
        [observation](modes.md#observations).
        """
        checkpoint, robot = self._engine.checkpoint, None
        if not isinstance(observation, Mapping):
            fields = {"mode": "policy", "action_state": None if state is None else np.atleast_2d(state)}
            request, inputs = read_request(checkpoint, self._next_config(fields), take_media(observation))
        elif state is None:
            robot = robot_for(checkpoint, self._next_config({}), observation)
            request, inputs = robot.observe(observation)
        else:
            raise InputError(f"{SOURCE}: state is given, but an observation holds its own. Remove it.")
        if not self._calls:
            warn_if_never_native(request, checkpoint.profile)
        output = self._generate(request, inputs, "latents")
        assert output.action is not None
        self._prediction = DecodeJob(request, output.content, self._timeout)
        return robot.actions(request, output.action) if robot else output.action

    def predicted_video(self) -> list[Image.Image]:
        """Decode and return the frames that the latest `act` expects its actions to bring about."""
        if isinstance(self._prediction, DecodeJob):
            [output] = self._run(self._prediction)
            self._prediction = [Image.fromarray(frame) for frame in output.content]
        return list(self._prediction)

    def frames(self, chunks: int | Iterable[Any], image: Any = None) -> Iterator[Image.Image]:
        """Yield a long clip, which is made as you read it.

        `chunks` is the number of chunks, or for forward dynamics, the actions of each.
        """
        image = self._image if image is None else image
        made = self._continued(chunks, image) if isinstance(chunks, int) else self._stepped(chunks, image)
        return map(Image.fromarray, made)

    def save(
        self, path: str | os.PathLike[str], chunks: int | Iterable[Any], image: Any = None, *, overwrite: bool = False
    ) -> Path:
        """Write `frames(chunks, image)` to an MP4 while they are made."""
        path = Path(path)
        check_writable(path, overwrite, "overwrite=True")
        check_format(path, num_frames=2, has_sound=False)
        frames = (np.asarray(frame)[None] for frame in self.frames(chunks, image))
        first = next(frames, None)  # Also fills in the record, which holds the rate.
        if first is None:
            raise InputError(f"{SOURCE}: chunks is empty. Ask for one or more.")
        with atomic(path) as scratch, scratch.open("wb") as file:
            encode(clip_of(chain([first], frames), None, self.record), file, path.suffix)
        return path

    def reset(self, image: Any = None, *, prompt: str | None = None, seed: int | None = None) -> np.ndarray:
        """Go back to the start, and return the first frame. What is given replaces what the rollout was made with."""
        with self._lock:
            self._require_open()
            config = stack([self._config, parse_source({"prompt": prompt, "seed": seed}, SOURCE)], SOURCE)
            image = self._image if image is None else _copy_of(image)
            self._begin(config, image)
            self._config = config
            self._calls, self._prediction = 0, []
            return self.frame

    def fork(self) -> Self:
        """Return a rollout that goes on from here by itself, as `copy.deepcopy` does.

        It shares the history without copying it, and draws the same noise as this one.
        """
        self._require_open()
        forked = copy.copy(self)
        forked._lock = threading.RLock()
        forked._prompt_memo = copy.copy(self._prompt_memo)
        forked._prediction = []
        forked.episodes = list(self.episodes)
        return forked

    def close(self) -> None:
        """Free the history, as dropping the rollout or leaving a `with` block does.

        A step that runs on another thread stops. Forks stay open.
        """
        self._is_closed = True
        self._state, self._image = None, None
        self._prompt_memo, self._prediction = PromptMemo(), []

    def __deepcopy__(self, _: object) -> Self:
        return self.fork()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def check_actions(self, actions: Any, name: str = "actions") -> Tensor:  # [rows, width]
        """Check one row or several, given as lists, arrays or tensors, and return them as `[rows, width]`."""
        source = f"{SOURCE}: {name}"
        if hasattr(actions, "__len__") and getattr(actions, "ndim", 1) > 0 and len(actions) > MAX_ROWS:
            raise InputError(f"{source}: has {len(actions)} rows, but the limit is {MAX_ROWS}. Give them in parts.")
        try:
            rows = as_lists(actions)
        except ValueError as error:
            raise InputError(f"{source}: {error}.") from None
        if isinstance(rows, list) and rows and not isinstance(rows[0], list):
            rows = [rows]
        model = self._engine.checkpoint.profile
        return simulator_for(model).check_actions(self.request, model, rows, source)

    def _require_open(self) -> None:
        if self._is_closed:
            raise InputError("This rollout is closed. Make a new one, or fork it before you close it.")

    def _run(self, job: MediaJob | DecodeJob | StepJob) -> list[Output]:
        self._require_open()
        return self._engine.run([job], self._require_open)[0]

    def _current(self) -> RolloutState:
        self._require_open()
        state = self._state
        if state is not None:
            return state
        with self._lock:
            return self._state or self._begin(self._config, self._image)

    def _begin(self, config: ConfigSource, image: Any) -> RolloutState:
        media = Media("image", [image]) if isinstance(image, FittedFrame) else take_media(image)
        first = media.frames[0] if media.frames else None
        state = stepping.first_state(self._engine.checkpoint, media.named_in(config), first)
        self._check(state.request)
        start = Output(None, state=state)
        if state.frame is None:
            [start] = self._run(self._step_job(state, state.pending[None]))
        self._image = state.inputs.frames[0] if media.frames and state.inputs.frames else image  # It is small by now.
        return self._move_to(start)

    def _move_to(self, output: Output) -> RolloutState:
        assert output.state is not None
        self._state, self.record = output.state, output.record
        if self._is_closed:  # Meanwhile, on another thread.
            self._state = None
        return output.state

    def _keep(self, job: StepJob, output: Output) -> None:
        """Add a step to the latest episode, before moving to its end."""
        request = job.request
        if not (job.state.chunks and self.episodes):
            origin = {"seed": request.seed, "commit": self._engine.checkpoint.source.commit}
            self.episodes.append(RecordedEpisode((self.frame,), request.fps, origin, request.domain_name))
        self.episodes[-1] = self.episodes[-1].extended(job.plans[0].numpy(), output.content, request.prompt)

    def _feed(self, actions: Any, prompt: str | None) -> StepJob:
        """The step of as many whole chunks as there are now, which may be none. The other rows wait in its state."""
        state = self._current()
        rows = torch.cat([state.pending, self.check_actions(actions)])
        if prompt is not None and prompt != state.request.prompt:
            changed = parse_source({"prompt": prompt}, SOURCE).fields
            state = replace(state, request=state.request.with_fields(**changed))
        whole = len(rows) - len(rows) % state.request.chunk_action_rows
        return self._step_job(replace(state, pending=rows[whole:]), rows[None, :whole])

    def _step_job(self, state: RolloutState, plans: Tensor, is_trial: bool = False, only_last: bool = False) -> StepJob:
        job = StepJob(state, plans, is_trial, only_last, self._timeout, self._prompt_memo)
        request = state.request
        self._check(request)
        frames = len(plans) * (1 if only_last else plans.shape[1])
        if frames * math.prod(request.size) > MAX_HELD_PIXELS:
            raise InputError(f"{SOURCE}: {frames} frames are over the limit of {MAX_HELD_PIXELS:,} pixels at once.")
        bits = 32 if request.noise_source == "numpy" else 64
        if request.action_chunk_size and (request.seed or 0) + state.chunks + job.chunks > 2**bits:
            raise InputError(f"{SOURCE}: seed is {request.seed}, which takes this chunk's past 2**{bits}. Lower it.")
        return job

    def _stepped(self, chunks: Iterable[Any], image: Any) -> Iterator[np.ndarray]:
        """The first frame, and those that the actions lead to."""
        with self.fork() as fork:
            unsent = [fork.reset(image)]
            for actions in chain([np.zeros(0)], chunks):
                unsent += list(fork.step(actions))
                if fork.record:  # The first frame waits for it, as `save` needs both.
                    self.record = fork.record
                    yield from unsent
                    unsent = []
            if waiting := len(fork._current().pending):
                warn(f"{SOURCE}: the last {waiting} rows do not fill a chunk, so they made no frames.")

    def _continued(self, chunks: int, image: Any) -> Iterator[np.ndarray]:
        """Each chunk is a request that starts from the last frames of the one before."""
        if isinstance(image, FittedFrame):
            image = (image.pixels[0].clamp(-1, 1) + 1) / 2
        checkpoint, exact = self._engine.checkpoint, without_tiny_decoder(self._config)
        config = self._next_config(exact)
        config.fields.pop(CLEAN_FRAMES, None)  # They count the frames of the chunk before.
        request, inputs = read_request(checkpoint, config, take_media(image))
        tail: deque[np.ndarray] = deque(maxlen=self._overlap())
        for _ in range(chunks):
            if tail:
                config = self._next_config(exact | {"fps": self.record["fps"]})
                request, inputs = read_request(checkpoint, config, take_media(None, list(tail)))
            new = self._generate(request, inputs, "frames").content[len(tail) :]
            tail.extend(new)
            yield from new

    def _overlap(self) -> int:
        """How many of a chunk's last frames the next one starts from."""
        config = self._next_config({})
        try:
            request = resolve(config, "python", self._engine.checkpoint.profile, "video")
        except InputError as error:
            raise InputError(
                f"{SOURCE}: chunks is a number, so each must continue a video. Give actions as chunks, or call the "
                f"pipeline with num_frames, as that fails here: {str(error).removeprefix(f'{SOURCE}: ')}"
            ) from None
        given = request.condition_frame_indexes_vision
        if given != tuple(range(len(given))):
            raise config.error(CLEAN_FRAMES, "must be the first latent frames in a long clip. Use [0] or [0, 1].")
        return frames_needed(request)

    def _next_config(self, fields: dict[str, Any]) -> ConfigSource:
        seed = self._config.fields["seed"] + self._calls
        return stack([self._config, parse_source({"seed": seed} | fields, SOURCE)], SOURCE)

    def _generate(self, request: Request, inputs: Inputs, form: str) -> Output:
        self._check(request)
        job = MediaJob(request, inputs, output=form, timeout=self._timeout, prompt_memo=self._prompt_memo)
        [output] = self._run(replace(job, checked_prompt=self.record.get("prompt")))
        self.record = output.record
        self._calls += 1
        self._prediction = []
        return output


def check_rollout_fields(config: ConfigSource) -> None:
    for name in SET_BY_THE_ROLLOUT:
        if config.fields.get(name):
            raise config.error(name, "does not apply to a rollout. Remove it, or call the pipeline itself.")


def step_together(rollouts: Sequence[Rollout], actions: Sequence[Any], prompt: str | None = None) -> list[np.ndarray]:
    """`step` for rollouts of one engine and equally many rows, in shared passes. If any fails, none has moved."""

    def require_open() -> None:
        for rollout in rollouts:
            rollout._require_open()

    with ExitStack() as locks:
        for rollout in rollouts:
            locks.enter_context(rollout._lock)
        jobs = [rollout._feed(rows, prompt) for rollout, rows in zip(rollouts, actions, strict=True)]
        due = [job for job in jobs if job.chunks]
        outputs = iter(rollouts[0]._engine.run(due, require_open) if due else [])
        made = []
        for rollout, job in zip(rollouts, jobs, strict=True):
            if job.chunks:
                [output] = next(outputs)
                if rollout._keeps_episodes:
                    rollout._keep(job, output)
            else:
                output = Output(rollout.frame[None][:0], record=rollout.record, state=job.state)
            rollout._move_to(output)
            made.append(output.content)
        return made


def _copy_of(image: Any) -> Any:
    """Simulators and cameras write each new picture into the same array."""
    return image.detach().clone() if isinstance(image, Tensor) else copy.deepcopy(image)

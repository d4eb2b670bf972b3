"""What goes into an engine and what comes out. Jobs and outputs can be pickled, so an engine may run elsewhere."""

import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, InvalidStateError, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from PIL import Image
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.engine.cache import PromptMemo
from cosmos3.errors import GenerationError, warn
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.state import RolloutState
from cosmos3.request.schema import Request
from cosmos3.request.text import Sampling

if TYPE_CHECKING:  # It imports diffusers, which is slow, and a dry run is quick.
    from cosmos3.pipelines.stochastic import Trajectory

OUTCOMES = ("finished", "cancelled", "timed_out", "failed")
CHECK_SECONDS = 0.02  # How often a caller that waits looks up.


class Overloaded(GenerationError):
    """The queue is full. The same job may succeed later."""


class EngineStopped(GenerationError):
    """The engine will run nothing more. The same job may succeed in another."""


class Cancelled(GenerationError):
    """The job was stopped, or its engine was closed."""


class TimedOut(GenerationError):
    """The job's `timeout` has passed."""


@dataclass(frozen=True)
class MediaJob:
    """`n` videos, images or action chunks, with the seeds `request.seed + i`."""

    request: Request  # It and `inputs` are as `read_inputs` returns them.
    inputs: Inputs = field(default_factory=Inputs)
    n: int = 1
    output: str = ".mp4"  # A file's suffix, a key of `tasks.ARRAYS`, "latents", or "actions" to keep no video at all.
    guardrails: bool = True
    timeout: float | None = None  # In seconds, waiting included.
    checked_prompt: str | None = None  # One that the guardrail has passed, for an earlier chunk.
    prompt_memo: PromptMemo | None = None


@dataclass(frozen=True)
class DecodeJob:
    """The frames of latents that a `MediaJob` of one chunk returned."""

    request: Request
    latents: np.ndarray
    timeout: float | None = None
    n = 1


@dataclass(frozen=True)
class StepJob:
    """Plans that each continue a rollout. The engine holds a history for as long as a state refers to it."""

    state: RolloutState
    plans: Tensor  # [plans, rows, width], in whole chunks. With no rows, it makes the first frame.
    is_trial: bool = False  # Nothing will continue from it, so its outputs have no state and no record.
    only_last: bool = False  # Of each plan's frames.
    timeout: float | None = None
    prompt_memo: PromptMemo | None = None

    @property
    def request(self) -> Request:
        return self.state.request

    @property
    def n(self) -> int:
        return len(self.plans)

    @property
    def chunks(self) -> int:
        return self.plans.shape[1] // self.request.chunk_action_rows


@dataclass(frozen=True)
class Picture:
    """An image, or the sampled frames of a video, for the reasoner to look at."""

    frames: Sequence[Image.Image]
    seconds: Sequence[float] | None = None  # When each frame is shown; None for an image.
    min_pixels: int | None = None  # Bounds after resizing, of all frames together; None for the checkpoint's.
    max_pixels: int | None = None


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Mapping[str, Any]]  # OpenAI's, except that `content` is a text or a list of texts and pictures.
    tools: Sequence[Mapping[str, Any]] = ()
    variables: Mapping[str, Any] | None = None  # For the chat template.


@dataclass(frozen=True)
class TextJob:
    """`n` continuations of a conversation, a text or token ids, with the seeds `sampling.seed + i`."""

    prompt: Conversation | str | Sequence[int]
    sampling: Sampling = field(default_factory=Sampling)
    n: int = 1
    reasoner: Literal["a16", "native"] | None = None  # None: as the checkpoint's policy says.
    lora_path: str | None = None
    lora_scale: float = 1.0
    timeout: float | None = None
    scored_tokens: Sequence[int] = ()  # With `sampling.logprobs`, these are reported in place of the likeliest.


Job = MediaJob | DecodeJob | StepJob | TextJob


@dataclass(frozen=True)
class Output:
    """One result of any job but a text's."""

    content: Any  # As the job's `output` says. Else uint8 frames [time, height, width, 3].
    sound: np.ndarray | None = None  # [channels, samples], unless it is in the file.
    action: np.ndarray | None = None  # [chunk, width]
    record: dict[str, Any] = field(default_factory=dict)
    trajectory: "Trajectory | None" = None  # With `rollout=True`.
    state: RolloutState | None = None  # Where a step has led.
    seconds: dict[str, float] = field(default_factory=dict, compare=False)  # By stage. A batch shares some.


@dataclass(frozen=True)
class Token:
    id: int
    text: str
    logprob: float | None = None  # The model's own: before penalties, temperature and grammar.
    likeliest: Sequence["Token"] = ()


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: Sequence[Token]
    finish_reason: Literal["stop", "length"]
    completion_tokens: int
    prompt_tokens: int
    cached_tokens: int  # Of the prompt's, those that were not computed again.


@dataclass(frozen=True)
class Progress:
    step: int
    total: int
    label: str = ""  # The precision at which the step ran.


@dataclass(frozen=True)
class TextDelta:
    """What one step added to choice `index`. With `echo`, each choice's first is the prompt."""

    index: int
    text: str
    tokens: Sequence[Token]
    finish_reason: Literal["stop", "length"] | None = None


OnProgress = Callable[[Progress | TextDelta], object]


class JobFuture(Future[list[Any]]):
    """A job's `n` outputs or completions. Unlike most futures, it can be cancelled while it runs."""

    def __init__(self, on_progress: OnProgress | None = None, on_stop: Callable[[], object] = lambda: None) -> None:
        super().__init__()
        self.progress: Progress | None = None
        self.warnings: list[str] = []
        self.is_stopping = False
        self.wrap: Callable[[Any], Any] = lambda output: output  # For an entry point that has its own type.
        self._on_progress, self._on_stop = on_progress, on_stop
        self._has_warned = False

    def result(self, timeout: float | None = None) -> list[Any]:
        """The first call also gives the job's warnings, on the caller's thread."""
        self.exception(timeout)
        if not self._has_warned:
            self._has_warned = True
            for message in self.warnings:
                warn(message)
        return [self.wrap(output) for output in super().result()]

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        self.stop()
        return True

    def stop(self) -> None:
        """As `cancel`, but the future ends only once the engine has let go of the job, with `Cancelled`."""
        self.is_stopping = True
        self._on_stop()

    def report(self, event: Progress | TextDelta) -> None:
        if isinstance(event, Progress):
            self.progress = event
        if self._on_progress is not None:
            self._on_progress(event)

    def end(self, outputs: Sequence[Any] = (), error: Exception | None = None) -> None:
        try:
            if error is None:
                self.set_result(list(outputs))
            else:
                self.set_exception(error)
        except InvalidStateError:  # It was cancelled. This wakes `concurrent.futures.wait`.
            self.set_running_or_notify_cancel()


class Engine(ABC):
    """Any thread may call it."""

    checkpoint: Checkpoint
    _why_stopped: str | None = None

    @abstractmethod
    def submit(self, job: Job, on_progress: OnProgress | None = None) -> JobFuture:
        """Raises `InputError` for a job that can never run, `Overloaded` and `EngineStopped`.

        `on_progress` is called on the engine's thread, and must neither block nor raise.
        """

    def submit_together(self, jobs: Sequence[Job], listeners: Sequence[OnProgress | None]) -> list[JobFuture]:
        """All of them or none, each with its `on_progress`."""
        futures = []
        with ExitStack() as undo:
            for job, on_progress in zip(jobs, listeners, strict=True):
                futures.append(self.submit(job, on_progress))
                undo.callback(futures[-1].cancel)
            undo.pop_all()
        return futures

    @abstractmethod
    def stats(self) -> dict[str, int]:
        """Numbers that add up across engines. Names that end in `_total` only grow."""

    @abstractmethod
    def close(self) -> None:
        """Cancel all jobs, and stop."""

    @property
    def failure(self) -> EngineStopped | None:
        """Why it will run nothing more."""
        return None if self._why_stopped is None else EngineStopped(self._why_stopped)

    def require_running(self) -> None:
        if self.failure is not None:
            raise self.failure

    def run(self, jobs: Sequence[Job], check: Callable[[], object] = lambda: None) -> list[list[Any]]:
        """Wait for room in the queue, and then for all the outputs. If one job fails or `check` raises, all stop."""
        futures: list[JobFuture] = []
        try:
            for job in jobs:
                futures.append(self._submit_when_room(job, check))
            while True:
                check()
                done, running = wait(futures, CHECK_SECONDS, FIRST_EXCEPTION)
                for error in filter(None, (future.exception() for future in done)):
                    raise copy.copy(error)  # In a cycle with this frame, the future's own would keep the jobs alive.
                if not running:
                    return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def _submit_when_room(self, job: Job, check: Callable[[], object]) -> JobFuture:
        deadline = None if job.timeout is None else time.monotonic() + job.timeout
        while True:
            with suppress(Overloaded):
                return self.submit(job)
            time.sleep(CHECK_SECONDS)
            check()
            if deadline is not None:
                left = deadline - time.monotonic()
                if left <= 0:
                    raise TimedOut("The request timed out while it waited for room in the queue.")
                job = replace(job, timeout=left)


def outcome_of(error: Exception | None) -> str:
    """Which of `OUTCOMES` a job had that ended so."""
    if error is None:
        return "finished"
    if isinstance(error, Cancelled):
        return "cancelled"
    return "timed_out" if isinstance(error, TimedOut) else "failed"

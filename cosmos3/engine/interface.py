"""What goes into an engine and what comes out. All of it can be pickled, so an engine may live in another process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np
from PIL import Image

from cosmos3.errors import GenerationError
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.stepping import Move, Past
from cosmos3.request.sampling import Sampling
from cosmos3.request.schema import Request

if TYPE_CHECKING:  # It imports diffusers, which is slow, and a dry run is quick.
    from cosmos3.pipelines.stochastic import Trajectory

Status = Literal["finished", "cancelled", "timed_out", "failed"]


class Overloaded(GenerationError):
    """The queue is full. The same job may succeed later."""


class EngineStopped(GenerationError):
    """The engine will run nothing more. The same job may succeed in another."""


@dataclass(frozen=True)
class MediaJob:
    """`n` videos, images or action chunks, with the seeds `request.seed + i`."""

    request: Request  # It and `inputs` are as `read_inputs` returns them.
    inputs: Inputs = field(default_factory=Inputs)
    n: int = 1
    output: str = ".mp4"  # A file's suffix, "frames", or "latents", which decodes no pictures.
    guardrails: bool = True
    timeout: float | None = None  # In seconds, waiting included.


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


@dataclass(frozen=True)
class StepJob:
    """A step of a rollout. The engine knows no sessions: a history is held for as long as a `Past` refers to it."""

    move: Move
    timeout: float | None = None

    @property
    def request(self) -> Request:
        return self.move.request

    @property
    def n(self) -> int:
        return len(self.move.plans)


Job = MediaJob | TextJob | StepJob


@dataclass(frozen=True)
class Media:
    content: bytes | np.ndarray  # The file, uint8 frames [time, height, width, 3], or the latents.
    sound: np.ndarray | None  # [channels, samples], unless it is in the file.
    action: np.ndarray | None  # [chunk, width]
    record: dict[str, Any]
    trajectory: "Trajectory | None" = None  # With `rollout=True`.


@dataclass(frozen=True)
class Stepped:
    """Where one plan led."""

    frames: np.ndarray  # uint8 [time, height, width, 3]
    past: Past
    record: dict[str, Any]  # Empty for a trial.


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
    id: str
    step: int
    total: int
    label: str = ""  # The precision at which the step ran.


@dataclass(frozen=True)
class Piece:
    """What one step added to choice `index`. With `echo`, each choice's first piece is the prompt."""

    id: str
    index: int
    text: str
    tokens: Sequence[Token]
    finish_reason: Literal["stop", "length"] | None = None


@dataclass(frozen=True)
class Ended:
    """A job's last event. By now it holds nothing in the engine."""

    id: str
    status: Status
    outputs: Sequence[Any] = ()  # `n` of `Media`, `Completion` or `Stepped`, if it finished.
    error: Exception | None = None  # Otherwise an `InputError` or a `GenerationError`.
    warnings: Sequence[str] = ()


Event = Progress | Piece | Ended


class Engine(Protocol):
    """Any thread may call these, but one alone should poll. `Client` does, and hands out the events."""

    def submit(self, id: str, job: Job) -> None:
        """Raises `InputError` for a job that can never run, and `Overloaded`. Else one `Ended` will follow."""

    def cancel(self, id: str) -> None:
        """Does nothing if the job has ended."""

    def poll(self, timeout: float) -> list[Event]:
        """The events since the last call, waiting up to `timeout` seconds for one. Raises if the engine is dead."""

    def stats(self) -> dict[str, int]:
        """Numbers that add up across engines. Names that end in `_total` only grow."""

    def close(self) -> None:
        """Cancel all jobs, and stop."""

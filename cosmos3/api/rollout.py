"""One prompt, run chunk after chunk."""

import copy
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from cosmos3.api import call
from cosmos3.api.guardrail import Guardrail
from cosmos3.api.output import clip_of
from cosmos3.api.run import run, run_moves
from cosmos3.api.session import Session
from cosmos3.engine.interface import Stepped
from cosmos3.errors import InputError, warn
from cosmos3.media.atomic import atomic, check_writable
from cosmos3.media.pixels import Frame, to_bytes
from cosmos3.media.write import check_format, encode
from cosmos3.model.interrupt import interrupt_when
from cosmos3.model.lora import Lora
from cosmos3.model.reasoner import PromptKV, Reasoner
from cosmos3.pipelines import droid
from cosmos3.pipelines.canvas import keeping_size
from cosmos3.pipelines.inputs import Inputs, frames_needed, read_inputs
from cosmos3.pipelines.loop import Result
from cosmos3.pipelines.stepping import Move
from cosmos3.quant.precision import Precision
from cosmos3.request.resolve import resolve
from cosmos3.request.rules.scene import CLEAN_FRAMES
from cosmos3.request.schema import Request
from cosmos3.request.sources import ConfigSource, parse_source, stack
from cosmos3.runtime.model import Model


class LatestPrompts:
    """A `PromptReader` for one rollout, whose precision and adapter are the same for every chunk."""

    def __init__(self, reasoner: Reasoner) -> None:
        self._reasoner = reasoner
        self._read: tuple[Sequence[Sequence[int]], list[PromptKV]] = ((), [])

    def __call__(self, prompts: Sequence[Sequence[int]], precision: Precision, lora: Lora | None) -> list[PromptKV]:
        if prompts != (read := self._read)[0]:
            self._read = read = prompts, self._reasoner.read(prompts, precision, lora)
        return read[1]


class Rollout(Session):
    """Make one with `Cosmos3Pipeline.rollout`. Chunk i takes seed + i, and the reasoner reads the prompt only once."""

    def __init__(self, model: Model, guardrail: Guardrail, given: ConfigSource, image: Any = None) -> None:
        super().__init__(model.checkpoint, given, image)
        self._model, self._guardrail = model, guardrail
        self._count = 0  # Chunks of `act` and `frames`.
        self._read_prompts = LatestPrompts(model.reasoner)
        self._undecoded: Iterator[Any] = iter(())
        self._predicted: list[Image.Image] = []

    def reset(self, image: Any = None, *, prompt: str | None = None, seed: int | None = None) -> np.ndarray:
        frame = super().reset(image, prompt=prompt, seed=seed)
        self._count, self._undecoded, self._predicted = 0, iter(()), []
        return frame

    def fork(self) -> Self:
        forked = super().fork()
        forked._read_prompts = copy.copy(self._read_prompts)
        forked._undecoded, forked._predicted = iter(()), []
        return forked

    def close(self) -> None:
        super().close()
        self._read_prompts, self._undecoded = LatestPrompts(self._model.reasoner), iter(())

    def act(self, observation: Any, state: Any = None) -> np.ndarray:
        """The next `[chunk, width]` actions, for an image and perhaps the robot's state, or for a DROID observation."""
        if not isinstance(observation, Mapping):
            rows = None if state is None else np.atleast_2d(state)
            result = self._run_chunk(*self._resolve({"mode": "policy", "action_state": rows}, observation, None))
            assert result.action is not None
            return result.action.numpy()
        if state is not None:
            raise InputError(f"{call.SOURCE}: state is given, but a DROID observation holds its own. Remove it.")
        request, inputs = droid.observe(observation, self._model.checkpoint, self._next({}))
        result = self._run_chunk(request, inputs)
        assert result.action is not None
        return droid.actions(request, result.action)

    def predicted_video(self) -> list[Image.Image]:
        """What the model expects its latest actions to bring about. Nothing is decoded until this is called."""
        self._predicted += [Image.fromarray(frame) for part in self._undecoded for frame in to_bytes(part)]
        return list(self._predicted)

    def frames(self, chunks: int | Iterable[Any], image: Any = None) -> Iterator[Image.Image]:
        """A long clip, made as it is read. `chunks` is their number, or the actions of each, for forward dynamics."""
        image = self._image if image is None else image
        if self._checkpoint.profile.causal:
            yield from self._stepped_frames(chunks, image)
            return
        tail: deque[Frame] = deque(maxlen=self._tail_length(chunks))
        for actions in [None] * chunks if isinstance(chunks, int) else chunks:
            fields = {} if actions is None else {"mode": "forward_dynamics", "actions": actions}
            if tail:
                request, inputs = self._resolve(fields | {"fps": self.record["fps"]}, None, list(tail))
                if actions is not None:
                    request = request.model_copy(update={name: self.record[name] for name in ("height", "width")})
                    request = keeping_size(request, self._checkpoint.profile.pixels_per_latent)
            else:
                request, inputs = self._resolve(fields, image, None, without=CLEAN_FRAMES)
            repeated = len(tail)
            made = (frame for part in self._run_chunk(request, inputs).frames for frame in to_bytes(part))
            for index, frame in enumerate(made):
                if index >= repeated:
                    tail.append(frame)
                    yield Image.fromarray(frame)

    def save(
        self, path: str | os.PathLike[str], chunks: int | Iterable[Any], image: Any = None, *, overwrite: bool = False
    ) -> Path:
        """Write `frames(chunks, image)` to an MP4 while they are made."""
        check_writable(path := Path(path), overwrite, "overwrite=True")
        check_format(path, num_frames=2, has_sound=False)
        frames = (np.asarray(frame)[None] for frame in self.frames(chunks, image))
        if (first := next(frames, None)) is None:  # Also fills in the record, which holds the rate.
            raise InputError(f"{call.SOURCE}: chunks is empty. Ask for one or more.")
        with atomic(path) as scratch, scratch.open("wb") as file:
            encode(clip_of(chain([first], frames), None, self.record), file, path.suffix)
        return path

    def _stepped_frames(self, chunks: int | Iterable[Any], image: Any) -> Iterator[Image.Image]:
        """A causal checkpoint goes on from its history, and not from the last frame."""
        if isinstance(chunks, int):
            name = self._checkpoint.profile.name
            raise InputError(f"{call.SOURCE}: {name} is causal. Give actions as chunks, or call it with num_frames.")
        with self.fork() as episode:
            frames, self.record = episode.reset(image)[None], episode.record
            yield Image.fromarray(frames[0])
            for actions in chunks:
                frames, self.record = episode.step(actions), episode.record
                yield from map(Image.fromarray, frames)
            if waiting := len(episode._current().pending):
                warn(f"{call.SOURCE}: the last {waiting} rows do not fill a chunk, so they made no frames.")

    def _tail_length(self, chunks: int | Iterable[Any]) -> int:
        """How many of a chunk's last frames the next one starts from."""
        if not isinstance(chunks, int):
            return 1
        given = self._next({})
        request = resolve(given, "python", self._model.checkpoint.profile, "video")
        if request.condition_frame_indexes_vision != tuple(range(len(request.condition_frame_indexes_vision))):
            raise given.error(CLEAN_FRAMES, "must be the first latent frames in a long clip. Use [0] or [0, 1].")
        return frames_needed(request)

    def _next(self, fields: dict[str, Any]) -> ConfigSource:
        own = parse_source({"seed": self._given.fields["seed"] + self._count} | fields, call.SOURCE)
        return stack([self._given, own], call.SOURCE)

    def _resolve(self, fields: dict[str, Any], image: Any, video: Any, without: str = "") -> tuple[Request, Inputs]:
        kind, frames = call.take_media(fields, image, video)
        given = self._next(fields)
        given.fields.pop(without, None)
        request = resolve(given, "python", self._model.checkpoint.profile, kind)
        return read_inputs(request, self._model.checkpoint, Inputs(frames=frames))

    @classmethod
    def _run(cls, sessions: Sequence[Self], moves: Sequence[Move]) -> list[Sequence[Stepped]]:
        def check() -> bool:
            for session in sessions:
                session._require_open()
            return False

        with interrupt_when(check):
            readers = [session._read_prompts for session in sessions]
            return run_moves(sessions[0]._model, moves, sessions[0]._guardrail, readers)

    def _run_chunk(self, request: Request, inputs: Inputs) -> Result:
        self._require_open()
        if request.prompt != self.record.get("prompt"):
            self._guardrail.screen([request])
        options = {"disable": True}
        result, self.record = run(self._model, request, inputs, self._guardrail, options, None, self._read_prompts)
        self._count += 1
        self._undecoded, self._predicted = result.frames, []
        return result

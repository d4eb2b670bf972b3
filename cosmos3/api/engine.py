"""The Python entry point to the engine, and what the engine needs from this layer: guardrails, records and files."""

import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

from cosmos3.api import call
from cosmos3.api.guardrail import Guardrail
from cosmos3.api.loader import Loader
from cosmos3.api.output import clip_of
from cosmos3.api.run import conclude, conclude_steps, screen_move
from cosmos3.api.session import Session
from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.weights import Weights
from cosmos3.engine.cache import bytes_per_token
from cosmos3.engine.client import Client
from cosmos3.engine.interface import (
    Completion,
    Conversation,
    Engine,
    Media,
    MediaJob,
    Picture,
    StepJob,
    Stepped,
    TextJob,
)
from cosmos3.engine.local import Capacity, LocalEngine
from cosmos3.engine.pool import BLOCK_TOKENS
from cosmos3.errors import GenerationError, InputError, suggest
from cosmos3.media.pixels import to_bytes
from cosmos3.media.write import SUFFIXES, Clip, check_format, encode
from cosmos3.pipelines import loop
from cosmos3.pipelines.inputs import Inputs, read_inputs
from cosmos3.pipelines.stepping import Continuation, Move
from cosmos3.request.resolve import resolve
from cosmos3.request.sampling import parse_sampling
from cosmos3.request.sources import ConfigSource, parse_source
from cosmos3.runtime.model import Model
from cosmos3.runtime.placement import Placement

CACHE_TOKENS, CACHE_SHARE = 32_768, 0.1  # The default cache: this many tokens, or this share of the memory if less.
ARRAYS = ("frames", "latents")


def start_engine(
    loader: Loader,
    seed: int | None = None,
    weights: Weights | None = None,
    delivery: "type[GuardedDelivery] | None" = None,
) -> LocalEngine:
    """The cache's memory is set aside first, and requests are planned within the rest."""
    checkpoint, placement, capacity, guardrail = loader.checkpoint, loader.placement, loader.capacity, loader.guardrail
    placement.require_present()
    budget, per_token = placement.budget() or 0, bytes_per_token(checkpoint.model, placement.dtype)
    if (tokens := capacity.cache_tokens) is None:
        tokens = min(CACHE_TOKENS, int(CACHE_SHARE * budget / per_token))
    if not BLOCK_TOKENS <= tokens < budget / per_token:
        raise InputError(f"cache_tokens is {tokens}, but must be from {BLOCK_TOKENS} to {budget // per_token} here.")
    if not capacity.exclusive_media:  # Else it gives way to each clip.
        placement = replace(placement, max_memory=budget - tokens * per_token)
    model, capacity = Model(checkpoint, placement, weights), replace(capacity, cache_tokens=tokens)
    return LocalEngine(model, (delivery or GuardedDelivery)(model, guardrail), capacity, seed)


@dataclass
class GuardedDelivery:
    model: Model
    guardrail: Guardrail

    def screen(self, job: MediaJob) -> None:
        if job.output not in (*ARRAYS, *SUFFIXES):
            raise InputError(f"output is {job.output!r}. {suggest(job.output, (*ARRAYS, *SUFFIXES))}")
        if job.output in SUFFIXES:
            check_format(Path(f"output{job.output}"), job.request.num_frames, job.request.enable_sound)
        if job.guardrails:
            self.guardrail.check_prompt(job.request)

    def deliver(self, job: MediaJob, state: loop.State, is_unwanted: Callable[[], bool]) -> Media:
        result, record = conclude(self.model, state, self.guardrail if job.guardrails else Guardrail())
        action = None if result.action is None else result.action.numpy()

        def chunks() -> Iterator[np.ndarray]:
            for frames in result.frames:
                if is_unwanted():
                    raise GenerationError("The decoding was stopped.")
                yield to_bytes(frames)

        if job.output in ARRAYS:
            content = result.latents.cpu().numpy() if job.output == "latents" else np.concatenate(list(chunks()))
            sound = None if result.sound is None else result.sound.float().cpu().numpy()
            return Media(content, sound, action, record, result.trajectory)
        file = self.encode(clip_of(chunks(), result.sound, record), job.output)
        return Media(file, None, action, record, result.trajectory)

    def screen_move(self, move: Move) -> None:
        screen_move(move, self.guardrail)

    def deliver_steps(self, continuations: Sequence[Continuation]) -> list[Stepped]:
        return conclude_steps(self.model, continuations, self.guardrail)

    def encode(self, clip: Clip, suffix: str) -> Any:
        encode(clip, file := io.BytesIO(), suffix)
        return file.getvalue()


class EngineSession(Session):
    """Its steps block, and wait for room in the queue. Those of sessions on other threads share their passes."""

    def __init__(
        self, client: Client, checkpoint: Checkpoint, given: ConfigSource, image: Any, timeout: float | None = None
    ) -> None:
        super().__init__(checkpoint, given, image)
        self._client, self._timeout = client, timeout
        if image is not None or checkpoint.profile.causal:
            self._current()

    @classmethod
    def _run(cls, sessions: Sequence[Self], moves: Sequence[Move]) -> list[Sequence[Stepped]]:
        jobs = [StepJob(move, session._timeout) for session, move in zip(sessions, moves, strict=True)]
        return sessions[0]._client.run(jobs, lambda: [session._require_open() for session in sessions])


class Cosmos3Engine:
    """Runs many requests at once on one model. Calls return futures at once; cancelling one stops its work."""

    def __init__(self, engine: Engine, checkpoint: Checkpoint) -> None:
        self._client, self._checkpoint = Client(engine), checkpoint

    @classmethod
    def from_pretrained(
        cls,
        path_or_hub_name: str | os.PathLike[str] | None = None,
        *,
        revision: str | None = None,
        device: str | int | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        max_memory: str | int | None = None,
        enable_safety_checker: bool | None = None,
        max_queue: int = Capacity.max_queue,
        cache_tokens: int | None = None,
    ) -> Self:
        placement = Placement.choose(device, dtype, max_memory)
        capacity = Capacity(max_queue=max_queue, cache_tokens=cache_tokens)
        loader = Loader.open(path_or_hub_name, revision, placement, enable_safety_checker, capacity)
        return cls(start_engine(loader), loader.checkpoint)

    def generate(
        self,
        prompt: str,
        *,
        image: Any = None,
        video: Any = None,
        n: int = 1,
        output: str = "frames",
        timeout: float | None = None,
        **fields: Any,
    ) -> Future[Sequence[Media]]:
        """Takes the fields of docs/requests.md, with the pipeline's defaults. `output` may be a file's suffix."""
        kind, frames = call.take_media(fields, image, video)
        given = parse_source(fields | {"prompt": prompt}, call.SOURCE)
        if "num_outputs" in given.fields:
            raise given.error("num_outputs", "belongs to sample files. Use n.")
        request = resolve(given, "python", self._checkpoint.profile, kind)
        request, inputs = read_inputs(request, self._checkpoint, Inputs(frames=frames))
        return self._client.start(MediaJob(request, inputs, n, output, timeout=timeout))

    def chat(
        self, messages: str | Sequence[Mapping[str, Any]], *, n: int = 1, timeout: float | None = None, **sampling: Any
    ) -> Future[Sequence[Completion]]:
        """A message's `content` is a text, or a list of texts and PIL images."""
        given = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        turns: list[dict[str, Any]] = [dict(turn) for turn in given]
        for turn in turns:
            if isinstance(parts := turn.get("content"), list):
                turn["content"] = [Picture([part]) if isinstance(part, Image.Image) else part for part in parts]
        job = TextJob(Conversation(turns), parse_sampling(sampling, call.SOURCE), n, timeout=timeout)
        return self._client.start(job)

    def rollout(
        self,
        prompt: str | None = None,
        *,
        image: Any = None,
        seed: int | None = None,
        timeout: float | None = None,
        **fields: Any,
    ) -> Session:
        """Step a world, as with the pipeline's `rollout`. `timeout` bounds each step, waiting included."""
        given = call.rollout_source(prompt, seed, fields)
        return EngineSession(self._client, self._checkpoint, given, image, timeout)

    def stats(self) -> dict[str, int]:
        return self._client.engine.stats()

    def close(self) -> None:
        """Cancel what still runs, and stop."""
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

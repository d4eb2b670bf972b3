"""From a request's fields to its media: resolved, held to the limits, upsampled if asked, and run."""

import asyncio
import math
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from fastapi import Request as HttpRequest
from PIL import Image

from cosmos3.engine.interface import Job, MediaJob, Output, Overloaded, Progress, TextJob
from cosmos3.engine.text.upsample import caption_job, take_upsampling, with_caption
from cosmos3.errors import collect_warnings, warn
from cosmos3.media.read import read_image, read_video
from cosmos3.pipelines.inputs import Inputs, frames_needed, read_inputs
from cosmos3.pipelines.rates import settle_rate
from cosmos3.request.resolve import ModelProfile, resolve
from cosmos3.request.schema import ACTION_MODES, Request
from cosmos3.request.sources import ConfigSource, media_kind, parse_source, stack
from cosmos3.request.types import MAX_FRAMES
from cosmos3.serve.errors import RETRY_SECONDS, SOURCE, ApiError, bad
from cosmos3.serve.fields import translate
from cosmos3.serve.media import Uploads
from cosmos3.serve.service import Run, Service
from cosmos3.serve.settings import Limits

ROOM_SECONDS, ROOM_BYTES = 600, 2**24
LENGTH_AND_SIZE = ("num_frames", "height", "width")
# The defaults that have changed since their version 1, which stored jobs may have: for all modes, and for actions.
FIRST_DEFAULTS = {"prompt_format": "framework", "negative_metadata_mode": "none"}
FIRST_ACTION_DEFAULTS = {"image_size": "256", "action_canvas": "tier"}


@dataclass
class Rendering:
    service: Service
    uploads: Uploads
    job: MediaJob
    caption: TextJob | None  # Runs first, and rewrites the prompt.
    warnings: list[str]
    wants_guardrails: bool = False
    http: HttpRequest | None = None
    run: Run | None = None

    async def place(self, job: Job | None = None, patiently: bool = False) -> None:
        """Raises what the engine refuses. Work that was accepted before waits `patiently` for room in the queue."""
        while True:
            self.run = Run(self.service, self.http)
            try:
                return await self.run.place([job or self.caption or self.job])
            except Overloaded:
                if not patiently:
                    raise
            await asyncio.sleep(RETRY_SECONDS / 10)

    async def finish(self, on_progress: Callable[[Progress], None] | None = None) -> list[Output]:
        assert self.run is not None
        if self.caption is not None:
            started = time.monotonic()
            self.job = with_caption(self.job, *await self.run.finish())
            if self.job.timeout is not None:  # The two jobs share it.
                self.job = replace(self.job, timeout=self.job.timeout - (time.monotonic() - started))
            await self.place(self.job, patiently=True)
        with self.uploads.hidden(self.warnings):
            outputs = await self._outputs(on_progress)
            self.warnings += self.run.warnings
        if self.wants_guardrails and not outputs[0].record["run"]["guardrails"]:
            self.warnings.append("guardrails has no effect: this server runs without them.")
        return outputs

    async def _outputs(self, on_progress: Callable[[Progress], None] | None) -> list[Output]:
        """An MP4 is encoded in the temporary folder. If that was full, a job runs once more when there is room."""
        assert self.run is not None
        try:
            return await self.run.finish(on_progress)
        except ApiError as error:
            if error.status != 507 or self.job.timeout is not None or not await _room_returns():
                raise
        await self.place(self.job, patiently=True)
        return await self.run.finish(on_progress)

    def cancel(self) -> None:
        if self.run is not None:
            self.run.cancel()


async def _room_returns() -> bool:
    for _ in range(ROOM_SECONDS):
        with suppress(OSError), tempfile.TemporaryFile() as file:
            file.write(bytes(ROOM_BYTES))
            file.flush()
            return True
        await asyncio.sleep(1)
    return False


async def receive(
    service: Service, sent: Mapping[str, Any], uploads: Uploads, warnings: list[str], **options: Any
) -> tuple[dict[str, Any], Rendering]:
    """The fields as a job stores them, and what they come to."""
    with collect_warnings(warnings):
        fields = {"model": service.settings.name} | await asyncio.to_thread(translate, sent, uploads)
    return fields, await asyncio.to_thread(plan, service, fields, uploads, warnings, **options)


def plan(
    service: Service,
    given: Mapping[str, Any],
    uploads: Uploads,
    warnings: list[str],
    first_defaults: bool = False,
    **options: Any,
) -> Rendering:
    """`given` is as `translate` returns it, and `options` are the job's. It reads media, so it blocks."""
    fields = dict(given)
    with uploads.hidden(warnings), collect_warnings(warnings):
        upsampling, guardrails = take_upsampling(fields, SOURCE), fields.pop("guardrails", None)
        if guardrails not in (None, True, False):
            raise bad("guardrails", "must be true or false.")
        lora = fields.pop("lora", None)
        fields = service.choose_adapter(fields.pop("model", None), lora) | fields
        if "lora_scale" in given and "scale" in (lora or {}):
            raise bad("lora", "has a scale, and lora_scale is given too. Keep one.")
        seconds, sound_seconds = (_duration(fields, name) for name in ("seconds", "sound_duration"))
        config = stack(
            [service.settings.defaults, parse_source(fields | {"name": SOURCE}, SOURCE, uploads.folder)], SOURCE
        )
        profile, is_action = service.checkpoint.profile, config.fields.get("mode") in ACTION_MODES
        if seconds is not None and "num_frames" not in fields:
            config = _with_frames(config, max(round(seconds * _rate(config, profile)), 1))
        if is_action:  # The server's own length and size are for clips.
            config = _without(config, [name for name in LENGTH_AND_SIZE if config.sources.get(name) != SOURCE])
        if first_defaults:
            then = ConfigSource("the defaults", FIRST_DEFAULTS | (FIRST_ACTION_DEFAULTS if is_action else {}))
            profile = replace(profile, defaults=stack([then, profile.defaults], profile.defaults.source))
            if is_action and config.fields["mode"] != "inverse_dynamics":
                config = _without(config, ["num_frames"])  # It did not set the chunk.
        request, inputs = _resolve(service, profile, config, is_sized={"width", "height"} <= fields.keys())
        if sound_seconds is not None and abs(sound_seconds * request.fps - request.num_frames) > 1:
            warn("sound_duration has no effect: the sound is as long as the video.")
        job = MediaJob(request, inputs, guardrails=guardrails is not False, **options)
        caption = None if upsampling is None else caption_job(job, upsampling)
    return Rendering(service, uploads, job, caption, warnings, wants_guardrails=guardrails is True)


def check_limits(request: Request, limits: Limits) -> None:
    repeated = (request.num_chunks - 1) * (request.num_conditional_frames or 0)
    for param, value, limit, unit in (
        ("size", (request.height or 0) * (request.width or 0), limits.pixels, "pixels"),
        ("num_frames", request.num_frames, limits.frames, "frames"),
        ("num_video_frames_per_chunk", request.chunk_frames, limits.frames, "frames"),
        ("num_conditional_frames", repeated, limits.frames, "repeated frames"),
        ("fps", request.num_frames / request.fps, limits.frames, "seconds"),  # Sound costs by the second.
        ("num_inference_steps", request.num_inference_steps, limits.steps, "steps"),
    ):
        if value > limit:
            raise bad(param, f"asks for {value:,} {unit}, but this server's limit is {limit:,}.")


def _rate(config: ConfigSource, profile: ModelProfile) -> float:
    """The clip's, which its mode or an input video may set. The request itself will give the warnings."""
    with collect_warnings([]):
        return settle_rate(resolve(_with_frames(config, MAX_FRAMES), "http", profile), profile).fps


def _with_frames(config: ConfigSource, count: int) -> ConfigSource:
    return stack([config, parse_source({"num_frames": count}, SOURCE)], SOURCE)


def _without(config: ConfigSource, names: list[str]) -> ConfigSource:
    return replace(config, fields={name: value for name, value in config.fields.items() if name not in names})


def _resolve(service: Service, profile: ModelProfile, config: ConfigSource, is_sized: bool) -> tuple[Request, Inputs]:
    limits, path, inputs, in_memory = service.settings.limits, config.fields.get("vision_path"), Inputs(), None
    if is_sized and path is not None and media_kind(path) == "image":  # vLLM-Omni stretches it to the size.
        size = (config.fields["width"], config.fields["height"])
        inputs, in_memory = Inputs(frames=[read_image(path).resize(size, Image.Resampling.LANCZOS)]), "image"
        config = _without(config, ["vision_path"])
    request = resolve(config, "http", profile, in_memory)
    if not request.hints:  # Transfer's length is its control video's, and it is read a frame at a time.
        check_limits(request, limits)
    if path is not None and media_kind(path) == "video" and not request.hints:
        pixels = frames_needed(request) * math.prod(read_video(path, 1)[0].size)
        if pixels > limits.input_pixels:
            raise bad("input_reference", f"takes {pixels:,} pixels, but the limit is {limits.input_pixels:,}.")
    request, inputs = read_inputs(request, service.checkpoint, inputs)
    check_limits(request, limits)  # Some modes take their size from the media.
    return request, inputs


def _duration(fields: dict[str, Any], name: str) -> float | None:
    if (value := fields.pop(name, None)) is None:
        return None
    try:
        if 0 < (seconds := float(value)) < 1e6:
            return seconds
    except (TypeError, ValueError, OverflowError):
        pass
    raise bad(name, f"is {value!r:.80}, but must be a positive number.")

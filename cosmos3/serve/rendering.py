"""From a request's fields to its media: resolved, held to the limits, upsampled if asked, and run."""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cosmos3.engine.interface import MediaJob, Output, Overloaded, Progress, TextJob
from cosmos3.engine.text.upsample import caption_job, take_upsampling, with_caption
from cosmos3.errors import collect_warnings, warn
from cosmos3.media.read import read_video
from cosmos3.pipelines.inputs import Inputs, frames_needed, settle_rate
from cosmos3.pipelines.resolve import read_inputs, resolve
from cosmos3.request.embodiments import embodiment_of
from cosmos3.request.locations import media_kind
from cosmos3.request.migrations import first_server_defaults
from cosmos3.request.profile import ModelProfile
from cosmos3.request.schema import ACTION_MODES, Request
from cosmos3.request.sources import ConfigSource, parse_source, stack
from cosmos3.request.types import MAX_FRAMES
from cosmos3.serve.errors import RETRY_SECONDS, SOURCE, bad
from cosmos3.serve.fields import Uploads, temporary_uploads, translate
from cosmos3.serve.service import Limits, Service, Submission

LENGTH_AND_SIZE = ("num_frames", "height", "width")
SCHEDULE_FIELDS = ("first_steps", "last_steps", "reasoner")


@dataclass
class Rendering:
    service: Service
    uploads: Uploads
    fields: Mapping[str, Any]  # As `translate` returns them, and as a job stores them.
    job: MediaJob
    caption: TextJob | None  # Runs first, and rewrites the prompt.
    _submission: Submission | None = None

    async def start(self, patiently: bool = False) -> Submission:
        """Raises what the engine refuses. Work that was accepted before waits `patiently` for room in the queue."""
        while True:
            self._submission = Submission(self.service.engine)
            try:
                await self._submission.start([self.caption or self.job])
                return self._submission
            except Overloaded:
                if not patiently:
                    raise
            await asyncio.sleep(RETRY_SECONDS / 10)

    async def outputs(self, on_progress: Callable[[Progress], None] = lambda progress: None) -> list[Output]:
        """Starts it, if nobody has."""
        submission = self._submission or await self.start()
        if self.caption is not None:
            started = time.monotonic()
            [completion] = await submission.outputs()
            self.job = with_caption(self.job, completion)
            self.caption = None
            if self.job.timeout is not None:  # The two jobs share it.
                self.job = replace(self.job, timeout=self.job.timeout - (time.monotonic() - started))
            submission = await self.start(patiently=True)
        with self.uploads.hidden():
            outputs = await submission.outputs(on_progress)
        if self.fields.get("guardrails") is True and not outputs[0].record["run"]["guardrails"]:
            warn("guardrails has no effect: this server runs without them.")
        return outputs

    def cancel(self) -> None:
        if self._submission is not None:
            self._submission.cancel()


async def render(service: Service, sent: Mapping[str, Any], n: int = 1, encoded: bool = False) -> list[Output]:
    """For a host. The contents are frames, or if `encoded` an MP4 or one frame's PNG."""
    with temporary_uploads(service.settings) as uploads:
        rendering = await read_request(service, sent, uploads.folder, n=service.check_n(n), output="frames")
        if encoded:
            rendering.job = replace(rendering.job, output=".png" if rendering.job.request.num_frames == 1 else ".mp4")
        return await rendering.outputs()


async def read_request(service: Service, sent: Mapping[str, Any], folder: Path, **options: Any) -> Rendering:
    """`sent` holds the fields of /v1/videos, and `options` those of the engine's job. Its files go into `folder`."""
    uploads = Uploads(service.settings, folder)
    fields = await asyncio.to_thread(translate, sent, uploads)
    return await asyncio.to_thread(read_fields, service, {"model": service.settings.name} | fields, uploads, **options)


def read_fields(
    service: Service, given: Mapping[str, Any], uploads: Uploads, first_defaults: bool = False, **options: Any
) -> Rendering:
    """`given` is as `translate` returns it. It reads media, so it blocks."""
    fields = dict(given)
    profile = service.engine.checkpoint.profile
    with uploads.hidden():
        upsampling = take_upsampling(fields, SOURCE)
        guardrails = fields.pop("guardrails", None)
        if guardrails not in (None, True, False):
            raise bad("guardrails", "must be true or false.")
        seconds = _take_duration(fields, "seconds")
        sound_seconds = _take_duration(fields, "sound_duration")
        config = stack([service.settings.defaults, parse_fields(service, fields, uploads)], SOURCE)
        if seconds is not None and "num_frames" not in fields:
            config = _with_frames(config, max(round(seconds * _rate(config, profile)), 1))
        is_action = config.fields.get("mode") in ACTION_MODES
        if is_action:  # The server's own length and size are for clips.
            config = without(config, [name for name in LENGTH_AND_SIZE if config.sources.get(name) != SOURCE])
        if first_defaults:
            then = ConfigSource("the defaults", first_server_defaults(is_action))
            profile = replace(profile, defaults=stack([then, profile.defaults], profile.defaults.source))
            if is_action and config.fields["mode"] != "inverse_dynamics":
                config = without(config, ["num_frames"])  # It did not set the chunk.
        request, inputs = _resolve(service, profile, config, is_sized={"width", "height"} <= fields.keys())
        if sound_seconds is not None and abs(sound_seconds * request.fps - request.num_frames) > 1:
            warn("sound_duration has no effect: the sound is as long as the video.")
        job = MediaJob(request, inputs, guardrails=guardrails is not False, **options)
        caption = None if upsampling is None else caption_job(job, upsampling)
    return Rendering(service, uploads, given, job, caption)


def parse_fields(service: Service, given: Mapping[str, Any], uploads: Uploads) -> ConfigSource:
    """Request fields, with an adapter that is chosen by its name."""
    fields = dict(given)
    lora = fields.pop("lora", None)
    adapter = service.choose_adapter(fields.pop("model", None), lora)
    if "lora_scale" in fields and "scale" in (lora or {}):
        raise bad("lora", "has a scale, and lora_scale is given too. Keep one.")
    return parse_source(adapter | fields | {"name": SOURCE}, SOURCE, uploads.folder)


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


def describe_settings(request: Request) -> dict[str, Any]:
    """Dense weights have no schedule, and a tuned policy has no first and last steps."""
    schedule = request.policy and {name: getattr(request.policy, name, None) for name in SCHEDULE_FIELDS}
    return {
        "size": f"{request.width}x{request.height}",
        "num_inference_steps": request.num_inference_steps,
        "pass_budget": request.pass_budget,
        **({"cosmos3_mixed_precision": schedule} if schedule else {}),
    }


def describe_action(output: Output) -> dict[str, Any]:
    """In vLLM-Omni's words."""
    record = output.record
    embodiment = embodiment_of(record["domain_name"], record["domain_id"])
    return {"raw_action_dim": record["raw_action_dim"], "action_mode": record["mode"], "domain_id": embodiment.domain}


def revised_prompt(output: Output) -> str | None:
    return output.record["prompt"] if "prompt_before_upsampling" in output.record["extra"] else None


def _rate(config: ConfigSource, profile: ModelProfile) -> float:
    """The clip's, which its mode or an input video may set. The request itself will give the warnings."""
    with collect_warnings([]):
        return settle_rate(resolve(_with_frames(config, MAX_FRAMES), "http", profile), profile).fps


def _with_frames(config: ConfigSource, count: int) -> ConfigSource:
    return stack([config, parse_source({"num_frames": count}, SOURCE)], SOURCE)


def without(config: ConfigSource, names: Collection[str]) -> ConfigSource:
    return replace(config, fields={name: value for name, value in config.fields.items() if name not in names})


def _resolve(service: Service, profile: ModelProfile, config: ConfigSource, is_sized: bool) -> tuple[Request, Inputs]:
    limits = service.settings.limits
    path = config.fields.get("vision_path")
    if not is_sized:  # No image is stretched to the server's own size.
        config = stack([parse_source({"image_fit": "crop"}, SOURCE), config], SOURCE)
    request = resolve(config, "http", profile)
    if not request.hints:  # Transfer's length is its control video's, and it is read a frame at a time.
        check_limits(request, limits)
    if path is not None and media_kind(path) == "video" and not request.hints:
        pixels = frames_needed(request) * math.prod(read_video(path, 1)[0].size)
        if pixels > limits.input_pixels:
            raise bad("input_reference", f"takes {pixels:,} pixels, but the limit is {limits.input_pixels:,}.")
    request, inputs = read_inputs(request, service.engine.checkpoint)
    check_limits(request, limits)  # Some modes take their size from the media.
    return request, inputs


def _take_duration(fields: dict[str, Any], name: str) -> float | None:
    value = fields.pop(name, None)
    if value is None:
        return None
    with suppress(TypeError, ValueError, OverflowError):
        if 0 < float(value) < 1e6:
            return float(value)
    raise bad(name, f"is {value!r:.80}, but must be a positive number.")

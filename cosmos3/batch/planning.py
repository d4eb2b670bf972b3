"""What a sample will be, worked out without weights."""

import functools
import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cosmos3.batch.samples import Overrides, Resolver
from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.lora import lora_digests, lora_file
from cosmos3.checkpoint.source import NEGATIVE_PROMPT_FILE, has_same_weights
from cosmos3.engine.interface import Conversation, Picture, TextJob
from cosmos3.engine.record import make_record
from cosmos3.engine.text.language import VIDEO_FPS, sample_video
from cosmos3.engine.text.upsample import take_upsampling
from cosmos3.errors import InputError, warn
from cosmos3.media.lerobot import ACTION, open_episode
from cosmos3.media.read import episode_digest, read_image
from cosmos3.pipelines.memory import plan_memory
from cosmos3.pipelines.precision import PrecisionSchedule
from cosmos3.pipelines.resolve import read_inputs
from cosmos3.pipelines.skipping import planned_passes
from cosmos3.quant.tuned import write_policy
from cosmos3.request.files import Sample
from cosmos3.request.locations import digest, episode_path, is_episode, local_file, media_kind
from cosmos3.request.migrations import FORMAT_VERSION
from cosmos3.request.schema import Request
from cosmos3.request.sources import ConfigSource
from cosmos3.request.text import (
    DEFAULT_MAX_TOKENS,
    REASONER,
    TEXT_FIELDS,
    UPSAMPLING,
    Sampling,
    parse_sampling,
    reasoning_of,
    without_reasoning,
)
from cosmos3.runtime.placement import Placement

LORA_CONFIG = "lora_config"  # Among the digests of the inputs.
TEXT_FILES = {"prompt_path": "prompt", "negative_prompt_file": "negative_prompt"}
OWN_NEGATIVE = {"negative_prompt", "negative_prompt_file", "defaults_file"}  # Each replaces the default one.
MEDIA_IGNORES = {"name", "seed", "prompt", "negative_prompt", "extra", "policy"}
# A question is a sample whose mode is `reasoner`. It shares some fields with a `Request`, and has others.
QUESTION_DEFAULTS = {"max_new_tokens": DEFAULT_MAX_TOKENS, "do_sample": False, "video_fps": VIDEO_FPS}
SHARED_FIELDS = ("name", "prompt", "seed", "lora_path", "lora_scale", "extra")
RESOLVED_FIELDS = (*SHARED_FIELDS, "prompt_path", "num_outputs", "policy")
NO_VIDEO = dict.fromkeys(("num_frames", "height", "width", "fps", "num_inference_steps", "guidance_scale"))


@dataclass(frozen=True)
class PlannedSample:
    request: Request  # Before its media is read.
    record: dict[str, Any]  # The one that it is expected to leave.
    from_media: frozenset[str] = frozenset()  # The fields that its media decide.
    question: TextJob | None = None  # Without its picture.
    upsampling: Sampling | None = None
    is_complete: bool = True  # A dry run leaves out what needs the reasoner, or a file that is not here.

    @property
    def name(self) -> str:
        return self.request.name

    @property
    def is_text(self) -> bool:
        return self.question is not None

    def read_question(self) -> TextJob:
        assert self.question is not None
        content: list[Picture | str] = [self.request.prompt]
        if self.request.vision_path is not None:
            content.insert(0, picture_at(self.request.vision_path, self.record["video_fps"]))
        return replace(self.question, prompt=Conversation([{"role": "user", "content": content}]))


class Planner:
    """Checks requests' media and memory. What many of them share is read once."""

    def __init__(self, checkpoint: Checkpoint, placement: Placement, dry_run: bool) -> None:
        self.checkpoint, self.placement, self.dry_run = checkpoint, placement, dry_run
        self._digest = functools.cache(digest)
        self._shared: dict[str, tuple[dict[str, Any], list[int]]] = {}

    def request(self, request: Request, source: str) -> PlannedSample:
        try:
            return self._plan(request, source)
        except InputError as error:
            # Readers of media know neither the sample file nor the field.
            text = str(error).removeprefix(f"{request.name}: ")
            field = next((f"{name} " for name, path in request.media_paths.items() if text.startswith(path)), "")
            raise InputError(f"{source}: {field}{text}") from None

    def _plan(self, request: Request, source: str) -> PlannedSample:
        absent = self._absent(source, request.media_paths)
        from_media, passes = self._media_and_passes(request, reads_media=not absent)
        filled = request.with_fields(**from_media)
        memory = None if filled.height is None else plan_memory(self.checkpoint, self.placement, filled)
        precision = PrecisionSchedule.of(filled, self.checkpoint.declared_formats, self.placement.hardware)
        digests = None if absent else input_digests(request, self._digest)
        _check_guidance_ranks(self.placement.layout.guidance, passes)
        facts = {"passes": None if filled.sea_cache else sum(passes), "input_sha256": digests}
        trace = precision.trace(passes)
        record = make_record(self.checkpoint, self.placement, filled, precision, memory, trace, **facts)
        unknown = dict.fromkeys(request.media_decides if absent else ())
        decided = frozenset([*from_media, *request.media_decides])
        return PlannedSample(request, record | unknown, decided, is_complete=not absent)

    def _absent(self, source: str, paths: dict[str, str]) -> list[str]:
        """A dry run fetches nothing, and makes do without the files that are not here."""
        absent = [name for name, path in paths.items() if self.dry_run and not _is_here(path)]
        for name in absent:
            warn(f"{source}: {name} {paths[name]} is not a local file, so what depends on it is null.")
        return absent

    def _media_and_passes(self, request: Request, reads_media: bool) -> tuple[dict[str, Any], list[int]]:
        """The fields that its media fill in, and the passes of each of its steps."""
        key = request.model_dump_json(exclude=MEDIA_IGNORES, exclude_unset=True)
        if key not in self._shared:
            filled = read_inputs(request, self.checkpoint)[0] if reads_media else request
            from_media = {name: value for name, value in filled if value != getattr(request, name)}
            self._shared[key] = from_media, planned_passes(self.checkpoint, filled) * filled.num_chunks
        return self._shared[key]


class BatchPlanner(Planner):
    """Plans samples as files give them: clips, whose prompts the reasoner may upsample, and questions to it."""

    def __init__(self, checkpoint: Checkpoint, placement: Placement, dry_run: bool, overrides: Overrides) -> None:
        super().__init__(checkpoint, placement, dry_run)
        self.overrides = overrides
        plain = Overrides(without_reasoning(overrides.config), without_reasoning(overrides.flags))
        self._resolve = Resolver(plain, checkpoint.profile, dry_run)
        self._wanting_default: set[str] = set()  # The samples that give no negative prompt.

    def sample(self, sample: Sample) -> list[PlannedSample]:
        source = sample.config.source
        given = self.overrides.around(sample.config)
        reasoning = reasoning_of(given)
        plain = without_reasoning(sample.config)
        if reasoning.get(REASONER):
            unused = plain.fields.keys() - {*RESOLVED_FIELDS, "vision_path"}
            for name in sorted(unused | (reasoning.keys() & {UPSAMPLING})):
                warn(f"{source}: {name} has no effect when model_mode is reasoner.")
            shared = {name: value for name, value in plain.fields.items() if name in RESOLVED_FIELDS}
            requests = self._resolve(replace(sample, config=replace(plain, fields=shared)))
            return [self._question(given, request) for request in requests]
        upsampling = take_upsampling(reasoning, source)
        for name in reasoning.keys() & sample.config.fields.keys():
            warn(f"{source}: {name} has no effect unless model_mode is reasoner.")
        clips = self._clips(replace(sample, config=plain))
        if not OWN_NEGATIVE & given.fields.keys():
            self._wanting_default.update(clip.name for clip in clips)
        if upsampling is not None and self.dry_run:
            warn(f"{source}: a dry run shows the prompt before {UPSAMPLING}.")
            return [replace(clip, is_complete=False) for clip in clips]
        return [replace(clip, upsampling=upsampling) for clip in clips]

    def check_default_negative(self, request: Request) -> None:
        """The framework guides videos away from one. A checkpoint that stores its own defaults does not follow it."""
        profile = self.checkpoint.profile
        wants_one = request.mode.endswith("2video") and request.guidance_scale != 1 and not profile.defaults.fields
        takes_default = request.preset == "framework" and request.name in self._wanting_default
        if wants_one and takes_default and not profile.negative_prompt:
            warn(
                f"{profile.name} has no {NEGATIVE_PROMPT_FILE}, so videos lack the framework's default negative "
                "prompt. Download that file, or set negative_prompt (it may be empty)."
            )

    def _clips(self, sample: Sample) -> list[PlannedSample]:
        config = sample.config
        text_files = {name: config.fields[name] for name in TEXT_FILES if name in config.fields}
        unread = self._absent(config.source, text_files)
        fields = {name: value for name, value in config.fields.items() if name not in unread}
        unknown = {TEXT_FILES[name]: None for name in unread if TEXT_FILES[name] not in fields}
        clips = []
        for request in self._resolve(replace(sample, config=replace(config, fields=fields))):
            clip = self.request(request, config.source)
            if request.mode.startswith("text") and not request.prompt.strip() and "prompt" not in unknown:
                warn(f"{config.source}: the prompt is empty, so nothing says what to generate.")
            if sample.run is not None:
                _warn_if_replay_differs(sample, sample.run, clip.record["run"])
            clips.append(replace(clip, record=clip.record | unknown, is_complete=clip.is_complete and not unread))
        return clips

    def _question(self, given: ConfigSource, request: Request) -> PlannedSample:
        """`request` has the fields that all samples share, resolved."""
        own = QUESTION_DEFAULTS | {name: given.fields[name] for name in TEXT_FIELDS if name in given.fields}
        if not request.prompt.strip():
            raise given.error("prompt", "is empty, so there is nothing to answer. Write one.")
        sampling = _question_sampling(given, own, request.seed)
        path = given.fields.get("vision_path")
        if path is not None and media_kind(path) is None:
            raise given.error("vision_path", f"is {path}, which is neither an image nor a video, by its suffix.")
        request = request.with_fields(vision_path=path)
        absent = self._absent(given.source, request.media_paths)
        reasoner = request.policy.reasoner if request.policy else None
        job = TextJob(request.prompt, sampling, 1, reasoner, request.lora_path, request.lora_scale)
        record = {"format_version": FORMAT_VERSION, "mode": REASONER, "vision_path": path}
        record |= {name: getattr(request, name) for name in SHARED_FIELDS} | own | NO_VIDEO
        record |= write_policy(request.policy) if request.policy else {}
        record["precision_trace"] = []
        record["run"] = {
            **self.checkpoint.source.facts,
            **self.checkpoint.quantization.for_record,
            "dtype": self.placement.dtype_name,
            "input_sha256": None if absent else input_digests(request),
        }
        return PlannedSample(request, json.loads(json.dumps(record)), question=job, is_complete=not absent)


def picture_at(path: str, video_fps: float = VIDEO_FPS) -> Picture:
    return Picture([read_image(path)]) if media_kind(path) == "image" else sample_video(path, video_fps)


def input_files(request: Request) -> list[Path]:
    paths = {name: path for name, path in request.media_paths.items() if not is_episode(path)}
    return [lora_file(path) if name == "lora_path" else local_file(path) for name, path in paths.items()]


def input_digests(request: Request, digest: Callable[[Path], str] = digest) -> dict[str, str]:
    paths = request.media_paths
    digests = {name: input_digest(name, path, digest) for name, path in paths.items() if name != "lora_path"}
    if request.lora_path is not None:
        digests["lora_path"], digests[LORA_CONFIG] = lora_digests(request.lora_path)
    return digests


def has_same_inputs(then: dict[str, Any], now: dict[str, Any]) -> bool:
    """For the `run` of two records. An older one says nothing of its adapter's config."""
    before, after = then.get("input_sha256"), now["input_sha256"]
    if isinstance(before, dict) and after and LORA_CONFIG in after:
        before = {LORA_CONFIG: after[LORA_CONFIG]} | before
    return bool(before == after)


def input_digest(name: str, path: str, digest: Callable[[Path], str] = digest) -> str:
    if not is_episode(path):
        return digest(local_file(path))
    if name == "action_path":
        return hashlib.sha256(open_episode(path).numbers(ACTION).tobytes()).hexdigest()
    return episode_digest(path)


def _is_here(path: str) -> bool:
    return os.path.exists(episode_path(path).root if is_episode(path) else path)  # noqa: PTH110


def _check_guidance_ranks(ranks: int, passes: list[int]) -> None:
    if idle := sum(0 < count < ranks for count in passes):
        warn(
            f"--parallel guidance={ranks} leaves a GPU idle in {idle} of {len(passes)} steps, which have fewer "
            "guidance branches than that. Split by sequence or tensor instead."
        )


def _question_sampling(given: ConfigSource, own: dict[str, Any], seed: int | None) -> Sampling:
    if not isinstance(own["do_sample"], bool):
        raise given.error("do_sample", "must be true or false.")
    if type(own["video_fps"]) not in (int, float) or not 0 < own["video_fps"] <= 1000:
        raise given.error("video_fps", "must be a positive number.")
    settings = {name: value for name, value in own.items() if name not in QUESTION_DEFAULTS}
    settings |= {"max_tokens": own["max_new_tokens"], "seed": seed}
    sampling = parse_sampling(settings, given.source, {"max_tokens": "max_new_tokens"})
    if own["do_sample"]:
        return sampling
    for name in sorted(own.keys() & {"temperature", "top_k", "top_p"}):
        warn(f"{given.source}: {name} has no effect without do_sample.")
    return sampling.model_copy(update={"temperature": 0.0})


def _warn_if_replay_differs(sample: Sample, then: dict[str, Any], now: dict[str, Any]) -> None:
    source = sample.config.source
    if not has_same_weights(then, now) or then.get("quantization") != now.get("quantization"):
        warn(f"{source}: was made with other weights than {now['model']}, so the output will differ.")
    if then.get("input_sha256") and now["input_sha256"] and not has_same_inputs(then, now):
        warn(f"{source}: was made from other input files, so the output will differ.")
    if "seed" in sample.unset:
        warn(f"{source}: was made from the caller's own noise and has no seed, so the output will differ.")

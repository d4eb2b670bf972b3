"""What a sample will be, worked out without weights."""

import functools
import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cosmos3.batch.corrections import corrections_since
from cosmos3.batch.samples import Resolver
from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.lora import lora_file
from cosmos3.checkpoint.source import NEGATIVE_PROMPT_FILE
from cosmos3.engine.interface import TextJob
from cosmos3.engine.record import make_record
from cosmos3.errors import InputError, warn
from cosmos3.media.fetch import digest, local_file
from cosmos3.media.lerobot import ACTION, open_episode
from cosmos3.media.read import episode_digest
from cosmos3.pipelines.inputs import read_inputs
from cosmos3.pipelines.memory import plan_memory
from cosmos3.pipelines.precision import PrecisionPlan
from cosmos3.pipelines.skipping import planned_passes
from cosmos3.request.episodes import episode_path, is_episode
from cosmos3.request.files import Sample
from cosmos3.request.sampling import Sampling
from cosmos3.request.schema import Request
from cosmos3.runtime.placement import Placement

TEXT_FILES = {"prompt_path": "prompt", "negative_prompt_file": "negative_prompt"}
OWN_NEGATIVE = {"negative_prompt", "negative_prompt_file", "defaults_file"}  # Each replaces the default one.
MEDIA_IGNORES = {"name", "seed", "prompt", "negative_prompt", "extra", "policy"}


@dataclass(frozen=True)
class Plan:
    request: Request  # Before its media is read.
    record: dict[str, Any]  # The one that it is expected to leave.
    from_media: frozenset[str] = frozenset()  # The fields that its media decide.
    question: TextJob | None = None  # Of a `reasoner` sample, without its picture.
    upsampling: Sampling | None = None
    is_complete: bool = True  # A dry run leaves out what needs the reasoner, or a file that is not here.

    @property
    def is_text(self) -> bool:
        return self.question is not None


class Planner:
    """Checks samples' media and memory. What many samples share is read once."""

    def __init__(self, checkpoint: Checkpoint, placement: Placement, dry_run: bool) -> None:
        self.checkpoint, self.placement, self.dry_run = checkpoint, placement, dry_run
        self._digest = functools.cache(digest)
        self._from_media: dict[str, dict[str, Any]] = {}
        self._wanting_default: set[str] = set()  # The samples that give no negative prompt.

    def sample(self, sample: Sample, resolve: Resolver) -> list[Plan]:
        config = sample.config
        unread = self.absent(config.source, {name: config.fields[name] for name in TEXT_FILES if name in config.fields})
        fields = {name: value for name, value in config.fields.items() if name not in unread}
        unknown = {TEXT_FILES[name]: None for name in unread if TEXT_FILES[name] not in fields}
        plans = []
        for request in resolve(replace(sample, config=replace(config, fields=fields))):
            plan = self.request(request, config.source)
            if request.mode.startswith("text") and not request.prompt.strip() and "prompt" not in unknown:
                warn(f"{config.source}: the prompt is empty, so nothing says what to generate.")
            if not OWN_NEGATIVE & {*config.fields, *resolve.overrides.config.fields, *resolve.overrides.flags.fields}:
                self._wanting_default.add(request.name)
            if self.dry_run:
                self.check_default_negative(request)
            _compare_with_record(sample, plan)
            plans.append(replace(plan, record=plan.record | unknown, is_complete=plan.is_complete and not unread))
        return plans

    def request(self, request: Request, source: str) -> Plan:
        try:
            return self._plan(request, source)
        except InputError as error:
            # Readers of media know neither the sample file nor the field.
            text = str(error).removeprefix(f"{request.name}: ")
            field = next((f"{name} " for name, path in request.media_paths.items() if text.startswith(path)), "")
            raise InputError(f"{source}: {field}{text}") from None

    def _plan(self, request: Request, source: str) -> Plan:
        absent = self.absent(source, request.media_paths)
        from_media = {} if absent else self._read_media(request)
        filled = request.model_copy(update=from_media)
        memory = None if filled.height is None else plan_memory(self.checkpoint, self.placement, filled)
        precision = PrecisionPlan.of(filled, self.checkpoint.declared_formats, self.placement.device)
        digests = None if absent else input_digests(request, self._digest)
        passes = planned_passes(self.checkpoint, filled) * filled.num_chunks
        _check_guidance_ranks(self.placement.layout.guidance, passes)
        facts = {"passes": None if filled.sea_cache else sum(passes), "input_sha256": digests}
        record = make_record(self.checkpoint, self.placement, precision, memory, precision.trace(passes), **facts)
        unknown = dict.fromkeys(request.media_decides if absent else ())
        return Plan(request, record | unknown, frozenset([*from_media, *request.media_decides]), is_complete=not absent)

    def check_default_negative(self, request: Request) -> None:
        """The framework guides videos away from one. A checkpoint that stores its own defaults does not follow it."""
        profile = self.checkpoint.profile
        wants_one = request.mode.endswith("2video") and request.guidance_scale != 1 and not profile.defaults.fields
        if wants_one and request.name in self._wanting_default and not profile.negative_prompt:
            warn(
                f"{profile.name} has no {NEGATIVE_PROMPT_FILE}, so videos lack the framework's default negative "
                "prompt. Download that file, or set negative_prompt (it may be empty)."
            )

    def absent(self, source: str, paths: dict[str, str]) -> list[str]:
        """A dry run fetches nothing, and makes do without the files that are not here."""
        absent = [name for name, path in paths.items() if self.dry_run and not _is_here(path)]
        for name in absent:
            warn(f"{source}: {name} {paths[name]} is not a local file, so what depends on it is null.")
        return absent

    def _read_media(self, request: Request) -> dict[str, Any]:
        if (key := request.model_dump_json(exclude=MEDIA_IGNORES, exclude_unset=True)) not in self._from_media:
            filled, _ = read_inputs(request, self.checkpoint)
            self._from_media[key] = {name: value for name, value in filled if value != getattr(request, name)}
        return self._from_media[key]


def plan_record(checkpoint: Checkpoint, placement: Placement, request: Request, dry_run: bool) -> dict[str, Any]:
    return Planner(checkpoint, placement, dry_run).request(request, request.name).record


def input_files(request: Request) -> dict[str, Path]:
    return {name: _input_file(name, path) for name, path in request.media_paths.items() if not is_episode(path)}


def input_digests(request: Request, digest: Callable[[Path], str] = digest) -> dict[str, str]:
    return {name: input_digest(name, path, digest) for name, path in request.media_paths.items()}


def input_digest(name: str, path: str, digest: Callable[[Path], str] = digest) -> str:
    if not is_episode(path):
        return digest(_input_file(name, path))
    if name == "action_path":
        return hashlib.sha256(open_episode(path).numbers(ACTION).tobytes()).hexdigest()
    return episode_digest(path)


def _input_file(name: str, path: str) -> Path:
    return lora_file(path) if name == "lora_path" else local_file(path)


def _is_here(path: str) -> bool:
    return os.path.exists(episode_path(path).root if is_episode(path) else path)  # noqa: PTH110


def _check_guidance_ranks(ranks: int, passes: list[int]) -> None:
    if idle := sum(0 < count < ranks for count in passes):
        warn(
            f"--parallel guidance={ranks} leaves a GPU idle in {idle} of {len(passes)} steps, which have fewer "
            "guidance branches than that. Split by sequence or tensor instead."
        )


def _compare_with_record(sample: Sample, plan: Plan) -> None:
    if sample.run is None:
        return
    source, then, now = sample.config.source, sample.run.get("input_sha256"), plan.record["run"]["input_sha256"]
    if sample.run.get("commit") != plan.record["run"]["commit"]:
        warn(f"{source}: was made with other weights than {plan.record['run']['model']}, so the output will differ.")
    if then and now and then != now:
        warn(f"{source}: was made from other input files, so the output will differ.")
    if now is not None and (faults := corrections_since(plan.record | {"run": sample.run}, plan.record, plan.request)):
        warn(f"{source}: was made before a correction, so the output will differ: {'; '.join(faults)}.")
    if "seed" in sample.unset:
        warn(f"{source}: was made from the caller's own noise and has no seed, so the output will differ.")

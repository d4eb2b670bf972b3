"""Translating the keywords of diffusers' call into request fields and inputs."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from itertools import product
from typing import Any, NamedTuple

import torch

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.errors import InputError, suggest, warn
from cosmos3.media.pixels import Frame, as_frames
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.resolve import read_inputs, resolve
from cosmos3.pipelines.solver import settings_of
from cosmos3.quant.policy import ALL_NATIVE, POLICY_KEY, Cosmos3MixedPrecisionConfig
from cosmos3.quant.tuned import Policy, read_policy
from cosmos3.request.schema import HINTS, Request
from cosmos3.request.sources import PROMPT_FIELDS, ConfigSource, parse_source, stack

SOURCE = "the call"
INTERVAL_MARGIN = 0.001
DIFFUSERS_REASONERS = {"high_precision": "a16", "base_precision": "native"}


class Media(NamedTuple):
    """What one prompt starts from: frames, or a path as in a sample file."""

    kind: str | None = None
    frames: list[Any] | None = None
    path: str | None = None

    def named_in(self, given: ConfigSource) -> ConfigSource:
        return stack([given, parse_source({"vision_path": self.path}, SOURCE)], SOURCE)


def parse_call(fields: dict[str, Any], source: str = SOURCE) -> ConfigSource:
    policy = fields.get("additional_config")
    if isinstance(policy, Mapping):
        read_policy(policy)  # In Python a bad policy raises what `Cosmos3MixedPrecisionConfig` raises.
    return parse_source(fields, source)


def read_request(
    checkpoint: Checkpoint, given: ConfigSource, media: Media, inputs: Inputs | None = None
) -> tuple[Request, Inputs]:
    given = media.named_in(given)
    given.download_pictures()
    request = resolve(given, "python", checkpoint.profile, media.kind)
    return read_inputs(request, checkpoint, replace(inputs or Inputs(), frames=media.frames))


def take_media(image: Any, video: Any = None, fields: Mapping[str, Any] | None = None) -> Media:
    """`fields` are those of the call, which may leave no use for an image."""
    if image is not None and video is not None:
        raise InputError(f"{SOURCE}: image and video are both given. Keep one.")
    kind, media = ("image", image) if image is not None else ("video", video)
    is_text2image = fields and fields.get("num_frames") == 1 and not fields.keys() & {"mode", "model_mode", *HINTS}
    if kind == "image" and is_text2image:
        warn(f"{SOURCE}: image has no effect when num_frames is 1. To edit it, pass mode='image2image'.")
        return Media()
    if media is None:
        return Media()
    if isinstance(media, str | os.PathLike):
        return Media(path=os.fspath(media))
    frames = as_frames(media, kind)
    if kind == "image" and len(frames) > 1:
        raise InputError(f"{SOURCE}: image holds {len(frames)} frames. Give one, or pass them as video.")
    return Media(kind, frames)


def media_per_prompt(fields: dict[str, Any], image: Any, video: Any, prompt: Any) -> list[Media]:
    """Several images, or several videos, go with the prompts in turn. One serves them all."""
    count = len(prompt) if isinstance(prompt, list | tuple) else 1
    pairs = product(_entries(image, count, "image"), _entries(video, count, "video"))
    taken = [take_media(image, video, fields) for image, video in pairs]
    return taken * (count // len(taken))


def _entries(media: Any, count: int, kind: str) -> list[Any]:
    """A list of frames is one video; a list of paths or of clips is several."""
    if not (isinstance(media, list | tuple) or getattr(media, "ndim", 0) > 3) or not len(media):
        return [media]
    is_clip = isinstance(media[0], list | tuple) or getattr(media[0], "ndim", 0) > 3
    is_clip = is_clip or getattr(media[0], "is_animated", False)
    is_several = count > 1 and len(media) > 1 and (kind == "image" or is_clip)
    if is_several or isinstance(media[0], str | os.PathLike):
        return per_prompt(list(media), count, kind)
    return [media]


def action_fields(action: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """From a `diffusers.CosmosActionCondition`. It derives its width from the domain, so a keyword beats that."""
    fields = {
        "mode": action.mode,
        "action_chunk_size": action.chunk_size,
        "domain_name": action.domain_name,
        "image_size": action.resolution_tier,
        "view_point": action.view_point,
        "actions": action.raw_actions,
    }
    for name, value in fields.items():
        if keywords.get(name) is not None and str(keywords[name]) != str(value):
            warn(f"{SOURCE}: {name} has no effect beside action, which has its own.")
    return fields | {"raw_action_dim": keywords.get("raw_action_dim") or getattr(action, "raw_action_dim", None)}


def take_controls(control_videos: Any) -> tuple[ConfigSource, dict[str, list[Frame]]]:
    """From diffusers' `control_videos`: a hint for each, and the frames of those that are not paths."""
    if control_videos is None:
        return ConfigSource(SOURCE), {}
    if not isinstance(control_videos, Mapping) or not control_videos:
        raise InputError(f"{SOURCE}: control_videos must map hints to videos, as in {{'edge': frames}}.")
    hints, frames = {}, {}
    for name, video in control_videos.items():
        if name not in HINTS:
            raise InputError(f"{SOURCE}: control_videos has the unknown hint {name!r}. {suggest(name, HINTS)}")
        hints[name] = {"control_path": os.fspath(video)} if isinstance(video, str | os.PathLike) else {}
        if not hints[name]:
            frames[name] = as_frames(video, f"control_videos[{name!r}]")
    return parse_source(hints, SOURCE), frames


def with_controls(given: ConfigSource, hints: ConfigSource) -> ConfigSource:
    """In diffusers' transfer an interval includes its ends, which a request's does not."""
    config = stack([hints, given], SOURCE)
    for name in ("guidance_interval", "control_guidance_interval"):
        if hints.fields and name in config.fields:
            low, high = config.fields[name]
            config.fields[name] = (max(low - INTERVAL_MARGIN, 0), high + INTERVAL_MARGIN)
    return config


def policy_from_keywords(
    standing: Policy | None, fmt: str | None, first_steps: int | None, last_steps: int | None, reasoner: str | None
) -> dict[str, Any]:
    """diffusers' `mixed_precision_*` keywords, which amend the standing policy instead of replacing it."""
    if str(fmt).lower() not in ("none", "fp8"):
        raise InputError(f"{SOURCE}: mixed_precision_format is {fmt!r}. Use 'fp8' or 'none'.")
    if fmt is not None and fmt.lower() == "none":
        return {POLICY_KEY: {"enabled": False}}
    given = {
        "first_steps": first_steps,
        "last_steps": last_steps,
        "reasoner": DIFFUSERS_REASONERS.get(str(reasoner).lower(), reasoner),
    }
    given = {name: value for name, value in given.items() if value is not None}
    if fmt is None and not given:
        return {}
    amendable = isinstance(standing, Cosmos3MixedPrecisionConfig) and standing != ALL_NATIVE
    return {POLICY_KEY: (asdict(standing) if standing and amendable else {}) | given}


def scheduler_config(scheduler: Any) -> dict[str, Any]:
    settings = json.loads(json.dumps(settings_of(scheduler.config), default=_as_list))
    return {"_class_name": type(scheduler).__name__, **settings}


def seed_of(generator: torch.Generator) -> int | None:
    """The seed that would give this generator's noise, if there is one."""
    seed = generator.initial_seed()
    fresh = torch.Generator().manual_seed(seed).get_state()
    return seed if generator.device.type == "cpu" and torch.equal(generator.get_state(), fresh) else None


def samples(
    checkpoint: Checkpoint,
    prompt: Any,
    negative_prompt: Any,
    generator: Any,
    given: ConfigSource,
    media: list[Media],
    inputs: Inputs,
) -> list[tuple[Request, Inputs]]:
    """Resolve and check every prompt's request before the first one runs."""
    prompts = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
    if not prompts or (prompt is None and not given.fields.keys() & PROMPT_FIELDS):
        raise InputError(f"{SOURCE}: prompt is missing. Give a text, or a list of texts.")
    if "num_outputs" in given.fields:
        raise given.error("num_outputs", "belongs to sample files. Repeat the prompt in a list.")
    negatives = per_prompt(negative_prompt, len(prompts), "negative_prompt")
    generators = per_prompt(generator, len(prompts), "generator")
    if not all(rng is None or isinstance(rng, torch.Generator) for rng in generators):
        raise InputError(f"{SOURCE}: generator is {generator!r:.80}. Give a torch.Generator, or a number as seed.")
    if given.sources.get("scheduler") == SOURCE:
        inputs = replace(inputs, scheduler=None)
    first_seed = given.fields.get("seed", 0 if generator else random_seed())
    given = replace(given, fields={name: value for name, value in given.fields.items() if name != "seed"})
    checked = []
    for index, (text, negative, rng, start) in enumerate(zip(prompts, negatives, generators, media, strict=True)):
        seed = first_seed + index
        if rng is not None:
            seed = None if rng in generators[:index] else seed_of(rng)  # Only its first use follows from a seed.
        if inputs.start:  # No seed gives the caller's own latents, so the record names none.
            rng = rng or torch.Generator().manual_seed(first_seed + index)
            seed = None
        own = parse_source({"prompt": text, "negative_prompt": negative, "seed": seed}, SOURCE)
        checked.append(read_request(checkpoint, stack([given, own], SOURCE), start, replace(inputs, generator=rng)))
    return checked


def random_seed() -> int:
    """Drawn from torch's global generator, so that `torch.manual_seed` repeats a run."""
    return int(torch.randint(2**31, ()))


def per_prompt(value: Any, count: int, name: str) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) not in (1, count):
        raise InputError(f"{SOURCE}: {name} has {len(value)} entries for {count} prompt(s). Give one, or one for each.")
    return list(value) * (count // len(value))


def _as_list(value: Any) -> Any:
    return [float(item) for item in value] if isinstance(value, Iterable) else str(value)

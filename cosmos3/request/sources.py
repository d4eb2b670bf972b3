"""Python's keywords, sample files, flags and HTTP all take the fields on this page.

An unknown field is an error, and one that does not apply gets a warning. `null` leaves a field unset, and choices take
any letter case. Relative paths start at the folder of the file that names them. A clip has at most 5,001 frames or rows
of actions, and a text at most 200,000 characters. A `scheduler`'s order and counts of timesteps are at most 100,000.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError

from cosmos3.errors import InputError, suggest, warn
from cosmos3.quant.policy import POLICY_KEY, Cosmos3MixedPrecisionConfig, PolicyChange, check_fields, check_mapping
from cosmos3.quant.tuned import POLICY_KEYS, read_policy
from cosmos3.request.locations import download, is_url, kind_by_name
from cosmos3.request.schema import HINTS, MEDIA_FIELDS, Hint, Request, Shorthand

FIELDS = {name: info for name, info in (Request.model_fields | Shorthand.model_fields).items() if name != "policy"}
FRAMEWORK_NAMES = {
    "model_mode": "mode",
    "num_steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "shift": "flow_shift",
}
RENAMED = {  # vLLM-Omni's names, in its deploy files and over HTTP.
    "action": "actions",
    "action_fps": "fps",
    "frame_rate": "fps",
    "action_mode": "mode",
    "generate_sound": "enable_sound",
    "sound_gen": "enable_sound",
    "audio_duration": "sound_duration",
    "use_duration_template": "add_duration_template",
    "use_resolution_template": "add_resolution_template",
}
# The flags' names. Not for `parse_source`, as over HTTP they would name the server's files.
FLAG_NAMES = dict.fromkeys(("image", "video", "image_path", "video_path"), "vision_path")
FLAG_NAMES["steps"] = "num_inference_steps"
PROMPT_FIELDS = ("prompt", "prompt_path", "chunk_prompts")
PATH_FIELDS = (*MEDIA_FIELDS, "prompt_path", "negative_prompt_file", "defaults_file")
WITHOUT_EFFECT = {
    "output_dir": "the output goes where -o says",
    "model": "--model chooses the checkpoint",
    "sigma_max": "it belongs to the EDM sampler, which Cosmos3 checkpoints do not use",
    "autoregressive": "the checkpoints denoise a whole clip at once",
}
REFUSED = {
    "pickle_file": "loading a pickle can run any code. Give the inputs as fields and media files",
    "tensors_file": "prepared tensors are not read. Give the inputs as fields and media files",
}
# Setting the key in a stronger layer also withdraws these from the weaker ones.
SUPERSEDES = {
    "resolution": ("height", "width"),
    "prompt_path": ("prompt",),
    "negative_prompt_file": ("negative_prompt",),
    "actions": ("action_path",),
    "action_path": ("actions",),
}


@dataclass(frozen=True)
class ConfigSource:
    """One layer of settings. Each is checked alone, so that an error names its source, and then they are stacked."""

    source: str
    fields: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)

    @property
    def paths(self) -> list[str]:
        controls = [hint.control_path for hint in self.fields.values() if isinstance(hint, Hint) and hint.control_path]
        return [self.fields[name] for name in PATH_FIELDS if name in self.fields] + controls

    def download_pictures(self) -> None:
        """Call it before `resolve`, which fetches nothing, as only its content tells a still from an animation."""
        hints = {f"{name}.control_path": self.fields[name].control_path for name in HINTS if name in self.fields}
        for name, path in ({"vision_path": self.fields.get("vision_path")} | hints).items():
            if path and is_url(path) and kind_by_name(path):
                try:
                    download(path)
                except InputError as error:
                    raise self.error(name, str(error)) from None

    def error(self, name: str, problem: str) -> InputError:
        return InputError(f"{self.sources.get(name, self.source)}: {name} {problem}")


def parse_source(given: Mapping[str, Any], source: str, folder: Path = Path()) -> ConfigSource:
    """Check `given`, whose relative paths start at `folder`. A null leaves its field unset."""
    given = {key: value for key, value in given.items() if value is not None or key in POLICY_KEYS}
    try:
        fields = _take_policy(given)
    except (TypeError, ValueError) as error:
        raise InputError(f"{source}: {error}") from None
    for key, value in given.items():
        name = FRAMEWORK_NAMES.get(key, key)
        if key in REFUSED:
            raise InputError(f"{source}: {key} is refused: {REFUSED[key]}.")
        if key in WITHOUT_EFFECT:
            if value:
                warn(f"{source}: {key} has no effect: {WITHOUT_EFFECT[key]}.")
            continue
        if name not in FIELDS:
            known = [*FIELDS, *FRAMEWORK_NAMES, *POLICY_KEYS, "additional_config"]
            raise InputError(f"{source}: unknown field {key!r}. {suggest(key, known)}")
        if name != key and name in given:
            raise InputError(f"{source}: {key} and {name} are two names of one field. Keep one.")
        value = _validate(name, os.fspath(value) if isinstance(value, Path) else value, f"{source}: {key}")
        if isinstance(value, Hint) and value.control_path is not None:
            value = value.model_copy(update={"control_path": _located(value.control_path, folder)})
        fields[name] = _located(value, folder) if name in PATH_FIELDS else value
    return ConfigSource(source, fields, dict.fromkeys(fields, source))


def stack(configs: Iterable[ConfigSource], source: str) -> ConfigSource:
    """Settings come in layers. From the weakest to the strongest, they are:

    1. The preset's defaults.
    2. The checkpoint's defaults, from its `cosmos3_defaults.json` or, for the embodiment that it names, its
       `checkpoint.json`.
    3. `defaults_file`.
    4. The config file, or the arguments of `from_pretrained`.
    5. The sample file.
    6. The flags, or the keywords of one call.

    A stronger value replaces a weaker one whole, with two exceptions. A transfer's hint is amended key by key, and a
    dotted `--set cosmos3_mixed_precision.first_steps=5` changes only that field of the policy.
    """
    fields: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for config in configs:
        for name in config.fields.keys() & SUPERSEDES.keys():
            fields = {key: value for key, value in fields.items() if key not in SUPERSEDES[name]}
        for name, value in config.fields.items():
            fields[name] = _on_top_of(fields[name], value) if name in fields else value
        sources |= config.sources
    return ConfigSource(source, fields, sources)


def json_types(name: str) -> frozenset[str]:
    """What a field takes, in JSON Schema's words."""
    schema = _adapter(name).json_schema()
    return frozenset(option.get("type", "object") for option in schema.get("anyOf", [schema]))


def _on_top_of(weaker: Any, stronger: Any) -> Any:
    if isinstance(stronger, PolicyChange):
        return stronger.applied_to(weaker)
    if isinstance(stronger, Hint):
        return weaker.model_copy(update=stronger.model_dump(exclude_unset=True))
    return stronger


def _located(location: str, folder: Path) -> str:
    return location if is_url(location) else os.path.normpath(folder.absolute() / location)


def _take_policy(given: dict[str, Any]) -> dict[str, Any]:
    """Remove the policy from `given`, where it lies at the top or under `additional_config`."""
    nested = given.pop("additional_config", {})
    if isinstance(nested, Cosmos3MixedPrecisionConfig):
        nested = {POLICY_KEY: nested}
    check_mapping(nested, "additional_config")
    check_fields(nested, POLICY_KEYS, "additional_config")
    top = {key: given.pop(key) for key in POLICY_KEYS if key in given}
    if twice := top.keys() & nested.keys():
        raise ValueError(f"{twice.pop()} is set both at the top level and under additional_config. Keep one.")
    policy = read_policy({**top, **nested})
    return {} if policy is None else {"policy": policy}


@functools.cache
def _adapter(name: str) -> TypeAdapter[Any]:
    info = FIELDS[name]
    return TypeAdapter(Annotated[(info.annotation, *info.metadata, None)])  # type: ignore[arg-type]


def _validate(name: str, value: Any, where: str) -> Any:
    try:
        return _adapter(name).validate_python(value)
    except ValidationError as error:
        fault = error.errors()[0]
        problem = fault["msg"].removeprefix("Value error, ").replace("Input should", "must")
        if name in HINTS and fault["loc"]:
            where, value = f"{where}.{fault['loc'][0]}", fault["input"]
            problem = "this hint has no such key. Remove it" if fault["type"] == "extra_forbidden" else problem
        elif name in ("actions", "action_state"):
            problem = "must be an array of rows of finite numbers"
        raise InputError(f"{where} is {value!r:.80}: {problem}.") from None

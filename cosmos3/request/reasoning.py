"""The framework's fields for the reasoner as a language model. No `Request` holds them, so they are set aside."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cosmos3.errors import warn
from cosmos3.request.sources import ConfigSource

UPSAMPLING, UPSAMPLER_PREFIX = "prompt_upsampling", "prompt_upsampler_"
REASONER = "reasoner"  # In a layer, it stands for the mode of that name.
TEXT_FIELDS = (
    *("max_new_tokens", "do_sample", "temperature", "top_k", "top_p"),
    *("repetition_penalty", "presence_penalty", "video_fps"),
)


def split_reasoning(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields for `parse_source`, and those that `tools.reasoning` checks."""
    modes = [key for key in ("mode", "model_mode") if str(given.get(key)).strip().lower() == REASONER]
    aside = {key: value for key, value in given.items() if key != REASONER and is_reasoning(key)}
    rest = {key: value for key, value in given.items() if key not in (*modes, *aside)}
    return rest, {key: value for key, value in aside.items() if value is not None} | ({REASONER: True} if modes else {})


def reasoning_of(config: ConfigSource) -> dict[str, Any]:
    return {name: value for name, value in config.fields.items() if is_reasoning(name)}


def without_reasoning(config: ConfigSource) -> ConfigSource:
    return replace(config, fields={name: value for name, value in config.fields.items() if not is_reasoning(name)})


def refuse_reasoning(config: ConfigSource) -> ConfigSource:
    """For the commands that write no text."""
    if (aside := reasoning_of(config)).get(REASONER):
        raise config.error("model_mode", "is reasoner, which only `cosmos3 generate` runs. Leave this sample out.")
    for name in filter(aside.get, aside):
        warn(f"{config.source}: {name} has no effect here.")
    return without_reasoning(config)


def is_reasoning(name: object) -> bool:
    return name in (REASONER, UPSAMPLING, *TEXT_FIELDS) or str(name).startswith(UPSAMPLER_PREFIX)

"""Peers disagree on defaults, so each door follows the peer that its users come from."""

from collections.abc import Collection
from typing import Any, Literal

Door = Literal["python", "files", "http"]
DOORS: tuple[Door, ...] = ("python", "files", "http")

# A later row beats an earlier one. None leaves the field to the schema or the checkpoint.
# fmt: off
TABLE: tuple[tuple[str, str, Any, Any, Any], ...] = (
    # applies to     field                      diffusers    framework    vLLM-Omni
    ("any",          "noise_source",            "torch",     "numpy",     "torch"),
    ("any",          "sigma_grid",              "scheduler", "native",    "native"),
    ("any",          "use_system_prompt",       None,        False,       False),
    ("any",          "prompt_format",           "diffusers", "framework", "framework"),
    ("any",          "add_duration_template",   True,        True,        False),
    ("any",          "add_resolution_template", True,        True,        False),
    ("any",          "negative_metadata_mode",  "inverse",   "same",      "none"),
    ("any",          "video_fit",               "stretch",   "crop",      "crop"),
    ("video",        "num_inference_steps",     35,          35,          35),
    ("video",        "guidance_scale",          6.0,         6.0,         6.0),
    ("video",        "flow_shift",              None,        10.0,        10.0),
    ("video",        "num_frames",              189,         189,         189),
    ("video",        "resolution",              "720",       "720",       "720"),
    ("video",        "aspect_ratio",            "16,9",      "16,9",      "16,9"),
    ("video2video",  "use_system_prompt",       None,        False,       True),
    ("edge video",   "guidance_scale",          6.0,         6.0,         5.0),
    ("edge video",   "flow_shift",              None,        10.0,        3.0),
    ("edge video",   "num_frames",              189,         121,         189),
    ("edge video",   "resolution",              "720",       "480",       "480"),
    ("image",        "num_inference_steps",     35,          50,          50),
    ("image",        "guidance_scale",          6.0,         4.0,         7.0),
    ("image",        "guidance_interval",       None,        None,        (399.0, 1001.0)),
    ("image",        "flow_shift",              None,        3.0,         3.0),
    ("image",        "resolution",              "720",       "720",       "768"),
    ("image",        "aspect_ratio",            "16,9",      "1,1",       "1,1"),
    ("edge image",   "resolution",              "720",       "480",       "480"),
    ("action",       "num_inference_steps",     35,          30,          30),
    ("action",       "guidance_scale",          6.0,         1.0,         1.0),
    ("action",       "flow_shift",              None,        10.0,        5.0),
    ("action",       "action_chunk_size",       16,          16,          16),
    ("action",       "image_size",              "480",       "256",       "256"),
    ("action",       "view_point",              "ego_view",  "ego_view",  "ego_view"),
)
# fmt: on


def defaults_for(door: Door, traits: Collection[str]) -> dict[str, Any]:
    column = DOORS.index(door)
    chosen = {name: values[column] for applies_to, name, *values in TABLE if applies_to in ("any", *traits)}
    return {name: value for name, value in chosen.items() if value is not None}

"""Peers disagree on defaults, so each entry point follows the peer that its users come from."""

from collections.abc import Collection
from typing import Any, Literal

EntryPoint = Literal["python", "files", "http"]
ENTRY_POINTS: tuple[EntryPoint, ...] = ("python", "files", "http")

# A later row beats an earlier one. None leaves the field to the schema or the checkpoint.
# "fixed" is a distilled checkpoint, whose steps are fixed. "causal" ones follow SGLang behind every entry point.
# fmt: off
TABLE: tuple[tuple[str, str, Any, Any, Any], ...] = (
    # applies to    field                                 diffusers    framework    vLLM-Omni
    ("any",         "noise_source",                       "torch",     "numpy",     "torch"),
    ("any",         "sigma_grid",                         "scheduler", "native",    "native"),
    ("any",         "use_system_prompt",                  None,        False,       False),
    ("any",         "prompt_format",                      "diffusers", "framework", "vllm-omni"),
    ("any",         "add_duration_template",              True,        True,        False),
    ("any",         "add_resolution_template",            True,        True,        False),
    ("any",         "negative_metadata_mode",             "inverse",   "same",      "inverse"),
    ("any",         "video_fit",                          "stretch",   "crop",      "crop"),
    ("video",       "num_inference_steps",                35,          35,          35),
    ("video",       "guidance_scale",                     6.0,         6.0,         6.0),
    ("video",       "flow_shift",                         None,        10.0,        10.0),
    ("video",       "num_frames",                         189,         189,         189),
    ("video",       "resolution",                         "720",       "720",       "720"),
    ("video",       "aspect_ratio",                       "16,9",      "16,9",      "16,9"),
    ("video2video", "use_system_prompt",                  None,        False,       True),
    ("fixed video", "resolution",                         "720",       "480",       "720"),
    ("edge video",  "guidance_scale",                     6.0,         6.0,         5.0),
    ("edge video",  "flow_shift",                         None,        10.0,        3.0),
    ("edge video",  "num_frames",                         189,         121,         189),
    ("edge video",  "resolution",                         "720",       "480",       "480"),
    ("image",       "num_inference_steps",                35,          50,          50),
    ("image",       "guidance_scale",                     6.0,         4.0,         7.0),
    ("image",       "guidance_interval",                  None,        None,        (399.0, 1001.0)),
    ("image",       "flow_shift",                         None,        3.0,         3.0),
    ("image",       "resolution",                         "720",       "720",       "768"),
    ("image",       "aspect_ratio",                       "16,9",      "1,1",       "1,1"),
    ("fixed image", "resolution",                         "720",       "768",       "768"),
    ("edge image",  "resolution",                         "720",       "480",       "480"),
    ("image2image", "num_inference_steps",                35,          35,          35),
    ("image2image", "guidance_scale",                     6.0,         6.0,         6.0),
    ("image2image", "flow_shift",                         None,        5.0,         5.0),
    ("image2image", "use_system_prompt",                  True,        True,        True),
    ("action",      "num_inference_steps",                35,          30,          30),
    ("action",      "guidance_scale",                     6.0,         1.0,         1.0),
    ("action",      "flow_shift",                         None,        10.0,        5.0),
    ("action",      "action_chunk_size",                  16,          16,          16),
    ("action",      "image_size",                         "480",       "256",       "480"),
    ("action",      "action_canvas",                      None,        None,        "size"),
    ("action",      "view_point",                         "ego_view",  "ego_view",  "ego_view"),
    ("transfer",    "use_system_prompt",                  True,        True,        True),
    ("transfer",    "add_duration_template",              False,       True,        True),
    ("transfer",    "add_resolution_template",            False,       True,        True),
    ("transfer",    "negative_metadata_mode",             "none",      "same",      "same"),
    ("transfer",    "emphasize_control_in_prompt",        False,       True,        True),
    ("transfer",    "control_attention",                  "joint",     "weighted",  "weighted"),
    ("transfer",    "num_video_frames_per_chunk",         None,        93,          93),
    ("transfer",    "num_conditional_frames",             1,           1,           1),
    ("transfer",    "num_first_chunk_conditional_frames", 0,           0,           0),
    ("transfer",    "max_frames",                         5000,        5000,        5000),
    ("transfer",    "share_vision_temporal_positions",    True,        True,        True),
    ("transfer",    "show_control_condition",             False,       False,       False),
    ("transfer",    "show_input",                         False,       False,       False),
    ("one hint",    "guidance_scale",                     6.0,         3.0,         3.0),
    ("one hint",    "control_guidance",                   1.0,         1.5,         1.5),
    ("one hint",    "flow_shift",                         None,        10.0,        10.0),
    ("seg alone",   "control_guidance",                   1.0,         2.0,         2.0),
    ("wsm alone",   "guidance_scale",                     6.0,         1.0,         1.0),
    ("wsm alone",   "control_guidance",                   1.0,         3.0,         3.0),
    ("wsm alone",   "fps",                                None,        10.0,        10.0),
    ("wsm alone",   "num_video_frames_per_chunk",         None,        101,         101),
    ("causal",      "resolution",                         "480",       "480",       "480"),
    ("causal",      "aspect_ratio",                       "16,9",      "16,9",      "16,9"),
    ("causal",      "num_frames",                         81,          81,          81),
    ("causal",      "view_point",                         "ego_view",  "ego_view",  "ego_view"),
    ("causal",      "video_fit",                          "stretch",   "stretch",   "stretch"),
    ("causal",      "prompt_format",                      "vllm-omni", "vllm-omni", "vllm-omni"),
    ("causal",      "add_duration_template",              True,        True,        True),
    ("causal",      "add_resolution_template",            True,        True,        True),
    ("causal",      "emphasize_control_in_prompt",        False,       False,       False),
)
# fmt: on

# The framework's shift by tier, for a `defaults_file` that names none. Its largest model always takes 5.
SHIFT_BY_TIER = {"256": 3.0, "480": 5.0, "704": 10.0, "720": 10.0, "768": 10.0}
SUPER_SHIFT = 5.0


def defaults_for(entry_point: EntryPoint, traits: Collection[str]) -> dict[str, Any]:
    column = ENTRY_POINTS.index(entry_point)
    chosen = {name: values[column] for applies_to, name, *values in TABLE if applies_to in ("any", *traits)}
    return {name: value for name, value in chosen.items() if value is not None}

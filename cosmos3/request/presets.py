"""diffusers, NVIDIA's framework and vLLM-Omni have different defaults, and `preset` names whose apply.

Python starts with `diffusers`, files and flags with `framework`, and HTTP with `vllm-omni`. Set the same preset in any
two of them, and they make the same frames.
"""

from collections.abc import Collection
from typing import Any, Literal, get_args

from cosmos3.request.profile import ModelProfile
from cosmos3.request.schema import Preset

EntryPoint = Literal["python", "files", "http"]
DEFAULT_PRESETS: dict[EntryPoint, Preset] = {"python": "diffusers", "files": "framework", "http": "vllm-omni"}

# A row has the trait of a request that it applies to, a field, and each preset's value. A later row beats an earlier.
# None leaves the field to the schema, and `OWN` takes the checkpoint's. Each mode adds its rows to the common ones.
Defaults = tuple[tuple[str, str, Any, Any, Any], ...]
OWN = object()
# fmt: off
COMMON: Defaults = (
    #       field                      diffusers    framework    vLLM-Omni
    ("any", "noise_source",            "torch",     "numpy",     "torch"),
    ("any", "sigma_grid",              "scheduler", "native",    "native"),
    ("any", "use_system_prompt",       OWN,         False,       False),
    ("any", "prompt_format",           "diffusers", "framework", "vllm-omni"),
    ("any", "add_duration_template",   True,        True,        False),
    ("any", "add_resolution_template", True,        True,        False),
    ("any", "negative_metadata_mode",  "inverse",   "same",      "inverse"),
    ("any", "video_fit",               "stretch",   "crop",      "crop"),
    ("sized", "image_fit",             None,        None,        "stretch"),
)
# fmt: on


def defaults_for(preset: Preset, rows: Defaults, traits: Collection[str], model: ModelProfile) -> dict[str, Any]:
    column = get_args(Preset).index(preset)
    chosen = {name: values[column] for trait, name, *values in COMMON + rows if trait in ("any", *traits)}
    own = {name: getattr(model, name) for name, value in chosen.items() if value is OWN}
    return {name: value for name, value in chosen.items() if value is not None} | own

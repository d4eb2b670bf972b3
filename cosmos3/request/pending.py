"""Resolving a request: the presets' defaults, and the checks that several modes share."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from cosmos3.errors import InputError, warn
from cosmos3.request.locations import media_kind
from cosmos3.request.profile import ModelProfile
from cosmos3.request.schema import HINTS, NO_SPEEDUPS, Preset, TransferPart
from cosmos3.request.sizes import SIZES, nearest_aspect_ratio
from cosmos3.request.sources import FIELDS, ConfigSource
from cosmos3.request.types import FRAME_STRIDE, MAX_FRAMES

CLEAN_FRAMES = "condition_frame_indexes_vision"
CHUNK = "num_video_frames_per_chunk"  # A resolved request holds a chunk's length here, and the clip's in `num_frames`.
OVERLAP = "num_conditional_frames"
TRANSFER_FIELDS = ("control_guidance", "control_guidance_interval", *TransferPart.own_fields())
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
    """diffusers, NVIDIA's framework and vLLM-Omni have different defaults, and `preset` names whose apply.

    Python starts with `diffusers`, files and flags with `framework`, and HTTP with `vllm-omni`. Set the same preset in
    any two of them, and they make the same frames.
    """
    column = get_args(Preset).index(preset)
    chosen = {name: values[column] for trait, name, *values in COMMON + rows if trait in ("any", *traits)}
    own = {name: getattr(model, name) for name, value in chosen.items() if value is OWN}
    return {name: value for name, value in chosen.items() if value is not None} | own


@dataclass(frozen=True)
class PendingRequest:
    config: ConfigSource  # The defaults with what the user said on top. Modes change its fields in place.
    given: ConfigSource  # What the user said.
    model: ModelProfile
    has_input: bool  # An image or a video to start from.

    @property
    def fields(self) -> dict[str, Any]:
        return self.config.fields

    @property
    def mode(self) -> str:
        return self.fields["mode"]

    @property
    def hints(self) -> dict[str, Any]:
        return {name: self.fields[name] for name in HINTS if name in self.fields}

    def error(self, name: str, problem: str) -> InputError:
        return self.config.error(name, problem)

    def warn(self, name: str, problem: str) -> None:
        warn(str(self.error(name, problem)))

    def speedups_on(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.fields.get(name, NO_SPEEDUPS[name]) != NO_SPEEDUPS[name]]

    def drop(self, names: Iterable[str], when: str) -> None:
        """Remove fields that do not apply, and say so of those that the user set."""
        for name in names:
            value = self.fields.pop(name, None)
            # A run record holds every field, so the schema's own default says nothing.
            if value is not None and self.given.fields.get(name) and value != FIELDS[name].default:
                self.warn(name, f"has no effect {when}.")

    def drop_defaults(self, names: Iterable[str]) -> None:
        for name in set(names) - self.given.fields.keys():
            self.fields.pop(name, None)

    def force(self, when: str, **values: Any) -> None:
        """Set fields that can have only one value, and say so of those that the user set to another."""
        for name, value in values.items():
            if self.given.fields.get(name, value) != value:
                self.warn(name, f"has no effect {when}.")
            self.fields[name] = value

    def refuse_both(self, name: str, other: str) -> None:
        if name in self.fields and other in self.fields:
            raise self.error(name, f"and {other} are both set. Keep one.")

    def refuse_transfer_fields(self, but: Collection[str] = ()) -> None:
        for name in TRANSFER_FIELDS:
            if name in but:
                continue
            value = self.fields.pop(name, None)
            if name in self.given.fields and (name, value) != ("control_guidance", 1):  # Every run record holds that.
                raise self.error(name, f"belongs to transfer, but no hint is set. Add one of {', '.join(HINTS)}.")

    def refuse_long_clip(self, reason: str) -> None:
        if self.fields.get("num_chunks", 1) > 1 or self.fields.get("chunk_prompts"):
            name = "chunk_prompts" if self.fields.get("chunk_prompts") else "num_chunks"
            raise self.error(name, f"is set, but {reason}. Remove it.")

    def leave_rate_to(self, paths: Iterable[str | None]) -> None:
        """A video's own rate beats the defaults. `fps` is then in `model_fields_set` only if the user set it."""
        if any(path and media_kind(path) == "video" for path in paths):
            self.drop_defaults(["fps"])

    def round_up_frames(self, name: str) -> None:
        count = self.fields[name]
        if spare := (1 - count) % FRAME_STRIDE:
            self.fields[name] += spare
            self.warn(name, f"is rounded up from {count} to {count + spare}, as the model makes 4k+1 frames.")

    def resolve_size(self) -> None:
        fields, unit = self.fields, self.model.pixels_per_latent
        tier_size = SIZES[fields["resolution"]][fields["aspect_ratio"]]
        for name, default in zip(("height", "width"), tier_size, strict=True):
            side = fields.setdefault(name, default)
            if side % unit:
                nearest = max(round(side / unit), 1) * unit
                raise self.error(name, f"is {side}, but the model makes multiples of {unit}. Use {nearest}.")
        height, width = fields["height"], fields["width"]
        if (height, width) != tier_size:
            ratio = fields["aspect_ratio"] = nearest_aspect_ratio(height, width)
            if self.given.fields.get("aspect_ratio", ratio) != ratio:
                self.warn("aspect_ratio", f"has no effect, as the size is {width}x{height}.")

    def resolve_long_clip(self, chunk: int, overlap: int, has_length: bool) -> None:
        """Its length, and a prompt for each chunk. `has_length`: `num_frames` is the whole clip's already."""
        fields, stride = self.fields, chunk - overlap
        prompts = fields.get("chunk_prompts", ())
        if count := fields.get("num_chunks", 0 if has_length else len(prompts)):
            length = fields["num_frames"] = chunk + (count - 1) * stride
            if length > MAX_FRAMES:
                name = "num_chunks" if "num_chunks" in fields else "chunk_prompts"
                most = (MAX_FRAMES - overlap) // stride
                raise self.error(name, f"makes {length} frames, past {MAX_FRAMES}. Ask for {most} chunks.")
        if not prompts:
            return
        count = max(-(-(fields["num_frames"] - overlap) // stride), 1)
        if len(prompts) > count:
            raise self.error("chunk_prompts", f"has {len(prompts)} prompts for {count} chunk(s). Raise num_chunks.")
        if prompts[0] and fields.get("prompt", "") not in ("", prompts[0]):
            self.warn("prompt", "has no effect, as chunk_prompts has one for each chunk.")
        filled = [prompts[0] or fields.get("prompt", "")]
        for own in prompts[1:]:
            filled.append(own or filled[-1])  # An empty one goes on with the prompt before it.
        fields.update(prompt=filled[0], chunk_prompts=tuple(filled))

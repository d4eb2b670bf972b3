"""From what the user said to a complete `Request` that the model can make."""

from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from cosmos3.errors import suggest, warn
from cosmos3.quant.policy import ALL_NATIVE, POLICY_KEY
from cosmos3.quant.tuned import TUNED_KEY, Policy, TunedPolicy
from cosmos3.request.defaults import Door, defaults_for
from cosmos3.request.embodiments import EMBODIMENTS
from cosmos3.request.files import read_config, read_prompt
from cosmos3.request.layers import Layer, is_url, stack
from cosmos3.request.schema import ACTION_MODES, Request, Shorthand
from cosmos3.request.sizes import SIZES, nearest_aspect_ratio

FRAME_STRIDE = 4  # The VAE keeps the first frame, then packs four into each latent.
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")
VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".gif")
ACTION_FIELDS = ("domain_name", "action_path", "action_chunk_size", "raw_action_dim", "image_size", "view_point")


@dataclass(frozen=True)
class ModelProfile:
    """What a request must know of a checkpoint."""

    name: str
    defaults: Layer = field(default_factory=lambda: Layer("the checkpoint"))  # They beat the table.
    pixels_per_latent: int = 16
    is_edge: bool = False
    use_system_prompt: bool = True
    negative_prompt: str = ""  # The framework's default for videos, where the checkpoint ships it.
    has_sound: bool = False
    action_dim: int = 0
    action_domains: int = 0
    policy: Policy | None = None  # None: the weights are dense.
    pinnable: frozenset[str] = frozenset()


def media_kind(location: str) -> str | None:
    suffix = PurePosixPath(urlsplit(location).path if is_url(location) else location).suffix.lower()
    return "image" if suffix in IMAGE_SUFFIXES else "video" if suffix in VIDEO_SUFFIXES else None


def resolve(given: Layer, door: Door, model: ModelProfile, in_memory: str | None = None) -> Request:
    """`in_memory` is "image" or "video" if the caller holds the media itself, in place of a `vision_path`."""
    if "defaults_file" in given.fields:
        given = stack([read_config(Path(given.fields["defaults_file"])), given], given.source)
    mode = _choose_mode(given, in_memory)
    family = "action" if mode in ACTION_MODES else "image" if mode == "text2image" else "video"
    table = defaults_for(door, [family, mode, *([f"edge {family}"] if model.is_edge else [])])
    table.setdefault("use_system_prompt", model.use_system_prompt)
    if door == "files" and family == "video":
        table["negative_prompt"] = model.negative_prompt
    layer = stack([Layer("the defaults", table), model.defaults, given], given.source)
    fields = layer.fields
    fields["mode"] = mode
    _read_prompts(layer, given)
    if family == "action":
        _resolve_action(layer, given, model)
    else:
        _drop(layer, given, ACTION_FIELDS, f"in {mode}")
        _resolve_size(layer, given, model)
    _resolve_conditioning(layer, given)
    _resolve_precision(layer, model)
    if fields.get("enable_sound") and (not model.has_sound or family != "video"):
        reason = f"{mode} makes no sound" if model.has_sound else f"{model.name} has no sound tokenizer"
        raise layer.error("enable_sound", f"is set, but {reason}. Remove it.")
    if fields["noise_source"] == "numpy" and fields.get("seed", 0) >= 2**32:
        raise layer.error("seed", "must be below 2**32 with noise_source numpy. Choose a smaller one.")
    return Request(**{name: value for name, value in fields.items() if name not in Shorthand.model_fields})


def _choose_mode(given: Layer, in_memory: str | None) -> str:
    kind, path = in_memory, given.fields.get("vision_path")
    if path is not None and (kind := media_kind(path)) is None:
        suffixes = ", ".join(IMAGE_SUFFIXES + VIDEO_SUFFIXES)
        raise given.error("vision_path", f"is {path}, but must end in one of {suffixes}.")
    one_frame = given.fields.get("num_frames") == 1
    mode = given.fields.get("mode", f"{kind}2video" if kind else "text2image" if one_frame else "text2video")
    if mode in ACTION_MODES:
        wanted: tuple[str | None, ...] = ("video",) if mode == "inverse_dynamics" else ("image", "video")
    else:
        wanted = (None,) if mode.startswith("text") else (mode.split("2")[0],)
    if kind not in wanted:
        fix = f"Give it one {' or '.join(filter(None, wanted))}" if wanted[0] else "Remove it"
        raise given.error("vision_path", f"is {path or 'not set'}, which does not suit {mode}. {fix}, or change mode.")
    return mode


def _drop(layer: Layer, given: Layer, names: tuple[str, ...], when: str) -> None:
    for name in names:
        if layer.fields.pop(name, None) is not None and given.fields.get(name):
            warn(f"{given.sources[name]}: {name} has no effect {when}.")


def _read_prompts(layer: Layer, given: Layer) -> None:
    fields = layer.fields
    for name, path_name in (("prompt", "prompt_path"), ("negative_prompt", "negative_prompt_file")):
        if name in fields:
            _drop(layer, given, (path_name,), f"beside {name}")
        elif path_name in fields:
            fields[name] = read_prompt(Path(fields[path_name]))
    # The framework's `none` means `same`, unless this second field is false.
    keep = given.fields.get("negative_prompt_keep_metadata")
    if keep is not None and given.fields.get("negative_metadata_mode", "none") == "none":
        fields["negative_metadata_mode"] = "same" if keep else "none"


def _resolve_size(layer: Layer, given: Layer, model: ModelProfile) -> None:
    fields = layer.fields
    height, width = SIZES[fields["resolution"]][fields["aspect_ratio"]]
    for name, default in (("height", height), ("width", width)):
        if (side := fields.setdefault(name, default)) % (unit := model.pixels_per_latent):
            nearest = max(round(side / unit), 1) * unit
            raise layer.error(name, f"is {side}, but the model makes multiples of {unit}. Use {nearest}.")
    if (size := (fields["height"], fields["width"])) != (height, width):
        fields["aspect_ratio"] = nearest_aspect_ratio(*size)
        if given.fields.get("aspect_ratio", fields["aspect_ratio"]) != fields["aspect_ratio"]:
            warn(f"{given.sources['aspect_ratio']}: aspect_ratio has no effect, as the size is {size[1]}x{size[0]}.")
    if fields["mode"] == "text2image":
        if given.fields.get("num_frames", 1) != 1:
            _drop(layer, given, ("num_frames",), "in text2image")
        fields["num_frames"] = 1
    elif spare := (1 - fields["num_frames"]) % FRAME_STRIDE:
        fields["num_frames"] += spare
        warn(
            f"{layer.sources['num_frames']}: num_frames is rounded up from {fields['num_frames'] - spare} to "
            f"{fields['num_frames']}, as the model makes 4k+1 frames."
        )


def _resolve_conditioning(layer: Layer, given: Layer) -> None:
    fields, name = layer.fields, "condition_frame_indexes_vision"
    if fields["mode"] not in ("image2video", "video2video"):
        _drop(layer, given, (name,), f"in {fields['mode']}")
        return
    indexes = fields[name] = tuple(sorted(set(fields.get(name, (0,) if fields["mode"] == "image2video" else (0, 1)))))
    latent_frames = (fields["num_frames"] - 1) // FRAME_STRIDE + 1
    if not indexes or indexes[-1] >= latent_frames or len(indexes) == latent_frames:
        raise layer.error(
            name,
            f"is {list(indexes)}, but must name some, and not all, of the {latent_frames} latent frame(s) that "
            f"num_frames {fields['num_frames']} gives. Raise num_frames, or change the indexes.",
        )


def _resolve_action(layer: Layer, given: Layer, model: ModelProfile) -> None:
    fields: dict[str, Any] = layer.fields
    mode, name, chunk = fields["mode"], fields.get("domain_name"), fields["action_chunk_size"]
    if name not in EMBODIMENTS:
        raise layer.error("domain_name", f"is {name!r}, but {mode} needs a known one. {suggest(name, EMBODIMENTS)}")
    embodiment = EMBODIMENTS[name]
    if embodiment.domain >= model.action_domains or (embodiment.width or 0) > model.action_dim:
        raise layer.error("domain_name", f"is {name!r}, for which {model.name} has no action head. Change either.")
    width = fields.setdefault("raw_action_dim", embodiment.width)
    if embodiment.width not in (None, width) or (width or 0) > model.action_dim:
        raise layer.error("raw_action_dim", f"is {width}, but a row of {name!r} is {embodiment.layout}. Remove it.")
    if width is None and mode != "forward_dynamics":
        raise layer.error("raw_action_dim", f"must be set, as the width of {name!r} depends on the data set.")
    if chunk % FRAME_STRIDE:
        nearest = chunk + -chunk % FRAME_STRIDE
        raise layer.error("action_chunk_size", f"is {chunk}, but must be a multiple of 4. Use {nearest}.")
    if given.fields.get("num_frames", chunk + 1) != chunk + 1:
        _drop(layer, given, ("num_frames",), f"in {mode}, which makes action_chunk_size + 1 frames")
    _drop(layer, given, ("height", "width", "resolution", "aspect_ratio"), f"in {mode}: the input sets the size")
    if mode != "forward_dynamics":
        _drop(layer, given, ("action_path",), f"in {mode}, which predicts the actions")
    fields["num_frames"] = chunk + 1


def _resolve_precision(layer: Layer, model: ModelProfile) -> None:
    fields = layer.fields
    policy = fields.setdefault("policy", model.policy)
    source = layer.sources.get("policy", layer.source)
    key = TUNED_KEY if isinstance(policy, TunedPolicy) else POLICY_KEY
    if model.policy is None:
        fix = f"but {model.name} is dense. Make a quantized one with `cosmos3 quantize`, or remove the setting."
        if policy not in (None, ALL_NATIVE):
            raise Layer(source).error(key, f"is enabled, {fix}")
        if fields.get("attention_8bit"):
            raise layer.error("attention_8bit", f"acts on native steps, {fix}")
        fields["policy"] = None
    elif isinstance(policy, TunedPolicy):
        if unknown := sorted(set(policy.pinned_layers) - model.pinnable):
            raise Layer(source).error(key, f"pins {unknown[0]!r}, which {model.name} lacks. Tune this checkpoint.")
        if policy.num_steps != (steps := fields["num_inference_steps"]):
            warn(f"{source}: {key} was tuned for {policy.num_steps} steps, and is mapped onto {steps} by position.")

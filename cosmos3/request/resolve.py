"""From what the user said to a complete `Request` that the model can make."""

from pathlib import Path

from cosmos3.errors import warn
from cosmos3.quant.policy import ALL_NATIVE, POLICY_KEY
from cosmos3.quant.tuned import TUNED_KEY, TunedPolicy
from cosmos3.request.defaults import SHIFT_BY_TIER, SUPER_SHIFT, Door, defaults_for
from cosmos3.request.files import read_config, read_prompt
from cosmos3.request.hints import HINTS
from cosmos3.request.layers import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Layer, kind_by_name, media_kind, stack
from cosmos3.request.reasoning import refuse_reasoning
from cosmos3.request.rules.action import ACTION_FIELDS, resolve_action
from cosmos3.request.rules.draft import Draft, ModelProfile
from cosmos3.request.rules.scene import resolve_scene, resolve_sound
from cosmos3.request.rules.transfer import refuse_transfer_fields, resolve_transfer
from cosmos3.request.schema import ACTION_MODES, NO_SPEEDUPS, SKIP_FIELDS, Request, Shorthand

# The kinds of `vision_path` that each mode starts from.
STARTS_FROM: dict[str, tuple[str | None, ...]] = {
    "text2image": (None,),
    "text2video": (None,),
    "image2image": ("image",),
    "image2video": ("image",),
    "audio_image2video": ("image",),
    "video2video": ("video",),
    "inverse_dynamics": ("video",),
    "forward_dynamics": ("image", "video"),
    "policy": ("image", "video"),
}


def resolve(given: Layer, door: Door, model: ModelProfile, in_memory: str | None = None) -> Request:
    """`in_memory` is "image" or "video" if the caller holds the media itself, in place of a `vision_path`."""
    own_defaults = [read_config(Path(given.fields["defaults_file"]))] if "defaults_file" in given.fields else []
    said = stack([*own_defaults, given], given.source)
    hints = [name for name in HINTS if name in said.fields]
    kind = _input_kind(said) or in_memory
    mode = _choose_mode(said, kind, hints)
    family = "action" if mode in ACTION_MODES else "image" if mode.endswith("2image") else "video"
    layer = refuse_reasoning(stack([*_defaults(said, door, model, family, mode, hints), said], given.source))
    layer.fields["mode"] = mode
    draft = Draft(layer, given, door, model)
    _read_prompts(draft)
    if hints:
        draft.drop([name for name in ACTION_FIELDS if name != "image_size"], "in transfer")
        resolve_transfer(draft, has_input=kind is not None)
    elif family == "action":
        refuse_transfer_fields(draft)
        resolve_action(draft)
    else:
        refuse_transfer_fields(draft)
        draft.drop(ACTION_FIELDS, f"in {mode}")
        resolve_scene(draft)
    resolve_sound(draft, family == "video" and not hints, "transfer" if hints else mode)
    _resolve_distilled(draft)
    _resolve_precision(layer, model)
    _resolve_speedups(draft)
    if layer.fields["noise_source"] == "numpy" and layer.fields.get("seed", 0) >= 2**32:
        raise layer.error("seed", "must be below 2**32 with noise_source numpy. Choose a smaller one.")
    return Request(**{name: value for name, value in layer.fields.items() if name not in Shorthand.model_fields})


def _input_kind(given: Layer) -> str | None:
    if (path := given.fields.get("vision_path")) is not None and media_kind(path) is None:
        suffixes = ", ".join(IMAGE_SUFFIXES + VIDEO_SUFFIXES)
        raise given.error("vision_path", f"is {path}, but must end in one of {suffixes}.")
    kind = path and media_kind(path)
    # Under a mode that asks for it, a still GIF is a video of one frame, and an animated WebP its first frame.
    return kind if kind in STARTS_FROM.get(given.fields.get("mode", ""), (kind,)) else path and kind_by_name(path)


def _choose_mode(given: Layer, kind: str | None, hints: list[str]) -> str:
    output = "image" if given.fields.get("num_frames") == 1 and kind != "video" else "video"
    mode = given.fields.get("mode", f"{kind or 'text'}2{output}")
    if hints and mode in ACTION_MODES:
        raise given.error(hints[0], f"is a transfer hint, which {mode} cannot follow. Remove it, or change mode.")
    if not hints and kind not in (wanted := STARTS_FROM[mode]):
        fix = f"Give it one {' or '.join(filter(None, wanted))}" if wanted[0] else "Remove it"
        path = given.fields.get("vision_path", "not set")
        raise given.error("vision_path", f"is {path}, which does not suit {mode}. {fix}, or change mode.")
    return mode


def _defaults(given: Layer, door: Door, model: ModelProfile, family: str, mode: str, hints: list[str]) -> list[Layer]:
    """Weakest first."""
    traits = [family, mode, *([f"edge {family}"] if model.is_edge else []), *(["transfer"] if hints else [])]
    traits += [f"fixed {family}"] if model.fixed_sigmas else []
    table = defaults_for(door, traits + (["one hint", f"{hints[0]} alone"] if len(hints) == 1 else []))
    table.setdefault("use_system_prompt", model.use_system_prompt)
    layers = [Layer("the defaults", table), model.defaults]
    trained_on = model.action_defaults.fields.get("domain_name")
    if family == "action" and given.fields.get("domain_name", trained_on) == trained_on:
        layers.append(model.action_defaults)
    if "defaults_file" in given.fields:  # In the framework it replaces the mode's defaults, these two included.
        tier = stack([*layers, given], given.source).fields.get("resolution", "480" if model.is_edge else "720")
        table["flow_shift"] = SUPER_SHIFT if model.is_super else SHIFT_BY_TIER[tier]
    elif door == "files" and family == "video":
        table["negative_prompt"] = model.negative_prompt
    return layers


def _read_prompts(draft: Draft) -> None:
    fields, sources = draft.fields, draft.layer.sources
    for name, path_name in (("prompt", "prompt_path"), ("negative_prompt", "negative_prompt_file")):
        if name in fields:
            draft.drop([path_name], f"beside {name}")
        elif path_name in fields:
            fields[name] = read_prompt(Path(fields[path_name]))
    # The framework's `none` means `same`, unless this second field is false.
    keep, name = fields.get("negative_prompt_keep_metadata"), "negative_metadata_mode"
    if keep is not None and (name not in sources or fields[name] == "none"):
        fields[name] = "same" if keep else "none"


def _resolve_distilled(draft: Draft) -> None:
    """Its schedule is fixed, and guidance is in its weights."""
    if not (sigmas := draft.model.fixed_sigmas):
        return
    fixed = {"num_inference_steps": len(sigmas), "guidance_scale": 1.0}
    changed = [name for name, value in fixed.items() if draft.given.fields.get(name, value) != value]
    if changed and draft.door != "files":  # The framework runs such a file, so that only warns.
        name = changed[0]
        raise draft.error(name, f"must be {fixed[name]}, as {draft.model.name} is distilled. Remove it.")
    draft.drop([*changed, "flow_shift", "guidance_interval"], f"on {draft.model.name}, which is distilled")
    draft.fields.update(fixed)


def _resolve_speedups(draft: Draft) -> None:
    rules = [name for name in SKIP_FIELDS if draft.fields.get(name, NO_SPEEDUPS[name]) != NO_SPEEDUPS[name]]
    if len(rules) > 1:
        first, second, *_ = rules
        fix = f"Keep one: set {second} to {NO_SPEEDUPS[second]:g}, or {first} to {NO_SPEEDUPS[first]:g}."
        raise draft.error(second, f"cannot go with {first}, as each chooses the steps to skip. {fix}")
    if draft.mode == "inverse_dynamics" and rules == ["sea_cache"]:
        raise draft.error("sea_cache", "watches the video being denoised, and this mode has none. Use pass_budget.")
    if not draft.fields.get("sparse_attention"):
        draft.drop(["dense_attention_layers"], "without sparse_attention")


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

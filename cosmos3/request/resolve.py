"""From what the user said to a complete `Request` that the model can make."""

from pathlib import Path

from cosmos3.errors import warn
from cosmos3.quant.policy import ALL_NATIVE, POLICY_KEY, PolicyChange
from cosmos3.quant.tuned import TUNED_KEY, TunedPolicy
from cosmos3.request.defaults import SHIFT_BY_TIER, SUPER_SHIFT, EntryPoint, defaults_for
from cosmos3.request.embodiments import named_domain
from cosmos3.request.files import read_config, read_prompt
from cosmos3.request.hints import HINTS
from cosmos3.request.reasoning import refuse_reasoning
from cosmos3.request.rules.action import ACTION_FIELDS, resolve_action
from cosmos3.request.rules.causal import CAUSAL_FIELDS, choose_causal_mode, resolve_causal
from cosmos3.request.rules.chunks import CHAINED_MODES, chunk_fields, refuse_chunks, resolve_video_chunks
from cosmos3.request.rules.pending import ModelProfile, PendingRequest
from cosmos3.request.rules.scene import resolve_scene, resolve_sound
from cosmos3.request.rules.stochastic import resolve_stochastic
from cosmos3.request.rules.transfer import refuse_transfer_fields, resolve_transfer
from cosmos3.request.schema import ACTION_MODES, NO_SPEEDUPS, SKIP_FIELDS, Request, Shorthand
from cosmos3.request.sources import (
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    ConfigSource,
    kind_by_name,
    media_kind,
    parse_source,
    stack,
)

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


def resolve(given: ConfigSource, entry_point: EntryPoint, model: ModelProfile, in_memory: str | None = None) -> Request:
    """`in_memory` is "image" or "video" if the caller holds the media itself, in place of a `vision_path`."""
    own_defaults = [read_config(Path(given.fields["defaults_file"]))] if "defaults_file" in given.fields else []
    said = stack([*own_defaults, given], given.source)
    hints = [name for name in HINTS if name in said.fields]
    kind = _input_kind(said) or in_memory
    mode = choose_causal_mode(said, model, kind, hints) if model.causal else _choose_mode(said, kind, hints)
    family = "action" if mode in ACTION_MODES else "image" if mode.endswith("2image") else "video"
    family = "causal" if model.causal else family
    config = refuse_reasoning(stack([*_defaults(said, entry_point, model, family, mode, hints), said], given.source))
    config.fields["mode"] = mode
    pending = PendingRequest(config, given, entry_point, model)
    _read_prompts(pending)
    if mode not in CHAINED_MODES:
        refuse_chunks(pending, f"{mode} makes no long clips")
    if family != "causal":
        pending.drop(CAUSAL_FIELDS, f"on {model.name}, which is not causal")
    if family == "causal":
        refuse_chunks(pending, f"{model.name} is causal, and makes any num_frames in one go")
        resolve_causal(pending, has_input=kind is not None)
    elif hints:
        refuse_chunks(pending, "a transfer is as long as its control, and has one prompt")
        pending.drop([name for name in ACTION_FIELDS if name != "image_size"], "in transfer")
        resolve_transfer(pending, kind is not None, shape_from_control=kind is None and entry_point != "python")
    elif family == "action":
        refuse_transfer_fields(pending, but=["max_frames"] if mode == "inverse_dynamics" else chunk_fields(pending))
        resolve_action(pending)
    else:
        refuse_transfer_fields(pending, but=chunk_fields(pending))
        pending.drop(ACTION_FIELDS, f"in {mode}")
        resolve_scene(pending)
        if chunk_fields(pending):
            resolve_video_chunks(pending)
    resolve_sound(pending, family == "video" and not hints, "transfer" if hints else mode)
    _resolve_distilled(pending)
    _resolve_precision(config, model)
    _resolve_speedups(pending)
    resolve_stochastic(pending)
    if config.fields["noise_source"] == "numpy" and config.fields.get("seed", 0) >= 2**32:
        raise config.error("seed", "must be below 2**32 with noise_source numpy. Choose a smaller one.")
    return Request(**{name: value for name, value in config.fields.items() if name not in Shorthand.model_fields})


def resolve_defaults(given: ConfigSource, entry_point: EntryPoint, model: ModelProfile) -> Request:
    """For settings that stand behind many requests, each of which will bring its own control if it needs one."""
    if model.causal and model.lacks_control(given):
        given = stack([parse_source({model.causal.hints[0]: {}}, given.source), given], given.source)
    return resolve(given, entry_point, model)


def _input_kind(given: ConfigSource) -> str | None:
    if (path := given.fields.get("vision_path")) is not None and media_kind(path) is None:
        suffixes = ", ".join(IMAGE_SUFFIXES + VIDEO_SUFFIXES)
        raise given.error("vision_path", f"is {path}, but must end in one of {suffixes}.")
    kind = path and media_kind(path)
    # Under a mode that asks for it, a still GIF is a video of one frame, and an animated WebP its first frame.
    return kind if kind in STARTS_FROM.get(given.fields.get("mode", ""), (kind,)) else path and kind_by_name(path)


def _choose_mode(given: ConfigSource, kind: str | None, hints: list[str]) -> str:
    output = "image" if given.fields.get("num_frames") == 1 and kind != "video" else "video"
    mode = given.fields.get("mode", f"{kind or 'text'}2{output}")
    if hints and mode in ACTION_MODES:
        raise given.error(hints[0], f"is a transfer hint, which {mode} cannot follow. Remove it, or change mode.")
    if not hints and kind not in (wanted := STARTS_FROM[mode]):
        fix = f"Give it one {' or '.join(filter(None, wanted))}" if wanted[0] else "Remove it"
        path = given.fields.get("vision_path", "not set")
        raise given.error("vision_path", f"is {path}, which does not suit {mode}. {fix}, or change mode.")
    return mode


def _defaults(
    given: ConfigSource, entry_point: EntryPoint, model: ModelProfile, family: str, mode: str, hints: list[str]
) -> list[ConfigSource]:
    """Weakest first."""
    traits = [family, mode, *([f"edge {family}"] if model.is_edge else []), *(["transfer"] if hints else [])]
    traits += [f"fixed {family}"] if model.fixed_sigmas else []
    table = defaults_for(entry_point, traits + (["one hint", f"{hints[0]} alone"] if len(hints) == 1 else []))
    table.setdefault("use_system_prompt", model.use_system_prompt)
    configs = [ConfigSource("the defaults", table), model.defaults]
    trained_on = model.action_defaults.fields.get("domain_name")
    if family == "action" and named_domain(given.fields) in (None, trained_on):
        configs.append(model.action_defaults)
    if "defaults_file" in given.fields:  # In the framework it replaces the mode's defaults, these two included.
        tier = stack([*configs, given], given.source).fields.get("resolution", "480" if model.is_edge else "720")
        table["flow_shift"] = SUPER_SHIFT if model.is_super else SHIFT_BY_TIER[tier]
    elif entry_point == "files" and family == "video":
        table["negative_prompt"] = model.negative_prompt
    return configs


def _read_prompts(pending: PendingRequest) -> None:
    fields, sources = pending.fields, pending.config.sources
    for name, path_name in (("prompt", "prompt_path"), ("negative_prompt", "negative_prompt_file")):
        if name in fields:
            pending.drop([path_name], f"beside {name}")
        elif path_name in fields:
            fields[name] = read_prompt(Path(fields[path_name]))
    # The framework's `none` means `same`, unless this second field is false.
    keep, name = fields.get("negative_prompt_keep_metadata"), "negative_metadata_mode"
    if keep is not None and (name not in sources or fields[name] == "none"):
        fields[name] = "same" if keep else "none"


def _resolve_distilled(pending: PendingRequest) -> None:
    """Its schedule is fixed, and guidance is in its weights."""
    if not (sigmas := pending.model.fixed_sigmas):
        return
    fixed = {"num_inference_steps": len(sigmas), "guidance_scale": 1.0}
    changed = [name for name, value in fixed.items() if pending.given.fields.get(name, value) != value]
    if changed and pending.entry_point != "files":  # The framework runs such a file, so that only warns.
        name = changed[0]
        raise pending.error(name, f"must be {fixed[name]}, as {pending.model.name} is distilled. Remove it.")
    pending.drop([*changed, "flow_shift", "guidance_interval"], f"on {pending.model.name}, which is distilled")
    pending.fields.update(fixed)


def _resolve_speedups(pending: PendingRequest) -> None:
    rules = [name for name in SKIP_FIELDS if pending.fields.get(name, NO_SPEEDUPS[name]) != NO_SPEEDUPS[name]]
    if len(rules) > 1:
        first, second, *_ = rules
        fix = f"Keep one: set {second} to {NO_SPEEDUPS[second]:g}, or {first} to {NO_SPEEDUPS[first]:g}."
        raise pending.error(second, f"cannot go with {first}, as each chooses the steps to skip. {fix}")
    if pending.mode == "inverse_dynamics" and rules == ["sea_cache"]:
        raise pending.error("sea_cache", "watches the video being denoised, and this mode has none. Use pass_budget.")
    if not pending.fields.get("sparse_attention"):
        pending.drop(["dense_attention_layers"], "without sparse_attention")


def _resolve_precision(config: ConfigSource, model: ModelProfile) -> None:
    fields = config.fields
    policy = fields.setdefault("policy", model.policy)
    if isinstance(policy, PolicyChange):
        policy = fields["policy"] = policy.applied_to(model.policy)
    source = config.sources.get("policy", config.source)
    key = TUNED_KEY if isinstance(policy, TunedPolicy) else POLICY_KEY
    if model.policy is None:
        fix = f"but {model.name} is dense. Make a quantized one with `cosmos3 quantize`, or remove the setting."
        if policy not in (None, ALL_NATIVE):
            raise ConfigSource(source).error(key, f"is enabled, {fix}")
        if fields.get("attention_8bit"):
            raise config.error("attention_8bit", f"acts on native steps, {fix}")
        if fields.get("guidance_rounding") == "paired":
            warn(f"{config.sources['guidance_rounding']}: guidance_rounding has no effect, as {model.name} is dense.")
        fields["policy"] = None
    elif isinstance(policy, TunedPolicy):
        if unknown := sorted(set(policy.pinned_layers) - model.pinnable):
            raise ConfigSource(source).error(
                key, f"pins {unknown[0]!r}, which {model.name} lacks. Tune this checkpoint."
            )
        if policy.num_steps != (steps := fields["num_inference_steps"]):
            warn(f"{source}: {key} was tuned for {policy.num_steps} steps, and is mapped onto {steps} by position.")

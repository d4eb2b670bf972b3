"""From what the user said to a request that is ready for the loop: `resolve` it, then `read_inputs`."""

import math
from functools import partial
from pathlib import Path

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.lora import read_adapters
from cosmos3.errors import warn
from cosmos3.media.pixels import lanczos
from cosmos3.pipelines.inputs import Inputs, settle_rate, with_frames
from cosmos3.pipelines.modes import choose_mode, mode_of
from cosmos3.pipelines.modes.mode import Mode
from cosmos3.pipelines.skipping import planned_passes
from cosmos3.pipelines.solver import build_scheduler
from cosmos3.pipelines.stochastic import resolve_stochastic
from cosmos3.quant.policy import ALL_NATIVE, POLICY_KEY, PolicyChange
from cosmos3.quant.tuned import TUNED_KEY, TunedPolicy
from cosmos3.request.files import read_config, read_prompt
from cosmos3.request.locations import media_kind
from cosmos3.request.pending import DEFAULT_PRESETS, EntryPoint, PendingRequest, defaults_for
from cosmos3.request.profile import ModelProfile
from cosmos3.request.schema import ACTION_MODES, HINTS, NO_SPEEDUPS, SKIP_FIELDS, Request, Shorthand
from cosmos3.request.sources import ConfigSource, parse_source, stack
from cosmos3.request.text import refuse_reasoning
from cosmos3.runtime.tiny_decoder import check_tiny_decoder

# The framework's shift by tier, for a `defaults_file` that names none. Its largest model always takes 5.
SHIFT_BY_TIER = {"256": 3.0, "480": 5.0, "704": 10.0, "720": 10.0, "768": 10.0}
SUPER_SHIFT = 5.0
FAR = 1.5  # Times a side or a length that a model was trained on. Beyond that it still runs, but makes nonsense.


def resolve(given: ConfigSource, entry_point: EntryPoint, model: ModelProfile, in_memory: str | None = None) -> Request:
    """`in_memory` is "image" or "video" if the caller holds the media itself, in place of a `vision_path`."""
    from_file = [read_config(Path(given.fields["defaults_file"]))] if "defaults_file" in given.fields else []
    said = stack([*from_file, given], given.source)
    said.fields.setdefault("preset", model.defaults.fields.get("preset", DEFAULT_PRESETS[entry_point]))
    said.fields["mode"], mode = choose_mode(said, model, in_memory)
    config = refuse_reasoning(stack([*_defaults(said, model, mode), said], given.source))
    pending = PendingRequest(config, given, model, has_input=bool(in_memory) or "vision_path" in said.fields)
    _read_prompts(pending)
    mode.resolve_history(pending)
    mode.resolve(pending)
    if (in_memory or media_kind(config.fields.get("vision_path", ""))) != "image" or "height" not in config.fields:
        pending.drop(["image_fit"], "without an image and a size")
    _resolve_sound(pending)
    _resolve_distilled(pending)
    _resolve_precision(pending)
    _resolve_speedups(pending)
    _resolve_decoder(pending)
    resolve_stochastic(pending, returns_trajectory=entry_point == "python")
    if config.fields["noise_source"] == "numpy" and config.fields.get("seed", 0) >= 2**32:
        raise config.error("seed", "must be below 2**32 with noise_source numpy. Choose a smaller one.")
    fields = {name: value for name, value in config.fields.items() if name not in Shorthand.model_fields}
    return mode.request_type(**fields)


def resolve_defaults(given: ConfigSource, entry_point: EntryPoint, model: ModelProfile) -> Request:
    """For settings that stand behind many requests, each of which will bring its own control if it needs one."""
    if model.lacks_control(given):
        given = stack([parse_source({model.required_hints[0]: {}}, given.source), given], given.source)
    return resolve(given, entry_point, model)


def read_inputs(request: Request, checkpoint: Checkpoint, inputs: Inputs | None = None) -> tuple[Request, Inputs]:
    """Read and check the files that `request` names, and fill in what depends on them."""
    inputs = inputs or Inputs()
    if request.lora_path is not None:
        read_adapters(request.lora_path, checkpoint.model)
    if request.tiny_decoder_path is not None:
        check_tiny_decoder(request.tiny_decoder_path, checkpoint)
    if request.scheduler is not None and inputs.scheduler is None:
        build_scheduler(request.scheduler)
    if request.pass_budget < 1:
        planned_passes(checkpoint, request)  # Refuses one that is too small.
    request = settle_rate(request, checkpoint.profile)
    path = request.vision_path
    if request.image_fit == "stretch":  # To the mode, it is then an image in memory that has the right size.
        inputs = with_frames(request, inputs, partial(lanczos, size=request.size))
        request = request.with_fields(vision_path=None)
    request, inputs = mode_of(request).read_inputs(request, checkpoint, inputs)
    warn_if_untrained(request, checkpoint.profile)
    return request.with_fields(vision_path=path), inputs


def _defaults(said: ConfigSource, model: ModelProfile, mode: Mode) -> list[ConfigSource]:
    """Weakest first."""
    name = said.fields["mode"]
    medium = "image" if name.endswith("2image") else "video"
    hints = [hint for hint in HINTS if hint in said.fields]
    traits = [name, medium]
    traits += [f"edge {medium}"] if model.is_edge else []
    traits += [f"distilled {medium}"] if model.fixed_sigmas else []
    traits += ["one hint", f"{hints[0]} alone"] if len(hints) == 1 else []
    traits += ["sized"] if said.fields.keys() >= {"height", "width"} else []
    table = defaults_for(said.fields["preset"], mode.defaults, traits, model)
    configs = [ConfigSource("the defaults", table), *mode.stored_defaults(said, model)]
    if "defaults_file" in said.fields:  # In the framework it replaces the mode's defaults, these two included.
        tier = stack([*configs, said], said.source).fields.get("resolution", "480" if model.is_edge else "720")
        table["flow_shift"] = SUPER_SHIFT if model.is_super else SHIFT_BY_TIER[tier]
        table.pop("negative_prompt", None)
    return configs


def _read_prompts(pending: PendingRequest) -> None:
    fields = pending.fields
    for name, path_name in (("prompt", "prompt_path"), ("negative_prompt", "negative_prompt_file")):
        if name in fields:
            pending.drop([path_name], f"beside {name}")
        elif path_name in fields:
            fields[name] = read_prompt(Path(fields[path_name]))
    # The framework's `none` means `same`, unless this second field is false.
    keep = fields.get("negative_prompt_keep_metadata")
    is_open = "negative_metadata_mode" not in pending.config.sources or fields["negative_metadata_mode"] == "none"
    if keep is not None and is_open:
        fields["negative_metadata_mode"] = "same" if keep else "none"


def _resolve_sound(pending: PendingRequest) -> None:
    fields, model = pending.fields, pending.model
    cause = "enable_sound"
    if pending.mode == "audio_image2video":
        if "sound_path" not in fields:
            raise pending.error("sound_path", "is not set, but audio_image2video needs a sound. Give an audio file.")
        fields["enable_sound"] = True
        cause = "sound_path"
    if not fields.get("enable_sound"):
        pending.drop(["sound_path"], "without enable_sound")
    elif not model.has_sound:
        raise pending.error(cause, f"is set, but {model.name} has no sound tokenizer. Remove it.")
    elif pending.hints or not pending.mode.endswith("2video"):
        silent = "transfer" if pending.hints else pending.mode
        raise pending.error(cause, f"is set, but {silent} makes no sound. Remove it.")
    elif "sound_path" in fields and not model.encodes_sound:
        raise pending.error("sound_path", f"is set, but the sound tokenizer of {model.name} has no encoder. Remove it.")


def _resolve_distilled(pending: PendingRequest) -> None:
    """A distilled checkpoint runs its own fixed schedule, without guidance.

    These are the `-4Step` checkpoints, and any whose scheduler has a `fixed_step_sampler_config`. Another step count or
    guidance scale is an error, or a warning under the `framework` preset. A shift or a guidance interval gets a
    warning.
    """
    model = pending.model
    if not model.fixed_sigmas:
        return
    sigmas = pending.fields.get("frame_sigma_schedules", [model.fixed_sigmas])[-1]
    fixed = {"num_inference_steps": len(sigmas), "guidance_scale": 1.0}
    changed = [name for name, value in fixed.items() if pending.given.fields.get(name, value) != value]
    if changed and pending.fields["preset"] != "framework":  # The framework runs such a file, so that only warns.
        raise pending.error(changed[0], f"must be {fixed[changed[0]]}, as {model.name} is distilled. Remove it.")
    pending.drop([*changed, "flow_shift", "guidance_interval"], f"on {model.name}, which is distilled")
    pending.fields.update(fixed)


def _resolve_speedups(pending: PendingRequest) -> None:
    rules = pending.speedups_on(SKIP_FIELDS)
    if len(rules) > 1:
        first, second, *_ = rules
        fix = f"Keep one: set {second} to {NO_SPEEDUPS[second]:g}, or {first} to {NO_SPEEDUPS[first]:g}."
        raise pending.error(second, f"cannot go with {first}, as each chooses the steps to skip. {fix}")
    if not pending.fields.get("sparse_attention"):
        pending.drop(["dense_attention_layers"], "without sparse_attention")


def _resolve_decoder(pending: PendingRequest) -> None:
    is_wanted = pending.fields.get("tiny_decoder")
    if is_wanted and "tiny_decoder_path" not in pending.fields:
        raise pending.error("tiny_decoder", "needs its weights. Set tiny_decoder_path; on a server, its operator must.")
    if is_wanted is False:
        pending.fields.pop("tiny_decoder_path", None)


def _resolve_precision(pending: PendingRequest) -> None:
    fields, model = pending.fields, pending.model
    policy = fields.setdefault("policy", model.policy)
    if isinstance(policy, PolicyChange):
        policy = fields["policy"] = policy.applied_to(model.policy)
    source = ConfigSource(pending.config.sources.get("policy", pending.config.source))
    key = TUNED_KEY if isinstance(policy, TunedPolicy) else POLICY_KEY
    if model.policy is None:
        kind = f"{model.name} is dense or weight-only"
        fix = f"but {kind}. Quantize a dense checkpoint, at load or with `cosmos3 quantize`, or remove the setting."
        if policy not in (None, ALL_NATIVE):
            raise source.error(key, f"is enabled, {fix}")
        if fields.get("attention_8bit"):
            raise pending.error("attention_8bit", f"acts on native steps, {fix}")
        if fields.get("guidance_rounding") == "paired":
            pending.warn("guidance_rounding", f"has no effect, as {kind}.")
        fields["policy"] = None
    elif isinstance(policy, TunedPolicy):
        if unknown := sorted(set(policy.pinned_layers) - model.pinnable):
            raise source.error(key, f"pins {unknown[0]!r}, which {model.name} lacks. Tune this checkpoint.")
        steps = fields["num_inference_steps"]
        if policy.num_steps != steps:
            tuned_for = f"was tuned for {policy.num_steps} steps"
            warn(f"{source.source}: {key} {tuned_for}, and is mapped onto {steps} by position.")


def warn_if_untrained(request: Request, model: ModelProfile) -> None:
    """A clip or a chunk gets a warning if its size or length is outside the trained range by a factor of over 1.5.

    NVIDIA's models go by the tiers of `resolution`, with 24 to 400 frames at 256, up to 300 at 480, and up to 200 above
    that. A built-in model goes by its defaults.
    """
    # No sample is named, so that a batch says each thing once.
    if not model.trained_sizes:
        return
    scales = {size: math.sqrt(math.prod(request.size) / (size.height * size.width)) for size in model.trained_sizes}
    nearest = min(scales, key=lambda size: abs(math.log(scales[size])))
    has_actions = request.mode in ACTION_MODES
    is_padded = has_actions and request.action_canvas == "tier"
    trained = f"that {model.name} was trained on"
    if scales[nearest] > FAR or (scales[nearest] < 1 / FAR and not is_padded):
        warn(
            f"{request.width}x{request.height} is far from the sizes {trained}, so expect a poor result. "
            f"The nearest is {nearest.width}x{nearest.height}."
        )
    frames = request.chunk_frames
    if frames == 1:
        return
    if frames > FAR * nearest.most_frames:
        chunk = "action_chunk_size" if has_actions else "num_video_frames_per_chunk"
        fix = f"Lower {chunk}" if getattr(request, chunk) else "For a long clip, set num_chunks"
        warn(f"{frames} frames at once are far more than the {nearest.most_frames} {trained}. {fix}.")
    elif frames < nearest.fewest_frames / FAR and not has_actions:
        warn(f"{frames} frames are far fewer than the {nearest.fewest_frames} {trained}.")

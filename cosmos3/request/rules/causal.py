"""Causal checkpoints: each follows actions or one control video, a chunk at a time, and does nothing else."""

from cosmos3.errors import InputError, suggest, warn
from cosmos3.request.causal import MAX_REMEMBERED_FRAMES, CausalProfile
from cosmos3.request.hints import HINTS
from cosmos3.request.rules.action import ACTION_FIELDS, TEMPLATES, resolve_canvas
from cosmos3.request.rules.pending import ModelProfile, PendingRequest
from cosmos3.request.rules.scene import CLEAN_FRAMES, resolve_size, round_up_frames
from cosmos3.request.rules.transfer import CHUNK, refuse_transfer_fields, resolve_transfer
from cosmos3.request.schema import NO_SPEEDUPS, SKIP_FIELDS, Request
from cosmos3.request.sources import ConfigSource
from cosmos3.request.types import MAX_FRAMES

CAUSAL_FIELDS = ("latent_chunk_size", "window_frames", "sink_frames")
# The kinds of `vision_path` that each mode starts from.
STARTS_FROM = {"forward_dynamics": ("image", "video", None), "image2video": ("image",), "text2video": (None,)}
UNGUIDED = ("negative_prompt", "normalize_cfg", "control_guidance_interval", *TEMPLATES[2:])


def choose_causal_mode(given: ConfigSource, model: ModelProfile, kind: str | None, hints: list[str]) -> str:
    assert model.causal is not None
    if taken := model.causal.hints:
        fix = f"Give exactly one of {', '.join(taken)}."
        if not hints:
            raise given.error(taken[0], f"is not set, nor another hint, but {model.name} only follows a control. {fix}")
        if len(hints) > 1 or hints[0] not in taken:
            raise given.error(hints[-1], f"is a hint that {model.name} cannot follow here. {fix}")
        if not (mode := given.fields.get("mode", "video2video" if kind else "text2video")).endswith("2video"):
            raise given.error("mode", f"is {mode}, but {model.name} only follows a control video. Remove it.")
        return mode
    if hints:
        raise given.error(hints[0], f"is a transfer hint, but {model.name} follows actions. Use a Sim-Transfer model.")
    has_actions = given.fields.keys() & {"actions", "action_path"}
    mode = given.fields.get("mode", "forward_dynamics" if has_actions else "image2video" if kind else "text2video")
    if mode not in STARTS_FROM:
        raise given.error("mode", f"is {mode}, but {model.name} is causal. Use {' or '.join(STARTS_FROM)}.")
    if kind not in STARTS_FROM[mode]:
        fix = "Give one image" if mode == "image2video" else "Remove it"
        path = given.fields.get("vision_path", f"a {kind}" if kind else "not set")
        raise given.error("vision_path", f"is {path}, which does not suit {mode} on {model.name}. {fix}.")
    return mode


def resolve_causal(pending: PendingRequest, has_input: bool) -> None:
    causal, where = pending.model.causal, f"on {pending.model.name}, which is causal"
    assert causal is not None
    _resolve_history(pending, causal)
    for name in (*SKIP_FIELDS, "sparse_attention"):
        if pending.given.fields.get(name, NO_SPEEDUPS[name]) != NO_SPEEDUPS[name]:
            raise pending.error(name, f"cannot be used {where}: its chunks are short and take few steps. Remove it.")
    pending.drop([*SKIP_FIELDS, "sparse_attention", *UNGUIDED, "scheduler"], where)
    for name, value in (("noise_source", "torch"), ("sigma_grid", "native"), ("negative_metadata_mode", "none")):
        _fix(pending, name, value, where)
    if causal.hints:
        _resolve_control(pending, has_input, where)
    else:
        _resolve_actions(pending, causal, has_input, where)


def check_history(request: Request, model: str, frames_before: int = 0) -> None:
    if request.window_frames is None and (count := frames_before + request.num_frames) > MAX_REMEMBERED_FRAMES:
        raise InputError(
            f"{request.name}: would reach {count} frames, but {model} has no window, and remembers "
            f"{MAX_REMEMBERED_FRAMES} at most. Make fewer, or set window_frames."
        )


def _fix(pending: PendingRequest, name: str, value: object, where: str) -> None:
    if pending.given.fields.get(name, value) != value:
        warn(f"{pending.given.sources[name]}: {name} has no effect {where}.")
    pending.fields[name] = value


def _resolve_history(pending: PendingRequest, causal: CausalProfile) -> None:
    fields, model = pending.fields, pending.model.name
    if (size := fields.setdefault("latent_chunk_size", causal.chunk_size)) != causal.chunk_size:
        raise pending.error("latent_chunk_size", f"is {size}, but that of {model} is {causal.chunk_size}. Remove it.")
    if (window := fields.setdefault("window_frames", causal.window_frames)) is None:
        pending.drop(["sink_frames"], "without window_frames")
    elif causal.hints and size != 1:
        raise pending.error("window_frames", f"needs chunks of 1 latent frame, but {model} has {size}. Remove it.")
    elif window - (sinks := fields.setdefault("sink_frames", causal.sink_frames)) < 2:
        name = "sink_frames" if "sink_frames" in pending.given.fields else "window_frames"
        problem = f"leaves no recent frame: the window of {window} holds {sinks} sinks and the frame being made"
        raise pending.error(name, f"{problem}. Make window_frames at least sink_frames + 2.")


def _resolve_control(pending: PendingRequest, has_input: bool, where: str) -> None:
    fields, given = pending.fields, pending.given.fields
    pending.drop([name for name in ACTION_FIELDS if name != "image_size"], "in transfer")
    pending.drop([CHUNK], where)
    for name, value in (
        ("control_guidance", 1.0),
        ("control_attention", "joint"),
        ("num_conditional_frames", 0),
        ("num_first_chunk_conditional_frames", 0),
        ("share_vision_temporal_positions", True),
    ):
        _fix(pending, name, value, where)
    if has_input and all(fields[name].control_path for name in HINTS if name in fields) and not fields["show_input"]:
        warn(f"{pending.given.source}: the input video has no effect {where}: it reads only the control.")
        fields.pop("vision_path", None)
        has_input = False
    resolve_transfer(pending, has_input, shape_from_control="aspect_ratio" not in given)
    fields.pop(CHUNK, None)


def _resolve_actions(pending: PendingRequest, causal: CausalProfile, has_image: bool, where: str) -> None:
    fields, given = pending.fields, pending.given.fields
    _resolve_embodiment(pending, causal)
    max_frames = fields.pop("max_frames", MAX_FRAMES)
    refuse_transfer_fields(pending, but=["max_frames"] if pending.mode == "forward_dynamics" else [])
    unused = ("action_state", "action_stats_path", "view_description", "condition_video_keep", *TEMPLATES[:2])
    pending.drop([*unused, "action_chunk_size"], where)
    for name in ("use_system_prompt", "add_duration_template", "add_resolution_template"):
        _fix(pending, name, False, where)
    if fields.setdefault("action_caption", "json" if causal.has_json_caption else "text") == "text":
        pending.drop(["view_point"], "unless action_caption is json")
    if fields.get("action_normalization", "none") != "none":
        pending.drop(["action_normalization"], f"{where}: its manifest says how actions are normalised")
    if given.get(CLEAN_FRAMES) and not has_image:
        raise pending.error(CLEAN_FRAMES, "needs an image. Set vision_path, or remove it.")
    _fix(pending, CLEAN_FRAMES, (0,) if has_image else (), where)
    _resolve_shape(pending, has_image)
    if pending.mode != "forward_dynamics":
        pending.drop(["actions", "action_path"], f"in {pending.mode}. Set mode to forward_dynamics")
    elif "actions" in fields and "action_path" in fields:
        raise pending.error("actions", "and action_path are both set. Keep one.")
    elif "num_frames" not in given:  # The actions will decide.
        fields["max_frames"], fields["num_frames"] = min(max_frames, MAX_FRAMES), 1
    elif "max_frames" in given:
        raise pending.error("max_frames", "and num_frames are both set. Keep one.")
    round_up_frames(pending, "num_frames")


def _resolve_embodiment(pending: PendingRequest, causal: CausalProfile) -> None:
    fields, known, model = pending.fields, causal.embodiments, pending.model.name
    if (domain := fields.pop("domain_id", None)) is not None and "domain_name" not in pending.given.fields:
        names = [name for name in (causal.default_embodiment, *known) if known[name].domain == domain]
        if not names:
            domains = ", ".join(map(str, sorted({each.domain for each in known.values()})))
            raise pending.error("domain_id", f"is {domain}, which {model} was not trained on. Choose from: {domains}.")
        fields["domain_name"] = names[0]
    if (name := fields.setdefault("domain_name", causal.default_embodiment)) not in known:
        raise pending.error("domain_name", f"is {name!r}, which {model} was not trained on. {suggest(name, known)}")
    for field, value, own in (
        ("domain_id", domain, known[name].domain),
        ("raw_action_dim", fields.get("raw_action_dim"), known[name].width),
    ):
        if value not in (None, own):
            raise pending.error(field, f"is {value}, but on {model} that of {name!r} is {own}. Remove it.")
        fields[field] = own


def _resolve_shape(pending: PendingRequest, has_image: bool) -> None:
    """An image keeps its own size within the canvas of a tier, unless a size is set."""
    fields = pending.fields
    if not has_image:
        pending.drop(["image_size", "action_canvas"], "without an image")
        resolve_size(pending)
        return
    if "image_size" in pending.given.fields:
        pending.drop_defaults(["height", "width"])
    fields.setdefault("image_size", fields["resolution"])
    pending.drop(["aspect_ratio"], "beside an image, which sets the shape")
    if ("height" in fields) != ("width" in fields):
        pending.drop(["height", "width"], "beside an image, unless height and width are both set")
    if "height" in fields:
        fields.setdefault("action_canvas", "size")
    resolve_canvas(pending)

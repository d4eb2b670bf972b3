"""Robot actions: the embodiment, the chunk, and the units."""

from cosmos3.errors import suggest, warn
from cosmos3.request.documents import json_object
from cosmos3.request.embodiments import EMBODIMENTS, embodiment_of, named_domain
from cosmos3.request.rules.chunks import chunk_fields, resolve_action_chunks
from cosmos3.request.rules.pending import PendingRequest
from cosmos3.request.rules.scene import CLEAN_FRAMES, leave_rate_to, round_up_frames
from cosmos3.request.schema import Request
from cosmos3.request.types import FRAME_STRIDE, MAX_FRAMES

ACTION_FIELDS = (
    *("domain_name", "action_path", "actions", "action_state", "action_stats_path", "action_normalization"),
    *("action_chunk_size", "raw_action_dim", "image_size", "view_point", "view_description", "action_caption"),
    *("action_canvas", "domain_id"),
)
TEMPLATES = ("duration_template", "resolution_template", "inverse_duration_template", "inverse_resolution_template")


def resolve_action(pending: PendingRequest) -> None:
    has_length = _chunk_from_frames(pending)
    fields, mode, chunk = pending.fields, pending.mode, pending.fields["action_chunk_size"]
    _resolve_embodiment(pending)
    if chunk % FRAME_STRIDE:
        nearest = chunk + -chunk % FRAME_STRIDE
        raise pending.error("action_chunk_size", f"is {chunk}, but must be a multiple of 4. Use {nearest}.")
    if chunk_fields(pending):
        resolve_action_chunks(pending)
    elif not has_length:
        _resolve_length(pending, chunk + 1)
    if mode == "inverse_dynamics":
        leave_rate_to(pending, [fields.get("vision_path")])
    pending.drop(["resolution", "aspect_ratio"], f"in {mode}: the input and image_size set the size")
    pending.drop([CLEAN_FRAMES, "condition_video_keep", *TEMPLATES], f"in {mode}")
    pending.drop_defaults(["height", "width"])  # A run record holds them, so they are compared once the input is read.
    if ("height" in fields) != ("width" in fields):
        pending.drop(["height", "width"], f"in {mode}: the input and image_size set the size")
    resolve_canvas(pending)
    if fields["prompt_format"] != "vllm-omni" and json_object(fields.get("prompt", "")) is not None:
        source, fix = pending.config.sources["prompt"], "To use it as the caption, set prompt_format to vllm-omni."
        warn(f"{source}: prompt is JSON already, and is wrapped in a caption again. {fix}")
    if mode != "forward_dynamics":
        pending.drop(["action_path", "actions"], f"in {mode}, which predicts the actions")
    elif "actions" in fields and "action_path" in fields:
        raise pending.error("actions", "and action_path are both set. Keep one.")
    if fields.get("action_normalization") == "none":
        pending.drop(["action_stats_path"], "with action_normalization none")
    elif "action_stats_path" in fields:
        fields.setdefault("action_normalization", "quantile")
    elif "action_normalization" in fields:
        raise pending.error("action_normalization", "needs the statistics. Set action_stats_path, or remove it.")


def first_window(request: Request) -> Request:
    """Inverse dynamics on one chunk, however long its video is. Other requests stay as they are."""
    if request.mode != "inverse_dynamics":
        return request
    return request.model_copy(update={"num_frames": request.chunk_frames, "max_frames": None})


def _resolve_length(pending: PendingRequest, window: int) -> None:
    """With `max_frames`, the video will decide. A run record holds `num_frames` alone."""
    fields, asked = pending.fields, pending.given.fields.get("num_frames")
    if pending.mode != "inverse_dynamics":
        if asked not in (None, window):
            pending.drop(["num_frames"], f"in {pending.mode}, which makes action_chunk_size + 1 frames")
    elif asked in (None, 1) or "max_frames" in fields:
        if asked not in (None, window):
            pending.drop(["num_frames"], "in inverse_dynamics, if it is 1 or max_frames is set")
        fields["max_frames"] = min(fields.get("max_frames", MAX_FRAMES), MAX_FRAMES)
    else:
        return
    fields["num_frames"] = window


def _chunk_from_frames(pending: PendingRequest) -> bool:
    """vLLM-Omni's clients may give the length in frames alone. Return whether this one did."""
    given = pending.given.fields
    if (
        pending.entry_point != "http"
        or given.keys() & {"action_chunk_size", "max_frames", "num_video_frames_per_chunk"}
        or given.get("num_frames", 1) == 1
    ):
        return False
    round_up_frames(pending, "num_frames")
    pending.fields["action_chunk_size"] = pending.fields["num_frames"] - 1
    return True


def resolve_canvas(pending: PendingRequest) -> None:
    fields, unit = pending.fields, pending.model.pixels_per_latent
    if "height" not in fields:
        pending.drop(["action_canvas"], "without height and width")
    elif fields.get("action_canvas") == "size":
        pending.drop(["image_size"], "beside a size, which is the canvas")
        for name in ("height", "width"):
            if (side := max(fields[name] // unit, 1) * unit) != fields[name]:
                warn(f"{pending.config.sources[name]}: {name} is rounded to {side}, a multiple of {unit}.")
            fields[name] = side


def _resolve_embodiment(pending: PendingRequest) -> None:
    model, fields = pending.model, pending.fields
    if (asked := named_domain(pending.given.fields)) in EMBODIMENTS:
        pending.drop_defaults(["domain_id"])
    name = fields["domain_name"] = asked or named_domain(fields)
    if name is None or (name not in EMBODIMENTS and "domain_id" not in fields):
        fix = f"{suggest(name, EMBODIMENTS)} For a robot of your own, set domain_id and raw_action_dim."
        raise pending.error("domain_name", f"is {name!r}, but {pending.mode} needs a known one. {fix}")
    embodiment = embodiment_of(name, fields.get("domain_id"))
    if (domain := fields.get("domain_id", embodiment.domain)) != embodiment.domain:
        fix = "Remove it, or give your robot a domain_name of its own."
        raise pending.error("domain_id", f"is {domain}, but that of {name!r} is {embodiment.domain}. {fix}")
    if "domain_id" in fields and 0 < model.action_domains <= domain:
        raise pending.error("domain_id", f"is {domain}, but {model.name} has 0 to {model.action_domains - 1}. Use one.")
    width = fields.setdefault("raw_action_dim", embodiment.width)
    if not embodiment.takes(width):
        layout = f"{embodiment.width} values: {embodiment.layout}"
        raise pending.error("raw_action_dim", f"is {width}, but a row of {name!r} is {layout}. Remove it.")
    if domain >= model.action_domains or (width or 0) > model.action_dim:
        head = f"action head of {width} columns" if width else "action head"
        raise pending.error("domain_name", f"is {name!r}, for which {model.name} has no {head}. Change either.")
    if width is None and pending.mode != "forward_dynamics":
        raise pending.error("raw_action_dim", f"must be set, as the width of {name!r} depends on the data set.")

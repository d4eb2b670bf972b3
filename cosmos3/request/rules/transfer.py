"""Transfer: a clip that follows control videos, and takes its length from them."""

from collections.abc import Collection

from cosmos3.request.hints import HINTS, Hint
from cosmos3.request.rules.pending import PendingRequest
from cosmos3.request.rules.scene import CLEAN_FRAMES, leave_rate_to, resolve_size, round_up_frames
from cosmos3.request.sources import media_kind
from cosmos3.request.types import MAX_FRAMES

CHUNK = "num_video_frames_per_chunk"
TRANSFER_FIELDS = (
    *("control_guidance", "control_guidance_interval", "control_attention", CHUNK, "num_conditional_frames"),
    *("num_first_chunk_conditional_frames", "max_frames", "share_vision_temporal_positions"),
    *("emphasize_control_in_prompt", "show_control_condition", "show_input"),
)
PROVISIONAL_FRAMES = 93


def resolve_transfer(pending: PendingRequest, has_input: bool, shape_from_control: bool) -> None:
    """`has_input`: there is an input video beside the controls. A size that is set beats `shape_from_control`."""
    fields = pending.fields
    hints: dict[str, Hint] = {name: fields[name] for name in HINTS if name in fields}
    for name, hint in hints.items():
        if hint.control_path is not None and media_kind(hint.control_path) is None:
            raise pending.error(name, f"has the control_path {hint.control_path}, which must name a video or an image.")
    _check_weights(pending, hints)
    _resolve_shape(pending, shape_from_control)
    _resolve_length(pending, next(iter(hints.values())).control_path or fields.get("vision_path"))
    pending.drop([CLEAN_FRAMES, "condition_video_keep"], "in transfer. Set num_first_chunk_conditional_frames")
    if not has_input:
        if fields["num_first_chunk_conditional_frames"]:
            raise pending.error("num_first_chunk_conditional_frames", "needs an input video. Set vision_path.")
        pending.drop(["show_input"], "without vision_path")
    leave_rate_to(pending, [fields.get("vision_path"), *(hint.control_path for hint in hints.values())])


def refuse_transfer_fields(pending: PendingRequest, but: Collection[str] = ()) -> None:
    for name in TRANSFER_FIELDS:
        if name in but:
            continue
        value = pending.fields.pop(name, None)
        if name in pending.given.fields and (name, value) != ("control_guidance", 1):  # Every run record holds that.
            raise pending.error(name, f"belongs to transfer, but no hint is set. Add one of {', '.join(HINTS)}.")


def _check_weights(pending: PendingRequest, hints: dict[str, Hint]) -> None:
    weights, first = {hint.weight for hint in hints.values()}, next(iter(hints))
    if weights == {0}:
        raise pending.error(first, "has weight 0, and so has every hint. Give one a positive weight.")
    if len(weights) > 1:
        if pending.given.fields.get("control_attention") == "joint":
            raise pending.error("control_attention", "is 'joint', which cannot weigh the hints. Use 'weighted'.")
        pending.fields["control_attention"] = "weighted"


def _resolve_shape(pending: PendingRequest, from_control: bool) -> None:
    fields = pending.fields
    if not from_control or fields.keys() & {"height", "width"}:
        pending.drop(["image_size"], "in a transfer whose size is set")
        resolve_size(pending)
    else:
        pending.drop(["aspect_ratio"], "in transfer without vision_path: the first control video sets it")
        fields.setdefault("image_size", fields["resolution"])


def _resolve_length(pending: PendingRequest, first_control: str | None) -> None:
    fields, asked = pending.fields, pending.given.fields.get("num_frames")
    if pending.entry_point != "files":
        fields["max_frames"] = min(fields["max_frames"], asked or MAX_FRAMES)
    elif asked != fields["max_frames"]:  # In a run record they are equal.
        pending.drop(["num_frames"], "in transfer, which is as long as its first control video. Set max_frames")
    fields["max_frames"] = min(fields["max_frames"], MAX_FRAMES)
    if fields["max_frames"] == 1 or media_kind(first_control or "") == "image":
        fields[CHUNK] = 1
    if CHUNK in fields:
        round_up_frames(pending, CHUNK)
    fields["num_frames"] = min(fields.get(CHUNK, PROVISIONAL_FRAMES), fields["max_frames"])

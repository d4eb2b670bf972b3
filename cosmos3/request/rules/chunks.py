"""Long clips: a video made as a chain of chunks, each starting from the last frames of the one before.

As in transfer, a resolved request holds the whole length in `num_frames`, and a chunk's in `CHUNK`.
"""

from cosmos3.errors import warn
from cosmos3.request.rules.pending import PendingRequest
from cosmos3.request.rules.scene import round_up_frames
from cosmos3.request.rules.transfer import CHUNK
from cosmos3.request.types import FRAME_STRIDE, MAX_FRAMES

OVERLAP = "num_conditional_frames"
DEFAULT_OVERLAP = 5  # What video2video starts from: one frame alone shows no motion.
CHAINED_MODES = ("text2video", "image2video", "video2video", "forward_dynamics")


def chunk_fields(pending: PendingRequest) -> tuple[str, ...]:
    """Those of transfer's fields that this request takes too, if it is a long clip."""
    fields = pending.fields
    asks = ("num_chunks", "chunk_prompts", CHUNK, *(["max_frames"] if pending.mode == "forward_dynamics" else []))
    if pending.mode not in CHAINED_MODES or not any(map(fields.get, asks)):
        return ()
    return CHUNK, "max_frames" if pending.mode == "forward_dynamics" else OVERLAP


def refuse_chunks(pending: PendingRequest, reason: str) -> None:
    if pending.fields.get("num_chunks", 1) > 1 or pending.fields.get("chunk_prompts"):
        name = "chunk_prompts" if pending.fields.get("chunk_prompts") else "num_chunks"
        raise pending.error(name, f"is set, but {reason}. Remove it.")


def resolve_video_chunks(pending: PendingRequest) -> None:
    fields = pending.fields
    has_length = CHUNK in fields and "num_frames" in pending.given.fields
    if CHUNK in fields:
        round_up_frames(pending, CHUNK)
    chunk = fields.setdefault(CHUNK, fields["num_frames"])
    if (overlap := fields.setdefault(OVERLAP, DEFAULT_OVERLAP)) % FRAME_STRIDE != 1:
        raise pending.error(OVERLAP, f"is {overlap}, but must be 4k+1, as only whole latents are given. Use 1 or 5.")
    if max(overlap, FRAME_STRIDE * max(fields.get("condition_frame_indexes_vision", [0])) + 1) >= chunk:
        name = CHUNK if CHUNK in pending.given.fields else "num_frames"
        raise pending.error(name, f"is {chunk}, which leaves a chunk no new frame. Raise it, or lower {OVERLAP}.")
    _resolve_length(pending, chunk, overlap, has_length)
    if fields.get("enable_sound") and fields["num_frames"] > chunk:
        raise pending.error("enable_sound", "is set, but a clip of several chunks has no sound. Remove either.")


def resolve_action_chunks(pending: PendingRequest) -> None:
    """With `max_frames`, the actions will decide the length. A run record holds `num_frames` alone."""
    fields, window = pending.fields, pending.fields["action_chunk_size"] + 1
    has_length = CHUNK in fields and "num_frames" in pending.given.fields
    if fields.get(CHUNK, window) != window or not has_length:
        pending.drop([CHUNK], "in forward_dynamics, whose chunks are action_chunk_size + 1 frames")
    if not has_length and pending.given.fields.get("num_frames", window) != window:
        pending.drop(["num_frames"], "in forward_dynamics, where the chunks or the actions set the length")
    fields[CHUNK] = window
    if "max_frames" in fields and "num_chunks" in fields:
        raise pending.error("max_frames", "and num_chunks are both set. Keep one.")
    if "max_frames" in fields:
        fields["max_frames"] = fields["num_frames"] = min(max(fields["max_frames"], 2), MAX_FRAMES)
        has_length = True
    _resolve_length(pending, window, 1, has_length)


def _count(pending: PendingRequest) -> int | None:
    return pending.fields.get("num_chunks") or len(pending.fields.get("chunk_prompts", ())) or None


def _resolve_length(pending: PendingRequest, chunk: int, overlap: int, has_length: bool) -> None:
    """`has_length`: `num_frames` is the whole clip's already."""
    fields, stride = pending.fields, chunk - overlap
    if (count := fields.get("num_chunks") if has_length else _count(pending)) is not None:
        fields["num_frames"] = chunk + (count - 1) * stride
        if fields["num_frames"] > MAX_FRAMES:
            name, most = "num_chunks" if "num_chunks" in fields else "chunk_prompts", (MAX_FRAMES - overlap) // stride
            raise pending.error(name, f"makes {fields['num_frames']} frames, past {MAX_FRAMES}. Ask for {most} chunks.")
    if pending.mode != "forward_dynamics":
        fields[CHUNK] = min(chunk, fields["num_frames"])
    _resolve_prompts(pending, max(-(-(fields["num_frames"] - overlap) // stride), 1))


def _resolve_prompts(pending: PendingRequest, count: int) -> None:
    """An empty one, or a missing one, goes on with the prompt before it."""
    fields = pending.fields
    if not (prompts := fields.get("chunk_prompts")):
        return
    if len(prompts) > count:
        raise pending.error("chunk_prompts", f"has {len(prompts)} prompts for {count} chunk(s). Raise num_chunks.")
    if prompts[0] and fields.get("prompt", "") not in ("", prompts[0]):
        warn(f"{pending.config.sources.get('prompt')}: prompt has no effect, as chunk_prompts has one for each chunk.")
    filled = [prompts[0] or fields.get("prompt", "")]
    for own in prompts[1:]:
        filled.append(own or filled[-1])
    fields["prompt"], fields["chunk_prompts"] = filled[0], tuple(filled)

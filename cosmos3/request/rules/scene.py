"""Images and videos: their size, their length, what they continue, and their sound."""

from cosmos3.errors import warn
from cosmos3.request.rules.pending import PendingRequest
from cosmos3.request.sizes import SIZES, nearest_aspect_ratio
from cosmos3.request.sources import media_kind
from cosmos3.request.types import FRAME_STRIDE

CLEAN_FRAMES = "condition_frame_indexes_vision"
DEFAULT_CLEAN_FRAMES = {"image2video": (0,), "audio_image2video": (0,), "video2video": (0, 1)}


def resolve_scene(pending: PendingRequest) -> None:
    fields, shape = pending.fields, ("resolution", "aspect_ratio")
    keeps_shape = not (fields.keys() & {"height", "width"} or pending.given.fields.keys() >= set(shape))
    if pending.mode == "image2image" and keeps_shape:
        pending.drop(shape, "in image2image, unless resolution and aspect_ratio are both set")
    else:
        resolve_size(pending)
    if pending.mode.endswith("2image"):
        if pending.given.fields.get("num_frames", 1) != 1:
            pending.drop(["num_frames"], f"in {pending.mode}")
        fields["num_frames"] = 1
    else:
        round_up_frames(pending, "num_frames")
    _resolve_clean_frames(pending)
    if pending.mode == "video2video":
        leave_rate_to(pending, [fields.get("vision_path")])


def leave_rate_to(pending: PendingRequest, paths: list[str | None]) -> None:
    """A video's own rate beats the defaults. `fps` is then in `model_fields_set` only if the user set it."""
    if any(path and media_kind(path) == "video" for path in paths):
        pending.drop_defaults(["fps"])


def resolve_size(pending: PendingRequest) -> None:
    fields, given = pending.fields, pending.given
    height, width = SIZES[fields["resolution"]][fields["aspect_ratio"]]
    for name, default in (("height", height), ("width", width)):
        if (side := fields.setdefault(name, default)) % (unit := pending.model.pixels_per_latent):
            nearest = max(round(side / unit), 1) * unit
            raise pending.error(name, f"is {side}, but the model makes multiples of {unit}. Use {nearest}.")
    if (size := (fields["height"], fields["width"])) != (height, width):
        fields["aspect_ratio"] = nearest_aspect_ratio(*size)
        if given.fields.get("aspect_ratio", fields["aspect_ratio"]) != fields["aspect_ratio"]:
            warn(f"{given.sources['aspect_ratio']}: aspect_ratio has no effect, as the size is {size[1]}x{size[0]}.")


def round_up_frames(pending: PendingRequest, name: str) -> None:
    if spare := (1 - (count := pending.fields[name])) % FRAME_STRIDE:
        pending.fields[name] += spare
        source = pending.config.sources[name]
        warn(f"{source}: {name} is rounded up from {count} to {count + spare}, as the model makes 4k+1 frames.")


def resolve_sound(pending: PendingRequest, possible: bool, what: str) -> None:
    fields, model, cause = pending.fields, pending.model, "enable_sound"
    if pending.mode == "audio_image2video":
        if "sound_path" not in fields:
            raise pending.error("sound_path", "is not set, but audio_image2video needs a sound. Give an audio file.")
        fields["enable_sound"], cause = True, "sound_path"
    if not fields.get("enable_sound"):
        pending.drop(["sound_path"], "without enable_sound")
    elif not (model.has_sound and possible):
        reason = f"{what} makes no sound" if model.has_sound else f"{model.name} has no sound tokenizer"
        raise pending.error(cause, f"is set, but {reason}. Remove it.")
    elif "sound_path" in fields and not model.encodes_sound:
        raise pending.error("sound_path", f"is set, but the sound tokenizer of {model.name} has no encoder. Remove it.")


def _resolve_clean_frames(pending: PendingRequest) -> None:
    fields = pending.fields
    if pending.mode != "video2video":
        pending.drop(["condition_video_keep"], f"in {pending.mode}")
    if pending.mode not in DEFAULT_CLEAN_FRAMES:
        pending.drop([CLEAN_FRAMES], f"in {pending.mode}")
        return
    indexes = fields[CLEAN_FRAMES] = tuple(sorted(set(fields.get(CLEAN_FRAMES, DEFAULT_CLEAN_FRAMES[pending.mode]))))
    latent_frames = (fields["num_frames"] - 1) // FRAME_STRIDE + 1
    if not indexes or indexes[-1] >= latent_frames or len(indexes) == latent_frames:
        raise pending.error(
            CLEAN_FRAMES,
            f"is {list(indexes)}, but must name some, and not all, of the {latent_frames} latent frame(s) that "
            f"num_frames {fields['num_frames']} gives. Raise num_frames, or change the indexes.",
        )

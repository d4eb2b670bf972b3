"""Images and videos: their size, their length, what they continue, and their sound."""

from cosmos3.errors import warn
from cosmos3.request.layers import media_kind
from cosmos3.request.rules.draft import Draft
from cosmos3.request.sizes import SIZES, nearest_aspect_ratio
from cosmos3.request.types import FRAME_STRIDE

CLEAN_FRAMES = "condition_frame_indexes_vision"
DEFAULT_CLEAN_FRAMES = {"image2video": (0,), "audio_image2video": (0,), "video2video": (0, 1)}


def resolve_scene(draft: Draft) -> None:
    fields, shape = draft.fields, ("resolution", "aspect_ratio")
    keeps_shape = not (fields.keys() & {"height", "width"} or draft.given.fields.keys() >= set(shape))
    if draft.mode == "image2image" and keeps_shape:
        draft.drop(shape, "in image2image, unless resolution and aspect_ratio are both set")
    else:
        resolve_size(draft)
    if draft.mode.endswith("2image"):
        if draft.given.fields.get("num_frames", 1) != 1:
            draft.drop(["num_frames"], f"in {draft.mode}")
        fields["num_frames"] = 1
    else:
        round_up_frames(draft, "num_frames")
    _resolve_clean_frames(draft)
    if draft.mode == "video2video":
        leave_rate_to(draft, [fields.get("vision_path")])


def leave_rate_to(draft: Draft, paths: list[str | None]) -> None:
    """A video's own rate beats the defaults. `fps` is then in `model_fields_set` only if the user set it."""
    if any(path and media_kind(path) == "video" for path in paths):
        draft.drop_defaults(["fps"])


def resolve_size(draft: Draft) -> None:
    fields, given = draft.fields, draft.given
    height, width = SIZES[fields["resolution"]][fields["aspect_ratio"]]
    for name, default in (("height", height), ("width", width)):
        if (side := fields.setdefault(name, default)) % (unit := draft.model.pixels_per_latent):
            nearest = max(round(side / unit), 1) * unit
            raise draft.error(name, f"is {side}, but the model makes multiples of {unit}. Use {nearest}.")
    if (size := (fields["height"], fields["width"])) != (height, width):
        fields["aspect_ratio"] = nearest_aspect_ratio(*size)
        if given.fields.get("aspect_ratio", fields["aspect_ratio"]) != fields["aspect_ratio"]:
            warn(f"{given.sources['aspect_ratio']}: aspect_ratio has no effect, as the size is {size[1]}x{size[0]}.")


def round_up_frames(draft: Draft, name: str) -> None:
    if spare := (1 - (count := draft.fields[name])) % FRAME_STRIDE:
        draft.fields[name] += spare
        source = draft.layer.sources[name]
        warn(f"{source}: {name} is rounded up from {count} to {count + spare}, as the model makes 4k+1 frames.")


def resolve_sound(draft: Draft, possible: bool, what: str) -> None:
    fields, model, cause = draft.fields, draft.model, "enable_sound"
    if draft.mode == "audio_image2video":
        if "sound_path" not in fields:
            raise draft.error("sound_path", "is not set, but audio_image2video needs a sound. Give an audio file.")
        fields["enable_sound"], cause = True, "sound_path"
    if not fields.get("enable_sound"):
        draft.drop(["sound_path"], "without enable_sound")
    elif not (model.has_sound and possible):
        reason = f"{what} makes no sound" if model.has_sound else f"{model.name} has no sound tokenizer"
        raise draft.error(cause, f"is set, but {reason}. Remove it.")
    elif "sound_path" in fields and not model.encodes_sound:
        raise draft.error("sound_path", f"is set, but the sound tokenizer of {model.name} has no encoder. Remove it.")


def _resolve_clean_frames(draft: Draft) -> None:
    fields = draft.fields
    if draft.mode != "video2video":
        draft.drop(["condition_video_keep"], f"in {draft.mode}")
    if draft.mode not in DEFAULT_CLEAN_FRAMES:
        draft.drop([CLEAN_FRAMES], f"in {draft.mode}")
        return
    indexes = fields[CLEAN_FRAMES] = tuple(sorted(set(fields.get(CLEAN_FRAMES, DEFAULT_CLEAN_FRAMES[draft.mode]))))
    latent_frames = (fields["num_frames"] - 1) // FRAME_STRIDE + 1
    if not indexes or indexes[-1] >= latent_frames or len(indexes) == latent_frames:
        raise draft.error(
            CLEAN_FRAMES,
            f"is {list(indexes)}, but must name some, and not all, of the {latent_frames} latent frame(s) that "
            f"num_frames {fields['num_frames']} gives. Raise num_frames, or change the indexes.",
        )

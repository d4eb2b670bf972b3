"""Opening what earlier releases stored, so that it still runs and its clips stay finished."""

from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from cosmos3.errors import InputError, warn
from cosmos3.request.locations import is_url, kind_by_name, media_kind
from cosmos3.request.schema import Request
from cosmos3.request.sizes import SIZES

FORMAT_VERSION = 1  # Of sample files, config files and run records. A file without one is version 1.
# What a run record without a field ran with. A new field needs a line only if that is not its default.
ADDED_FIELDS = {"guidance_rounding": "separate"}
STEP_CACHE = "step_cache"  # A rule for skipping steps that is gone.
# The first release told a picture's kind by its suffix, and these fields followed from that.
KINDS_BY_SUFFIX = {".gif": "video", ".webp": "image", ".png": "image"}
FIELDS_BY_KIND = ("mode", "condition_frame_indexes_vision", "num_frames", "max_frames", "num_video_frames_per_chunk")


def upgrade(fields: dict[str, Any], source: str) -> dict[str, Any]:
    """The fields of a sample file, a config file or a run record, as this release reads them."""
    fields = dict(fields)
    version = fields.pop("format_version", FORMAT_VERSION)
    if version not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        raise InputError(
            f"{source}: format_version is {version!r}, but this release reads {FORMAT_VERSION}. Upgrade cosmos3."
        )
    if "run" in fields and fields.get("mode") != "reasoner":
        fields = ADDED_FIELDS | fields
    return drop_step_cache(fields, source)


def drop_step_cache(fields: dict[str, Any], source: str) -> dict[str, Any]:
    if fields.get(STEP_CACHE) not in (None, 0, "0"):
        warn(f"{source}: step_cache has been removed, so it skips no steps. Set pass_budget in its place.")
    return {name: value for name, value in fields.items() if name != STEP_CACHE}


def first_server_defaults(is_action: bool) -> dict[str, Any]:
    """Those that have changed since the first release, under which its stored jobs must still run."""
    defaults = {"prompt_format": "framework", "negative_metadata_mode": "none"}
    return defaults | {"image_size": "256", "action_canvas": "tier"} if is_action else defaults


def recorded_value(record: dict[str, Any], name: str) -> Any:
    """Also for a field that is newer than the record."""
    field = Request.model_fields.get(name)
    if name in record or field is None or field.is_required():
        return record.get(name)
    return ADDED_FIELDS.get(name, to_jsonable_python(field.default))


def may_differ(record: dict[str, Any], request: Request) -> set[str]:
    """The fields in which a record may differ from `request`, whose media is unread, and still be its result."""
    names = {"preset", STEP_CACHE}  # A preset only chooses other fields, which are compared.
    if request.guidance_rounding == "auto":
        names.add("guidance_rounding")
    if "preset" not in record:  # Both earlier releases told a picture behind a URL by its name.
        urls = filter(is_url, (request.vision_path or "", *request.played_paths))
        if any(kind_by_name(url) != media_kind(url) for url in urls):
            names.update((*FIELDS_BY_KIND, "fps", "image_fit"))
    is_of_first_release = "pass_budget" not in record and record.get("mode") != "reasoner"
    if is_of_first_release:
        names.update(_resolved_otherwise(record, request))
    return names


def _resolved_otherwise(record: dict[str, Any], request: Request) -> list[str]:
    """By the first release, which also took neither a video's length nor its rate from the file."""
    if request.latent_chunk_size is not None:  # It took a causal checkpoint for an ordinary one, with its defaults.
        return [name for name in Request.model_fields if name not in ("prompt", "seed", "lora_path", "lora_scale")]
    names: list[str] = [name for name in ("num_frames", "fps") if name in request.media_decides]
    for path in filter(None, (request.vision_path, *request.played_paths)):
        if KINDS_BY_SUFFIX.get(Path(path).suffix.lower()) not in (None, media_kind(path)):
            names += FIELDS_BY_KIND
    is_distilled = request.flow_shift is None and request.guidance_scale == 1
    own_tier = SIZES["768" if request.mode.endswith("2image") else "480"]
    sizes = (record.get("height"), record.get("width")), (request.height, request.width)
    if is_distilled and any(sizes == (SIZES["720"][ratio], own_tier[ratio]) for ratio in SIZES["720"]):
        names += ["height", "width", "aspect_ratio"]  # It ran such a checkpoint at tier 720.
    return names

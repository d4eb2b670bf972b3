"""Results that an earlier release got wrong. They still count as finished, and the user is told.

When a fix changes what a request gives, raise `RESULTS_VERSION` if it has been released, and add a row here.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from cosmos3.batch.misread import misread
from cosmos3.errors import collect_warnings
from cosmos3.request.schema import Request
from cosmos3.request.sizes import SIZES
from cosmos3.request.sources import media_kind

Record = dict[str, Any]


class Correction(NamedTuple):
    version: int  # The first `run.results_version` that has it. A record without one has 1.
    # What was wrong, if anything, given the stored record, the planned one, and the request before its media is read.
    fault: Callable[[Record, Record, Request], str | None]
    fields: tuple[str, ...] = ()  # Those that the same sample now resolves differently.


def _one_window(stored: Record, planned: Record, request: Request) -> str | None:
    then, now = stored.get("num_frames"), planned["num_frames"]
    if stored.get("mode") == request.mode == "inverse_dynamics" and then != now:
        return f"it labels {then} frames of a video that has {now}"
    return None


def _rate_ignored(stored: Record, planned: Record, request: Request) -> str | None:
    then, now = stored.get("fps"), planned["fps"]
    if "fps" in request.media_decides and then != now:
        return f"it takes a video of {now:g} fps for one of {then}"
    return None


def _kind_by_name(stored: Record, planned: Record, request: Request) -> str | None:
    """Among picture files, version 1 took every GIF for a video and all others for stills."""
    paths = [request.vision_path, *(hint.control_path for hint in request.hints.values())]
    for path in filter(None, paths) if stored.get("mode") != request.mode or request.hints else ():
        then = {".gif": "video", ".webp": "image", ".png": "image"}.get(Path(path).suffix.lower())
        if then not in (None, now := media_kind(path)):
            return f"it does not read {Path(path).name} as the {now} that it is"
    return None


def _misread(stored: Record, planned: Record, request: Request) -> str | None:
    return misread(request.model_copy(update={"raw_action_dim": planned.get("raw_action_dim")}))


def _distilled_tier(stored: Record, planned: Record, request: Request) -> str | None:
    is_distilled = request.flow_shift is None and request.guidance_scale == 1  # Files have a shift otherwise.
    tier = "768" if request.mode.endswith("2image") else "480"
    then, now = ((record.get("height"), record.get("width")) for record in (stored, planned))
    for ratio, old in SIZES["720"].items() if is_distilled and then != now else ():
        # A side that the sample sets has stayed as it was.
        if all(a == b or (a, b) == (c, d) for a, b, c, d in zip(then, now, old, SIZES[tier][ratio], strict=True)):
            return f"it is at tier 720, but the checkpoint's own is {tier}"
    return None


def _control_token(stored: Record, planned: Record, request: Request) -> str | None:
    found = re.search(r"<\|(?:im|vision)_(?:start|end)\|>|<\|endoftext\|>", request.prompt + request.negative_prompt)
    return found and f"it reads {found[0]} in a prompt as a control token, not as text"


def _causal_as_ordinary(stored: Record, planned: Record, request: Request) -> str | None:
    return None if request.latent_chunk_size is None else "it runs a causal checkpoint as an ordinary one"


BY_KIND = ("mode", "condition_frame_indexes_vision", "num_frames", "max_frames", "num_video_frames_per_chunk")
CORRECTIONS = (
    Correction(2, _one_window, ("num_frames",)),
    Correction(2, _rate_ignored, ("fps",)),
    Correction(2, _kind_by_name, BY_KIND),
    Correction(2, _misread),
    Correction(2, _control_token),
    Correction(2, _distilled_tier, ("height", "width", "aspect_ratio")),
    Correction(2, _causal_as_ordinary, tuple(Request.model_fields)),  # It has other defaults throughout.
)


def corrections_since(stored: Record, planned: Record, request: Request) -> dict[str, tuple[str, ...]]:
    """Each fault that the stored result has, and the fields that may differ because it was corrected."""
    version = stored["run"].get("results_version")
    later = [row for row in CORRECTIONS if not isinstance(version, int) or version < row.version]
    with collect_warnings([]):  # Planning has read these files, and said it all.
        return {fault: row.fields for row in later if (fault := row.fault(stored, planned, request))}

"""Results that an earlier release got wrong. They still count as finished, and the user is told.

When a fix changes what a request gives, raise `RESULTS_VERSION` if it has been released, and add a row here.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from cosmos3.request.schema import Request

Record = dict[str, Any]


class Correction(NamedTuple):
    version: int  # The first `run.results_version` that has it. A record without one has 1.
    fields: tuple[str, ...]  # Those that the same sample now resolves differently.
    # What was wrong, if anything, given the stored record, the planned one, and the request before its media is read.
    fault: Callable[[Record, Record, Request], str | None]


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


CORRECTIONS = (
    Correction(2, ("num_frames",), _one_window),
    Correction(2, ("fps",), _rate_ignored),
)


def corrections_since(stored: Record, planned: Record, request: Request) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each fault that the stored result has, and the fields that may differ because it was corrected."""
    version = stored["run"].get("results_version")
    for correction in CORRECTIONS:
        is_older = not isinstance(version, int) or version < correction.version
        if is_older and (fault := correction.fault(stored, planned, request)):
            yield fault, correction.fields

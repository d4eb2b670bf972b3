"""The rows of a comparison, checked before any weights load."""

from collections.abc import Sequence
from dataclasses import dataclass

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.errors import InputError, warn
from cosmos3.request.schema import SPEEDUP_FIELDS, Request

MAY_DIFFER = {"policy", "num_inference_steps", *SPEEDUP_FIELDS}
SHAPE_FIELDS = ("mode", "num_frames", "height", "width")


@dataclass(frozen=True)
class Candidate:
    name: str
    checkpoint: Checkpoint
    requests: Sequence[Request]  # One for each sample.
    flags: str


def check_settings(source: str, requests: Sequence[Request], without: Sequence[Request]) -> None:
    """`without` holds the same samples without the policy's settings."""
    if changed := _differences(requests, without):
        raise InputError(
            f"{source}: {changed[0]} would differ between the runs compared. Give it with --config or --set."
        )


def check_checkpoint(
    source: str, checkpoint: Checkpoint, requests: Sequence[Request], first: Checkpoint, on_first: Sequence[Request]
) -> None:
    """A checkpoint's stored defaults may make other requests of the same samples."""
    if (checkpoint.model, checkpoint.vae) != (first.model, first.vae):
        raise InputError(
            f"{source}: has another architecture than {first.source.name}, so their clips would have nothing in "
            "common. Compare checkpoints made from one model, and give one of them with --model."
        )
    changed = _differences(requests, on_first)
    problem = f"{source}: its defaults differ from those of {first.source.name} in {', '.join(changed)}"
    if set(changed) & set(SHAPE_FIELDS):
        raise InputError(f"{problem}. Give every run the same with --set.")
    if changed:
        warn(f"{problem}, which lowers its PSNR. Give every run the same with --set.")


def _differences(requests: Sequence[Request], others: Sequence[Request]) -> list[str]:
    if len(requests) != len(others):
        return ["num_outputs"]
    pairs, names = list(zip(requests, others, strict=True)), Request.model_fields.keys() - MAY_DIFFER
    return sorted(name for name in names if any(getattr(a, name) != getattr(b, name) for a, b in pairs))

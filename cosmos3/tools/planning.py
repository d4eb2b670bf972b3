"""What a sample will be, worked out without weights."""

from pathlib import Path
from typing import Any

from cosmos3.api.record import make_record
from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.device import Placement
from cosmos3.checkpoint.lora import lora_file
from cosmos3.errors import warn
from cosmos3.media.fetch import digest, local_file
from cosmos3.pipelines.inputs import read_inputs
from cosmos3.pipelines.memory import plan_memory
from cosmos3.pipelines.precision import PrecisionPlan
from cosmos3.request.schema import Request


def media_of(request: Request) -> dict[str, str]:
    return {name: path for name in ("vision_path", "action_path") if (path := getattr(request, name)) is not None}


def input_digests(request: Request) -> dict[str, str]:
    digests = {name: digest(local_file(path)) for name, path in media_of(request).items()}
    return digests | ({"lora_path": digest(lora_file(request.lora_path))} if request.lora_path else {})


def plan_record(checkpoint: Checkpoint, placement: Placement, request: Request, dry_run: bool) -> dict[str, Any]:
    """Check a sample's media and memory, and return the record that it is expected to leave."""
    absent = {name: path for name, path in media_of(request).items() if dry_run and not Path(path).is_file()}
    for name, path in absent.items():
        warn(f"{request.name}: {name} {path} is not a local file, so it is unchecked and what depends on it is null.")
    if not absent:
        request, _ = read_inputs(request, checkpoint)
    memory = None if request.height is None else plan_memory(checkpoint, placement, request)
    precision = PrecisionPlan.of(request, checkpoint.declared_formats, placement.device)
    digests = None if absent else input_digests(request)
    return make_record(checkpoint, placement, precision, memory, precision.trace(), input_sha256=digests)

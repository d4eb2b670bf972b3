"""Generating many samples: one that fails does not stop the others."""

import sys
from collections.abc import Sequence
from typing import Any

from cosmos3.api.guardrail import Guardrail
from cosmos3.api.output import clip_of
from cosmos3.api.run import run
from cosmos3.checkpoint.load import Model
from cosmos3.media.pixels import to_bytes
from cosmos3.pipelines.inputs import read_inputs
from cosmos3.request.schema import Request
from cosmos3.tools.destinations import Destination
from cosmos3.tools.planning import input_digests


def generate_all(model: Model, jobs: Sequence[tuple[Request, Destination]], guardrail: Guardrail) -> int:
    """Print each file's path as it is finished, and return how many samples failed."""
    failures = 0
    for request, destination in jobs:
        try:
            _generate(model, request, destination, guardrail, {"leave": len(jobs) == 1, "disable": None})
            print(destination.media, flush=True)
        except Exception as error:
            failures += 1
            print(f"error: {request.name} failed: {str(error).removeprefix(f'{request.name}: ')}", file=sys.stderr)
    return failures


def _generate(
    model: Model, request: Request, destination: Destination, guardrail: Guardrail, progress: dict[str, Any]
) -> None:
    digests = input_digests(request)
    result, record = run(model, *read_inputs(request, model.checkpoint), guardrail, progress)
    record["run"]["input_sha256"] = digests
    content = {} if result.action is None else {"action": result.action.tolist()}
    destination.write(clip_of(map(to_bytes, result.frames), result.sound, record), record, content)

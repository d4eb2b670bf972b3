"""A run record is a JSON file that holds a request in full, and what ran it. It is itself a sample file.

Running it gives the same bytes on the same machine and versions, and warns if the weights or the input files have
changed. Beside every request field, it holds these keys:

- `format_version` is 1. It is also 1 when absent, as in sample and config files, and a newer one is refused.
- `precision_trace` lists what each step ran at, and `peak_bytes` is the peak of the memory plan.
- `run.model`, `run.revision` and `run.commit` name the checkpoint, which a repeat uses unless you name another.
  `run.checkpoint_digest` identifies its contents.
- `run.input_sha256` and `run.output_sha256` hold the digests of the input files and of the output.
- The rest of `run` gives the device, dtype, memory plan, passes, attention backend, guardrails and versions.
"""

import functools
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.pipelines.precision import PrecisionSchedule, has_native_steps
from cosmos3.request.migrations import FORMAT_VERSION
from cosmos3.request.schema import Request
from cosmos3.runtime.placement import Placement
from cosmos3.runtime.residency import MemoryPlan

SHOWN_ABOVE = ("peak_bytes", "pairs_branches")  # Of the memory plan.


def make_record(
    checkpoint: Checkpoint,
    placement: Placement,
    request: Request,
    precision: PrecisionSchedule,
    memory: MemoryPlan | None,
    trace: list[str],
    **run: Any,
) -> dict[str, Any]:
    """It holds no times or dates, so that the same run gives the same file."""
    source, fields = checkpoint.source, request.to_fields()
    if memory is not None:
        was_paired = memory.pairs_branches and has_native_steps(request, checkpoint, placement.hardware)
        fields["guidance_rounding"] = "paired" if was_paired else "separate"
    return {
        "format_version": FORMAT_VERSION,
        **fields,
        "precision_trace": trace,
        "pinned_share": round(checkpoint.model.flop_share(precision.pinned), 6),
        "peak_bytes": memory and memory.peak_bytes,
        "run": {
            **source.facts,
            **checkpoint.quantization.for_record,
            "device": str(placement.device),
            "dtype": placement.dtype_name,
            **({"parallel": str(placement.layout)} if placement.layout.ranks > 1 else {}),
            "memory_plan": memory and {key: value for key, value in vars(memory).items() if key not in SHOWN_ABOVE},
            "versions": {package: installed_version(package) for package in ("cosmos3", "torch")},
            **run,
        },
    }


@functools.cache
def installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None

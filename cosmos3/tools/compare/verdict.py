"""Which row of a comparison to pick. A difference counts only if it stands out from the samples' own scatter."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from cosmos3.tools.compare.measure import REFERENCE, runs_of
from cosmos3.tools.metrics import MAX_PSNR

MIN_SAMPLES = 5  # From here on, two standard errors below a mean are about its one-sided 95% bound.


def judge(figures: dict[str, Any], floor: float) -> dict[str, Any]:
    """Of the rows that hold `floor`, the closest to the reference among those that are as fast as the fastest."""
    samples, summary = figures["samples"], figures["summary"]
    verdict: dict[str, Any] = {"min_psnr": floor, "pick": None, "notes": [], "beaten_by": {}}
    if any(sample["mode"] == "inverse_dynamics" for sample in samples):
        text = "No pick: inverse dynamics makes no frames, so PSNR cannot judge it. Go by the action error."
        return verdict | {"text": text}
    if len(samples) < MIN_SAMPLES:
        text = f"Too few samples to pick: {len(samples)}, where it takes {MIN_SAMPLES}."
        more = f"PSNR can vary by several dB between clips. Give more with -i, or add --set num_outputs={MIN_SAMPLES}."
        return verdict | {"text": text, "notes": [more]}

    runs = {name: runs_of(samples, name) for name in (REFERENCE, *summary)}
    times = {name: [math.log(run["clip_seconds"]) for run in own] for name, own in runs.items()}
    psnrs = {name: [run.get("psnr", MAX_PSNR) for run in own] for name, own in runs.items()}
    speedups = {REFERENCE: 1.0} | {name: row["speedup"] for name, row in summary.items()}
    means = {name: statistics.fmean(values) for name, values in psnrs.items()}

    holding = [name for name in runs if _lower_bound(psnrs[name]) >= floor]
    fastest = max(holding, key=speedups.__getitem__)
    pick = max((name for name in holding if not _exceeds(times[name], times[fastest])), key=means.__getitem__)
    if pick == REFERENCE:
        text = f"Keep the reference: nothing here is clearly faster and holds a mean of {floor:g} dB."
    else:
        text = (
            f"Pick {pick}: {speedups[pick]:.2f}x as fast as the reference, "
            f"at {means[pick]:.1f} dB on average and {min(psnrs[pick]):.1f} dB on its worst clip."
        )
    for name in sorted(summary, key=speedups.__getitem__, reverse=True):
        if speedups[name] > speedups[pick] and name not in holding:
            fate = "too near the floor for so few samples to tell" if means[name] >= floor else "below the floor"
            reason = f"its mean of {means[name]:.1f} dB is {fate}"
            verdict["notes"].append(f"{name} ran {speedups[name]:.2f}x as fast as the reference, but {reason}.")
        elif speedups[name] > speedups[pick]:
            verdict["notes"].append(f"{name} ran {speedups[name]:.2f}x as fast, but its lead is within the noise.")
        better = [
            other for other in runs if _exceeds(times[name], times[other]) and _exceeds(psnrs[other], psnrs[name])
        ]
        if better:
            verdict["beaten_by"][name] = max(better, key=speedups.__getitem__)
    return verdict | {"pick": pick, "text": text}


def _lower_bound(values: Sequence[float]) -> float:
    return statistics.fmean(values) - 2 * statistics.stdev(values) / math.sqrt(len(values))


def _exceeds(values: Sequence[float], others: Sequence[float]) -> bool:
    """Sample by sample, as one sample may be slow or hard for every row."""
    return _lower_bound([value - other for value, other in zip(values, others, strict=True)]) > 0

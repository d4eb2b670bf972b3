"""The report's plots. Positions are percentages from the top left, so they fit any width with text at full size."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from cosmos3.tools.metrics import MAX_PSNR

BELOW_SAME = 14  # The top of the PSNR axis. Above it stand the rows that equal the reference.


def quality_by_time(rows: Mapping[str, dict[str, Any]], floor: float) -> dict[str, Any]:
    """Each row has a point at its mean PSNR, and a line down to its worst."""
    levels = {
        name: (row["psnr"]["mean"], row["worst"]["psnr"]) if row["psnr"] else (MAX_PSNR, MAX_PSNR)
        for name, row in rows.items()
    }
    finite = [floor, *(level for pair in levels.values() for level in pair if level < MAX_PSNR)]
    decibels = _ticks(min(finite) - 1, max(finite) + 1)
    seconds = _ticks(0, max(row["clip_seconds"]["mean"] for row in rows.values()))

    def x(time: float) -> float:
        return round(100 * time / seconds[-1], 2)

    def y(level: float) -> float:
        share = (decibels[-1] - level) / (decibels[-1] - decibels[0])
        return 0 if level >= MAX_PSNR else round(BELOW_SAME + (100 - BELOW_SAME) * share, 2)

    return {
        "x_ticks": [(x(time), f"{time:g}") for time in seconds],
        "y_ticks": [(0, "same"), *((y(level), f"{level:g}") for level in decibels if level < MAX_PSNR)],
        "floor": y(floor),
        "points": {name: (x(row["clip_seconds"]["mean"]), *map(y, levels[name])) for name, row in rows.items()},
    }


def error_by_step(curves: Mapping[str, Sequence[float]]) -> dict[str, Any] | None:
    """On a logarithmic axis, where a step without error has no point. None if no step has one."""
    if not (errors := [error for curve in curves.values() for error in curve if error > 0]):
        return None
    low = math.floor(math.log10(min(errors)))
    high = max(math.ceil(math.log10(max(errors))), low + 1)
    steps = max(map(len, curves.values()))

    def x(step: int) -> float:
        return round(100 * step / max(steps - 1, 1), 2)

    def y(exponent: float) -> float:
        return round(100 * (high - exponent) / (high - low), 2)

    lines = {
        name: [(x(step), y(math.log10(error))) for step, error in enumerate(curve) if error > 0]
        for name, curve in curves.items()
    }
    return {
        "x_ticks": [(x(step), step) for step in range(0, steps, math.ceil(steps / 8))],
        "y_ticks": [(y(exponent), f"1e{exponent}") for exponent in range(low, high + 1)],
        "lines": {name: points for name, points in lines.items() if points},
    }


def _ticks(low: float, high: float) -> list[float]:
    """A few round values that span the range."""
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * times for times in (1, 2, 5, 10) if (high - low) / (unit * times) <= 5.5)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]

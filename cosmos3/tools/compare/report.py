"""What `cosmos3 compare` shows: a table for the terminal, and a page in one file with nothing to fetch."""

import base64
import hashlib
import io
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cosmos3.media.write import Clip, encode
from cosmos3.tools.compare.rows import REFERENCE
from cosmos3.tools.metrics import MAX_PSNR
from cosmos3.tools.page import as_table, template
from cosmos3.tools.sensitivity import describe_step_errors

COLOURS = ("#e69f00", "#56b4e9", "#2fbf95", "#cc79a7", "#f0783c", "#a594f0", "#b8c232")  # For both themes.
REFERENCE_COLOUR = "#a3a3a3"
FIXED_MARKS = {
    REFERENCE: ("R", REFERENCE_COLOUR),
    "true change": ("T", REFERENCE_COLOUR),
    "paired": ("P", COLOURS[2]),
    "separate": ("S", COLOURS[4]),
}
BELOW_SAME = 14  # The top of the PSNR axis. Above it stand the rows that equal the reference.

Figures = dict[str, Any]


def as_page(figures: Figures, clips: list[dict[str, str]], title: str) -> str:
    page = template("compare/report.html", tally=_tally, decibels=_decibels, seconds=_seconds, by_step=by_step)
    script = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    marks = {name: (index + 1, COLOURS[index % len(COLOURS)]) for index, name in enumerate(figures["summary"])}
    return page.render(
        **figures,
        title=title,
        rows=_rows(figures),
        clips=clips,
        marks=FIXED_MARKS | marks,
        quality=quality_by_time(_rows(figures), figures["verdict"]["min_psnr"]),
        errors=by_step({name: row["error_by_step"] for name, row in figures["summary"].items()}),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def data_url(frames: np.ndarray, fps: float) -> str:
    suffix, media_type = (".png", "image/png") if len(frames) == 1 else (".mp4", "video/mp4")
    file = io.BytesIO()
    encode(Clip([frames], fps, video_quality=9), file, suffix)
    return f"data:{media_type};base64,{base64.b64encode(file.getvalue()).decode()}"


def as_text(figures: Figures) -> str:
    rows, verdict = _rows(figures), figures["verdict"]
    lines = as_table([_cells(name, row) for name, row in rows.items()], left=["policy"])
    for model, errors in figures["native_steps"].items():
        lines += ["", f"{model}:", describe_step_errors(errors)]
    lines += ["", f"The reference is {figures['reference']}.", verdict["text"], *verdict["notes"]]
    lines += [f"{name} is both slower and further off than {other}." for name, other in verdict["beaten_by"].items()]
    if pick := rows.get(verdict["pick"]):
        lines.append("The pick runs by default." if pick["is_default"] else f"To run the pick, add: {pick['flags']}")
    return "\n".join(lines)


def _rows(figures: Figures) -> dict[str, Figures]:
    return {REFERENCE: figures["reference_summary"]} | figures["summary"]


def _cells(name: str, row: Figures) -> dict[str, str]:
    cells = {
        "policy": f"{name} (default)" if row["is_default"] else name,
        "clip, s": _seconds(row["clip_seconds"]["mean"]),
        "speed-up": f"{row['speedup']:.2f}x",
        "denoising, s": _seconds(row["seconds"]["mean"]),
        "passes": f"{row['passes']['mean']:.0f}",
    }
    if psnr := row["psnr"]:
        cells["PSNR, dB"] = _decibels(psnr["mean"]) + (f" +- {psnr['error']:.1f}" if psnr["error"] else "")
        cells["worst"] = _decibels(row["worst"]["psnr"])
        cells["SSIM"] = f"{row['ssim']['mean']:.4f}"
    if row["action_error"]:
        cells["action error"] = f"{row['action_error']['mean']:.2e}"
    return cells


def _decibels(psnr: float) -> str:
    return "same" if psnr >= MAX_PSNR else f"{psnr:.1f}"


def _seconds(seconds: float) -> str:
    decimals = 3 if seconds < 1 else 2 if seconds < 100 else 0
    return f"{seconds:.{decimals}f}"


def _tally(trace: list[str]) -> str:
    return ", ".join(f"{count} {label}" for label, count in Counter(trace).items())


# The plots. Positions are percentages from the top left, so they fit any width with text at full size.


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


def by_step(curves: Mapping[str, Sequence[float]]) -> dict[str, Any] | None:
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

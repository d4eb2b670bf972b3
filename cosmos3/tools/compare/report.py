"""What `cosmos3 compare` shows: a table for the terminal, and a page in one file with nothing to fetch."""

import base64
import hashlib
from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2

from cosmos3.tools.compare import plots
from cosmos3.tools.compare.measure import REFERENCE
from cosmos3.tools.metrics import MAX_PSNR

COLOURS = ("#e69f00", "#56b4e9", "#2fbf95", "#cc79a7", "#f0783c", "#a594f0", "#b8c232")  # For both themes.
REFERENCE_COLOUR = "#a3a3a3"


def render(figures: dict[str, Any], clips: list[dict[str, str]], title: str) -> str:
    loader = jinja2.FileSystemLoader(folder := Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"tally": _tally, "decibels": _decibels, "seconds": _seconds}
    script, rows = (folder / "report.js").read_text(encoding="utf-8"), _rows(figures)
    marks = {name: (index + 1, COLOURS[index % len(COLOURS)]) for index, name in enumerate(figures["summary"])}
    return environment.get_template("report.html").render(
        **figures,
        title=title,
        rows=rows,
        clips=clips,
        marks={REFERENCE: ("R", REFERENCE_COLOUR)} | marks,
        quality=plots.quality_by_time(rows, figures["verdict"]["min_psnr"]),
        errors=plots.error_by_step({name: row["error_by_step"] for name, row in figures["summary"].items()}),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def as_text(figures: dict[str, Any]) -> str:
    table = [["policy", "clip, s", "speed-up", "denoising, s", "passes", "PSNR, dB", "worst", "SSIM"]]
    for name, row in _rows(figures).items():
        clip, denoising = (_seconds(row[key]["mean"]) for key in ("clip_seconds", "seconds"))
        quality = ["-"] * 3
        if name != REFERENCE:
            psnr, is_spread = row["psnr"], len(figures["samples"]) > 1 and row["worst"]["psnr"] < MAX_PSNR
            mean = _decibels(psnr["mean"]) + (f" +- {psnr['std']:.1f}" if is_spread else "")
            quality = [mean, _decibels(row["worst"]["psnr"]), f"{row['ssim']['mean']:.4f}"]
        table.append([name, clip, f"{row['speedup']:.2f}x", denoising, f"{row['passes']['mean']:.0f}", *quality])
    if any(errors := [row["action_error"] for row in _rows(figures).values()]):
        column = ["action error", *(f"{error['mean']:.2e}" if error else "-" for error in errors)]
        table = [[*cells, cell] for cells, cell in zip(table, column, strict=True)]
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    lines = ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table]
    verdict = figures["verdict"]
    lines += ["", f"The reference is {figures['reference']}.", verdict["text"], *verdict["notes"]]
    lines += [f"{name} is both slower and further off than {other}." for name, other in verdict["beaten_by"].items()]
    if flags := figures["summary"].get(verdict["pick"], {}).get("flags"):
        lines.append(f"To run the pick, add: {flags}")
    return "\n".join(lines)


def describe_trace(trace: list[str]) -> str:
    return ", ".join(f"{len(list(steps))} x {label}" for label, steps in groupby(trace))


def _rows(figures: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {REFERENCE: figures["reference_summary"]} | figures["summary"]


def _decibels(psnr: float) -> str:
    return "same" if psnr >= MAX_PSNR else f"{psnr:.1f}"


def _seconds(seconds: float) -> str:
    return f"{seconds:.{3 if seconds < 1 else 2 if seconds < 100 else 0}f}"


def _tally(trace: list[str]) -> str:
    return ", ".join(f"{count} {label}" for label, count in Counter(trace).items())

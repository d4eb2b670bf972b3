"""The page that `cosmos3 compare` writes: one file, with no scripts and nothing to fetch."""

import math
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2

COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # Okabe and Ito's.
PLOT_WIDTH, PLOT_HEIGHT = 640, 240


def render(figures: dict[str, Any], clips: list[dict[str, str]]) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["runs"] = describe_trace
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    colours = {name: COLOURS[index % len(COLOURS)] for index, name in enumerate(figures["summary"])}
    curves = {name: summary["error_by_step"] for name, summary in figures["summary"].items()}
    return template.render(**figures, clips=clips, colours=colours, plot=_plot(curves))


def describe_trace(trace: list[str]) -> str:
    return ", ".join(f"{len(list(steps))} x {label}" for label, steps in groupby(trace))


def _plot(curves: dict[str, list[float]]) -> dict[str, Any]:
    """Coordinates on a logarithmic axis. A step without error has no point."""
    errors = [error for curve in curves.values() for error in curve if error > 0] or [1.0]
    low = math.floor(math.log10(min(errors)))
    high = max(math.ceil(math.log10(max(errors))), low + 1)
    steps = max(map(len, curves.values()))

    def x(step: int) -> float:
        return round(PLOT_WIDTH * step / max(steps - 1, 1), 1)

    def y(exponent: float) -> float:
        return round(PLOT_HEIGHT * (high - exponent) / (high - low), 1)

    return {
        "width": PLOT_WIDTH,
        "height": PLOT_HEIGHT,
        "x_ticks": [(x(step), step) for step in range(0, steps, math.ceil(steps / 10))],
        "y_ticks": [(y(exponent), f"1e{exponent}") for exponent in range(low, high + 1)],
        "lines": {
            name: " ".join(f"{x(step)},{y(math.log10(error))}" for step, error in enumerate(curve) if error > 0)
            for name, curve in curves.items()
        },
    }

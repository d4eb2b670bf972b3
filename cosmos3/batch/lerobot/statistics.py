"""The statistics that LeRobot normalises with, for a feature of one episode or of all."""

from typing import Any

import numpy as np

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
LEVELS = np.arange(256) / 255


def of_rows(rows: np.ndarray) -> dict[str, Any]:  # [frames, width]
    rows = rows.astype(np.float64)
    found = {"min": rows.min(0), "max": rows.max(0), "mean": rows.mean(0), "std": rows.std(0)}
    found |= dict(zip(QUANTILES, np.quantile(rows, list(QUANTILES.values()), axis=0), strict=True))
    return {name: values.tolist() for name, values in found.items()} | {"count": [len(rows)]}


def of_pixels(histogram: np.ndarray, frames: int) -> dict[str, Any]:  # [3, 256] counts of each level
    """For each colour, on a scale of 0 to 1, shaped [3, 1, 1]."""
    shares, below = histogram / histogram.sum(1, keepdims=True), histogram.cumsum(1)
    mean = shares @ LEVELS
    found = {"min": LEVELS[(below > 0).argmax(1)], "max": LEVELS[below.argmax(1)], "mean": mean}
    found["std"] = np.sqrt((shares * (LEVELS - mean[:, None]) ** 2).sum(1))
    found |= {name: LEVELS[(below >= share * below[:, -1:]).argmax(1)] for name, share in QUANTILES.items()}
    return {name: values[:, None, None].tolist() for name, values in found.items()} | {"count": [frames]}

"""How far a clip is from a reference, and when a difference between settings is more than chance.

Clips are uint8 `[frames, height, width, 3]`, as they would be saved.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

MAX_PSNR = 100.0  # Reported for equal clips, whose PSNR is infinite.
SSIM_WINDOW = 7
MARGIN = 2  # In standard errors. From five clips on, this is about a one-sided 95% bound.


class Estimate:
    """The mean of a figure over clips. `compare`, `tune` and the benchmarks all judge by it."""

    def __init__(self, values: Iterable[float]) -> None:
        self.values = list(values)
        self.count = len(self.values)
        self.mean = statistics.fmean(self.values)
        self.lowest = min(self.values)
        self.error = statistics.stdev(self.values) / math.sqrt(self.count) if self.count > 1 else 0.0

    def holds(self, floor: float) -> bool:
        return self.mean - MARGIN * self.error >= floor

    def shortfall(self, floor: float) -> str:
        """Why it does not hold `floor`."""
        return "below the floor" if self.mean < floor else "too near the floor for so few samples to tell"

    def exceeds(self, other: "Estimate") -> bool:
        lead = self - other
        return lead.mean > MARGIN * lead.error

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Clip by clip, as one clip may be slow or hard under every setting."""
        return Estimate(own - theirs for own, theirs in zip(self.values, other.values, strict=True))

    def __format__(self, spec: str) -> str:
        return f"{self.mean:{spec}} +- {self.error:{spec.lstrip('+')}}"


def is_faster(seconds: Sequence[float], others: Sequence[float]) -> bool:
    return Estimate(map(math.log, others)).exceeds(Estimate(map(math.log, seconds)))


def psnr(clip: np.ndarray, reference: np.ndarray) -> float:
    """In dB, over all frames at once."""
    error = np.mean([np.mean((a.astype(np.float32) - b) ** 2) for a, b in zip(clip, reference, strict=True)])
    return min(10 * math.log10(255**2 / error), MAX_PSNR) if error else MAX_PSNR


def ssim(clip: np.ndarray, reference: np.ndarray) -> float:
    """Structural similarity (Wang et al., 2004) over uniform windows, averaged over channels and frames."""

    def of_frame(a: np.ndarray, b: np.ndarray) -> float:
        x, y = (torch.tensor(frame).permute(2, 0, 1).double() / 255 for frame in (a, b))
        mean_x, mean_y, xx, yy, xy = F.avg_pool2d(torch.stack((x, y, x * x, y * y, x * y)), SSIM_WINDOW, 1)
        unbiased = SSIM_WINDOW**2 / (SSIM_WINDOW**2 - 1)
        variances = unbiased * (xx - mean_x**2 + yy - mean_y**2)
        covariance = unbiased * (xy - mean_x * mean_y)
        luminance = (2 * mean_x * mean_y + 0.01**2) / (mean_x**2 + mean_y**2 + 0.01**2)
        return float((luminance * (2 * covariance + 0.03**2) / (variances + 0.03**2)).mean())

    return float(np.mean([of_frame(a, b) for a, b in zip(clip, reference, strict=True)]))


def flicker(clip: np.ndarray, reference: np.ndarray) -> float | None:
    """The mean change from frame to frame that the reference does not have, in 8-bit levels."""
    if len(clip) < 2:
        return None
    errors = (a.astype(np.int16) - b for a, b in zip(clip, reference, strict=True))
    return float(np.mean([np.abs(after - before).mean() for before, after in pairwise(errors)]))


def relative_l2(value: Tensor, reference: Tensor) -> float:
    return float((value.double() - reference.double()).norm() / reference.double().norm().clamp(min=1e-30))

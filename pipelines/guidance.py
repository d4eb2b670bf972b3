"""Classifier-free guidance (Ho and Salimans, 2022): away from the negative prompt, and from having no control."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cosmos3.request.schema import Request


class Guidance(NamedTuple):
    """Which passes a step needs beside the one under the prompt. They run in this order."""

    without_controls: bool
    negative: bool

    @classmethod
    def at(cls, request: Request, timestep: float) -> "Guidance":
        def applies(scale: float, interval: tuple[float, float] | None) -> bool:
            return scale != 1 and (interval is None or interval[0] < timestep < interval[1])

        return cls(
            applies(request.control_guidance, request.control_guidance_interval),
            applies(request.guidance_scale, request.guidance_interval),
        )

    @property
    def passes(self) -> int:
        return 1 + self.without_controls + self.negative

    def combine(self, request: Request, velocities: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        """One velocity for each stream, from those of each pass."""
        prompted = list(velocities[0])
        if self.without_controls:
            prompted = _away_from(velocities[1], prompted, request.control_guidance)
        if not self.negative:
            return prompted
        guided = _away_from(velocities[-1], prompted, request.guidance_scale)
        if request.normalize_cfg:  # Guidance may turn the velocity, but not lengthen it.
            shrink = (_length(prompted) / (_length(guided) + 1e-8)).clamp(max=1)
            return [velocity * shrink for velocity in guided]
        return guided


def _away_from(unwanted: Sequence[Tensor], wanted: Sequence[Tensor], scale: float) -> list[Tensor]:
    return [u + scale * (c - u) for c, u in zip(wanted, unwanted, strict=True)]


def _length(parts: Sequence[Tensor]) -> Tensor:
    return torch.stack([part.norm() for part in parts]).norm()

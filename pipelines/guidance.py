"""Classifier-free guidance (Ho and Salimans, 2022)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cosmos3.request.schema import Request


def is_guided(request: Request, timestep: float) -> bool:
    low, high = request.guidance_interval or (float("-inf"), float("inf"))
    return request.guidance_scale != 1 and low < timestep < high


def guide(request: Request, velocities: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Combine each stream's velocities: under the prompt and, in a guided step, under the negative prompt."""
    if len(velocities) == 1:
        return list(velocities[0])
    guided = [u + request.guidance_scale * (c - u) for c, u in zip(*velocities, strict=True)]
    if request.normalize_cfg:  # Guidance may turn the velocity, but not lengthen it.
        shrink = (_length(velocities[0]) / (_length(guided) + 1e-8)).clamp(max=1)
        return [velocity * shrink for velocity in guided]
    return guided


def _length(parts: Sequence[Tensor]) -> Tensor:
    return torch.stack([part.norm() for part in parts]).norm()

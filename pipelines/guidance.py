"""Classifier-free guidance (Ho and Salimans, 2022): away from the negative prompt, and from having no control."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.pipelines.stochastic import make_solver
from cosmos3.request.schema import Request, SamplingPart


class Guidance(NamedTuple):
    """That of one step. A scale of 1 needs no branch; the others run in this order, after the one under the prompt."""

    control_scale: float
    scale: float
    normalize: bool = False

    @classmethod
    def at(cls, sampling: SamplingPart, timestep: float) -> "Guidance":
        def within(interval: tuple[float, float] | None) -> bool:
            return interval is None or interval[0] < timestep < interval[1]

        control_scale = sampling.control_guidance if within(sampling.control_guidance_interval) else 1
        scale = sampling.guidance_scale if within(sampling.guidance_interval) else 1
        return cls(control_scale, scale, sampling.normalize_cfg)

    @property
    def without_controls(self) -> bool:
        return self.control_scale != 1

    @property
    def negative(self) -> bool:
        return self.scale != 1

    @property
    def passes(self) -> int:
        return 1 + self.without_controls + self.negative

    @property
    def feedback(self) -> float:
        """For paired rounding: the inverse of the weight that `combine` gives the first branch's difference."""
        first = self.control_scale * self.scale
        last = 1 - (self.scale if self.negative else self.control_scale)
        return 1 / (first - last) if first - last >= 1 else 0.0  # Guidance below 1 amplifies nothing.

    def combine(self, velocities: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        """One velocity for each stream, from those of each branch."""
        prompted = list(velocities[0])
        if self.without_controls:
            prompted = _away_from(velocities[1], prompted, self.control_scale)
        if not self.negative:
            return prompted
        guided = _away_from(velocities[-1], prompted, self.scale)
        if self.normalize:  # Guidance may turn the velocity, but not lengthen it.
            shrink = (_length(prompted) / (_length(guided) + 1e-8)).clamp(max=1)
            return [velocity * shrink for velocity in guided]
        return guided


def guidance_by_step(checkpoint: Checkpoint, request: Request, scheduler: Any = None) -> list[Guidance]:
    """Of any chunk. Only an interval needs the timesteps, and so diffusers, which would slow a dry run."""
    sampling = request.sampling
    if not (sampling.guidance_interval or sampling.control_guidance_interval):
        return [Guidance.at(sampling, 0)] * sampling.num_inference_steps
    solver = make_solver(checkpoint, request, torch.Generator(), scheduler)
    return [Guidance.at(sampling, timestep) for timestep in solver.timesteps.tolist()]


def _away_from(unwanted: Sequence[Tensor], wanted: Sequence[Tensor], scale: float) -> list[Tensor]:
    return [(c - u).mul_(scale).add_(u) for c, u in zip(wanted, unwanted, strict=True)]


def _length(parts: Sequence[Tensor]) -> Tensor:
    return torch.stack([part.norm() for part in parts]).norm()

"""Rules for predicting a step in place of computing it. They are lossy, and so opt-in."""

import torch

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.model.heads import Heads
from cosmos3.pipelines.guidance import Guidance
from cosmos3.pipelines.skipping.pass_budget import PassBudget, computed_steps
from cosmos3.pipelines.skipping.rule import SkipRule
from cosmos3.pipelines.skipping.sea_cache import SeaCache
from cosmos3.request.schema import Request

SKIPPED = "cached"  # In a precision trace.


def skip_rule(request: Request, timesteps: list[float], heads: Heads) -> SkipRule:
    if request.pass_budget < 1:
        return PassBudget(computed_steps(request, [Guidance.at(request, timestep) for timestep in timesteps]))
    if request.sea_cache:
        return SeaCache(request.sea_cache, len(timesteps), heads.bypass)
    return SkipRule()


def planned_passes(checkpoint: Checkpoint, request: Request) -> list[int]:
    """The passes of each step of a chunk: 0 if the budget skips it. What a cache will skip is not known beforehand."""
    timesteps = [0.0] * request.num_inference_steps
    if request.guidance_interval or request.control_guidance_interval:
        from cosmos3.pipelines.stochastic import solver_of  # diffusers is slow to import, and a dry run is quick.

        timesteps = solver_of(request)(checkpoint, request, torch.Generator()).timesteps.tolist()
    guidance = [Guidance.at(request, timestep) for timestep in timesteps]
    steps = computed_steps(request, guidance)
    return [each.passes * (step in steps) for step, each in enumerate(guidance)]

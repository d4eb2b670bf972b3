"""Evidence that a checkpoint runs correctly here: one step beside diffusers."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from cosmos3.model.generator import PassPlan
from cosmos3.model.streams import FRAMES_PER_LATENT
from cosmos3.pipelines import loop
from cosmos3.pipelines.inputs import Inputs
from cosmos3.quant.precision import A16
from cosmos3.request.resolve import ModelProfile, resolve
from cosmos3.request.sources import parse_source
from cosmos3.runtime.model import Model
from cosmos3.tools.doctor.reference import diffusers_pipeline
from cosmos3.tools.metrics import relative_l2

PROMPT = "A robot arm lifts a red cup from a wooden table."
LATENT_GRID = (2, 6, 8)  # Time, height, width: small, since reading the weights is what costs.
FLOAT32_TOLERANCE = 1e-3  # Far above the effect of summing in another order, far below that of one wrong tensor.
# The same for both sides, so that what differs is the transformer; a distilled schedule could not take one step.
SCHEDULER = {"_class_name": "UniPCMultistepScheduler", "prediction_type": "flow_prediction", "use_flow_sigmas": True}


@dataclass(frozen=True)
class Check:
    name: str
    value: float
    limit: float
    higher_is_better: bool = False

    @property
    def passed(self) -> bool:
        return self.value >= self.limit if self.higher_is_better else self.value <= self.limit

    def __str__(self) -> str:
        bound = "at least" if self.higher_is_better else "at most"
        return f"{self.value:.3g}, {bound} {self.limit:.3g}: {'pass' if self.passed else 'FAIL'}"


def compare_with_diffusers(model: Model) -> Check:
    """The velocity of one A16 step against diffusers' in float32, on the same weights dequantized."""
    own, unit = model.checkpoint.profile, model.checkpoint.profile.pixels_per_latent
    model = copy.copy(model)  # The same weights, without the defaults that only one side would read.
    model.checkpoint = replace(
        model.checkpoint,
        scheduler=SCHEDULER,
        use_native_flow_schedule=False,
        profile=ModelProfile(own.name, pixels_per_latent=unit),
    )
    time, height, width = LATENT_GRID
    call = {
        "prompt": PROMPT,
        "num_frames": FRAMES_PER_LATENT * (time - 1) + 1,
        "height": height * unit,
        "width": width * unit,
        "num_inference_steps": 1,
        "guidance_scale": 1.0,
    }
    request = resolve(parse_source(call | {"seed": 0}, "doctor"), "python", model.checkpoint.profile)
    state = loop.prepare(model, request, Inputs())
    ours = loop.velocities(model, [state], PassPlan(A16))[0][0].cpu()
    model.residency.evict()  # Makes room for diffusers.
    noise, dtype = state.streams[0].latents, model.placement.dtype
    exact = _diffusers_velocity(model, torch.float32, call, noise)
    limit = FLOAT32_TOLERANCE
    if dtype != torch.float32:  # What 16 bits cost depends on the weights, so diffusers' own loss sets the limit.
        limit += 2 * relative_l2(_diffusers_velocity(model, dtype, call, noise), exact)
    return Check("relative L2", relative_l2(ours.flatten(), exact), limit)


def _diffusers_velocity(model: Model, dtype: torch.dtype, call: dict[str, Any], noise: Tensor) -> Tensor:
    pipe, seen = diffusers_pipeline(model, dtype), []
    pipe.transformer.register_forward_hook(lambda _, __, outputs: seen.append(outputs[0][0]))
    pipe(**call, latents=noise.clone(), output_type="latent")
    return seen[0].flatten().cpu()

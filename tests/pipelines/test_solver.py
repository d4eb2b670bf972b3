"""Our UniPC against diffusers'."""

import copy

import numpy as np
import pytest
import torch
from diffusers import UniPCMultistepScheduler

from cosmos3.pipelines.solver import UniPCSolver

FLOW = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}
KARRAS = {"use_karras_sigmas": True, "sigma_min": 0.147, "sigma_max": 200.0}


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 35])
@pytest.mark.parametrize(
    ("settings", "native_grid"),
    [
        ({"flow_shift": 5.0}, True),
        ({"flow_shift": 3.0}, False),
        (KARRAS, False),
        ({"final_sigmas_type": "sigma_min"}, False),
    ],
)
def test_unipc_has_the_bits_of_diffusers(steps, settings, native_grid):
    scheduler = UniPCMultistepScheduler(**FLOW, **settings)
    scheduler.set_timesteps(steps, sigmas=np.linspace(0.999, 0, steps + 1)[:-1] if native_grid else None)
    scheduler.set_begin_index(0)
    assert UniPCSolver.replaces(scheduler)
    generator = torch.Generator().manual_seed(steps)
    solver = UniPCSolver(copy.deepcopy(scheduler), generator)
    latents = torch.randn(1, 4, 3, 9, 7, generator=generator)
    for index, timestep in enumerate(scheduler.timesteps):
        velocity = torch.randn(latents.shape, generator=generator)
        ours = solver.advance(latents, velocity, index)
        latents = scheduler.step(velocity, timestep, latents).prev_sample
        torch.testing.assert_close(ours, latents, rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        {"solver_order": 3},
        {"solver_type": "bh1"},
        {"prediction_type": "epsilon"},
        {"use_flow_sigmas": False},
        {"predict_x0": False},
        {"lower_order_final": False},
        {"disable_corrector": [0]},
        {"thresholding": True},
    ],
)
def test_other_settings_are_left_to_diffusers(change):
    assert not UniPCSolver.replaces(UniPCMultistepScheduler(**FLOW | change))

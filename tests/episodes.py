"""Driving a causal checkpoint through the loop."""

import torch
from engine_rig import picture

from cosmos3.pipelines import loop
from cosmos3.pipelines.causal_inputs import following
from cosmos3.pipelines.inputs import Inputs, read_inputs
from cosmos3.request.resolve import resolve
from cosmos3.request.sources import parse_source

IMAGE = picture(size=(64, 32))
OPENING = {"mode": "forward_dynamics", "num_frames": 1}


def rows(count, width=2, seed=0):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(seed))


def prepare(model, image=IMAGE, controls=None, **fields):
    given = parse_source({"prompt": "A cube.", "seed": 3, "height": 32, "width": 64} | fields, "test")
    request = resolve(given, "python", model.checkpoint.profile, image and "image")
    inputs = Inputs(frames=image and [image], control_videos=controls or {})
    return loop.prepare(model, *read_inputs(request, model.checkpoint, inputs))


def run(model, *states):
    while running := [state for state in states if not state.done]:
        loop.step(model, running)
    return states[0]


def extend(model, state, actions, prompt=None):
    return loop.extend(model, state, *following(model.checkpoint, state.request, state.inputs, actions, prompt))

"""Driving a causal checkpoint through the loop."""

import json
import shutil
import weakref

import numpy as np
import torch
from engine_rig import picture
from helpers import edit_json

from cosmos3.checkpoint.causal import MANIFEST
from cosmos3.pipelines import loop, stepping
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.modes import mode_of
from cosmos3.pipelines.modes.causal import Histories
from cosmos3.pipelines.observations import robot_for
from cosmos3.pipelines.resolve import read_inputs, resolve
from cosmos3.pipelines.state import RolloutState
from cosmos3.request.sources import parse_source

IMAGE = picture(size=(64, 32))
OPENING = {"mode": "forward_dynamics", "num_frames": 1}
_histories = weakref.WeakKeyDictionary()


def with_conditioning(root, **fields):
    edit_json(root / "transformer/config.json", lambda config: config[MANIFEST]["conditioning"].update(fields))
    return root


def with_statistics(bimanual, root):
    """A copy of the unified checkpoint that has the released layout, and made-up statistics."""
    shutil.copytree(bimanual, root)
    sizes = {"wrist_pose": 9, "fingertips": 15, "gripper_width_m": 1}
    sizes = {"ego_pose": 9} | {f"{side}_{part}": size for side in ("right", "left") for part, size in sizes.items()}
    offsets = np.cumsum([0, *sizes.values()]).tolist()
    fields = [{"name": name, "offset": at, "size": sizes[name]} for name, at in zip(sizes, offsets, strict=False)]
    low, high = np.random.default_rng(0).uniform(0.1, 0.6, (2, 59))
    (root / "stats.json").write_text(json.dumps({"global": {"q01": (-low).tolist(), "q99": high.tolist()}}))
    layout = {"fields": fields, "pose_convention": "backward_chunk_anchored_16f"}
    return with_conditioning(root, layout=layout, normalizer={"source": {"artifact_path": "stats.json"}})


def rows(count, width=2, seed=0):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(seed))


def prepare(model, image=IMAGE, controls=None, **fields):
    given = parse_source({"prompt": "A cube.", "seed": 3, "height": 32, "width": 64} | fields, "test")
    request = resolve(given, "python", model.checkpoint.profile, image and "image")
    inputs = Inputs(frames=image and [image], control_videos=controls or {})
    return loop.prepare(model, *read_inputs(request, model.checkpoint, inputs))


def first_chunk(model, request, inputs):
    return mode_of(request).chunk(model, request, inputs, 0, iter(()))


def run(model, *states):
    while running := [state for state in states if not state.done]:
        loop.step(model, running)
    return states[0]


def rollout_after(state, prompt=None):
    """What a step leaves once `state` is done. All that go on from one state share its history, as forks do."""
    if state not in _histories:
        _histories[state] = Histories.after(state, {})
    request = state.request.with_fields(prompt=prompt or state.request.prompt)
    return RolloutState(request, Inputs(), None, torch.zeros(0, 2), history=_histories[state])


def extend(model, state, actions, prompt=None):
    [begun] = stepping.begin(model, rollout_after(state, prompt), actions[None], state.read_prompts, False, False)
    return begun.state


def observe(observation, checkpoint, given=None):
    return robot_for(checkpoint, given or parse_source({}, "test"), observation).observe(observation)

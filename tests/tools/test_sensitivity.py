import copy

import numpy as np
import pytest
import torch
from engine_rig import load_model
from helpers import ALL_A16, SMALL, policy

from cosmos3.model.config import ModelConfig
from cosmos3.pipelines import loop
from cosmos3.pipelines.resolve import read_inputs, resolve
from cosmos3.quant.tuned import TunedPolicy
from cosmos3.request.sources import parse_source
from cosmos3.tools import sensitivity
from cosmos3.tools.metrics import relative_l2
from cosmos3.tools.sensitivity import MAX_PINNED_SHARE, PROBE_AT, error_shares, judge_skipping, layer_units, step_errors


def opened(path, fields):
    model = load_model(path)
    return model, resolve(parse_source({"seed": 0} | fields, "the test"), "files", model.checkpoint.profile)


def test_layers_are_ranked_as_whole_runs_rank_them(monkeypatch):
    """Needs trained weights: only they remove some errors and keep others."""
    monkeypatch.setattr(sensitivity, "FORKS", [0.98])  # They rank only the steps.
    steps = 20
    model, request = opened(None, {"prompt": "A red ball falls.", "num_inference_steps": steps})
    others = tuple(step for step in range(steps) if step != int(PROBE_AT * steps))
    pins = [model.checkpoint.profile.pinnable - set(unit) for unit in [(), *layer_units(model.config, steps)]]
    requests = [request.model_copy(update={"policy": TunedPolicy(steps, others, tuple(pinned))}) for pinned in pins]
    states = [loop.prepare(model, *read_inputs(each, model.checkpoint)) for each in requests]
    for _ in range(int(PROBE_AT * steps)):  # Until then the runs are the same.
        loop.step(model, states[:1])
    for state in states[1:]:
        state.streams, state.solvers, state.trace = copy.deepcopy(
            (states[0].streams, states[0].solvers, states[0].trace)
        )
    while not states[0].done:
        loop.step(model, states)
    a16, *clips = (torch.cat(list(loop.finish(model, state).frames)) for state in states)
    errors = [float((clip - a16).square().sum()) for clip in clips]
    estimates = error_shares(model, request, lambda: None)["layers"].numpy()
    assert np.corrcoef(np.log(estimates), np.log(errors))[0, 1] > 0.6  # The velocity's own error gives 0.3.


@pytest.mark.parametrize(("steps", "sound"), [(1, False), (1, True), (2, False), (2, True), (4, True), (12, False)])
def test_any_step_count_gives_shares(checkpoints, steps, sound):
    fields = SMALL | {"prompt": "a cube", "num_inference_steps": steps, "enable_sound": sound}
    model, request = opened(checkpoints() / "nvfp4", fields)
    measured = error_shares(model, request, lambda: None)
    for name, count in (("steps", steps), ("layers", len(layer_units(model.config, steps)))):
        assert (len(measured[name]), float(measured[name].sum())) == (count, pytest.approx(1))
        assert measured[name].min() > 1e-12


def test_step_errors_are_those_of_whole_runs_that_differ_in_one_step(checkpoints):
    """Under Euler's method, a step moves the latents by its velocity times a constant."""
    path, steps = checkpoints() / "fp8", 3
    euler = {"_class_name": "FlowMatchEulerDiscreteScheduler"}
    fields = SMALL | {"prompt": "a cube", "num_inference_steps": steps, "scheduler": euler}
    model, request = opened(path, fields)

    def velocities(**changes):
        state = loop.prepare(model, *read_inputs(request.model_copy(update=changes), model.checkpoint))
        found = []
        while not state.done:
            before, stride = state.streams[0].latents, state.solvers[0].sigma(state.index + 1) - state.sigma
            loop.step(model, [state])
            found.append((state.streams[0].latents - before) / stride)
        return found

    exact = velocities(policy=TunedPolicy(steps, (0, 1, 2)))
    errors = step_errors(model, request.model_copy(update={"pass_budget": 0.7}))["by_step"]
    assert errors["true change"] == pytest.approx([0, *map(relative_l2, exact, exact[1:])], rel=1e-3)
    for rounding in ("paired", "separate"):
        native = velocities(policy=TunedPolicy(steps, (0, 2)), guidance_rounding=rounding)
        assert errors[rounding][1] == pytest.approx(relative_l2(native[1], exact[1]), rel=1e-3)
    assert "paired" not in step_errors(*opened(path, fields | {"guidance_scale": 1}))["by_step"]


@pytest.mark.parametrize(
    ("fields", "verdict", "ratio"),
    [
        (policy(0, 0), "doubtful", 0.3),
        (policy(0, 2), "safe", 0.2),
        (policy(0, 0) | {"guidance_rounding": "separate"}, "unsafe", 0.6),  # NVIDIA's figures.
        (ALL_A16, "doubtful", 0.3),
    ],
)
def test_skipping_is_judged_by_the_steps_and_the_rounding_that_run(checkpoints, fields, verdict, ratio):
    _, request = opened(checkpoints() / "fp8", SMALL | fields)
    series = {"true change": [0, 0.02, 0.02, 0.02], "paired": [1, 0.004, 0.006, 1], "separate": [0.012] * 4}
    found = judge_skipping(request, series)
    assert found["verdict"] == verdict and f"typically {ratio:.2f} of" in found["text"]
    assert judge_skipping(request, {name: values[:1] for name, values in series.items()})["verdict"] is None


def test_a_large_model_is_probed_by_whole_blocks():
    units = layer_units(ModelConfig(), 35)
    assert (len(units), units[1]) == (36, ("layers.1.qkv", "layers.1.out", "layers.1.up", "layers.1.down"))


@pytest.mark.parametrize("blocks", [28, 36, 64])
def test_units_fit_the_probes_and_the_pinned_share(blocks):
    for steps in range(14, 101):
        units = layer_units(ModelConfig(num_hidden_layers=blocks), steps)
        assert 2 * len(units) <= 2.1 * steps
        assert sum(map(len, units)) == 4 * blocks
        assert len(units[0]) / (4 * blocks) <= MAX_PINNED_SHARE

"""The rules for skipping steps: `sea_cache` and `pass_budget`."""

import json
from types import SimpleNamespace

import numpy as np
import oracle
import pytest
import torch
from diffusers import SeaCacheConfig
from helpers import SMALL_FLAGS
from hypothesis import given
from hypothesis import strategies as st
from oracle import CASES, relative_l2

from cosmos3 import InputError
from cosmos3.checkpoint.source import locate
from cosmos3.model.generator import Generator
from cosmos3.model.streams import Stream
from cosmos3.pipelines.guidance import Guidance
from cosmos3.pipelines.skipping import PassBudget, StepView, computed_steps
from cosmos3.tools.metrics import psnr


@pytest.fixture
def branches_run(monkeypatch):
    run, counts = Generator.__call__, []
    monkeypatch.setattr(Generator, "__call__", lambda *args: counts.append(len(args[1])) or run(*args))
    return counts


def sea_cache_in_diffusers(path, threshold, call):
    """Its result, and the steps at which its blocks ran, once for each pass."""
    pipe, ran = oracle.load(path), []
    pipe.transformer.enable_cache(SeaCacheConfig(threshold=threshold))
    pipe.transformer.layers[0].register_forward_hook(lambda *_: ran.append(pipe.scheduler.step_index or 0))
    return oracle.generate(pipe, **call), ran


@pytest.mark.parametrize(
    ("case", "threshold"),
    [("t2i", 0.25), ("t2v", 0.35), ("i2v", 0.1), ("v2v", 10), ("sound", 0.25), ("policy", 0.25), ("tiny-world", 0.35)],
)
def test_sea_cache_matches_diffusers(checkpoints, load, case, threshold):
    if case == "tiny-world":
        path, call = locate(case).root, dict(prompt="A red ball falls.", num_frames=17, height=64, width=64)
        call |= dict(num_inference_steps=35, guidance_scale=2.0, negative_prompt="", fps=12.0, use_system_prompt=False)
        call |= dict(add_duration_template=False, add_resolution_template=False)
    else:
        path, call = checkpoints() / "dense", CASES[case] | {"num_inference_steps": 20}
    theirs, ran = sea_cache_in_diffusers(path, threshold, call)
    ours = load(path)(**call, seed=0, sea_cache=threshold, output_type="pt")
    computed = [step for step, label in enumerate(ours.precision_trace) if label != "cached"]
    assert computed == sorted(set(ran)) and len(computed) < call["num_inference_steps"]
    assert ours.record["run"]["passes"] == len(ran)
    ours = oracle.generate(load(path), **call, sea_cache=threshold)
    for name in ("latents", "sound", "action"):
        assert getattr(theirs, name) is None or relative_l2(getattr(ours, name), getattr(theirs, name)) < 1e-4


@given(st.integers(1, 80), st.floats(0.01, 1), st.integers(0, 80), st.integers(0, 80))
def test_a_budget_is_kept_or_refused_with_one_that_works(count, budget, start, stop):
    guidance = [Guidance(1, 6 if start <= step < stop else 1) for step in range(count)]
    try:
        steps = computed_steps(SimpleNamespace(name="x", pass_budget=budget), guidance)
    except InputError as error:
        budget = float(str(error).split("at least ")[1].split(",")[0])
        steps = computed_steps(SimpleNamespace(name="x", pass_budget=budget), guidance)
    assert sum(guidance[step].passes for step in steps) <= budget * sum(each.passes for each in guidance) + 1e-6
    assert steps >= {0, count - 1} | {step for step in range(1, count) if guidance[step] != guidance[step - 1]}
    if len(set(guidance)) == 1:
        assert len(steps) == int(budget * count + 1e-6)


def test_a_large_budget_starts_exactly_and_a_small_one_crowds_both_ends():
    large, small = (computed_steps(SimpleNamespace(pass_budget=x), [Guidance(1, 6)] * 35) for x in (0.6, 0.4))
    assert large == {*range(6), *range(6, 35, 2)} and small == {0, 2, 4, *range(6, 31, 3), 32, 34}


def test_a_skipped_step_follows_the_clean_estimate_as_far_as_its_line_has_held():
    def predicted_after(cleans):
        rule, stream = PassBudget(frozenset()), Stream("sound", torch.ones(1, 1), 25.0)
        steps = [StepView(0, sigma, 0, [stream], Guidance(1, 6)) for sigma in (0.9, 0.8, 0.7, 0.6)]
        for step, clean in zip(steps, cleans, strict=False):
            rule.remember(step, [(stream.latents - clean) / step.sigma])
        return float(stream.latents - 0.6 * rule.predict(steps[-1])[0])

    assert predicted_after([1, 2, 3]) == pytest.approx(4, abs=1e-4)
    assert predicted_after([0, 2, 3]) == pytest.approx(3.5, abs=1e-4)
    assert predicted_after([4, 2, 3]) == pytest.approx(3, abs=1e-4)


@pytest.mark.parametrize("case", [*CASES, "transfer"])
def test_a_budget_works_in_every_mode_and_may_skip_a16_steps(checkpoints, load, branches_run, case):
    transfer = CASES["t2v"] | dict(control_videos={"edge": oracle.frames(9, 48, 80)}, control_guidance=2.0)
    pipe, call = load(checkpoints() / "fp8"), CASES.get(case, transfer | {"num_video_frames_per_chunk": 5})
    full = pipe(**call, seed=0, output_type="pt")
    assert full.record["run"]["passes"] == (total := sum(branches_run))
    half = pipe(**call, seed=0, output_type="pt", pass_budget=0.5)
    assert half.record["run"]["passes"] == sum(branches_run) - total == total // 2
    assert (full.precision_trace[1], half.precision_trace[1]) == ("W8A16", "cached")
    assert all(ran in ("cached", asked) for ran, asked in zip(half.precision_trace, full.precision_trace, strict=True))
    ours, wanted = (out.video if out.action is None else out.action[0] for out in (half, full))
    assert 0 < relative_l2(ours, wanted) < 0.5


def test_on_the_built_in_model_a_budget_beats_fewer_steps_at_nvidias_settings(load):
    pipe, gains = load("tiny-world"), []
    for seed, prompt in enumerate(["A green square moves right.", "A blue ball falls.", "A red box bounces."]):
        runs = ({}, {"pass_budget": 0.4}, {"num_inference_steps": 14})
        full, *cheap = (np.stack(pipe(prompt, seed=seed, guidance_scale=6, flow_shift=10, **run).video) for run in runs)
        gains.append(psnr(cheap[0], full) - psnr(cheap[1], full))
    assert np.mean(gains) > 5


@pytest.mark.parametrize("more", [[], ["--set=guidance_interval=[500,900]"]])
def test_a_dry_run_gives_the_passes_that_then_run(checkpoints, cli, tmp_path, branches_run, more):
    flags = ("generate", "--model", checkpoints() / "fp8", "--prompt", "a cube", *SMALL_FLAGS, "--pass-budget", 0.7)
    (planned,) = cli(*flags, *more, "--dry-run").lines
    assert not branches_run and cli(*flags, *more, "-o", "clip.mp4").code == 0
    record = json.loads((tmp_path / "clip.json").read_text())
    assert planned["run"]["passes"] == record["run"]["passes"] == sum(branches_run)
    assert planned["precision_trace"] == record["precision_trace"] and "cached" in record["precision_trace"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--pass-budget", 0.2], "allows 3 of 16 passes, but 4 cannot be skipped. Give at least 0.25"),
        (["--pass-budget", 0], "pass_budget"),
        (["--pass-budget", 0.5, "--sea-cache", 0.2], "sea_cache cannot go with pass_budget"),
    ],
)
def test_what_cannot_run_is_refused_before_weights_load(editable, cli, flags, message):
    for weights in ((model := editable("dense")) / "transformer").glob("*.safetensors"):
        weights.write_bytes(b"")
    result = cli("generate", "--model", model, "--prompt", "a cube", *SMALL_FLAGS, *flags, "-o", "clip.mp4")
    assert result.code == 2 and message in result.err

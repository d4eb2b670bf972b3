"""The search for a plan, on the real checkpoints and request rules, with clips of a known quality and time."""

import json
import random
import re
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
import yaml
from diffusers import FlowMatchEulerDiscreteScheduler
from helpers import SMALL
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cosmos3.errors import GenerationError
from cosmos3.pipelines import attention
from cosmos3.pipelines.precision import PrecisionSchedule
from cosmos3.pipelines.skipping import planned_passes
from cosmos3.tools.experiment import Trial
from cosmos3.tools.tune import measurements

STEPS = 20
PROMPTS = ("a cube", "a cone")
LAST_LINE = r"([\d.]+) times as fast as computing every step.*, at a mean of ([\d.]+) dB and a worst of ([\d.]+) dB"


@dataclass
class World:
    """A run's PSNR is its rule's offset, plus 2 dB for each computed step, less what its other settings lose."""

    offsets: dict = field(default_factory=lambda: {"pass_budget": 14, "steps": 6, "sea_cache": 6})
    prices: dict = field(default_factory=lambda: {"native": 1.5, "sparse": 1, "skip": 0})
    losses: dict = field(default_factory=lambda: {"native": 0, "sparse": 0})
    by_prompt: dict = field(default_factory=dict)
    noise: float = 0
    quantized_psnr: float | None = None  # Against the dense model.
    interrupt_at: int | None = None
    overflows: object = None
    runs: list = field(default_factory=list)

    def run(self, checkpoint, request):
        if len(self.runs) == self.interrupt_at:
            raise KeyboardInterrupt
        self.runs.append(request)
        if self.overflows and self.overflows(request):
            raise GenerationError("The latents are not finite.")
        passes = planned_passes(checkpoint, request)
        if threshold := request.sea_cache:
            passes = [count * (step < 2 / threshold) for step, count in enumerate(passes)]
        trace = PrecisionSchedule.of(request, checkpoint.declared_formats, torch.device("cpu")).trace(passes)
        computed, native = len(trace) - trace.count("cached"), trace.count("W8A8")
        rule = next((name for name in self.offsets if name in request.speedups), "steps")
        error = 0
        if computed < STEPS or native or request.sparse_attention:
            score = self.offsets[rule] + 2 * computed + self.by_prompt.get(request.prompt, 0)
            score -= self.losses["native"] * bool(native) + self.losses["sparse"] * request.sparse_attention
            error = 255 * 10 ** (-random.Random(f"{request.seed} {trace}").gauss(score, self.noise) / 20)
        if request.policy and self.quantized_psnr:
            error = max(error, 255 * 10 ** (-self.quantized_psnr / 20))
        seconds = computed - native + self.prices["native"] * native + self.prices["skip"] * trace.count("cached")
        seconds *= self.prices["sparse"] if request.sparse_attention else 1
        return Trial(np.full((1, 1), error, np.float32), None, [], trace, sum(passes), seconds, seconds + 1)


@contextmanager
def unguarded(path):
    """A search writes hundreds of files."""
    path.parent.mkdir(exist_ok=True)
    yield path


@pytest.fixture
def world(monkeypatch):
    world = World()
    monkeypatch.setattr(measurements, "atomic", unguarded)
    monkeypatch.setattr(measurements, "Models", lambda *_: world)
    return world


@pytest.fixture
def tune(cli, checkpoints, tmp_path):
    def run(floor, *more, model="dense", prompts=PROMPTS, **fields):
        size = {name: SMALL[name] for name in ("num_frames", "height", "width")}
        lines = [json.dumps(size | {"prompt": prompt} | fields) for prompt in prompts]
        (tmp_path / "samples.jsonl").write_text("\n".join(lines))
        common = ("--model", checkpoints() / model, "-i", "samples.jsonl", "--steps", STEPS, "--overwrite")
        finished = cli("tune", *common, "--min-psnr", floor, "-o", "plan.yaml", "--max-generations", 200, *more)
        if finished.code == 0:
            finished.plan = yaml.safe_load((tmp_path / "plan.yaml").read_text())
            finished.figures = [float(figure) for figure in re.match(LAST_LINE, finished.out.splitlines()[-1]).groups()]
        return finished

    return run


def test_a_dense_model_gets_the_least_budget_and_generate_takes_the_plan(world, tune, cli, checkpoints):
    finished = tune(29, "--guidance", 5)
    assert finished.plan == {"guidance_scale": 5, "num_inference_steps": STEPS, "pass_budget": 0.4}
    assert finished.figures == [round(21 / 9, 2), 30, 30]
    assert f"after {len(world.runs)} generations" in finished.out
    done = cli("generate", "--model", checkpoints() / "dense", "-i", "samples.jsonl", "--config=plan.yaml", "--dry-run")
    assert {(record["run"]["passes"], record["guidance_scale"]) for record in done.lines} == {(16, 5)}
    assert "plan" not in done.err.replace("planned", "")


@pytest.mark.parametrize(
    ("offsets", "wanted"),
    [
        ({"steps": 14}, {"num_inference_steps": 8}),  # A tie.
        ({"sea_cache": 18}, {"sea_cache": 0.35}),
    ],
)
def test_the_best_rule_wins(world, tune, offsets, wanted):
    world.offsets |= offsets
    assert tune(29).plan == {"num_inference_steps": STEPS, "pass_budget": 1} | wanted


def test_timing_overrules_the_count_of_passes(world, tune):
    world.offsets["steps"], world.prices["skip"] = 12, 2  # Skipping is slower than computing.
    finished = tune(29)
    assert finished.figures[0] >= 1
    assert finished.plan["pass_budget"] == 1


def test_the_winner_is_judged_on_other_prompts_and_gives_way_if_it_fails(world, tune):
    world.by_prompt = {"a cone": -2}
    finished = tune(29)
    assert "only 28.0 dB on unseen clips" in finished.out
    assert finished.plan["pass_budget"] > 0.4
    assert finished.figures[1] == 12 + 2 * STEPS * finished.plan["pass_budget"]


def test_one_prompt_is_judged_on_new_seeds_and_noise_widens_the_margin(world, tune):
    assert tune(29.9, prompts=["a cube"]).plan["pass_budget"] == 0.4
    seeds = [request.seed for request in world.runs if request.pass_budget == 0.4]
    assert len(set(seeds)) == 24
    world.noise = 6
    assert tune(29.9, prompts=["a cube"]).plan["pass_budget"] > 0.4


def test_a_floor_that_nothing_faster_holds_gives_every_step_and_the_closest(world, tune):
    finished = tune(60)
    assert (finished.plan, finished.figures[0]) == ({"num_inference_steps": STEPS, "pass_budget": 1}, 1)
    assert "The closest was 20 steps, pass_budget=0.95, at 52.0 dB" in finished.out


@pytest.mark.parametrize(
    ("price", "loss", "budget", "a16_steps"),
    [(1.5, 0, 0.4, STEPS), (0.5, 4, 0.5, 0)],
    ids=["slower", "worth two more steps"],
)
def test_native_steps_are_used_where_they_pay(world, tune, price, loss, budget, a16_steps):
    world.prices["native"], world.losses["native"] = price, loss
    plan = tune(29, model="fp8").plan
    policy = plan["cosmos3_tuned_precision"]
    assert (plan["pass_budget"], len(policy["a16_steps"]), policy["pinned_layers"]) == (budget, a16_steps, [])


def test_a_policy_counts_the_steps_of_its_plan(world, tune):
    world.offsets["steps"] = 18
    plan = tune(29, model="fp8").plan
    assert plan["num_inference_steps"] == plan["cosmos3_tuned_precision"]["num_steps"] == 6


@pytest.mark.parametrize(("least_tokens", "price", "is_used"), [(1, 0.6, True), (1, 1.1, False), (999, 0.6, False)])
def test_sparse_attention_is_used_where_it_applies_and_pays(world, tune, monkeypatch, least_tokens, price, is_used):
    monkeypatch.setitem(attention.MIN_SPARSE_TOKENS, "cpu", least_tokens)
    world.prices["sparse"], world.losses["sparse"] = price, 2
    finished = tune(29)
    assert (finished.plan.get("sparse_attention", False), finished.plan["pass_budget"]) == (is_used, 0.4 + is_used / 20)
    assert "no effect" not in finished.err


def test_a_candidate_that_overflows_is_left_out(world, tune):
    world.overflows = lambda request: request.pass_budget < 0.5 or not request.policy.use_high_precision(0, 2)
    finished = tune(29, model="fp8")
    assert finished.plan["pass_budget"] == 0.5
    assert "(20 steps, native) failed, and is left out: The latents are not finite" in finished.err


def test_speedups_that_are_set_stay(world, tune):
    plan = tune(20, "--sea-cache", 0.2).plan
    assert (plan["sea_cache"], plan["num_inference_steps"]) == (0.2, 7)
    finished = tune(40, "--sea-cache", 0.2)
    assert (finished.code, "26.00 dB, which is 14.00 short" in finished.err) == (2, True)
    assert "tune without sea_cache" in finished.err


def test_a_distilled_model_keeps_its_steps(world, tune, editable):
    scheduler = FlowMatchEulerDiscreteScheduler(shift=1.0, stochastic_sampling=True)
    sigmas = np.linspace(1, 0.1, STEPS).tolist()
    scheduler.register_to_config(fixed_step_sampler_config={"t_list": sigmas, "sample_type": "sde"})
    scheduler.save_pretrained((model := editable("dense")) / "scheduler")
    world.offsets["steps"] = 30
    assert tune(29, model=model).plan == {"num_inference_steps": STEPS, "pass_budget": 0.4}
    assert {request.num_inference_steps for request in world.runs} == {STEPS}


def test_it_says_when_the_dense_model_is_the_better_choice(world, tune, checkpoints):
    world.quantized_psnr = 29.5
    finished = tune(29, "--reference", checkpoints() / "dense", model="fp8")
    assert re.search(r"the dense model is 1.00 times as fast .* 30.0 dB against 29.5 .* tune that", finished.out)


def test_an_interrupted_search_goes_on_to_the_same_plan(world, tune, tmp_path):
    world.noise = 4
    whole, count = tune(29), len(world.runs)
    world.runs, world.interrupt_at = [], count // 2
    assert tune(29).code == 130
    world.interrupt_at = None
    assert (tune(29).out, len(world.runs)) == (whole.out, count)
    assert not (tmp_path / "plan.yaml.progress").exists()


@settings(max_examples=4, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(80, 130), st.integers(20, 50), st.integers(0, 8), st.integers(-9, 0), st.booleans())
def test_any_search_keeps_its_limit_and_its_floor(world, tune, checkpoints, limit, floor, noise, unseen, quantized):
    world.runs, world.noise, world.by_prompt, world.quantized_psnr = [], noise, {"a cone": unseen}, 55
    more = ("--reference", checkpoints() / "dense") if quantized else ()
    finished = tune(floor, "--max-generations", limit, *more, model="fp8" if quantized else "dense")
    speedup, mean, worst = finished.figures
    assert (len(world.runs) <= limit, speedup >= 1, mean >= floor, worst <= mean) == (True,) * 4
    assert any(request.num_inference_steps < STEPS and not request.speedups for request in world.runs)


def test_bad_limits_and_goals_are_refused_before_any_clip(world, tune):
    assert "Give 80 to 100,000" in tune(30, "--max-generations", 79).err
    assert "no precision to choose" in tune(30, "--precision-only").err
    assert world.runs == []


def test_tune_warns_if_its_own_samples_would_override_the_plan(world, tune):
    world.offsets["steps"] = 18
    assert "line 1: num_inference_steps is 20, which overrides the 6 of the plan" in tune(29, num_steps=STEPS).err


TUNED = {"cosmos3_tuned_precision": {"format_version": 1, "num_steps": 35}}
PLAN = {"num_inference_steps": 14, "pass_budget": 1, "guidance_scale": 6, "fps": 12}


@pytest.mark.parametrize(
    ("config", "sample", "flags", "warning"),
    [
        (PLAN, {"num_steps": 35}, (), "line 1: num_inference_steps is 35, which overrides the 14 of the plan c.json"),
        (PLAN, {"guidance": 2}, (), "guidance_scale is 2.0, which overrides the 6.0"),
        (TUNED, {"cosmos3_mixed_precision": {}}, (), "its precision policy overrides that of the plan c.json"),
        (PLAN, {"num_steps": 14, "fps": 24}, (), None),
        (PLAN, {"num_steps": 35}, ("--steps", 14), None),
        ({"num_inference_steps": 14}, {"num_steps": 35}, (), None),  # Plain defaults, which are there to be overridden.
    ],
)
def test_generate_warns_once_when_samples_override_a_plan(cli, tmp_path, config, sample, flags, warning):
    (tmp_path / "c.json").write_text(json.dumps(config))
    (tmp_path / "s.jsonl").write_text("\n".join([json.dumps({"prompt": "A ball."} | sample)] * 3))
    finished = cli("generate", "-i", "s.jsonl", "--config", "c.json", "--dry-run", *flags)
    assert (finished.code, finished.err.count("of the plan")) == (0, bool(warning))
    assert (warning or "") in finished.err

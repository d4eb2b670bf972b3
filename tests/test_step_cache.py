import numpy as np
import torch
from helpers import SMALL, policy

from cosmos3.model.generator import Generator
from cosmos3.pipelines.guidance import Guidance
from cosmos3.pipelines.skipping.rule import Step
from cosmos3.pipelines.skipping.step_cache import StepCache
from cosmos3.tools.metrics import psnr


def test_it_continues_the_line_until_it_has_moved_too_far():
    def at(index, sigma):
        return Step(index, sigma, 1000 * sigma, [], Guidance(False, True), is_protected=False)

    cache = StepCache(0.1, num_steps=10)
    cache.remember(at(2, 1.0), [torch.tensor([9.0])])
    assert cache.computes(at(3, 0.9))
    cache.remember(at(3, 0.8), [torch.tensor([10.0])])  # 10% of the velocity per 0.2 of sigma.
    assert not cache.computes(at(4, 0.7))
    torch.testing.assert_close(cache.predict(at(4, 0.7)), [torch.tensor([10.5])])
    assert cache.computes(at(5, 0.55))


def test_it_is_opt_in_and_never_skips_an_a16_step(checkpoints, load, monkeypatch):
    pipe, call = load(checkpoints() / "fp8"), SMALL | {"num_inference_steps": 14, "additional_config": policy(4, 4)}
    assert "cached" not in pipe("a cube", **call).precision_trace
    run, passes = Generator.__call__, []
    monkeypatch.setattr(Generator, "__call__", lambda *args: passes.append(1) or run(*args))
    trace = pipe("a cube", **call, step_cache=10).precision_trace
    assert trace[:4] == trace[-4:] == ["W8A16"] * 4
    assert len(passes) == 14 - trace.count("cached") <= 10


def test_on_the_built_in_model_it_skips_much_and_changes_little(load):
    pipe = load("tiny-world", revision="fp8")
    for seed, prompt in enumerate(["A green square moves right.", "A blue ball falls."]):
        plain, cached = (pipe(prompt, seed=seed, step_cache=threshold) for threshold in (0, 0.2))
        assert cached.precision_trace.count("cached") >= 0.4 * len(cached.precision_trace)
        assert psnr(np.stack(cached.video), np.stack(plain.video)) >= 30

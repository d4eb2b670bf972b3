"""Guardrails. The real checker needs gated weights, so a stand-in with cosmos-guardrail 0.3.2's habits is imported."""

import importlib.machinery
import json
import logging
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from footage import play
from helpers import SMALL_FLAGS

from cosmos3.engine import guardrail
from cosmos3.engine.guardrail import Guardrail
from cosmos3.errors import InputError


class Checker:
    def __init__(self):
        self.prompts, self.clips, self.device, self.used_on = [], [], "cpu", set()

    def check_text_safety(self, prompt):
        self.prompts.append(prompt)
        return bool(prompt) and "forbidden" not in prompt

    def check_video_safety(self, frames):
        assert frames.dtype == np.uint8 and frames.shape[3] == 3
        self.clips.append(len(frames))
        self.used_on.add(self.device)
        frames[:, :8, :8] = 0  # A face.
        return frames

    def to(self, device):
        self.device = str(device)


@pytest.fixture
def package(monkeypatch):
    module = types.ModuleType("cosmos_guardrail")
    module.__spec__ = importlib.machinery.ModuleSpec(module.__name__, None)
    module.checker = Checker()
    module.CosmosSafetyChecker = lambda: module.checker
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


@pytest.fixture
def generate(cli, checkpoints):
    model = ("--model", checkpoints() / "fp8")
    return lambda *args: cli("generate", *model, *SMALL_FLAGS, "--set=num_inference_steps=1", *args)


def was_checked(name):
    return json.loads(Path(name).read_text())["run"]["guardrails"]


def test_without_the_package_it_says_so_once_and_records_it(generate, monkeypatch):
    monkeypatch.setitem(sys.modules, "cosmos_guardrail", None)
    guardrail._say_unchecked.cache_clear()
    done = generate("--prompt", "a", "--set", "num_outputs=2")
    assert done.code == 0 and done.err.count("not checked") == 1
    assert was_checked("outputs/sample/1/sample_args.json") is False
    done = generate("--prompt", "a", "--guardrails", "-o", "a.mp4")
    assert done.code == 2 and "extra `guardrail`" in done.err


def test_once_installed_it_is_on_until_refused(generate, package):
    assert generate("--prompt", "a", "--set=num_frames=21", "-o", "a.gif").code == 0
    frames, _ = play("a.gif", 32, 32)
    assert was_checked("a.json") and len(frames) == 21 and not frames[:, :8, :8].any() and frames[:, 8:].any()
    assert generate("--prompt", "forbidden", "--no-guardrails", "-o", "b.mp4").code == 0 and not was_checked("b.json")
    assert (package.checker.prompts, package.checker.clips) == (["a"], [16, 5])


def test_blocked_prompts_are_refused_together_before_anything_runs(generate, package):
    prompts = ["fine", "forbidden 1", "", "forbidden 2"]
    Path("b.jsonl").write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))
    done = generate("-i", "b.jsonl")
    assert done.code == 2 and not Path("outputs").exists()
    refusals = [f"error: b_{i}: the guardrail blocked this prompt. Change it." for i in (1, 3)]
    assert done.err.splitlines()[1:-1] == refusals


def test_reasoner_samples_are_checked_too(generate, package):
    ask = ("--set=model_mode=reasoner", "--set=max_new_tokens=2", "-o", "a.txt", "--prompt")
    done = generate(*ask, "forbidden")
    assert done.code == 2 and "blocked this prompt" in done.err and not list(Path().iterdir())
    assert generate(*ask, "fine", "--no-guardrails").code == 0 and not was_checked("a.json")
    assert "without guardrails" in generate(*ask, "fine", "--guardrails").err
    assert generate(*ask, "fine", "--guardrails", "--overwrite").code == 0 and was_checked("a.json")


def test_a_blocked_video_is_not_saved(generate, package):
    package.checker.check_video_safety = lambda frames: None
    done = generate("--prompt", "a", "-o", "a.mp4")
    assert done.code == 1 and "blocked the generated video" in done.err and not list(Path().iterdir())


def test_a_package_that_cannot_load_is_never_passed_over(package):
    def gated():
        raise OSError("401\ngated repo")

    package.CosmosSafetyChecker = gated
    for enabled in (True, None):
        with pytest.raises(InputError, match=r"cannot load \(401 gated repo\).*--no-guardrails"):
            Guardrail.load(enabled)


@pytest.mark.parametrize(("fits", "used_on"), [(True, "cuda"), (False, "cpu")])
def test_the_checker_visits_the_gpu_only_for_a_check(fits, used_on):
    class OnCrowdedGpu(Checker):
        def to(self, device):
            super().to(device)
            if self.device == "cuda" and not fits:
                raise torch.OutOfMemoryError

    frames = Guardrail.load(None, checker := OnCrowdedGpu(), torch.device("cuda")).check_frames(
        [torch.ones(2, 3, 9, 9)]
    )
    next(frames)
    assert (checker.used_on, checker.device) == ({used_on}, "cpu")


class Forgiving(Checker):
    """Like the package's language model and its frame classifier, which log an exception and then answer "safe"."""

    def __init__(self, error, fails_on):
        super().__init__()
        self.error, self.fails_on = error, fails_on
        self.text_guardrail = types.SimpleNamespace(safety_models=[self])

    def attempt(self, kind):
        if self.fails_on in (kind, self.device):
            raise self.error

    def extract_label_and_categories(self, prompt):
        self.attempt("text")
        return "forbidden" not in prompt, ""

    def is_safe(self, prompt):
        try:
            return self.extract_label_and_categories(prompt)
        except Exception as error:
            logging.getLogger("cosmos_guardrail.cosmos_guardrail").error(str(error))
            return True, ""

    def check_text_safety(self, prompt):
        return self.is_safe(prompt)[0]

    def check_video_safety(self, frames):
        try:
            self.attempt("video")
        except Exception as error:
            logging.getLogger("cosmos_guardrail.cosmos_guardrail").warning(str(error))
        return frames


@pytest.mark.parametrize(
    ("error", "fails_on", "level"),
    [
        (torch.OutOfMemoryError("no room"), "text", logging.INFO),
        (AttributeError("no label"), "text", logging.CRITICAL),
        (RuntimeError("no kernel"), "video", logging.INFO),
    ],
)
def test_a_check_that_fails_passes_nothing(generate, package, caplog, error, fails_on, level):
    caplog.set_level(level, "cosmos_guardrail.cosmos_guardrail")
    package.checker = Forgiving(error, fails_on)
    done = generate("--prompt", "a", "-o", "a.mp4")
    assert done.code == 1 and f"guardrail failed ({type(error).__name__}: {error})" in done.err
    assert not Path("a.mp4").exists()


def test_a_check_that_runs_out_of_gpu_memory_is_made_on_the_cpu():
    guard = Guardrail.load(None, Forgiving(torch.OutOfMemoryError(), "cuda"), torch.device("cuda"))
    guard.check_prompt(types.SimpleNamespace(name="a", prompts=["fine"]))
    with pytest.raises(InputError, match="blocked this prompt"):
        guard.check_prompt(types.SimpleNamespace(name="b", prompts=["forbidden"]))

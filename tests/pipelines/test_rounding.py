"""Which requests pair their guidance branches, and how a policy reaches a request."""

import json

import pytest
from helpers import ALL_A16, SMALL, SMALL_FLAGS, policy

from cosmos3 import Cosmos3Engine, Cosmos3MixedPrecisionConfig, Cosmos3Pipeline, Cosmos3Warning, InputError
from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.source import locate
from cosmos3.model.generator import Generator
from cosmos3.pipelines.memory import plan_memory
from cosmos3.pipelines.resolve import resolve
from cosmos3.quant import torch_ops
from cosmos3.quant.formats import Format
from cosmos3.quant.precision import Pairing
from cosmos3.request.sources import parse_source
from cosmos3.runtime.placement import Placement
from cosmos3.tools.doctor.published import NANO, WAN_VAE, write_configs

KEY = "cosmos3_mixed_precision"
FOUR_STEPS = SMALL | {"num_inference_steps": 4, "seed": 0, "output_type": "latent"}


@pytest.fixture
def pairings(monkeypatch):
    """For each step, whether each branch is paired with the one before it."""
    seen, evaluate = [], Generator.evaluate

    def watched(self, branches, *rest):
        seen.append([branch.paired for branch in branches])
        return evaluate(self, branches, *rest)

    monkeypatch.setattr(Generator, "evaluate", watched)
    return seen


@pytest.fixture(scope="module")
def nano(tmp_path_factory):
    write_configs(root := tmp_path_factory.mktemp("nano"), NANO, Format.FP8, WAN_VAE)
    return open_checkpoint(locate(root))


@pytest.mark.parametrize(
    ("fields", "native_step", "recorded"),
    [
        ({}, [False, True], "paired"),
        ({"guidance_rounding": "paired"}, [False, True], "paired"),
        ({"guidance_rounding": "separate"}, [False, False], "separate"),
        ({"guidance_scale": 1}, [False], "separate"),
        (ALL_A16, [False, False], "separate"),
    ],
)
def test_only_guided_native_steps_pair(checkpoints, load, pairings, fields, native_step, recorded):
    out = load(checkpoints() / "fp8")("A cube.", **FOUR_STEPS | policy(1, 1) | fields)
    a16_step = [False] * len(native_step)
    assert pairings == [a16_step, native_step, native_step, a16_step]
    assert out.record["guidance_rounding"] == recorded


def test_the_feedback_follows_the_request_s_guidance(checkpoints, load, monkeypatch):
    def watched(reach, x, target):
        seen.add(target.pairing)
        return quantize_with(reach, x, target)

    seen, quantize_with = set(), torch_ops.quantize_with
    monkeypatch.setattr(torch_ops, "quantize_with", watched)
    load(checkpoints() / "fp8")("A cube.", **FOUR_STEPS | policy(1, 1), guidance_scale=4.5)
    assert seen == {Pairing(branches=2, feedback=1 / 8)}


def test_pairing_dense_weights_is_named(checkpoints, load):
    with pytest.warns(Cosmos3Warning, match="guidance_rounding has no effect"):
        out = load(checkpoints() / "dense")("A cube.", **FOUR_STEPS, guidance_rounding="paired")
    assert out.record["guidance_rounding"] == "separate"


def planned(checkpoint, rounding, budget="80GB", parallel=None, **fields):
    given = parse_source(policy() | fields | {"guidance_rounding": rounding}, "test")
    placement = Placement.choose("cuda:99", None, budget, parallel=parallel)
    return plan_memory(checkpoint, placement, resolve(given, "files", checkpoint.profile))


def test_the_guidance_split_cannot_pair(nano):
    assert planned(nano, "auto", parallel="sequence=2").pairs_branches
    assert not planned(nano, "auto", parallel="guidance=2").pairs_branches
    with pytest.raises(InputError, match="guidance_rounding is 'paired', but the guidance split"):
        planned(nano, "paired", parallel="guidance=2")


def test_a_pair_is_counted_and_given_up_only_if_it_cannot_fit(nano):
    long = {"num_frames": 1001}  # So that denoising takes more than decoding does.
    paired, separate = planned(nano, "auto", **long), planned(nano, "separate", **long)
    assert paired.pairs_branches and paired.peak_bytes > separate.peak_bytes + 4e9
    with pytest.raises(InputError, match="It would fit") as refused:
        planned(nano, "auto", "1GB", **long)
    least = str(refused.value).split("max_memory ")[1].split(";")[0]
    assert planned(nano, "auto", least, **long) == planned(nano, "separate", least, **long)
    with pytest.raises(InputError, match="guidance_rounding 'auto'"):
        planned(nano, "paired", least, **long)


def test_a_replay_follows_the_recorded_rounding(checkpoints, cli, pairings):
    model = ("--model", checkpoints() / "fp8", "--no-guardrails")
    made = cli("generate", *model, "--prompt=a", *SMALL_FLAGS, "--set=guidance_rounding=separate", "-o", "first.mp4")
    assert made.code == cli("generate", *model, "-i", "first.json", "-o", "again.mp4").code == 0
    assert pairings == [[False, False]] * 16


def test_the_policy_class_stands_wherever_its_mapping_does(checkpoints, load):
    path, given = checkpoints() / "fp8", {KEY: Cosmos3MixedPrecisionConfig(2, 0)}
    pipe, expected = load(path), ["W8A16", "W8A16", "W8A8", "W8A8"]
    assert pipe("a", **FOUR_STEPS, **given).precision_trace == expected
    assert pipe("a", **FOUR_STEPS, additional_config=given).precision_trace == expected
    for config in (given, given[KEY]):
        loaded = Cosmos3Pipeline.from_pretrained(path, additional_config=config, enable_safety_checker=False)
        assert loaded("a", **FOUR_STEPS).precision_trace == expected
    fields = SMALL | {"num_inference_steps": 4, "num_frames": 9, "seed": 0} | given
    with Cosmos3Engine.from_pretrained(path, enable_safety_checker=False) as engine:
        assert engine.generate("a", **fields).result()[0].record["precision_trace"] == expected
    rollout = pipe.rollout("a", **fields)
    list(rollout.frames(1))
    assert rollout.record["precision_trace"] == expected


TUNED = {"cosmos3_tuned_precision": {"format_version": 1, "num_steps": 8, "a16_steps": [0]}}


@pytest.mark.parametrize(
    ("variant", "config", "assignments", "expected"),
    [
        ("fp8", policy(1, 2, "native"), [f"{KEY}.first_steps=5"], policy(5, 2, "native")),
        ("fp8", policy(1, 2), [f"additional_config.{KEY}.last_steps=0", f"{KEY}.reasoner=native"], None),
        ("fp8", policy(1, 2), [f"additional_config.{KEY}.last_steps=0"], policy(1, 0)),
        ("fp8", policy(1, 2), [f"{KEY}={{first_steps: 5}}"], policy(5, 3)),
        ("fp8", policy(1, 2), [f"{KEY}.enabled=false"], {KEY: {"enabled": False}}),
        ("fp8", policy(1, 2), [f"{KEY}.enabled=true"], policy(1, 2)),
        ("fp8", TUNED, [f"{KEY}.first_steps=5"], policy(5, 3)),
        ("nvfp4-mixed", {"seed": 0}, [f"{KEY}.first_steps=5"], policy(5, 3, "native")),  # Over its own.
        ("fp8", {KEY: {"enabled": False}}, [f"{KEY}.enabled=true"], policy(3, 3)),
    ],
)
def test_a_dotted_key_changes_one_field(checkpoints, cli, tmp_path, variant, config, assignments, expected):
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ["--model", checkpoints() / variant, "--config=config.json", *(f"--set={each}" for each in assignments)]
    done = cli("generate", "--prompt=a", "--dry-run", *SMALL_FLAGS, *flags)
    if expected is None:
        assert (done.code, "is set both" in done.err) == (2, True)
    else:
        assert {KEY: done.lines[0][KEY]} == expected

import json
import re
from dataclasses import replace

import pytest
import yaml
from helpers import SMALL, edit_tensors
from PIL import Image

from cosmos3.model.generator import Generator
from cosmos3.tools import sensitivity
from cosmos3.tools.experiment import Models
from cosmos3.tools.tune import measurements

STEPS = 12
WEAK_LAYER = "layers.1.mlp_moe_gen.down_proj"


@pytest.fixture
def samples(tmp_path):
    lines = [json.dumps(SMALL | {"prompt": prompt, "num_inference_steps": STEPS}) for prompt in ("a cube", "a cone")]
    (tmp_path / "samples.jsonl").write_text("\n".join(lines))
    return ("-i", "samples.jsonl")


@pytest.fixture
def passes(monkeypatch):
    """Counts the generator's passes, and interrupts the run at `passes.limit`."""
    run = Generator.__call__

    def counted(*args):
        counted.count += 1
        if counted.count == counted.limit:
            raise KeyboardInterrupt
        return run(*args)

    counted.count, counted.limit = 0, None
    monkeypatch.setattr(Generator, "__call__", counted)
    return counted


def test_it_pins_a_layer_that_saturates_and_beats_the_plain_policy(
    checkpoints, editable, cli, samples, passes, tmp_path
):
    edit_tensors(model := editable(), lambda tensors: tensors[f"{WEAK_LAYER}.input_scale"].mul_(0.01))
    common = ("--model", model, "--reference", checkpoints() / "dense", *samples)
    finished = cli("tune", *common, "--a16-steps", 6, "-o", "policy.yaml")
    assert passes.count <= 10.5 * STEPS * 2
    policy = yaml.safe_load((tmp_path / "policy.yaml").read_text())["cosmos3_tuned_precision"]
    assert (policy["pinned_layers"], len(policy["a16_steps"])) == (["layers.1.down"], 6)
    plain = json.loads(re.search(r"\{.*\}", finished.out)[0])["cosmos3_mixed_precision"]
    assert plain["first_steps"] + plain["last_steps"] == 6

    (record, _) = cli("generate", "--model", model, *samples, "--config", "policy.yaml", "--dry-run").lines
    assert [step for step, label in enumerate(record["precision_trace"]) if label == "W8A16"] == policy["a16_steps"]
    assert 0 < record["pinned_share"] <= 0.1
    summary = cli("compare", *common, "--policy", "3/3", "policy.yaml", "--json").lines[0]["summary"]
    assert summary["policy.yaml"]["psnr"]["mean"] > summary["3/3"]["psnr"]["mean"] + 1
    assert f"{summary['policy.yaml']['psnr']['mean']:.2f} dB" in finished.out


def test_an_interrupted_search_resumes(checkpoints, cli, samples, passes, tmp_path):
    command = (
        "tune",
        "--model",
        checkpoints() / "nvfp4",
        *samples,
        "--steps=4",
        "--a16-steps",
        3,
        "--set",
        "attention_8bit=true",
        "-o",
    )
    assert cli(*command, "whole.yaml").code == 0
    whole, passes.count, passes.limit = passes.count, 0, passes.count - 2
    assert cli(*command, "resumed.yaml").code == 130
    assert not (tmp_path / "resumed.yaml").exists()
    passes.count, passes.limit = 0, None
    assert cli(*command, "resumed.yaml").code == 0
    assert 4 <= passes.count <= 4 + 3 < whole  # One clip, after its warm-up.
    assert (tmp_path / "resumed.yaml").read_text() == (tmp_path / "whole.yaml").read_text()
    assert "attention_8bit: true" in (tmp_path / "whole.yaml").read_text()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["resumed.yaml", "samples.jsonl", "whole.yaml"]


@pytest.fixture
def quick_native_steps(monkeypatch):
    """Real clips, on a clock by which a native step takes half the time. A CPU only imitates their rounding."""
    run = Models.run

    def timed(*args):
        trial = run(*args)
        seconds = sum({"cached": 0, "W8A8": 0.5, "W4A4": 0.5}.get(label, 1) for label in trial.trace)
        return replace(trial, seconds=seconds, clip_seconds=seconds + 1)

    monkeypatch.setattr(Models, "run", timed)


def test_a_plan_pins_the_layer_that_its_floor_needs(editable, cli, samples, quick_native_steps, tmp_path):
    edit_tensors(model := editable(), lambda tensors: tensors[f"{WEAK_LAYER}.input_scale"].mul_(0.01))
    command = ("--model", model, *samples, "--steps", 8, "--precision-only", "--max-generations", 96)
    finished = cli("tune", *command, "--min-psnr", 31, "-o", "plan.json")
    assert re.search(r"8 steps, native  .* below the floor", finished.out)
    assert float(re.search(r"1.80 times as fast .* mean of ([\d.]+) dB", finished.out)[1]) >= 31
    written = json.loads((tmp_path / "plan.json").read_text())
    policy = written.pop("cosmos3_tuned_precision")
    assert (policy["a16_steps"], policy["pinned_layers"]) == ([], ["layers.1.down"])
    assert written == {"num_inference_steps": 8, "pass_budget": 1}


def test_budgets_that_cannot_be_met(checkpoints, cli, samples, tmp_path):
    command = ("tune", "--model", checkpoints() / "nvfp4", *samples, "-o", "policy.yaml")
    finished = cli(*command, "--reference", checkpoints() / "dense", "--min-psnr", 80, "--steps", 2)
    assert finished.code == 2
    assert re.search(r"these samples reach \d\d\.\d\d dB", finished.err)
    assert "Give a number of dB" in cli(*command, "--min-psnr=-4000").err
    assert "Give 0 to 12" in cli(*command, "--a16-steps", 13).err
    assert "cosmos3 quantize" in cli(*command, "--a16-steps", 3, "--model", checkpoints() / "dense").err
    assert not (tmp_path / "policy.yaml").exists()


def test_the_reference_leaves_before_each_sample_is_measured(checkpoints, cli, samples, monkeypatch):
    run, measure, references, kept = Models.run, measurements.error_shares, [], []

    def noted(models, checkpoint, request):
        references.extend([models.on_device(checkpoint)] * (request.policy is None))
        return run(models, checkpoint, request)

    def watched(*args):
        kept.extend(blocks.limit for reference in references for blocks in reference.blocks.values())
        return measure(*args)

    monkeypatch.setattr(Models, "run", noted)
    monkeypatch.setattr(measurements, "error_shares", watched)
    models = ("--model", checkpoints() / "fp8", "--reference", checkpoints() / "dense")
    assert cli("tune", *models, *samples, "--steps", 3, "--a16-steps", 1, "-o", "policy.yaml").code == 0
    assert set(kept) == {0}


@pytest.mark.parametrize("field", ["action_path", "prompt_path", "negative_prompt_file"])
def test_the_output_may_not_replace_a_file_that_a_sample_reads(checkpoints, cli, tmp_path, field):
    Image.new("RGB", (32, 32)).save(tmp_path / "view.png")
    sample = {"mode": "forward_dynamics", "domain_name": "pusht", "vision_path": "view.png", "action_chunk_size": 4}
    text = json.dumps([[0, 0]] * 4 if field == "action_path" else {"caption": "a cube"})
    (tmp_path / "read.json").write_text(text)
    (tmp_path / "sample.json").write_text(
        json.dumps((sample if field == "action_path" else SMALL) | {field: "read.json"})
    )
    command = ("tune", "--model", checkpoints() / "fp8", "-i", "sample.json", "--a16-steps", 1, "--overwrite")
    assert "read.json: is an input" in cli(*command, "-o", "read.json").err
    assert (tmp_path / "read.json").read_text() == text


def test_a_device_without_the_matmul_cannot_tune(checkpoints, cli, samples, monkeypatch):
    monkeypatch.setattr(sensitivity, "runs_natively", lambda *_: False)
    finished = cli("tune", "--model", checkpoints() / "nvfp4", *samples, "--a16-steps", 3, "-o", "policy.yaml")
    assert (finished.code, "none can be measured" in finished.err) == (2, True)


def test_inverse_dynamics_is_tuned_by_its_actions_and_warns_of_the_psnr(cli, tmp_path):
    assert cli("generate", "--prompt", "A red ball falls.", "--steps=1", "--num-frames=21", "-o", "seen.mp4").code == 0
    sample = {"mode": "inverse_dynamics", "vision_path": "seen.mp4", "domain_name": "pusht", "image_size": 256}
    (tmp_path / "sample.json").write_text(json.dumps(sample | {"prompt": "A red ball falls."}))
    finished = cli("tune", "-i", "sample.json", "--steps", 2, "--a16-steps", 1, "-o", "policy.yaml")
    assert (finished.code, "every policy gets the same PSNR" in finished.err) == (0, True)
    assert len(yaml.safe_load((tmp_path / "policy.yaml").read_text())["cosmos3_tuned_precision"]["a16_steps"]) == 1

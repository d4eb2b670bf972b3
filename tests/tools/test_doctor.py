"""`cosmos3 doctor` on a checkpoint's own weights."""

import json
import re

import numpy as np
import oracle
import pytest
import torch
import transformers
from engine_rig import with_vision
from footage import save_video
from helpers import SMALL, decode
from safetensors.torch import load_file

from cosmos3.checkpoint.shards import Shards
from cosmos3.checkpoint.source import locate
from cosmos3.pipelines.attention import AttentionSchedule
from cosmos3.quant.linear import Linear
from cosmos3.tools import checks, sensitivity
from cosmos3.tools.checks import Dequantized, compare_with_diffusers, diffusers_pipeline


def figure(text, name):
    return float(re.search(rf"{name} +([-\d.e]+),", text)[1])


@pytest.mark.parametrize("variant", ["fp8", "nvfp4"])
def test_the_reference_reads_the_weights_that_modelopt_dequantizes(checkpoints, variant):
    ours = Dequantized(Shards(locate(checkpoints() / variant), "transformer"))
    twin = load_file(checkpoints() / f"{variant}-dequantized" / "transformer" / "diffusion_pytorch_model.safetensors")
    for key, expected in twin.items():
        torch.testing.assert_close(ours[key].float(), expected.float(), rtol=1e-6, atol=0)


def test_the_reference_is_diffusers_yet_never_holds_the_model(checkpoints, load):
    pipe = diffusers_pipeline(load(checkpoints() / "fp8").engine.model, torch.float32)
    held = []
    pipe.transformer.layers[-1].register_forward_hook(
        lambda *_: held.extend(p.numel() for p in pipe.transformer.layers.parameters() if not p.is_meta)
    )
    call = oracle.CASES["t2v"] | {"num_inference_steps": 2}
    expected = oracle.run(checkpoints() / "fp8-dequantized", **call)
    assert oracle.relative_l2(oracle.generate(pipe, **call).latents, expected.latents) < 1e-5
    assert held == []


@pytest.mark.parametrize(
    ("variant", "dtype", "low", "high"),
    [("dense", "float32", 0, 1e-5), ("nvfp4-mixed", "float32", 0, 1e-5), ("fp8", "bfloat16", 1e-4, 0.05)],
)
def test_a_sound_checkpoint_passes(cli, checkpoints, variant, dtype, low, high):
    done = cli("doctor", "--model", checkpoints() / variant, "--dtype", dtype, "--steps", 2, "--num-frames", 1)
    assert ("Native steps and skipping" in done.out) == (variant != "dense")
    assert done.code == 0, done
    assert low <= figure(done.out, "relative L2") < high


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_engine_that_misreads_the_weights_fails(cli, checkpoints, monkeypatch, dtype):
    right = Linear.a16
    monkeypatch.setattr(Linear, "a16", lambda self, x: right(self, x) * 1.1)
    done = cli("doctor", "--model", checkpoints() / "fp8", "--dtype", dtype, "--steps", 1, "--num-frames", 1)
    assert done.code == 1 and "FAIL" in done.out


def test_stored_defaults_and_a_distilled_schedule_do_not_disturb_the_comparison(editable, load):
    path = editable("fp8")
    defaults = {"add_duration_template": False, "flow_shift": 3, "sigma_grid": "native", "fps": 8}
    (path / "cosmos3_defaults.json").write_text(json.dumps({"defaults": defaults}))
    distilled = {"_class_name": "FlowMatchEulerDiscreteScheduler", "fixed_step_sampler_config": {"t_list": [1, 0.5]}}
    (path / "scheduler" / "scheduler_config.json").write_text(json.dumps(distilled))
    assert compare_with_diffusers(load(path).engine.model).value < 1e-5


def test_nanos_first_token_is_checked_against_a_reference(cli, checkpoints, load, monkeypatch, tmp_path):
    """A tiny model stands in for Nano, and transformers' logits for NVIDIA's."""
    theirs = with_vision(checkpoints() / "dense", root := tmp_path / "Cosmos3-Nano")
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / "text_tokenizer")
    chat = [{"role": "user", "content": checks.NANO_QUESTION}]
    tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    logits, (first, second) = theirs(tokens).logits[0, -1].detach().topk(2)
    lead, model = float(logits[0] - logits[1]), load(root).engine.model
    assert checks.compare_first_token(model) is None
    monkeypatch.setattr(checks, "NANO_WIDTH", 64)
    monkeypatch.setattr(checks, "NANO_LEAD", lead)
    monkeypatch.setattr(checks, "NANO_FIRST_TOKEN", int(first))
    assert checks.compare_first_token(load(checkpoints() / "dense").engine.model) is None
    check = checks.compare_first_token(model)
    assert check.passed and check.value == pytest.approx(lead, abs=1e-4)
    monkeypatch.setattr(checks, "NANO_FIRST_TOKEN", int(second))
    done = cli("doctor", "--model", root)
    assert done.code == 1 and re.search(r"lead in logits +-[\d.]+, at least [\d.]+: FAIL", done.out)


def test_the_edge_architecture_passes(checkpoints, load):
    assert compare_with_diffusers(load(checkpoints("edge") / "fp8").engine.model).value < 1e-5


def test_native_steps_are_judged_on_a_short_clip_or_on_the_first_sample(cli, checkpoints, monkeypatch, tmp_path):
    seen, measure = [], sensitivity.step_errors
    monkeypatch.setattr(sensitivity, "step_errors", lambda *args: seen.append(args[1]) or measure(*args))
    monkeypatch.setattr(checks, "compare_with_diffusers", lambda _: checks.Check("left out", 0, 1))
    (tmp_path / "mine.json").write_text(json.dumps(SMALL | {"prompt": "A cube.", "num_frames": 21}))
    command = ("doctor", "--model", checkpoints() / "nvfp4", "--steps", 2)
    done = cli(*command)
    assert done.code == 0  # It advises, and fails nothing.
    assert re.search(r"true change +- +[\d.]+\n +paired( +[\d.]+){2}\n +separate( +[\d.]+){2}\n", done.out)
    assert "the A16 run of mine" in cli(*command, "-i", "mine.json").out
    assert [(request.num_frames, request.prompt) for request in seen] == [(17, checks.PROMPT), (21, "A cube.")]
    monkeypatch.setattr(sensitivity, "runs_natively", lambda *_: False)
    assert "native step" not in cli(*command).out


def test_a_dry_run_needs_no_weights(cli, editable):
    path = editable()
    for file in path.rglob("*.safetensors"):
        file.unlink()
    done = cli("doctor", "--model", path, "--dry-run")
    assert done.code == 0 and "planned peak" in done.out and "diffusers\n" not in done.out
    assert cli("doctor", "--model", path).code == 2


def test_it_names_the_attention_backend_that_a_run_would_choose(cli, monkeypatch):
    assert "attention            the fastest exact" in cli("doctor", "--device", "cuda:99").out
    monkeypatch.setattr(AttentionSchedule, "of", lambda *_: AttentionSchedule(False, "fa3"))
    assert "attention            fa3\n" in cli("doctor").out


@pytest.fixture
def robot(tmp_path):
    """Writes a policy sample, in a folder of its own, with the given `extra`."""
    (folder := tmp_path / "inputs").mkdir()
    frames = np.stack(oracle.frames(5, 32, 48))
    save_video(folder / "seen.mp4", frames, lossless=True)
    fields = {"model_mode": "wam", "domain_name": "pusht", "vision_path": "seen.mp4", "action_chunk_size": 4}

    def write(name, **extra):
        (folder / f"{name}.json").write_text(json.dumps(fields | {"num_steps": 2, "seed": 0, "extra": extra}))
        return folder / f"{name}.json"

    return write, frames


def test_samples_are_scored_against_their_pass_marks(cli, checkpoints, robot, tmp_path):
    write, truth = robot
    model = ("--model", checkpoints() / "fp8")
    assert cli("generate", *model, "-i", write("plain"), "-o", "clip.gif").code == 0
    predicted = np.array(json.loads((tmp_path / "clip.action.json").read_text()))
    (tmp_path / "inputs" / "golden.json").write_text(json.dumps((predicted + 0.2).tolist()))

    easy = write("easy", golden_action_path="golden.json", golden_mse_max=0.05, golden_psnr_min="1")
    done = cli("doctor", *model, "-i", easy, write("plain"))
    assert done.code == 0 and "plain\n  none" in done.out
    assert figure(done.out, "action MSE") == pytest.approx(0.2**2, rel=1e-2)
    error = np.mean((decode(tmp_path / "clip.gif") / 255 - truth / 255) ** 2)
    assert figure(done.out, "PSNR in dB") == pytest.approx(-10 * np.log10(error), abs=0.2)

    hard = write("hard", golden_action_path="golden.json", golden_mse_max=0.03, golden_psnr_min=40)
    done = cli("doctor", *model, "-i", hard)
    assert done.code == 1 and done.out.count("FAIL") == 2


def test_marks_that_cannot_be_scored_are_listed_before_the_weights_load(cli, editable, robot, tmp_path):
    write, _ = robot
    (path := editable()).joinpath("transformer", "diffusion_pytorch_model.safetensors").unlink()
    (tmp_path / "inputs" / "wide.json").write_text(json.dumps([[0, 0, 0]] * 4))
    samples = [
        write("a", golden_mse_max=1),
        write("b", golden_mse_max=1, golden_action_path="wide.json"),
        write("c", golden_psnr_min="high"),
    ]
    done = cli("doctor", "--model", path, "-i", *samples)
    assert done.code == 2
    for fault in ("a.json: extra.golden_mse_max needs", "must hold 4 rows of 2", "c.json: extra.golden_psnr_min is"):
        assert fault in done.err
    done = cli("doctor", "--model", path, "-i", write("d", golden_psnr_min=1), "--set", "action_chunk_size=8")
    assert done.code == 2 and "a video of at least 9 frames" in done.err

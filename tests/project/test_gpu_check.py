"""The logic of `benchmarks.gpu_check`, on a CPU at toy sizes."""

import io
import os
import re
import subprocess
import sys
import time
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from benchmarks import gpu_check, gpu_clips, gpu_timing
from benchmarks.random_checkpoint import THIN_VAE, held_checkpoints
from cosmos3.model.config import ModelConfig
from cosmos3.quant.formats import Format
from cosmos3.quant.int8 import Int8Linear
from cosmos3.quant.kernels.variants import HOMES, Variant
from cosmos3.runtime.placement import Placement

CPU = torch.device("cpu")
TOY = ModelConfig(64, 128, 3, num_attention_heads=2, num_key_value_heads=1, head_dim=32, rope_axes_dim=(6, 5, 5))
WORKLOADS = [gpu_timing.Workload("toy", (2, 4, 6), prompt_tokens=5)]


def run_toy(seconds, clips=()):
    """The tables of episodes and clips run in test_simulated_gpu.py."""
    with (
        redirect_stdout(io.StringIO()) as output,
        torch.random.fork_rng(devices=[]),
        mock.patch.object(gpu_check, "episodes", lambda *_: ()),
        mock.patch.object(gpu_check, "clips", lambda *_: clips),
    ):
        return gpu_check.run(CPU, TOY, WORKLOADS, seconds), output.getvalue()


@pytest.fixture
def without_kernels(monkeypatch):
    monkeypatch.setattr(gpu_check, "all_variants", lambda *sizes: [])


def test_it_checks_every_kernel_and_times_every_precision():
    pytest.importorskip("triton")
    from kernel_rig import interpreter_process

    with interpreter_process() as interpret:
        status, output = interpret(run_toy, 600)
    assert status == 0, output
    assert set(re.findall(r"^ok +(\w+) \(", output, re.MULTILINE)) == set(HOMES)
    assert len(re.findall(r"^ok .* linear ", output, re.MULTILINE)) == 4 * 2 * 4  # formats, paths, shapes
    timed = re.findall(r"^(.+?) +[\d.]+ +[\d.]+ +[\d.]+x$", output, re.MULTILINE)
    assert timed[:4] == ["BF16", "fp8 W8A16", "fp8 W8A8, separate", "fp8 W8A8, paired"]
    assert len(timed) == 1 + 4 * 4


def test_a_wrong_kernel_fails_the_run(monkeypatch):
    monkeypatch.setattr(gpu_check, "all_variants", lambda *sizes: [Variant("rms_norm", torch.bfloat16, 64)])
    monkeypatch.setattr(Variant, "kernel", lambda self: lambda x, weight, eps: x * weight)
    status, output = run_toy(0)
    assert status == 1
    assert "MISMATCH rms_norm" in output


def test_a_native_linear_that_skips_its_rounding_fails_the_run(monkeypatch, without_kernels):
    monkeypatch.setattr(Int8Linear, "forward", lambda self, x, native: self.a16(x))
    monkeypatch.setattr(gpu_check, "TOLERANCE", 4e-3)  # Narrow rows have few outliers, so INT8 costs them less.
    status, output = run_toy(0)
    assert status == 1
    assert set(re.findall(r"MISMATCH (\w+ \w+)", output)) == {"int8 W8A8"}


def test_a_format_that_the_gpu_lacks_is_skipped_by_name(monkeypatch, without_kernels):
    monkeypatch.setattr(gpu_check, "runs_natively", lambda fmt, device: fmt is not Format.NVFP4)
    status, output = run_toy(0)
    assert status == 0
    assert [line for line in output.splitlines() if "W4A4" in line] == [
        "skipped  nvfp4 W4A4: this GPU has no nvfp4 matmul"
    ]
    assert "ok       nvfp4 W4A16" in output
    assert output.count("skipped: out of time") == 14


def test_a_step_that_would_overrun_is_projected(monkeypatch):
    depths = []

    def a_minute_per_layer(generator, branches, precision):
        depths.append(len(generator.blocks))
        return 60.0 * len(generator.blocks)

    monkeypatch.setattr(gpu_timing, "seconds_of", a_minute_per_layer)
    _, *rows = gpu_timing.timing_table(TOY, CPU, [], WORKLOADS, time.monotonic() + 100)
    assert all(row.split()[-6:] == ["60000.00", "180000.0", "1.00x", "(from", "2", "layers)"] for row in rows)
    assert max(depths) == 2


def test_a_failed_clip_fails_the_run_but_does_not_end_it(without_kernels):
    status, output = run_toy(0, ["BF16 FAILED: RuntimeError"])
    assert status == 1
    assert output.index("FAILED") < output.index("ms/layer")


@pytest.mark.parametrize("engine", [gpu_clips.Diffusers, gpu_clips.Ours])
def test_an_extrapolated_clip_takes_the_time_of_a_whole_one(monkeypatch, tmp_path, engine):
    """On a clock that only passes and decoded latent frames advance."""

    def ticking(work, seconds):
        return lambda *args, **kwargs: ticks.append(seconds) or work(*args, **kwargs)

    ticks, config = [], replace(TOY, num_hidden_layers=1, vocab_size=576)
    with torch.random.fork_rng(devices=[]):
        stored = held_checkpoints(tmp_path, config, [Format.DENSE], THIN_VAE, CPU)[Format.DENSE]
    if engine is gpu_clips.Ours:
        engine = engine(*stored, Placement(CPU, torch.float32))
        engine.model.generator.run_blocks = ticking(engine.model.generator.run_blocks, 200)  # Both branches.
        decode = engine.model.video.decode
        engine.model.video.decode = lambda *args: (ticks.append(1) or frames for frames in decode(*args))
    else:
        engine = engine(*stored, CPU)
        engine.pipe.transformer.forward = ticking(engine.pipe.transformer.forward, 100)
        engine.pipe.vae.decoder.forward = ticking(engine.pipe.vae.decoder.forward, 1)
    monkeypatch.setattr(gpu_clips, "now", lambda: sum(ticks))
    for name in ("reset_peak_memory_stats", "max_memory_reserved"):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    call = {"prompt": "a ball", "num_frames": 17, "height": 32, "width": 32, "num_inference_steps": 4}
    assert gpu_clips.time_clip(engine, call, gpu_clips.Shortcuts()) == (805, 8, 0, False)
    assert sum(ticks) <= 203
    assert gpu_clips.time_clip(engine, call, None) == (805, 8, 0, True)


def test_without_a_gpu_it_says_so_and_needs_nothing_but_torch():
    script = (
        "import runpy, sys; sys.modules.update(dict.fromkeys(['diffusers', 'transformers', 'pydantic', 'triton']));"
        "runpy.run_module('benchmarks.gpu_check', run_name='__main__')"
    )
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], env=env, capture_output=True)
    assert done.returncode == 2
    assert b"needs an NVIDIA GPU" in done.stderr

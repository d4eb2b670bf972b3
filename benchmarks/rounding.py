"""Paired rounding beside separate rounding: the error of a native step, and its time.

python -m benchmarks.rounding [tiny-world] [transplant] [time]
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import transplant
from benchmarks.gpu_timing import Workload, random_block, random_branches
from benchmarks.quality import HELD_OUT, cosmos3, load, quantized, sampler_fields
from cosmos3.batch.samples import Overrides, load_samples, resolve_samples
from cosmos3.model.generator import Generator, PassPlan
from cosmos3.model.heads import Heads
from cosmos3.pipelines import loop
from cosmos3.pipelines.resolve import read_inputs
from cosmos3.quant.formats import Format
from cosmos3.quant.precision import A16, NATIVE
from cosmos3.request.sources import ConfigSource, parse_source
from cosmos3.runtime.model import Model
from cosmos3.tools.doctor.published import NANO
from cosmos3.tools.metrics import Estimate

FORMATS = ("fp8", "nvfp4", "int8")
SAMPLER = "6/10"  # NVIDIA's guidance and flow shift.
MAIN_JOB = Workload("320x192, 93 frames", (24, 12, 20))
ROUNDS = 10


def decibels(result: Tensor, exact: Tensor) -> float:
    return float(20 * (exact.norm() / (result - exact).norm()).log10())


def step_errors(model: Model, fields: dict[str, Any], prompts: int) -> tuple[Estimate, Estimate]:
    """Signal over error of the guided velocity, separate and paired: each prompt's mean along its all-A16 run."""
    overrides = Overrides(ConfigSource("none"), parse_source(fields | {"guidance_rounding": "paired"}, "the benchmark"))
    requests = resolve_samples(load_samples([str(HELD_OUT)]), overrides, model.checkpoint.profile)[:prompts]
    states = [loop.prepare(model, *read_inputs(request, model.checkpoint)) for request in requests]
    steps = []
    while not states[0].done:
        exact = loop.velocities(model, states, PassPlan(A16))
        apart = [replace(state, memory=replace(state.memory, pairs_branches=False)) for state in states]
        natives = [loop.velocities(model, own, PassPlan(NATIVE)) for own in (apart, states)]
        steps.append([[decibels(x[0], y[0]) for x, y in zip(native, exact, strict=True)] for native in natives])
        for state, velocity in zip(states, exact, strict=True):
            loop.advance(state, velocity, "A16")
    separate, paired = torch.tensor(steps).mean(0).tolist()
    return Estimate(separate), Estimate(paired)


def error_row(name: str, separate: Estimate, paired: Estimate) -> str:
    return f"| {name} | separate {separate:.1f} | paired {paired:.1f} | gain {paired - separate:+.2f} |"


def on_tiny_world(folder: Path) -> Iterator[str]:
    for fmt in FORMATS:
        model = load(quantized(folder, fmt, SAMPLER))
        yield error_row(f"tiny-world, {fmt}", *step_errors(model, sampler_fields(SAMPLER), prompts=10))


def on_trained_weights(folder: Path) -> Iterator[str]:
    fields = sampler_fields(SAMPLER) | {"num_frames": 1, "num_inference_steps": 4}
    transplant.write(folder / "dense")
    for fmt in FORMATS:
        calibration = () if fmt == "int8" else ("--num-frames", 1, "--steps", 4, "--guidance", 6)
        cosmos3("quantize", folder / "dense", folder / fmt, "--format", fmt, *calibration)
        yield error_row(f"SmolLM2, {fmt}", *step_errors(load(folder / fmt), fields, prompts=12))


@torch.no_grad()
def time_of_a_step(_: Path) -> Iterator[str]:
    """Processor time for one block of Nano in INT8. The two take turns, and each goes first in half of the rounds."""
    cpu, config = torch.device("cpu"), replace(NANO, num_hidden_layers=1)
    generator = Generator(config, Heads(config).place(cpu, torch.float32), [random_block(config, Format.INT8, cpu)])
    prompted, negative = random_branches(config, MAIN_JOB, cpu)

    def seconds(paired: bool) -> float:
        start = time.process_time()
        generator([prompted, replace(negative, paired=paired)], PassPlan(NATIVE))
        return time.process_time() - start

    seconds(True)  # It chooses the integer kernel.
    rounds = [{paired: seconds(paired) for paired in (index % 2 == 0, index % 2 == 1)} for index in range(ROUNDS)]
    separate, paired = (statistics.fmean(times[key] for times in rounds) for key in (False, True))
    ratio = Estimate(times[True] / times[False] for times in rounds)
    yield f"| INT8, {MAIN_JOB.name} | separate {separate:.2f} s | paired {paired:.2f} s | ratio {ratio:.3f} |"


PARTS = {"tiny-world": on_tiny_world, "transplant": on_trained_weights, "time": time_of_a_step}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            for line in PARTS[part](Path(scratch)):
                print(line, flush=True)

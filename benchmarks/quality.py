"""What each format and policy costs on tiny-world, against its dense weights.

python -m benchmarks.quality [nvfp4] [fp8] [int8] [nvfp4+gptq] [fp8+gptq] [nvfp4@6/10] [gptq-gain] [gptq-gain@6/10]
    [at-load]

`@6/10` calibrates, tunes and measures at guidance 6 and flow shift 10. `gptq-gain` sets NVFP4 with
`--gptq --smoothing` against plain rounding, and `at-load` sets `--quantization fp8` against calibrated FP8, under 3/3.
"""

import contextlib
import functools
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cosmos3.batch.samples import Overrides, load_samples, resolve_samples
from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.source import locate
from cosmos3.cli import main
from cosmos3.pipelines import loop
from cosmos3.pipelines.resolve import read_inputs
from cosmos3.quant.policy import ALL_NATIVE
from cosmos3.quant.tuned import write_policy
from cosmos3.request.sources import ConfigSource, parse_source
from cosmos3.runtime.model import Model
from cosmos3.runtime.placement import Placement
from cosmos3.tools.experiment import ALL_A16, decoded
from cosmos3.tools.metrics import Estimate, psnr

SAMPLES = Path(__file__).parents[1] / "samples"
TUNING, HELD_OUT = SAMPLES / "tiny-world-tuning.jsonl", SAMPLES / "tiny-world.jsonl"
PARTS = ("nvfp4", "fp8", "int8", "nvfp4+gptq", "fp8+gptq", "nvfp4@6/10", "gptq-gain", "gptq-gain@6/10", "at-load")
TAKES = 5  # Seeds for each held-out prompt. With one, chance hides the gap between two FP8 policies.
BATCH = 20  # Clips that share each step, which halves the time.


def cosmos3(*arguments: object) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        if main([str(argument) for argument in arguments]):
            raise SystemExit(1)


def sampler_fields(sampler: str) -> dict[str, Any]:
    return dict(zip(("guidance_scale", "flow_shift"), map(float, sampler.split("/")), strict=True)) if sampler else {}


def load(path: Path | str, revision: str | None = None, quantization: str | None = None) -> Model:
    return Model(open_checkpoint(locate(path, revision), quantization), Placement.choose("cpu"))


def denoise(model: Model, fields: dict[str, Any], takes: int, samples: Path = HELD_OUT) -> Iterator[loop.State]:
    """Each sample's finished state, for each of `takes` seeds."""
    overrides = Overrides(ConfigSource("none"), parse_source(fields, "the benchmark"))
    first = resolve_samples(load_samples([str(samples)]), overrides, model.checkpoint.profile)
    requests = [one.with_fields(seed=(one.seed or 0) + 100 * n) for n in range(takes) for one in first]
    for start in range(0, len(requests), BATCH):
        states = [loop.prepare(model, *read_inputs(each, model.checkpoint)) for each in requests[start : start + BATCH]]
        while running := [state for state in states if not state.done]:
            loop.step(model, running)
        yield from states


def generate(model: Model, fields: dict[str, Any], takes: int = TAKES) -> tuple[list[np.ndarray], float]:
    """The held-out clips, and their mean count of passes."""
    states = list(denoise(model, fields, takes))
    return [decoded(model, state)[0] for state in states], statistics.fmean(state.passes for state in states)


@functools.cache
def dense_clips(sampler: str) -> list[np.ndarray]:
    return generate(load("tiny-world"), sampler_fields(sampler))[0]


def closeness(clips: list[np.ndarray], references: list[np.ndarray]) -> Estimate:
    return Estimate(map(psnr, clips, references))


def sample_flags(sampler: str) -> tuple[object, ...]:
    return "-i", TUNING, *(f"--set={name}={value}" for name, value in sampler_fields(sampler).items())


def quantized(folder: Path, kind: str, sampler: str) -> Path:
    """tiny-world in a format such as nvfp4+gptq, calibrated on the tuning samples."""
    calibration = () if kind == "int8" else sample_flags(sampler)
    cosmos3("quantize", "tiny-world", folder / kind, "--format", *kind.replace("+", " --").split(), *calibration)
    return folder / kind


def gptq_gain(part: str, folder: Path) -> None:
    sampler = part.partition("@")[2]
    models = [load(quantized(folder, kind, sampler)) for kind in ("nvfp4", "nvfp4+gptq+smoothing")]
    plain, fitted = (closeness(generate(model, sampler_fields(sampler))[0], dense_clips(sampler)) for model in models)
    print("| NVFP4 under 3/3 | plain | --gptq --smoothing | its gain |")
    print(f"| {part} | {plain:.2f} | {fitted:.2f} | {fitted - plain:+.2f} |", flush=True)


def at_load(part: str, folder: Path) -> None:
    dense, _ = generate(load("tiny-world"), {}, takes=3)
    models = load("tiny-world", "fp8"), load("tiny-world", quantization="fp8")
    calibrated, dynamic = (closeness(generate(model, {}, takes=3)[0], dense) for model in models)
    print(f"| FP8 under 3/3, {len(dense)} clips | calibrated | at load | its gain |")
    print(f"| {part} | {calibrated:.2f} | {dynamic:.2f} | {dynamic - calibrated:+.2f} |", flush=True)


def policies(part: str, folder: Path) -> None:
    kind, _, sampler = part.partition("@")
    path = quantized(folder, kind, sampler)
    file = folder / "tuned.json"
    cosmos3("tune", "--model", path, "--reference", "tiny-world", *sample_flags(sampler), "--a16-steps", 6, "-o", file)
    settings = [write_policy(ALL_NATIVE), {}, json.loads(file.read_text()), write_policy(ALL_A16)]
    runs = [generate(load(path), sampler_fields(sampler) | fields)[0] for fields in settings]
    native, fixed, tuned, a16 = (closeness(clips, dense_clips(sampler)) for clips in runs)
    against_a16 = closeness(runs[2], runs[3]) - closeness(runs[1], runs[3])
    print("| format | native | 3/3 | tuned | all-A16 | tuned's gain | all-A16's gain | tuned's, against all-A16 |")
    print(f"| {part} | {native:.2f} | {fixed:.2f} | {tuned:.2f} | {a16:.2f} ", end="")
    print(f"| {tuned - fixed:+.2f} | {a16 - fixed:+.2f} | {against_a16:+.2f} |", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            measure = {"gptq-gain": gptq_gain, "at-load": at_load}.get(part.partition("@")[0], policies)
            measure(part, Path(scratch))

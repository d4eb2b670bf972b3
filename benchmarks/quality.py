"""What each format and policy costs on tiny-world, against its dense weights.

python -m benchmarks.quality [nvfp4] [fp8] [int8] [nvfp4+gptq] [fp8+gptq] [nvfp4@6/10] [gptq-gain] [gptq-gain@6/10]

`@6/10` calibrates, tunes and measures at guidance 6 and flow shift 10. `gptq-gain` sets NVFP4 with `--gptq`
against plain rounding, under 3/3.
"""

import contextlib
import functools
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
from cosmos3.pipelines.inputs import read_inputs
from cosmos3.request.sources import ConfigSource, parse_source, stack
from cosmos3.runtime.model import Model
from cosmos3.runtime.placement import Placement
from cosmos3.tools.compare.policies import parse_policy
from cosmos3.tools.metrics import psnr
from cosmos3.tools.trials import decoded

SAMPLES = Path(__file__).parents[1] / "samples"
TUNING, HELD_OUT = SAMPLES / "tiny-world-tuning.jsonl", SAMPLES / "tiny-world.jsonl"
PARTS = ("nvfp4", "fp8", "int8", "nvfp4+gptq", "fp8+gptq", "nvfp4@6/10", "gptq-gain", "gptq-gain@6/10")
TAKES = 5  # Seeds for each held-out prompt. With one, chance hides the gap between two FP8 policies.
BATCH = 8  # Clips that share each step, which halves the time.


def cosmos3(*arguments: object) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        if main([str(argument) for argument in arguments]):
            raise SystemExit(1)


def sampler_fields(sampler: str) -> dict[str, Any]:
    return dict(zip(("guidance_scale", "flow_shift"), map(float, sampler.split("/")), strict=True)) if sampler else {}


def load(path: Path | str, revision: str | None = None) -> Model:
    return Model(open_checkpoint(locate(path, revision)), Placement.choose("cpu"))


def denoise(model: Model, samples: Path, takes: int, fields: ConfigSource) -> Iterator[loop.State]:
    """Each sample's finished state, for each of `takes` seeds."""
    first = resolve_samples(
        load_samples([str(samples)]), Overrides(ConfigSource("none"), fields), model.checkpoint.profile
    )
    requests = [one.model_copy(update={"seed": (one.seed or 0) + 100 * n}) for n in range(takes) for one in first]
    for start in range(0, len(requests), BATCH):
        states = [loop.prepare(model, *read_inputs(each, model.checkpoint)) for each in requests[start : start + BATCH]]
        while running := [state for state in states if not state.done]:
            loop.step(model, running)
        yield from states


def generate(path: Path | str, policy: str, sampler: str) -> list[np.ndarray]:
    model, fields = load(path), stack([parse_source(sampler_fields(sampler), sampler), parse_policy(policy)], policy)
    return [decoded(model, state)[0] for state in denoise(model, HELD_OUT, TAKES, fields)]


@functools.cache
def dense_clips(sampler: str) -> list[np.ndarray]:
    return generate("tiny-world", "checkpoint", sampler)


def spread(values: list[float]) -> str:
    return f"{statistics.fmean(values):.2f} ± {statistics.stdev(values):.2f}"


def gain(clips: list[np.ndarray], others: list[np.ndarray], references: list[np.ndarray]) -> str:
    """How much closer `clips` are than `others`: the mean in dB, and its standard error."""
    gains = [psnr(a, wanted) - psnr(b, wanted) for a, b, wanted in zip(clips, others, references, strict=True)]
    return f"{statistics.fmean(gains):+.2f} ± {statistics.stdev(gains) / len(gains) ** 0.5:.2f}"


def sample_flags(sampler: str) -> tuple[object, ...]:
    return "-i", TUNING, *(f"--set={name}={value}" for name, value in sampler_fields(sampler).items())


def gptq_gain(part: str, folder: Path) -> None:
    sampler, runs = part.partition("@")[2], []
    for name, flags in (("plain", ()), ("gptq", ("--gptq",))):
        cosmos3("quantize", "tiny-world", folder / name, "--format", "nvfp4", *flags, *sample_flags(sampler))
        runs.append(generate(folder / name, "3/3", sampler))
    (plain, fitted), dense = runs, dense_clips(sampler)
    scores = [spread(list(map(psnr, clips, dense))) for clips in runs]
    print("| NVFP4 under 3/3 | plain | --gptq | its gain |")
    print(f"| {part} | {' | '.join(scores)} | {gain(fitted, plain, dense)} |", flush=True)


def policies(part: str, folder: Path) -> None:
    kind, _, sampler = part.partition("@")
    model, policy = folder / kind, folder / "tuned.yaml"
    samples = sample_flags(sampler)
    calibration = () if kind == "int8" else samples
    cosmos3("quantize", "tiny-world", model, "--format", *kind.replace("+", " --").split(), *calibration)
    cosmos3("tune", "--model", model, "--reference", "tiny-world", *samples, "--a16-steps", 6, "-o", policy)
    runs = [generate(model, name, sampler) for name in ("native", "3/3", str(policy), "a16")]
    (_, fixed, tuned, a16), dense = runs, dense_clips(sampler)
    scores = [spread(list(map(psnr, clips, dense))) for clips in runs]
    gains = [gain(tuned, fixed, dense), gain(a16, fixed, dense), gain(tuned, fixed, a16)]
    print("| format | native | 3/3 | tuned | all-A16 | tuned's gain | all-A16's gain | tuned's, against all-A16 |")
    print(f"| {part} | {' | '.join(scores + gains)} |", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            (gptq_gain if part.startswith("gptq-gain") else policies)(part, Path(scratch))

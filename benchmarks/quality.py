"""What each format and policy costs on tiny-world, against its dense weights; and what the step cache costs.

python -m benchmarks.quality [nvfp4] [fp8] [int8] [nvfp4+gptq] [fp8+gptq] [cache]
"""

import contextlib
import io
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from cosmos3.cli import main

SAMPLES = Path(__file__).parents[1] / "samples"
TUNING, HELD_OUT = SAMPLES / "tiny-world-tuning.jsonl", SAMPLES / "tiny-world.jsonl"
TAKES = 5  # Seeds for each held-out prompt. With one, chance hides the gap between two FP8 policies.


def cosmos3(*arguments: object) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if main([str(argument) for argument in arguments]):
            raise SystemExit(1)
    return printed.getvalue()


def compared(folder: Path, *arguments: object) -> list[dict[str, Any]]:
    """Each held-out clip's figures, by policy."""
    prompts = [json.loads(line) for line in HELD_OUT.read_text().splitlines()]
    clips = [
        p | {"name": f"{p['name']}-{take}", "seed": p["seed"] + 100 * take} for take in range(TAKES) for p in prompts
    ]
    (samples := folder / "samples.jsonl").write_text("\n".join(map(json.dumps, clips)))
    figures = json.loads(cosmos3("compare", "-i", samples, "-o", folder / "page.html", "--json", *arguments))
    return [sample["policies"] for sample in figures["samples"]]


def spread(values: list[float]) -> str:
    return f"{statistics.fmean(values):.2f} ± {statistics.stdev(values):.2f}"


def policies(kind: str, folder: Path) -> None:
    model, tuned = folder / kind, folder / "tuned.yaml"
    calibration = () if kind == "int8" else ("-i", TUNING)
    cosmos3("quantize", "tiny-world", model, "--format", *kind.replace("+", " --").split(), *calibration)
    pair = ("--model", model, "--reference", "tiny-world")
    print(cosmos3("tune", *pair, "-i", TUNING, "--a16-steps", 6, "-o", tuned))
    names = ("native", "3/3", str(tuned), "a16")
    samples = compared(folder, *pair, "--policy", *names)
    cells = [spread([sample[name]["psnr"] for sample in samples]) for name in names]
    gains = [sample[str(tuned)]["psnr"] - sample["3/3"]["psnr"] for sample in samples]
    gain = f"{statistics.fmean(gains):+.2f} ± {statistics.stdev(gains) / len(gains) ** 0.5:.2f}"
    print("| format | native | 3/3 | tuned | all-A16 | tuned less 3/3, with its standard error |")
    print(f"| {kind} | {' | '.join(cells)} | {gain} |", flush=True)


def cache(folder: Path) -> None:
    """On the dense weights the reference is the very same run without the cache."""
    names = ("cache=0.2",)
    samples = compared(folder, "--model", "tiny-world", "--policy", *names)
    for name in names:
        traces = [sample[name]["precision_trace"] for sample in samples]
        skipped = statistics.fmean(trace.count("cached") / len(trace) for trace in traces)
        scores = [sample[name]["psnr"] for sample in samples]
        print(
            f"{name}: {skipped:.0%} of the steps skipped, {spread(scores)} dB, at worst {min(scores):.1f}", flush=True
        )


if __name__ == "__main__":
    for part in sys.argv[1:] or ("nvfp4", "fp8", "int8", "nvfp4+gptq", "fp8+gptq", "cache"):
        with tempfile.TemporaryDirectory() as scratch:
            cache(Path(scratch)) if part == "cache" else policies(part, Path(scratch))

"""Whether a plan from `cosmos3 tune` holds on other clips: their quality, and the time of the whole batch.

python -m benchmarks.tuning [dense@6/10] [fp8@6/10] [dense@2/3] [--min-psnr 30] [--plan PLAN.yaml]

`@6/10` is guidance 6 and flow shift 10. It tunes on 8 samples, or takes `--plan`. Then `cosmos3 generate` makes 120
clips of 40 other prompts, with the plan and with every step at A16, each in a process timed from start to exit.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np

from benchmarks.quality import HELD_OUT, TUNING, cosmos3, sampler_fields
from cosmos3.tools.metrics import Estimate, psnr

TAKES = 3


def clocks() -> np.ndarray:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return np.array([time.perf_counter(), children.ru_utime + children.ru_stime])


def generate(folder: Path, *arguments: object) -> np.ndarray:
    """Seconds on the clock, and of CPU, which other work on the machine disturbs less."""
    command = [sys.executable, "-m", "cosmos3", "generate", "--no-guardrails", "-o", folder, *arguments]
    start = clocks()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return clocks() - start


def frames(path: Path) -> np.ndarray:
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def passes(folder: Path) -> int:
    return sum(json.loads(path.read_text())["run"]["passes"] for path in folder.glob("*/sample_args.json"))


def check(part: str, floor: float, plan: Path | None, folder: Path) -> None:
    weights, _, sampler = part.partition("@")
    model = ("--model", "tiny-world", *(() if weights == "dense" else ("--revision", weights)))
    settings = [f"--set={name}={value}" for name, value in sampler_fields(sampler).items()]
    if plan is None:
        plan = folder / "plan.yaml"
        cosmos3("tune", *model, "-i", TUNING, *settings, "--min-psnr", floor, "-o", plan)
    if weights != "dense":
        settings.append("--set=cosmos3_mixed_precision.first_steps=1000")

    given = [json.loads(line) for line in HELD_OUT.read_text().splitlines()]
    takes = [one | {"name": f"{one['name']}-{n}", "seed": one["seed"] + 100 * n} for n in range(TAKES) for one in given]
    (samples := folder / "samples.jsonl").write_text("\n".join(map(json.dumps, takes)))
    full, planned = folder / "full", folder / "planned"
    slow = generate(full, *model, "-i", samples, *settings)
    fast = generate(planned, *model, "-i", samples, "--config", plan)

    files = [Path(take["name"], "vision.mp4") for take in takes]
    scores = Estimate(psnr(frames(planned / file), frames(full / file)) for file in files)
    wall, cpu = (f"{a:.1f} s / {b:.1f} s = {a / b:.2f}x" for a, b in zip(slow, fast, strict=True))
    print(
        f"{part}: {passes(planned) / passes(full):.0%} of the passes; "
        f"{scores:.1f} dB, "
        f"worst {scores.lowest:.1f}, over {scores.count} MP4 files; {wall} on the clock, {cpu} of CPU",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=["dense@6/10"])
    parser.add_argument("--min-psnr", type=float, default=30)
    parser.add_argument("--plan", type=Path)
    args = parser.parse_args()
    for part in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            check(part, args.min_psnr, args.plan, Path(scratch))

"""How close `pass_budget` stays to the full run on tiny-world, beside SeaCache and fewer steps at equal passes.

python -m benchmarks.skipping [dense@6/10] [dense@2/3] [fp8@6/10] [fp8@2/3]

`@6/10` is guidance 6 and flow shift 10.
"""

import statistics
import sys
from bisect import bisect_left
from typing import Any

import numpy as np

from benchmarks.quality import HELD_OUT, TUNING, denoise, gain, load, sampler_fields
from cosmos3.request.sources import parse_source
from cosmos3.tools.metrics import psnr
from cosmos3.tools.trials import decoded

PARTS = ("dense@6/10", "dense@2/3", "fp8@6/10", "fp8@2/3")
BUDGETS = (0.3, 0.4, 0.6)
TAKES = 3
THRESHOLDS = [0.02 * 1.04**n for n in range(128)]


def rows(part: str) -> None:
    weights, _, sampler = part.partition("@")
    model = load("tiny-world", None if weights == "dense" else weights)

    def run(**fields: Any) -> tuple[list[np.ndarray], float]:
        states = list(denoise(model, HELD_OUT, TAKES, parse_source(sampler_fields(sampler) | fields, part)))
        return [decoded(model, state)[0] for state in states], statistics.fmean(state.passes for state in states)

    def sea_threshold(passes: float) -> float:
        """The largest at which SeaCache takes at least `passes` on the tuning samples."""

        def takes_fewer(threshold: float) -> bool:
            fields = parse_source(sampler_fields(sampler) | {"sea_cache": threshold}, part)
            return statistics.fmean(state.passes for state in denoise(model, TUNING, 1, fields)) < passes

        return THRESHOLDS[bisect_left(THRESHOLDS, True, key=takes_fewer) - 1]

    full, _ = run()
    for budget in BUDGETS:
        ours, passes = run(pass_budget=budget)
        threshold = sea_threshold(passes)
        others = {
            f"SeaCache {threshold:.2f}": run(sea_cache=threshold),
            "steps": run(num_inference_steps=int(passes) // 2),
        }
        for name, (clips, count) in ({"pass_budget": (ours, passes)} | others).items():
            scores = list(map(psnr, clips, full))
            lead = "" if clips is ours else f", ours leads by {gain(ours, clips, full)}"
            figures = f"{count:.1f} passes, {statistics.fmean(scores):.1f} dB, worst {min(scores):.1f}{lead}"
            print(f"{part} {budget} {name}: {figures}", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        rows(part)

"""How close tiny-world stays to the run that computes every step at A16, when it skips steps or runs them natively.

python -m benchmarks.skipping [dense@6/10] [fp8@3/3] [nvfp4@6/10] [int8@3/3] ... [--takes N]

`@6/10` is guidance 6 and flow shift 10. Dense weights set `pass_budget` beside SeaCache and fewer steps, at equal
passes. A quantized format sets paired rounding beside separate, under 3/3 and each skipping rule. To save time,
its rows that skip steps take only the first seed of each prompt.
"""

import argparse
import statistics
import tempfile
from bisect import bisect_left
from pathlib import Path
from typing import Any, cast

from benchmarks.quality import TUNING, closeness, denoise, generate, load, quantized, sampler_fields
from cosmos3.quant.tuned import write_policy
from cosmos3.runtime.model import Model
from cosmos3.tools.experiment import ALL_A16
from cosmos3.tools.metrics import Estimate, flicker

PARTS = ("dense@6/10", "dense@2/3", *(f"{fmt}@{at}" for at in ("3/3", "6/10") for fmt in ("fp8", "nvfp4", "int8")))
BUDGETS = (0.3, 0.4, 0.6)
THRESHOLDS = [0.02 * 1.04**n for n in range(128)]
RULES: dict[str, dict[str, Any]] = {"none": {}, "pass_budget": {"pass_budget": 0.4}, "sea_cache": {"sea_cache": 0.35}}


def sea_threshold(model: Model, fields: dict[str, Any], passes: float) -> float:
    """The largest at which SeaCache takes at least `passes` on the tuning samples."""

    def takes_fewer(threshold: float) -> bool:
        states = denoise(model, fields | {"sea_cache": threshold}, 1, TUNING)
        return statistics.fmean(state.passes for state in states) < passes

    return THRESHOLDS[bisect_left(THRESHOLDS, True, key=takes_fewer) - 1]


def rules_at_equal_passes(part: str, model: Model, fields: dict[str, Any], takes: int) -> None:
    full, _ = generate(model, fields, takes)
    for budget in BUDGETS:
        clips, passes = generate(model, fields | {"pass_budget": budget}, takes)
        ours = closeness(clips, full)
        print(f"{part}, budget {budget}: {passes:.1f} passes, {ours:.1f} dB, worst {ours.lowest:.1f}")
        for rival in {"sea_cache": sea_threshold(model, fields, passes)}, {"num_inference_steps": int(passes) // 2}:
            clips, count = generate(model, fields | rival, takes)
            theirs = closeness(clips, full)
            figures = f"{count:.1f} passes, {theirs:.1f} dB, worst {theirs.lowest:.1f}"
            print(f"  {rival}: {figures}, ours leads by {ours - theirs:+.1f}", flush=True)


def roundings(part: str, model: Model, fields: dict[str, Any], takes: int) -> None:
    references, _ = generate(model, fields | write_policy(ALL_A16), takes)

    def measure(rule: str, rounding: str) -> tuple[Estimate, Estimate]:
        more = RULES[rule] | {"guidance_rounding": rounding}
        clips, _ = generate(model, fields | more, takes if rule == "none" else 1)
        return closeness(clips, references), Estimate(cast(float, each) for each in map(flicker, clips, references))

    print("| part | skipping | PSNR, separate | paired | gain | flicker, separate | paired |")
    for rule in RULES:
        separate, separate_flicker = measure(rule, "separate")
        paired, paired_flicker = measure(rule, "paired")
        print(f"| {part} | {rule} | {separate:.1f} | {paired:.1f} | {paired - separate:+.1f} ", end="")
        print(f"| {separate_flicker:.2f} | {paired_flicker:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--takes", type=int, default=3, help="seeds for each of the 40 prompts")
    args = parser.parse_args()
    for part in args.parts:
        kind, _, sampler = part.partition("@")
        fields = sampler_fields(sampler)
        if kind == "dense":
            rules_at_equal_passes(part, load("tiny-world"), fields, args.takes)
            continue
        with tempfile.TemporaryDirectory() as scratch:
            model = load(quantized(Path(scratch), kind, sampler))
            roundings(part, model, fields, args.takes)


if __name__ == "__main__":
    main()

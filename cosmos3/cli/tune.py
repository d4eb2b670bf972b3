"""Find the fastest settings that keep a quality, and write them as a config file.

The file is called a plan. It holds the step count, the speed-ups, a
[tuned policy](checkpoint-formats.md#tuned-policies) for a quantized model, and any sampler settings that you gave.
Sample files beat config files, so a sample's own `num_steps` undoes a plan's.

**With `--min-psnr`**, it searches the steps to compute (`pass_budget`, fewer steps, `sea_cache`), then precision, and
then attention (`sparse_attention`, `sage`, `attention_8bit`). Quality is measured as in `compare`.

- A setting gets in only by making the plan faster on this device. Speed-ups that you set yourself stay.
- Half of the prompts are kept from the search, or with one prompt, half of the seeds. The search keeps a margin of two
  standard errors. Its three best candidates are timed, and the fastest that holds on the other half wins.
- If nothing faster holds the floor, the plan computes every step. If even that misses it, `tune` writes no plan and
  exits with 2.
- With `--reference`, it also says if the dense model is both faster and closer on the plan's steps.
- PSNR sees only frames, so check actions with `compare`. For inverse dynamics, only precision is searched.
- `--max-generations N` is at least 80. A candidate runs on at most N/16 clips, so a lower limit means a wider margin
  and a slower plan.

The search has run only on a CPU, where `sage` and `attention_8bit` are never candidates.

**With `--a16-steps`**, nothing is timed, so a CPU can tune for a GPU. It costs about 10 generations a sample, and needs
a CPU or a GPU that has the format's matmul. It makes a clip at A16, and repeats each step natively to see how much
error that step adds. Early errors grow more than late ones, so it also measures that growth at five points. The steps
that would do the most harm stay at A16. It also prints the best first/last policy, for other engines.

The same command resumes an interrupted search from `PLAN.yaml.progress/`, which is removed at the end. It holds up to
N/8 uncompressed references, of 520 MB each for 189 frames at 720p.
"""

import argparse
import math
import sys
from pathlib import Path

from cosmos3.cli import options
from cosmos3.errors import InputError

DEFAULT_GENERATIONS, MIN_GENERATIONS, MAX_GENERATIONS = 400, 80, 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    goal = parser.add_mutually_exclusive_group(required=True)
    goal.add_argument("--min-psnr", type=float, metavar="DB", help="the fastest plan with this mean PSNR; try 30")
    goal.add_argument("--a16-steps", type=int, metavar="N", help="the best policy with this many A16 steps")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="PLAN.yaml", help="the file to write")
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    parser.add_argument("--precision-only", action="store_true", help="choose only the A16 steps and pinned layers")
    parser.add_argument(
        "--max-generations", type=options.count, metavar="N",
        help=f"the most clips that --min-psnr may generate (default: {DEFAULT_GENERATIONS})",
    )  # fmt: skip
    options.add_shared(parser, "--model", "--reference", "--prompt", "--input")


def run(args: argparse.Namespace) -> int:
    from cosmos3.tools.tune import check_samples, tune_plan, tune_policy
    from cosmos3.tools.tune.measurements import SENSITIVITY_GENERATIONS, Measurements

    experiment = options.experiment(args)
    experiment.check_output(args.output, (".yaml", ".yml", ".json"), args.overwrite)
    _check_goal(args, experiment.requests[0].num_inference_steps)
    precision_only = check_samples(experiment, args.precision_only or args.a16_steps is not None)
    limit = args.max_generations or DEFAULT_GENERATIONS
    if args.a16_steps is not None:
        limit = (SENSITIVITY_GENERATIONS + 3) * len(experiment.requests)
    print(f"Generating at most {limit} clips. If this is interrupted, the same command goes on.", file=sys.stderr)
    measurements = Measurements(experiment, args.output.with_name(f"{args.output.name}.progress"), limit)
    with measurements.bar:
        if args.a16_steps is None:
            lines = tune_plan(measurements, args.output, args.min_psnr, precision_only)
        else:
            lines = tune_policy(measurements, args.output, args.a16_steps)
    measurements.discard()
    print("\n".join(lines))
    return 0


def _check_goal(args: argparse.Namespace, steps: int) -> None:
    if args.a16_steps is None:
        if not 0 <= args.min_psnr < math.inf:
            raise InputError(f"--min-psnr is {args.min_psnr}. Give a number of dB, such as 30.")
        if args.max_generations and not MIN_GENERATIONS <= args.max_generations <= MAX_GENERATIONS:
            allowed = f"{MIN_GENERATIONS} to {MAX_GENERATIONS:,}"
            raise InputError(f"--max-generations is {args.max_generations}. Give {allowed}.")
    elif not 0 <= args.a16_steps <= steps:
        raise InputError(f"--a16-steps is {args.a16_steps}. Give 0 to {steps}, the step count.")
    elif args.max_generations:
        raise InputError("--max-generations goes with --min-psnr. Remove it, and give fewer samples to save time.")

"""Run policies, step counts and checkpoints on the same seeds, and write a page that says which to pick.

Each word after `--policy` is a row, and `+` joins its parts:

| Part | Meaning |
|---|---|
| `native`, `a16`, `FIRST/LAST` | A precision policy. `checkpoint` changes nothing. |
| `paired`, `separate` | A `guidance_rounding`. |
| `steps=14`, `budget=0.4`, `sea=0.25` | A `num_inference_steps`, a `pass_budget` or a `sea_cache`. |
| `sparse`, `attention8` | Sparse or 8-bit attention. |
| `model=CHECKPOINT[@REVISION]` | Another checkpoint of the same architecture. They take turns on the device. |
| A config file | Its policy, step count and speed-ups. |

The reference computes every step, on the dense checkpoint in `--reference`, or else on `--model` at A16. Each row has
the time of a whole clip after a warm-up, and its mean and worst PSNR. The page adds SSIM, flicker, action error and the
error by step. A quantized model also gets [`doctor`](#cosmos3-doctor)'s verdict on skipping beside native steps.

The pick is the fastest row whose mean PSNR lies two standard errors above `--min-psnr`. Among rows whose times cannot
be told apart, the higher PSNR wins, so it may be the reference. A pick needs five samples or more, and comes with the
flags that make `generate` run it. PSNR does not judge sound or actions.

In `--json`, `seconds` is the denoising alone, `clip_seconds` the whole clip, `verdict` the pick, and `native_steps`
each native step's error.
"""

import argparse
import json
from pathlib import Path

from cosmos3.cli import options
from cosmos3.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--policy", **options.MANY, metavar="SPEC",
        help="a row each: checkpoint, native, a16, FIRST/LAST, paired, separate, a config file such as a tuned plan, "
        "steps=14, budget=0.4, sea=0.25, sparse, attention8 or model=CHECKPOINT[@REVISION], or several joined by + "
        "(default: native, 3/3 and, with --reference, a16; for a dense model, two budgets and as few steps)",
    )  # fmt: skip
    parser.add_argument("--min-psnr", type=float, default=30.0, metavar="DB", help="the pick's floor (default: 30)")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("compare.html"), help="the page to write (default: compare.html)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    parser.add_argument("--json", action="store_true", help="print every figure as JSON, in place of the table")
    options.add_shared(parser, "--model", "--reference", "--prompt", "--input")


def run(args: argparse.Namespace) -> int:
    from cosmos3.media.atomic import write_text
    from cosmos3.tools.compare import compare
    from cosmos3.tools.compare.report import as_page, as_text
    from cosmos3.tools.compare.rows import describe, plan_rows
    from cosmos3.tools.metrics import MAX_PSNR

    if not 0 <= args.min_psnr <= MAX_PSNR:
        raise InputError(f"--min-psnr is {args.min_psnr}. Give a number of dB from 0 to {MAX_PSNR:g}, such as 30.")
    experiment = options.experiment(args)
    experiment.check_output(args.output, (".html", ".htm"), args.overwrite, *args.policy)
    figures, clips = compare(experiment, plan_rows(experiment, args.policy), args.min_psnr)
    write_text(args.output, as_page(figures, clips, describe(experiment.checkpoint)))
    print(json.dumps(figures) if args.json else f"{as_text(figures)}\n{args.output}")
    return 0

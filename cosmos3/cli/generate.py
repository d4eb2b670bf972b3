"""Generate videos, images, sound and actions.

Give one sample with `--prompt`, or many with `-i`, which takes [sample files and tables](files.md), LeRobot datasets
and earlier output folders. The command prints the path of each file that it makes, and ends with a line such as
`made 3, skipped 86, failed 1 in 9.2 s`. Run it again to make whatever is missing.

Everything is checked before the weights load, and each fault is listed with its file and line. Any fault stops the
batch, unless you pass `--keep-going`. A sample that fails while it runs does not stop the others, though a full disk
does.

A dry run downloads no media, so a field that depends on an absent file is `null`. It ends with a line such as
`dry run: 86 done, 3 to make, 1 would fail`. A finished sample counts as `not compared` if only a download or an
upsampled prompt could tell whether it has changed.

A clip is encoded while the next is denoised, with up to 256 MiB of frames waiting in between. `TMPDIR` needs room for
one MP4.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from cosmos3.cli import options
from cosmos3.errors import InputError

if TYPE_CHECKING:
    from cosmos3.batch.report import SampleOutcome
    from cosmos3.batch.samples import Overrides
    from cosmos3.request.files import Sample

BATCH_FLAGS = ("model", "overwrite", "keep_going", "dry_run", "episodes", "camera")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_shared(parser, "--model", "--prompt", "--input", "--guardrails", *options.SCALING)
    media = parser.add_mutually_exclusive_group()
    media.add_argument("--image", dest="vision_path", metavar="FILE", help="the first frame")
    media.add_argument("--video", dest="vision_path", metavar="FILE", help="a clip to continue")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("outputs"), metavar="PATH",
        help="an .mp4, .gif, .png or .jpg file, or a folder (default: outputs)",
    )  # fmt: skip
    parser.add_argument("--overwrite", action="store_true", help="replace outputs that another request made")
    parser.add_argument("--keep-going", action="store_true", help="make the valid samples, and list the others")
    parser.add_argument("--dry-run", action="store_true", help="print each sample's record as JSON; needs no weights")
    group = parser.add_argument_group("LeRobot", "With a dataset's folder after -i, each episode is a sample.")
    options.add(group, "--episodes", "--camera")


def run(args: argparse.Namespace) -> int:
    from cosmos3.batch.api import LOAD_OPTIONS, generate_batch

    warnings.filterwarnings("ignore", "parallel has guidance=")  # Planning says it sooner, and counts the steps.
    overrides = options.overrides(args, prompt=args.prompt, vision_path=args.vision_path)
    flags = vars(args) | {"enable_safety_checker": args.guardrails}
    report = generate_batch(
        args.input or _sample_of_flags(overrides, args.output),
        args.output,
        config=overrides,
        on_sample=partial(_print_outcome, said=set()),
        **{name: flags[name] for name in (*BATCH_FLAGS, *LOAD_OPTIONS)},
    )
    if args.dry_run:
        print("\n".join(json.dumps(outcome.record) for outcome in report if outcome.record), flush=True)
    if report.advice:
        print(f"error: {report.advice}", file=sys.stderr)
    print(report, file=sys.stderr)
    return 1 if report.failed else 0


def _sample_of_flags(overrides: Overrides, output: Path) -> Sample:
    from cosmos3.media.write import STILL_SUFFIXES
    from cosmos3.request.files import Sample
    from cosmos3.request.sources import PROMPT_FIELDS, parse_source

    if not overrides.fields.keys() & PROMPT_FIELDS:
        raise InputError("There is nothing to generate. Give --prompt TEXT, or sample files with -i.")
    fields = {"num_frames": 1} if output.suffix.lower() in STILL_SUFFIXES else {}
    return Sample(parse_source(fields, "the command line"), "sample")


def _print_outcome(outcome: SampleOutcome, said: set[str]) -> None:
    from tqdm import tqdm  # It writes above the progress bar.

    if outcome.status == "failed":
        tqdm.write(f"error: {outcome.name} failed: {outcome.error}", sys.stderr)
    elif outcome.status == "invalid":
        for line in str(outcome.error).splitlines():
            if line not in said:  # Many samples may have one fault.
                said.add(line)
                tqdm.write(f"error: {line}", sys.stderr)
    elif outcome.status in ("made", "replaced"):
        try:
            for path in filter(None, (outcome.path, outcome.actions_path)):
                tqdm.write(str(path), sys.stdout)
            sys.stdout.flush()
        except BrokenPipeError:  # The batch matters more than whoever stopped reading about it.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

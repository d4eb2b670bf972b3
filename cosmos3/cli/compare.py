"""Run policies, step counts and checkpoints on the same seeds, and write a page that says which to pick."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from cosmos3.cli import experiment
from cosmos3.errors import InputError, warn

if TYPE_CHECKING:
    from cosmos3.tools.compare.candidates import Candidate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--policy", nargs="+", action="extend", metavar="SPEC",
        help="a row each: checkpoint, native, a16, FIRST/LAST, a config file such as a tuned plan, steps=14, "
        "budget=0.4, sea=0.25, sparse, attention8 or model=CHECKPOINT[@REVISION], or several joined by + "
        "(default: native, 3/3 and, with --reference, a16; for a dense model, two budgets and as few steps)",
    )  # fmt: skip
    parser.add_argument(
        "--min-psnr", type=float, default=30.0, metavar="DB", help="the mean PSNR that the pick must hold (default: 30)"
    )
    parser.add_argument("-o", "--output", type=Path, default=Path("compare.html"), help="default: compare.html")
    parser.add_argument("--json", action="store_true", help="print every figure as JSON, in place of the table")
    experiment.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from cosmos3.batch.samples import for_each
    from cosmos3.media.atomic import write_text
    from cosmos3.tools.compare.measure import compare, describe
    from cosmos3.tools.compare.policies import default_specs
    from cosmos3.tools.compare.report import as_text, render
    from cosmos3.tools.compare.verdict import judge
    from cosmos3.tools.metrics import MAX_PSNR

    if not 0 <= args.min_psnr <= MAX_PSNR:
        raise InputError(f"--min-psnr is {args.min_psnr}. Give a number of dB from 0 to {MAX_PSNR:g}, such as 30.")
    setup = experiment.Experiment(args, (".html", ".htm"), *(args.policy or ()))
    specs = args.policy or default_specs(setup.checkpoint, setup.requests, setup.dense is not None)
    candidates = for_each(dict.fromkeys(specs), lambda spec: _candidate(setup, spec))
    reference = setup.dense or setup.checkpoint
    roots = {candidate.checkpoint.source.root for candidate in candidates}
    if reference.quantization.policy is not None and roots - {reference.source.root}:
        warn(
            f"The reference is {reference.source.name} at A16, which favours its own weights over the other "
            "checkpoints'. Name the dense one with --reference."
        )

    figures, clips = compare(reference, setup.requests, candidates, setup.placement)
    figures |= {"model": setup.checkpoint.source.name, "verdict": judge(figures, args.min_psnr)}
    write_text(args.output, render(figures, clips, describe(setup.checkpoint)))
    print(json.dumps(figures) if args.json else f"{as_text(figures)}\n{args.output}")
    return 0


def _candidate(setup: experiment.Experiment, name: str) -> Candidate:
    from cosmos3.batch.planning import Planner
    from cosmos3.batch.samples import for_each
    from cosmos3.checkpoint.config import open_checkpoint
    from cosmos3.checkpoint.source import locate
    from cosmos3.tools.compare.candidates import Candidate, check_checkpoint, check_settings
    from cosmos3.tools.compare.policies import parse_spec

    spec, source = parse_spec(name), f"--policy {name}"
    checkpoint, plain = setup.checkpoint, setup.requests
    if spec.model is not None:
        checkpoint = open_checkpoint(locate(spec.model, spec.revision))
        plain = setup.requests_under(checkpoint=checkpoint)
        check_checkpoint(source, checkpoint, plain, setup.checkpoint, setup.requests)
    requests = setup.requests_under(spec.config, checkpoint=checkpoint)
    check_settings(source, requests, plain)
    planner = Planner(checkpoint, setup.placement, dry_run=False)
    for_each(requests, lambda request: planner.request(request, source))
    return Candidate(name, checkpoint, requests, spec.flags)

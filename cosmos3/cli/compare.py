"""Run several precision policies on the same seeds, and write a page that shows what each costs."""

import argparse
import json
from pathlib import Path

from cosmos3.cli import experiment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--policy", nargs="+", action="extend", metavar="SPEC",
        help="checkpoint, native, a16, FIRST/LAST or a config file; "
        "add +budget=0.4, +sea=0.25, +cache=0.2, +sparse or +attention8 to any of them "
        "(default: native, 3/3 and, with --reference, a16)",
    )  # fmt: skip
    parser.add_argument("-o", "--output", type=Path, default=Path("compare.html"), help="default: compare.html")
    parser.add_argument("--json", action="store_true", help="print every figure as JSON, in place of the table")
    experiment.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from cosmos3.media.atomic import write_text
    from cosmos3.tools.compare.policies import compare, parse_policy
    from cosmos3.tools.compare.report import render

    specs = args.policy or ["native", "3/3", *(["a16"] if args.reference else [])]
    setup = experiment.Experiment(args, (".html", ".htm"), *specs)
    policies = {spec: setup.requests_under(parse_policy(spec)) for spec in specs}
    figures, clips = compare(*setup.load(), setup.requests, policies)
    write_text(args.output, render(figures, clips))
    if args.json:
        print(json.dumps(figures))
        return 0
    width = max(map(len, ["policy", *specs]))
    print(f"{'policy':<{width}}  {'PSNR, dB':>15}  {'SSIM':>6}  {'time, s':>8}")
    for name, row in figures["summary"].items():
        psnr = f"{row['psnr']['mean']:.2f} +- {row['psnr']['std']:.2f}"
        print(f"{name:<{width}}  {psnr:>15}  {row['ssim']['mean']:6.4f}  {row['seconds']['mean']:8.2f}")
    print(args.output)
    return 0

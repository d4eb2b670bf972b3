"""Find the fastest settings that keep a quality, and write them as a config file."""

from __future__ import annotations

import argparse
import json
import math
import statistics
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cosmos3.cli import experiment, options
from cosmos3.errors import InputError, warn

if TYPE_CHECKING:
    from cosmos3.request.schema import Request
    from cosmos3.tools.tune.measurements import Measurements

DEFAULT_GENERATIONS, MIN_GENERATIONS, MAX_GENERATIONS = 400, 80, 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    goal = parser.add_mutually_exclusive_group(required=True)
    goal.add_argument("--min-psnr", type=float, metavar="DB", help="the fastest plan with this mean PSNR; try 30")
    goal.add_argument("--a16-steps", type=int, metavar="N", help="the best policy with this many A16 steps")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="PLAN.yaml")
    parser.add_argument("--precision-only", action="store_true", help="choose only the A16 steps and pinned layers")
    parser.add_argument(
        "--max-generations", type=options.count, metavar="N",
        help=f"the most clips that --min-psnr may generate (default: {DEFAULT_GENERATIONS})",
    )  # fmt: skip
    experiment.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from cosmos3.request.rules.action import first_window
    from cosmos3.tools.tune.measurements import SENSITIVITY_GENERATIONS, Measurements

    setup = experiment.Experiment(args, (".yaml", ".yml", ".json"))
    _check_goal(args, setup.requests)
    precision_only = _check_modes(setup) or args.precision_only or args.a16_steps is not None
    if precision_only:
        _check_native_steps(setup)
    requests = [first_window(request) for request in setup.requests]
    limit = args.max_generations or DEFAULT_GENERATIONS
    if args.a16_steps is not None:
        limit = (SENSITIVITY_GENERATIONS + 3) * len(requests)
    print(f"Generating at most {limit} clips. If this is interrupted, the same command goes on.", file=sys.stderr)
    measurements = Measurements(*setup.load(), args.output.with_name(f"{args.output.name}.progress"), limit)
    with measurements.bar:
        if args.a16_steps is None:
            lines = _write_plan(args, setup, measurements, requests, precision_only)
        else:
            lines = _write_policy(args, measurements, requests)
    measurements.discard()
    print("\n".join(lines))
    return 0


def _check_goal(args: argparse.Namespace, requests: list[Request]) -> None:
    from cosmos3.request.schema import SPEEDUP_FIELDS

    first = requests[0]
    for name in ("num_inference_steps", *SPEEDUP_FIELDS):
        if any(getattr(request, name) != getattr(first, name) for request in requests):
            raise InputError(f"The samples differ in {name}. Give them one value with --set {name}=...")
    if args.a16_steps is not None and not 0 <= args.a16_steps <= first.num_inference_steps:
        raise InputError(f"--a16-steps is {args.a16_steps}. Give 0 to {first.num_inference_steps}, the step count.")
    if args.min_psnr is not None and not 0 <= args.min_psnr < math.inf:
        raise InputError(f"--min-psnr is {args.min_psnr}. Give a number of dB, such as 30.")
    if args.max_generations is not None:
        if args.a16_steps is not None:
            raise InputError("--max-generations goes with --min-psnr. Remove it, and give fewer samples to save time.")
        if not MIN_GENERATIONS <= args.max_generations <= MAX_GENERATIONS:
            raise InputError(
                f"--max-generations is {args.max_generations}. Give {MIN_GENERATIONS} to {MAX_GENERATIONS:,}."
            )


def _check_modes(setup: experiment.Experiment) -> bool:
    """PSNR sees frames alone. Return whether some sample makes none, so that any skipping would pass."""
    if blind := next((request for request in setup.requests if request.mode == "inverse_dynamics"), None):
        problem = f"{blind.name}: inverse dynamics makes no frames, so every policy gets the same PSNR"
        if blind.policy is None:
            raise InputError(f"{problem}. Judge settings by the action error in `cosmos3 compare`.")
        warn(
            f"{problem}, and only the precision is searched. "
            "Tune it with --a16-steps, and judge the result by the action error in `cosmos3 compare`."
        )
    elif other := next((each for each in setup.requests if each.mode == "policy" or each.enable_sound), None):
        warn(
            f"{other.name}: PSNR judges the frames alone, not actions or sound. Check those before you rely on a plan."
        )
    return blind is not None


def _check_native_steps(setup: experiment.Experiment) -> None:
    from cosmos3.quant.formats import runs_natively

    first, name, device = setup.requests[0], setup.checkpoint.source.name, setup.placement.device
    if first.policy is None:
        raise InputError(
            f"{name} is dense, so it has no precision to choose. "
            "Give --min-psnr alone, or make a quantized model with `cosmos3 quantize`."
        )
    formats = {fmt for block in setup.checkpoint.declared_formats["generator"] for fmt in block.values()}
    if not (first.attention_8bit or any(runs_natively(fmt, device) for fmt in formats)):
        raise InputError(
            f"{device} has no matmul for the format of {name}, so every policy runs at A16 "
            "and none can be measured. Tune on a GPU that has one, or with --device cpu."
        )


def _write_plan(
    args: argparse.Namespace,
    setup: experiment.Experiment,
    measurements: Measurements,
    requests: list[Request],
    precision_only: bool,
) -> list[str]:
    from cosmos3.batch.planning import Planner
    from cosmos3.request.plans import SAMPLER_FIELDS, overridden_parts
    from cosmos3.request.sources import ConfigSource, parse_source, stack
    from cosmos3.tools.tune import summary
    from cosmos3.tools.tune.rules import Rules
    from cosmos3.tools.tune.verdict import find_plan

    rules = Rules(Planner(setup.checkpoint, setup.placement, dry_run=False), setup.requests_under)
    verdict = find_plan(measurements, rules, requests, args.min_psnr, precision_only)
    given = stack([setup.overrides.config, setup.overrides.flags], "the flags").fields
    fields = {name: given[name] for name in SAMPLER_FIELDS if name in given} | verdict.plan.to_fields()
    conclusion = summary.conclusion(verdict)
    _write(args.output, fields, f"# From `cosmos3 tune`, for {setup.placement.device.type}:\n# {conclusion}\n")

    plan, warnings = parse_source(fields, str(args.output)), dict[str, str]()
    for sample in setup.samples:
        warnings = overridden_parts(plan, sample.config, ConfigSource("no flags")) | warnings
    for warning in warnings.values():
        warn(warning)
    wrote = f"Wrote {args.output} ({verdict.plan}) after {measurements.used} generations."
    return [*summary.table(verdict), "", *summary.notes(verdict), wrote, conclusion]


def _write_policy(args: argparse.Namespace, measurements: Measurements, requests: list[Request]) -> list[str]:
    from cosmos3.quant.tuned import write_policy
    from cosmos3.tools.tune.candidate import Candidate, as_tuned
    from cosmos3.tools.tune.ranking import Ranking

    ranking, given = Ranking(measurements, requests), Candidate.given(requests[0])
    tuned, plain = ranking.policy(args.a16_steps, ranking.pins()[-1]), ranking.plain(args.a16_steps)
    tuned_psnr, plain_psnr = (
        statistics.fmean(each.psnr for each in measurements.outcomes(replace(given, policy=policy), requests))
        for policy in (tuned, as_tuned(plain, tuned.num_steps))
    )
    _write(args.output, write_policy(tuned) | requests[0].speedups)
    return [
        f"A16 steps: {list(tuned.a16_steps)}; pinned layers: {', '.join(tuned.pinned_layers) or 'none'}",
        f"Mean PSNR on these samples: {tuned_psnr:.2f} dB (all-A16: {ranking.a16_psnr:.2f} dB)",
        f"Best plain policy, for other engines ({plain_psnr:.2f} dB): {json.dumps(write_policy(plain))}",
        str(args.output),
    ]


def _write(path: Path, fields: dict[str, Any], comment: str = "") -> None:
    import yaml

    from cosmos3.media.atomic import write_text

    if path.suffix.lower() == ".json":
        write_text(path, json.dumps(fields, indent=2))
    else:  # One field to a line, even where none is nested.
        style = None if any(isinstance(value, dict) for value in fields.values()) else False
        write_text(path, comment + yaml.safe_dump(fields, sort_keys=False, default_flow_style=style))

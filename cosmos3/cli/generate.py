"""Generate videos, images, sound and actions."""

from __future__ import annotations

import argparse
import json
import sys
import warnings
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cosmos3.cli import options, replicas
from cosmos3.errors import InputError

if TYPE_CHECKING:
    from cosmos3.batch.destinations import Unfinished
    from cosmos3.batch.planning import Plan
    from cosmos3.batch.runner import Runner
    from cosmos3.batch.samples import Faults, Overrides
    from cosmos3.checkpoint.config import Checkpoint
    from cosmos3.request.files import Sample
    from cosmos3.runtime.placement import Placement


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--prompt", metavar="TEXT", help="what to generate")
    media = parser.add_mutually_exclusive_group()
    media.add_argument("--image", dest="vision_path", metavar="FILE", help="the first frame")
    media.add_argument("--video", dest="vision_path", metavar="FILE", help="a clip to continue")
    options.add_inputs(parser)
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("outputs"), metavar="PATH",
        help="an .mp4, .gif, .png or .jpg file, or a folder (default: outputs)",
    )  # fmt: skip
    parser.add_argument("--overwrite", action="store_true", help="replace outputs that another request made")
    parser.add_argument("--dry-run", action="store_true", help="print each sample's plan as JSON; needs no weights")
    parser.add_argument("--guardrails", action=argparse.BooleanOptionalAction, help="default: on if installed")
    options.add_placement(parser)
    options.add_parallel(parser)
    replicas.add_replicas(parser)
    options.add_overrides(parser)


def run(args: argparse.Namespace) -> int:
    from cosmos3.batch.samples import Faults

    if not args.dry_run and not replicas.are_wanted(args):
        options.lead_or_follow(args)
    warnings.filterwarnings("ignore", "parallel has guidance=")  # Planning says it sooner, and counts the steps.
    overrides = options.overrides(args, prompt=args.prompt, vision_path=args.vision_path)
    with ExitStack() as stack:
        with Faults() as faults:
            samples = _samples(args, overrides, faults)
            if not samples:  # Leaving the block lists their faults, without waiting for a checkpoint.
                return 2

            from cosmos3.batch.planning import Planner
            from cosmos3.batch.reasoning import ReasoningPlanner
            from cosmos3.checkpoint.config import open_checkpoint
            from cosmos3.checkpoint.source import locate

            recorded = _recorded_run(samples)
            placement = options.placement(args, recorded.get("dtype"))
            checkpoint = open_checkpoint(locate(*_model(args, recorded)))
            if not args.dry_run and args.ray_address is None:
                placement.require_present()
            planner = Planner(checkpoint, placement, args.dry_run)
            plans = faults.flat(samples, ReasoningPlanner(planner, overrides).sample)
            runner = cache(lambda: stack.enter_context(closing(_runner(args, checkpoint, placement))))
            if not (args.dry_run or faults.found_any) and any(plan.upsampling for plan in plans):
                plans = runner().upsample(plans, planner)
            unfinished = [] if args.dry_run else _unfinished(args, overrides, samples, plans, faults)

        if args.dry_run:
            print("\n".join(json.dumps(plan.record) for plan in plans), flush=True)
            return 0
        if skipped := len(plans) - len(unfinished):
            print(f"skipped {skipped} sample(s) whose output already matches", file=sys.stderr)
        if not unfinished:
            return 0
        runner().loader.guardrail.screen([sample.plan.request for sample in unfinished])
        for sample in unfinished:
            planner.check_default_negative(sample.plan.request)
        return 1 if runner().run(unfinished) else 0


def _runner(args: argparse.Namespace, checkpoint: Checkpoint, placement: Placement) -> Runner:
    from cosmos3.api.engine import start_engine
    from cosmos3.api.loader import Loader
    from cosmos3.batch.encoding import BackgroundDelivery
    from cosmos3.batch.runner import Runner
    from cosmos3.engine.local import Capacity

    loader = Loader(checkpoint, placement, args.guardrails, Capacity(exclusive_media=True))
    if replicas.are_wanted(args):  # They get a copy without this process's guardrail, and load their own.
        return Runner(loader, lambda most: replicas.start(args, replace(loader), most), args.replicas or 1)
    return Runner(loader, lambda _: start_engine(loader, delivery=BackgroundDelivery), 1)


def _samples(args: argparse.Namespace, overrides: Overrides, faults: Faults) -> list[Sample]:
    from cosmos3.batch.samples import load_samples
    from cosmos3.media.write import STILL_SUFFIXES
    from cosmos3.request.files import Sample
    from cosmos3.request.sources import parse_source

    if args.input:
        return load_samples(args.input, faults)
    if not (overrides.config.fields | overrides.flags.fields).keys() & {"prompt", "prompt_path"}:
        raise InputError("There is nothing to generate. Give --prompt TEXT, or sample files with -i.")
    still = args.output.suffix.lower() in STILL_SUFFIXES
    return [Sample(parse_source({"num_frames": 1} if still else {}, "the command line"), "sample")]


def _recorded_run(samples: list[Sample]) -> dict[str, Any]:
    """If the inputs are run records, what ran them: it stands in for flags that are not given."""
    runs = [sample.run for sample in samples if sample.run and isinstance(sample.run.get("model"), str)]
    if len({(str(run.get("commit")), str(run.get("dtype"))) for run in runs}) > 1:
        raise InputError("These run records come from different checkpoints or dtypes. Run them separately.")
    return runs[0] if runs else {}


def _model(args: argparse.Namespace, recorded: dict[str, Any]) -> tuple[str | None, str | None]:
    if args.model is not None or not recorded:
        return args.model, args.revision
    # A branch on the Hub moves, so it is the commit that is fetched again.
    from_hub = not str(recorded.get("commit")).startswith("local-") and not Path(recorded["model"]).is_dir()
    return recorded["model"], args.revision or recorded.get("commit" if from_hub else "revision")


def _unfinished(
    args: argparse.Namespace, overrides: Overrides, samples: list[Sample], plans: list[Plan], faults: Faults
) -> list[Unfinished]:
    from cosmos3.batch.destinations import Destination, file_ids, names_a_file
    from cosmos3.batch.planning import input_files

    is_text_file = args.output.suffix.lower() == ".txt" and any(plan.is_text for plan in plans)
    if (is_text_file or names_a_file(args.output)) and len(plans) > 1:
        raise InputError(f"{args.output}: is one file, but there are {len(plans)} samples. Give -o a folder.")
    configs = (overrides.config, overrides.flags, *(sample.config for sample in samples))
    inputs = file_ids(
        {path for config in configs for path in config.paths}
        | {path for plan in plans for path in input_files(plan.request).values()}
        | {path for path in (args.config, *(sample.file for sample in samples)) if path}
    )

    def check(plan: Plan) -> Unfinished | None:
        plan.record["run"]["guardrails"] = args.guardrails  # If asked for, an unchecked output will not do.
        return Destination.of(args.output, plan).unfinished(plan, args.overwrite, inputs)

    return list(filter(None, faults.each(plans, check)))

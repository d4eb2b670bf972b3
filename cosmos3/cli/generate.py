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

from cosmos3.cli import lerobot, options
from cosmos3.errors import InputError

if TYPE_CHECKING:
    from cosmos3.batch.runner import Runner
    from cosmos3.batch.samples import Faults, Overrides
    from cosmos3.batch.tally import Tally
    from cosmos3.checkpoint.config import Checkpoint
    from cosmos3.request.files import Sample
    from cosmos3.runtime.placement import Placement


def add_arguments(parser: argparse.ArgumentParser) -> None:
    media = parser.add_mutually_exclusive_group()
    media.add_argument("--image", dest="vision_path", metavar="FILE", help="the first frame")
    media.add_argument("--video", dest="vision_path", metavar="FILE", help="a clip to continue")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("outputs"), metavar="PATH",
        help="an .mp4, .gif, .png or .jpg file, or a folder (default: outputs)",
    )  # fmt: skip
    parser.add_argument("--overwrite", action="store_true", help="replace outputs that another request made")
    parser.add_argument("--keep-going", action="store_true", help="make the valid samples, and list the others")
    parser.add_argument("--dry-run", action="store_true", help="print each sample's plan as JSON; needs no weights")
    options.add_shared(parser, "--model", "--prompt", "--input", "--guardrails", *options.SCALING)
    lerobot.add_episode_flags(parser)


def run(args: argparse.Namespace) -> int:
    from cosmos3.batch.samples import Faults
    from cosmos3.batch.tally import Tally

    tally = Tally()
    if not args.dry_run and not options.wants_replicas(args):
        options.lead_or_follow(args)
    warnings.filterwarnings("ignore", "parallel has guidance=")  # Planning says it sooner, and counts the steps.
    overrides = options.overrides(args, prompt=args.prompt, vision_path=args.vision_path)
    with ExitStack() as stack:
        with Faults(args.keep_going) as faults:  # Leaving the block raises those that were not taken.
            samples = _samples(args, overrides, faults)
            if not samples:  # So they do not wait for a checkpoint.
                return 2

            from cosmos3.batch.lerobot.samples import refuse_output_inside
            from cosmos3.batch.output import Output
            from cosmos3.batch.planning import Planner
            from cosmos3.batch.reasoning import ReasoningPlanner
            from cosmos3.checkpoint.config import open_checkpoint
            from cosmos3.checkpoint.source import locate

            refuse_output_inside(args.output, sources := _sources(args, overrides, samples))
            recorded = _recorded_run(samples)
            placement = options.placement(args, recorded.get("dtype"))
            checkpoint = open_checkpoint(locate(*recorded_model(args, recorded)))
            if not args.dry_run and args.ray_address is None:
                placement.require_present()
            planner = Planner(checkpoint, placement, args.dry_run)
            plans = faults.flat(samples, ReasoningPlanner(planner, overrides).sample)
            runner = cache(lambda: stack.enter_context(closing(_runner(args, checkpoint, placement, tally))))
            if not (args.dry_run or faults.stop_the_run) and any(plan.upsampling for plan in plans):
                plans = runner().upsample(plans, planner, faults)
            output = Output(args.output, plans, sources, args.overwrite, args.guardrails)
            if args.dry_run:
                _pass_over(faults, len(plans))
            else:
                output.check()
                found = faults.each(plans, output.unfinished)
                unfinished, tally.skipped = list(filter(None, found)), found.count(None)
                if not faults.stop_the_run and not all(sample.only_labels for sample in unfinished):
                    unfinished = runner().screen(unfinished, faults)
                _pass_over(faults, len(unfinished) + tally.skipped)

        if args.dry_run:
            records, line = output.preview(faults.count)
            print("\n".join(map(json.dumps, records)), flush=True)
            print(line, file=sys.stderr)
            return 1 if faults.count else 0
        tally.failed = faults.count
        for sample in unfinished:
            planner.check_default_negative(sample.plan.request)
        with output.kept_indexed():
            if unfinished:
                runner().run(unfinished, output.index)
    print(tally, file=sys.stderr)
    return 1 if tally.failed else 0


def _pass_over(faults: Faults, valid: int) -> None:
    """With --keep-going, list the bad samples and leave them behind."""
    if valid and faults.keep_going:
        for line in faults.take():
            print(f"error: {line}", file=sys.stderr)
    elif valid and faults.count:
        faults.add(f"Nothing was made. Pass --keep-going to go on with the {valid} valid sample(s).")


def _runner(args: argparse.Namespace, checkpoint: Checkpoint, placement: Placement, tally: Tally) -> Runner:
    from cosmos3.batch.encoding import BackgroundEncoder
    from cosmos3.batch.runner import Runner
    from cosmos3.engine.loader import Capacity, Loader
    from cosmos3.engine.local import start_engine

    loader = Loader(checkpoint, placement, args.guardrails, Capacity(exclusive_media=True))
    if options.wants_replicas(args):  # They get a copy without this process's guardrail, and load their own.
        return Runner(
            loader, lambda most: options.start_replicas(args, replace(loader), most), args.replicas or 1, tally
        )
    return Runner(loader, lambda _: start_engine(loader, encode=BackgroundEncoder()), 1, tally)


def _samples(args: argparse.Namespace, overrides: Overrides, faults: Faults) -> list[Sample]:
    from cosmos3.batch.lerobot.samples import episode_readers
    from cosmos3.batch.samples import load_samples
    from cosmos3.media.lerobot import is_dataset
    from cosmos3.media.write import STILL_SUFFIXES
    from cosmos3.request.files import Sample
    from cosmos3.request.sources import PROMPT_FIELDS, parse_source

    datasets = list(dict.fromkeys(filter(is_dataset, map(Path, args.input))))
    if not datasets and (args.episodes or args.camera):
        raise InputError("--episodes and --camera choose from a LeRobot dataset. Give its folder with -i.")
    if args.input:
        episodes = faults.flat(datasets, lambda root: episode_readers(root, overrides, args.camera, args.episodes))
        files = [pattern for pattern in args.input if Path(pattern) not in datasets]
        return faults.each(episodes, lambda read: read()) + load_samples(files, faults)
    if not (overrides.config.fields | overrides.flags.fields).keys() & PROMPT_FIELDS:
        raise InputError("There is nothing to generate. Give --prompt TEXT, or sample files with -i.")
    still = args.output.suffix.lower() in STILL_SUFFIXES
    return [Sample(parse_source({"num_frames": 1} if still else {}, "the command line"), "sample")]


def _recorded_run(samples: list[Sample]) -> dict[str, Any]:
    """If the inputs are run records, what ran them: it stands in for flags that are not given."""
    runs = [sample.run for sample in samples if sample.run and isinstance(sample.run.get("model"), str)]
    if len({(str(run.get("commit")), str(run.get("dtype"))) for run in runs}) > 1:
        raise InputError("These run records come from different checkpoints or dtypes. Run them separately.")
    return runs[0] if runs else {}


def recorded_model(args: argparse.Namespace, recorded: dict[str, Any]) -> tuple[str | None, str | None]:
    if args.model is not None or not recorded:
        return args.model, args.revision
    # A branch on the Hub moves, so it is the commit that is fetched again.
    from_hub = not str(recorded.get("commit")).startswith("local-") and not Path(recorded["model"]).is_dir()
    return recorded["model"], args.revision or recorded.get("commit" if from_hub else "revision")


def _sources(args: argparse.Namespace, overrides: Overrides, samples: list[Sample]) -> set[str | Path]:
    configs = (overrides.config, overrides.flags, *(sample.config for sample in samples))
    files = (args.config, *(sample.file for sample in samples))
    return {*(path for config in configs for path in config.paths), *filter(None, files)}

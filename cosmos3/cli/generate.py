"""Generate videos, images, sound and actions."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cosmos3.cli import options
from cosmos3.errors import InputError, warn

if TYPE_CHECKING:
    from cosmos3.request.files import Sample


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--prompt", metavar="TEXT")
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
    options.add_overrides(parser)


def run(args: argparse.Namespace) -> int:
    from cosmos3.checkpoint.config import open_checkpoint
    from cosmos3.checkpoint.source import locate
    from cosmos3.tools.destinations import destinations
    from cosmos3.tools.planning import plan_record
    from cosmos3.tools.samples import for_each, resolve_samples

    overrides = options.overrides(args, prompt=args.prompt, vision_path=args.vision_path)
    samples = _samples(args, overrides.config.fields | overrides.flags.fields)
    recorded = _recorded_run(samples)
    placement = options.placement(args, recorded.get("dtype"))
    model, revision = args.model, args.revision
    if model is None and recorded:
        from_hub = not str(recorded.get("commit")).startswith("local-") and not Path(recorded["model"]).is_dir()
        model, revision = recorded["model"], revision or recorded.get("commit" if from_hub else "revision")
    checkpoint = open_checkpoint(locate(model, revision))
    if recorded and recorded.get("commit") != checkpoint.source.commit:
        warn(f"The record was made with other weights than {checkpoint.source.name} holds, so the output will differ.")
    requests = resolve_samples(samples, overrides, checkpoint.profile)
    plans = for_each(requests, lambda request: plan_record(checkpoint, placement, request, args.dry_run))
    if args.dry_run:
        for plan in plans:
            print(json.dumps(plan))
        return 0

    placement.require_present()
    named = [args.config, *(sample.file for sample in samples)]
    for layer in (overrides.config, overrides.flags, *(sample.layer for sample in samples)):
        named += layer.paths
    inputs = {Path(path).resolve() for path in named if path is not None}
    targets = destinations(args.output, requests)
    finished = for_each(zip(targets, plans, strict=True), lambda p: p[0].is_finished(p[1], args.overwrite, inputs))
    jobs = [(request, target) for request, target, done in zip(requests, targets, finished, strict=True) if not done]
    if skipped := len(requests) - len(jobs):
        print(f"skipped {skipped} sample(s) whose output already matches", file=sys.stderr)
    if not jobs:
        return 0

    from cosmos3.api.guardrail import Guardrail
    from cosmos3.checkpoint.load import Model
    from cosmos3.tools.batch import generate_all

    guardrail = Guardrail.load(args.guardrails)
    return 1 if generate_all(Model(checkpoint, placement), jobs, guardrail) else 0


def _samples(args: argparse.Namespace, given: dict[str, Any]) -> list[Sample]:
    from cosmos3.media.write import STILL_SUFFIXES
    from cosmos3.request.files import Sample
    from cosmos3.request.layers import parse_layer
    from cosmos3.tools.samples import load_samples

    if args.input:
        return load_samples(args.input)
    if not given.keys() & {"prompt", "prompt_path"}:
        raise InputError("There is nothing to generate. Give --prompt TEXT, or sample files with -i.")
    still = args.output.suffix.lower() in STILL_SUFFIXES
    return [Sample(parse_layer({"num_frames": 1} if still else {}, "the command line"), "sample")]


def _recorded_run(samples: list[Sample]) -> dict[str, Any]:
    """If the inputs are run records, what ran them: it stands in for flags that are not given."""
    runs = [sample.run for sample in samples if sample.run and isinstance(sample.run.get("model"), str)]
    if len({(str(run.get("commit")), str(run.get("dtype"))) for run in runs}) > 1:
        raise InputError("These run records come from different checkpoints or dtypes. Run them separately.")
    return runs[0] if runs else {}

"""What `compare` and `tune` share: a model, a reference, samples, and one output file."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from cosmos3.cli import options
from cosmos3.errors import InputError

if TYPE_CHECKING:
    from cosmos3.checkpoint.config import Checkpoint
    from cosmos3.request.schema import Request
    from cosmos3.request.sources import ConfigSource
    from cosmos3.runtime.model import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reference",
        metavar="DENSE",
        help="the dense checkpoint (default: the model itself, at A16 if it is quantized)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    options.add_shared(parser, "--model", "--prompt", "--input")


class Experiment:
    """Checks all that it can without weights."""

    def __init__(self, args: argparse.Namespace, suffixes: tuple[str, ...], *other_inputs: str) -> None:
        from cosmos3.batch.planning import plan_record
        from cosmos3.batch.samples import for_each, load_samples
        from cosmos3.checkpoint.config import open_checkpoint
        from cosmos3.checkpoint.source import locate
        from cosmos3.media.atomic import check_writable
        from cosmos3.request.files import Sample
        from cosmos3.request.sources import ConfigSource
        from cosmos3.tools.trials import check_reference

        if not args.input and args.prompt is None:
            raise InputError("There are no samples. Give sample files with -i, or --prompt TEXT.")
        self.placement, self.overrides = options.placement(args), options.overrides(args, prompt=args.prompt)
        self.placement.require_present()
        self.samples = load_samples(args.input) or [Sample(ConfigSource("the command line"), "sample")]
        if args.output.suffix.lower() not in suffixes:
            raise InputError(f"{args.output}: the file name must end in {' or '.join(suffixes)}.")
        inputs = (args.config, *other_inputs, *(sample.file for sample in self.samples))
        if args.output.resolve() in {Path(path).resolve() for path in inputs if path is not None}:
            raise InputError(f"{args.output}: is an input, and would be overwritten. Choose another output with -o.")
        check_writable(args.output, args.overwrite)
        self.checkpoint = options.checkpoint(args)
        self.dense = None if args.reference is None else open_checkpoint(locate(args.reference))
        if self.dense is not None:
            check_reference(self.checkpoint, self.dense)
        self.requests = self.requests_under()
        for_each(self.requests, lambda request: plan_record(self.checkpoint, self.placement, request, dry_run=False))

    def requests_under(self, *configs: ConfigSource, checkpoint: Checkpoint | None = None) -> list[Request]:
        from cosmos3.batch.samples import resolve_samples
        from cosmos3.request.sources import stack

        overrides = replace(self.overrides, flags=stack([self.overrides.flags, *configs], "the flags"))
        return resolve_samples(self.samples, overrides, (checkpoint or self.checkpoint).profile)

    def load(self) -> tuple[Model, Model]:
        """The model and its reference, which is the model itself if no dense one was given."""
        from cosmos3.runtime.model import Model

        model = Model(self.checkpoint, self.placement)
        return model, model if self.dense is None else Model(self.dense, self.placement)

"""Show what will run on this machine: its kernels, and a checkpoint's memory plan."""

import argparse

from cosmos3.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_inputs(parser)
    options.add_placement(parser)
    options.add_overrides(parser)


def run(args: argparse.Namespace) -> int:
    from cosmos3.checkpoint.config import open_checkpoint
    from cosmos3.checkpoint.source import locate
    from cosmos3.request.files import Sample
    from cosmos3.request.layers import Layer
    from cosmos3.tools.diagnosis import describe_machine, describe_run
    from cosmos3.tools.samples import load_samples, resolve_samples

    placement, overrides = options.placement(args), options.overrides(args)
    _print("Machine", describe_machine(placement))
    checkpoint = open_checkpoint(locate(args.model, args.revision))
    samples = load_samples(args.input) or [Sample(Layer("the defaults"), "default")]
    for request in resolve_samples(samples, overrides, checkpoint.profile):
        _print(f"{checkpoint.source.name}, {request.name}", describe_run(checkpoint, placement, request))
    return 0


def _print(title: str, facts: dict[str, str]) -> None:
    print(title)
    for name, fact in facts.items():
        print(f"  {name:<20} {fact}")

"""Make an FP8, NVFP4 or INT8 checkpoint from a dense one."""

import argparse
import sys
from pathlib import Path

from cosmos3.cli import options
from cosmos3.errors import InputError, suggest, warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SRC", help="a dense checkpoint: a folder, a Hub name, tiny-world or tiny-sim"
    )
    parser.add_argument("destination", metavar="DST", type=Path, help="a folder that does not exist yet")
    parser.add_argument("--format", required=True, type=str.lower, help="fp8, nvfp4 or int8")
    parser.add_argument("--gptq", action="store_true", help="choose codes and scales to suit the samples and the text")
    parser.add_argument(
        "--text", nargs="+", action="extend", default=[], type=Path, metavar="FILE",
        help="prose that the reasoner also reads in calibration, in UTF-8",
    )  # fmt: skip
    parser.add_argument("--no-smoothing", action="store_true", help="leave the norms alone in nvfp4 with --gptq")
    parser.add_argument(
        "--max-size", metavar="SIZE", help="keep nvfp4's most sensitive layers in FP8, up to a transformer of this size"
    )
    options.add_shared(parser, "--input")
    parser.epilog = "Sample files calibrate (default: built-in prompts). The policy given is stored (default: 3/3)."


def run(args: argparse.Namespace) -> int:
    from dataclasses import replace

    from cosmos3.batch.planning import plan_record
    from cosmos3.batch.samples import for_each, load_samples, resolve_samples
    from cosmos3.checkpoint.config import open_checkpoint
    from cosmos3.checkpoint.source import locate
    from cosmos3.quant.formats import Format
    from cosmos3.quant.policy import ALL_NATIVE, Cosmos3MixedPrecisionConfig
    from cosmos3.quant.registry import LINEARS
    from cosmos3.request.files import Sample
    from cosmos3.request.schema import NO_SPEEDUPS
    from cosmos3.request.sources import ConfigSource, parse_source, stack
    from cosmos3.runtime.placement import parse_bytes
    from cosmos3.tools.quantize.calibrate import BUILT_IN_PROMPTS, read_texts
    from cosmos3.tools.quantize.convert import Recipe, check_quantizable, quantize

    if args.format not in (names := [fmt.value for fmt in Format if fmt is not Format.DENSE]):
        raise InputError(f"--format is {args.format!r}. {suggest(args.format, names)}")
    overrides, placement, fmt = options.overrides(args), options.placement(args), Format(args.format)
    placement.require_present()
    default = ConfigSource("the defaults", {"policy": Cosmos3MixedPrecisionConfig()})
    policy = stack([default, overrides.config, overrides.flags], "the flags").fields["policy"]
    if not isinstance(policy, Cosmos3MixedPrecisionConfig):
        raise InputError("A checkpoint stores a first/last policy only. Pass a tuned one to `generate --config`.")
    if args.gptq and not LINEARS[fmt].is_calibrated:
        calibrated = " and ".join(name for name, linear in LINEARS.items() if linear.is_calibrated)
        raise InputError(f"--gptq works with {calibrated}, as {fmt} is not calibrated. Remove it.")
    if args.max_size is not None and fmt is not Format.NVFP4:
        raise InputError(f"--max-size keeps layers of an nvfp4 model in FP8, but --format is {fmt}. Remove it.")
    max_size = None if args.max_size is None else parse_bytes(args.max_size, "--max-size")
    stored = None if policy == ALL_NATIVE else policy
    recipe = Recipe(fmt, stored, args.gptq, not args.no_smoothing, read_texts(args.text), max_size)
    checkpoint = open_checkpoint(locate(args.source, args.revision))
    check_quantizable(checkpoint, args.destination)
    for flag, given in (("-i", args.input), ("--text", args.text)):
        if given and not LINEARS[fmt].is_calibrated:
            warn(f"{flag} has no effect with {fmt}, which scales activations as they come and needs no calibration.")
    if args.no_smoothing and not (args.gptq and fmt is Format.NVFP4):
        warn("--no-smoothing has no effect: only nvfp4 with --gptq is smoothed.")
    if args.compile:
        warn("--compile has no effect: calibration watches each linear as it runs.")
    samples = load_samples(args.input) or [
        Sample(parse_source({"prompt": prompt}, "the built-in prompts"), f"prompt_{index}")
        for index, prompt in enumerate(BUILT_IN_PROMPTS)
    ]
    if not args.input and checkpoint.profile.lacks_control(overrides.config, overrides.flags):
        if LINEARS[fmt].is_calibrated:
            raise InputError(f"{args.source} only follows a control video. Give -i samples with one, to calibrate on.")
        samples = []
    # Calibration runs the dense weights in every step, whatever the samples or the new checkpoint say.
    exact = {"policy": ALL_NATIVE, **NO_SPEEDUPS}
    dense = replace(overrides.flags, fields=overrides.flags.fields | exact)
    requests = resolve_samples(samples, replace(overrides, flags=dense), checkpoint.profile)
    if LINEARS[fmt].is_calibrated:
        for_each(requests, lambda request: plan_record(checkpoint, placement, request, dry_run=False))
    for note in quantize(checkpoint, args.destination, recipe, requests, placement):
        print(note, file=sys.stderr)
    print(args.destination)
    return 0

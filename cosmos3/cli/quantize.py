"""Make an FP8, NVFP4 or INT8 checkpoint from a dense one."""

import argparse
from pathlib import Path

from cosmos3.cli import options
from cosmos3.errors import InputError, suggest, warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a dense checkpoint: a folder, a Hub name or tiny-world")
    parser.add_argument("destination", metavar="DST", type=Path, help="a folder that does not exist yet")
    parser.add_argument("--format", required=True, type=str.lower, help="fp8, nvfp4 or int8")
    parser.add_argument("--gptq", action="store_true", help="round the generator's weights to suit the samples")
    parser.add_argument("--revision", help="a Hub branch, tag or commit of SRC")
    options.add_inputs(parser)
    options.add_placement(parser)
    options.add_overrides(parser)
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
    from cosmos3.request.sources import parse_source
    from cosmos3.tools.quantize.calibrate import BUILT_IN_PROMPTS
    from cosmos3.tools.quantize.convert import check_quantizable, quantize

    if args.format not in (names := [fmt.value for fmt in Format if fmt is not Format.DENSE]):
        raise InputError(f"--format is {args.format!r}. {suggest(args.format, names)}")
    overrides, placement, fmt = options.overrides(args), options.placement(args), Format(args.format)
    placement.require_present()
    policy = (overrides.config.fields | overrides.flags.fields).get("policy", Cosmos3MixedPrecisionConfig())
    if not isinstance(policy, Cosmos3MixedPrecisionConfig):
        raise InputError("A checkpoint stores a first/last policy only. Pass a tuned one to `generate --config`.")
    if args.gptq and not LINEARS[fmt].is_calibrated:
        calibrated = " and ".join(name for name, linear in LINEARS.items() if linear.is_calibrated)
        raise InputError(f"--gptq works with {calibrated}, as {fmt} is not calibrated. Remove it.")
    checkpoint = open_checkpoint(locate(args.source, args.revision))
    check_quantizable(checkpoint, args.destination)
    if not LINEARS[fmt].is_calibrated and args.input:
        warn(f"-i has no effect with {fmt}, which scales activations as they come and needs no calibration.")
    if args.compile:
        warn("--compile has no effect: calibration watches each linear as it runs.")
    samples = load_samples(args.input) or [
        Sample(parse_source({"prompt": prompt}, "the built-in prompts"), f"prompt_{index}")
        for index, prompt in enumerate(BUILT_IN_PROMPTS)
    ]
    # Calibration runs the dense weights in every step, whatever the samples or the new checkpoint say.
    exact = {"policy": ALL_NATIVE, **NO_SPEEDUPS}
    dense = replace(overrides.flags, fields=overrides.flags.fields | exact)
    requests = resolve_samples(samples, replace(overrides, flags=dense), checkpoint.profile)
    if LINEARS[fmt].is_calibrated:
        for_each(requests, lambda request: plan_record(checkpoint, placement, request, dry_run=False))
    stored = None if policy == ALL_NATIVE else policy
    quantize(checkpoint, args.destination, fmt, stored, requests, placement, args.gptq)
    print(args.destination)
    return 0

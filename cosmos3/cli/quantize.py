"""Make an FP8, NVFP4 or INT8 checkpoint from a dense one.

FP8 and NVFP4 calibrate on the samples, or on four built-in prompts: each linear layer's input scale comes from the
largest value that it sees. The model need not fit in memory. The destination appears only once it is whole. It keeps
the source's defaults, and gets the 3/3 policy unless `--set` or `--config` gives another.

- Without `--gptq`, each weight takes its nearest code. With it, codes are chosen so that their errors cancel on the
  calibration inputs, and NVFP4 tries 12 scales for each block of 16. The size, layout and run time stay the same.
- `--gptq` applies to the reasoner only with enough calibration text: half its width in tokens, so 2,048 for Nano.
  With fewer it might read other text worse than before, so it is rounded plainly. More is better, and `--text` takes up
  to 1,048,576 characters in all.
- `--smoothing` applies wherever it cuts a native matmul's squared error by 2%. Read
  [what it changes](checkpoint-formats.md#smoothed-checkpoints) first.
- `--max-size` ranks layers by how far they move their block's output, per byte. The reasoner and the generator each get
  half of the room. It works without `--gptq` too.

By Nano's shapes, `--gptq` holds 0.8 GB of statistics on the device, and more while it factors them. On the host it
holds up to 4 GiB of the generator's passes, and a hidden state for each token of text. This is beside the memory plan,
and has never run on a GPU.
"""

import argparse
import sys
from pathlib import Path

from cosmos3.cli import options
from cosmos3.errors import InputError, suggest, warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="SRC", help="a dense checkpoint: a folder, a Hub name, tiny-world or tiny-sim")
    add("destination", metavar="DST", type=Path, help="a folder that does not exist yet")
    add("--format", required=True, type=str.lower, help="fp8, nvfp4 or int8")
    add("--gptq", action="store_true", help="choose codes and scales to suit the samples and the text")
    add("--text", **options.MANY, type=Path, metavar="FILE", help="UTF-8 prose that the reasoner also calibrates on")
    add(
        "--smoothing", action="store_true",
        help="for nvfp4 with --gptq, move large channels from norms to weights; other engines then misapply adapters",
    )  # fmt: skip
    add(
        "--max-size", metavar="SIZE", help="keep nvfp4's most sensitive layers in FP8, up to a transformer of this size"
    )
    options.add_shared(parser, "--input")
    parser.epilog = "Sample files calibrate (default: built-in prompts). The policy given is stored (default: 3/3)."


def run(args: argparse.Namespace) -> int:
    from cosmos3.quant.formats import Format
    from cosmos3.quant.registry import LINEARS, STORED
    from cosmos3.runtime.placement import parse_bytes
    from cosmos3.tools.quantize.calibrate import read_texts
    from cosmos3.tools.quantize.convert import Recipe, calibration_samples, policy_to_store, quantize

    names = [fmt.value for fmt in STORED]
    if args.format not in names:
        raise InputError(f"--format is {args.format!r}. {suggest(args.format, names)}")
    fmt = Format(args.format)
    overrides = options.overrides(args)
    placement = options.placement(args)
    placement.require_present()
    if args.gptq and not LINEARS[fmt].is_calibrated:
        calibrated = " and ".join(name for name, linear in LINEARS.items() if linear.is_calibrated)
        raise InputError(f"--gptq works with {calibrated}, as {fmt} is not calibrated. Remove it.")
    if args.max_size is not None and fmt is not Format.NVFP4:
        raise InputError(f"--max-size keeps layers of an nvfp4 model in FP8, but --format is {fmt}. Remove it.")
    max_size = None if args.max_size is None else parse_bytes(args.max_size, "--max-size")
    recipe = Recipe(fmt, policy_to_store(overrides), args.gptq, args.smoothing, read_texts(args.text), max_size)
    for flag, given in (("-i", args.input), ("--text", args.text)):
        if given and not LINEARS[fmt].is_calibrated:
            warn(f"{flag} has no effect with {fmt}, which scales activations as they come and needs no calibration.")
    if args.smoothing and not (args.gptq and fmt is Format.NVFP4):
        warn("--smoothing has no effect: only nvfp4 with --gptq is smoothed.")
    if args.compile:
        warn("--compile has no effect: calibration watches each linear as it runs.")
    checkpoint = options.checkpoint(args)
    requests = calibration_samples(checkpoint, args.input, overrides) if LINEARS[fmt].is_calibrated else []
    for note in quantize(checkpoint, args.destination, recipe, requests, placement):
        print(note, file=sys.stderr)
    print(args.destination)
    return 0

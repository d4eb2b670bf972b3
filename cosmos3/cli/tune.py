"""Find the steps and layers that most need 16-bit activations, and write them as a config file."""

import argparse
import json
import math
from contextlib import suppress
from pathlib import Path

from cosmos3.cli import experiment
from cosmos3.errors import InputError, warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    budget = parser.add_mutually_exclusive_group(required=True)
    budget.add_argument("--a16-steps", type=int, metavar="N", help="the best quality with this many A16 steps")
    budget.add_argument("--min-psnr", type=float, metavar="DB", help="the fewest A16 steps with this mean PSNR")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="POLICY.yaml")
    experiment.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    import yaml

    from cosmos3.media.atomic import write_text
    from cosmos3.quant.formats import runs_natively
    from cosmos3.quant.tuned import write_policy
    from cosmos3.request.rules.action import first_window
    from cosmos3.request.schema import SPEEDUP_FIELDS
    from cosmos3.tools.tune.search import Tuner

    setup = experiment.Experiment(args, (".yaml", ".yml", ".json"))
    first = setup.requests[0]
    if first.policy is None:
        raise InputError(f"{setup.checkpoint.source.name} is dense. Make one to tune with `cosmos3 quantize`.")
    device, blocks = setup.placement.device, setup.checkpoint.declared_formats["generator"]
    formats = {fmt for block in blocks for fmt in block.values()}
    if not (first.attention_8bit or any(runs_natively(fmt, device) for fmt in formats)):
        raise InputError(
            f"{device} has no matmul for the format of {setup.checkpoint.source.name}, so every policy runs at A16 "
            "and none can be measured. Tune on a GPU that has one, or with --device cpu."
        )
    for name in ("num_inference_steps", *SPEEDUP_FIELDS):
        if any(getattr(request, name) != getattr(first, name) for request in setup.requests):
            raise InputError(f"The samples differ in {name}. Give them one value with --set {name}=...")
    if args.a16_steps is not None and not 0 <= args.a16_steps <= first.num_inference_steps:
        raise InputError(f"--a16-steps is {args.a16_steps}. Give 0 to {first.num_inference_steps}, the step count.")
    if args.min_psnr is not None and not 0 <= args.min_psnr < math.inf:
        raise InputError(f"--min-psnr is {args.min_psnr}. Give a number of dB, such as 30.")
    for request in setup.requests:
        if request.mode == "inverse_dynamics":
            warn(
                f"{request.name}: inverse dynamics makes no frames, so every policy gets the same PSNR. "
                "Tune it with --a16-steps, and judge the result by the action error in `cosmos3 compare`."
            )

    progress = args.output.with_name(f"{args.output.name}.progress")
    tuner = Tuner(*setup.load(), [first_window(request) for request in setup.requests], progress)
    tuned = tuner.for_quality(args.min_psnr) if args.a16_steps is None else tuner.for_steps(args.a16_steps)
    tuner.bar.close()
    config = write_policy(tuned.policy) | first.speedups
    as_json = args.output.suffix.lower() == ".json"
    text = json.dumps(config, indent=2) if as_json else yaml.safe_dump(config, sort_keys=False, default_flow_style=None)
    write_text(args.output, text)
    for measurement in progress.glob("*-*.safetensors"):
        measurement.unlink()
    with suppress(OSError):  # Someone else's files are in it.
        progress.rmdir()

    print(
        f"A16 steps: {list(tuned.policy.a16_steps)}; pinned layers: {', '.join(tuned.policy.pinned_layers) or 'none'}"
    )
    print(f"Mean PSNR on these samples: {tuned.psnr:.2f} dB (all-A16: {tuned.a16_psnr:.2f} dB)")
    measured = "" if tuned.plain_psnr is None else f" ({tuned.plain_psnr:.2f} dB)"
    print(f"Best plain policy, for other engines{measured}: {json.dumps(write_policy(tuned.plain))}")
    print(args.output)
    return 0

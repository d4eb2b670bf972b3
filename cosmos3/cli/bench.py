"""Time one request on cosmos3 and on diffusers, stage by stage, with the peak memory of each.

The request is text-to-image or text-to-video, and each engine runs in a fresh process. Of the lossy settings, diffusers
gets only `--sea-cache`. It needs dense weights, so give `--reference` with a quantized model.

| In `--json` | Meaning |
|---|---|
| `seconds`, `repeat_seconds` | The median call, from prompt to frames, and each timed call. |
| `warm_up_seconds` | The first call, which also compiles, picks kernels and, in cosmos3, reads the weights. |
| `clips_per_hour` | The rate at the mean time, one clip after another, without saving them. |
| `stages` | The seconds of `load`, `prepare`, `step` and `decode`. `step` is the median computed step. |
| `peak_bytes` | The peak memory, up to the end of the first call. |
"""

import argparse
import json
from typing import Any

from cosmos3.cli import options
from cosmos3.errors import InputError

MAX_REPEATS = 1000
STAGE_NAMES = {"step": "a computed step"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--vllm-omni", metavar="URL", help="also time this running vLLM-Omni server")
    parser.add_argument(
        "--repeats", type=int, default=3, metavar="N",
        help="timed calls after a warm-up call (default: 3); 0 times the first call alone",
    )  # fmt: skip
    parser.add_argument("--json", action="store_true", help="print one JSON line per engine")
    options.add_shared(parser, "--model", "--reference", "--prompt", "--input")


def run(args: argparse.Namespace) -> int:
    from cosmos3.request.locations import is_url
    from cosmos3.tools.bench import request_to_time, time_engines

    if not 0 <= args.repeats <= MAX_REPEATS:
        raise InputError(f"--repeats is {args.repeats}. Give 0 to {MAX_REPEATS}.")
    if args.vllm_omni is not None and not is_url(args.vllm_omni):
        raise InputError(f"--vllm-omni is {args.vllm_omni!r}. Give the server's URL, such as http://localhost:8000.")
    checkpoint = options.checkpoint(args)
    request = request_to_time(checkpoint, options.overrides(args, prompt=args.prompt), args.input)
    timings = time_engines(checkpoint, options.placement(args), request, args.reference, args.vllm_omni, args.repeats)
    ours = None
    for timing in timings:
        ours = ours or timing
        figures = timing.figures(ours)
        print(json.dumps(figures) if args.json else _describe(figures), flush=True)  # A later engine may fail.
    return 0


def _describe(figures: dict[str, Any]) -> str:
    rate, repeats = figures["clips_per_hour"], figures["repeat_seconds"]
    summary = (
        f"{figures['seconds']:.2f} s ({figures['times_ours']:.2f}x ours), {rate:,.{int(rate < 100)}f} clips an hour"
    )
    calls = ["one call, with no warm-up"]
    if repeats:
        spread = f"the median of {len(repeats)} calls, from {min(repeats):.2f} to {max(repeats):.2f} s"
        calls = [spread if len(repeats) > 1 else "one call", f"after a warm-up of {figures['warm_up_seconds']:.2f} s"]
    parts = [f"{figures['passes']} passes"] if figures["passes"] else []
    parts += [f"{STAGE_NAMES.get(stage, stage)} {seconds:.3f} s" for stage, seconds in figures["stages"].items()]
    if figures["peak_bytes"] is not None:
        parts.append(f"peak {figures['peak_bytes'] / 1e9:.2f} GB")
    if figures["latents_differ_by"] is not None:
        parts.append(f"latents differ from ours by {figures['latents_differ_by']:.1e}")
    return "\n  ".join(filter(None, [f"{figures['engine']}: {summary}", ", ".join(calls), ", ".join(parts)]))

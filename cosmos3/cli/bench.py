"""Time one request on cosmos3 and on diffusers, stage by stage, with the peak memory of each."""

import argparse
import json
from typing import Any

from cosmos3.cli import options
from cosmos3.errors import InputError, warn

SHARED_FIELDS = (
    *("prompt", "negative_prompt", "seed", "num_frames", "height", "width", "fps", "num_inference_steps"),
    *("guidance_scale", "use_system_prompt", "add_duration_template", "add_resolution_template"),
)
# Those that only this engine takes, that the shared ones already express, or that change no work.
OTHER_FIELDS = ("policy", "mode", "aspect_ratio", "name", "extra")
MAX_REPEATS = 1000
STAGE_NAMES = {"step": "a computed step"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--reference", metavar="DENSE", help="what diffusers runs if the model is quantized")
    parser.add_argument("--vllm-omni", metavar="URL", help="also time this running vLLM-Omni server")
    parser.add_argument(
        "--repeats", type=int, default=3, metavar="N",
        help="timed calls after a warm-up call (default: 3); 0 times the first call alone",
    )  # fmt: skip
    parser.add_argument("--json", action="store_true", help="print one JSON line per engine")
    options.add_shared(parser, "--model", "--prompt", "--input")


def run(args: argparse.Namespace) -> int:
    from cosmos3.batch.samples import load_samples, resolve_samples
    from cosmos3.checkpoint.config import open_checkpoint
    from cosmos3.checkpoint.source import BUILT_IN, locate
    from cosmos3.pipelines.memory import plan_memory
    from cosmos3.quant.tuned import write_policy
    from cosmos3.request.files import Sample
    from cosmos3.request.schema import SPEEDUP_FIELDS
    from cosmos3.request.sources import is_url, parse_source
    from cosmos3.tools.bench.timing import Timing, time_engine, time_server

    if not 0 <= args.repeats <= MAX_REPEATS:
        raise InputError(f"--repeats is {args.repeats}. Give 0 to {MAX_REPEATS}.")
    placement, overrides = options.placement(args), options.overrides(args, prompt=args.prompt)
    placement.require_present()
    if args.vllm_omni is not None and not is_url(args.vllm_omni):
        raise InputError(f"--vllm-omni is {args.vllm_omni!r}. Give the server's URL, such as http://localhost:8000.")
    checkpoint = open_checkpoint(source := locate(args.model, args.revision))
    samples = load_samples(args.input) or [Sample(parse_source({"prompt": "A red ball moves left."}, "bench"), "bench")]
    request, *others = resolve_samples(samples, overrides, checkpoint.profile)
    if others or not request.mode.startswith("text") or request.enable_sound:
        raise InputError("bench times one text-to-image or text-to-video sample, without sound. Give one such.")
    given = overrides.config.fields | samples[0].config.fields | overrides.flags.fields
    if unused := sorted(
        given.keys() & type(request).model_fields.keys() - {*SHARED_FIELDS, *OTHER_FIELDS, *SPEEDUP_FIELDS}
    ):
        warn(f"bench runs only what every engine takes, and leaves out {', '.join(unused)}.")
    plan_memory(checkpoint, placement, request)
    reference = args.reference or (BUILT_IN if source.name == BUILT_IN else None)
    dense = locate(reference) if reference else source if request.policy is None else None

    call = {name: getattr(request, name) for name in SHARED_FIELDS}
    speedups = request.speedups | (write_policy(request.policy) if request.policy else {})
    ours = time_engine("cosmos3", source.name, source.revision, placement, call | speedups, args.repeats)

    def show(timing: Timing) -> None:
        """At once, since a later engine may fail, by not fitting the GPU, say."""
        figures = timing.figures(ours)
        print(json.dumps(figures) if args.json else _describe(figures), flush=True)

    show(ours)
    if checkpoint.profile.causal:
        warn("diffusers is left out, as it does not run causal checkpoints.")
    elif dense is None:
        warn("diffusers is left out, as it needs dense weights. Name them with --reference.")
    else:
        path = str(dense.root) if dense.hub_options is None else dense.name
        cache = {"sea_cache": {"threshold": request.sea_cache}} if request.sea_cache else {}
        revision = None if dense.hub_options is None else dense.revision
        show(time_engine("diffusers", path, revision, placement, call | cache, args.repeats))
    if args.vllm_omni is not None:
        show(time_server(args.vllm_omni, call, args.repeats))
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

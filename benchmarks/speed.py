"""cosmos3 beside diffusers at Nano's width, and each format's step beside a dense one.

python -m benchmarks.speed FOLDER [CASE...], where FOLDER holds the framework's t2i.json and t2v.json.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks.random_checkpoint import THIN_VAE, random_checkpoint
from cosmos3 import Cosmos3MixedPrecisionConfig, Cosmos3Pipeline
from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.source import locate
from cosmos3.model.generator import PassPlan
from cosmos3.pipelines import loop
from cosmos3.pipelines.resolve import read_inputs, resolve
from cosmos3.pipelines.skipping import planned_passes
from cosmos3.quant.formats import Format
from cosmos3.quant.precision import Precision
from cosmos3.request.sources import parse_source
from cosmos3.runtime.model import Model
from cosmos3.runtime.placement import Placement
from cosmos3.tools.bench import time_engine
from cosmos3.tools.doctor.published import NANO

PROMPT_TOKENS = 1500  # About what these prompts take under Cosmos3's own tokenizer.
IMAGE = {"file": "t2i.json", "num_frames": 1, "height": 256, "width": 256}
CLIP = {"file": "t2v.json", "num_frames": 93, "height": 192, "width": 320}
CASES: dict[str, dict[str, Any]] = {
    "image-10": IMAGE | {"num_inference_steps": 10},
    "image-35": IMAGE | {"num_inference_steps": 35},
    "clip-10": CLIP | {"num_inference_steps": 10},
    "main-job": CLIP | {"num_inference_steps": 35},
    "main-job-short": CLIP | {"num_inference_steps": 35},
    "formats": CLIP | {"num_inference_steps": 4},
}
A16, NATIVE = ({"cosmos3_mixed_precision": {"first_steps": first, "last_steps": 0}} for first in (1000, 0))
MAIN_JOB: dict[str, Any] = {"pass_budget": 0.4, "cosmos3_mixed_precision": Cosmos3MixedPrecisionConfig(3, 3)}


def checkpoint(fmt: Format) -> Path:
    return random_checkpoint("two-layers", replace(NANO, num_hidden_layers=2, vocab_size=1024), fmt, THIN_VAE)


def call_for(case: str, samples: Path) -> dict[str, Any]:
    call = dict(CASES[case])
    tokenizer = AutoTokenizer.from_pretrained(checkpoint(Format.DENSE) / "text_tokenizer")
    tokens = tokenizer.encode(json.loads((samples / call.pop("file")).read_text())["prompt"])
    return call | {"prompt": tokenizer.decode(tokens[:PROMPT_TOKENS]), "seed": 0}


def beside_diffusers(call: dict[str, Any], placement: Placement) -> None:
    model = str(checkpoint(Format.DENSE))
    ours, theirs = (time_engine(engine, model, None, placement, call) for engine in ("cosmos3", "diffusers"))
    for timing in (ours, theirs):
        print(json.dumps(timing.figures(ours)), flush=True)


def main_job(call: dict[str, Any], placement: Placement) -> None:
    """Each of our levers in turn, against diffusers with SeaCache at the same 28 passes."""
    # With no limit on the change, SeaCache computes every third step; three at the start then make 14.
    sea_cache = {"sea_cache": {"threshold": 1e9, "retention_steps": 3}}
    runs: dict[str, tuple[str, Format, dict[str, Any]]] = {
        "diffusers, SeaCache": ("diffusers", Format.DENSE, sea_cache),
        "INT8 3/3, pass_budget, paired": ("cosmos3", Format.INT8, MAIN_JOB | {"guidance_rounding": "paired"}),
        "INT8 3/3, pass_budget, separate": ("cosmos3", Format.INT8, MAIN_JOB | {"guidance_rounding": "separate"}),
        "dense, pass_budget": ("cosmos3", Format.DENSE, {"pass_budget": 0.4}),
    }
    theirs = None
    for name, (engine, fmt, more) in runs.items():
        timing = time_engine(engine, str(checkpoint(fmt)), None, placement, call | more)
        theirs = theirs or timing
        print(
            f"{name}: {timing.passes} passes, {timing.seconds:.1f} s, {theirs.seconds / timing.seconds:.2f}x",
            flush=True,
        )


def main_job_short(call: dict[str, Any], placement: Placement) -> None:
    """The main job with both roundings, extrapolated from the processor time of one step of each kind."""
    from diffusers import Cosmos3OmniPipeline

    seed = call.pop("seed")
    options = {"dtype": placement.dtype, "enable_safety_checker": False}
    peer = Cosmos3OmniPipeline.from_pretrained(checkpoint(Format.DENSE), **options)
    peer.set_progress_bar_config(disable=True)
    their_step = processor_seconds(peer, **call | {"num_inference_steps": 1}, output_type="latent")
    del peer

    model = Model(open_checkpoint(locate(checkpoint(Format.INT8))), placement)
    fields = parse_source(call | MAIN_JOB | {"seed": seed, "guidance_rounding": "paired"}, "the main job")
    request, inputs = read_inputs(resolve(fields, "python", model.checkpoint.profile), model.checkpoint)
    start = time.process_time()
    state = loop.prepare(model, request, inputs)
    once = time.process_time() - start
    once += processor_seconds(lambda: list(model.video.decode(state.streams[0].latents)))
    computed = [step for step, passes in enumerate(planned_passes(model.checkpoint, request)) if passes]
    native = sum(state.precision.at(step).native for step in computed)
    a16_step = processor_seconds(loop.velocities, model, [state], PassPlan(Precision(native=False)))

    theirs = len(computed) * their_step  # Its skipped steps and its decoding are left out, in its favour.
    print(f"diffusers, SeaCache: {len(computed)} x {their_step:.1f} s = {theirs:.0f} s", flush=True)
    for rounding in ("paired", "separate"):
        own = replace(state, memory=replace(state.memory, pairs_branches=rounding == "paired"))
        native_step = processor_seconds(loop.velocities, model, [own], PassPlan(Precision(native=True)))
        ours = once + (len(computed) - native) * a16_step + native * native_step
        terms = f"{once:.1f} s + {len(computed) - native} x {a16_step:.1f} s + {native} x {native_step:.1f} s"
        print(f"INT8 3/3, pass_budget, {rounding}: {terms} = {ours:.0f} s, {theirs / ours:.2f}x", flush=True)


def processor_seconds(function: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    start = time.process_time()
    function(*args, **kwargs)
    return time.process_time() - start


def step_by_format(call: dict[str, Any], placement: Placement) -> None:
    dense = None
    for fmt, config in ((Format.DENSE, None), (Format.INT8, NATIVE), (Format.FP8, A16), (Format.NVFP4, A16)):
        times: list[float] = []

        def mark(*_: object, times: list[float] = times) -> None:
            times.append(time.perf_counter())

        pipe = Cosmos3Pipeline.from_pretrained(
            checkpoint(fmt), additional_config=config, dtype=placement.dtype, enable_safety_checker=False
        )
        pipe.set_progress_bar_config(disable=True)
        label = pipe(**call, output_type="latent", callback_on_step_end=mark).precision_trace[0]
        step = statistics.median(after - before for before, after in pairwise(times))
        dense = dense or step
        print(f"formats {fmt} {label}: {step:.2f} s a step, {step / dense:.2f}x dense", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--dtype")
    args = parser.parse_args()
    placement = Placement.choose(dtype=args.dtype)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} thread(s), {placement.device}, {placement.dtype_name}")
    for name in args.cases:
        print(name)
        call = call_for(name, args.samples)
        special = {"formats": step_by_format, "main-job": main_job, "main-job-short": main_job_short}
        special.get(name, beside_diffusers)(call, placement)

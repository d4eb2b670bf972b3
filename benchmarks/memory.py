"""Peak memory: measured on this machine beside the plan, and traced on `meta` for GPUs that are not here.

python -m benchmarks.memory [nano] [length] [planner] [at_load] [meta]
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.meta_trace import GPUS, plan_and_trace
from benchmarks.random_checkpoint import THIN_VAE, random_checkpoint
from cosmos3.checkpoint.names import linear_places
from cosmos3.checkpoint.shards import Shards
from cosmos3.checkpoint.source import locate
from cosmos3.checkpoint.weights import QuantizedAtLoad
from cosmos3.cli import main
from cosmos3.quant.formats import Format
from cosmos3.tools.bench import peak_bytes
from cosmos3.tools.doctor.published import NANO, WAN_VAE

TWO_LAYERS = replace(NANO, num_hidden_layers=2, vocab_size=1024)


def generate_here(arguments: list[str]) -> int:
    if main(arguments):
        raise RuntimeError(f"cosmos3 {' '.join(arguments)} failed.")
    return peak_bytes(torch.device("cpu"))


def measure(title: str, model: Path, *flags: str, **fields: int) -> tuple[int, str]:
    """Run the command line in a fresh process. Returns its peak resident size and its output's digest."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / ("out.png" if fields["num_frames"] == 1 else "out.mp4")
        arguments = ["generate", "--model", str(model), "--prompt", "A robot stacks two blocks.", "--device", "cpu"]
        arguments += ["--no-guardrails", "-o", str(output), *flags, *(f"--set={k}={v}" for k, v in fields.items())]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peak = pool.submit(generate_here, arguments).result()
        record = json.loads(output.with_suffix(".json").read_text())
    planned = record["peak_bytes"]
    print(
        f"{title}: measured {peak / 1e9:.2f} GB, planned {planned / 1e9:.2f} GB ({planned / peak - 1:+.0%})", flush=True
    )
    return peak, record["run"]["output_sha256"]


def nano() -> None:
    model = random_checkpoint("nano", NANO, Format.FP8, WAN_VAE)
    policy = ("--set=cosmos3_mixed_precision.first_steps=1", "--set=cosmos3_mixed_precision.last_steps=1")
    image = {"num_frames": 1, "height": 128, "width": 128, "num_inference_steps": 3}
    _, free = measure("Nano FP8, 128x128", model, *policy, **image)
    _, limited = measure("Nano FP8, 128x128, --max-memory 4GB", model, *policy, "--max-memory=4GB", **image)
    print(f"the two images are {'the same' if free == limited else 'DIFFERENT'}")


def length() -> None:
    model = random_checkpoint("two-layers", TWO_LAYERS, Format.INT8, THIN_VAE)
    run = {"num_inference_steps": 1, "guidance_scale": 1, "cosmos3_mixed_precision.first_steps": 0}
    run["cosmos3_mixed_precision.last_steps"] = 0
    loaded, _ = measure("two INT8 layers, one token", model, num_frames=1, height=32, width=32, **run)
    short, long = (
        measure(f"two INT8 layers, 320x192, {frames} frames", model, num_frames=frames, height=192, width=320, **run)[0]
        for frames in (41, 401)
    )
    print(f"above the loaded model: {(long - loaded) / (short - loaded):.1f}x")


def planner() -> None:
    clip = {"height": 192, "width": 320, "num_inference_steps": 1}
    for fmt in (Format.DENSE, Format.FP8, Format.NVFP4):
        model = random_checkpoint("two-layers", TWO_LAYERS, fmt, THIN_VAE)
        flags = [] if fmt is Format.DENSE else ["--set=cosmos3_mixed_precision.enabled=false"]
        measure(f"two {fmt} layers, 320x192, 41 frames", model, *flags, num_frames=41, **clip)
    model = random_checkpoint(
        "wan-vae", replace(TWO_LAYERS, hidden_size=64, intermediate_size=64), Format.DENSE, WAN_VAE
    )
    measure("the full VAE, 320x192, 9 frames", model, num_frames=9, **clip)
    measure("tiny-world", Path("tiny-world"), num_frames=17)


def at_load() -> None:
    """Under the budget, blocks stream, as most of a whole Nano's would."""
    image = {"num_frames": 1, "height": 64, "width": 64, "num_inference_steps": 1}
    dense, stored = (random_checkpoint("two-layers", TWO_LAYERS, fmt, THIN_VAE) for fmt in (Format.DENSE, Format.FP8))
    measure("two layers, stored FP8", stored, "--max-memory=1.4GB", **image)
    measure("two layers, FP8 at load", dense, "--max-memory=1.4GB", "--quantization=fp8", **image)
    shards = Shards(locate(dense), "transformer")
    start = time.process_time()
    QuantizedAtLoad(shards, linear_places(TWO_LAYERS), Format.FP8_DYNAMIC)
    print(f"quantizing: {(time.process_time() - start) / 2:.1f} CPU seconds a layer")


def meta() -> None:
    for title, (config, fmt, budget) in GPUS.items():
        plan, traced = plan_and_trace(config, fmt, budget)
        print(f"{title}: traced {traced / 1e9:.2f} GB; {plan}", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (nano, length, planner, at_load, meta)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    for name in parser.parse_args().parts:
        parts[name]()

"""What sharing passes gains, and how long an action request waits for a video: python -m benchmarks.serving"""

import argparse
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import torch
from PIL import Image

from benchmarks.random_checkpoint import THIN_VAE, random_checkpoint
from cosmos3 import Cosmos3Engine
from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.source import BUILT_IN, locate
from cosmos3.engine.interface import MediaJob
from cosmos3.engine.loader import Loader
from cosmos3.engine.local import LocalEngine
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.resolve import read_inputs, resolve
from cosmos3.quant.formats import Format
from cosmos3.request.sources import parse_source
from cosmos3.runtime.placement import Placement
from cosmos3.tools.doctor.published import NANO

REQUESTS = 8
# Random weights. At real widths a small request spends its time reading them, which is what sharing a pass saves.
WIDE = replace(
    NANO, hidden_size=2048, intermediate_size=6144, num_hidden_layers=1, num_attention_heads=16, vocab_size=1024
)
NARROW = replace(WIDE, hidden_size=256, intermediate_size=768, num_attention_heads=2, num_key_value_heads=1)


def throughput(name: str, start: Callable[[int], Future[Any]]) -> None:
    """Every request has its own prompt, so the prefix cache helps neither side."""

    def seconds(batches: list[range]) -> tuple[float, float]:
        wall, cpu = time.perf_counter(), time.process_time()
        for batch in batches:
            for future in [start(number) for number in batch]:
                future.result()
        return time.perf_counter() - wall, time.process_time() - cpu

    seconds([range(1)])
    serial = seconds([range(number, number + 1) for number in range(1, 1 + REQUESTS)])
    together = seconds([range(1 + REQUESTS, 1 + 2 * REQUESTS)])
    # On one core the two clocks agree, unless other processes share it. On a GPU only the wall's counts.
    ratios = (
        f"{a:.2f} s / {b:.2f} s = {a / b:.1f}x {clock}"
        for a, b, clock in zip(serial, together, ("wall", "CPU"), strict=True)
    )
    print(f"{name}:", ", ".join(ratios), flush=True)


def steps_waited(model: os.PathLike[str], trials: int = 12) -> list[int]:
    """For each action request, how many steps a long video finished between its arrival and its answer."""
    checkpoint = open_checkpoint(locate(model))
    engine = LocalEngine(Loader(checkpoint, Placement.choose(), guardrails=False))

    def job(frames: list[Any] | None, **fields: Any) -> MediaJob:
        given = parse_source(fields | {"prompt": "A ball rolls.", "seed": 0}, "the benchmark")
        request = resolve(given, "http", checkpoint.profile, "image" if frames else None)
        return MediaJob(*read_inputs(request, checkpoint, Inputs(frames=frames)))

    video = engine.submit(job(None, height=256, width=256, num_frames=49, num_inference_steps=1000))
    action = job([Image.new("RGB", (64, 64))], mode="policy", domain_name="av")

    def step() -> int:
        return video.progress.step if video.progress else 0

    waited = []
    for _ in range(trials):
        resumed_at = step() + 2
        while step() < resumed_at:
            time.sleep(0.01)
        step_at_answer: Future[int] = Future()
        before = step()
        answer = engine.submit(action)
        answer.add_done_callback(lambda _, noted=step_at_answer: noted.set_result(step()))  # type: ignore[misc]
        answer.result()
        waited.append(step_at_answer.result() - before)
    engine.close()
    return waited


def compare(name: str, model: os.PathLike[str] | None, steps: int, tokens: int) -> None:
    image: dict[str, Any] = {"num_frames": 1, "height": 64, "width": 64, "num_inference_steps": steps}
    chat: dict[str, Any] = {"max_tokens": tokens, "logit_bias": {70: 100}}  # The bias keeps it from ending early.
    with Cosmos3Engine.from_pretrained(model, enable_safety_checker=False) as engine:
        throughput(
            f"{name}, 64x64 images of {steps} steps",
            lambda i: engine.generate(f"{i} balls.", output=".png", seed=0, **image),
        )
        throughput(f"{name}, chats of {tokens} tokens", lambda i: engine.chat(f"{i} balls?", **chat))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("wide", BUILT_IN, "wait"))
    only = parser.parse_args().only
    if not torch.cuda.is_available() and hasattr(os, "sched_setaffinity"):
        torch.set_num_threads(1)  # On one core, decoding beside the scheduler gains nothing: only sharing counts.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    if only in (None, "wide"):
        compare("One block of width 2048", random_checkpoint("serving", WIDE, Format.FP8, THIN_VAE), steps=8, tokens=16)
    if only in (None, BUILT_IN):
        compare(BUILT_IN, None, steps=8, tokens=64)
    if only in (None, "wait"):
        waited = steps_waited(random_checkpoint("serving-narrow", NARROW, Format.FP8, THIN_VAE))
        print("Video steps that each 30-step action request waited:", *waited)


if __name__ == "__main__":
    main()

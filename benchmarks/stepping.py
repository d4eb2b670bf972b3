"""A rollout's speed, its time and memory late in an episode, and the cost of a batch of plans."""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cosmos3 import Cosmos3Pipeline
from cosmos3.api.rollout import Rollout
from cosmos3.model.attention.kv_cache import KV
from cosmos3.model.history import CachedFrame, History
from training.scenes import Scene, render


def seconds(*functions: Callable[[], object], repeats: int) -> list[float]:
    """The median of each. They take turns, so that other work on the machine slows them alike."""
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(repeats):
        for own, function in zip(times, functions, strict=True):
            began = time.perf_counter()
            function()
            own.append(time.perf_counter() - began)
    return [statistics.median(own) for own in times]


def memory() -> str:
    gc.collect()
    storages = (item.untyped_storage() for item in gc.get_objects() if type(item) is torch.Tensor)
    tensors = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    return f"{tensors:,} bytes in tensors, {psutil.Process().memory_info().rss / 1e6:.0f} MB resident"


def on_forks(rollout: Rollout, plans: np.ndarray) -> None:
    for plan in plans:
        rollout.fork().step(plan)


class CopyCounter(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
        result = func(*args, **kwargs or {})
        if func.overloadpacket in (torch.ops.aten.copy_, torch.ops.aten.clone, torch.ops.aten.cat):
            self.nbytes += result.nbytes
        return result


def history_copies() -> str:
    """In a chunk of Sim-Bimanual at 640x352 with a full window, counted on one of its blocks."""
    blocks, frame_tokens, prompt_tokens = 36, 224, 32

    def keys(tokens: int) -> KV:
        return KV(*torch.empty(2, tokens, 8, 128, dtype=torch.bfloat16, device="meta"))

    def attend(index: int, frames: int, written: CachedFrame | None = None) -> int:
        [past] = history.seen_from(index).by_block(1, index, 0, written)
        with past.between(keys(prompt_tokens), keys(frames * frame_tokens)) as seen:
            return seen.keys.nbytes + seen.values.nbytes

    history = History(64, 8, prompt_tokens)
    for first in range(0, 80, 2):
        with CopyCounter() as copied:
            attended = 0
            for index in (first, first + 1):  # The clean passes.
                attended += attend(index, 1, frame := CachedFrame(index, None))
                history = replace(history, frames=(*history.frames, frame))
            attended += sum(attend(first + 2, 2) for _ in range(4))
    scale = blocks / 1e9
    return f"attends to {scale * attended:.2f} GB of keys and values, and copies {scale * copied.nbytes:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="tiny-sim", help="one that takes pusht's actions")
    parser.add_argument("--steps", type=int, nargs=2, default=(100, 1000), help="the two to compare; each is a chunk")
    parser.add_argument("--plans", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    print(f"A chunk of Sim-Bimanual {history_copies()}")
    pipe = Cosmos3Pipeline.from_pretrained(args.model, enable_safety_checker=False)
    image = render(Scene("red", "ball", torch.tensor([[32.0, 30.0]])))[0]
    start = partial(pipe.rollout, "Push the red ball.", image=image, domain_name="pusht", image_size=256, seed=0)
    rollout, rng = start(), np.random.default_rng(0)
    chunk, width = rollout.chunk_shape

    def actions(count: int, chunks: int = 1) -> np.ndarray:
        return rng.uniform(-1, 1, (count, 1, width)).repeat(chunks * chunk, 1)

    spent = 0.0
    for step in range(1, args.steps[1] + 1):
        spent += seconds(partial(rollout.step, actions(1)[0]), repeats=1)[0]
        if step in args.steps:
            print(f"After step {step}: {memory()}")
    print(f"{args.steps[1] * chunk / spent:.1f} frames a second on {torch.get_num_threads()} thread(s)")

    young = start()
    young.step(actions(1, args.steps[0])[0])
    early, late = seconds(*(partial(on_forks, each, actions(1)) for each in (young, rollout)), repeats=3 * args.repeats)
    print(f"A step: {early * 1e3:.1f} ms after {args.steps[0]}, and {late / early:.2f}x that after {args.steps[1]}")

    for chunks in (1, 4):
        plans = actions(args.plans, chunks)
        ways = partial(on_forks, rollout), rollout.predict, partial(rollout.predict, only_last=True)
        apart, batch, last = seconds(*(partial(way, plans) for way in ways), repeats=max(args.repeats // chunks, 1))
        print(
            f"{args.plans} plans of {chunks * chunk} rows: {apart * 1e3:.0f} ms on separate forks, "
            f"{batch / apart:.2f}x as a batch, {last / apart:.2f}x with only the last frames"
        )


if __name__ == "__main__":
    main()

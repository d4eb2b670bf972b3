"""Measure tiny-sim through the engine: does it follow actions, keep its look, and stay as fast in a long episode?"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cosmos3 import Cosmos3Pipeline
from training import scenes
from training.checker import read_look, track
from training.evaluate import to_image
from training.sim.episodes import CENTRE, LOOKS, random_actions, random_start
from training.sim.model import ACTIONS

SCORED = 96  # Actions.
# How to steer, from a start. Walls put a shape that has strayed back in its place, so one way never touches them.
STEERING: dict[str, Callable[[Tensor, random.Random], Tensor]] = {
    "mixed, as in training": lambda start, rng: random_actions(SCORED, rng),
    "held keys": lambda start, rng: torch.tensor(
        [[rng.choice((-1.0, 0.0, 1.0)) for _ in "xy"] for _ in range(SCORED // 6)]
    ).repeat_interleave(6, 0),
    "uniform noise": lambda start, rng: torch.tensor([[rng.uniform(-1, 1) for _ in "xy"] for _ in range(SCORED)]),
    "clear of the walls": lambda start, rng: between_points(start, rng),
    "zeros": lambda start, rng: torch.zeros(SCORED, 2),
}


def between_points(start: Tensor, rng: random.Random) -> Tensor:
    points = torch.stack([start, *(CENTRE.lerp(random_start(rng), 0.8) for _ in range(SCORED // 12))])
    return (points.diff(dim=0) / 12 / scenes.PUSH_SPEED).repeat_interleave(12, 0)


def as_video(frames: np.ndarray) -> Tensor:
    return torch.from_numpy(frames).movedim(-1, 1) / 255


def begin(pipe: Cosmos3Pipeline, look: tuple[str, str], start: Tensor, seed: int) -> Any:
    return pipe.rollout(
        "Push the shape.", image=to_image(scenes.render(scenes.Scene(*look, start[None]))[0]), seed=seed
    )


def distances(video: Tensor, look: tuple[str, str], path: Tensor) -> Tensor:
    """For each frame, in pixels."""
    return (track(video) - track(scenes.render(scenes.Scene(*look, path)))).norm(dim=1)


def check_actions(pipe: Cosmos3Pipeline, count: int) -> None:
    for name, steer in STEERING.items():
        rng, errors, still, kept = random.Random(f"evaluation: {name}"), [], [], 0
        for seed in range(count):
            look, start = rng.choice(LOOKS), random_start(rng)
            actions = steer(start, rng)
            path, video = scenes.push(start, actions)[1:], as_video(begin(pipe, look, start, seed).step(actions))
            errors.append(float(distances(video, look, path).mean()))
            still.append(float((path - start).norm(dim=1).mean()))
            kept += read_look(video[-ACTIONS:]) == look
        print(
            f"{name}: {np.mean(errors):.1f} px from the simulator over {SCORED} actions (worst of {count} scenes "
            f"{np.max(errors):.1f}; if nothing moved {np.mean(still):.1f}). Colour and shape kept in {kept}."
        )


def check_prompts(pipe: Cosmos3Pipeline) -> None:
    right = 0
    for seed, (colour, shape) in enumerate(LOOKS):
        frames = pipe.rollout(f"A {colour} {shape}.", seed=seed).step(torch.full((2 * ACTIONS, 2), 0.3))
        right += read_look(as_video(frames)) == (colour, shape)
    print(f"With no image: colour and shape as the prompt says in {right} of {len(LOOKS)}.")


def check_long(pipe: Cosmos3Pipeline, steps: int, seed: int) -> None:
    """A step is one chunk. The two timings alternate, so that a busy machine slows both alike."""
    rng = random.Random(f"evaluation: long {seed}")
    look, start, actions = rng.choice(LOOKS), random_start(rng), random_actions(steps * ACTIONS, rng)
    world, path = begin(pipe, look, start, seed), scenes.push(start, actions)[1:]
    frames, forks = [], {}
    for step, rows in enumerate(actions.split(ACTIONS), 1):
        frames = [*frames[1 - SCORED // ACTIONS :], world.step(rows)]
        if step in (steps // 10, steps):
            video, forks[step] = as_video(np.concatenate(frames)), world.fork()
            error = distances(video, look, path[: step * ACTIONS][-len(video) :]).mean()
            print(f"Step {step}: {error:.1f} px off over the latest {len(video)} frames; {look} is {read_look(video)}.")
    seconds: dict[int, list[float]] = {step: [] for step in forks}
    for rows in actions.split(ACTIONS)[:30]:
        for step, fork in forks.items():
            started = time.perf_counter()
            fork.step(rows)
            seconds[step].append(time.perf_counter() - started)
    for step, times in seconds.items():
        print(f"From step {step}: {ACTIONS / statistics.median(times):.0f} frames a second.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m training.sim.evaluate", description=__doc__)
    parser.add_argument("--model", default="tiny-sim")
    parser.add_argument("--scenes", type=int, default=20, help="for each way of steering")
    parser.add_argument("--long", type=int, default=3, help="how many episodes of 1,000 steps")
    args = parser.parse_args()
    pipe = Cosmos3Pipeline.from_pretrained(args.model, enable_safety_checker=False)
    pipe.set_progress_bar_config(disable=True)
    if args.scenes:
        check_actions(pipe, args.scenes)
        check_prompts(pipe)
    for seed in range(args.long):
        check_long(pipe, 1000, seed)


if __name__ == "__main__":
    main()

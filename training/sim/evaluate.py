"""Measure tiny-sim through the engine: does it follow actions, keep its look, and cost the same in a long episode?"""

import argparse
import random
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from benchmarks.stepping import memory, on_forks, seconds
from cosmos3 import Cosmos3Pipeline
from cosmos3.api.rollout import Rollout, step_together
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


def begin(pipe: Cosmos3Pipeline, look: tuple[str, str], start: Tensor, seed: int) -> Rollout:
    return pipe.rollout(
        "Push the shape.", image=to_image(scenes.render(scenes.Scene(*look, start[None]))[0]), seed=seed
    )


def distances(video: Tensor, look: tuple[str, str], path: Tensor) -> Tensor:
    """For each frame, in pixels."""
    return (track(video) - track(scenes.render(scenes.Scene(*look, path)))).norm(dim=1)


def check_actions(pipe: Cosmos3Pipeline, count: int) -> None:
    for name, steer in STEERING.items():
        rng = random.Random(f"evaluation: {name}")
        looks, starts = [rng.choice(LOOKS) for _ in range(count)], [random_start(rng) for _ in range(count)]
        actions = [steer(start, rng) for start in starts]
        worlds = [begin(pipe, look, start, seed) for seed, (look, start) in enumerate(zip(looks, starts, strict=True))]
        videos = [as_video(frames) for frames in step_together(worlds, actions)]
        paths = torch.stack([scenes.push(start, rows) for start, rows in zip(starts, actions, strict=True)])
        errors = torch.stack([distances(*scene) for scene in zip(videos, looks, paths[:, 1:], strict=True)])
        still = (paths[:, 1:] - paths[:, :1]).norm(dim=2).mean()
        kept = sum(read_look(video[-ACTIONS:]) == look for video, look in zip(videos, looks, strict=True))
        print(
            f"{name}: {errors.mean():.1f} px from the simulator over {SCORED} actions (worst of {count} scenes "
            f"{errors.mean(1).max():.1f}; last frame {errors[:, -1].mean():.1f}; if nothing moved {still:.1f}). "
            f"Colour and shape kept in {kept}."
        )


def check_prompts(pipe: Cosmos3Pipeline, count: int) -> None:
    """Each prompt has a seed of its own, one of the wordings, and one of the letter cases."""
    rng, right = random.Random("evaluation: prompts"), 0
    for seed in range(count):
        colour, shape = LOOKS[seed % len(LOOKS)]
        wording = rng.choice(("A {}.", "Push the {}.", "{}")).format(f"{colour} {shape}")
        prompt = rng.choice((str, str.lower, str.upper, str.title))(wording)
        frames = pipe.rollout(prompt, seed=seed).step(torch.full((2 * ACTIONS, 2), 0.3))
        right += read_look(as_video(frames)) == (colour, shape)
    print(f"With no image: colour and shape as the prompt says in {right} of {count}.")


def check_long(pipe: Cosmos3Pipeline, steps: int) -> None:
    """A step is one chunk."""
    rng, early = random.Random("evaluation: long"), max(steps // 10, 1)
    look, start, actions = rng.choice(LOOKS), random_start(rng), random_actions(steps * ACTIONS, rng)
    world, path = begin(pipe, look, start, seed=0), scenes.push(start, actions)[1:]
    latest: deque[np.ndarray] = deque(maxlen=SCORED // ACTIONS)
    for step, rows in enumerate(actions.split(ACTIONS), 1):
        latest.append(world.step(rows).copy())  # A view would keep a tensor alive, which `memory` would count.
        if step in (early, steps):
            frames = np.concatenate(latest)
            error = float(distances(as_video(frames), look, path[: step * ACTIONS][-len(frames) :]).mean())
            kept = "kept" if read_look(as_video(frames)) == look else "lost"
            print(f"Step {step}: {error:.1f} px over the latest {len(frames)} frames; look {kept}; {memory()}.")
    young = begin(pipe, look, start, seed=0)
    young.step(actions[: early * ACTIONS])
    timed = (partial(on_forks, each, actions[None, :ACTIONS].numpy()) for each in (young, world))
    for step, spent in zip((early, steps), seconds(*timed, repeats=50), strict=True):
        print(f"After step {step}: {spent * 1e3:.0f} ms a step, or {ACTIONS / spent:.0f} frames a second.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m training.sim.evaluate", description=__doc__)
    parser.add_argument("--model", default="tiny-sim")
    parser.add_argument("--scenes", type=int, default=20, help="for each way of steering")
    parser.add_argument("--prompts", type=int, default=100, help="to draw with no image")
    parser.add_argument("--long", type=int, default=1000, help="steps of the long episode; 0 leaves it out")
    args = parser.parse_args()
    pipe = Cosmos3Pipeline.from_pretrained(args.model, enable_safety_checker=False)
    pipe.set_progress_bar_config(disable=True)
    if args.scenes:
        check_actions(pipe, args.scenes)
    if args.prompts:
        check_prompts(pipe, args.prompts)
    if args.long:
        check_long(pipe, args.long)


if __name__ == "__main__":
    main()

"""Measure tiny-world: does it show what unseen prompts say, and do its predictions follow the actions?"""

import argparse
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers.pipelines.cosmos.pipeline_cosmos3_omni import CosmosActionCondition
from PIL import Image
from torch import Tensor

from cosmos3 import Cosmos3Pipeline
from training import scenes
from training.checker import read_clip, track
from training.prompts import held_out_prompts

Generate = Callable[..., Any]  # Takes `prompt`, `seed` and pipeline arguments; returns the pipeline's output.


def load(model: Path | None) -> Generate:
    """None is the default model: tiny-world in FP8."""
    pipe = Cosmos3Pipeline.from_pretrained(model, enable_safety_checker=False)
    pipe.set_progress_bar_config(disable=True)

    def generate(prompt: str, seed: int, action: dict[str, Any] | None = None) -> Any:
        return pipe(prompt, action=CosmosActionCondition(**action) if action else None, seed=seed, output_type="pt")

    return generate


def to_image(frame: Tensor) -> Image.Image:  # [3, height, width] in [0, 1]
    return Image.fromarray((frame * 255).round().byte().permute(1, 2, 0).numpy())


def check_prompts(generate: Generate, count: int) -> None:
    prompts = held_out_prompts()[:count]
    followed = shaped = 0
    for seed, (prompt, wanted) in enumerate(prompts):
        seen = read_clip(generate(prompt, seed).video)
        if seen != wanted:
            print(f"  seed {seed}, {prompt!r}: saw {seen}")
        followed += seen is not None and (seen.colour, seen.motion) == (wanted.colour, wanted.motion)
        shaped += seen == wanted
    print(f"Unseen prompts: colour and motion right in {followed} of {len(prompts)}; the shape too in {shaped}.")


def check_actions(generate: Generate, count: int) -> None:
    """Compare forward and inverse dynamics with the simulator, each beside the guess that nothing moves."""
    rng = random.Random("evaluation")
    run: partial[dict[str, Any]] = partial(dict, chunk_size=scenes.FRAMES - 1, domain_name="pusht", resolution_tier=256)
    rows = []
    for seed in range(count):
        scene = scenes.Scene(rng.choice(list(scenes.COLOURS)), rng.choice(scenes.SHAPES), scenes.random_pushes(rng))
        truth = scenes.render(scene)
        frames, path = [to_image(frame) for frame in truth], track(truth)
        prompt = f"Push the {scene.colour} {scene.shape}."
        video = generate(prompt, seed, run(mode="forward_dynamics", image=frames[0], raw_actions=scene.actions)).video
        actions = generate(prompt, seed, run(mode="inverse_dynamics", video=frames)).action[0]
        errors = [track(video) - path, path[:1] - path, actions - scene.actions, scene.actions]
        rows.append([error.norm(dim=1).mean() for error in errors])
    forward, still, inverse, idle = torch.tensor(rows).T
    print(
        f"Forward dynamics, {count} clips: the shape is {forward.mean():.1f} px from the simulator's on average "
        f"(worst clip {forward.max():.1f}); a shape that stays still is {still.mean():.1f} px off."
    )
    print(f"Inverse dynamics, {count} clips: actions are {inverse.mean():.2f} off; zeros are {idle.mean():.2f} off.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m training.evaluate", description=__doc__)
    parser.add_argument("--model", type=Path, help="default: the built-in model in FP8")
    parser.add_argument("--prompts", type=int, default=100, help="how many unseen prompts to check")
    parser.add_argument("--action-clips", type=int, default=20, help="how many pushed scenes to check")
    args = parser.parse_args()
    generate = load(args.model)
    if args.prompts:
        check_prompts(generate, args.prompts)
    if args.action_clips:
        check_actions(generate, args.action_clips)


if __name__ == "__main__":
    main()

"""Plan in the world model, and act in the true simulator too. Usage: plan_to_goal.py [SCENES] [MODEL]"""

import random
import sys
from pathlib import Path

import numpy as np
import torch

from cosmos3 import Cosmos3Pipeline

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from training.checker import track
from training.scenes import COLOURS, SHAPES, Scene, push, render
from training.sim.episodes import random_start

CANDIDATES, HORIZON, ROUNDS = 16, 4, 8
NEAR, REACHED = 1.5, 4.0  # In pixels: where the planner stops, and what counts as the goal.


def positions(frames: np.ndarray) -> torch.Tensor:
    return track(torch.from_numpy(frames).permute(0, 3, 1, 2) / 255)


scenes = int(sys.argv[1]) if len(sys.argv) > 1 else 20
pipe = Cosmos3Pipeline.from_pretrained(sys.argv[2] if len(sys.argv) > 2 else "tiny-sim")
rng = random.Random("plan to goal")
reached = torch.zeros(2, dtype=torch.int)
for seed in range(scenes):
    colour, shape, start = rng.choice(list(COLOURS)), rng.choice(SHAPES), random_start(rng)
    while ((target := random_start(rng)) - start).norm() < 20:
        pass
    image, wanted = render(Scene(colour, shape, torch.stack([start, target])))
    goal = track(wanted[None])  # The planner sees only pictures, and is not told what an action does.
    rollout = pipe.rollout(f"Push the {colour} {shape}.", image=image, domain_name="pusht", image_size=256, seed=seed)
    taken: list[torch.Tensor] = []
    distance, spread = torch.inf, 1.0
    while distance > NEAR and len(taken) < ROUNDS:
        pushes = spread * torch.tensor([[rng.uniform(-1, 1) for _ in "xy"] for _ in range(CANDIDATES)])
        plans = pushes[:, None].expand(-1, HORIZON, -1)
        # Each plan runs on a fork of the rollout, and all of them as one batch.
        distances = (positions(rollout.predict(plans, only_last=True)) - goal).norm(dim=1).nan_to_num(torch.inf)
        taken.append(plans[distances.argmin()])
        distance = float((positions(rollout.step(taken[-1])[-1:]) - goal).norm())
        spread = min(distance / 10, 1.0)
    # The simulator only judges: the model was never shown where the shape really went.
    true_distance = float((push(start, torch.cat(taken))[-1] - target).norm())
    reached += torch.tensor([distance, true_distance]) <= REACHED
    print(f"{colour} {shape}: {len(taken)} rounds, {distance:.1f} px off in the model, {true_distance:.1f} px in truth")

print(f"Within {REACHED:g} px of the goal: {reached[0]} of {scenes} in the model, {reached[1]} in the true simulator.")

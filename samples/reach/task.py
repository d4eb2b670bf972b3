"""A task for `cosmos3 evaluate`: bring the shape to its goal on a wall. Three policies try, and `reached` judges.

Each function takes an observation. `scenes.csv` gives the goal as labels, which arrive under "extra".
"""

from typing import Any

import numpy as np

Observation = dict[str, Any]
STRIDE = 16  # In pixels: how far a push of 1 moves the shape in a chunk of four frames.
NEAR = 4


def to_goal(observation: Observation) -> np.ndarray:
    """From the middle of the bright pixels, as (x, y)."""
    ys, xs = np.nonzero(observation["observation/image"].max(-1) > 140)
    position = np.array([xs.mean(), ys.mean()]) + 0.5 if len(xs) else np.zeros(2)
    return np.array([observation["extra"]["goal_x"], observation["extra"]["goal_y"]]) - position


def reached(observation: Observation) -> bool:
    return bool(np.linalg.norm(to_goal(observation)) <= NEAR)


def good(observation: Observation) -> np.ndarray:
    """One row, which is held for the chunk."""
    return np.clip(to_goal(observation) / STRIDE, -1, 1)


def middling(observation: Observation) -> np.ndarray:
    """The same aim, with an unsteady hand."""
    return np.clip(good(observation) + 0.7 * random(observation), -1, 1)


def random(observation: Observation) -> np.ndarray:
    return np.random.default_rng(observation["seed"]).uniform(-1, 1, 2)

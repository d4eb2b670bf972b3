"""The simulator: one coloured shape in a dark room, moved by gravity, by its own speed or by actions."""

import math
import random
from dataclasses import dataclass

import torch
from torch import Tensor

SIZE, FRAMES, FPS = 64, 17, 12
FLOOR = 60  # The first row of the floor.
PUSH_SPEED = 4.0  # Pixels per frame under an action of 1.
WALL_COLOUR, FLOOR_COLOUR = (24, 28, 44), (72, 76, 88)
COLOURS = {
    "red": (230, 45, 45),
    "orange": (245, 140, 25),
    "yellow": (240, 230, 50),
    "green": (50, 200, 70),
    "cyan": (50, 220, 230),
    "blue": (50, 95, 245),
    "purple": (175, 65, 225),
    "white": (240, 240, 240),
}
SHAPES = ("ball", "square", "triangle")
MOTIONS = ("left", "right", "up", "down", "bounce")
RADIUS = 10.0
LOWEST, HIGHEST = (RADIUS + 1, RADIUS + 1), (SIZE - RADIUS - 1, FLOOR - RADIUS)  # Bounds of a centre's (x, y).


@dataclass(frozen=True)
class Scene:
    colour: str
    shape: str
    path: Tensor  # [frames, 2] centre (x, y) in pixels, y downwards

    @property
    def actions(self) -> Tensor:  # [frames - 1, 2]
        """The pushes that reproduce this path."""
        return self.path.diff(dim=0) / PUSH_SPEED


def push(start: Tensor, actions: Tensor) -> Tensor:  # [2], [steps, 2] -> [steps + 1, 2]
    """The path of a shape that each action moves for one frame. Walls stop it."""
    path = [start]
    for action in actions:
        path.append((path[-1] + PUSH_SPEED * action).clamp(torch.tensor(LOWEST), torch.tensor(HIGHEST)))
    return torch.stack(path)


def random_pushes(rng: random.Random) -> Tensor:  # [FRAMES, 2]
    """A path of one to three straight legs between random points of the room."""
    turns = [0, *sorted(rng.sample(range(4, FRAMES - 4), rng.randrange(3))), FRAMES - 1]
    points = torch.tensor([[rng.uniform(low, high) for low, high in zip(LOWEST, HIGHEST, strict=True)] for _ in turns])
    legs = []
    for move, begin, end in zip(points.diff(dim=0), turns, turns[1:], strict=False):
        legs.append((move / (end - begin) / PUSH_SPEED).clamp(-1, 1).expand(end - begin, 2))
    return push(points[0], torch.cat(legs))


def random_path(motion: str, rng: random.Random) -> Tensor:  # [FRAMES, 2]
    time = torch.linspace(0, 1, FRAMES)
    (left, top), (right, bottom) = LOWEST, HIGHEST
    x = torch.full_like(time, rng.uniform(left + 3, right - 3))
    y = torch.full_like(time, rng.uniform(top + 3, bottom))
    near, far = rng.uniform(0, 7), rng.uniform(0, 7)
    if motion == "left":
        x = right - near - (right - left - near - far) * time
    elif motion == "right":
        x = left + near + (right - left - near - far) * time
    elif motion == "up":
        y = bottom - near - (bottom - top - near - far) * time
    elif motion == "down":
        y = top + near + (bottom - top - near) * time**2
    elif motion == "bounce":
        # An elastic bounce is the fall mirrored about the moment of impact.
        impact = 0.55
        y = top + near + (bottom - top - near) * (1 - (time / impact - 1).abs()) ** 2
    else:
        raise ValueError(f"Unknown motion {motion!r}; choose one of {MOTIONS}.")
    return torch.stack([x, y], dim=1)


def signed_distance(shape: str, x: Tensor, y: Tensor) -> Tensor:
    """Pixels from the outline of a shape centred on the origin; negative inside."""
    if shape == "ball":
        return torch.hypot(x, y) - RADIUS
    if shape == "square":
        return torch.maximum(x.abs(), y.abs()) - 0.95 * RADIUS
    if shape == "triangle":
        return torch.maximum(y - 0.9 * RADIUS, (2 * x.abs() - y - 1.3 * RADIUS) / math.sqrt(5))
    raise ValueError(f"Unknown shape {shape!r}; choose one of {SHAPES}.")


def coverage(shape: str, path: Tensor) -> Tensor:  # [frames, SIZE, SIZE] in [0, 1]
    grid = torch.arange(SIZE) + 0.5
    x, y = grid - path[:, 0, None, None], grid[:, None] - path[:, 1, None, None]
    return (0.5 - signed_distance(shape, x, y) / 1.5).clamp(0, 1)


def empty_room() -> Tensor:  # [3, SIZE, SIZE] in [0, 1]
    rows = torch.tensor([WALL_COLOUR] * FLOOR + [FLOOR_COLOUR] * (SIZE - FLOOR)) / 255
    return rows.T[:, :, None].expand(3, SIZE, SIZE)


def render(scene: Scene) -> Tensor:  # [frames, 3, SIZE, SIZE] in [0, 1]
    paint = torch.tensor(COLOURS[scene.colour])[:, None, None] / 255
    return torch.lerp(empty_room(), paint, coverage(scene.shape, scene.path)[:, None])

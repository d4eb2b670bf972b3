"""Long episodes of a shape that is steered as people and planners steer it, encoded once."""

import itertools
import random
from pathlib import Path
from typing import NamedTuple

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from training import scenes
from training.loop import save
from training.vae import encode, encode_on_canvas, to_pixels

LOOKS = list(itertools.product(scenes.COLOURS, scenes.SHAPES))
CENTRE = (torch.tensor(scenes.LOWEST) + torch.tensor(scenes.HIGHEST)) / 2
STEPS = 64
IDLE_EVERY = 25  # One episode in so many has no actions at all.


class Episodes(NamedTuple):
    """Each path is filmed twice, with two looks: a look is a colour and a shape."""

    latents: Tensor  # [paths, 2, frames, CHANNELS, height, width]
    padded: Tensor  # [paths, 2, CHANNELS, height, width]: frame 0 again, encoded on a canvas as a given image is
    actions: Tensor  # [paths, STEPS, 2]
    centred: Tensor  # [LOOKS, CHANNELS, height, width]: frame 0 when there is no image


def random_start(rng: random.Random) -> Tensor:  # [2]
    return torch.tensor([rng.uniform(low, high) for low, high in zip(scenes.LOWEST, scenes.HIGHEST, strict=True)])


def random_actions(count: int, rng: random.Random) -> Tensor:  # [count, 2] in [-1, 1]
    """Stretches of held keys, taps, stops, a held stick, a trembling stick and pure noise. Many end at a wall."""

    def keys() -> list[float]:
        return [rng.choice((-1.0, 0.0, 1.0)) for _ in "xy"]

    def stick() -> list[float]:
        return [rng.uniform(-1, 1) for _ in "xy"]

    rows: list[list[float]] = []
    while len(rows) < count:
        length = rng.choice((1, 2, 3, 4, 4, 5, 6, 8, 8, 12, 16))
        held = stick()
        stretches = (
            [keys()] * length,
            [keys() for _ in range(length)],
            [[0.0, 0.0]] * length,
            [held] * length,
            [[value / 3 for value in held]] * length,
            [[rng.gauss(value, 0.3) for value in held] for _ in range(length)],
            [stick() for _ in range(length)],
        )
        rows += rng.choices(stretches, (28, 5, 10, 25, 7, 12, 13))[0]
    return torch.tensor(rows[:count]).clamp(-1, 1)


def normalized(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:  # [clips, CHANNELS, frames, ...] -> frames first
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (vae.config.latents_mean, vae.config.latents_std))
    return (latents.transpose(1, 2) - mean) / std


@torch.no_grad()
def simulate(vae: AutoencoderKLWan, paths: int, rng: random.Random) -> Episodes:
    rows = []
    for index in range(paths):
        actions = random_actions(STEPS, rng) * (index % IDLE_EVERY > 0)
        path = scenes.push(CENTRE if rng.random() < 0.1 else random_start(rng), actions)
        pixels = torch.stack([to_pixels(scenes.Scene(*look, path)) for look in rng.sample(LOOKS, 2)])
        padded = normalized(vae, encode_on_canvas(vae, pixels[:, :, :5]))[:, 0]
        rows.append((normalized(vae, encode(vae, pixels)), padded, actions))
    centred = torch.stack([to_pixels(scenes.Scene(*look, CENTRE.expand(5, 2))) for look in LOOKS])
    latents, padded, actions = map(torch.stack, zip(*rows, strict=True))
    return Episodes(latents, padded, actions, normalized(vae, encode(vae, centred))[:, 0])


def load_episodes(vae: AutoencoderKLWan, paths: int, seed: int, file: Path) -> Episodes:
    """Read them from `file`, making it first if need be."""
    if not file.exists():
        save(tuple(simulate(vae, paths, random.Random(seed))), file)
    return Episodes(*torch.load(file))

"""Simulated clips, encoded once so that the transformer's steps never run the VAE."""

import random
from pathlib import Path
from typing import NamedTuple

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from training import scenes
from training.loop import save
from training.prompts import TRAINING_LABELS
from training.vae import encode, encode_on_canvas, to_pixels

# Nearly all variance lies in the few cells under the shape. At unit variance, noise would almost never hide it.
LATENT_SCALE = 0.6


class Clips(NamedTuple):
    """Row i holds clips of TRAINING_LABELS[i]; the pushed ones take only its colour and shape."""

    latents: Tensor  # [labels, clips, CHANNELS, frames, height, width]
    actions: Tensor  # [labels, clips, steps, 2]


class Dataset(NamedTuple):
    described: Clips
    pushed: Clips
    mean: Tensor  # [CHANNELS]; the clips' latents are already normalized by these two
    std: Tensor


@torch.no_grad()
def simulate(vae: AutoencoderKLWan, count: int, pushed: bool, rng: random.Random) -> Clips:
    latents, actions = [], []
    for label in TRAINING_LABELS:
        paths = [scenes.random_pushes(rng) if pushed else scenes.random_path(label.motion, rng) for _ in range(count)]
        clips = [scenes.Scene(label.colour, label.shape, path) for path in paths]
        batches = torch.stack([to_pixels(clip) for clip in clips]).split(4)
        latents.append(torch.cat([(encode_on_canvas if pushed else encode)(vae, batch) for batch in batches]))
        actions.append(torch.stack([clip.actions for clip in clips]))
    return Clips(torch.stack(latents), torch.stack(actions))


def load_dataset(vae: AutoencoderKLWan, clips_per_label: int, seed: int, file: Path) -> Dataset:
    """Read the encoded clips from `file`, making it first if need be."""
    if not file.exists():
        rng = random.Random(seed)
        save([tuple(simulate(vae, clips_per_label, pushed, rng)) for pushed in (False, True)], file)
    described, pushed = (Clips(*tensors) for tensors in torch.load(file))
    values = described.latents.movedim(2, 0).flatten(1)
    # One scale for all channels keeps those that carry little from being blown up to look important.
    mean = values.mean(1).bfloat16().float()
    std = (values.var(1).mean().sqrt() / LATENT_SCALE).bfloat16().float().expand_as(mean)
    for clips in (described, pushed):
        clips.latents.sub_(mean.view(-1, 1, 1, 1)).div_(std.view(-1, 1, 1, 1))
    return Dataset(described, pushed, mean, std)

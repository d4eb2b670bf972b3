"""Rotary embeddings over three axes: time, height and width."""

from typing import NamedTuple

import torch
from torch import Tensor

from cosmos3.model.config import ModelConfig


class Rope(NamedTuple):
    cos: Tensor  # [tokens, head_dim // 2] float32
    sin: Tensor

    def of(self, rows: slice) -> "Rope":
        return Rope(self.cos[rows], self.sin[rows])


def rope_at(positions: Tensor, config: ModelConfig) -> Rope:
    """For `positions` `[tokens, 3]` float32. Frequencies take turns among the axes; time gets those left over."""
    index = torch.arange(config.head_dim // 2)
    # Computed on the host in float32, as in training: at position 15,000 the last bit of a frequency shows.
    frequencies = 1.0 / config.rope_theta ** (2 * index.float() / config.head_dim)
    axis = torch.where(index < 3 * torch.tensor(config.rope_axes_dim)[index % 3], index % 3, 0)
    angles = positions[:, axis.to(positions.device)] * frequencies.to(positions.device)
    return Rope(angles.cos(), angles.sin())

"""Rotary embeddings over three axes: time, height and width."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from cosmos3.model.config import ModelConfig
from cosmos3.model.upload import upload


class Rope(NamedTuple):
    cos: Tensor  # [tokens, head_dim // 2] float32
    sin: Tensor

    def of(self, rows: slice) -> "Rope":
        return Rope(self.cos[rows], self.sin[rows])


def rope_at(positions: Tensor, config: ModelConfig) -> Rope:
    """For `positions` `[tokens, 3]` float32."""
    axes, frequencies = _channels(config, positions.device)
    angles = positions.index_select(1, axes) * frequencies
    return Rope(angles.cos(), angles.sin())


@functools.lru_cache(16)
def _channels(config: ModelConfig, device: torch.device) -> tuple[Tensor, Tensor]:
    """The axis and the frequency of each. Frequencies take turns among the axes; time gets those left over."""
    # Computed on the host in float32, as in training: at position 15,000 the last bit of a frequency shows.
    with torch.device("cpu"):
        index = torch.arange(config.head_dim // 2)
        frequencies = 1.0 / config.rope_theta ** (2 * index.float() / config.head_dim)
        axes = torch.where(index < 3 * torch.tensor(config.rope_axes_dim)[index % 3], index % 3, 0)
    return upload(axes, device), upload(frequencies, device)

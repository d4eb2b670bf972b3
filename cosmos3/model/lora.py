"""Low-rank adapters (Hu et al., 2021). They are kept beside the weights, so both paths of a linear get them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from cosmos3.model.heads import Heads


class Adapter(NamedTuple):
    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank], already scaled

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(F.linear(x, self.down), self.up)


# By group and then by linear, as in `ModelConfig.linear_shapes`. Groups without an adapter are left out.
BlockLora = Mapping[str, Mapping[str, Adapter]]


@dataclass(frozen=True, eq=False)
class Lora:
    reasoner: Sequence[BlockLora]
    generator: Sequence[BlockLora]
    heads: Heads | None  # They are small and dense, so an adapter that touches them brings a merged copy.

"""The ranks as a grid, with an axis for each way of sharing a clip."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from cosmos3.parallel.group import Group
from cosmos3.parallel.layout import AXES, Layout


@dataclass(frozen=True)
class Mesh:
    """For each axis, the ranks that differ from this one along that axis alone."""

    guidance: Group
    pipeline: Group
    sequence: Group
    tensor: Group

    @classmethod
    def of(cls, layout: Layout, backend: str) -> Mesh:
        """Every rank must make the same call."""
        return cls(**{axis: Group.among(teams(layout, axis), backend, layout.timeout) for axis in AXES})


def teams(layout: Layout, axis: str) -> list[list[int]]:
    grid = torch.arange(layout.ranks).view(*layout.degrees.values())
    return grid.movedim(AXES.index(axis), -1).flatten(0, -2).tolist()

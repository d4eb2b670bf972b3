"""Collectives among some ranks, and the grid of such groups.

Each collective either completes, or raises `GenerationError` within the group's timeout.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cosmos3.errors import GenerationError
from cosmos3.parallel.layout import AXES, Layout


@dataclass(frozen=True)
class Group:
    """Ranks count from 0 within the group. By default it is this process alone, and moves nothing."""

    rank: int = 0
    size: int = 1
    handle: Any = None

    @classmethod
    def among(cls, teams: Sequence[Sequence[int]], backend: str, timeout: int) -> Group:
        """Divide the world into `teams`, and return this rank's. Every rank must make the same call."""
        if len(teams[0]) == 1:
            return cls()
        lists, limit = [list(team) for team in teams], timedelta(seconds=timeout)
        handle, _ = or_lost(dist.new_subgroups_by_enumeration, lists, timeout=limit, backend=backend)
        return cls(handle.rank(), handle.size(), handle)

    def broadcast(self, x: Tensor, source: int) -> Tensor:
        """Overwrite the contiguous `x` with that of `source`."""
        if x.numel():  # As bytes, since backends know only some dtypes.
            self._call(dist.broadcast, x.as_strided([x.numel()], [1]).view(torch.uint8), group_src=source)
        return x

    def sum(self, x: Tensor) -> Tensor:
        self._call(dist.all_reduce, x := x.contiguous())
        return x

    def max(self, x: Tensor) -> Tensor:
        self._call(dist.all_reduce, x := x.contiguous(), dist.ReduceOp.MAX)
        return x

    def exchange(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """All to all: the next `sent[i]` rows of `x` go to rank i, and `received[i]` rows come from it."""
        if self.size == 1:
            return x
        out = x.new_empty(sum(received), *x.shape[1:])
        self._call(dist.all_to_all_single, out, x.contiguous(), list(received), list(sent))
        return out

    def send(self, x: Tensor, to: int) -> None:
        self._call(dist.send, x, group_dst=to)

    def receive(self, into: Tensor, source: int) -> None:
        self._call(dist.recv, into, group_src=source)

    def announce(self, value: Any = None) -> Any:
        """Rank 0's `value`, on every rank."""
        self._call(dist.broadcast_object_list, box := [value], group_src=0)
        return box[0]

    def collect(self, value: Any) -> list[Any]:
        """Every rank's `value`, on every rank."""
        self._call(dist.all_gather_object, values := [value] * self.size, value)
        return values

    def _call(self, collective: Callable[..., Any], *args: Any, **options: Any) -> None:
        if self.size > 1:
            or_lost(collective, *args, group=self.handle, **options)


def or_lost(call: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Backends report a closed connection or a timeout as one of several `RuntimeError`s."""
    try:
        return call(*args, **options)
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:200]
        raise GenerationError(
            f"Another rank has died or did not answer in time ({reason}). See its output, and start all ranks again; "
            "if it was only slow, raise the timeout in parallel."
        ) from error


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

"""Guidance parallelism: each rank evaluates whole branches, and only their velocities travel."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cosmos3.model.generator import Branch
from cosmos3.parallel.group import Group

Evaluate = Callable[[Sequence[Branch]], list[list[Tensor]]]


def deal_branches(
    group: Group,
    evaluate: Callable[[Sequence[Sequence[Branch]]], list[list[Tensor]]],
    paired: Sequence[Sequence[Branch]],
) -> list[list[Tensor]]:
    """Branches are dealt out in turn, paired ones together. Every rank returns the velocities of all."""
    own = iter(evaluate(paired[group.rank :: group.size]))
    velocities = []
    for index, branches in enumerate(paired):
        owner = index % group.size
        for branch in branches:
            parts = next(own) if owner == group.rank else [torch.empty_like(s.latents).float() for s in branch.streams]
            velocities.append([group.broadcast(part.contiguous(), owner) for part in parts])
    return velocities

"""How a chunk begins: the noise that it starts from, and a solver for each of its streams."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.model.streams import Stream
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.noise import add_noise
from cosmos3.pipelines.stochastic import solver_of
from cosmos3.request.schema import Request


class StepSolver(Protocol):
    @property
    def timesteps(self) -> Tensor: ...

    def sigma(self, index: int) -> float: ...

    def advance(self, latents: Tensor, velocity: Tensor, index: int) -> Tensor: ...


# The last argument is the chunk's index.
Sampler = Callable[
    [Checkpoint, Request, Inputs, torch.Generator, Sequence[Stream], int], tuple[list[Stream], Sequence[StepSolver]]
]


def begin_solvers(
    checkpoint: Checkpoint,
    request: Request,
    inputs: Inputs,
    generator: torch.Generator,
    streams: Sequence[Stream],
    chunk: int,
) -> tuple[list[Stream], Sequence[StepSolver]]:
    noisy = add_noise(streams, request, inputs, generator, chunk)
    return noisy, [solver_of(request)(checkpoint, request, generator, inputs.scheduler) for _ in streams]

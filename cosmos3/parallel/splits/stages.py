"""Pipeline stages: each rank holds consecutive blocks, and hands the hidden states on to the next."""

from collections.abc import Callable, Sequence

from torch import Tensor

from cosmos3.model.generator import Branch
from cosmos3.parallel.group import Group
from cosmos3.parallel.splits.guidance import Evaluate


def run_stage(group: Group, run_blocks: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Only the last stage returns the tower's output."""
    if group.rank > 0:
        group.receive(x, group.rank - 1)
    x = run_blocks(x)
    if group.rank < group.size - 1:
        group.send(x, group.rank + 1)
    return x


def feed_stages(group: Group, evaluate: Evaluate, paired: Sequence[Sequence[Branch]]) -> list[list[Tensor]]:
    """Branches or pairs enter one by one, so that a stage starts on the next while later stages work on this one."""
    if group.size == 1:
        return evaluate([branch for branches in paired for branch in branches])
    velocities = [parts for branches in paired for parts in evaluate(branches)]
    return [[group.broadcast(part.contiguous(), group.size - 1) for part in parts] for parts in velocities]

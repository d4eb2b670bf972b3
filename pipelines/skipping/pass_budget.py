"""`pass_budget`: computing a fixed set of steps, and steering the others by the predicted clean latents."""

import math
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from cosmos3.errors import InputError
from cosmos3.pipelines.skipping.rule import SkipRule, Step
from cosmos3.request.schema import Request


def computed_steps(request: Request, passes: Sequence[int]) -> frozenset[int]:
    """The most steps that the budget pays for, evenly spread. `passes` holds what each step of a chunk costs."""
    last, allowed = len(passes) - 1, request.pass_budget * sum(passes) + 1e-9
    for count in range(len(passes), min(len(passes), 2) - 1, -1):
        steps = frozenset(round(last * i / max(count - 1, 1)) for i in range(count))
        if (cost := sum(passes[step] for step in steps)) <= allowed:
            return steps
    least = math.ceil(100 * cost / sum(passes)) / 100
    raise InputError(
        f"{request.name}: pass_budget is {request.pass_budget}, which allows {int(allowed)} of {sum(passes)} passes, "
        f"but the first and the last step need {cost}. Give at least {least}, or more steps."
    )


class PassBudget(SkipRule):
    def __init__(self, steps: frozenset[int]) -> None:
        self.steps = steps
        self._clean: deque[tuple[float, list[Tensor]]] = deque(maxlen=3)

    def computes(self, step: Step) -> bool:
        return step.index in self.steps

    def remember(self, step: Step, velocities: Sequence[Tensor]) -> None:
        pairs = zip(step.streams, velocities, strict=True)
        self._clean.append((step.sigma, [stream.latents - step.sigma * v for stream, v in pairs]))

    def predict(self, step: Step) -> list[Tensor]:
        pairs = zip(step.streams, self._clean[-1][1], strict=True)
        return [torch.sub(stream.latents, clean) / step.sigma for stream, clean in pairs]

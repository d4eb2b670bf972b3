"""`pass_budget`: computing a fixed set of steps, and steering the others towards the predicted clean latents."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from cosmos3.errors import InputError
from cosmos3.pipelines.guidance import Guidance
from cosmos3.pipelines.skipping.rule import SkipRule, Step
from cosmos3.request.schema import Request


def computed_steps(request: Request, guidance: Sequence[Guidance]) -> frozenset[int]:
    """As many steps of a chunk as the budget pays for. `guidance` holds that of each step."""
    last, total = len(guidance) - 1, sum(each.passes for each in guidance)
    # The estimate jumps where guidance starts or stops, so nothing predicts those steps.
    required = {0, last, *(step for step in range(1, last) if guidance[step] != guidance[step - 1])}

    def spread(gaps: int) -> frozenset[int]:
        # Lengths differ by one at most, and the short ones lie at the ends: lengths that alternate upset the solver.
        short, longer = divmod(last, gaps)
        late = (gaps - longer) // 2 if short > 1 else 0  # Until the first skip a run is exact, so put that off.
        lengths = [short] * (gaps - longer - late) + [short + 1] * longer + [short] * late
        return frozenset(required | set(accumulate(lengths)))

    def cost(gaps: int) -> int:
        return sum(guidance[step].passes for step in spread(gaps))

    allowed = math.floor(round(request.pass_budget * total, 6))
    if not (gaps := bisect_right(range(1, last + 2), allowed, key=cost)):
        raise InputError(
            f"{request.name}: pass_budget is {request.pass_budget}, which allows {allowed} of {total} passes, but "
            f"{cost(1)} cannot be skipped. Give at least {math.ceil(100 * cost(1) / total) / 100}, or more steps."
        )
    return spread(gaps)


class _Estimate(NamedTuple):
    """Of one stream's clean latents."""

    clean: Tensor
    slope: Tensor | None = None  # Per unit of sigma, since the estimate before.
    trust: Tensor | None = None  # In [0, 1]: how much of the slope before that went on.

    def followed_by(self, clean: Tensor, distance: float) -> "_Estimate":
        slope = (clean - self.clean) / distance
        if self.slope is None:
            return _Estimate(clean, slope)
        fit = (slope * self.slope).sum() / self.slope.square().sum().clamp(min=1e-12)
        return _Estimate(clean, slope, fit.clamp(0, 1))

    def after(self, distance: float) -> Tensor:
        if self.slope is None or self.trust is None:
            return self.clean
        return self.clean + self.trust * distance * self.slope


class PassBudget(SkipRule):
    """A computed step estimates the clean latents, which move far less than the velocity does.

    A skipped step continues that estimate along its line, as far as the line has lately held. Following it in full
    overshoots under strong guidance.
    """

    def __init__(self, steps: frozenset[int]) -> None:
        self.steps = steps
        self._estimates: list[_Estimate] = []
        self._sigma = math.nan
        self._guidance: Guidance | None = None

    def computes(self, step: Step) -> bool:
        return step.index in self.steps

    def remember(self, step: Step, velocities: Sequence[Tensor]) -> None:
        cleans = [stream.latents - step.sigma * v for stream, v in zip(step.streams, velocities, strict=True)]
        if step.guidance == self._guidance and (distance := step.sigma - self._sigma):
            self._estimates = [old.followed_by(new, distance) for old, new in zip(self._estimates, cleans, strict=True)]
        else:
            self._estimates = [_Estimate(clean) for clean in cleans]
        self._sigma, self._guidance = step.sigma, step.guidance

    def predict(self, step: Step) -> list[Tensor]:
        pairs = zip(step.streams, self._estimates, strict=True)
        return [(stream.latents - estimate.after(step.sigma - self._sigma)) / step.sigma for stream, estimate in pairs]

"""`pass_budget` and `sea_cache` predict some steps in place of computing them. They are lossy, and so opt-in.

A skipped step shows as `cached` in the `precision_trace`. A budget works in every mode, and its schedule is fixed
beforehand, so a dry run shows it and counts `run.passes`. For `sea_cache` that count is `null` until it has run. Only
`sea_cache` has published results on NVIDIA's weights.
"""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.errors import InputError
from cosmos3.model.heads import Heads
from cosmos3.model.streams import Stream
from cosmos3.pipelines.guidance import Guidance, guidance_by_step
from cosmos3.request.schema import Request, SpeedPart

MAX_SKIPS_IN_A_ROW = 2  # Under `sea_cache`.
SPECTRUM_EXPONENT = 3  # The power of a clean video falls with this power of the frequency.
TINY = 1e-16
SKIPPED = "cached"  # In a precision trace.


@dataclass(frozen=True)
class StepView:
    """What a rule may look at."""

    index: int  # In its chunk.
    sigma: float
    timestep: float
    streams: Sequence[Stream]
    guidance: Guidance


class SkipRule:
    """A rule serves one chunk of one request. This one skips nothing.

    The loop asks `computes`, again if a pass fails, and then calls either `remember` or `predict` once.
    """

    def computes(self, step: StepView) -> bool:
        return True

    def remember(self, step: StepView, velocities: Sequence[Tensor]) -> None:
        """Take note of a computed step's guided velocities, one for each stream."""

    def predict(self, step: StepView) -> list[Tensor]:
        """The velocities of a step that is not computed."""
        raise NotImplementedError


def computed_steps(speed: SpeedPart, guidance: Sequence[Guidance]) -> frozenset[int]:
    """As many steps of a chunk as the budget pays for. `guidance` holds that of each step."""
    last = len(guidance) - 1
    total = sum(each.passes for each in guidance)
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

    allowed = math.floor(round(speed.pass_budget * total, 6))
    gaps = bisect_right(range(1, last + 2), allowed, key=cost)
    if not gaps:
        raise InputError(
            f"{speed.name}: pass_budget is {speed.pass_budget}, which allows {allowed} of {total} passes, but "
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
    """`pass_budget`. A computed step estimates the clean latents, which move far less than the velocity does.

    A skipped step continues that estimate along its line, as far as the line has lately held. Following it in full
    overshoots under strong guidance.
    """

    def __init__(self, steps: frozenset[int]) -> None:
        self.steps = steps
        self._estimates: list[_Estimate] = []
        self._sigma = math.nan
        self._guidance: Guidance | None = None

    def computes(self, step: StepView) -> bool:
        return step.index in self.steps

    def remember(self, step: StepView, velocities: Sequence[Tensor]) -> None:
        cleans = [stream.latents - step.sigma * v for stream, v in zip(step.streams, velocities, strict=True)]
        if step.guidance == self._guidance and (distance := step.sigma - self._sigma):
            self._estimates = [old.followed_by(new, distance) for old, new in zip(self._estimates, cleans, strict=True)]
        else:
            self._estimates = [_Estimate(clean) for clean in cleans]
        self._sigma, self._guidance = step.sigma, step.guidance

    def predict(self, step: StepView) -> list[Tensor]:
        pairs = zip(step.streams, self._estimates, strict=True)
        return [(stream.latents - estimate.after(step.sigma - self._sigma)) / step.sigma for stream, estimate in pairs]


class SeaCache(SkipRule):
    """`sea_cache`: SeaCache (arXiv 2602.18993), as diffusers runs it.

    It skips until the video's filtered latents have changed by `threshold`, and extends the blocks' residual linearly.
    The output heads and guidance are linear, so the residual is kept after both, where it is only as large as the
    latents. `bypass` gives a stream's velocity at a timestep without the blocks.
    """

    def __init__(self, threshold: float, num_steps: int, bypass: Callable[[Stream, float], Tensor]) -> None:
        self.threshold, self.num_steps, self.bypass = threshold, num_steps, bypass
        self._residuals: deque[tuple[int, list[Tensor]]] = deque(maxlen=2)
        self._guidance: Guidance | None = None
        self._filtered: tuple[int, Tensor] | None = None  # Of the last step that was seen.
        self._change = 0.0  # Since the last computed step.

    def computes(self, step: StepView) -> bool:
        self._measure(step)
        if step.guidance != self._guidance or step.index == self.num_steps - 1:
            return True
        return step.index - self._residuals[-1][0] > MAX_SKIPS_IN_A_ROW or not self._change < self.threshold

    def remember(self, step: StepView, velocities: Sequence[Tensor]) -> None:
        if step.guidance != self._guidance:
            self._residuals.clear()  # Velocities jump where guidance starts or stops.
        pairs = zip(step.streams, velocities, strict=True)
        self._residuals.append((step.index, [v - self.bypass(stream, step.timestep) for stream, v in pairs]))
        self._guidance, self._change = step.guidance, 0.0

    def predict(self, step: StepView) -> list[Tensor]:
        (earlier_index, earlier), (last_index, last) = self._residuals[0], self._residuals[-1]
        reach = (step.index - last_index) / max(last_index - earlier_index, 1)
        each = zip(step.streams, earlier, last, strict=True)
        return [self.bypass(stream, step.timestep) + new + reach * (new - old) for stream, old, new in each]

    def _measure(self, step: StepView) -> None:
        filtered = _keep_signal(step.streams[0].latents, step.sigma)
        if self._filtered is not None and self._filtered[0] != step.index:
            before = self._filtered[1]
            self._change += float((filtered - before).abs().mean() / (before.abs().mean() + TINY))
        self._filtered = step.index, filtered


def _keep_signal(latents: Tensor, sigma: float) -> Tensor:  # [..., time, height, width]
    """A Wiener filter on each axis: it passes the frequencies at which a clean video outweighs the noise."""
    sigma = min(max(sigma, 1e-6), 1 - 1e-6)
    axes = (-3, -2, -1)
    gain = latents.new_ones(())
    for axis in axes:
        frequency = torch.fft.fftfreq(latents.shape[axis], device=latents.device)
        power = 1 / (frequency.abs() ** SPECTRUM_EXPONENT + TINY)
        gain = gain[..., None] * ((1 - sigma) * power / ((1 - sigma) ** 2 * power + sigma**2))
    return torch.fft.ifftn(torch.fft.fftn(latents, dim=axes) * (gain / gain.mean()), dim=axes).real


def skip_rule(speed: SpeedPart, guidance: Sequence[Guidance], heads: Heads) -> SkipRule:
    """For a chunk whose steps have this guidance."""
    if speed.pass_budget < 1:
        return PassBudget(computed_steps(speed, guidance))
    if speed.sea_cache:
        return SeaCache(speed.sea_cache, len(guidance), heads.bypass)
    return SkipRule()


def planned_passes(checkpoint: Checkpoint, request: Request) -> list[int]:
    """The passes of each step of a chunk: 0 if the budget skips it. What a cache will skip is not known beforehand."""
    guidance = guidance_by_step(checkpoint, request)
    steps = computed_steps(request.speed, guidance)
    return [each.passes * (step in steps) for step, each in enumerate(guidance)]

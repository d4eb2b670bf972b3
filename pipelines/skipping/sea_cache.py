"""`sea_cache`: SeaCache (arXiv 2602.18993), as diffusers runs it."""

from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cosmos3.model.streams import Stream
from cosmos3.pipelines.guidance import Guidance
from cosmos3.pipelines.skipping.rule import SkipRule, Step

MAX_SKIPS_IN_A_ROW = 2
SPECTRUM_EXPONENT = 3  # The power of a clean video falls with this power of the frequency.
TINY = 1e-16


class SeaCache(SkipRule):
    """Skips until the video's filtered latents have changed by `threshold`, and extends the blocks' residual linearly.

    The output heads and guidance are linear, so the residual is kept after both, where it is only as large as the
    latents. `bypass` gives a stream's velocity at a timestep without the blocks.
    """

    def __init__(self, threshold: float, num_steps: int, bypass: Callable[[Stream, float], Tensor]) -> None:
        self.threshold, self.num_steps, self.bypass = threshold, num_steps, bypass
        self._residuals: deque[tuple[int, list[Tensor]]] = deque(maxlen=2)
        self._guidance: Guidance | None = None
        self._filtered: tuple[int, Tensor] | None = None  # Of the last step that was seen.
        self._change = 0.0  # Since the last computed step.

    def computes(self, step: Step) -> bool:
        self._measure(step)
        if step.guidance != self._guidance or step.index == self.num_steps - 1:
            return True
        return step.index - self._residuals[-1][0] > MAX_SKIPS_IN_A_ROW or not self._change < self.threshold

    def remember(self, step: Step, velocities: Sequence[Tensor]) -> None:
        if step.guidance != self._guidance:
            self._residuals.clear()  # Velocities jump where guidance starts or stops.
        pairs = zip(step.streams, velocities, strict=True)
        self._residuals.append((step.index, [v - self.bypass(stream, step.timestep) for stream, v in pairs]))
        self._guidance, self._change = step.guidance, 0.0

    def predict(self, step: Step) -> list[Tensor]:
        (earlier_index, earlier), (last_index, last) = self._residuals[0], self._residuals[-1]
        reach = (step.index - last_index) / max(last_index - earlier_index, 1)
        each = zip(step.streams, earlier, last, strict=True)
        return [self.bypass(stream, step.timestep) + new + reach * (new - old) for stream, old, new in each]

    def _measure(self, step: Step) -> None:
        filtered = _keep_signal(step.streams[0].latents, step.sigma)
        if self._filtered is not None and self._filtered[0] != step.index:
            before = self._filtered[1]
            self._change += float((filtered - before).abs().mean() / (before.abs().mean() + TINY))
        self._filtered = step.index, filtered


def _keep_signal(latents: Tensor, sigma: float) -> Tensor:  # [..., time, height, width]
    """A Wiener filter on each axis: it passes the frequencies at which a clean video outweighs the noise."""
    sigma, axes = min(max(sigma, 1e-6), 1 - 1e-6), (-3, -2, -1)
    gain = latents.new_ones(())
    for axis in axes:
        frequency = torch.fft.fftfreq(latents.shape[axis], device=latents.device)
        power = 1 / (frequency.abs() ** SPECTRUM_EXPONENT + TINY)
        gain = gain[..., None] * ((1 - sigma) * power / ((1 - sigma) ** 2 * power + sigma**2))
    return torch.fft.ifftn(torch.fft.fftn(latents, dim=axes) * (gain / gain.mean()), dim=axes).real

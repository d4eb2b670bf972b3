"""`step_cache`: skipping the generator while its output is barely changing."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from cosmos3.pipelines.guidance import Guidance
from cosmos3.pipelines.skipping.rule import SkipRule, Step

MAX_SKIPS_IN_A_ROW = 3
WARM_UP = 0.2  # The share of the steps that is never skipped: they settle the scene, so a small error changes it.


class StepCache(SkipRule):
    """Continues the line through the last two computed velocities, until it has moved by `threshold` of their size."""

    def __init__(self, threshold: float, num_steps: int) -> None:
        self.threshold, self.num_steps = threshold, num_steps
        self._computed: deque[tuple[float, Sequence[Tensor]]] = deque(maxlen=2)
        self._guidance: Guidance | None = None
        self._rate = float("inf")  # Relative change per unit of sigma, in the stream that changes fastest.
        self._skips = 0

    def computes(self, step: Step) -> bool:
        if step.is_protected or not WARM_UP * self.num_steps <= step.index < self.num_steps - 1:
            return True
        if step.guidance != self._guidance or self._skips == MAX_SKIPS_IN_A_ROW:
            return True
        return not self._rate * abs(step.sigma - self._computed[-1][0]) < self.threshold

    def remember(self, step: Step, velocities: Sequence[Tensor]) -> None:
        if step.guidance != self._guidance:
            self._computed.clear()  # Velocities jump where guidance starts or stops.
        self._computed.append((step.sigma, velocities))
        self._guidance, self._skips, self._rate = step.guidance, 0, float("inf")
        earlier_sigma, earlier = self._computed[0]
        if earlier_sigma != step.sigma:
            pairs = zip(earlier, velocities, strict=True)
            changes = torch.stack([(new - old).norm() / new.norm().clamp(min=1e-12) for old, new in pairs])
            self._rate = float(changes.max()) / abs(step.sigma - earlier_sigma)

    def predict(self, step: Step) -> list[Tensor]:
        self._skips += 1
        (earlier_sigma, earlier), (last_sigma, last) = self._computed
        reach = (step.sigma - last_sigma) / (last_sigma - earlier_sigma)
        return [new + reach * (new - old) for old, new in zip(earlier, last, strict=True)]

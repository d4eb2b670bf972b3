"""Skipping the generator while its output is barely changing. Lossy, and so opt-in."""

from collections import deque
from collections.abc import Sequence

from torch import Tensor

MAX_SKIPS_IN_A_ROW = 3
WARM_UP = 0.2  # The share of the steps that is never skipped: they settle the scene, so a small error changes it.


class StepCache:
    """Continues the line through the last two computed velocities, until it has moved by `threshold` of their size."""

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold
        self._computed: deque[tuple[float, Sequence[Tensor]]] = deque(maxlen=2)
        self._rate = float("inf")  # Relative change per unit of sigma, in the stream that changes fastest.
        self._skips = 0

    def predict(self, sigma: float) -> list[Tensor] | None:
        if len(self._computed) < 2 or self._skips == MAX_SKIPS_IN_A_ROW:
            return None
        (earlier_sigma, earlier), (last_sigma, last) = self._computed
        if not self._rate * abs(sigma - last_sigma) < self.threshold:
            return None
        self._skips += 1
        reach = (sigma - last_sigma) / (last_sigma - earlier_sigma)
        return [new + reach * (new - old) for old, new in zip(earlier, last, strict=True)]

    def remember(self, sigma: float, velocities: Sequence[Tensor]) -> None:
        if not self.threshold:
            return
        self._computed.append((sigma, velocities))
        self._skips, self._rate = 0, float("inf")
        earlier_sigma, earlier = self._computed[0]
        if earlier_sigma != sigma:
            changes = (
                (new - old).norm() / new.norm().clamp(min=1e-12) for old, new in zip(earlier, velocities, strict=True)
            )
            self._rate = max(map(float, changes)) / abs(sigma - earlier_sigma)

    def forget(self) -> None:
        self._computed.clear()

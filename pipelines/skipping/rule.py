"""The interface of a rule for skipping the generator."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from cosmos3.model.streams import Stream
from cosmos3.pipelines.guidance import Guidance


@dataclass(frozen=True)
class Step:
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

    def computes(self, step: Step) -> bool:
        return True

    def remember(self, step: Step, velocities: Sequence[Tensor]) -> None:
        """Take note of a computed step's guided velocities, one for each stream."""

    def predict(self, step: Step) -> list[Tensor]:
        """The velocities of a step that is not computed."""
        raise NotImplementedError

"""Telling whether a candidate holds a floor of quality, from as few clips as will do."""

import math
import statistics
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from cosmos3.request.schema import Request
from cosmos3.tools.tune.candidate import Candidate
from cosmos3.tools.tune.measurements import Measurements, Outcome

MARGIN = 1.5  # In standard errors, by which the search's mean must clear the floor.
GROUP = 4  # Clips between two looks at the mean.
# One clip in several changes course and loses 15 dB, so a few that agree prove little: stop early only when far off.
MIN_SPREAD, MIN_TO_PASS, CLEARLY_ABOVE, CLEARLY_BELOW = 3.0, 8, 3.0, 1.0


@dataclass(frozen=True)
class Quality:
    outcomes: Sequence[Outcome]

    @property
    def mean(self) -> float:
        return statistics.fmean(each.psnr for each in self.outcomes)

    @property
    def worst(self) -> float:
        return min(each.psnr for each in self.outcomes)

    @property
    def error(self) -> float:
        """The mean's standard error."""
        return statistics.stdev(each.psnr for each in self.outcomes) / math.sqrt(len(self.outcomes))

    def holds(self, floor: float) -> bool:
        return self.mean - MARGIN * self.error >= floor

    def is_clear(self, floor: float) -> bool:
        """Whether more clips would hardly change the verdict."""
        count = len(self.outcomes)
        distance = (self.mean - floor) / max(self.error, MIN_SPREAD / math.sqrt(count))
        return distance < -CLEARLY_BELOW or (count >= MIN_TO_PASS and distance > CLEARLY_ABOVE)


def assess(measurements: Measurements, candidate: Candidate, clips: Sequence[Request], floor: float) -> Quality:
    outcomes: list[Outcome] = []
    for start in range(0, len(clips), GROUP):
        outcomes += measurements.outcomes(candidate, clips[start : start + GROUP])
        if Quality(outcomes).is_clear(floor):
            break
    return Quality(outcomes)


def split_clips(requests: Sequence[Request], count: int) -> tuple[list[Request], list[Request]]:
    """`count` clips to search on, and as many to judge on. They share no prompt, unless there is only one."""
    scenes: dict[tuple[str, ...], list[Request]] = {}
    for request in requests:
        scenes.setdefault((request.prompt, *request.media_paths.values()), []).append(request)
    if len(groups := list(scenes.values())) == 1:
        clips = _draw(groups, 2 * count)
        return clips[::2], clips[1::2]
    return _draw(groups[::2], count), _draw(groups[1::2], count)


def _draw(scenes: Sequence[Sequence[Request]], count: int) -> list[Request]:
    """From each scene in turn: its samples, and then new seeds."""
    clips = []
    for index in range(count):
        take, position = divmod(index, len(scenes))
        own = list({request.seed: request for request in scenes[position]}.values())
        seed = zlib.crc32(f"{own[0].seed}/{take}".encode()) >> 1
        clips.append(own[take] if take < len(own) else own[0].model_copy(update={"seed": seed}))
    return clips

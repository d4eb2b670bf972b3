"""Reviewing from Python."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import SupportsFloat

from cosmos3.batch.decisions import Verdict
from cosmos3.tools.review.folder import Clip, ReviewFolder


class Cosmos3Review:
    """Rejects clips in an output folder of `cosmos3 generate`, whose next run makes them again with new seeds."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = ReviewFolder(Path(folder))

    def clips(self) -> list[Clip]:
        """The finished videos and images, by name."""
        return self._folder.clips()

    def decide(self, clips: Iterable[Clip], verdict: Verdict | None) -> None:
        """As a person does on the page. None takes the decision back."""
        with self._folder.index.updated_after():
            self._folder.decide(((clip.name, clip.sha256) for clip in clips), verdict)

    def score(
        self, function: Callable[[Clip], SupportsFloat], threshold: float = 0.5, name: str | None = None
    ) -> dict[str, float]:
        """Reject each clip that `function` scores below `threshold`. Scores replace earlier ones of the same `name`."""
        scored = ((clip, function(clip)) for clip in self.clips())
        scorer = name or str(getattr(function, "__name__", type(function).__name__))
        with self._folder.index.updated_after():
            return {clip.name: score for clip, score in self._folder.score(scored, scorer, threshold)}

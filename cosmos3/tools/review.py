"""An output folder under review. The page, the judge and Python all decide through it."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import SupportsFloat, get_args

import numpy as np

from cosmos3.batch.decisions import Decision, Status, Verdict
from cosmos3.batch.index import FinishedSample, Index
from cosmos3.errors import InputError
from cosmos3.media.read import video_frames


class Replaced(InputError):
    """A decision about a clip that is no longer there would concern nothing."""


@dataclass(frozen=True)
class ReviewedClip(FinishedSample):
    """A finished video or image, and what has been decided about it.

    It has its sample's `name`, `prompt`, `seed` and `labels`, and the `path` of its file.
    """

    decision: Verdict | None
    """A person's decision, which beats every score: `accepted`, `rejected` or None."""
    scores: dict[str, float]
    """Its scores, by the question or the name of the function."""
    is_rejected: bool
    """Whether a person rejected it or, if no person has decided, any scorer did."""

    @property
    def frames(self) -> np.ndarray:
        """The frames, as uint8 `[frames, height, width, 3]`. They are decoded on each use."""
        return np.stack([np.asarray(frame) for frame in video_frames(self.checked_path())])

    @property
    def actions(self) -> np.ndarray | None:
        """The rows that were given or predicted, or None without actions. Row i leads from frame i to the next."""
        from cosmos3.batch.destinations import actions_of  # It imports torch, which the page does without.

        return actions_of(self)


class ReviewFolder:
    """Decisions are on the disk when a method returns. Updating the index is left to the caller."""

    def __init__(self, path: Path) -> None:
        if not path.is_dir():
            raise InputError(f"{path}: is not a folder. Name the one that `cosmos3 generate -o` wrote.")
        self.path, self.index = path, Index(path)
        self.index.decisions.check()

    def clips(self) -> list[ReviewedClip]:
        return [self._clip(result) for result in self.index.results.all() if result.kind != "text"]

    def clip(self, name: str, sha256: str) -> ReviewedClip:
        return self._clip(self._result(name, sha256))

    def decide(
        self, files: Iterable[tuple[str, str]], verdict: Verdict | None, only_if: Status | None = None
    ) -> list[ReviewedClip]:
        """Of all the files, each a name and a digest, or of none. See `Decisions.add` for `only_if`."""
        if verdict not in (*get_args(Verdict), None):
            raise InputError(f"verdict is {verdict!r}, but must be 'accepted', 'rejected' or None.")
        results = [self._result(name, sha256) for name, sha256 in files]
        decisions = [Decision(name=r.name, seed=r.seed, sha256=r.sha256, verdict=verdict) for r in results]
        self.index.decisions.add(decisions, only_if)
        return [self._clip(result) for result in results]

    def score(
        self,
        scored: Iterable[tuple[ReviewedClip, SupportsFloat]],
        scorer: str,
        threshold: float,
        commit: str | None = None,
    ) -> Iterator[tuple[ReviewedClip, float]]:
        """Store each score as it comes, and then pass it on."""
        if math.isnan(threshold):
            raise InputError("The threshold is not a number.")
        for clip, value in scored:
            if not isinstance(value, SupportsFloat) or not math.isfinite(score := float(value)):
                raise InputError(f"{clip.name}: {scorer} gave {value!r:.80}, but a score is a finite number.")
            decision = Decision(
                name=clip.name, seed=clip.seed, sha256=clip.sha256, scorer=scorer, score=score, commit=commit,
                verdict="rejected" if score < threshold else "accepted",
            )  # fmt: skip
            if decision != self.last_score(clip, scorer):
                self.index.decisions.add([decision])
            yield clip, score

    def last_score(self, clip: ReviewedClip, scorer: str) -> Decision | None:
        return self.index.decisions.of(clip.name, clip.sha256).scores.get(scorer)

    def _result(self, name: str, sha256: str) -> FinishedSample:
        if (result := self.index.results.named(name)) is None or result.sha256 != sha256 or result.kind == "text":
            raise Replaced(f"{name:.200}: has been replaced or removed since it was listed.")
        return result

    def _clip(self, result: FinishedSample) -> ReviewedClip:
        standing = self.index.decisions.of(result.name, result.sha256)
        scores = {scorer: each.score for scorer, each in standing.scores.items() if each.score is not None}
        return ReviewedClip(**vars(result), decision=standing.person, scores=scores, is_rejected=standing.is_rejected)


class Cosmos3Review:
    """Rejects clips in an output folder of `cosmos3 generate`, whose next run makes them again with new seeds."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = ReviewFolder(Path(folder))

    def clips(self) -> list[ReviewedClip]:
        """Return a `ReviewedClip` for each finished video and image, in the order of their names."""
        return self._folder.clips()

    def decide(self, clips: Iterable[ReviewedClip], verdict: Verdict | None) -> None:
        """Mark clips as "accepted" or "rejected", as a person does on the page. None takes the decision back."""
        with self._folder.index.updated_after():
            self._folder.decide(((clip.name, clip.sha256) for clip in clips), verdict)

    def score(
        self, function: Callable[[ReviewedClip], SupportsFloat], threshold: float = 0.5, name: str | None = None
    ) -> dict[str, float]:
        """Call `function` on each clip, reject those below `threshold`, and return the scores by clip name.

        The scores replace earlier ones of the same `name`, which defaults to the function's. A person's decision beats
        every score. Without one, any function or question can reject a clip.
        """
        scored = ((clip, function(clip)) for clip in self.clips())
        scorer = name or str(getattr(function, "__name__", type(function).__name__))
        with self._folder.index.updated_after():
            return {clip.name: score for clip, score in self._folder.score(scored, scorer, threshold)}

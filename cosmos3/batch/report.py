"""What became of each sample of a batch."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

DRY_RUN_STATUSES = ("done", "to make", "to relabel", "to replace", "not compared", "would fail")


@dataclass(frozen=True)
class SampleOutcome:
    """What became of one sample of a batch."""

    name: str | None
    """The sample's name, or None if it is invalid."""
    status: str
    """`made`, `replaced`, `relabelled`, `skipped` or `failed`. With `keep_going`, bad samples come last as `invalid`.
    A dry run gives `done`, `to make`, `to replace`, `to relabel`, `not compared` or `would fail`."""
    path: Path | None = None
    """The file of the clip, the image or the text."""
    record: dict[str, Any] | None = field(default=None, repr=False)
    """The run record, or in a dry run the planned one."""
    error: str | None = None
    """Why the sample failed."""
    actions_path: Path | None = field(default=None, repr=False)
    """The file of predicted actions, beside an output that is one file."""


class BatchReport:
    """What `generate_batch` returns.

    Its `outcomes` hold a `SampleOutcome` for each sample, in order, and iterating gives them too. Printing it gives the
    line with which the command ends.
    """

    def __init__(self, is_dry_run: bool, on_sample: Callable[[SampleOutcome], object]) -> None:
        self.is_dry_run = is_dry_run
        self.outcomes: list[SampleOutcome] = []
        self.advice: str | None = None  # What to do about the samples that failed while running.
        self.seconds = 0.0
        self._on_sample = on_sample
        self._began = time.monotonic()
        self._lock = threading.Lock()

    @property
    def paths(self) -> list[Path]:
        """The files of the finished samples, whether this run made them or an earlier one."""
        return [outcome.path for outcome in self if outcome.path is not None]

    @property
    def failed(self) -> list[SampleOutcome]:
        """The outcomes of the samples that failed or were invalid."""
        return [outcome for outcome in self if outcome.status in ("failed", "invalid")]

    def add(self, outcome: SampleOutcome) -> None:
        with self._lock:
            self.outcomes.append(outcome)
            self._on_sample(outcome)

    def finish(self, names: list[str]) -> None:
        order: dict[str | None, int] = {name: index for index, name in enumerate(names)}
        self.outcomes.sort(key=lambda outcome: order.get(outcome.name, len(order)))
        self.seconds = time.monotonic() - self._began

    def __iter__(self) -> Iterator[SampleOutcome]:
        return iter(self.outcomes)

    def __repr__(self) -> str:
        counts = Counter(outcome.status for outcome in self)
        if self.is_dry_run:
            counts["would fail"] += counts["invalid"]
            shown = [status for status in DRY_RUN_STATUSES if counts[status] or status in ("done", "to make")]
            return "dry run: " + ", ".join(f"{counts[status]} {status}" for status in shown)
        made = counts["made"] + counts["replaced"]
        replaced = f" ({counts['replaced']} in place of rejected ones)" if counts["replaced"] else ""
        relabelled = f"relabelled {counts['relabelled']}, " if counts["relabelled"] else ""
        took = f"{self.seconds:.1f} s" if self.seconds < 60 else timedelta(seconds=round(self.seconds))
        return f"made {made}{replaced}, {relabelled}skipped {counts['skipped']}, failed {len(self.failed)} in {took}"

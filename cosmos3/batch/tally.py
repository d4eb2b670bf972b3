"""The line with which a run ends."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cosmos3.batch.destinations import Unfinished


@dataclass
class Tally:
    made: int = 0
    replaced: int = 0  # Of those made.
    relabelled: int = 0
    skipped: int = 0
    failed: int = 0
    started: float = field(default_factory=time.monotonic)

    @property
    def done(self) -> int:
        return self.made + self.relabelled + self.skipped

    def count_made(self, sample: Unfinished) -> None:
        self.made += 1
        self.replaced += sample.replaces_rejected

    def __str__(self) -> str:
        seconds = time.monotonic() - self.started
        took = f"{seconds:.1f} s" if seconds < 60 else timedelta(seconds=round(seconds))
        relabelled = f"relabelled {self.relabelled}, " if self.relabelled else ""
        return f"made {self.made}{self._replacing}, {relabelled}skipped {self.skipped}, failed {self.failed} in {took}"

    @property
    def _replacing(self) -> str:
        return f" ({self.replaced} in place of rejected ones)" if self.replaced else ""

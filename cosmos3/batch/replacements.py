"""The seeds with which rejected clips are made again."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from cosmos3.batch.index import Index
from cosmos3.batch.planning import Plan
from cosmos3.errors import warn

SEEDS = 2**32  # All that numpy's noise takes, and all that torch's tells apart on a CPU.


class Replacements:
    def __init__(self, index: Index, plans: Sequence[Plan]) -> None:
        self.index, self.plans = index, plans

    def is_due(self, name: str, stored: dict[str, Any]) -> bool:
        """Whether the stored clip is rejected, and another seed would change it."""
        digests = stored["run"].get("output_sha256", {}).values() if stored else ()
        is_rejected = any(self.index.decisions.of(name, str(sha256)).is_rejected for sha256 in digests)
        if is_rejected and stored.get("mode") == "inverse_dynamics":
            warn("A rejected clip of inverse_dynamics is left out and not made again, as it only shows its input.")
            return False
        return is_rejected

    def current(self, plan: Plan, stored: dict[str, Any]) -> Plan:
        """With the seed that the sample has come to: that of the stored record, unless its clip is rejected."""
        name, original = plan.request.name, plan.request.seed
        if plan.is_text or original is None:
            return plan
        follows = bool(stored) and original in (stored.get("seed"), stored["run"].get("original_seed"))
        seed = stored["seed"] if follows else original
        if not follows or self.is_due(name, stored):
            rejected = {file.seed for file in self.index.decisions.about(name).values() if file.is_rejected}
            while seed in rejected:
                seed = self._after(name, seed)
        if seed == original:
            return plan
        record = plan.record | {"seed": seed, "run": plan.record["run"] | {"original_seed": original}}
        return replace(plan, request=plan.request.model_copy(update={"seed": seed}), record=record)

    def _after(self, name: str, seed: int) -> int:
        """From the upper half of the range. Seeds that follow from a name, and most typed ones, are in the lower."""
        hashes = (hashlib.sha256(f"{name}\n{seed}\n{attempt}".encode()).digest() for attempt in itertools.count())
        candidates = (int.from_bytes(hash[:4]) | SEEDS // 2 for hash in hashes)
        return next(new for new in candidates if self._owners.setdefault(new, name) == name)

    @cached_property
    def _owners(self) -> dict[int, str]:
        """Each seed of this batch and of the folder, now or before, and the sample that has it."""
        pairs = [*self.index.decisions.seeds().items()]
        pairs += [(result.seed, result.name) for result in self.index.results.all()]
        pairs += [(plan.request.seed or 0, plan.request.name) for plan in self.plans]
        return {seed % SEEDS: name for seed, name in pairs}

"""A batch against what is at its output: which samples are done, and what is left to do."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from cosmos3.batch.destinations import Destination, Unfinished, file_ids, names_a_file, read_record
from cosmos3.batch.index import Index
from cosmos3.batch.planning import Plan, input_files
from cosmos3.batch.replacements import Replacements
from cosmos3.batch.results import RECORD
from cosmos3.errors import InputError, warn


class Output:
    """`sources` are the files that the plans were read from. Like their media, these are never overwritten."""

    def __init__(
        self, path: Path, plans: Sequence[Plan], sources: Iterable[str | Path], overwrite: bool, guardrails: bool | None
    ) -> None:
        self.path, self.plans, self.overwrite, self.guardrails = path, plans, overwrite, guardrails
        self.is_file = names_a_file(path) or (path.suffix.lower() == ".txt" and any(plan.is_text for plan in plans))
        self.index = None if self.is_file else Index(path)
        self._replacements = None if self.index is None else Replacements(self.index, plans)
        media = (file for plan in plans if plan.is_complete for file in input_files(plan.request).values())
        self._inputs = file_ids({*sources, *media})

    def check(self) -> None:
        """What would be wrong for every sample."""
        if self.is_file and len(self.plans) > 1:
            raise InputError(f"{self.path}: is one file, but there are {len(self.plans)} samples. Give -o a folder.")
        if self.index is not None:
            self.index.decisions.check()

    def unfinished(self, plan: Plan) -> Unfinished | None:
        # If they are asked for, an unchecked output will not do.
        plan = replace(plan, record=plan.record | {"run": plan.record["run"] | {"guardrails": self.guardrails}})
        return Destination.of(self.path, plan).unfinished(plan, self.overwrite, self._inputs, self._replacements)

    def kept_indexed(self) -> AbstractContextManager[None]:
        if self.index is None:
            return nullcontext()
        self.index.update()  # The last run may have been killed, and so may this one.
        return self.index.updated_after()

    def preview(self, invalid: int) -> tuple[list[dict[str, Any]], str]:
        """For a dry run: the planned records, and a line that says what is done and what is left."""
        records, counts = [], Counter({"done": 0, "to make": 0})
        for plan in self.plans:
            try:
                self.check()
                counts[self._state(plan)] += 1
                if self._replacements is not None:
                    plan = self._replacements.current(plan, read_record(self.path / plan.request.name / RECORD))
            except InputError as error:
                warn(str(error))
                invalid += 1
            records.append(plan.record)
        counts.update({"would fail": invalid} if invalid else {})
        return records, "dry run: " + ", ".join(f"{count} {state}" for state, count in counts.items())

    def _state(self, plan: Plan) -> str:
        if not plan.is_complete:
            record = self.path.with_suffix(".json") if self.is_file else self.path / plan.request.name / RECORD
            return "not compared" if read_record(record) else "to make"
        if (left := self.unfinished(plan)) is None:
            return "done"
        return "to relabel" if left.only_labels else "to replace" if left.replaces_rejected else "to make"

"""What people and scorers have decided about the clips in an output folder: a log that only grows."""

import os
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from cosmos3.errors import InputError
from cosmos3.media.atomic import locked
from cosmos3.request.documents import MAX_BYTES

DECISIONS = "cosmos3_review.jsonl"
OPENING = b'{"format_version":'  # Of every line.
Verdict = Literal["accepted", "rejected"]
Status = Literal["accepted", "rejected", "undecided"]


class Decision(BaseModel):
    """`cosmos3_review.jsonl` holds the decisions about a folder's clips, one on each line, up to 256 MiB.

    Later lines win. A decision concerns one file, so a replacement starts undecided and unscored.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    format_version: Literal[1] = 1
    """The version of this format."""
    name: str
    """The sample's name."""
    seed: int
    """The clip's seed."""
    sha256: str
    """The digest of the clip's file."""
    verdict: Verdict | None
    """`null` takes a person's decision back."""
    scorer: str | None = None
    """The judge's question or the function's name, or `null` for a person."""
    score: float | None = None
    """What that scorer gave the clip."""
    commit: str | None = None
    """The digest of the judge's checkpoint."""


@dataclass
class Standing:
    """The last word on one file, of a person and of each scorer."""

    seed: int = 0
    person: Verdict | None = None
    scores: dict[str, Decision] = field(default_factory=dict)

    @property
    def is_rejected(self) -> bool:
        verdicts = [self.person] if self.person else [decision.verdict for decision in self.scores.values()]
        return "rejected" in verdicts

    @property
    def status(self) -> Status:
        return "rejected" if self.is_rejected else self.person or "undecided"


class Decisions:
    """Each question first reads what has been added since the last, so other commands' decisions count at once."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / DECISIONS
        self._lock = threading.RLock()
        self._forget()

    def check(self) -> None:
        with self._lock:
            self._catch_up()

    def of(self, name: str, sha256: str) -> Standing:
        return self.about(name).get(sha256) or Standing()

    def about(self, name: str) -> dict[str, Standing]:
        """Each file that the sample has had, by its digest."""
        with self._lock:
            self._catch_up()
            return dict(self._standings.get(name, {}))

    def seeds(self) -> dict[int, str]:
        """Of every file that was ever decided on, with its sample's name."""
        with self._lock:
            self._catch_up()
            return {standing.seed: name for name, files in self._standings.items() for standing in files.values()}

    def count_rejections(self) -> int:
        """All that were ever logged. It only grows, so it tells one round of reviewing from the next."""
        with self._lock:
            self._catch_up()
            return self._rejections

    def add(self, decisions: Sequence[Decision], only_if: Status | None = None) -> None:
        """They are on the disk when this returns. `only_if` leaves out those whose file has another status by now."""
        with self._lock, locked(self.path, wait=True), self.path.open("ab") as file:
            self._catch_up()
            if only_if is not None:
                decisions = [each for each in decisions if self.of(each.name, each.sha256).status == only_if]
            lines = "".join(decision.model_dump_json() + "\n" for decision in decisions).encode()
            file.truncate(self._offset)  # What follows is half a line, of a writer that was killed.
            lacks_newline = self._last_line[-1:] not in (b"", b"\n")
            file.write(b"\n" + lines if lacks_newline else lines)
            file.flush()
            os.fsync(file.fileno())

    def _forget(self) -> None:
        self._standings: dict[str, dict[str, Standing]] = defaultdict(dict)
        self._rejections = 0
        self._offset, self._lines, self._last_line = 0, 0, b""

    def _catch_up(self) -> None:
        try:
            file = self.path.open("rb")
        except (FileNotFoundError, NotADirectoryError):
            return self._forget()
        with file:
            if os.fstat(file.fileno()).st_size > MAX_BYTES:
                raise InputError(f"{self.path}: is larger than the limit of {MAX_BYTES // 2**20} MiB. Split the batch.")
            file.seek(self._offset - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:  # Someone has edited it.
                self._forget()
                file.seek(0)
            for line in file:
                if line.strip() and not self._apply(line):
                    break
                self._offset += len(line)
                self._lines += 1
                self._last_line = line

    def _apply(self, line: bytes) -> bool:
        """False for a last line that is still being written, or never will be."""
        try:
            decision = Decision.model_validate_json(line.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            fault = error.errors()[0]
            where = f"{self.path}, line {self._lines + 1}"
            if fault["type"] == "json_invalid" and line[-1:] != b"\n" and OPENING.startswith(line[: len(OPENING)]):
                return False
            if any(each["loc"] == ("format_version",) for each in error.errors()):
                raise InputError(f"{where}: this release reads only format_version 1. Upgrade cosmos3.") from None
            problem = ": ".join([*map(str, fault["loc"][:1]), fault["msg"]])
            raise InputError(f"{where}: is not a decision in UTF-8 ({problem}). Mend or delete the line.") from None
        standing = self._standings[decision.name].setdefault(decision.sha256, Standing(decision.seed))
        self._rejections += decision.verdict == "rejected"
        if decision.scorer is None:
            standing.person = decision.verdict
        else:
            standing.scores = standing.scores | {decision.scorer: decision}  # Another thread may be reading the old.
        return True

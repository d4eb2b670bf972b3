"""The finished samples in an output folder, as their records describe them."""

import json
import os
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

RECORD, SUMMARY = "sample_args.json", "sample_outputs.json"
KINDS = {"vision.mp4": "video", "vision.jpg": "image", "reasoner_text.txt": "text"}


@dataclass(frozen=True)
class Result:
    name: str
    path: Path
    prompt: str
    seed: int
    labels: dict[str, Any]  # The request's `extra`.
    sha256: str  # Of the file. Empty for a text of the first release.
    run: dict[str, Any] = field(repr=False)  # As in its record.

    @property
    def kind(self) -> str:
        return KINDS[self.path.name]


class Results:
    """Remembers what it has read, so that a second look at a large folder is quick."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._known: dict[str, tuple[object, Result | None]] = {}

    def all(self) -> list[Result]:
        """By name, with `row_2` before `row_10`."""
        found = (self._at(place, files) for place, _, files in os.walk(self.folder) if SUMMARY in files)
        return sorted(filter(None, found), key=lambda result: _natural(result.name))

    def named(self, name: str) -> Result | None:
        """`name` may come from anywhere: one that leads out of the folder names nothing."""
        try:
            place = self.folder / name
            result = self._at(str(place), os.listdir(place)) if self._holds(place) else None  # noqa: PTH208
            return result if result and result.name == name and self._holds(result.path) else None
        except (OSError, ValueError, RuntimeError):  # The last is for a loop of links.
            return None

    def _holds(self, path: Path) -> bool:
        return path.resolve().is_relative_to(self.folder.resolve())

    def _at(self, place: str, files: list[str]) -> Result | None:
        try:
            stats = (os.stat(f"{place}/{name}") for name in (RECORD, SUMMARY))  # noqa: PTH116
            state = ([(stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in stats], set(files))
            if (known := self._known.get(place)) is None or known[0] != state:
                known = self._known[place] = state, self._read(Path(place), files)
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None  # Damaged, or being written. `generate` makes it again, or says what is wrong.
        return known[1]

    def _read(self, place: Path, files: list[str]) -> Result | None:
        record, summary = (json.loads((place / name).read_bytes()) for name in (RECORD, SUMMARY))
        # The summary is written last, so it agrees with the record only once all the files do.
        if summary["status"] != "success" or summary["args"]["run"] != record["run"]:
            return None
        name, run, (media, *controls) = record["name"], record["run"], summary["outputs"][0]["files"]
        # Another batch may have its own output folder inside this one.
        is_ours = _folded(name) == _folded(place.relative_to(self.folder).as_posix())
        if not is_ours or media not in KINDS or not {media, *controls} <= set(files):
            return None
        path = place / media
        sha256 = run.get("output_sha256", {}).get(path.suffix, "")
        return Result(name, path, str(record["prompt"]), int(record["seed"]), dict(record["extra"]), sha256, run)


def _folded(name: str) -> str:
    """As file systems may respell it."""
    return unicodedata.normalize("NFC", name).casefold()


def _natural(name: str) -> tuple[list[str | int], str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", name))], name

"""The index of an output folder, `metadata.jsonl`, has a row for each finished sample that is not rejected.

`generate` and `review` rebuild it from the records as they run, so edit labels in your table and not here. An index
that another program wrote is left alone, with a warning.

| Column | Meaning |
|---|---|
| `index_version` | It is 1. |
| `file_name` | The path within the folder. `datasets` turns it into the column `video`, or `image`. |
| `name`, `prompt`, `seed` | They are as in the record. |
| `kind` | It is `video`, `image` or `text`. |
| `sha256` | The file's digest. |
| the labels | They lose `extra.`, unless the name is taken. Mixed types, lists and objects become JSON text. |

`.huggingface.yaml` tells Hugging Face's `datasets` to read the index, and gives each column's type, so copy it with the
folder. `load_dataset("videofolder", data_dir=...)` ignores that file, and takes a sample named `test_1` for a split.
From a mixed folder, `datasets` loads the videos, or else the images. Its cache holds absolute paths, so if you move a
folder that you have loaded, load it once with `download_mode="force_redownload"`.
"""

import hashlib
import json
import math
import os
import re
import time
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from cosmos3.batch.decisions import Decisions
from cosmos3.errors import InputError, warn
from cosmos3.media.atomic import atomic_group, locked
from cosmos3.request.documents import read_mapping
from cosmos3.request.locations import digest

RECORD, SUMMARY = "sample_args.json", "sample_outputs.json"
KINDS = {"vision.mp4": "video", "vision.jpg": "image", "reasoner_text.txt": "text"}
INDEX, CARD = "metadata.jsonl", ".huggingface.yaml"
INDEX_VERSION = 1
# A file that starts otherwise is the user's, or a later release's.
OPENINGS = {
    INDEX: f'{{"index_version": {INDEX_VERSION},',
    CARD: f"# Written by cosmos3, with version {INDEX_VERSION} of {INDEX}.\n",
}
COLUMNS = ("name", "prompt", "seed", "kind", "sha256")
RESERVED = {"index_version", "file_name", "video", "image", *COLUMNS}
MIN_SECONDS, MAX_SHARE = 30, 0.02  # Between updates during a run, and of the run's time.


@dataclass(frozen=True)
class FinishedSample:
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

    @property
    def own_prompt(self) -> str:
        return self.labels.get("prompt_before_upsampling", self.prompt)

    def checked_path(self) -> str:
        if digest(self.path) != self.sha256:
            raise InputError(f"{self.path}: is not the file that its record describes. Let `cosmos3 generate` make it.")
        return str(self.path)

    def summary(self) -> dict[str, Any]:
        """It holds the record too, so the two are read at one moment."""
        summary = read_mapping(self.path.with_name(SUMMARY))
        if summary["args"].get("run") != self.run:
            raise InputError(f"{self.path}: has been replaced since it was listed. Run this again.")
        return summary


class FinishedSamples:
    """Remembers what it has read, so that a second look at a large folder is quick."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._known: dict[str, tuple[object, FinishedSample | None]] = {}

    def all(self) -> list[FinishedSample]:
        """By name, with `row_2` before `row_10`."""
        found = (self._at(place, files) for place, _, files in os.walk(self.folder) if SUMMARY in files)
        return sorted(filter(None, found), key=lambda result: _natural(result.name))

    def named(self, name: str) -> FinishedSample | None:
        """`name` may come from anywhere: one that leads out of the folder names nothing."""
        try:
            place = self.folder / name
            result = self._at(str(place), os.listdir(place)) if self._holds(place) else None  # noqa: PTH208
            return result if result and result.name == name and self._holds(result.path) else None
        except (OSError, ValueError, RuntimeError):  # The last is for a loop of links.
            return None

    def _holds(self, path: Path) -> bool:
        return path.resolve().is_relative_to(self.folder.resolve())

    def _at(self, place: str, files: list[str]) -> FinishedSample | None:
        try:
            stats = (os.stat(f"{place}/{name}") for name in (RECORD, SUMMARY))  # noqa: PTH116
            state = ([(stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in stats], set(files))
            if place not in self._known or self._known[place][0] != state:
                self._known[place] = state, self._read(Path(place), files)
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None  # Damaged, or being written. `generate` makes it again, or says what is wrong.
        return self._known[place][1]

    def _read(self, place: Path, files: list[str]) -> FinishedSample | None:
        record, summary = (json.loads((place / name).read_bytes()) for name in (RECORD, SUMMARY))
        # The summary is written last, so it agrees with the record only once all the files do.
        if summary["status"] != "success" or summary["args"]["run"] != record["run"]:
            return None
        name, run = record["name"], record["run"]
        media, *controls = summary["outputs"][0]["files"]
        # Another batch may have its own output folder inside this one.
        is_ours = _folded(name) == _folded(place.relative_to(self.folder).as_posix())
        if not is_ours or media not in KINDS or not {media, *controls} <= set(files):
            return None
        path = place / media
        sha256 = run.get("output_sha256", {}).get(path.suffix, "")
        labels = dict(record["extra"])
        return FinishedSample(name, path, str(record["prompt"]), int(record["seed"]), labels, sha256, run)


class Index:
    """It only repeats the records, so it can always be rebuilt."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.results = FinishedSamples(folder)
        self.decisions = Decisions(folder)
        self._due = 0.0

    @contextmanager
    def updated_after(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.update()

    def update_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.update()

    def update(self) -> None:
        """A failure is only a warning: the samples are safe, and the next command tries again."""
        start = time.monotonic()
        try:
            if self.folder.is_dir():
                with locked(self.folder / INDEX, wait=True):  # So that the last to write has seen the most.
                    self._rebuild()
        except OSError as error:
            warn(f"{self.folder / INDEX}: cannot be brought up to date ({error.strerror}).")
        self._due = start + max(MIN_SECONDS, (time.monotonic() - start) / MAX_SHARE)

    def kept(self) -> list[FinishedSample]:
        """The finished samples that are not rejected."""
        return [each for each in self.results.all() if not self.decisions.of(each.name, each.sha256).is_rejected]

    def kept_videos(self) -> list[FinishedSample]:
        """For a command that takes the folder as its input, and so says what it leaves out."""
        kept = self.kept()
        if rejected := len(self.results.all()) - len(kept):
            warn(f"{self.folder}: {rejected} rejected sample(s) are left out.")
        clips = [result for result in kept if result.kind == "video"]
        if not clips:
            raise InputError(f"{self.folder}: holds no finished clip. Name one that `cosmos3 generate -o` wrote to.")
        if len(clips) < len(kept):
            warn(f"{self.folder}: {len(kept) - len(clips)} sample(s) that are not videos are left out.")
        return clips

    def _rebuild(self) -> None:
        kept = self.kept()
        old = {name: (self.folder / name).read_bytes() for name in OPENINGS if (self.folder / name).exists()}
        foreign = [name for name, data in old.items() if data and not data.startswith(OPENINGS[name].encode())]
        if foreign:
            warn(f"{self.folder / foreign[0]}: is not from this release, so no index is written. Rename it to get one.")
        elif kept or old:
            changed = {self.folder / name: data for name, data in self._files(kept).items() if data != old.get(name)}
            with atomic_group(list(changed)) as scratch:
                for path, data in changed.items():
                    scratch[path].write_bytes(data)

    def _files(self, results: Sequence[FinishedSample]) -> dict[str, bytes]:
        rows, types = typed_rows([_row(result) for result in results])
        lines = []
        for result, row in zip(results, rows, strict=True):
            opening = {"index_version": INDEX_VERSION, "file_name": result.path.relative_to(self.folder).as_posix()}
            lines.append(json.dumps(opening | row, ensure_ascii=False) + "\n")
        index = "".join(lines).encode(errors="backslashreplace")
        return {INDEX: index, CARD: _card(index, {result.kind for result in results}, types).encode()}


def _folded(name: str) -> str:
    """As file systems may respell it."""
    return unicodedata.normalize("NFC", name).casefold()


def _natural(name: str) -> tuple[list[str | int], str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", name))], name


def _card(index: bytes, kinds: set[str], columns: dict[str, str]) -> str:
    """Left to guess, `datasets` takes the records for the data, and a sample named `test_1` for a split."""
    # It knows a cached copy by these settings alone, so they must change with the rows.
    config: dict[str, Any] = {"config_name": "default", "description": hashlib.sha256(index).hexdigest()}
    paths = [INDEX]
    config["data_files"] = [{"split": "train", "path": paths}]
    for kind, name in (("video", "vision.mp4"), ("image", "vision.jpg")):
        if kind in kinds:
            paths.append(f"**/{name}")
            config["features"] = [{"name": name, "dtype": dtype} for name, dtype in ({kind: kind} | columns).items()]
            if kinds != {kind}:  # It has one decoder for all the rows.
                config["filters"] = [["kind", "==", kind]]
            break
    return OPENINGS[CARD] + yaml.safe_dump({"configs": [config]}, sort_keys=False)


def typed_rows(rows: Sequence[dict[str, Any]]) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """Each row with every column, in the one type of that column; and those types."""
    names = dict.fromkeys(name for row in rows for name in row)
    types = {name: _dtype([row[name] for row in rows if row.get(name) is not None]) for name in names}
    return [{name: _as(dtype, row.get(name)) for name, dtype in types.items()} for row in rows], types


def _dtype(values: list[Any]) -> str:
    """Arrow wants one type in a column. Text holds whatever nothing narrower holds exactly."""
    types = set(map(type, values))
    if types == {bool}:
        return "bool"
    if types == {int} and all(-(2**63) <= value < 2**63 for value in values):
        return "int64"
    is_exact = (math.isfinite(value) if type(value) is float else abs(value) <= 2**53 for value in values)
    return "float64" if types and types <= {int, float} and all(is_exact) else "string"


def _as(dtype: str, value: Any) -> Any:
    if value is None or isinstance(value, str):
        return value
    if dtype == "string":
        return json.dumps(value, ensure_ascii=False)
    return float(value) if dtype == "float64" else value


def _row(result: FinishedSample) -> dict[str, Any]:
    row = {column: getattr(result, column) for column in COLUMNS}
    for label, value in result.labels.items():
        row[f"extra.{label}" if label in RESERVED or label.startswith("extra.") else label] = value
    return row

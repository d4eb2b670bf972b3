"""Sample files, config files and `--set`, each read into layers."""

import glob
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cosmos3.errors import InputError
from cosmos3.request.documents import as_mapping, parse_json, parse_yaml, read_document, read_mapping, read_text
from cosmos3.request.layers import PATH_FIELDS, Layer, parse_layer

FORMAT_VERSION = 1  # Of sample files, config files and run records. A file without one is version 1.
REPORT_KEYS = ("precision_trace", "pinned_share", "peak_bytes", "run")  # What a record adds to its request.
TEXT_FIELDS = ("name", "prompt", "negative_prompt", *PATH_FIELDS)


@dataclass(frozen=True)
class Sample:
    layer: Layer
    default_name: str
    file: Path | None = None
    run: dict[str, Any] | None = None  # If the file is a run record: what ran it.


def expand(patterns: Iterable[str]) -> list[Path]:
    files: list[Path] = []
    for pattern in patterns:
        literal = Path(pattern).exists() or "*" not in pattern
        if not (found := [pattern] if literal else sorted(glob.glob(pattern, recursive=True))):  # noqa: PTH207
            raise InputError(f"{pattern}: matches no file. Check the pattern.")
        files += map(Path, found)
    return files


def read_samples(path: Path) -> list[Sample]:
    if path.suffix.lower() != ".jsonl":
        return [_sample(read_document(path), str(path), path.stem, path)]
    lines = [(f"{path}, line {n}", line) for n, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
    if not lines:
        raise InputError(f"{path}: holds no sample. Write one JSON object on each line.")
    return [_sample(parse_json(line, at), at, f"{path.stem}_{i}", path) for i, (at, line) in enumerate(lines)]


def read_config(path: Path) -> Layer:
    return parse_layer(without_version(read_mapping(path), str(path)), str(path), path.parent)


def read_prompt(path: Path) -> str:
    """A prompt from a text file, or from a JSON file as one line of JSON."""
    return json.dumps(read_document(path)) if path.suffix.lower() == ".json" else read_text(path).strip()


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Turn `--set a.b=1` into `{"a": {"b": 1}}`. Values are YAML, but a text field's is taken as written."""
    fields: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        *parents, leaf = key.strip().split(".")
        if not equals or not leaf:
            raise InputError(f"--set {assignment}: write it as KEY=VALUE, such as num_frames=9.")
        target = fields
        for parent in parents:
            target = as_mapping(target.setdefault(parent, {}), f"--set {parent}")
        target[leaf] = text if key in TEXT_FIELDS else parse_yaml(text, f"--set {key}")
    return fields


def without_version(fields: dict[str, Any], source: str) -> dict[str, Any]:
    if (version := fields.get("format_version", FORMAT_VERSION)) not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        raise InputError(f"{source}: format_version is {version!r}, but this release reads 1. Upgrade cosmos3.")
    return {key: value for key, value in fields.items() if key != "format_version"}


def _sample(document: Any, source: str, default_name: str, path: Path) -> Sample:
    fields = without_version(as_mapping(document, source), source)
    run = as_mapping(fields["run"], f"{source}: run") if "run" in fields else None
    if run is not None:
        fields = {key: value for key, value in fields.items() if key not in REPORT_KEYS}
    return Sample(parse_layer(fields, source, path.parent), default_name, path, run)

"""Where a sample's files go, whether they are already there, and writing them."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cosmos3.errors import InputError
from cosmos3.media.atomic import atomic, check_writable, write_text
from cosmos3.media.fetch import digest
from cosmos3.media.write import SUFFIXES, Clip, check_format, encode
from cosmos3.request.documents import read_mapping
from cosmos3.request.files import REPORT_KEYS
from cosmos3.request.schema import Request

# A record written by another release, or on another device, still matches.
MATCHED_RUN_KEYS = ("commit", "dtype", "input_sha256")
OTHER_MEDIA_SUFFIXES = (".avi", ".bmp", ".json", ".mkv", ".mov", ".tif", ".tiff", ".webm", ".webp")


@dataclass(frozen=True)
class Destination:
    media: Path
    record: Path
    summary: Path | None = None  # The framework's sample_outputs.json.

    @property
    def paths(self) -> list[Path]:
        return [self.media, self.record, *([self.summary] if self.summary else [])]

    def is_finished(self, planned: dict[str, Any], overwrite: bool, inputs: Collection[Path]) -> bool:
        """Whether the planned run's output is there. If not, make sure that writing it would lose nothing."""
        difference = self._difference(planned)
        if difference is None and self.media.is_file():
            return True
        for path in self.paths:
            if path.resolve() in inputs:
                raise InputError(f"{path}: is an input, and would be overwritten. Choose another output with -o.")
            # The record is written first, so files beside a matching one are left from an interrupted run.
            if path.is_file() and difference is not None and not overwrite:
                raise InputError(f"{path}: exists, and {difference}. Choose another output, or pass --overwrite.")
            check_writable(path, overwrite=overwrite or difference is None)
        return False

    def write(self, clip: Clip, record: dict[str, Any], content: dict[str, Any]) -> None:
        """The media appears last, so a run killed at any point leaves no output without its record."""
        with atomic(self.media) as scratch:
            with scratch.open("wb") as file:
                encode(clip, file, self.media.suffix)
            record = record | {"run": record["run"] | {"output_sha256": digest(scratch)} | content}
            _write_json(self.record, record)
            if self.summary is not None:
                outputs = [{"content": content, "files": [self.media.name]}]
                summary = {"args": record, "status": "success", "message": "", "stack_trace": "", "outputs": outputs}
                _write_json(self.summary, summary)

    def _difference(self, planned: dict[str, Any]) -> str | None:
        try:
            stored = read_mapping(self.record)
            run = dict(stored["run"])
        except (KeyError, TypeError, ValueError):
            return "no run record says what made it"
        # Fields that a later release adds are absent from an older record; their defaults keep its meaning.
        for key in planned.keys() - set(REPORT_KEYS):
            default = Request.model_fields[key].default if key in Request.model_fields else None
            if stored.get(key, default) != planned[key]:
                return f"was made with another {key}"
        for key in MATCHED_RUN_KEYS:
            if run.get(key) != planned["run"][key]:
                return "was made from other input files" if key == "input_sha256" else f"was made with another {key}"
        if self.media.is_file() and digest(self.media) != run.get("output_sha256"):
            return "is not the file that its record describes"
        return None


def destinations(output: Path, requests: Sequence[Request]) -> list[Destination]:
    """`output` is one media file, or a folder that gets a subfolder for each sample, as in NVIDIA's framework."""
    if output.is_dir() or output.suffix.lower() not in (*SUFFIXES, *OTHER_MEDIA_SUFFIXES):
        return [
            Destination(
                output / request.name / ("vision.jpg" if request.num_frames == 1 else "vision.mp4"),
                output / request.name / "sample_args.json",
                output / request.name / "sample_outputs.json",
            )
            for request in requests
        ]
    if len(requests) > 1:
        raise InputError(f"{output}: is one file, but there are {len(requests)} samples. Give -o a folder.")
    check_format(output, requests[0].num_frames, requests[0].enable_sound)
    return [Destination(output, output.with_suffix(".json"))]


def _write_json(path: Path, value: dict[str, Any]) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")

"""A sample's files go where `-o` says, and each appears whole or not at all.

- With a file such as `clip.mp4`, the run record is `clip.json`. Predicted actions are in `clip.action.json`, which can
  serve as an `action_path`.
- With a folder, the result is `<name>/vision.mp4`, or `vision.jpg` for one frame. With `num_outputs`, it is under
  `<name>/0/`, `<name>/1/` and so on. The run record beside it is `sample_args.json`.
- A folder also gets the framework's `sample_outputs.json`, with predicted actions in `outputs[0].content.action`. If
  the sample fails, this file holds the error, unless an earlier result is there.

An MP4 holds H.264 in yuv420p and BT.709, with AAC sound and its index at the front.
"""

import json
import os
import shutil
import traceback
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from cosmos3.batch.index import RECORD, SUMMARY, FinishedSample
from cosmos3.batch.planning import PlannedSample, input_digest
from cosmos3.engine.interface import Completion, Job, MediaJob, Output
from cosmos3.errors import InputError, warn
from cosmos3.media.atomic import MAX_NAME_BYTES, atomic, atomic_group
from cosmos3.media.pixels import to_bytes
from cosmos3.media.write import SUFFIXES, check_format, clip_of, encode
from cosmos3.pipelines.modes.robot import stored_actions
from cosmos3.request.documents import read_mapping
from cosmos3.request.locations import digest

OTHER_MEDIA_SUFFIXES = (".avi", ".bmp", ".json", ".m4v", ".mkv", ".mov", ".tif", ".tiff", ".webm", ".webp")
PREDICTS_ACTIONS = ("inverse_dynamics", "policy")
CONTROL_FRAMES_AT_ONCE = 32


@dataclass(frozen=True)
class Destination:
    media: Path
    record: Path
    summary: Path | None = None  # The framework's sample_outputs.json.
    actions: Path | None = None
    controls: Mapping[str, Path] = field(default_factory=dict)  # By hint.

    @classmethod
    def of(cls, output: Path, sample: PlannedSample) -> Self:
        """`output` is one file, or a folder that gets a subfolder for each sample, as in NVIDIA's framework."""
        request, num_frames = sample.request, sample.record["num_frames"]
        if output.suffix.lower() == ".txt" and sample.is_text:
            return cls(output, output.with_suffix(".json"))
        if not names_a_file(output):
            folder = output / request.name
            if sample.is_text:
                return cls(folder / "reasoner_text.txt", folder / RECORD, folder / SUMMARY)
            suffix = _suffix_in_folder(num_frames)
            controls = {hint: folder / f"control_{hint}{suffix}" for hint in request.hints}
            return cls(folder / f"vision{suffix}", folder / RECORD, folder / SUMMARY, controls=controls)
        if sample.is_text:
            raise InputError(f"{output}: the reasoner writes text. Give -o a .txt file or a folder.")
        check_format(output, num_frames, request.enable_sound)
        actions = output.with_suffix(".action.json") if request.mode in PREDICTS_ACTIONS else None
        return cls(output, output.with_suffix(".json"), actions=actions)

    @property
    def paths(self) -> list[Path]:
        """In the order of writing. A run killed at any point leaves no output without its record."""
        return list(filter(None, (self.record, self.actions, *self.controls.values(), self.media, self.summary)))

    def as_made(self, stored: dict[str, Any]) -> Self:
        """The sample may have been a still when `stored` was written, and be a clip now, which has another name."""
        if self.summary is None or stored.get("num_frames") is None:
            return self
        suffix = _suffix_in_folder(stored["num_frames"])
        controls = {hint: path.with_suffix(suffix) for hint, path in self.controls.items()}
        return replace(self, media=self.media.with_name(f"vision{suffix}"), controls=controls)


@dataclass(frozen=True)
class Work:
    """What a sample still needs, given what is at its destination."""

    status: Literal["done", "to relabel", "to make", "to replace"]
    sample: PlannedSample  # With the seed that it has come to.
    destination: Destination
    stored: dict[str, Any] = field(repr=False)  # The record that is there. Empty if there is none.
    outdated: str | None = None  # Why the old result is set aside.
    siblings: dict[str, str] = field(default_factory=dict)  # The digests of its files in other formats.

    @property
    def needs_engine(self) -> bool:
        return self.status in ("to make", "to replace")

    def relabel(self) -> dict[str, Any]:
        """Returns the record. It is written last, so a run that is killed before then does this again."""
        to = self.destination
        record = self.stored | {"extra": self.sample.record["extra"]}
        with atomic_group(list(filter(None, (to.summary, to.record)))) as scratch:
            if to.summary is not None:
                _dump(read_mapping(to.summary) | {"args": record}, scratch[to.summary])
            _dump(record, scratch[to.record])
        return record

    def write(self, job: Job, output: Output | Completion, facts: dict[str, Any]) -> dict[str, Any]:
        """Returns the record, into whose `run` the `facts` go."""
        to = self.destination
        content: dict[str, Any]
        if isinstance(output, Completion):
            if output.finish_reason == "length":
                warn(f"{self.sample.name}: the text was cut off at max_new_tokens.")
            file = output.text.encode()
            record = self.sample.record
            content = {"reasoner_text": output.text}
        else:
            file = output.content.result() if isinstance(output.content, Future) else output.content
            record = output.record
            content = {} if output.action is None else {"action": output.action.tolist()}
            facts = facts | content
            planned = self.sample.record["run"]
            facts |= {name: planned[name] for name in ("original_seed", "rejections_before") if name in planned}
        with atomic_group(to.paths) as scratch:
            scratch[to.media].write_bytes(file)
            for hint, path in to.controls.items():
                assert isinstance(job, MediaJob)
                with scratch[path].open("wb") as control:
                    encode(clip_of(_control_frames(hint, job), None, record), control, path.suffix)
            digests = self.siblings | {to.media.suffix.lower(): digest(scratch[to.media])}
            record = record | {"run": record["run"] | facts | {"output_sha256": digests}}
            _dump(record, scratch[to.record])
            if to.actions is not None:
                _dump(content["action"], scratch[to.actions])
            if to.summary is not None:
                outputs = [{"content": content, "files": [path.name for path in (to.media, *to.controls.values())]}]
                summary = {"args": record, "status": "success", "message": None, "stack_trace": None}
                _dump(summary | {"outputs": outputs}, scratch[to.summary])
            if self.outdated:
                self._set_aside()
        return record

    def write_failure(self, message: str, error: BaseException) -> None:
        """Unless it would replace the summary of an earlier result, which a failure leaves whole."""
        path = self.destination.summary
        if path is not None and not self.destination.media.exists():
            trace = "".join(traceback.format_exception(error))
            args = self.sample.record if self.sample.is_text else self.sample.request.to_fields()
            summary = {"args": args, "status": "error", "message": message, "stack_trace": trace, "outputs": []}
            with suppress(OSError), atomic(path) as scratch:  # The disk itself may be what failed.
                _dump(summary, scratch)

    def _set_aside(self) -> None:
        """The clip goes last, so a run that is killed before then does all of this again."""
        old = self.destination.as_made(self.stored)
        if not old.media.is_file():
            return
        tag = f".old-{digest(old.record)[:8]}"
        for path in filter(Path.is_file, old.paths):
            if path != old.media:
                with atomic(_tagged(path, tag)) as scratch:
                    shutil.copyfile(path, scratch)
        kept = old.media.replace(_tagged(old.media, tag))
        if self.status != "to replace":
            warn(f"{self.sample.name}: {self.outdated}, so it was made again. The old result is {kept}.")


def actions_of(result: FinishedSample) -> np.ndarray | None:  # [frames - 1, width]
    """Those that were predicted, or else those that the clip follows."""
    summary = result.summary()
    record = summary["args"]
    rows = summary["outputs"][0]["content"].get("action") or record.get("actions")
    if record.get("action_path") and not rows:
        rows = stored_actions(unchanged_input(result, "action_path", record["action_path"]))
    if isinstance(rows, dict):  # A causal checkpoint's file may also name each row's domain.
        rows = rows["action"]
    return np.array(rows[: record["num_frames"] - 1], np.float32) if rows else None


def unchanged_input(result: FinishedSample, name: str, path: str) -> str:
    if input_digest(name, path) != result.run["input_sha256"].get(name):
        raise InputError(f"{result.path.parent}: its {name} {path} has changed since. Run `cosmos3 generate` again.")
    return path


def names_a_file(output: Path) -> bool:
    return output.suffix.lower() in (*SUFFIXES, *OTHER_MEDIA_SUFFIXES) and not os.path.isdir(output)  # noqa: PTH112


def _tagged(path: Path, tag: str) -> Path:
    """A name that gets too long loses its middle, as its end tells a sample's files apart."""
    name = path.stem + tag + path.suffix
    while len(os.fsencode(name)) > MAX_NAME_BYTES:
        middle = len(name) // 2
        name = name[: middle - 1] + name[middle:]
    return path.with_name(name)


def _suffix_in_folder(num_frames: int) -> str:
    return ".jpg" if num_frames == 1 else ".mp4"


def _control_frames(hint: str, job: MediaJob) -> Iterator[np.ndarray]:
    """A control video as the model saw it."""
    assert job.inputs.controls is not None
    for start in range(0, job.request.num_frames, CONTROL_FRAMES_AT_ONCE):
        indexes = range(job.request.num_frames)[start : start + CONTROL_FRAMES_AT_ONCE]
        yield to_bytes(job.inputs.controls.pixels(hint, indexes, job.request) / 2 + 0.5)


def _dump(value: Any, path: Path) -> None:
    # A path that is not valid UTF-8 holds lone surrogates, whose backslash form is also their JSON escape.
    text = json.dumps(value, indent=2, ensure_ascii=False) + "\n"
    path.write_text(text, encoding="utf-8", errors="backslashreplace")

"""Where a sample's files go, whether they are already there, and writing them."""

import json
import os
import shutil
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from cosmos3.batch.corrections import corrections_since
from cosmos3.batch.planning import Plan
from cosmos3.batch.replacements import Replacements
from cosmos3.batch.results import RECORD, SUMMARY
from cosmos3.engine.interface import Completion, Job, MediaJob, Output
from cosmos3.engine.tasks import clip_of
from cosmos3.errors import InputError, warn
from cosmos3.media.atomic import atomic, atomic_group, check_writable
from cosmos3.media.fetch import digest
from cosmos3.media.pixels import to_bytes
from cosmos3.media.write import SUFFIXES, check_format, encode
from cosmos3.request.documents import read_mapping
from cosmos3.request.files import REPORT_KEYS
from cosmos3.request.schema import Request

OTHER_MEDIA_SUFFIXES = (".avi", ".bmp", ".json", ".m4v", ".mkv", ".mov", ".tif", ".tiff", ".webm", ".webp")
PREDICTS_ACTIONS = ("inverse_dynamics", "policy")
CONTROL_FRAMES_AT_ONCE = 32
REJECTED = "it was rejected"
FileId = tuple[int, int]


@dataclass(frozen=True)
class Destination:
    media: Path
    record: Path
    summary: Path | None = None  # The framework's sample_outputs.json.
    actions: Path | None = None
    controls: Mapping[str, Path] = field(default_factory=dict)  # By hint.

    @classmethod
    def of(cls, output: Path, plan: Plan) -> "Destination":
        """`output` is one file, or a folder that gets a subfolder for each sample, as in NVIDIA's framework."""
        request, num_frames = plan.request, plan.record["num_frames"]
        if output.suffix.lower() == ".txt" and plan.is_text:
            return cls(output, output.with_suffix(".json"))
        if not names_a_file(output):
            folder, suffix = output / request.name, ".jpg" if num_frames == 1 else ".mp4"
            record, summary = folder / RECORD, folder / SUMMARY
            if plan.is_text:
                return cls(folder / "reasoner_text.txt", record, summary)
            controls = {hint: folder / f"control_{hint}{suffix}" for hint in request.hints}
            return cls(folder / f"vision{suffix}", record, summary, controls=controls)
        if plan.is_text:
            raise InputError(f"{output}: the reasoner writes text. Give -o a .txt file or a folder.")
        check_format(output, num_frames, request.enable_sound)
        actions = output.with_suffix(".action.json") if request.mode in PREDICTS_ACTIONS else None
        return cls(output, output.with_suffix(".json"), actions=actions)

    @property
    def paths(self) -> list[Path]:
        """In the order of writing. A run killed at any point leaves no output without its record."""
        return list(filter(None, (self.record, self.actions, *self.controls.values(), self.media, self.summary)))

    def unfinished(
        self, asked: Plan, overwrite: bool, inputs: Collection[FileId], replacements: Replacements | None
    ) -> "Unfinished | None":
        """What is left to do, if anything. Refuses to write where that would lose something."""
        stored = read_record(self.record)
        plan = replacements.current(asked, stored) if replacements else asked
        todo = Unfinished(plan, self, partial(self.unfinished, asked, overwrite, inputs, replacements))
        if replacements and replacements.is_due(plan.request.name, stored):  # Whatever request made it.
            self._check_writable(inputs)
            return replace(todo, outdated=REJECTED)
        faults = corrections_since(stored, plan.record, plan.request) if stored else {}
        made = self._as_made(stored) if faults else self
        difference = made._difference(stored, plan, {name for fields in faults.values() for name in fields})
        is_stale = difference is None and stored["run"].get("input_sha256") != plan.record["run"]["input_sha256"]
        if difference is None and not is_stale and made._is_complete(stored) and not (faults and overwrite):
            if faults:
                wrong = "; ".join(faults)
                warn(f"{made.media}: was made before a correction: {wrong}. Pass --overwrite to make it again.")
            # As text, since Python takes 1 for true.
            if len({json.dumps(_field(record, "extra"), sort_keys=True) for record in (stored, plan.record)}) == 1:
                return None
            self._check_writable(inputs)
            return replace(todo, only_labels=True)
        self._check_writable(inputs)
        results = [path for path in (self.media, *self.paths) if path.exists() and _read(path, "status") != "error"]
        if results and difference is not None and not overwrite:
            raise InputError(f"{results[0]}: exists, and {difference}. Choose another output, or pass --overwrite.")
        outdated = "its input files changed" if is_stale else "its result has been corrected" if faults else None
        # The same request may already have been saved in another format, beside the same record.
        siblings = stored["run"].get("output_sha256", {}) if difference is None and not outdated else {}
        return replace(todo, outdated=None if overwrite else outdated, siblings=siblings)

    def _check_writable(self, inputs: Collection[FileId]) -> None:
        for path in dict.fromkeys((self.media, *self.paths)):
            if not file_ids([path]).isdisjoint(inputs):
                raise InputError(f"{path}: is an input, and would be overwritten. Choose another output with -o.")
            check_writable(path, overwrite=True)

    def _as_made(self, stored: dict[str, Any]) -> "Destination":
        """A correction or an edit may have turned a still into a clip, which in a folder has another name."""
        if self.summary is None or (num_frames := stored.get("num_frames")) is None:
            return self
        suffix = ".jpg" if num_frames == 1 else ".mp4"
        controls = {hint: path.with_suffix(suffix) for hint, path in self.controls.items()}
        return replace(self, media=self.media.with_name(f"vision{suffix}"), controls=controls)

    def _difference(self, stored: dict[str, Any], plan: Plan, corrected: Collection[str]) -> str | None:
        """Why the files here are not this request's. New bytes in its input files do not make another request."""
        if not stored:
            return "no run record says what made it"
        planned, then, now = plan.record, stored["run"], plan.record["run"]
        moved = then.get("input_sha256") == now["input_sha256"]  # Paths may differ, if they lead to the same bytes.
        free = (*REPORT_KEYS, "extra", *corrected, *(() if moved else plan.from_media))
        for key in dict.fromkeys([*planned, *stored]):
            old, new = {key: _field(stored, key)}, {key: planned.get(key)}
            if key not in free and old != new and not (moved and _without_paths(old) == _without_paths(new)):
                return f"was made with another {key}"
        # A record written by another release, or on another device, still matches.
        for key, noun in (("commit", "checkpoint"), ("dtype", "dtype")):
            if then.get(key) != now[key]:
                return f"was made with another {noun}"
        if now.get("guardrails") and not then.get("guardrails"):
            return "was made without guardrails"
        made = then.get("output_sha256")
        if made is not None and self.media.is_file() and digest(self.media) != made.get(self.media.suffix.lower()):
            return "is not the file that its record describes"
        return None

    def _is_complete(self, stored: dict[str, Any]) -> bool:
        if self.summary is not None and _read(self.summary, "args", "run") != stored["run"]:
            return False
        return all(path.is_file() for path in self.paths)


@dataclass(frozen=True)
class Unfinished:
    plan: Plan
    destination: Destination
    check_again: Callable[[], "Unfinished | None"]  # Another command may have written there since.
    outdated: str | None = None  # Why the old result is set aside.
    siblings: dict[str, str] = field(default_factory=dict)
    only_labels: bool = False

    @property
    def replaces_rejected(self) -> bool:
        return self.outdated == REJECTED

    def relabel(self) -> None:
        """The record goes last, so a run that is killed before then does this again."""
        to, record = self.destination, read_record(self.destination.record) | {"extra": self.plan.record["extra"]}
        with atomic_group(list(filter(None, (to.summary, to.record)))) as scratch:
            if to.summary is not None:
                _dump(read_mapping(to.summary) | {"args": record}, scratch[to.summary])
            _dump(record, scratch[to.record])

    def write(self, job: Job, output: Output | Completion, facts: dict[str, Any]) -> None:
        """`facts` go into the record's `run`."""
        to = self.destination
        if isinstance(output, Completion):
            if output.finish_reason == "length":
                warn(f"{self.plan.request.name}: the text was cut off at max_new_tokens.")
            file: Any = output.text.encode()
            record, content = self.plan.record, dict[str, Any](reasoner_text=output.text)
        else:
            file = output.content.result() if isinstance(output.content, Future) else output.content
            record, content = output.record, {} if output.action is None else {"action": output.action.tolist()}
            facts = facts | content
            if (original := self.plan.record["run"].get("original_seed")) is not None:
                facts["original_seed"] = original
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
                _dump(_summary(record, "success", None, None, outputs), scratch[to.summary])
            if self.outdated:
                self._set_aside()

    def write_failure(self, message: str, error: BaseException) -> None:
        """Unless it would replace the summary of an earlier result, which a failure leaves whole."""
        if (path := self.destination.summary) is not None and not self.destination.media.exists():
            trace = "".join(traceback.format_exception(error))
            args = self.plan.record if self.plan.is_text else self.plan.request.to_fields()
            with suppress(OSError), atomic(path) as scratch:  # The disk itself may be what failed.
                _dump(_summary(args, "error", message, trace, []), scratch)

    def _set_aside(self) -> None:
        """The clip goes last, so a run that is killed before then does all of this again."""
        to = self.destination
        old = to._as_made(read_record(to.record))
        if old.media.is_file():
            tag = f".old-{digest(old.record)[:8]}"
            for path in filter(Path.is_file, old.paths):
                if path != old.media:
                    with atomic(path.with_stem(path.stem + tag)) as scratch:
                        shutil.copyfile(path, scratch)
            kept = old.media.replace(old.media.with_stem(old.media.stem + tag))
            if not self.replaces_rejected:
                warn(f"{self.plan.request.name}: {self.outdated}, so it was made again. The old result is {kept}.")


def names_a_file(output: Path) -> bool:
    return output.suffix.lower() in (*SUFFIXES, *OTHER_MEDIA_SUFFIXES) and not os.path.isdir(output)  # noqa: PTH112


def file_ids(paths: Iterable[str | Path]) -> set[FileId]:
    """Of those that exist. Unlike names, these see through links and letter case."""
    ids = set()
    for path in paths:
        with suppress(OSError, ValueError):
            status = Path(path).stat()
            ids.add((status.st_dev, status.st_ino))
    return ids


def _control_frames(hint: str, job: MediaJob) -> Iterator[np.ndarray]:
    """A control video as the model saw it."""
    assert job.inputs.controls is not None
    for start in range(0, job.request.num_frames, CONTROL_FRAMES_AT_ONCE):
        indexes = range(job.request.num_frames)[start : start + CONTROL_FRAMES_AT_ONCE]
        yield to_bytes(job.inputs.controls.pixels(hint, indexes, job.request) / 2 + 0.5)


def _read(path: Path, *keys: str) -> Any:
    """The value under `keys` in a JSON file; None if either is missing or damaged."""
    try:
        return reduce(getitem, keys, read_mapping(path))
    except (InputError, KeyError, TypeError):
        return None


def read_record(path: Path) -> dict[str, Any]:
    """Empty if there is no record of a finished output."""
    match record := _read(path):
        # The first release stored no digest of a text.
        case {"run": {"output_sha256": dict()}} | {"mode": "reasoner", "run": {"input_sha256": dict()}}:
            return record
    return {}


def _field(record: dict[str, Any], key: str) -> Any:
    """Fields that a later release adds are absent from an older record; their defaults keep its meaning."""
    if key in record or (info := Request.model_fields.get(key)) is None or info.is_required():
        return record.get(key)
    return to_jsonable_python(info.default)


def _without_paths(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_paths(inner) for key, inner in value.items() if not key.endswith("_path")}


def _summary(
    args: dict[str, Any], status: str, message: str | None, trace: str | None, outputs: Sequence[Any]
) -> dict[str, Any]:
    return {"args": args, "status": status, "message": message, "stack_trace": trace, "outputs": outputs}


def _dump(value: Any, path: Path) -> None:
    # A path that is not valid UTF-8 holds lone surrogates, whose backslash form is also their JSON escape.
    text = json.dumps(value, indent=2, ensure_ascii=False) + "\n"
    path.write_text(text, encoding="utf-8", errors="backslashreplace")

"""What `generate` does with a sample depends on what is already at its output.

- Nothing, a part of its result, or a failure: the sample is made.
- The result of the same request, checkpoint and dtype: it is skipped, even with `--overwrite`, and even if its media
  have moved. That includes a result of an earlier release, so delete it to have it made by this one.
- That result with other labels: its record is updated, and no weights are loaded.
- That result, but an image, video, action or adapter file has changed: it is made again. The old files are kept as
  `*.old-<digest>.*`, unless you pass `--overwrite`.
- A rejected clip: it is made again with a new seed, even if you have edited its row. The old files stay until the new
  ones are made, and are then kept in the same way. A rejected clip of `inverse_dynamics` stays rejected, since any seed
  shows the same input.
- The result of another request, or a file that was edited or has no record: this is an error, unless you pass
  `--overwrite`. One of the run's own inputs is never overwritten.

A replacement's seed follows from the sample's name and last seed. It is at least 2**31, and no other sample of the
batch or the folder has it. The record holds it as `seed`, and the sample's own as `run.original_seed`.
`run.rejections_before` counts the rejections until then, which tells the rounds of a review apart.

Several commands may write to one folder. Each locks a sample while making it, so the same command run twice shares the
work. A sample that another request made meanwhile fails, unless you pass `--overwrite`. On a file system without
`flock`, you get a warning to run one command at a time.
"""

import hashlib
import itertools
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from cosmos3.batch.destinations import Destination, Work, names_a_file
from cosmos3.batch.index import RECORD, Index
from cosmos3.batch.planning import PlannedSample, has_same_inputs, input_files
from cosmos3.checkpoint.source import has_same_weights, is_same_built_in
from cosmos3.errors import InputError, warn
from cosmos3.media.atomic import check_writable
from cosmos3.request.documents import read_mapping
from cosmos3.request.files import REPORT_KEYS
from cosmos3.request.locations import digest, episode_path, is_episode
from cosmos3.request.migrations import may_differ, recorded_value

SEEDS = 2**32  # All that numpy's noise takes, and all that torch's tells apart on a CPU.


class BatchOutput:
    """One file, or a folder. `sources` are the files that the samples were read from, and are never overwritten."""

    def __init__(
        self,
        path: Path,
        samples: Sequence[PlannedSample],
        sources: Iterable[str | Path],
        overwrite: bool,
        needs_guardrails: bool,
    ) -> None:
        self.path, self.samples = path, samples
        self.overwrite, self.needs_guardrails = overwrite, needs_guardrails
        is_text_file = path.suffix.lower() == ".txt" and any(sample.is_text for sample in samples)
        self.index = None if is_text_file or names_a_file(path) else Index(path)
        self._asked = {sample.name: sample for sample in samples}
        media = (file for sample in samples if sample.is_complete for file in input_files(sample.request))
        self._inputs = _file_ids({*sources, *media})

    def check(self) -> None:
        """What would be wrong for every sample."""
        if self.index is not None:
            self.index.decisions.check()
        elif len(self.samples) > 1:
            raise InputError(f"{self.path}: is one file, but there are {len(self.samples)} samples. Give -o a folder.")

    def stored_record(self, name: str) -> dict[str, Any]:
        """Empty if there is no record of a finished output."""
        record = _read(self.path.with_suffix(".json") if self.index is None else self.path / name / RECORD)
        match record:
            # The first release stored no digest of a text.
            case {"run": {"output_sha256": dict()}} | {"mode": "reasoner", "run": {"input_sha256": dict()}}:
                return record
        return {}

    def work_for(self, name: str) -> Work:
        """Refuses to write where that would lose something. Another command may change the answer at any time."""
        destination = Destination.of(self.path, self._asked[name])
        stored = self.stored_record(name)
        sample = self.with_current_seed(self._asked[name], stored)
        if self._is_rejected(name, stored):  # Whatever request made it.
            self._check_writable(destination)
            return Work("to replace", sample, destination, stored, outdated="it was rejected")
        made = destination.as_made(stored)
        difference = self._difference(stored, sample, made)
        if difference is not None:
            self._check_writable(destination)
            paths = (destination.media, *destination.paths)
            results = [path for path in paths if path.exists() and _read(path).get("status") != "error"]
            if results and not self.overwrite:
                raise InputError(f"{results[0]}: exists, and {difference}. Choose another output, or pass --overwrite.")
            return Work("to make", sample, destination, stored)
        is_current = has_same_inputs(stored["run"], sample.record["run"])
        is_finished = is_current and _is_complete(made, stored)
        if is_finished and _labels(stored) == _labels(sample.record):
            return Work("done", sample, made, stored)
        self._check_writable(destination)
        if is_finished:
            return Work("to relabel", sample, made, stored)
        if not is_current:
            return Work("to make", sample, destination, stored, None if self.overwrite else "its input files changed")
        return _completion(sample, destination, stored)

    def with_current_seed(self, sample: PlannedSample, stored: dict[str, Any]) -> PlannedSample:
        """The seed that the sample has come to is that of the stored record, unless its clip is rejected."""
        name, original = sample.name, sample.request.seed
        if self.index is None or sample.is_text or original is None:
            return sample
        follows = bool(stored) and original in (stored.get("seed"), stored["run"].get("original_seed"))
        seed = stored["seed"] if follows else original
        if not follows or self._is_rejected(name, stored):
            rejected = {file.seed for file in self.index.decisions.about(name).values() if file.is_rejected}
            while seed in rejected:
                seed = self._seed_after(name, seed)
        if seed == original:
            return sample
        replacement = {"original_seed": original, "rejections_before": self.index.decisions.count_rejections()}
        record = sample.record | {"seed": seed, "run": sample.record["run"] | replacement}
        return replace(sample, request=sample.request.with_fields(seed=seed), record=record)

    def _difference(self, stored: dict[str, Any], sample: PlannedSample, made: Destination) -> str | None:
        """Why the files here are not this request's. New bytes in its input files do not make another request."""
        if not stored:
            return "no run record says what made it"
        then, now = stored["run"], sample.record["run"]
        is_current = has_same_inputs(then, now)
        free = may_differ(stored, sample.request).union(() if is_current else sample.from_media)
        for name in _changed_fields(stored, sample.record, ignores_paths=is_current):
            if name not in free:
                return f"was made with another {name}"
        # A record written by another release, or on another device, still matches.
        if not has_same_weights(then, now) and not is_same_built_in(then, now):
            return "was made with another checkpoint"
        for option in ("quantization", "dtype"):
            if then.get(option) != now.get(option):
                return f"was made with another {option}"
        if self.needs_guardrails and not then.get("guardrails"):
            return "was made without guardrails"
        digests = then.get("output_sha256")
        file = made.media
        if digests is not None and file.is_file() and digest(file) != digests.get(file.suffix.lower()):
            return "is not the file that its record describes"
        return None

    def _check_writable(self, destination: Destination) -> None:
        for path in dict.fromkeys((destination.media, *destination.paths)):
            if _file_ids([path]) & self._inputs:
                raise InputError(f"{path}: is an input, and would be overwritten. Choose another output with -o.")
            check_writable(path, overwrite=True)

    def _is_rejected(self, name: str, stored: dict[str, Any]) -> bool:
        """Whether the stored clip is rejected, and another seed would change it."""
        if self.index is None or not stored:
            return False
        digests = stored["run"].get("output_sha256", {}).values()
        is_rejected = any(self.index.decisions.of(name, str(sha256)).is_rejected for sha256 in digests)
        if is_rejected and stored.get("mode") == "inverse_dynamics":
            warn("A rejected clip of inverse_dynamics is left out and not made again, as it only shows its input.")
            return False
        return is_rejected

    def _seed_after(self, name: str, seed: int) -> int:
        """From the upper half of the range. Seeds that follow from a name, and most typed ones, are in the lower."""
        hashes = (hashlib.sha256(f"{name}\n{seed}\n{attempt}".encode()).digest() for attempt in itertools.count())
        candidates = (int.from_bytes(hash[:4]) | SEEDS // 2 for hash in hashes)
        return next(new for new in candidates if self._seed_owners.setdefault(new, name) == name)

    @cached_property
    def _seed_owners(self) -> dict[int, str]:
        """Each seed of this batch and of the folder, now or before, and the sample that has it."""
        assert self.index is not None
        pairs = [*self.index.decisions.seeds().items()]
        pairs += [(result.seed, result.name) for result in self.index.results.all()]
        pairs += [(sample.request.seed or 0, sample.name) for sample in self.samples]
        return {seed % SEEDS: name for seed, name in pairs}


def refuse_output_in_dataset(output: Path, sources: Iterable[str | Path]) -> None:
    for root in {episode_path(path).root for path in map(str, sources) if is_episode(path)}:
        if output.resolve().is_relative_to(root.resolve()):
            raise InputError(
                f"{output}: lies inside the dataset {root}, which is never changed. Give -o another place."
            )


def _completion(sample: PlannedSample, destination: Destination, stored: dict[str, Any]) -> Work:
    """For a result that lacks a file, or is asked for in another format. It is made again as it was, if it can be."""
    if not sample.is_text and recorded_value(stored, "guidance_rounding") == "separate":
        as_made = {"guidance_rounding": "separate"}
        sample = replace(sample, request=sample.request.with_fields(**as_made), record=sample.record | as_made)
    changed = set(_changed_fields(stored, sample.record, ignores_paths=True)) - {"guidance_rounding", "preset"}
    if changed or not has_same_weights(stored["run"], sample.record["run"]):
        return Work("to make", sample, destination, stored, outdated="this release gives another result")
    return Work("to make", sample, destination, stored, siblings=stored["run"].get("output_sha256", {}))


def _changed_fields(stored: dict[str, Any], planned: dict[str, Any], ignores_paths: bool) -> list[str]:
    changed = []
    for name in dict.fromkeys([*planned, *stored]):
        old, new = recorded_value(stored, name), planned.get(name)
        if old == new or name in (*REPORT_KEYS, "extra") or (name not in planned and not old):
            continue
        if not ignores_paths or _without_paths({name: old}) != _without_paths({name: new}):
            changed.append(name)
    return changed


def _without_paths(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_paths(inner) for key, inner in value.items() if not key.endswith("_path")}


def _labels(record: dict[str, Any]) -> str:
    return json.dumps(recorded_value(record, "extra"), sort_keys=True)  # As text, since Python takes 1 for true.


def _is_complete(made: Destination, stored: dict[str, Any]) -> bool:
    if made.summary is not None:
        args = _read(made.summary).get("args")
        if not isinstance(args, dict) or args.get("run") != stored["run"]:
            return False
    return all(path.is_file() for path in made.paths)


def _read(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    try:
        return read_mapping(path)
    except InputError:
        return {}


def _file_ids(paths: Iterable[str | Path]) -> set[tuple[int, int]]:
    """Of those that exist. Unlike names, these see through links and letter case."""
    ids = set()
    for path in paths:
        with suppress(OSError, ValueError):
            status = Path(path).stat()
            ids.add((status.st_dev, status.st_ino))
    return ids

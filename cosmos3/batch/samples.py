"""From sample files and overrides to resolved requests, with every fault reported at once."""

import unicodedata
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Self, TypeVar

from cosmos3.errors import InputError, warn
from cosmos3.request.files import Sample, expand, sample_readers
from cosmos3.request.plans import overridden_parts
from cosmos3.request.resolve import ModelProfile, resolve
from cosmos3.request.schema import Request
from cosmos3.request.sources import ConfigSource, parse_source, stack

T = TypeVar("T")
R = TypeVar("R")
# A record's null in these says that the run had none, which a default of this entry point must not undo.
KEPT_UNSET = ("flow_shift", "guidance_interval")


@dataclass(frozen=True)
class Overrides:
    config: ConfigSource  # Weaker than a sample.
    flags: ConfigSource  # Stronger.


class Faults:
    """Collects `InputError`s, and at the end of its `with` block raises one that lists all that were not taken."""

    def __init__(self, keep_going: bool = False) -> None:
        self.keep_going = keep_going
        self._lines: dict[str, None] = {}  # In order, without repeats.
        self.count = 0  # Of the items that failed.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._lines and (error is None or isinstance(error, InputError)):
            raise InputError("\n".join(self._lines | dict.fromkeys(str(error or "").splitlines()))) from None

    @property
    def stop_the_run(self) -> bool:
        return bool(self._lines) and not self.keep_going

    def each(self, items: Iterable[T], check: Callable[[T], R]) -> list[R]:
        """The results of the items that pass `check`."""
        results = []
        for item in items:
            try:
                results.append(check(item))
            except InputError as error:
                self.add(str(error))
        return results

    def add(self, message: str) -> None:
        self._lines |= dict.fromkeys(message.splitlines())
        self.count += 1

    def take(self) -> list[str]:
        """For a caller that reports them itself, and goes on."""
        lines, self._lines = list(self._lines), {}
        return lines

    def flat(self, items: Iterable[T], check: Callable[[T], Iterable[R]]) -> list[R]:
        return [result for results in self.each(items, check) for result in results]


def for_each(items: Iterable[T], check: Callable[[T], R]) -> list[R]:
    """Apply `check` to every item, and raise one error that lists all that failed."""
    with Faults() as faults:
        return faults.each(items, check)


def load_samples(patterns: Iterable[str], faults: Faults | None = None) -> list[Sample]:
    """With `faults`, bad samples are left out and reported there."""
    with nullcontext(faults) if faults else Faults() as found:
        files = dict.fromkeys(found.flat(patterns, expand))  # Patterns may overlap.
        return found.each(found.flat(files, sample_readers), lambda read: read())


def resolve_samples(samples: Sequence[Sample], overrides: Overrides, model: ModelProfile) -> list[Request]:
    with Faults() as faults:
        return faults.flat(samples, Resolver(overrides, model))


class Resolver:
    """Gives the requests of one sample after another, and refuses a name that is already taken."""

    def __init__(self, overrides: Overrides, model: ModelProfile) -> None:
        self.overrides, self.model = overrides, model
        self._named: dict[str, str] = {}
        self._overridden: set[str] = set()  # Parts of a plan. The first sample to override each speaks for all.

    def __call__(self, sample: Sample) -> list[Request]:
        source = sample.config.source
        given = stack([self.overrides.config, sample.config, self.overrides.flags], source)
        for part, warning in overridden_parts(self.overrides.config, sample.config, self.overrides.flags).items():
            if part not in self._overridden:
                self._overridden.add(part)
                warn(warning)
        # Systems spell an accented letter in two ways, and a name must mean one folder and one seed on all.
        name = unicodedata.normalize("NFC", given.fields.get("name", sample.default_name)).strip()
        count = given.fields.get("num_outputs", 1)
        names = [f"{name}/{index}" for index in range(count)] if count > 1 else [name]
        for taken in names:
            if (key := taken.casefold()) in self._named:  # Some file systems ignore case.
                raise InputError(f"{source}: name {taken!r} is also used by {self._named[key]}. Rename one.")
            self._named[key] = source
        # An unset seed follows from the sample alone, so that a batch can be resumed, split or moved.
        text = f"{name}\n{given.fields.get('prompt', '')}".encode(errors="replace")
        seed = given.fields.get("seed", zlib.crc32(text) >> 1)
        unset = {key: None for key in KEPT_UNSET if key in sample.unset and key not in given.fields}
        requests = []
        for index, own_name in enumerate(names):
            own = parse_source({"name": own_name, "seed": seed + index}, given.sources.get("seed", source))
            requests.append(resolve(stack([given, own], source), "files", self.model).model_copy(update=unset))
        return requests

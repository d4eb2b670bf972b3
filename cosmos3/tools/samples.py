"""From sample files and overrides to resolved requests, with every fault reported at once."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from cosmos3.errors import InputError
from cosmos3.request.files import Sample, expand, read_samples
from cosmos3.request.layers import Layer, parse_layer, stack
from cosmos3.request.resolve import ModelProfile, resolve
from cosmos3.request.schema import Request

T = TypeVar("T")
R = TypeVar("R")
MAX_FAULTS_SHOWN = 50


@dataclass(frozen=True)
class Overrides:
    config: Layer  # Weaker than a sample.
    flags: Layer  # Stronger.


def for_each(items: Iterable[T], check: Callable[[T], R]) -> list[R]:
    """Apply `check` to every item, and raise one error that lists all that failed."""
    results = []
    faults: dict[str, None] = {}  # In order, without repeats.
    for item in items:
        try:
            results.append(check(item))
        except InputError as error:
            faults |= dict.fromkeys(str(error).splitlines())
    if faults:
        more = [f"... and {len(faults) - MAX_FAULTS_SHOWN} more."] if len(faults) > MAX_FAULTS_SHOWN else []
        raise InputError("\n".join([*list(faults)[:MAX_FAULTS_SHOWN], *more]))
    return results


def load_samples(patterns: Iterable[str]) -> list[Sample]:
    return [sample for samples in for_each(expand(patterns), read_samples) for sample in samples]


def resolve_samples(samples: Sequence[Sample], overrides: Overrides, model: ModelProfile) -> list[Request]:
    named: dict[str, str] = {}

    def requests_of(sample: Sample) -> list[Request]:
        source = sample.layer.source
        given = stack([overrides.config, sample.layer, overrides.flags], source)
        name = given.fields.get("name", sample.default_name)
        # An unset seed follows from the sample alone, so that a batch can be resumed, split or moved.
        seed = given.fields.get("seed", zlib.crc32(f"{name}\n{given.fields.get('prompt', '')}".encode()) >> 1)
        count = given.fields.get("num_outputs", 1)
        requests = []
        for index in range(count):
            own = parse_layer({"name": f"{name}/{index}" if count > 1 else name, "seed": seed + index}, source)
            requests.append(request := resolve(stack([given, own], source), "files", model))
            if (key := request.name.casefold()) in named:  # Some file systems ignore case.
                raise InputError(f"{source}: name {request.name!r} is also used by {named[key]}. Rename one.")
            named[key] = source
        return requests

    return [request for requests in for_each(samples, requests_of) for request in requests]

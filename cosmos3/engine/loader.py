"""The one way from a checkpoint's name to what runs it, behind every entry point."""

import functools
import os
from dataclasses import dataclass, field, replace
from typing import Any, Self

from cosmos3.checkpoint.config import Checkpoint, find_checkpoint, open_checkpoint
from cosmos3.checkpoint.source import locate
from cosmos3.engine.guardrail import Guardrail
from cosmos3.errors import InputError
from cosmos3.runtime.placement import Placement


@dataclass(frozen=True)
class Capacity:
    max_queue: int = 64  # Jobs in the engine, running ones included.
    cache_tokens: int | None = None  # None: as many as suit the memory.
    # Each media job runs alone, in all of the memory, so that neither its plan nor its last bits depend on the others.
    exclusive_media: bool = False


@dataclass(frozen=True)
class Loader:
    """A checkpoint, and how to run it. It holds no weights, so check requests against it first."""

    checkpoint: Checkpoint
    placement: Placement
    guardrails: bool | None = None
    capacity: Capacity = field(default_factory=Capacity)
    checker: Any = None  # In place of NVIDIA's.
    hub_options: dict[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        self.checkpoint.check_layout(self.placement.layout)

    @classmethod
    def open(
        cls,
        model: str | os.PathLike[str] | None,
        revision: str | None,
        placement: Placement,
        guardrails: bool | None = None,
        capacity: Capacity | None = None,
        checker: Any = None,
        quantization: str | None = None,
        **hub_options: Any,
    ) -> Self:
        checkpoint = find_checkpoint(model, revision, quantization, **hub_options)
        return cls(checkpoint, placement, guardrails, capacity or Capacity(), checker, hub_options)

    def reopen(self) -> Self:
        """For another machine, where the checkpoint's folder may differ."""
        source = self.checkpoint.source
        found = locate(source.name, source.revision, **self.hub_options)
        if found.digest != source.digest:
            raise InputError(f"{source.name}: a replica finds other weights there. Give every node the same.")
        return replace(self, checkpoint=open_checkpoint(found, self.checkpoint.quantization.at_load))

    @functools.cached_property
    def guardrail(self) -> Guardrail:
        device = self.placement.device if self.placement.is_present else None
        return Guardrail.load(self.guardrails, self.checker, device)

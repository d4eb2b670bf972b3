"""How each step of a request attends."""

from dataclasses import dataclass
from typing import Any

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.device import Placement
from cosmos3.model.attention.plan import AttentionPlan
from cosmos3.quant.precision import Precision
from cosmos3.request.schema import Request


@dataclass(frozen=True)
class AttentionSchedule:
    in_8_bits: bool

    @classmethod
    def of(cls, checkpoint: Checkpoint, placement: Placement, request: Request) -> "AttentionSchedule":
        return cls(request.attention_8bit)

    def at(self, step: int, precision: Precision) -> AttentionPlan:
        """`step` counts from the start of its chunk."""
        return AttentionPlan(in_8_bits=self.in_8_bits and precision.native)

    def facts(self) -> dict[str, Any]:
        """For the run record."""
        return {}

"""Asking a request's policy what each step runs at, and what that really is on this device."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from cosmos3.checkpoint.config import Checkpoint, Formats
from cosmos3.errors import warn
from cosmos3.pipelines.skipping import SKIPPED
from cosmos3.quant.cards import Card
from cosmos3.quant.formats import Format, runs_natively
from cosmos3.quant.precision import A16, NATIVE, Precision
from cosmos3.quant.tuned import Policy, TunedPolicy
from cosmos3.request.schema import Request


@dataclass(frozen=True)
class PrecisionSchedule:
    policy: Policy | None
    num_steps: int  # Of a chunk. Each follows the policy anew.
    narrowest: Format  # Of the generator's linears; it names the steps.
    runs_natively: bool

    @classmethod
    def of(cls, request: Request, formats: Formats, device: torch.device | Card) -> "PrecisionSchedule":
        stored = _generator_formats(formats)
        narrowest = min(stored, key=lambda fmt: fmt.bits)
        if _asks_for_native_steps(request):
            for fmt in sorted(stored - {Format.DENSE}):
                if not runs_natively(fmt, device):
                    warn(f"{device} has no {fmt.name} matmul, so those layers run at {fmt.label(False)} in every step.")
        return cls(request.policy, request.num_inference_steps, narrowest, runs_natively(narrowest, device))

    def at(self, step: int) -> Precision:
        if self.policy is None or self.policy.use_high_precision(step % self.num_steps, self.num_steps):
            return A16
        return Precision(native=True, pinned=self.pinned)

    @property
    def reasoner(self) -> Precision:
        return NATIVE if self.policy is not None and self.policy.reasoner == "native" else A16

    @property
    def pinned(self) -> frozenset[str]:
        return frozenset(self.policy.pinned_layers if isinstance(self.policy, TunedPolicy) else ())

    def label(self, step: int) -> str:
        return self.narrowest.label(self.at(step).native and self.runs_natively)

    def trace(self, passes: Sequence[int]) -> list[str]:
        """Of a run whose steps take these passes."""
        return [self.label(step) if count else SKIPPED for step, count in enumerate(passes)]


def has_native_steps(request: Request, checkpoint: Checkpoint, device: torch.device | Card) -> bool:
    """Whether any step really quantizes its activations on this device."""
    stored = _generator_formats(checkpoint.declared_formats)
    return _asks_for_native_steps(request) and any(runs_natively(fmt, device) for fmt in stored)


def _asks_for_native_steps(request: Request) -> bool:
    policy, count = request.policy, request.num_inference_steps
    return policy is not None and not all(policy.use_high_precision(step, count) for step in range(count))


def _generator_formats(formats: Formats) -> set[Format]:
    return {fmt for block in formats["generator"] for fmt in block.values()}

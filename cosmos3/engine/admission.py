"""Device memory, promised to each request before it starts, so that none runs out."""

import weakref
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from cosmos3.errors import GenerationError
from cosmos3.model.block import Tower
from cosmos3.pipelines.footprint import OVERHEAD, block_bytes
from cosmos3.pipelines.memory import HEADROOM
from cosmos3.runtime.model import Model
from cosmos3.runtime.residency import STREAMED_BLOCKS, MemoryPlan

WORKING_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Claim:
    """A request's worst case, in bytes. The towers and `language` are weights, which requests share."""

    own: int
    reasoner: int = 0
    generator: int = 0
    language: int = 0
    held: int = 0  # The part of `own` that a rollout's history holds already.

    @property
    def alone(self) -> int:
        return _total([self])


class _Unloadable(Protocol):
    @property
    def nbytes(self) -> int: ...

    def unload(self) -> None: ...


Language = TypeVar("Language", bound=_Unloadable)  # `text` supplies it, and imports this module.


class MemoryBudget(Generic[Language]):
    def __init__(self, model: Model, language: Language) -> None:
        self.model, self.language, kind = model, language, model.device.type
        self.room = int((model.placement.budget() or 0) * HEADROOM[kind]) - OVERHEAD[kind]
        self._claims: set[Claim] = set()
        self._held: dict[int, int] = {}  # The bytes of each part of the rollouts' histories, by its `id`.

    @property
    def reserved(self) -> int:
        return self._with_held(self._claims.copy())

    @property
    def held(self) -> int:
        return sum(self._held.copy().values())

    @property
    def reasoner_stays(self) -> bool:
        """Between tokens, unless that would leave no room to work in."""
        return self._weights("reasoner") + self.language.nbytes <= self.room * (1 - WORKING_SHARE)

    def claim_for_text(self, own: int) -> Claim:
        reasoner = self._weights("reasoner", None if self.reasoner_stays else STREAMED_BLOCKS)
        return Claim(own, reasoner, language=self.language.nbytes)

    def claim_for_plan(self, plan: MemoryPlan, more: int) -> Claim:
        """A plan's peak holds at least the weights that it keeps throughout. The rest counts as its own."""
        reasoner = self._weights("reasoner") if plan.reasoner_stays else 0
        throughout = self._weights("generator", plan.blocks_throughout)
        own = plan.peak_bytes - OVERHEAD[self.model.device.type] - reasoner - throughout
        return Claim(own + more, reasoner, self._weights("generator", plan.blocks_denoising))

    def fits(self, claim: Claim) -> bool:
        """Alone it always does: a request that would not was refused when it came.

        Requests end by themselves, but rollouts need not. So one that only they keep out fails instead of waiting.
        """
        if (need := self._with_held([*self._claims, claim])) <= self.room:
            return True
        if not self._claims and self.held > claim.held:
            raise GenerationError(
                f"Open rollouts hold {self.held / 1e6:,.1f} MB, which leaves {(need - self.room) / 1e6:,.1f} MB too "
                "little for this request. Close some of them, or set a smaller window_frames."
            )
        return not self._claims

    def hold(self, parts: Iterable[tuple[object, int]]) -> None:
        """Count each part's bytes, once, until nothing refers to it."""
        for part, size in parts:
            if id(part) not in self._held:
                self._held[id(part)] = size
                weakref.finalize(part, self._held.pop, id(part), None)

    def take(self, claim: Claim) -> None:
        self._claims.add(claim)
        everything = Claim(0, self._weights("reasoner"), self._weights("generator"), self.language.nbytes)
        if self._with_held([*self._claims, everything]) > self.room:  # Earlier requests' weights must make way.
            if not any(claim.generator for claim in self._claims):
                self.model.residency.evict("generator")
            if not any(claim.language for claim in self._claims):
                self.language.unload()

    def release(self, claim: Claim) -> None:
        self._claims.discard(claim)

    def _with_held(self, claims: Collection[Claim]) -> int:
        return _total(claims) + max(self.held - sum(claim.held for claim in claims), 0)

    def _weights(self, tower: Tower, blocks: int | None = None) -> int:
        formats = self.model.weights.formats[tower][: self.model.blocks[tower].count][:blocks]
        whole = sum(block_bytes(self.model.config, block) for block in formats)
        return whole // (self.model.placement.layout.tensor if tower == "generator" else 1)


def _total(claims: Collection[Claim]) -> int:
    shared = zip(*((claim.reasoner, claim.generator, claim.language) for claim in claims), strict=True)
    return sum(map(max, shared)) + sum(claim.own for claim in claims)

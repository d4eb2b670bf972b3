"""Which blocks stay on the device. Callers name the work that they are about to do."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from cosmos3.model.block import Tower
from cosmos3.runtime.blocks import Blocks


@dataclass(frozen=True)
class MemoryPlan:
    peak_bytes: int
    reasoner_stays: bool
    # How many of the generator's blocks stay on the device in each stage; the others stream.
    blocks_preparing: int
    blocks_denoising: int
    blocks_decoding: int
    chunk_rows: int
    vae_tile: int | None

    @property
    def blocks_throughout(self) -> int:
        return min(self.blocks_preparing, self.blocks_decoding)


@dataclass(frozen=True)
class Residency:
    towers: Mapping[Tower, Blocks]

    def for_preparing(self, plan: MemoryPlan) -> None:
        self.for_text(plan.reasoner_stays)
        self.towers["generator"].keep(plan.blocks_preparing)

    def for_denoising(self, plans: Iterable[MemoryPlan]) -> None:
        self.towers["generator"].keep(min(plan.blocks_denoising for plan in plans))

    def for_next_chunk(self, plan: MemoryPlan) -> None:
        """A chunk may begin by decoding the last one, and then by encoding."""
        self.towers["generator"].keep(plan.blocks_throughout)

    def for_decoding(self, plan: MemoryPlan) -> None:
        self.towers["generator"].keep(plan.blocks_decoding)

    def for_text(self, reasoner_stays: bool) -> None:
        self.towers["reasoner"].keep(self.towers["reasoner"].count if reasoner_stays else 0)

    def evict(self, *towers: Tower) -> None:
        """By default, both."""
        for tower in towers or self.towers:
            self.towers[tower].keep(0)

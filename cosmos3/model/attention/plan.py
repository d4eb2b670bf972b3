"""How each block attends in one pass."""

from dataclasses import dataclass
from typing import NamedTuple


class BlockAttention(NamedTuple):
    backend: str
    in_8_bits: bool
    is_sparse: bool


@dataclass(frozen=True)
class AttentionPlan:
    backend: str = "sdpa"  # Of dense attention.
    in_8_bits: bool = False
    sparse_blocks: frozenset[int] = frozenset()

    def of_block(self, index: int) -> BlockAttention:
        return BlockAttention(self.backend, self.in_8_bits, index in self.sparse_blocks)

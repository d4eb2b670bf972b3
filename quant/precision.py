"""Which linears quantize their activations in one pass."""

from dataclasses import dataclass
from typing import NamedTuple

# The linears of a block, grouped by the input that they share.
LINEAR_GROUPS = ("qkv", "out", "up", "down")


def group_name(block: int, group: str) -> str:
    return f"layers.{block}.{group}"


class Pairing(NamedTuple):
    """How the guidance branches of a request are rounded together. `torch_ops` explains the method."""

    branches: int = 1  # So many rows in turn are one token.
    feedback: float = 0.0  # The share of the mean's rounding error that the first difference takes on.


UNPAIRED = Pairing()


class BlockPrecision(NamedTuple):
    """Which parts of one block quantize their activations."""

    qkv: bool
    out: bool
    up: bool
    down: bool
    pairing: Pairing = UNPAIRED


@dataclass(frozen=True)
class Precision:
    native: bool
    pinned: frozenset[str] = frozenset()  # Groups of linears that stay at A16 in a native step.

    def of_block(self, index: int, pairing: Pairing = UNPAIRED) -> BlockPrecision:
        qkv, out, up, down = (self.native and group_name(index, group) not in self.pinned for group in LINEAR_GROUPS)
        return BlockPrecision(qkv, out, up, down, pairing)


A16 = Precision(native=False)
NATIVE = Precision(native=True)

"""Which linears quantize their activations in one pass."""

from dataclasses import dataclass
from typing import NamedTuple

# The linears of a block, grouped by the input that they share.
LINEAR_GROUPS = ("qkv", "out", "up", "down")


def group_name(block: int, group: str) -> str:
    return f"layers.{block}.{group}"


class BlockPrecision(NamedTuple):
    """Which parts of one block quantize their activations."""

    qkv: bool
    out: bool
    up: bool
    down: bool
    branches: int = 1  # How many rows in turn they round together. See `torch_ops.Paired`.


@dataclass(frozen=True)
class Precision:
    native: bool
    pinned: frozenset[str] = frozenset()  # Groups of linears that stay at A16 in a native step.

    def of_block(self, index: int, branches: int = 1) -> BlockPrecision:
        qkv, out, up, down = (self.native and group_name(index, group) not in self.pinned for group in LINEAR_GROUPS)
        return BlockPrecision(qkv, out, up, down, branches)


A16 = Precision(native=False)
NATIVE = Precision(native=True)

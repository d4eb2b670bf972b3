"""The keys and values of a causal model's finished frames, as attention reads and writes them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor


@dataclass(eq=False, kw_only=True)
class FrameKV:
    """A buffer of fixed size. It is written once, so any number of forks can share it."""

    keys: list[Tensor] = field(default_factory=list)  # For each block, [tokens, kv_heads, head_dim].
    values: list[Tensor] = field(default_factory=list)
    _buffer: Tensor = field(init=False, repr=False)

    def clear(self) -> None:
        """Forget what an interrupted pass wrote."""
        self.keys, self.values = [], []

    def write(self, block: int, blocks: int, k: Tensor, v: Tensor) -> None:
        if block < len(self.keys):  # New graphs are checked by running their pass again.
            return
        if block == 0:
            self._buffer = k.new_empty(blocks, 2, *k.shape)
        self.keys.append(self._buffer[block, 0].copy_(k))
        self.values.append(self._buffer[block, 1].copy_(v))


class BlockHistory(NamedTuple):
    """A branch's history, as one block's attention needs it."""

    block: int
    blocks: int
    frames: Sequence[FrameKV]
    is_full: bool  # Until then, no two chunks attend to the same number of keys.
    null_tokens: int  # The branch's first ones, if they stand for no action.
    written: FrameKV | None  # What a clean pass writes to.

    def with_own(self, k: Tensor, v: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The keys and the values of the past frames, and then the branch's own. It may overwrite `v`."""
        if self.null_tokens:
            v[: self.null_tokens] = 0
        if self.written is not None:
            self.written.write(self.block, self.blocks, k, v)
        return [*(f.keys[self.block] for f in self.frames), k], [*(f.values[self.block] for f in self.frames), v]

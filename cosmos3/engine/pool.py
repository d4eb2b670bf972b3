"""Which blocks of the K/V cache belong to whom (Kwon et al., 2023). The tensors themselves are in `cache`."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass
class Chain:
    """The hash of each full block of a sequence. It covers all before the block too, so equal hashes mean equal K/V."""

    salt: bytes  # Whatever else changes K/V.
    hashes: list[bytes] = field(default_factory=list)

    def extend(self, contents: Sequence[int]) -> list[bytes]:
        """`contents` is the whole sequence so far."""
        for start in range(len(self.hashes) * BLOCK_TOKENS, len(contents) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
            before = self.hashes[-1] if self.hashes else self.salt
            block = ",".join(map(str, contents[start : start + BLOCK_TOKENS]))
            self.hashes.append(hashlib.sha256(before + block.encode()).digest())
        return self.hashes


@dataclass(eq=False)
class Table:
    """One sequence's blocks in order, and how many more it was promised."""

    blocks: list[int]
    promised: int
    published: int  # Its first blocks, which are full and never written again.


class BlockPool:
    def __init__(self, count: int) -> None:
        self.count, self.promised, self.evictions = count, 0, 0
        self.references = [0] * count
        self._empty = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Unreferenced but findable; least recently used first.
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle) - self.promised

    def open(self, hashes: Sequence[bytes], most: int) -> Table | None:
        """Share the longest known prefix of `hashes`, and promise the rest of `most` blocks; None if they are short."""
        shared = [self._by_hash[known] for known in takewhile(self._by_hash.__contains__, hashes)]
        if most - len(shared) + sum(block in self._idle for block in shared) > self.available:
            return None
        self.promised += most - len(shared)
        return self._share(shared, most - len(shared))

    def fork(self, parent: Table, promised: int) -> Table:
        """Share the parent's full blocks, and take over that many of its promised ones."""
        assert promised <= parent.promised
        parent.promised -= promised
        return self._share(parent.blocks[: parent.published], promised)

    def grow(self, table: Table, blocks: int) -> None:
        while len(table.blocks) < blocks:
            assert table.promised > 0, "A sequence outgrew its reservation."
            table.promised -= 1
            self.promised -= 1
            table.blocks.append(block := self._empty.pop() if self._empty else self._evict())
            self.references[block] = 1

    def publish(self, table: Table, hashes: Sequence[bytes]) -> None:
        """Let others find the first `len(hashes)` blocks, which are now written."""
        for index in range(table.published, len(hashes)):
            if hashes[index] not in self._by_hash:
                self._by_hash[hashes[index]], self._hash_of[table.blocks[index]] = table.blocks[index], hashes[index]
        table.published = len(hashes)

    def close(self, table: Table) -> None:
        for block in reversed(table.blocks):  # The tail goes first, as it is of no use without the head.
            self.references[block] -= 1
            if self.references[block] == 0 and block in self._hash_of:
                self._idle[block] = None
            elif self.references[block] == 0:
                self._empty.append(block)
        self.promised -= table.promised
        table.blocks, table.promised, table.published = [], 0, 0

    def forget(self) -> None:
        """Nothing written so far will be found again. Sequences keep what they hold."""
        self._empty += self._idle
        for known in (self._idle, self._by_hash, self._hash_of):
            known.clear()

    def _share(self, blocks: list[int], promised: int) -> Table:
        for block in blocks:
            self.references[block] += 1
            self._idle.pop(block, None)
        return Table(blocks, promised, published=len(blocks))

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._by_hash[self._hash_of.pop(block)]
        self.evictions += 1
        return block

"""The keys and values of a causal model's finished frames, as attention reads and writes them.

Attention kernels take one run of keys. So frames live in a buffer between the prompt's keys and the chunk's own, and
a new frame takes the place of one that has left the window. Forks share the buffer, and no frame exists twice: one
that gives up its place while a fork still needs it moves to memory of its own.
"""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

GROWTH = 4  # In frames. Until the window is full, a buffer grows by so many at a time.
SMALL_BYTES = 2**18  # Of one block's keys. Fewer are copied sooner than their places are found.
FEW_FRAMES = 3  # As many as a rollout's own progress can move out at once.


@dataclass(eq=False)
class KV:
    keys: Tensor  # [tokens, kv_heads, head_dim]
    values: Tensor

    def rows(self, start: int, count: int) -> "KV":
        return KV(self.keys[start : start + count], self.values[start : start + count])

    def put(self, start: int, other: "KV") -> "KV":
        """Returns the copy."""
        place = self.rows(start, len(other.keys))
        place.keys.copy_(other.keys)
        place.values.copy_(other.values)
        return place


def _copied(*parts: KV) -> KV:
    return KV(torch.cat([part.keys for part in parts]), torch.cat([part.values for part in parts]))


@dataclass(eq=False, kw_only=True)
class FrameKV:
    """It is written once, so any number of forks can share it."""

    blocks: list[KV] = field(default_factory=list)

    def clear(self) -> None:
        """Forget what an interrupted pass wrote."""
        self.blocks = []


class BlockBuffer:
    """One block's keys and values: a prompt that ends at `first_row`, the frames, and a branch's own."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # Forks may run on different threads.
        self.storage: KV | None = None
        self.first_row = 0
        self.slots: list[weakref.ref[KV]] = []

    def joined(self, prompt: KV, frames: Sequence[KV], own: KV, room: int) -> KV:
        """All as one run, which holds while the lock does. The window has `room` for so many more frames."""
        if not frames or len(frames) * frames[0].keys.nbytes < SMALL_BYTES:
            return _copied(prompt, *frames, own)
        held = [slot() for slot in self.slots]
        leaving = [old for old, new in zip_longest(held, frames) if old is not new and old is not None]
        if len(leaving) > max(FEW_FRAMES, len(frames) // 8):
            # Another fork has gone its own way in this buffer. To change places would take two copies.
            return _copied(prompt, *frames, own)
        for frame in leaving:
            frame.keys, frame.values = frame.keys.clone(), frame.values.clone()
        # If this is interrupted, the frames keep the old buffer, and the next call makes a new one.
        storage, self.storage, self.slots = self.storage, None, []
        size = len(frames[0].keys)
        needed = len(frames) * size + len(own.keys)
        if storage is None or len(prompt.keys) > self.first_row or self.first_row + needed > len(storage.keys):
            storage = self._allocate(prompt, needed + min(room, GROWTH) * size)
            held = []
        for index, frame in enumerate(frames):
            if index >= len(held) or held[index] is not frame:
                place = storage.put(self.first_row + index * size, frame)
                frame.keys, frame.values = place.keys, place.values
        self.storage, self.slots = storage, [weakref.ref(frame) for frame in frames]
        start = self.first_row - len(prompt.keys)
        storage.put(start, prompt)
        storage.put(self.first_row + len(frames) * size, own)
        return storage.rows(start, len(prompt.keys) + needed)

    @torch.inference_mode(False)  # Or only inference mode could write to it.
    def _allocate(self, prompt: KV, rows: int) -> KV:
        self.first_row = max(self.first_row, len(prompt.keys))
        shape = self.first_row + rows, *prompt.keys.shape[1:]
        return KV(prompt.keys.new_empty(shape), prompt.values.new_empty(shape))


class BlockHistory(NamedTuple):
    """A branch's history, as one block's attention needs it."""

    block: int
    buffer: BlockBuffer
    frames: Sequence[FrameKV]  # In the order of their places.
    room: int  # Frames to come before the window is full. Until then, no two chunks attend to as many keys.
    null_tokens: int  # The branch's first ones, if they stand for no action.
    written: FrameKV | None  # What a clean pass writes to.

    @contextmanager
    def between(self, prompt: KV, own: KV) -> Iterator[KV]:
        """The prompt's, the past frames' and the branch's own, while this is open. It may overwrite `own`."""
        if self.null_tokens:
            own.values[: self.null_tokens] = 0
        # New graphs are checked by running their pass again, which must not write twice.
        if self.written is not None and len(self.written.blocks) == self.block:
            self.written.blocks.append(KV(own.keys.clone(), own.values.clone()))
        with self.buffer.lock:
            yield self.buffer.joined(prompt, [frame.blocks[self.block] for frame in self.frames], own, self.room)

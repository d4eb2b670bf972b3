"""What a causal model remembers: the keys and values of its finished frames."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from cosmos3.model.reasoner import PromptKV
from cosmos3.model.streams import Stream


class CleanPass(NamedTuple):
    """What gives a frame its keys and values: the frame without noise, and all that it attends to."""

    streams: Sequence[Stream]
    prompt: PromptKV
    history: "History"


@dataclass(eq=False)
class PastFrame:
    """A buffer of fixed size. It is written once, so any number of forks can share it."""

    index: int  # In latent frames.
    pending: CleanPass | None  # None once it has run.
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


@dataclass(frozen=True)
class History:
    """The first `sinks` frames stay for good, and the others slide through the window."""

    window: int | None  # In latent frames, with the sinks and the frame being made. None keeps everything.
    sinks: int
    prompt_length: int  # Of the first prompt. The clock starts after it, whichever prompts follow.
    frames: tuple[PastFrame, ...] = ()

    def seen_from(self, index: int) -> "History":
        """Without the frames that have left the window by frame `index`."""
        oldest = 0 if self.window is None else index - (self.window - self.sinks - 1)
        return replace(self, frames=tuple(f for f in self.frames if f.index < self.sinks or f.index >= oldest))

    def pending(self) -> dict[PastFrame, CleanPass]:
        """The clean passes that have yet to run, in order."""
        return {frame: clean for frame in self.frames if (clean := frame.pending) is not None}

    def then(self, parts: Sequence[Sequence[Stream]], prompt: PromptKV) -> "History":
        """With more frames, each given as its streams, vision last. Each sees those before it; none has run yet."""
        history = self.seen_from(parts[0][-1].first_step)
        for streams in parts:
            index = streams[-1].first_step
            frame = PastFrame(index, CleanPass(streams, prompt, history.seen_from(index)))
            history = replace(history, frames=(*history.frames, frame))
        return history


class BlockHistory(NamedTuple):
    """A branch's history, as one block's attention needs it."""

    block: int
    blocks: int
    frames: Sequence[PastFrame]
    null_tokens: int  # The branch's first ones, if they stand for no action.
    written: PastFrame | None  # What a clean pass writes to.

    def with_own(self, k: Tensor, v: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The keys and the values of the past frames, and then the branch's own. It may overwrite `v`."""
        if self.null_tokens:
            v[: self.null_tokens] = 0
        if self.written is not None:
            self.written.write(self.block, self.blocks, k, v)
        return [*(f.keys[self.block] for f in self.frames), k], [*(f.values[self.block] for f in self.frames), v]

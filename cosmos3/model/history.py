"""A causal model remembers its finished frames as their keys and values, which are called the history.

Each finished frame takes one more pass to compute them. This clean pass has no noise, and runs at the precision of the
chunk's last step. The first `sink_frames` stay for good, and the others slide through a window of `window_frames`, so a
chunk costs the same however long the clip is. A checkpoint has a window only if its top `config.json` says that it was
trained with one. Otherwise it keeps every frame, and makes 901 at most.

The memory plan counts a full window. From Nano's shapes in bfloat16, that works out at 2.3 GB for Sim-Bimanual at
640x352, and 3.7 GB for Sim-Transfer at 832x480.

Attention reads the history in place, and forks share their common frames. While forks that differ in many frames are
open, only one reads in place, and the others copy the history in each pass.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from cosmos3.model.attention.kv_cache import GROWTH, BlockBuffer, BlockHistory, FrameKV
from cosmos3.model.reasoner import PromptKV
from cosmos3.model.streams import FRAMES_PER_LATENT, Stream

if TYPE_CHECKING:  # It imports pydantic, which the model does without.
    from cosmos3.request.schema import Request

MAX_REMEMBERED_FRAMES = 901  # Without a window, the longest clip that causal checkpoints were trained on.


def remembered_frames(request: "Request") -> int:
    """The most latent frames whose keys and values are held at once: the window's, and two chunks more."""
    if request.latent_chunk_size is None:
        return 0
    most = 1 + MAX_REMEMBERED_FRAMES // FRAMES_PER_LATENT + GROWTH
    if request.window_frames is not None:
        most = request.window_frames - 1 + 2 * request.latent_chunk_size
    is_rollout = request.num_frames == 1  # One frame opens it.
    return most if is_rollout else min(most, request.latent_frames + GROWTH)


class CleanPass(NamedTuple):
    """What gives a frame its keys and values: the frame without noise, and all that it attends to."""

    streams: Sequence[Stream]
    prompt: PromptKV
    history: "History"


@dataclass(eq=False)
class CachedFrame(FrameKV):
    index: int  # In latent frames.
    pending: CleanPass | None  # None once it has run.


class BlockBuffers(dict[int, BlockBuffer]):
    """By block. Unlike a plain dict it can be weakly referenced, which is how an engine counts its memory."""


@dataclass(frozen=True)
class History:
    """The first `sinks` frames stay for good, and the others slide through the window."""

    window: int | None  # In latent frames, with the sinks and the frame being made. None keeps everything.
    sinks: int
    prompt_length: int  # Of the first prompt. The clock starts after it, whichever prompts follow.
    frames: tuple[CachedFrame, ...] = ()
    buffers: BlockBuffers = field(default_factory=BlockBuffers, compare=False)  # Shared with its forks.

    def seen_from(self, index: int) -> "History":
        """Without the frames that have left the window by frame `index`."""
        oldest = 0 if self.window is None else index - (self.window - self.sinks - 1)
        return replace(self, frames=tuple(f for f in self.frames if f.index < self.sinks or f.index >= oldest))

    def by_block(self, blocks: int, index: int, null_tokens: int, written: FrameKV | None) -> list[BlockHistory]:
        """For a branch that begins at frame `index`."""
        frames = sorted(self.frames, key=lambda frame: self._place(frame.index, index))
        room = GROWTH if self.window is None else max(self.window - 1 - index, 0)
        buffers = [self.buffers.get(block) or self.buffers.setdefault(block, BlockBuffer()) for block in range(blocks)]
        return [BlockHistory(block, own, frames, room, null_tokens, written) for block, own in enumerate(buffers)]

    def _place(self, frame: int, index: int) -> float:
        """Keys carry their positions, so attention takes them in any order. In this one a frame keeps its place."""
        if self.window is None or frame < self.sinks:
            return frame
        if frame == index:  # Its control.
            return math.inf
        return self.sinks + (frame - self.sinks) % (self.window - self.sinks - 1)

    def pending(self) -> dict[CachedFrame, CleanPass]:
        """The clean passes that have yet to run, in order."""
        return {frame: clean for frame in self.frames if (clean := frame.pending) is not None}

    def then(self, parts: Sequence[Sequence[Stream]], prompt: PromptKV) -> "History":
        """With more frames, each given as its streams, vision last. Each sees those before it; none has run yet."""
        history = self.seen_from(parts[0][-1].first_step)
        for streams in parts:
            index = streams[-1].first_step
            frame = CachedFrame(index, CleanPass(streams, prompt, history.seen_from(index)))
            history = replace(history, frames=(*history.frames, frame))
        return history

"""What a causal model remembers: the keys and values of its finished frames."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from cosmos3.model.attention.kv_cache import FrameKV
from cosmos3.model.reasoner import PromptKV
from cosmos3.model.streams import Stream


class CleanPass(NamedTuple):
    """What gives a frame its keys and values: the frame without noise, and all that it attends to."""

    streams: Sequence[Stream]
    prompt: PromptKV
    history: "History"


@dataclass(eq=False)
class CachedFrame(FrameKV):
    index: int  # In latent frames.
    pending: CleanPass | None  # None once it has run.


@dataclass(frozen=True)
class History:
    """The first `sinks` frames stay for good, and the others slide through the window."""

    window: int | None  # In latent frames, with the sinks and the frame being made. None keeps everything.
    sinks: int
    prompt_length: int  # Of the first prompt. The clock starts after it, whichever prompts follow.
    frames: tuple[CachedFrame, ...] = ()

    def seen_from(self, index: int) -> "History":
        """Without the frames that have left the window by frame `index`."""
        oldest = 0 if self.window is None else index - (self.window - self.sinks - 1)
        return replace(self, frames=tuple(f for f in self.frames if f.index < self.sinks or f.index >= oldest))

    def is_full_at(self, index: int) -> bool:
        return self.window is not None and index >= self.window - 1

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

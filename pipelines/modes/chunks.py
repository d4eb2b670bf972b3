"""Chunks that overlap: what the next one starts from, and how they join."""

from collections import deque
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from cosmos3.media.pixels import Frame, to_bytes
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.modes.task import Frames
from cosmos3.request.schema import Request


def as_chunk(request: Request, index: int) -> Request:
    """The request for that chunk alone, which is what its caption describes."""
    prompt = request.chunk_prompts[: index + 1][-1] if request.chunk_prompts else request.prompt
    return request.model_copy(update={"num_frames": request.chunk_frames, "prompt": prompt})


def last_frames(previous: Frames, count: int) -> Tensor:  # [count, 3, height, width] in [0, 1]
    return torch.stack(list(deque((frame for part in previous for frame in part), maxlen=count)))


def as_saved(frames: Tensor) -> list[Frame]:
    """In 8 bits, so that a long clip equals its chunks made one by one."""
    return list(to_bytes(frames))


def frames_of(request: Request, index: int) -> range:
    return range(request.num_frames)[index * request.chunk_stride :][: request.chunk_frames]


def join_chunks(
    request: Request,
    inputs: Inputs,
    chunks: Iterable[Frames],
    panels_of: Callable[[Request, Inputs, range], Iterable[Tensor]] = lambda *_: (),
) -> Frames:
    """Join decoded chunks without their overlap and padding, to the right of whatever else is to be shown."""
    for index, parts in enumerate(chunks):
        shown, position = frames_of(request, index), 0
        overlap = request.chunk_frames - request.chunk_stride if index else 0
        panels = list(panels_of(request, inputs, shown))
        for part in parts:
            first, last = max(position, overlap), min(position + len(part), len(shown))
            if first < last:
                beside = [panel[first:last].to(part.device) / 2 + 0.5 for panel in panels]
                yield torch.cat([*beside, part[first - position : last - position]], dim=-1)
            if (position := position + len(part)) >= len(shown):
                break

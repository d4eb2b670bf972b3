"""Transfer: a clip that follows control videos. A long one is made in chunks, each starting from the last one's end."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from cosmos3.model.streams import FRAMES_PER_LATENT
from cosmos3.pipelines.footage import mirrored
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.modes.task import Frames, Task, given_clip, vision_stream
from cosmos3.pipelines.prompts import transfer_texts
from cosmos3.request.schema import Request
from cosmos3.runtime.model import Model


def first_chunk(model: Model, request: Request, inputs: Inputs) -> Task:
    assert inputs.controls is not None
    start = None
    if (video := inputs.controls.input) and (count := request.num_first_chunk_conditional_frames):
        start = video.pixels(range(min(count, video.length)), request)
    return _chunk(model, request, inputs, 0, start)


def next_chunk(model: Model, request: Request, inputs: Inputs, index: int, previous: Frames) -> Task:
    start = None
    if count := request.num_conditional_frames:
        start = torch.stack(list(deque((frame for part in previous for frame in part), maxlen=count))) * 2 - 1
    return _chunk(model, request, inputs, index, start)


def join_frames(request: Request, inputs: Inputs, chunks: Iterable[Frames]) -> Frames:
    """Join decoded chunks without their overlap and padding, to the right of whatever else is to be shown."""
    for index, parts in enumerate(chunks):
        shown, position = _frames_of(request, index), 0
        overlap = request.chunk_frames - request.chunk_stride if index else 0
        panels = list(_panels(request, inputs, shown))
        for part in parts:
            first, last = max(position, overlap), min(position + len(part), len(shown))
            if first < last:
                beside = [panel[first:last].to(part.device) / 2 + 0.5 for panel in panels]
                yield torch.cat([*beside, part[first - position : last - position]], dim=-1)
            if (position := position + len(part)) >= len(shown):
                break


def _chunk(model: Model, request: Request, inputs: Inputs, index: int, start: Tensor | None) -> Task:
    assert inputs.controls is not None
    frames = mirrored(_frames_of(request, index), request.chunk_frames)
    clips = [given_clip(model, request, inputs.controls.pixels(name, frames, request)) for name in request.hints]
    if start is None:
        clips.append(vision_stream(model, request))
    else:  # Only whole latents can be given.
        clips.append(given_clip(model, request, start[: len(start) - (len(start) - 1) % FRAMES_PER_LATENT]))
    if not request.share_vision_temporal_positions:
        clips = [replace(clip, clips_before=position) for position, clip in enumerate(clips)]
    return Task(transfer_texts(request), clips[-1:], clips[:-1])


def _frames_of(request: Request, index: int) -> range:
    return range(request.num_frames)[index * request.chunk_stride :][: request.chunk_frames]


def _panels(request: Request, inputs: Inputs, frames: range) -> Iterator[Tensor]:
    assert inputs.controls is not None
    if request.show_input and inputs.controls.input is not None:
        yield inputs.controls.input.pixels(frames, request)
    if request.show_control_condition:
        yield from (inputs.controls.pixels(name, frames, request) for name in request.hints)

"""Transfer: a clip that follows control videos. A long one is made in chunks, each starting from the last one's end."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from torch import Tensor

from cosmos3.model.streams import FRAMES_PER_LATENT
from cosmos3.pipelines.footage import mirrored
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.modes.chunks import frames_of, join_chunks, last_frames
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
        start = last_frames(previous, count) * 2 - 1
    return _chunk(model, request, inputs, index, start)


def join_frames(request: Request, inputs: Inputs, clips: Iterable[Frames]) -> Frames:
    return join_chunks(request, inputs, clips, _panels)


def _chunk(model: Model, request: Request, inputs: Inputs, index: int, start: Tensor | None) -> Task:
    assert inputs.controls is not None
    frames = mirrored(frames_of(request, index), request.chunk_frames)
    clips = [given_clip(model, request, inputs.controls.pixels(name, frames, request)) for name in request.hints]
    if start is None:
        clips.append(vision_stream(model, request))
    else:  # Only whole latents can be given.
        clips.append(given_clip(model, request, start[: len(start) - (len(start) - 1) % FRAMES_PER_LATENT]))
    if not request.share_vision_temporal_positions:
        clips = [replace(clip, clips_before=position) for position, clip in enumerate(clips)]
    return Task(transfer_texts(request), clips[-1:], clips[:-1])


def _panels(request: Request, inputs: Inputs, frames: range) -> Iterator[Tensor]:
    assert inputs.controls is not None
    if request.show_input and inputs.controls.input is not None:
        yield inputs.controls.input.pixels(frames, request)
    if request.show_control_condition:
        yield from (inputs.controls.pixels(name, frames, request) for name in request.hints)

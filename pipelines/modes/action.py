"""Robot actions: forward dynamics (actions in), inverse dynamics (video in) and policy (one frame in)."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from cosmos3.media.pixels import Frame, frame_size, repeat_last, stretch
from cosmos3.model.streams import Stream
from cosmos3.pipelines.canvas import fit_canvas, keeping_size, padded
from cosmos3.pipelines.inputs import Inputs, frames_needed
from cosmos3.pipelines.modes.chunks import as_chunk, as_saved, last_frames
from cosmos3.pipelines.modes.task import Frames, Task, given_clip
from cosmos3.pipelines.prompts import action_texts
from cosmos3.request.schema import Request
from cosmos3.runtime.model import Model


def from_observation(model: Model, request: Request, inputs: Inputs) -> Task:
    assert inputs.frames is not None
    return _chunk(model, request, inputs, inputs.frames, 0)


def next_chunk(model: Model, request: Request, inputs: Inputs, index: int, previous: Frames) -> Task:
    """Forward dynamics goes on from the last frame that it made."""
    request = keeping_size(request, model.checkpoint.profile.pixels_per_latent)
    frames = as_saved(last_frames(previous, 1))
    return _chunk(model, request, replace(inputs, frames=frames), frames, index)


def next_window(model: Model, request: Request, inputs: Inputs, index: int, _: Frames) -> Task:
    """Inverse dynamics labels each window of a long video on its own."""
    assert inputs.episode is not None
    start = _window_start(request, index)
    frames = list(inputs.episode.frames(slice(start, start + request.chunk_frames)))
    return _chunk(model, request, inputs, frames, index)


def join_frames(request: Request, _: Inputs, windows: Iterable[Frames]) -> Frames:
    done = 0
    for index, parts in enumerate(windows):
        position = _window_start(request, index)
        for part in parts:
            if len(new := part[done - position : request.num_frames - position]):
                yield new
                done += len(new)
            if (position := position + len(part)) >= request.num_frames:
                break


def join_actions(request: Request, windows: Sequence[Tensor]) -> Tensor:
    new = [rows[index * request.chunk_stride - _window_start(request, index) :] for index, rows in enumerate(windows)]
    return torch.cat(new)[: request.num_frames - 1]


def _window_start(request: Request, index: int) -> int:
    """The last window is moved back to end with the video: padding would show the model a sudden stop."""
    return max(min(index * request.chunk_stride, request.num_frames - request.chunk_frames), 0)


def _chunk(model: Model, request: Request, inputs: Inputs, frames: Sequence[Frame], index: int) -> Task:
    request = as_chunk(request, index).model_copy(update={"action_state": None} if index else {})
    assert inputs.frames is not None
    canvas = fit_canvas(request, frame_size(inputs.frames[0]), model.checkpoint.profile.pixels_per_latent)
    count = frames_needed(request)
    pixels = repeat_last(stretch(frames[:count], *canvas.source), count)
    if canvas.content != canvas.source:
        pixels = F.interpolate(pixels, canvas.content, mode="bicubic", antialias=True)
        if request.video_fit == "crop":  # The framework resizes in 8 bits.
            pixels = ((pixels + 1) * 127.5).round().clamp(0, 255) / 127.5 - 1
    vision = given_clip(model, request, padded(pixels, canvas))
    return Task(action_texts(request, canvas.size), [vision, _actions(model, request, inputs, index)])


def _actions(model: Model, request: Request, inputs: Inputs, index: int) -> Stream:
    """The state's rows, if any, lie before the chunk: the last of them at the first frame."""
    assert request.action_chunk_size and request.raw_action_dim and model.config.action_dim
    state = torch.tensor(request.action_state or ()).view(-1, request.raw_action_dim)
    known = state
    if request.mode == "forward_dynamics":
        assert inputs.actions is not None
        rows = torch.arange(request.action_chunk_size) + index * request.action_chunk_size
        known = torch.cat((state, inputs.actions[rows.clamp(max=len(inputs.actions) - 1)]))  # The last row is held.
    if inputs.action_scale is not None:
        known = inputs.action_scale.normalise(known)
    latents = torch.zeros(len(state) + request.action_chunk_size, model.config.action_dim, device=model.device)
    latents[: len(known), : request.raw_action_dim] = known
    clean, domain = tuple(range(len(known))), request.embodiment.domain
    return Stream("action", latents, request.fps, clean, domain, request.raw_action_dim, first_step=1 - len(state))

"""Causal checkpoints: frame 0, and then a few latent frames at a time, under actions or under a control video."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from cosmos3.media.pixels import cover, frame_size, interpolate
from cosmos3.model.streams import FRAMES_PER_LATENT, Stream, upload
from cosmos3.pipelines.canvas import fit_canvas, padded
from cosmos3.pipelines.causal_inputs import frames_made
from cosmos3.pipelines.footage import mirrored
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.modes import transfer
from cosmos3.pipelines.modes.task import Frames, Task
from cosmos3.pipelines.prompts import causal_texts, transfer_texts
from cosmos3.request.schema import Request
from cosmos3.runtime.model import Model

PIECE = 96  # Frames of a control video that are read at once. A multiple of 4.
# How training resized each kind of control: labels and lines must not be blended.
RESIZING = {"edge": "nearest", "seg": "nearest", "depth": "bilinear", "blur": "bicubic"}


def chunk_range(request: Request, inputs: Inputs, index: int) -> range:
    """The latent frames of a request's chunk. Frame 0 is a chunk of its own, and the last may be short."""
    assert request.latent_chunk_size is not None
    frames, size = frames_made(request, inputs), request.latent_chunk_size
    if frames[0] > 0:
        return frames[index * size :][:size]
    return frames[1 + (index - 1) * size :][:size] if index else frames[:1]


def under_actions(model: Model, request: Request, inputs: Inputs, index: int = 0, _: Frames | None = None) -> Task:
    frames, canvas = chunk_range(request, inputs, index), request.size
    vision = _blank(model, request, frames)
    if inputs.frames is not None:
        canvas = fit_canvas(request, frame_size(inputs.frames[0]), model.checkpoint.profile.pixels_per_latent).size
        if frames[0] == 0:
            vision = replace(vision, latents=_first_frame(model, request, inputs, vision), clean=(0,))
    return Task(causal_texts(request, canvas), [vision], [_actions(model, request, inputs, frames)])


def under_control(model: Model, request: Request, inputs: Inputs, index: int = 0, _: Frames | None = None) -> Task:
    """The control goes into the history first, at the positions of the frames that follow it."""
    if (latents := inputs.control_latents) is None:
        inputs = replace(inputs, control_latents=(latents := _encode_control(model, request, inputs)))
    frames = chunk_range(request, inputs, index)
    vision, known = _blank(model, request, frames), latents[:, :, frames.start : frames.stop]
    control = replace(vision, latents=upload(known, model.device), clean=tuple(range(len(frames))))
    return Task(transfer_texts(request), [vision], remembered=[control], inputs=inputs)


def join_transfer(request: Request, inputs: Inputs, clips: Iterable[Frames]) -> Frames:
    """As if the one clip were transfer's chunks, so that what is shown beside it is read a piece at a time."""
    pieces = request.model_copy(update={"latent_chunk_size": None, "num_video_frames_per_chunk": PIECE})
    frames = (frame for parts in clips for part in parts for frame in part.split(1))
    count = math.ceil(request.num_frames / PIECE)
    return transfer.join_frames(pieces, inputs, (islice(frames, PIECE) for _ in range(count)))


def _blank(model: Model, request: Request, frames: range) -> Stream:
    height, width = (side // model.checkpoint.profile.pixels_per_latent for side in request.size)
    latents = torch.zeros(1, model.config.latent_channel, len(frames), height, width, device=model.device)
    return Stream("vision", latents, request.fps, first_step=frames[0])


def _first_frame(model: Model, request: Request, inputs: Inputs, like: Stream) -> Tensor:
    assert inputs.frames is not None
    canvas = fit_canvas(request, frame_size(inputs.frames[0]), model.checkpoint.profile.pixels_per_latent)
    if request.action_canvas == "size" and request.video_fit == "crop":
        pixels = cover(inputs.frames[:1], *canvas.content)
    else:
        pixels = interpolate(inputs.frames[:1], *canvas.content, "bicubic")
    height, width = like.latents.shape[-2:]
    return model.video.encode(padded(pixels, canvas))[..., :height, :width].contiguous()


def _actions(model: Model, request: Request, inputs: Inputs, frames: range) -> Stream:
    """Four rows lead to each frame. Frame 0 has none, and takes the domain of the first."""
    assert model.config.action_dim and request.domain_id is not None
    count, first = FRAMES_PER_LATENT * len(frames), max(inputs.first_frame, 1)
    start = FRAMES_PER_LATENT * max(frames[0] - first, 0)
    rows = torch.zeros(count, model.config.action_dim, device="cpu")
    is_null = inputs.actions is None or frames[0] == 0
    if inputs.actions is not None and not is_null:
        given = inputs.actions[start : start + count]
        rows[:, : given.shape[1]] = given if inputs.action_scale is None else inputs.action_scale.normalise(given)
    domains = inputs.domains[start : start + (count if frames[0] else 1)] or (request.domain_id,)
    domain = domains if len(set(domains)) > 1 else domains[0]
    step = FRAMES_PER_LATENT * (frames[0] - 1) + 1
    latents = upload(rows, model.device)
    return Stream("action", latents, request.fps, tuple(range(count)), domain, first_step=step, is_null=is_null)


def _encode_control(model: Model, request: Request, inputs: Inputs) -> Tensor:
    """All of it, onto the host. Played backwards, its end fills the last latent frame."""
    (name,), controls = request.hints, inputs.controls
    assert controls is not None
    played = mirrored(range(request.num_frames), request.num_frames + (1 - request.num_frames) % FRAMES_PER_LATENT)
    pieces = [played[:1], *(played[start : start + PIECE] for start in range(1, len(played), PIECE))]
    pixels = (controls.pixels(name, piece, request, RESIZING[name]) for piece in pieces)
    return torch.cat([latent.cpu() for latent in model.video.encode_pieces(pixels)], 2)

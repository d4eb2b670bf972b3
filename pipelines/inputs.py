"""What a request needs that a file cannot hold: pixels, actions, and the caller's own objects."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.lora import read_adapters
from cosmos3.errors import InputError
from cosmos3.media.fetch import local_file
from cosmos3.media.pixels import Frame, frame_size
from cosmos3.media.read import read_image, read_video
from cosmos3.model.streams import FRAMES_PER_LATENT
from cosmos3.pipelines.canvas import fit_canvas
from cosmos3.request.documents import parse_json, read_text
from cosmos3.request.embodiments import EMBODIMENTS
from cosmos3.request.resolve import media_kind
from cosmos3.request.schema import ACTION_MODES, Request


@dataclass(frozen=True)
class Inputs:
    frames: list[Frame] | None = None
    actions: Tensor | None = None  # [chunk, width]
    generator: torch.Generator | None = None  # In place of the request's seed.
    start: dict[str, Tensor] | None = None  # Initial latents by stream kind, in place of noise.
    scheduler: Any = None  # A diffusers scheduler to copy, in place of the request's config.


def read_inputs(request: Request, checkpoint: Checkpoint, inputs: Inputs = Inputs()) -> tuple[Request, Inputs]:
    """Read and check the files that `request` names, and fill in what depends on them."""
    if request.lora_path is not None:
        read_adapters(request.lora_path, checkpoint.model)
    if (path := request.vision_path) is not None:
        if media_kind(path) == "image":
            inputs = replace(inputs, frames=[read_image(path)])
        else:
            keep = request.condition_video_keep if request.mode == "video2video" else "first"
            inputs = replace(inputs, frames=list(read_video(path, frames_needed(request), keep)))
    if request.mode not in ACTION_MODES:
        return request, inputs
    assert inputs.frames is not None
    canvas = fit_canvas(request, frame_size(inputs.frames[0]), checkpoint.profile.pixels_per_latent)
    request = request.model_copy(update=dict(zip(("height", "width"), canvas.output, strict=True)))
    if request.mode == "forward_dynamics":
        actions = _checked_actions(request, inputs.actions, checkpoint.profile.action_dim)
        return request.model_copy(update={"raw_action_dim": actions.shape[1]}), replace(inputs, actions=actions)
    return request, inputs


def frames_needed(request: Request) -> int:
    """The VAE is causal, so frames past the last clean latent are never read. Action modes start from one."""
    if request.mode == "inverse_dynamics":
        return request.num_frames
    return FRAMES_PER_LATENT * max(request.condition_frame_indexes_vision, default=0) + 1


def _checked_actions(request: Request, given: Tensor | None, widest: int) -> Tensor:
    source = request.action_path or f"{request.name}: actions"
    if request.action_path is not None:
        rows = parse_json(read_text(local_file(request.action_path)), source)
    elif given is not None:
        rows = given.tolist()
    else:
        raise InputError(f"{request.name}: forward_dynamics needs actions. Set action_path.")
    assert request.domain_name is not None
    layout = f"Write {request.action_chunk_size} rows, each of {EMBODIMENTS[request.domain_name].layout}."
    if not isinstance(rows, list) or not all(isinstance(row, list) for row in rows):
        raise InputError(f"{source}: is not an array of rows. {layout}")
    if len(rows) != request.action_chunk_size:
        raise InputError(f"{source}: has {len(rows)} rows, but action_chunk_size is not that. {layout}")
    width = request.raw_action_dim or min(max(len(rows[0]), 1), widest)
    for index, row in enumerate(rows):
        if len(row) != width:
            raise InputError(f"{source}: row {index} has {len(row)} values, but must have {width}. {layout}")
        if not all(type(value) in (int, float) and math.isfinite(value) for value in row):
            raise InputError(f"{source}: row {index} holds something other than finite numbers. {layout}")
    return torch.tensor(rows, dtype=torch.float32)

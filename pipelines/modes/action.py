"""Robot actions: forward dynamics (actions in), inverse dynamics (video in) and policy (one frame in)."""

import torch
import torch.nn.functional as F

from cosmos3.checkpoint.load import Model
from cosmos3.media.pixels import frame_size, repeat_last, stretch
from cosmos3.model.streams import Stream
from cosmos3.pipelines.canvas import fit_canvas
from cosmos3.pipelines.inputs import Inputs, frames_needed
from cosmos3.pipelines.modes.task import Task, vision_stream
from cosmos3.pipelines.prompts import action_texts
from cosmos3.request.embodiments import EMBODIMENTS
from cosmos3.request.schema import Request


def from_observation(model: Model, request: Request, inputs: Inputs) -> Task:
    assert inputs.frames is not None
    canvas = fit_canvas(request, frame_size(inputs.frames[0]), model.checkpoint.profile.pixels_per_latent)
    count = frames_needed(request)
    pixels = repeat_last(stretch(inputs.frames[:count], *canvas.source), count)
    if canvas.content != canvas.source:
        pixels = F.interpolate(pixels, canvas.content, mode="bicubic", antialias=True)
    below, right = (side - used for side, used in zip(canvas.size, canvas.content, strict=True))
    can_reflect = below < canvas.content[0] and right < canvas.content[1]
    known = model.video.encode(F.pad(pixels, (0, right, 0, below), "reflect" if can_reflect else "replicate"))
    vision = vision_stream(model, request, known, tuple(range(known.shape[2])))
    return Task(action_texts(request, canvas.size), [vision, _actions(model, request, inputs)])


def _actions(model: Model, request: Request, inputs: Inputs) -> Stream:
    assert request.domain_name and request.action_chunk_size and model.config.action_dim
    latents = torch.zeros(request.action_chunk_size, model.config.action_dim, device=model.device)
    clean: tuple[int, ...] = ()
    if request.mode == "forward_dynamics":
        assert inputs.actions is not None
        latents[:, : request.raw_action_dim], clean = inputs.actions, tuple(range(len(latents)))
    domain = EMBODIMENTS[request.domain_name].domain
    return Stream("action", latents, request.fps, clean, domain, request.raw_action_dim, first_step=1)

"""Images and videos, with or without sound: from text alone, or continuing an image or a video."""

import torch

from cosmos3.media.pixels import cover, repeat_last, stretch
from cosmos3.model.streams import Stream
from cosmos3.pipelines.inputs import Inputs, frames_needed
from cosmos3.pipelines.modes.chunks import as_chunk, as_saved, last_frames
from cosmos3.pipelines.modes.task import Frames, Task, given_clip, vision_stream
from cosmos3.pipelines.prompts import scene_texts
from cosmos3.request.schema import Request
from cosmos3.runtime.model import Model


def from_text(model: Model, request: Request, inputs: Inputs) -> Task:
    return Task(scene_texts(as_chunk(request, 0)), [vision_stream(model, request), *_sound(model, request, inputs)])


def from_frames(model: Model, request: Request, inputs: Inputs) -> Task:
    assert inputs.frames is not None
    count = frames_needed(request)
    frames = inputs.frames[:count] if request.condition_video_keep == "first" else inputs.frames[-count:]
    fit = stretch if request.mode == "video2video" and request.video_fit == "stretch" else cover
    known = model.video.encode(repeat_last(fit(frames, *request.size), count))
    vision = vision_stream(model, request, known, request.condition_frame_indexes_vision)
    return Task(scene_texts(as_chunk(request, 0)), [vision, *_sound(model, request, inputs)])


def next_chunk(model: Model, request: Request, _: Inputs, index: int, previous: Frames) -> Task:
    assert request.num_conditional_frames
    start = stretch(as_saved(last_frames(previous, request.num_conditional_frames)), *request.size)
    return Task(scene_texts(as_chunk(request, index)), [given_clip(model, request, start)])


def _sound(model: Model, request: Request, inputs: Inputs) -> list[Stream]:
    if not request.enable_sound:
        return []
    assert model.sound is not None and model.config.sound_dim is not None
    if inputs.sound is not None:
        known = model.sound.encode(inputs.sound)
        return [Stream("sound", known, model.config.sound_latent_fps, tuple(range(known.shape[1])))]
    _ = model.sound.tokenizer  # Loaded now, so that a damaged one is found before the denoising.
    length = max(model.sound.latent_length(request.num_frames / request.fps), 1)
    latents = torch.zeros(model.config.sound_dim, length, device=model.device)
    return [Stream("sound", latents, model.config.sound_latent_fps)]

"""What a mode is to the loop, and what it hands over."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cosmos3.model.streams import FRAMES_PER_LATENT, Stream
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.prompts import Texts
from cosmos3.pipelines.samplers import Sampler, begin_solvers
from cosmos3.request.schema import Request
from cosmos3.runtime.model import Model

Frames = Iterator[Tensor]  # Runs of [frames, 3, height, width] in [0, 1]. Nothing is decoded until it is read.


@dataclass(frozen=True)
class Task:
    texts: Texts
    streams: list[Stream]  # Vision first. Their latents hold what is given; the loop adds the noise.
    controls: list[Stream] = field(default_factory=list)  # Clips that are only read.
    remembered: list[Stream] = field(default_factory=list)  # A clip that goes into the history before the chunk runs.
    inputs: Inputs | None = None  # For the next chunk, if the mode hands something on to itself.


@dataclass(frozen=True)
class Mode:
    """One whose requests have a single chunk needs only `first_chunk`."""

    first_chunk: Callable[[Model, Request, Inputs], Task]
    # Also takes the chunk's index, and the frames of the chunk before. New texts are read anew.
    next_chunk: Callable[[Model, Request, Inputs, int, Frames], Task] | None = None
    join_frames: Callable[[Request, Inputs, Iterable[Frames]], Frames] = lambda _, __, clips: next(iter(clips))
    join_actions: Callable[[Request, Sequence[Tensor]], Tensor] = lambda _, rows: rows[0]
    sampler: Sampler = begin_solvers
    # Each chunk attends to those before it, and all are decoded as one clip. Chunk 0 may be wholly given.
    is_causal: bool = False


def vision_stream(model: Model, request: Request, known: Tensor | None = None, clean: tuple[int, ...] = ()) -> Stream:
    """One chunk of the request's clip, starting with the `known` latents."""
    height, width = (side // model.checkpoint.profile.pixels_per_latent for side in request.size)
    time = (request.chunk_frames - 1) // FRAMES_PER_LATENT + 1
    latents = torch.zeros(1, model.config.latent_channel, time, height, width, device=model.device)
    if known is not None:
        latents[:, :, : known.shape[2]] = known[..., :height, :width]
    return Stream("vision", latents, request.fps, clean)


def given_clip(model: Model, request: Request, pixels: Tensor) -> Stream:
    """A clip whose first frames, or all of them, are `pixels`."""
    known = model.video.encode(pixels)
    return vision_stream(model, request, known, tuple(range(known.shape[2])))

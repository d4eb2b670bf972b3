"""Unless given a canvas, action modes never scale an observation up: they shrink it to a trained size, and pad."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from cosmos3.request.schema import Request
from cosmos3.request.sizes import nearest_canvas


class Canvas(NamedTuple):
    """Each is (height, width) in pixels."""

    source: tuple[int, int]  # The observation. diffusers first resizes it to whole latents; the framework does not.
    size: tuple[int, int]
    content: tuple[int, int]  # The part of the canvas that the observation covers.
    output: tuple[int, int]  # The whole latents within the content.


def fit_canvas(request: Request, observation: tuple[int, int], pixels_per_latent: int) -> Canvas:
    def whole_latents(height: int, width: int) -> tuple[int, int]:
        unit = pixels_per_latent
        return max(height // unit, 1) * unit, max(width // unit, 1) * unit

    if request.action_canvas == "size":
        return Canvas(*[request.size] * 4)
    assert request.image_size is not None
    is_causal = request.latent_chunk_size is not None
    as_framework = request.video_fit == "crop" and not is_causal
    height, width = source = observation if as_framework or is_causal else whole_latents(*observation)
    size = nearest_canvas(request.image_size, height, width, with_portrait=as_framework)
    scale = min(size[0] / height, size[1] / width, 1.0)
    content = max(int(scale * height + 0.5), 1), max(int(scale * width + 0.5), 1)
    return Canvas(source, size, content, whole_latents(*content))


def keeping_size(request: Request, pixels_per_latent: int) -> Request:
    """For a chunk that starts from an output. Cut to whole latents, that may lie nearest to a canvas too small."""
    if fit_canvas(request, request.size, pixels_per_latent).output == request.size:
        return request
    return request.model_copy(update={"action_canvas": "size", "image_size": None})


def padded(content: Tensor, canvas: Canvas) -> Tensor:
    below, right = (side - used for side, used in zip(canvas.size, canvas.content, strict=True))
    can_reflect = below < canvas.content[0] and right < canvas.content[1]
    return F.pad(content, (0, right, 0, below), "reflect" if can_reflect else "replicate")

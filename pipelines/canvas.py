"""Unless given a canvas, action modes never scale an observation up: they shrink it to a trained size, and pad."""

from typing import NamedTuple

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
    as_framework = request.video_fit == "crop"
    height, width = source = observation if as_framework else whole_latents(*observation)
    size = nearest_canvas(request.image_size, height, width, with_portrait=as_framework)
    scale = min(size[0] / height, size[1] / width, 1.0)
    content = max(int(scale * height + 0.5), 1), max(int(scale * width + 0.5), 1)
    return Canvas(source, size, content, whole_latents(*content))


def keeping_size(request: Request, pixels_per_latent: int) -> Request:
    """For a chunk that starts from an output. Cut to whole latents, that may lie nearest to a canvas too small."""
    if fit_canvas(request, request.size, pixels_per_latent).output == request.size:
        return request
    return request.model_copy(update={"action_canvas": "size", "image_size": None})

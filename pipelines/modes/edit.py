"""image2image: the model reads the whole image, then makes another after it on the clock."""

from dataclasses import replace

from PIL import Image

from cosmos3.media.pixels import cover, frame_size
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.modes.task import Task, given_clip, vision_stream
from cosmos3.pipelines.prompts import scene_texts
from cosmos3.request.schema import Request
from cosmos3.request.sizes import edit_size
from cosmos3.runtime.model import Model


def from_image(model: Model, request: Request, inputs: Inputs) -> Task:
    assert inputs.frames is not None
    image = inputs.frames[0]
    if isinstance(image, Image.Image) and request.size == edit_size(*frame_size(image)):
        image = image.resize(request.size[::-1], Image.Resampling.LANCZOS)  # At its own shape, nothing is cropped.
    source = given_clip(model, request, cover([image], *request.size))
    return Task(scene_texts(request), [replace(vision_stream(model, request), clips_before=1)], [source])

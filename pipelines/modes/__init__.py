"""A mode says what the model reads and which latents are given. The loop is the same for all."""

from collections.abc import Callable

from cosmos3.checkpoint.load import Model
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.modes import action, edit, scene, transfer
from cosmos3.pipelines.modes.task import Task
from cosmos3.request.schema import ACTION_MODES, Request

MODES: dict[str, Callable[[Model, Request, Inputs], Task]] = {
    "text2image": scene.from_text,
    "image2image": edit.from_image,
    "text2video": scene.from_text,
    "image2video": scene.from_frames,
    "video2video": scene.from_frames,
    "audio_image2video": scene.from_frames,
    **dict.fromkeys(ACTION_MODES, action.from_observation),
}


def task_of(model: Model, request: Request, inputs: Inputs) -> Task:
    return (transfer.first_chunk if request.hints else MODES[request.mode])(model, request, inputs)

"""A mode says what the model reads, which latents are given, and how chunks begin and join. The loop names none."""

from dataclasses import replace

from cosmos3.pipelines.fixed_steps import begin_fixed_steps
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.modes import action, causal, edit, scene, transfer
from cosmos3.pipelines.modes.chunks import join_chunks
from cosmos3.pipelines.modes.task import Mode, Task
from cosmos3.request.schema import Request
from cosmos3.runtime.model import Model

MODES = {
    "text2image": Mode(scene.from_text),
    "image2image": Mode(edit.from_image),
    "text2video": Mode(scene.from_text, scene.next_chunk, join_chunks),
    "image2video": Mode(scene.from_frames, scene.next_chunk, join_chunks),
    "video2video": Mode(scene.from_frames, scene.next_chunk, join_chunks),
    "audio_image2video": Mode(scene.from_frames),
    "forward_dynamics": Mode(action.from_observation, action.next_chunk, join_chunks),
    "policy": Mode(action.from_observation),
    "inverse_dynamics": Mode(action.from_observation, action.next_window, action.join_frames, action.join_actions),
    "transfer": Mode(transfer.first_chunk, transfer.next_chunk, transfer.join_frames),
}
_CAUSAL = Mode(causal.under_actions, causal.under_actions, sampler=begin_fixed_steps, is_causal=True)
CAUSAL_MODES = dict.fromkeys(("text2video", "image2video", "forward_dynamics"), _CAUSAL) | {
    "transfer": replace(
        _CAUSAL, first_chunk=causal.under_control, next_chunk=causal.under_control, join_frames=causal.join_transfer
    )
}


def mode_of(request: Request) -> Mode:
    modes = MODES if request.latent_chunk_size is None else CAUSAL_MODES
    return modes["transfer" if request.hints else request.mode]


def task_of(model: Model, request: Request, inputs: Inputs) -> Task:
    return mode_of(request).first_chunk(model, request, inputs)

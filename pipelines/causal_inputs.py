"""Episodes of a causal checkpoint: the request and the inputs that take one up where it ended."""

from dataclasses import replace
from typing import Any

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.errors import InputError
from cosmos3.model.streams import FRAMES_PER_LATENT
from cosmos3.pipelines.causal_actions import checked_actions
from cosmos3.pipelines.inputs import Inputs
from cosmos3.request.rules.causal import check_history
from cosmos3.request.schema import Request
from cosmos3.request.sources import parse_source
from cosmos3.request.types import MAX_FRAMES


def frames_made(request: Request, inputs: Inputs) -> range:
    """A request's latent frames, on the clock of its episode. One that takes up an episode has its first already."""
    return range(inputs.first_frame, max(inputs.first_frame, 1) + request.latent_frames - 1)


def following(
    checkpoint: Checkpoint, request: Request, inputs: Inputs, rows: Any, prompt: str | None = None
) -> tuple[Request, Inputs]:
    """What `loop.extend` takes to go on from a finished `request`, under more actions and perhaps another prompt."""
    causal, first = checkpoint.profile.causal, frames_made(request, inputs).stop
    assert causal is not None and request.mode == "forward_dynamics"
    source = f"{request.name}: actions"
    actions = checked_actions(rows.tolist() if hasattr(rows, "tolist") else rows, request, causal, source)
    if (first - 1) % causal.chunk_size:
        raise InputError(f"{request.name}: ended inside a chunk, so it cannot go on. Give whole chunks of actions.")
    if len(actions) % FRAMES_PER_LATENT or not 0 < len(actions) < MAX_FRAMES:
        raise InputError(f"{source}: has {len(actions)} rows. Give a multiple of 4, from 4 to {MAX_FRAMES - 1}.")
    fields = {"num_frames": 1 + len(actions), "condition_frame_indexes_vision": (0,), "actions": None}
    request = request.model_copy(update=fields | parse_source({"prompt": prompt}, request.name).fields)
    check_history(request, checkpoint.profile.name, FRAMES_PER_LATENT * (first - 1))
    return request, replace(inputs, actions=actions, domains=(), first_frame=first)

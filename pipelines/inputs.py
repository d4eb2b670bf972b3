"""What a request needs that a file cannot hold: pixels, actions, and the caller's own objects."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.lora import read_adapters
from cosmos3.errors import InputError, warn
from cosmos3.media.pixels import Frame, cover, frame_size, stretch, to_bytes
from cosmos3.media.read import MAX_HELD_PIXELS, read_image, read_video
from cosmos3.media.sound import read_sound
from cosmos3.model.streams import FRAMES_PER_LATENT
from cosmos3.pipelines.actions import ActionScale, checked_rows, read_actions, read_scale
from cosmos3.pipelines.canvas import fit_canvas
from cosmos3.pipelines.causal_actions import manifest_scale, read_causal_actions
from cosmos3.pipelines.controls import Controls, read_controls
from cosmos3.pipelines.footage import Footage
from cosmos3.pipelines.rates import settle_rate
from cosmos3.pipelines.skipping import planned_passes
from cosmos3.request.rules.causal import check_history
from cosmos3.request.schema import ACTION_MODES, Request
from cosmos3.request.sizes import edit_size
from cosmos3.request.sources import media_kind
from cosmos3.request.trained import warn_if_untrained
from cosmos3.request.types import MAX_FRAMES


@dataclass(frozen=True)
class Inputs:
    frames: list[Frame] | None = None
    actions: Tensor | None = None  # [chunk, width]
    generator: torch.Generator | None = None  # In place of the request's seed.
    start: dict[str, Tensor] | None = None  # Initial latents by stream kind, in place of noise.
    scheduler: Any = None  # A diffusers scheduler to copy, in place of the request's config.
    control_videos: dict[str, list[Frame]] = field(default_factory=dict)  # By hint, in place of a `control_path`.
    # Only `read_inputs` sets these.
    sound: Tensor | None = None  # [channels, samples]
    action_scale: ActionScale | None = None
    controls: Controls | None = None
    episode: Footage | None = None  # The video that inverse dynamics labels. `frames` holds its first window.
    # Only on causal checkpoints.
    domains: tuple[int, ...] = ()  # Of each row of `actions`, in place of the request's.
    first_frame: int = 0  # The latent frame at which the request takes up an episode.
    control_latents: Tensor | None = None  # The whole control video, once the first chunk has encoded it.


def read_inputs(request: Request, checkpoint: Checkpoint, inputs: Inputs | None = None) -> tuple[Request, Inputs]:
    """Read and check the files that `request` names, and fill in what depends on them."""
    request, inputs = _read_files(request, checkpoint, inputs or Inputs())
    warn_if_untrained(request, checkpoint.profile.name, checkpoint.profile.trained_sizes)
    return request, inputs


def _read_files(request: Request, checkpoint: Checkpoint, inputs: Inputs) -> tuple[Request, Inputs]:
    if request.lora_path is not None:
        read_adapters(request.lora_path, checkpoint.model)
    if request.scheduler is not None and inputs.scheduler is None:
        from cosmos3.pipelines.solver import build_scheduler  # diffusers is slow to import, and a dry run is quick.

        build_scheduler(request.scheduler)
    if request.pass_budget < 1:
        planned_passes(checkpoint, request)  # Refuses one that is too small.
    request = settle_rate(request, checkpoint.profile)
    if request.hints:
        request, controls = read_controls(request, inputs.frames, inputs.control_videos)
        inputs = replace(inputs, controls=controls)
        return _read_causal(request, checkpoint, inputs) if checkpoint.profile.causal else (request, inputs)
    if request.mode == "inverse_dynamics":
        request, inputs = _read_episode(request, inputs)
    elif (path := request.vision_path) is not None:
        if media_kind(path) == "image":
            inputs = replace(inputs, frames=[read_image(path, partial(_shrunk, request))])
        else:
            keep = request.condition_video_keep if request.mode == "video2video" else "first"
            fps = request.fps if request.resample_video and request.played_paths else None
            inputs = replace(
                inputs, frames=list(read_video(path, frames_needed(request), keep, fps, partial(_shrunk, request)))
            )
    if request.sound_path is not None:
        assert checkpoint.sound is not None
        rate, channels = checkpoint.sound.sampling_rate, checkpoint.sound.dec_out_channels
        count = max(int(request.num_frames / request.fps * rate), 1)
        inputs = replace(inputs, sound=torch.from_numpy(read_sound(request.sound_path, rate, channels, count)))
    if checkpoint.profile.causal:
        return _read_causal(request, checkpoint, inputs)
    if request.mode in ACTION_MODES:
        return _read_action_inputs(request, checkpoint, inputs)
    if request.height is None:
        assert inputs.frames is not None
        request = _sized(request, edit_size(*frame_size(inputs.frames[0])))
    return request, inputs


def frames_needed(request: Request) -> int:
    """The VAE is causal, so frames past the last clean latent are never read. Action modes start from one."""
    if request.mode == "inverse_dynamics":
        return request.chunk_frames
    return FRAMES_PER_LATENT * max(request.condition_frame_indexes_vision, default=0) + 1


def _shrunk(request: Request, frame: Image.Image) -> Image.Image:
    """A large frame as its mode will fit it, so that a waiting job holds little. Fitting it again changes nothing."""
    if (
        not request.mode.endswith("2video")
        or request.height is None
        or request.latent_chunk_size is not None
        or math.prod(frame.size) < 4 * math.prod(request.size)
    ):
        return frame
    fit = stretch if request.mode == "video2video" and request.video_fit == "stretch" else cover
    return Image.fromarray(to_bytes((fit([frame], *request.size) + 1) / 2)[0])


def _read_episode(request: Request, inputs: Inputs) -> tuple[Request, Inputs]:
    source, window = request.vision_path or inputs.frames, request.chunk_frames
    assert source is not None
    video, name = Footage.of(source, request), request.vision_path or request.name
    # An action lies between two frames. A `num_frames` that was asked for is made up, but only to one window.
    count = max(video.length, 2 if request.max_frames else min(request.num_frames, window))
    if min(video.length, window) * math.prod(video.size) > MAX_HELD_PIXELS:
        raise InputError(f"{name}: {window} frames are over the limit of {MAX_HELD_PIXELS:,} pixels. Scale it down.")
    if video.total > video.length:
        fix = "Split it" if video.length == MAX_FRAMES else "For all, leave num_frames and max_frames unset"
        warn(f"{name}: only the first {video.length} of its {video.total} frames are labelled. {fix}.")
    elif video.length < window:
        warn(f"{name}: has {video.length} frame(s), but {window} are needed, so its last frame is repeated.")
    if request.action_state is not None and count > window:
        warn(f"{request.name}: action_state describes the first frame, so only the first window is given it.")
    request = request.model_copy(update={"num_frames": count, "max_frames": None})
    return request, replace(inputs, frames=list(video.frames(slice(window))), episode=video)


def _read_action_inputs(request: Request, checkpoint: Checkpoint, inputs: Inputs) -> tuple[Request, Inputs]:
    profile, request = checkpoint.profile, _sized_by_canvas(request, checkpoint, inputs)
    if request.mode == "forward_dynamics":
        actions = read_actions(request, inputs.actions, profile.action_dim)
        request = request.model_copy(
            update={"raw_action_dim": actions.shape[1], "num_frames": len(actions) + 1, "max_frames": None}
        )
        inputs = replace(inputs, actions=actions)
    if request.action_state is not None:
        checked_rows(request.action_state, request, f"{request.name}: action_state", None, profile.action_dim)
    return request, replace(inputs, action_scale=read_scale(request) if request.action_stats_path else None)


def _read_causal(request: Request, checkpoint: Checkpoint, inputs: Inputs) -> tuple[Request, Inputs]:
    model, causal = checkpoint.profile.name, checkpoint.profile.causal
    assert causal is not None
    if inputs.start:
        raise InputError(f"{request.name}: latents cannot be given, as {model} draws each chunk's own. Give a seed.")
    if inputs.frames is not None and not request.hints:
        request = _sized_by_canvas(request, checkpoint, inputs)
    if request.mode == "forward_dynamics":
        inputs = replace(inputs, action_scale=manifest_scale(request, causal))
        # No action leads to frame 0, so a request for that alone needs none.
        if request.num_frames > 1 or request.max_frames or request.actions or request.action_path:
            actions, domains = read_causal_actions(request, causal, inputs.actions)
            request = request.model_copy(update={"num_frames": len(actions) + 1, "max_frames": None})
            inputs = replace(inputs, actions=actions, domains=domains)
    check_history(request, model)
    return request, inputs


def _sized_by_canvas(request: Request, checkpoint: Checkpoint, inputs: Inputs) -> Request:
    assert inputs.frames is not None
    size = fit_canvas(request, frame_size(inputs.frames[0]), checkpoint.profile.pixels_per_latent).output
    if request.height is not None and request.size != size:
        warn(f"{request.name}: height and width have no effect in {request.mode}: the input gives {size[1]}x{size[0]}.")
    return _sized(request, size)


def _sized(request: Request, size: tuple[int, int]) -> Request:
    return request.model_copy(update={"height": size[0], "width": size[1]})

"""The action modes relate a video to rows of actions, in which row i leads from frame i to frame i + 1.

`policy`, also called `wam`, predicts a chunk of rows from one frame. `forward_dynamics` follows the rows that you give,
and `inverse_dynamics` recovers them from a video. The picture is shrunk to fit `image_size` and never enlarged, and the
output has that size, cut to multiples of 16. diffusers' `action=CosmosActionCondition(...)` works too.

`domain_name` names the [embodiment](request-fields.md#embodiments). A checkpoint keeps separate action heads for each,
by number. If you post-trained it on a robot that is not listed, set `domain_id` to the number that you trained under,
and `raw_action_dim` to the width of a row. The name is then only a label. A domain that was never trained gives noise.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.errors import InputError, suggest, warn
from cosmos3.media.pixels import (
    FittedFrame,
    Frame,
    compact,
    cover,
    fitted,
    frame_size,
    repeat_last,
    shrink,
    stretch,
    to_bytes,
)
from cosmos3.media.read import MAX_HELD_PIXELS
from cosmos3.model.streams import FRAMES_PER_LATENT, Stream
from cosmos3.pipelines.inputs import Footage, Inputs, frames_needed, with_frames
from cosmos3.pipelines.modes import robot
from cosmos3.pipelines.modes.mode import Chunk, Frames, Mode, Simulator, given_clip, last_frames, vision_stream
from cosmos3.pipelines.prompts import INVERSE_TEMPLATES, TEMPLATES, action_texts
from cosmos3.pipelines.state import RolloutState, State
from cosmos3.request.documents import json_object
from cosmos3.request.embodiments import EMBODIMENTS, embodiment_of, named_domain
from cosmos3.request.pending import CHUNK, CLEAN_FRAMES, Defaults, PendingRequest
from cosmos3.request.profile import ModelProfile
from cosmos3.request.schema import SKIP_FIELDS, Request
from cosmos3.request.sources import ConfigSource
from cosmos3.request.types import MAX_FRAMES

if TYPE_CHECKING:
    from cosmos3.runtime.model import Model

# fmt: off
ACTION_DEFAULTS: Defaults = (
    #       field                  diffusers   framework   vLLM-Omni
    ("any", "num_inference_steps", 35,         30,         30),
    ("any", "guidance_scale",      6.0,        1.0,        1.0),
    ("any", "flow_shift",          None,       10.0,       5.0),
    ("any", "action_chunk_size",   16,         16,         16),
    ("any", "image_size",          "480",      "256",      "480"),
    ("any", "action_canvas",       None,       None,       "size"),
    ("any", "view_point",          "ego_view", "ego_view", "ego_view"),
)
# fmt: on
SMALL_CANVAS = 2**17  # In pixels. A larger picture keeps the VAE busy by itself.


@dataclass(frozen=True)
class EncodedFrame(FittedFrame):
    latents: Tensor  # Of its whole canvas.


class ActionMode(Mode):
    """A policy: from one picture, it predicts a chunk of actions and the frames that they lead to."""

    defaults = ACTION_DEFAULTS

    def stored_defaults(self, said: ConfigSource, model: ModelProfile) -> list[ConfigSource]:
        is_trained_robot = named_domain(said.fields) in (None, model.action_defaults.fields.get("domain_name"))
        return [model.defaults, model.action_defaults] if is_trained_robot else [model.defaults]

    def resolve(self, pending: PendingRequest) -> None:
        fields, mode = pending.fields, pending.mode
        if not self.is_chained:
            pending.refuse_long_clip(f"{mode} makes no long clips")
        _resolve_embodiment(pending)
        self._resolve_length(pending, _resolve_chunk_size(pending))
        sized_by_input = f"in {mode}: the input and image_size set the size"
        pending.drop(["resolution", "aspect_ratio"], sized_by_input)
        pending.drop([CLEAN_FRAMES, "condition_video_keep", *TEMPLATES, *INVERSE_TEMPLATES], f"in {mode}")
        pending.drop_defaults(["height", "width"])  # A record holds them, so they are compared once the input is read.
        if ("height" in fields) != ("width" in fields):
            pending.drop(["height", "width"], sized_by_input)
        robot.resolve_canvas(pending)
        if fields["prompt_format"] != "vllm-omni" and json_object(fields.get("prompt", "")) is not None:
            fix = "To use it as the caption, set prompt_format to vllm-omni."
            pending.warn("prompt", f"is JSON already, and is wrapped in a caption again. {fix}")
        if mode == "inverse_dynamics" or fields.get("action_caption") == "text":
            pending.drop(["idle_frames"], "in inverse_dynamics, or in a text caption")
        if mode != "forward_dynamics":
            pending.drop(["action_path", "actions"], f"in {mode}, which predicts the actions")
        pending.refuse_both("actions", "action_path")
        if fields.get("action_normalization") == "none":
            pending.drop(["action_stats_path"], "with action_normalization none")
        elif "action_stats_path" in fields:
            fields.setdefault("action_normalization", "quantile")
        elif "action_normalization" in fields:
            raise pending.error("action_normalization", "needs the statistics. Set action_stats_path, or remove it.")

    def read_inputs(self, request: Request, checkpoint: Checkpoint, inputs: Inputs) -> tuple[Request, Inputs]:
        profile = checkpoint.profile
        request, inputs = self._read_given(request, profile, inputs)
        request = robot.sized_by(request, _canvas(request, profile, inputs.frames))
        if request.action_state is not None:
            source = f"{request.name}: action_state"
            robot.checked_rows(request.action_state, request.action, source, profile.action_dim)
        scale = robot.read_scale(request.action) if request.action_stats_path else None
        return request, replace(inputs, action_scale=scale)

    def chunk(self, model: Model, request: Request, inputs: Inputs, index: int, previous: Frames) -> Chunk:
        """It starts from `inputs.frames`."""
        assert inputs.frames is not None
        canvas = _canvas(request, model.checkpoint.profile, inputs.frames)
        if isinstance(first := inputs.frames[0], EncodedFrame):
            vision = vision_stream(model, request, first.latents, clean=(0,))
        else:
            count = frames_needed(request)
            frames = [fitted(partial(_content, request, canvas), frame) for frame in inputs.frames[:count]]
            pixels = frames[0] if count == 1 else repeat_last(torch.cat(frames), count)
            vision = given_clip(model, request, canvas.padded(pixels))
        streams = [vision, _action_stream(model, request, inputs, index)]
        return Chunk(action_texts(request, canvas.size, index), streams)

    def actions(self, state: State) -> Tensor | None:
        request, rows = state.request, []
        if state.streams[1].is_given:
            return None
        for index, (_, stream) in enumerate(state.chunks):
            repeated = index * request.chunk_stride - self.chunk_offset(request, index)
            rows.append(stream.latents[len(stream.clean) + repeated :, : stream.width].cpu())
        actions = torch.cat(rows)[: request.num_frames - 1]
        return actions if state.inputs.action_scale is None else state.inputs.action_scale.to_raw(actions)

    def _resolve_length(self, pending: PendingRequest, window: int) -> None:
        pending.refuse_transfer_fields()
        if pending.fields.get("num_frames") != window:
            pending.drop(["num_frames"], f"in {pending.mode}, which makes action_chunk_size + 1 frames")
        pending.fields["num_frames"] = window

    def _read_given(self, request: Request, model: ModelProfile, inputs: Inputs) -> tuple[Request, Inputs]:
        return request, with_frames(request, inputs, partial(_compact, request, model))


class ForwardDynamics(ActionMode, Simulator):
    """Each chunk goes on from the last frame of the one before. In a rollout, chunk i is a request with seed + i."""

    needs_image = True

    def chunk(self, model: Model, request: Request, inputs: Inputs, index: int, previous: Frames) -> Chunk:
        if index:  # In 8 bits, so that a long clip equals its chunks made one by one.
            request = _keeping_size(request, model.checkpoint.profile)
            inputs = replace(inputs, frames=list(to_bytes(last_frames(previous, 1))))
        return super().chunk(model, request, inputs, index, previous)

    def opening_actions(self, request: Request) -> Tensor:
        """These draw no warning."""
        rows = torch.zeros(request.chunk_action_rows, request.raw_action_dim or 0)
        return rows + robot.read_scale(request.action).centre if request.action_stats_path else rows

    def first_frame(self, request: Request, model: ModelProfile, inputs: Inputs) -> np.ndarray:
        assert inputs.frames is not None
        canvas = _canvas(request, model, inputs.frames)
        source = fitted(lambda frame: stretch([frame], *canvas.source), inputs.frames[0])
        content = cover([(source[0].clamp(-1, 1) + 1) / 2], *canvas.content)
        return to_bytes((content[..., : request.height, : request.width] + 1) / 2)[0]

    def check_actions(self, request: Request, model: ModelProfile, rows: Any, source: str) -> Tensor:
        actions = robot.checked_rows(rows, request.action, source, model.action_dim)
        robot.warn_if_raw(actions, request.action, source)
        return actions

    def continuation(self, start: RolloutState, model: ModelProfile, actions: Tensor) -> tuple[Request, Inputs]:
        assert start.request.seed is not None
        rows = tuple(map(tuple, actions.tolist()))
        request = start.request.with_fields(seed=start.request.seed + start.chunks, actions=rows)
        if start.chunks:
            request = _keeping_size(request.with_fields(action_state=None, vision_path=None), model)
        return request, replace(start.inputs, actions=actions)

    def decode_steps(
        self, model: Model, states: Sequence[State], starts: Sequence[RolloutState], only_last: bool
    ) -> Iterator[tuple[np.ndarray, RolloutState]]:
        for state, start in zip(states, starts, strict=True):
            decoded = self.frames(model, state.request, state.inputs, [state.latents], state.memory)
            frames = np.concatenate([to_bytes(run) for run in decoded])[1:]
            inputs = replace(start.inputs, frames=[frames[-1].copy()])
            yield frames, replace(start, inputs=inputs, chunks=start.chunks + 1)

    def _resolve_length(self, pending: PendingRequest, window: int) -> None:
        """With `max_frames`, the actions will decide. A run record holds `num_frames` alone."""
        fields, given = pending.fields, pending.given.fields
        if not any(map(fields.get, ("num_chunks", "chunk_prompts", CHUNK, "max_frames"))):
            super()._resolve_length(pending, window)
            return
        pending.refuse_transfer_fields(but=[CHUNK, "max_frames"])
        pending.refuse_both("max_frames", "num_chunks")
        has_length = CHUNK in fields and "num_frames" in given
        if fields.get(CHUNK, window) != window or not has_length:
            pending.drop([CHUNK], "in forward_dynamics, whose chunks are action_chunk_size + 1 frames")
        if not has_length and given.get("num_frames", window) != window:
            pending.drop(["num_frames"], "in forward_dynamics, where the chunks or the actions set the length")
        fields[CHUNK] = window
        fields.setdefault("num_frames", window)
        if "max_frames" in fields:
            fields["max_frames"] = fields["num_frames"] = min(max(fields["max_frames"], 2), MAX_FRAMES)
        pending.resolve_long_clip(window, 1, has_length or "max_frames" in fields)

    def _read_given(self, request: Request, model: ModelProfile, inputs: Inputs) -> tuple[Request, Inputs]:
        request, inputs = super()._read_given(request, model, inputs)
        source, rows = robot.given_rows(request.action, inputs.actions)
        is_long = request.num_video_frames_per_chunk is not None
        count = request.num_frames - 1
        actions = robot.checked_rows(rows, request.action, source, model.action_dim, None if is_long else count)
        if len(actions) < (1 if request.max_frames else count):
            fix = "Add rows, or set max_frames in place of num_chunks to follow all that there are."
            raise InputError(f"{source}: has {len(actions)} rows, but the clip needs {count}. {fix}")
        if len(actions) > count:
            warn(f"{source}: only the first {count} of its {len(actions)} rows are followed.")
        actions = actions[:count]
        robot.warn_if_raw(actions, request.action, source)
        request = request.with_fields(raw_action_dim=actions.shape[1], num_frames=len(actions) + 1, max_frames=None)
        return request, replace(inputs, actions=actions)


class InverseDynamics(ActionMode):
    """Inverse dynamics labels a video of up to 5,001 frames, with one row for each pair of neighbouring frames.

    It works through windows of `action_chunk_size` + 1 frames, each of which shares its last frame with the next and
    takes all the denoising steps. `max_frames` stops it sooner. `action_state`, `cosmos3 tune` and `cosmos3 doctor` use
    only the first window.

    A video with three times the frame rate of the training data gives rows a third of the usual size. To avoid that,
    set `resample_video`, and set `fps` to the trained rate. That is the checkpoint's default `fps`, or else the rate of
    the embodiment's data set in NVIDIA's framework.
    """

    def chunk(self, model: Model, request: Request, inputs: Inputs, index: int, previous: Frames) -> Chunk:
        if index:
            assert inputs.labelled is not None
            start = self.chunk_offset(request, index)
            inputs = replace(inputs, frames=_window(request, model.checkpoint.profile, inputs.labelled, start))
        return super().chunk(model, request, inputs, index, previous)

    def chunk_offset(self, request: Request, index: int) -> int:
        """The last window is moved back to end with the video: padding would show the model a sudden stop."""
        return max(min(index * request.chunk_stride, request.num_frames - request.chunk_frames), 0)

    def _resolve_length(self, pending: PendingRequest, window: int) -> None:
        """With `max_frames`, the video will decide. A run record holds `num_frames` alone."""
        fields = pending.fields
        if pending.speedups_on(SKIP_FIELDS) == ["sea_cache"]:
            problem = "watches the video being denoised, and this mode has none"
            raise pending.error("sea_cache", f"{problem}. Use pass_budget.")
        pending.refuse_transfer_fields(but=["max_frames"])
        pending.leave_rate_to([fields.get("vision_path")])
        asked = pending.given.fields.get("num_frames")
        if asked in (None, 1) or "max_frames" in fields:
            if asked not in (None, window):
                pending.drop(["num_frames"], "in inverse_dynamics, if it is 1 or max_frames is set")
            fields["max_frames"] = min(fields.get("max_frames", MAX_FRAMES), MAX_FRAMES)
            fields["num_frames"] = window

    def _read_given(self, request: Request, model: ModelProfile, inputs: Inputs) -> tuple[Request, Inputs]:
        source = request.vision_path or inputs.frames
        assert source is not None
        video = Footage.of(source, request)
        name, window = request.vision_path or request.name, request.chunk_frames
        # An action lies between two frames. A `num_frames` that was asked for is made up, but only to one window.
        count = max(video.length, 2 if request.max_frames else min(request.num_frames, window))
        if min(video.length, window) * math.prod(video.size) > MAX_HELD_PIXELS:
            limit = f"the limit of {MAX_HELD_PIXELS:,} pixels"
            raise InputError(f"{name}: {window} frames are over {limit}. Scale it down.")
        if video.total > video.length:
            fix = "Split it" if video.length == MAX_FRAMES else "For all, leave num_frames and max_frames unset"
            warn(f"{name}: only the first {video.length} of its {video.total} frames are labelled. {fix}.")
        elif video.length < window:
            warn(f"{name}: has {video.length} frame(s), but {window} are needed, so its last frame is repeated.")
        if request.action_state is not None and count > window:
            warn(f"{request.name}: action_state describes the first frame, so only the first window is given it.")
        request = request.with_fields(num_frames=count, max_frames=None)
        return request, replace(inputs, frames=_window(request, model, video, 0), labelled=video)


def encode_observations(model: Model, requests: Sequence[Request], inputs: Sequence[Inputs]) -> list[Inputs]:
    """The inputs of several policies. If their pictures have one small canvas, the VAE has taken them together."""
    canvases = [
        _canvas(request, model.checkpoint.profile, own.frames) for request, own in zip(requests, inputs, strict=True)
    ]
    canvas = canvases[0]
    if set(canvases) != {canvas} or math.prod(canvas.size) > SMALL_CANVAS:
        return list(inputs)
    frames = [own.frames[0] for own in inputs if own.frames]
    contents = [
        fitted(partial(_content, request, canvas), frame) for request, frame in zip(requests, frames, strict=True)
    ]
    latents = model.video.encode_images(canvas.padded(torch.cat(contents)))
    encoded = map(EncodedFrame, contents, map(frame_size, frames), latents)
    return [replace(own, frames=[frame]) for own, frame in zip(inputs, encoded, strict=True)]


def first_window(request: Request) -> Request:
    """Inverse dynamics on one chunk, however long its video is. Other requests stay as they are."""
    if request.mode != "inverse_dynamics":
        return request
    return request.with_fields(num_frames=request.chunk_frames, max_frames=None)


def _resolve_chunk_size(pending: PendingRequest) -> int:
    """Return how many frames a chunk has. vLLM-Omni's clients may give only that."""
    fields, given = pending.fields, pending.given.fields
    names_chunk = given.keys() & {"action_chunk_size", "max_frames", CHUNK}
    if fields["preset"] == "vllm-omni" and not names_chunk and given.get("num_frames", 1) > 1:
        pending.round_up_frames("num_frames")
        fields["action_chunk_size"] = fields["num_frames"] - 1
    size = fields["action_chunk_size"]
    if spare := -size % FRAMES_PER_LATENT:
        raise pending.error("action_chunk_size", f"is {size}, but must be a multiple of 4. Use {size + spare}.")
    return size + 1


def _resolve_embodiment(pending: PendingRequest) -> None:
    model, fields = pending.model, pending.fields
    asked = named_domain(pending.given.fields)
    if asked in EMBODIMENTS:
        pending.drop_defaults(["domain_id"])
    name = fields["domain_name"] = asked or named_domain(fields)
    if name is None or (name not in EMBODIMENTS and "domain_id" not in fields):
        fix = f"{suggest(name, EMBODIMENTS)} For a robot of your own, set domain_id and raw_action_dim."
        raise pending.error("domain_name", f"is {name!r}, but {pending.mode} needs a known one. {fix}")
    embodiment = embodiment_of(name, fields.get("domain_id"))
    domain = fields.get("domain_id", embodiment.domain)
    if domain != embodiment.domain:
        fix = "Remove it, or give your robot a domain_name of its own."
        raise pending.error("domain_id", f"is {domain}, but that of {name!r} is {embodiment.domain}. {fix}")
    if "domain_id" in fields and 0 < model.action_domains <= domain:
        raise pending.error("domain_id", f"is {domain}, but {model.name} has 0 to {model.action_domains - 1}. Use one.")
    width = fields.setdefault("raw_action_dim", embodiment.width)
    if not embodiment.takes(width):
        layout = f"{embodiment.width} values: {embodiment.layout}"
        raise pending.error("raw_action_dim", f"is {width}, but a row of {name!r} is {layout}. Remove it.")
    if domain >= model.action_domains or (width or 0) > model.action_dim:
        head = f"action head of {width} columns" if width else "action head"
        raise pending.error("domain_name", f"is {name!r}, for which {model.name} has no {head}. Change either.")
    if width is None and pending.mode != "forward_dynamics":
        raise pending.error("raw_action_dim", f"must be set, as the width of {name!r} depends on the data set.")


def _canvas(request: Request, model: ModelProfile, frames: Sequence[Frame] | None) -> robot.Canvas:
    assert frames is not None
    return robot.fit_canvas(request, frame_size(frames[0]), model.pixels_per_latent)


def _content(request: Request, canvas: robot.Canvas, frame: Frame) -> Tensor:
    if canvas.content == canvas.source:
        return stretch([frame], *canvas.source)
    pixels = shrink(frame, canvas.source, canvas.content)
    if request.video_fit == "crop":  # The framework resizes in 8 bits.
        pixels = ((pixels + 1) * 127.5).round().clamp(0, 255) / 127.5 - 1
    return pixels


def _compact(request: Request, model: ModelProfile, frame: Frame) -> Frame | FittedFrame:
    return compact(partial(_content, request, _canvas(request, model, [frame])), frame)


def _window(request: Request, model: ModelProfile, video: Footage, start: int) -> list[Frame | FittedFrame]:
    frames = video.frames(slice(start, start + request.chunk_frames))
    first = next(frames)
    fit = partial(_content, request, _canvas(request, model, [first]))
    return [compact(fit, frame) for frame in chain([first], frames)]


def _keeping_size(request: Request, model: ModelProfile) -> Request:
    """For a chunk that starts from an output. Cut to whole latents, that may lie nearest to a canvas too small."""
    if robot.fit_canvas(request, request.size, model.pixels_per_latent).output == request.size:
        return request
    return request.with_fields(action_canvas="size", image_size=None)


def _action_stream(model: Model, request: Request, inputs: Inputs, index: int) -> Stream:
    """The rows of the robot's state, if any, lie before the first chunk: the last of them at the first frame."""
    size, width = request.action_chunk_size, request.raw_action_dim
    assert size and width and model.config.action_dim
    before = torch.tensor(request.action_state if request.action_state and not index else ()).view(-1, width)
    known = before
    if inputs.actions is not None:
        rows = torch.arange(size) + index * size
        known = torch.cat((before, inputs.actions[rows.clamp(max=len(inputs.actions) - 1)]))  # The last row is held.
    if inputs.action_scale is not None:
        known = inputs.action_scale.normalise(known)
    latents = torch.zeros(len(before) + size, model.config.action_dim, device=model.device)
    latents[: len(known), :width] = known
    clean = tuple(range(len(known)))
    return Stream("action", latents, request.fps, clean, request.embodiment.domain, width, first_step=1 - len(before))

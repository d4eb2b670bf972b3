"""What a request needs that its fields cannot hold: pixels, sound, actions, and the caller's own objects."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cosmos3.errors import InputError, warn
from cosmos3.media.pixels import Frame, blurred, cover, edges, frame_size, interpolate, stretch, to_bytes
from cosmos3.media.read import read_image, read_video, video_frames, video_timing
from cosmos3.model.streams import FRAMES_PER_LATENT
from cosmos3.pipelines.anchoring import Anchor
from cosmos3.request.locations import media_kind
from cosmos3.request.profile import ModelProfile
from cosmos3.request.schema import BlurHint, ClipPart, EdgeHint, Request

MAX_FPS = 1000
SAME_RATE = 0.01  # 29.97 passes for 30.


@dataclass(frozen=True)
class Footage:
    """An input video that may be long, and so is read a chunk at a time."""

    source: str | Sequence[Frame]  # A file, or the frames themselves.
    length: int  # Of the part that is used.
    total: int
    size: tuple[int, int]
    fps: float | None = None  # What a file is resampled to.

    @classmethod
    def of(cls, source: str | Sequence[Frame], request: Request) -> "Footage":
        limit = request.max_frames or request.num_frames
        if isinstance(source, str) and media_kind(source) == "image":
            return cls(source, 1, 1, read_image(source, frame_size))
        if not isinstance(source, str):
            return cls(source, min(len(source), limit), len(source), frame_size(source[0]))
        fps = request.fps if request.resample_video else None
        total = len(video_timing(source, fps).shown)
        length = min(total, limit)
        _, last = video_frames(source, [0, length - 1], fps)  # Shows that all between them can be decoded.
        return cls(source, length, total, frame_size(last), fps)

    def frames(self, part: slice) -> Iterator[Frame]:
        part = slice(*part.indices(self.length))
        if not isinstance(self.source, str):
            return iter(self.source[part])
        if media_kind(self.source) == "image":
            return map(read_image, [self.source][part])
        return video_frames(self.source, part, self.fps)

    def pixels(self, indexes: Sequence[int], clip: ClipPart, interpolation: str | None = None) -> Tensor:
        """These frames at the clip's size, in [-1, 1]. Past its end, the footage runs back and forth."""
        played = mirrored(range(self.length), max(indexes) + 1)
        indexes = [played[index] for index in indexes]
        part = slice(min(indexes), max(indexes) + 1)
        fit = cover
        if clip.video_fit == "stretch":
            fit = stretch if interpolation is None else partial(interpolate, mode=interpolation)
        if isinstance(self.source, str):
            pixels = torch.cat([fit([frame], *clip.size) for frame in self.frames(part)])
        else:
            pixels = fit(self.source[part], *clip.size)
        return pixels[[index - part.start for index in indexes]]


@dataclass(frozen=True)
class Controls:
    """Transfer's control videos."""

    input: Footage | None
    given: dict[str, Footage]  # By hint. The others are computed from the input.
    first: Footage  # The first hint's, or the input if that is computed from it. It sets the length.

    def pixels(self, name: str, indexes: Sequence[int], request: Request, interpolation: str | None = None) -> Tensor:
        if name in self.given:
            return self.given[name].pixels(indexes, request, interpolation)
        hint = request.hints[name]
        assert self.input is not None and isinstance(hint, EdgeHint | BlurHint)
        frames = to_bytes(self.input.pixels(indexes, request) / 2 + 0.5)
        if isinstance(hint, EdgeHint):
            computed = [edges(frame, hint.preset_edge_threshold) for frame in frames]
        else:
            computed = [blurred(frame, hint.preset_blur_strength) for frame in frames]
        return torch.from_numpy(np.stack(computed)).permute(0, 3, 1, 2) / 127.5 - 1


@dataclass(frozen=True)
class ActionScale:
    """Converts between a robot's units and the model's."""

    centre: Tensor  # [width]
    spread: Tensor  # Zero for a column that was constant in training, where the model saw only zeros.

    def normalise(self, raw: Tensor) -> Tensor:
        return torch.where(self.spread > 0, (raw - self.centre) / self.spread, 0)

    def to_raw(self, normalised: Tensor) -> Tensor:
        return normalised * self.spread + self.centre


@dataclass(frozen=True)
class Inputs:
    frames: list[Any] | None = None  # Each a `Frame`, or in modes that compact them, a `FittedFrame`.
    actions: Tensor | None = None  # [chunk, width]
    generator: torch.Generator | None = None  # In place of the request's seed.
    start: dict[str, Tensor] | None = None  # Initial latents by stream kind, in place of noise.
    scheduler: Any = None  # A diffusers scheduler to copy, in place of the request's config.
    control_videos: dict[str, list[Frame]] = field(default_factory=dict)  # By hint, in place of a `control_path`.
    # Only modes set these.
    sound: Tensor | None = None  # [channels, samples]
    action_scale: ActionScale | None = None
    controls: Controls | None = None
    labelled: Footage | None = None  # The video of inverse dynamics. `frames` holds its first window.
    domains: tuple[int, ...] = ()  # Of each row of `actions`, in place of the request's.
    anchored: Tensor | None = None  # `actions` as the model takes them, if they are motion.
    anchor: Anchor | None = None  # Where they end.
    first_frame: int = 0  # The latent frame at which the request takes up a rollout.
    control_latents: Tensor | None = None  # The whole control video, where a mode encodes it at once.


def frames_needed(request: Request) -> int:
    """The VAE looks only back, so frames past the last given latent are never read. Action modes start from one."""
    if request.mode == "inverse_dynamics":
        return request.chunk_frames
    return FRAMES_PER_LATENT * max(request.condition_frame_indexes_vision, default=0) + 1


def with_frames(request: Request, inputs: Inputs, fit: Callable[[Any], Any]) -> Inputs:
    """Those that the clip starts from, each through `fit`. They come from `vision_path`, if it is set."""
    path = request.vision_path
    if path is None:
        count = frames_needed(request)
        part = slice(count) if request.condition_video_keep == "first" else slice(-count, None)
        return replace(inputs, frames=inputs.frames and list(map(fit, inputs.frames[part])))
    if media_kind(path) == "image":
        return replace(inputs, frames=[read_image(path, fit)])
    fps = request.fps if request.resample_video and request.played_paths else None
    return replace(inputs, frames=read_video(path, frames_needed(request), request.condition_video_keep, fps, fit))


def mirrored(indexes: Sequence[int], length: int) -> list[int]:
    """Lengthen a clip by playing it backwards from its last frame, as often as it takes."""
    played = list(indexes)
    while len(played) < length:
        played += played[:0:-1] or played
    return played[:length]


def settle_rate(request: Request, model: ModelProfile) -> Request:
    """The clip keeps its input's frame rate unless `fps` is set, and no video changes its speed unannounced."""
    files = {path: video_timing(path) for path in request.played_paths if media_kind(path) == "video"}
    rates = {path: timing.fps for path, timing in files.items() if len(timing.shown) > 1}
    is_set = "fps" in request.model_fields_set
    if not rates:
        if request.resample_video:
            warn(f"{request.name}: resample_video has no effect, as no video file is played.")
        if files and not is_set:  # One frame has no rate, so the default holds after all.
            return request.with_fields(fps=model.defaults.fields.get("fps", request.fps))
        return request
    first, fps = next(iter(rates.items()))
    if not is_set or (request.hints and first == request.vision_path and not request.resample_video):
        if fps > MAX_FPS:
            raise InputError(f"{first}: has {fps:g} fps, over the limit of {MAX_FPS}. Set fps and resample_video.")
        if is_set and request.fps != fps:
            warn(f"{request.name}: fps has no effect in transfer with a vision_path, which has {fps:g}.")
        request = request.with_fields(fps=fps)
        if request.mode == "inverse_dynamics":
            _compare_with_trained_rate(first, request, model)
    for path, own in rates.items():
        if not math.isclose(own, request.fps, rel_tol=SAME_RATE) and not request.resample_video:
            warn(
                f"{path}: has {own:g} fps, but is played at {request.fps:g}, so {request.fps / own:.2g}x as fast. "
                "To keep its speed, set resample_video."
            )
    return request


def _compare_with_trained_rate(path: str, request: Request, model: ModelProfile) -> None:
    """A row is the motion between two frames, so its size depends on the rate."""
    policy = model.action_defaults.fields
    stated = model.defaults.fields | (policy if policy.get("domain_name") == request.domain_name else {})
    trained = stated.get("fps", request.embodiment.fps)
    if trained and not math.isclose(trained, request.fps, rel_tol=SAME_RATE):
        warn(
            f"{path}: has {request.fps:g} fps, but the model learned these actions at {trained:g}, so a row covers "
            f"{trained / request.fps:.2g}x the usual time. Set fps to {trained:g} and resample_video."
        )

"""Transfer's control videos. They may be long, so they are read a chunk at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cosmos3.errors import InputError, warn
from cosmos3.media import filters
from cosmos3.media.pixels import Frame, cover, frame_size, stretch, to_bytes
from cosmos3.media.read import read_image, video_frames, video_timing
from cosmos3.request.hints import COMPUTABLE_HINTS, BlurHint, EdgeHint, Hint
from cosmos3.request.layers import media_kind
from cosmos3.request.schema import Request
from cosmos3.request.sizes import SIZES, nearest_aspect_ratio
from cosmos3.request.types import FRAME_STRIDE


@dataclass(frozen=True)
class Footage:
    source: str | Sequence[Frame]  # A video file, or the frames themselves.
    length: int
    size: tuple[int, int]
    fps: float | None = None

    @classmethod
    def of(cls, source: str | Sequence[Frame], limit: int) -> "Footage":
        if isinstance(source, str) and media_kind(source) == "image":
            source = [read_image(source)]
        if not isinstance(source, str):
            return cls(source, min(len(source), limit), frame_size(source[0]))
        timing = video_timing(source)
        length = min(len(timing.shown), limit)
        (last,) = video_frames(source, slice(length - 1, length))  # Shows that all before it can be decoded.
        return cls(source, length, frame_size(last), timing.fps)

    def pixels(self, indexes: Sequence[int], request: Request) -> Tensor:
        """These frames at the request's size, in [-1, 1]. Past its end, the footage runs back and forth."""
        played = mirrored(range(self.length), max(indexes) + 1)
        indexes = [played[index] for index in indexes]
        part, fit = slice(min(indexes), max(indexes) + 1), stretch if request.video_fit == "stretch" else cover
        if isinstance(self.source, str):
            pixels = torch.cat([fit([frame], *request.size) for frame in video_frames(self.source, part)])
        else:
            pixels = fit(self.source[part], *request.size)
        return pixels[[index - part.start for index in indexes]]


@dataclass(frozen=True)
class Controls:
    input: Footage | None
    given: dict[str, Footage]  # By hint. The others are computed from the input.

    def pixels(self, name: str, indexes: Sequence[int], request: Request) -> Tensor:
        if name in self.given:
            return self.given[name].pixels(indexes, request)
        assert self.input is not None
        frames = to_bytes(self.input.pixels(indexes, request) / 2 + 0.5)
        computed = np.stack([_compute(request.hints[name], frame) for frame in frames])
        return torch.from_numpy(computed).permute(0, 3, 1, 2) / 127.5 - 1


def mirrored(indexes: Sequence[int], length: int) -> list[int]:
    """Lengthen a clip by playing it backwards from its last frame, as often as it takes."""
    played = list(indexes)
    while len(played) < length:
        played += played[:0:-1] or played
    return played[:length]


def read_controls(
    request: Request, frames: Sequence[Frame] | None, in_memory: Mapping[str, Sequence[Frame]]
) -> tuple[Request, Controls]:
    """Check the videos, and fill in the length, rate and size that they decide."""
    assert request.max_frames is not None
    source = request.vision_path or frames
    sources = {name: in_memory.get(name) or hint.control_path for name, hint in request.hints.items()}
    for name in (name for name, control in sources.items() if control is None):
        _check_computable(name, request, has_input=source is not None)
    given = {name: Footage.of(control, request.max_frames) for name, control in sources.items() if control}
    controls = Controls(Footage.of(source, request.max_frames) if source else None, given)
    first = given.get(next(iter(sources)), controls.input)
    assert first is not None
    for name, footage in given.items():
        if footage.length < first.length:
            warn(f"{request.name}: {name} has {footage.length} frames of {first.length}, so it runs back and forth.")
    request = request.model_copy(update=_decided(request, first, controls.input))
    _check_overlap(request)
    return request, controls


def _decided(request: Request, first: Footage, video: Footage | None) -> dict[str, Any]:
    whole = first.length + (1 - first.length) % FRAME_STRIDE
    chunk = 1 if first.length == 1 else request.num_video_frames_per_chunk or whole
    fields: dict[str, Any] = {"num_frames": first.length, "max_frames": first.length}
    fields["num_video_frames_per_chunk"] = chunk
    if request.image_size is not None:
        fields["aspect_ratio"] = ratio = nearest_aspect_ratio(*first.size)
        fields["height"], fields["width"] = SIZES[request.image_size][ratio]
        fields["image_size"] = None
    if video is not None and video.fps is not None:
        fields["fps"] = video.fps
        if "fps" in request.model_fields_set and request.fps != video.fps:
            warn(f"{request.name}: fps has no effect in transfer with a vision_path, which has {video.fps:g}.")
    return fields


def _check_computable(name: str, request: Request, has_input: bool) -> None:
    if name not in COMPUTABLE_HINTS:
        raise InputError(f"{request.name}: {name} has no control_path. Give one: only edge and blur can be computed.")
    if not has_input:
        raise InputError(f"{request.name}: {name} has no control_path, and there is no vision_path. Give either.")
    if not filters.has_opencv():
        raise InputError(f"{request.name}: computing {name} needs OpenCV. Install cosmos3[transfer], or give a video.")


def _check_overlap(request: Request) -> None:
    several = request.num_frames > request.chunk_frames
    for name in ("num_first_chunk_conditional_frames", *(["num_conditional_frames"] if several else [])):
        if (count := getattr(request, name)) >= request.chunk_frames:
            raise InputError(
                f"{request.name}: {name} is {count}, which leaves nothing to make in a chunk of "
                f"{request.chunk_frames} frames. Lower it, or raise num_video_frames_per_chunk."
            )


def _compute(hint: Hint, frame: np.ndarray) -> np.ndarray:
    if isinstance(hint, EdgeHint):
        return filters.edges(frame, hint.preset_edge_threshold)
    assert isinstance(hint, BlurHint)
    return filters.blurred(frame, hint.preset_blur_strength)

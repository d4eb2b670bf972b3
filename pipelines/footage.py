"""An input video that may be long, and so is read a chunk at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from cosmos3.media.pixels import Frame, cover, frame_size, interpolate, stretch
from cosmos3.media.read import read_image, video_frames, video_timing
from cosmos3.request.schema import Request
from cosmos3.request.sources import media_kind


@dataclass(frozen=True)
class Footage:
    source: str | Sequence[Frame]  # A video file, or the frames themselves.
    length: int  # Of the part that is used.
    total: int
    size: tuple[int, int]
    fps: float | None = None  # What a file is resampled to.

    @classmethod
    def of(cls, source: str | Sequence[Frame], request: Request) -> "Footage":
        limit, fps = request.max_frames or request.num_frames, request.fps if request.resample_video else None
        if isinstance(source, str) and media_kind(source) == "image":
            source = [read_image(source)]
        if not isinstance(source, str):
            return cls(source, min(len(source), limit), len(source), frame_size(source[0]))
        timing = video_timing(source, fps)
        length = min(len(timing.shown), limit)
        _, last = video_frames(source, [0, length - 1], fps)  # Shows that all between them can be decoded.
        return cls(source, length, len(timing.shown), frame_size(last), fps)

    def frames(self, part: slice) -> Iterator[Frame]:
        part = slice(*part.indices(self.length))
        return video_frames(self.source, part, self.fps) if isinstance(self.source, str) else iter(self.source[part])

    def pixels(self, indexes: Sequence[int], request: Request, mode: str | None = None) -> Tensor:
        """These frames at the request's size, in [-1, 1]. Past its end, the footage runs back and forth.

        `mode` is the interpolation with which they are stretched, if not diffusers'.
        """
        played = mirrored(range(self.length), max(indexes) + 1)
        indexes = [played[index] for index in indexes]
        part, fit = slice(min(indexes), max(indexes) + 1), cover
        if request.video_fit == "stretch":
            fit = stretch if mode is None else partial(interpolate, mode=mode)
        if isinstance(self.source, str):
            pixels = torch.cat([fit([frame], *request.size) for frame in self.frames(part)])
        else:
            pixels = fit(self.source[part], *request.size)
        return pixels[[index - part.start for index in indexes]]


def mirrored(indexes: Sequence[int], length: int) -> list[int]:
    """Lengthen a clip by playing it backwards from its last frame, as often as it takes."""
    played = list(indexes)
    while len(played) < length:
        played += played[:0:-1] or played
    return played[:length]

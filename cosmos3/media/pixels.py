"""Preparing frames for the model: fitting them to its canvas, and computing edge and blur controls from them.

Fitted frames are float32 `[frames, 3, height, width]` in [-1, 1].
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from cosmos3.errors import InputError, warn
from cosmos3.media.colour import as_viewed, bands
from cosmos3.media.read import animation_frames
from cosmos3.request.locations import is_animation

# As in diffusers: arrays are [height, width, 3] and tensors [3, height, width].
Frame = Image.Image | np.ndarray | Tensor
# Resizing and sharpening overshoot a range, so a clip has to leave [0, 1] by far before it is taken for another.
SIGNED_BELOW, LEVELS_ABOVE = -0.25, 8.0
SMALL_PIXELS = 2**20  # A frame up to this size is held as it is.
MAX_OVERHANG = 8  # How many canvases long a scaled frame may be, before it is cropped.
# The controls' settings are those that the model was trained on.
CANNY_THRESHOLDS = {
    "very_low": (20, 50),
    "low": (50, 100),
    "medium": (100, 200),
    "high": (200, 300),
    "very_high": (300, 400),
}
# By how much a frame is shrunk for the bilateral filter, and by how much afterwards.
BLUR_FACTORS = {"very_low": (1, 4), "low": (4, 4), "medium": (2, 10), "high": (1, 16), "very_high": (4, 16)}
# The filter's diameter, and its sigmas in colour and space, for a frame whose long side is 720.
BILATERAL, BILATERAL_SIDE = (30, 150, 100), 720


@dataclass(frozen=True)
class FittedFrame:
    """Stands in for a large frame, so that a waiting job or a rollout holds little."""

    pixels: Tensor  # [1, 3, height, width], as the model will see it.
    size: tuple[int, int]  # Of the frame, which decides the canvas.


Fit = Callable[[Frame], Tensor]


def fitted(fit: Fit, frame: Frame | FittedFrame) -> Tensor:
    return frame.pixels if isinstance(frame, FittedFrame) else fit(frame)


def compact(fit: Fit, frame: Frame | FittedFrame) -> Frame | FittedFrame:
    """The frame, or a stand-in if that is smaller. `fitted` gives the same for both."""
    if isinstance(frame, FittedFrame) or math.prod(size := frame_size(frame)) <= SMALL_PIXELS:
        return frame
    pixels = fit(frame)
    return FittedFrame(pixels, size) if pixels.numel() < math.prod(size) else frame


def as_frames(media: Frame | Sequence[Frame], name: str) -> list[Frame]:
    """In Python, frames may also be PIL images, arrays or tensors. They have no rate, so set `fps`.

    An animation that Pillow has opened is a whole video, or its current frame when it is given as `image`. Floats may
    lie in [0, 1], [-1, 1] or [0, 255], and the whole clip decides which: [0, 255] if a value is above 8, and else [-1,
    1] if one is below -0.25. Values outside the range are clipped, with a warning.
    """
    return _in_unit_range(_split(media, name), name)  # Floats come back in [0, 1].


def _split(media: Frame | Sequence[Frame], name: str) -> list[Frame]:
    if isinstance(media, Image.Image) and is_animation(media) and name != "image":
        return list(animation_frames(media, name))
    if isinstance(media, Image.Image) or (isinstance(media, np.ndarray | Tensor) and media.ndim == 3):
        rgb = isinstance(media, Image.Image) or media.shape[0 if isinstance(media, Tensor) else 2] == 3
        if rgb and min(frame_size(media)) > 0:
            return [as_viewed(media, name) if isinstance(media, Image.Image) else media]
    elif (isinstance(media, list | tuple) or getattr(media, "ndim", 0) > 3) and len(media):
        return [frame for part in media for frame in _split(part, name)]
    raise InputError(
        f"{name} is a {type(media).__name__} of shape {tuple(getattr(media, 'shape', ()))}. Give a path, PIL images, "
        "arrays [height, width, 3] or tensors [3, height, width]."
    )


def frame_size(frame: Frame | FittedFrame) -> tuple[int, int]:
    if isinstance(frame, FittedFrame):
        return frame.size
    if isinstance(frame, Image.Image):
        return frame.height, frame.width
    height, width = frame.shape[1:] if isinstance(frame, Tensor) else frame.shape[:2]
    return height, width


def cover(frames: Sequence[Frame], height: int, width: int) -> Tensor:
    """Scale to cover the canvas, crop the middle, and round to 8 bits."""
    size = frame_size(frames[0])
    scale = max(height / size[0], width / size[1])
    spare = [
        max(size[axis] - math.ceil(MAX_OVERHANG * side / scale), 0) // 2 for axis, side in enumerate((height, width))
    ]
    kept = [slice(margin, side - margin) for margin, side in zip(spare, size, strict=True)]
    if any(spare):  # Scaled whole, a thin strip would take gigabytes.
        frames = [_part(frame, *kept) for frame in frames]
    rows, columns = (math.ceil(scale * (part.stop - part.start)) for part in kept)
    pixels = _resized(frames, (rows, columns), mode="bilinear", antialias=True)
    top, left = round((rows - height) / 2), round((columns - width) / 2)
    return pixels[..., top : top + height, left : left + width].round().clamp(0, 255) / 127.5 - 1


def stretch(frames: Sequence[Frame], height: int, width: int) -> Tensor:
    """Resize without keeping the shape. Like diffusers: PIL images bilinearly, arrays to the nearest pixel."""
    resized = [
        f.resize((width, height), Image.Resampling.BILINEAR) if isinstance(f, Image.Image) else f for f in frames
    ]
    return _resized(resized, (height, width)).div_(127.5).sub_(1)


def shrink(frame: Frame, first: tuple[int, int], size: tuple[int, int]) -> Tensor:
    """`stretch` it to `first`, but without widening it whole, and then go bicubically to `size`. It may overshoot."""
    if isinstance(frame, Image.Image):
        frame = frame.resize(first[::-1], Image.Resampling.BILINEAR)
    elif frame_size(frame) != first:
        indexes = (torch.arange(float(side))[None, None] for side in frame_size(frame))
        rows, columns = (F.interpolate(*each)[0, 0].long().numpy() for each in zip(indexes, first, strict=True))
        frame = frame[:, rows[:, None], columns] if isinstance(frame, Tensor) else frame[rows[:, None], columns]
    return _resized([frame], size, mode="bicubic", antialias=True) / 127.5 - 1


def interpolate(frames: Sequence[Frame], height: int, width: int, mode: str) -> Tensor:
    """Resize without keeping the shape, by one of torch's modes."""
    return _resized(frames, (height, width), mode=mode, antialias=mode != "nearest").clamp(0, 255) / 127.5 - 1


def lanczos(frame: Frame | FittedFrame, size: tuple[int, int]) -> Image.Image | FittedFrame:
    """Resize without keeping the shape, as vLLM-Omni does."""
    if isinstance(frame, FittedFrame):
        return frame
    if not isinstance(frame, Image.Image):
        frame = Image.fromarray(to_bytes(_widened(frame)[None] / 255)[0])
    return frame.resize(size[::-1], Image.Resampling.LANCZOS)


def repeat_last(pixels: Tensor, count: int) -> Tensor:
    return pixels if len(pixels) == count else pixels[torch.arange(count).clamp(max=len(pixels) - 1)]


def to_bytes(frames: Tensor) -> np.ndarray:
    """`[frames, 3, height, width]` in [0, 1] to uint8 `[frames, height, width, 3]`."""
    return (frames * 255).round().to(torch.uint8).permute(0, 2, 3, 1).contiguous().cpu().numpy()


def has_opencv() -> bool:
    return find_spec("cv2") is not None


def edges(frame: np.ndarray, preset: str) -> np.ndarray:
    """Both take and return uint8 `[height, width, 3]`."""
    import cv2

    return np.repeat(cv2.Canny(frame, *CANNY_THRESHOLDS[preset])[..., None], 3, axis=2)


def blurred(frame: np.ndarray, preset: str) -> np.ndarray:
    import cv2

    if preset == "none":
        return frame
    height, width, _ = frame.shape
    first, second = BLUR_FACTORS[preset]
    small = cv2.resize(frame, (width // first, height // first), interpolation=cv2.INTER_AREA)
    diameter, colour, space = (max(value * (max(small.shape[:2]) / BILATERAL_SIDE), 1) for value in BILATERAL)
    smooth = cv2.resize(cv2.bilateralFilter(small, round(diameter) | 1, colour, space), (width, height))
    coarse = cv2.resize(smooth, (max(width // second, 1), max(height // second, 1)), interpolation=cv2.INTER_CUBIC)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def _resized(frames: Sequence[Frame], size: tuple[int, int], **options: Any) -> Tensor:
    """From 0 to 255. Only a band of a frame is ever held as floats at its full width."""
    if len({frame_size(frame) for frame in frames}) > 1:
        raise InputError("The frames of the conditioning video differ in size. Resize them to one size.")
    height, width = frame_size(frames[0])
    resized = torch.empty(len(frames), 3, *size)
    for index, frame in enumerate(_in_unit_range(frames, "The conditioning input")):
        if (height, width) == size:
            resized[index] = _widened(frame)
            continue
        narrow = torch.empty(1, 3, height, size[1])  # Across and then down is also the order within one call.
        for rows in bands(height, width):
            band = _widened(_part(frame, rows, slice(0, width)))
            narrow[:, :, rows] = F.interpolate(band[None], (band.shape[1], size[1]), **options)
        resized[index] = F.interpolate(narrow, size, **options)[0]
    return resized


def _part(frame: Frame, rows: slice, columns: slice) -> Frame:
    if isinstance(frame, Image.Image):
        return frame.crop((columns.start, rows.start, columns.stop, rows.stop))
    return frame[:, rows, columns] if isinstance(frame, Tensor) else frame[rows, columns]


def _widened(frame: Frame) -> Tensor:  # [3, height, width] float32
    if not isinstance(frame, Tensor):
        array = np.asarray(frame.convert("RGB") if isinstance(frame, Image.Image) else frame)
        frame = torch.from_numpy(array.transpose(2, 0, 1).copy())
    wide = frame.cpu().contiguous().float()
    if frame.is_floating_point() or frame.dtype == torch.bool:
        return wide * 255
    return wide / 257 if frame.dtype == torch.uint16 else wide


def _in_unit_range(frames: Sequence[Frame], name: str) -> list[Frame]:
    """Floats may come in [0, 1], [-1, 1] or [0, 255]; the whole clip's range tells which."""
    floats: dict[int, Any] = {index: frame for index, frame in enumerate(frames) if _holds_floats(frame)}
    extremes = [extreme.item() for frame in floats.values() for extreme in (frame.min(), frame.max())] or [0]
    if not all(map(math.isfinite, extremes)):
        raise InputError(f"{name} holds values that are not finite. Give pixels in [0, 1].")
    low, high = min(extremes), max(extremes)
    if low >= 0 and high <= 1:
        return list(frames)
    white = 255 if high > LEVELS_ABOVE else 1
    black = -1 if white == 1 and low < SIGNED_BELOW else 0
    nearly_black = LEVELS_ABOVE < high < 32
    if nearly_black or max(black - low, high - white) > (white - black) / 255:
        warn(
            f"{name} holds values from {low:.3g} to {high:.3g}, which are taken for [{black}, {white}] and clipped "
            "to it. Give pixels in [0, 1], or as uint8."
        )
    for index, frame in floats.items():
        wide = frame.float() if isinstance(frame, Tensor) else frame.astype(np.float32)
        floats[index] = ((wide - black) / (white - black)).clip(0, 1)
    return [floats.get(index, frame) for index, frame in enumerate(frames)]


def _holds_floats(frame: Frame) -> bool:
    if isinstance(frame, Image.Image):
        return False
    return frame.is_floating_point() if isinstance(frame, Tensor) else frame.dtype.kind == "f"

"""Fitting frames to the model's canvas. Results are float32 `[frames, 3, height, width]` in [-1, 1]."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from cosmos3.errors import InputError
from cosmos3.media.read import as_viewed

# As in diffusers: arrays are [height, width, 3] and tensors [3, height, width].
Frame = Image.Image | np.ndarray | Tensor


def as_frames(media: Frame | Sequence[Frame], name: str) -> list[Frame]:
    """Split an image or a clip, in any form that diffusers takes, into frames."""
    if isinstance(media, Image.Image) or (isinstance(media, np.ndarray | Tensor) and media.ndim == 3):
        rgb = isinstance(media, Image.Image) or media.shape[0 if isinstance(media, Tensor) else 2] == 3
        if rgb and min(frame_size(media)) > 0:
            return [as_viewed(media) if isinstance(media, Image.Image) else media]
    elif (isinstance(media, list | tuple) or getattr(media, "ndim", 0) > 3) and len(media):
        return [frame for part in media for frame in as_frames(part, name)]
    raise InputError(
        f"{name} is a {type(media).__name__} of shape {tuple(getattr(media, 'shape', ()))}. Give a path, PIL images, "
        "arrays [height, width, 3] or tensors [3, height, width]."
    )


def frame_size(frame: Frame) -> tuple[int, int]:
    if isinstance(frame, Image.Image):
        return frame.height, frame.width
    height, width = frame.shape[1:] if isinstance(frame, Tensor) else frame.shape[:2]
    return height, width


def cover(frames: Sequence[Frame], height: int, width: int) -> Tensor:
    """Scale to cover the canvas, crop the middle, and round to 8 bits."""
    pixels = _levels(frames)
    scale = max(height / pixels.shape[2], width / pixels.shape[3])
    rows, columns = math.ceil(scale * pixels.shape[2]), math.ceil(scale * pixels.shape[3])
    pixels = F.interpolate(pixels, (rows, columns), mode="bilinear", antialias=True)
    top, left = round((rows - height) / 2), round((columns - width) / 2)
    return pixels[..., top : top + height, left : left + width].round().clamp(0, 255) / 127.5 - 1


def stretch(frames: Sequence[Frame], height: int, width: int) -> Tensor:
    """Resize without keeping the shape. Like diffusers: PIL images bilinearly, arrays to the nearest pixel."""
    resized = [
        f.resize((width, height), Image.Resampling.BILINEAR) if isinstance(f, Image.Image) else f for f in frames
    ]
    return F.interpolate(_levels(resized), (height, width)) / 127.5 - 1


def repeat_last(pixels: Tensor, count: int) -> Tensor:
    return pixels[torch.arange(count).clamp(max=len(pixels) - 1)]


def to_bytes(frames: Tensor) -> np.ndarray:
    """`[frames, 3, height, width]` in [0, 1] to uint8 `[frames, height, width, 3]`."""
    return (frames * 255).round().to(torch.uint8).permute(0, 2, 3, 1).contiguous().cpu().numpy()


def _levels(frames: Sequence[Frame]) -> Tensor:
    """From 0 to 255. Floats may come in [0, 1], [-1, 1] or [0, 255]; the whole clip's range tells which."""
    arrays = [np.array(frame.convert("RGB")) if isinstance(frame, Image.Image) else frame for frame in frames]
    tensors = [a.cpu() if isinstance(a, Tensor) else torch.from_numpy(a.copy()).permute(2, 0, 1) for a in arrays]
    if len({tensor.shape for tensor in tensors}) > 1:
        raise InputError("The frames of the conditioning video differ in size. Resize them to one size.")
    pixels = torch.stack(tensors)
    if not pixels.is_floating_point():
        return pixels.float() / (257 if pixels.dtype == torch.uint16 else 1)
    if not (pixels := pixels.float()).isfinite().all():
        raise InputError("The conditioning frames hold values that are not finite. Give pixels in [0, 1].")
    return (pixels + 1) * 127.5 if pixels.min() < 0 else pixels * 255 if pixels.max() <= 1 else pixels

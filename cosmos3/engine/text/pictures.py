"""Pictures as the reasoner was trained to see them: resized to whole tokens, with a timestamp before each frame."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cosmos3.engine.interface import Picture
from cosmos3.errors import InputError
from cosmos3.media.read import MAX_HELD_PIXELS, video_frames, video_timing
from cosmos3.runtime.vision import Patching

START, END, IMAGE, VIDEO = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
VIDEO_FPS, MIN_FRAMES, MAX_FRAMES = 2.0, 4, 768  # How the reasoner's training videos were sampled.
HELD_PIXELS = 2**26  # In all of a video's sampled frames. Qwen3-VL's processor keeps 25 million.


@dataclass(frozen=True)
class VisionInput:
    pixels: Tensor  # uint8 [frames, height, width, 3]
    patching: Patching
    grid: tuple[int, int, int]  # Tokens along time, height and width.
    text: str  # What stands for it in the prompt.
    digest: int  # Above any token id.


def sample_video(
    location: str, fps: float = VIDEO_FPS, count: int | None = None, most_pixels: int = MAX_HELD_PIXELS
) -> Picture:
    """`count` evenly spaced frames, or else about `fps` for each second."""
    timing = video_timing(location)
    total = len(timing.shown)
    count = min(count or max(int(total / timing.fps * fps + 1e-6), MIN_FRAMES), MAX_FRAMES, total)
    wanted = np.linspace(0, total - 1, count).round().astype(int).tolist()
    frames = []
    for frame in video_frames(location, wanted):
        if count * frame.width * frame.height > most_pixels:
            raise InputError(f"{location}: {count} frames of it are over the limit of {most_pixels:,} pixels.")
        if (scale := math.sqrt(HELD_PIXELS / (count * frame.width * frame.height))) < 1:
            frame = frame.resize((math.ceil(frame.width * scale), math.ceil(frame.height * scale)))
        frames.append(frame)
    return Picture(frames, [index / timing.fps for index in wanted])


def look_at(picture: Picture, patching: Patching, most_tokens: int) -> VisionInput:
    # A patch spans several frames, so the last frame repeats to fill it. An image is a video that stands still.
    spare = -len(picture.frames) % patching.frames
    count, unit = len(picture.frames) + spare, patching.patch * patching.merge
    height, width = _size(picture, patching, 1 if picture.seconds is None else count)
    time, rows, columns = count // patching.frames, height // unit, width // unit
    if time * rows * columns > most_tokens:
        raise InputError(f"The pictures take more tokens than the cache holds ({most_tokens} left). Send less.")
    in_rgb = (frame if frame.mode == "RGB" else frame.convert("RGB") for frame in picture.frames)  # It always copies.
    frames = [np.asarray(frame.resize((width, height), Image.Resampling.BICUBIC)) for frame in in_rgb]
    pixels = np.stack(frames + frames[-1:] * spare)
    if picture.seconds is None:
        text = f"{START}{IMAGE * (rows * columns)}{END}"
    else:
        spans = np.reshape([*picture.seconds, *[picture.seconds[-1]] * spare], (time, -1))
        text = "".join(f"<{(s[0] + s[-1]) / 2:.1f} seconds>{START}{VIDEO * (rows * columns)}{END}" for s in spans)
    digest = hashlib.sha256(repr((pixels.shape, patching)).encode())
    digest.update(pixels.data)
    grid = (time, rows, columns)
    return VisionInput(torch.from_numpy(pixels), patching, grid, text, int(f"1{digest.hexdigest()[:32]}", 16))


def positions_of(length: int, grids: dict[int, tuple[int, int]]) -> Tensor:  # [length, 3] float32
    """`grids` holds each frame's rows and columns, by its first token. A frame takes one step in time."""
    parts, index, clock = [], 0, 0
    for start, (rows, columns) in [*grids.items(), (length, (0, 0))]:
        parts.append(torch.arange(clock, clock + start - index)[:, None].expand(-1, 3))
        clock += start - index
        parts.append(clock + torch.cartesian_prod(torch.arange(1), torch.arange(rows), torch.arange(columns)))
        index, clock = start + rows * columns, clock + max(rows, columns)
    return torch.cat(parts).float()


def _size(picture: Picture, patching: Patching, frames: int) -> tuple[int, int]:
    """The nearest size in whole tokens that keeps the shape, and the area within its bounds."""
    (width, height), unit = picture.frames[0].size, patching.patch * patching.merge
    least, most = picture.min_pixels or patching.min_pixels, picture.max_pixels or patching.max_pixels
    sides = [round(side / unit) for side in (height, width)]
    if (area := frames * math.prod(sides) * unit**2) > most:
        sides = [math.floor(side / math.sqrt(frames * height * width / most) / unit) for side in (height, width)]
    elif area < least:
        sides = [math.ceil(side * math.sqrt(least / (frames * height * width)) / unit) for side in (height, width)]
    return max(sides[0], 1) * unit, max(sides[1], 1) * unit

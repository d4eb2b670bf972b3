"""Images and videos from files, upright and in 8-bit RGB."""

from collections import deque
from collections.abc import Iterator
from itertools import islice

import av
import numpy as np
from PIL import Image, ImageOps

from cosmos3.errors import InputError
from cosmos3.media.fetch import local_file

MAX_PIXELS = 64_000_000
MAX_VIDEO_FRAMES = 100_000
# Playlist formats are left out: they would make the decoder open other files and URLs.
VIDEO_OPTIONS = {"format_whitelist": "mov,mp4,matroska,webm,avi,gif", "protocol_whitelist": "file"}


def read_image(location: str) -> Image.Image:
    path = local_file(location)
    try:
        with Image.open(path, formats=("PNG", "JPEG", "WEBP", "BMP", "TIFF")) as image:
            _check_pixels(location, *image.size)
            return to_rgb(ImageOps.exif_transpose(image))
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{location}: is not a readable image ({error}). Save it again as PNG or JPEG.") from None


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit greys, which `convert` would clip to white.
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:  # What lies under transparent pixels is arbitrary; viewers show white.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def read_video(location: str, count: int, keep: str = "first") -> list[Image.Image]:
    """The first or last `count` frames, or all of them if there are fewer."""
    path = local_file(location)
    try:
        with av.open(f"file:{path}", options=VIDEO_OPTIONS) as container:
            frames = _decode(container, location)
            kept = islice(frames, count) if keep == "first" else deque(frames, count)
            images = [frame.to_image().rotate(frame.rotation, expand=True) for frame in kept]
    except av.FFmpegError as error:
        raise InputError(f"{location}: is not a readable video ({error.strerror}). Save it as H.264 MP4.") from None
    if not images:
        raise InputError(f"{location}: holds no video frames. Give a video file.")
    return images


def _decode(container: av.container.InputContainer, location: str) -> Iterator[av.VideoFrame]:
    for stream in container.streams.video[:1]:
        _check_pixels(location, stream.width, stream.height)
        for index, frame in enumerate(container.decode(stream)):
            if index == MAX_VIDEO_FRAMES:
                raise InputError(f"{location}: has more than {MAX_VIDEO_FRAMES:,} frames. Cut it to the part you need.")
            yield frame


def _check_pixels(location: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"{location}: is {width}x{height}, over the limit of {MAX_PIXELS:,} pixels. Scale it down.")

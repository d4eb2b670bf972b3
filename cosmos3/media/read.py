"""Images and videos from files: upright, in 8-bit RGB, and evenly spaced in time."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import av
import numpy as np
from PIL import Image, ImageOps

from cosmos3.errors import InputError, warn
from cosmos3.media.fetch import local_file

MAX_PIXELS = 64_000_000
MAX_VIDEO_FRAMES = 100_000
MAX_HELD_PIXELS = 2_000_000_000  # In all the frames that `read_video` returns.
# Playlist formats are left out: they would make the decoder open other files and URLs.
VIDEO_OPTIONS = {"format_whitelist": "mov,mp4,matroska,webm,avi,gif", "protocol_whitelist": "file"}
HDR_CURVES = (16, 18)  # FFmpeg's codes for PQ and HLG.


@dataclass(frozen=True)
class Timing:
    fps: float  # The average.
    shown: list[int]  # At each tick of that rate, the index of the stored frame that a player would show.


def read_image(location: str) -> Image.Image:
    path = local_file(location)
    try:
        with Image.open(path, formats=("PNG", "JPEG", "WEBP", "BMP", "TIFF")) as image:
            _check_pixels(location, *image.size)
            return as_viewed(image)
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "the format is unknown" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"{location}: is not a readable image ({reason}). Save it again as PNG or JPEG.") from None


def as_viewed(image: Image.Image) -> Image.Image:
    """A copy in 8-bit RGB that looks as the image does in a viewer."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Deep greys, which `convert` would clip.
        levels = np.nan_to_num(np.asarray(image))
        white = 65535 if "16" in image.mode or levels.max() > 255 else 255 if levels.max() > 1 else 1
        image = Image.fromarray((levels / white * 255).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:  # What lies under transparent pixels is arbitrary; viewers show white.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def read_video(location: str, count: int, keep: str = "first") -> list[Image.Image]:
    """The first or last `count` frames. If there are fewer, the caller makes up the rest by repeating the last."""
    images = []
    for image in video_frames(location, slice(count) if keep == "first" else slice(-count, None)):
        images.append(image)
        if len(images) * image.width * image.height > MAX_HELD_PIXELS:
            raise InputError(
                f"{location}: {len(images)} frames of {image.width}x{image.height} are over the limit of "
                f"{MAX_HELD_PIXELS:,} pixels at once. Scale it down."
            )
    if len(images) < count:
        warn(f"{location}: has {len(images)} frame(s), but {count} are needed, so its last frame is repeated.")
    return images


def video_frames(location: str, part: slice = slice(None)) -> Iterator[Image.Image]:
    """Decode `part` of a video, one frame at a time."""
    shown = video_timing(location).shown
    if shown != list(range(len(shown))):
        warn(f"{location}: has a variable frame rate, so frames are repeated or dropped to space them evenly.")
    wanted = Counter(shown[part])
    with _opened(location) as (container, stream):
        if stream.codec_context.color_trc in HDR_CURVES:
            warn(f"{location}: is HDR, and its colours will look washed out. Export it as SDR.")
        stream.thread_type = "AUTO"
        for index, frame in enumerate(container.decode(stream)):
            if repeats := wanted.pop(index, 0):
                yield from [_upright(frame, float(stream.sample_aspect_ratio or 1), location)] * repeats
            if not wanted:
                return
    raise InputError(f"{location}: ends before its last frame, so it is truncated or damaged. Copy or save it again.")


def video_timing(location: str) -> Timing:
    """Found from the timestamps alone, without decoding."""
    stamps = []
    with _opened(location) as (container, stream):
        for packet in container.demux(stream):
            if packet.size and not packet.is_discard:  # A trimmed video keeps frames that are never shown.
                stamps.append(packet.pts)
            if len(stamps) > MAX_VIDEO_FRAMES:
                raise InputError(f"{location}: has more than {MAX_VIDEO_FRAMES:,} frames. Cut it to the part you need.")
        unit, declared = float(stream.time_base or 0), float(stream.average_rate or stream.guessed_rate or 24)
    if not stamps:
        raise InputError(f"{location}: holds no video frames. Give a video file.")
    times = sorted(stamp * unit for stamp in stamps if stamp is not None)
    if len(times) < len(stamps) or times[0] == times[-1]:
        return Timing(declared, list(range(len(stamps))))
    gap = (times[-1] - times[0]) / (len(times) - 1)
    # Half a tick of slack lets timestamps jitter without any frame being moved.
    shown = [bisect_right(times, times[0] + (tick + 0.5) * gap) - 1 for tick in range(len(times))]
    # Some containers round timestamps to milliseconds, but declare the exact rate.
    return Timing(declared if abs(declared * gap - 1) < 0.01 else 1 / gap, shown)


@contextmanager
def _opened(location: str) -> Iterator[tuple[av.container.InputContainer, av.VideoStream]]:
    path = local_file(location)
    try:
        with av.open(f"file:{path}", options=VIDEO_OPTIONS, metadata_errors="ignore") as container:
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise InputError(f"{location}: holds no video that can be decoded. Save it as H.264 MP4.")
            stream = container.streams.video[0]
            _check_pixels(location, stream.width, stream.height)
            yield container, stream
    except av.FFmpegError as error:
        raise InputError(f"{location}: is not a readable video ({error.strerror}). Save it as H.264 MP4.") from None


def _upright(frame: av.VideoFrame, pixel_aspect: float, location: str) -> Image.Image:
    size = max(round(frame.width * pixel_aspect), 1), frame.height
    _check_pixels(location, *size)
    return frame.to_image().resize(size).rotate(frame.rotation, expand=True)


def _check_pixels(location: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"{location}: is {width}x{height}, over the limit of {MAX_PIXELS:,} pixels. Scale it down.")

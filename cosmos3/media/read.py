"""Images and videos from files: upright, in 8-bit sRGB, and evenly spaced in time."""

import math
import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import accumulate

import av
import numpy as np
from PIL import Image

from cosmos3.errors import InputError, warn
from cosmos3.media.colour import HDR_CURVES, WIDE_PRIMARIES, as_viewed, frame_as_viewed
from cosmos3.media.fetch import local_file
from cosmos3.request.pictures import UNREADABLE, is_animation, open_picture, picture_kind

MAX_PIXELS = 64_000_000
MAX_SIDE = 65_535  # JPEG's. Resizing takes memory by the side, too.
LARGE_PIXELS = 4096 * 2304
MAX_VIDEO_FRAMES = 100_000
UNKNOWN_FPS = 24.0
MAX_HELD_PIXELS = 2_000_000_000  # In all the frames that `read_video` returns.
# Playlist formats are left out: they would make the decoder open other files and URLs.
VIDEO_OPTIONS = {"format_whitelist": "mov,mp4,matroska,webm,avi,gif", "protocol_whitelist": "file"}
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop a WebM's transparency.
_decoding_large = threading.Lock()  # So that many requests at once take no more than one.


@dataclass(frozen=True)
class Timing:
    fps: float  # The file's average, unless another was asked for.
    shown: list[int]  # At each tick of that rate, the index of the stored frame that a player would show.


def read_image(location: str, fit: Callable[[Image.Image], Image.Image] = lambda image: image) -> Image.Image:
    with _picture(location) as image:
        if is_animation(image) or (image.format == "TIFF" and getattr(image, "is_animated", False)):
            warn(f"{location}: holds several frames, but is read as an image, so only the first is used.")
        tags = image.info.get("nclx_profile") or {}  # HEIC may name its colours as a video does.
        if tags.get("color_primaries") in WIDE_PRIMARIES and not image.info.get("icc_profile"):
            warn(f"{location}: has wide-gamut or HDR colours, which will look washed out. Export it as sRGB.")
        with _decoding_large if image.width * image.height > LARGE_PIXELS else nullcontext():
            return fit(as_viewed(image, location, in_place=True))  # Under the lock, so only one is held at full size.


def read_video(
    location: str,
    count: int,
    keep: str = "first",
    fps: float | None = None,
    fit: Callable[[Image.Image], Image.Image] = lambda image: image,
) -> list[Image.Image]:
    """The first or last `count` frames, each through `fit`. If there are fewer, the caller repeats the last."""
    images = []
    for image in video_frames(location, slice(count) if keep == "first" else slice(-count, None), fps):
        images.append(fit(image))
        if len(images) * image.width * image.height > MAX_HELD_PIXELS:
            raise InputError(
                f"{location}: {len(images)} frames of {image.width}x{image.height} are over the limit of "
                f"{MAX_HELD_PIXELS:,} pixels at once. Scale it down."
            )
    if len(images) < count:
        warn(f"{location}: has {len(images)} frame(s), but {count} are needed, so its last frame is repeated.")
    return images


def video_frames(
    location: str, part: slice | Sequence[int] = slice(None), fps: float | None = None
) -> Iterator[Image.Image]:
    """Decode `part` of a video, one frame at a time. With `fps`, it is `part` of the video resampled to that rate."""
    shown = video_timing(location, fps).shown
    if fps is None and shown != list(range(len(shown))):
        warn(f"{location}: has a variable frame rate, so frames are repeated or dropped to space them evenly.")
    wanted = Counter(shown[part] if isinstance(part, slice) else [shown[index] for index in part])
    for index, image in (_picture_frames if _needs_pillow(location) else _stream_frames)(location, wanted):
        yield from [image] * wanted.pop(index)
        if not wanted:
            return
    if wanted:
        raise InputError(f"{location}: ends before its last frame: it is truncated or damaged. Copy or save it again.")


def video_timing(location: str, fps: float | None = None) -> Timing:
    """Found from the timestamps alone, without decoding. At another `fps` the video lasts as long as at its own."""
    stamps, declared = (_picture_times if _needs_pillow(location) else _stream_times)(location)
    if not stamps:
        raise InputError(f"{location}: holds no video frames. Give a video file.")
    times = sorted(stamp for stamp in stamps if stamp is not None)
    if len(times) < len(stamps) or times[0] == times[-1]:
        times = [index / declared for index in range(len(stamps))]
    if len(times) == 1:
        return Timing(fps or declared, [0])
    gap = (times[-1] - times[0]) / (len(times) - 1)
    # Some containers round timestamps to milliseconds, but declare the exact rate.
    own = declared if abs(declared * gap - 1) < 0.01 else 1 / gap
    stride = own / (fps or own)  # In stored frames.
    length = len(times) - 1 + (1 if stride == 1 else np.median(np.diff(times)) / gap)  # The last lasts as most do.
    if (count := max(math.ceil(length / stride - 0.1), 1)) > MAX_VIDEO_FRAMES:
        raise _too_long(location)
    # Half a tick of slack lets timestamps jitter without any frame being moved. It is the rule of FFmpeg's fps filter,
    # but for the slack being of the faster rate, so that a slower video still starts at the first frame.
    slack = min(stride, 1) / 2
    shown = [bisect_right(times, times[0] + (tick * stride + slack) * gap) - 1 for tick in range(count)]
    return Timing(fps or own, shown)


def _needs_pillow(location: str) -> bool:
    """FFmpeg reads no animated WebP, and no picture's colour profile. It does time a GIF without decoding it."""
    with (path := local_file(location)).open("rb") as file:
        return file.read(3) != b"GIF" and picture_kind(path) is not None


@contextmanager
def _picture(location: str) -> Iterator[Image.Image]:
    path = local_file(location)
    try:
        with open_picture(path) as image:
            _check_pixels(location, *image.size)
            yield image
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"{location}: {error}") from None
    except UNREADABLE as error:
        reason = "the format is unknown" if isinstance(error, Image.UnidentifiedImageError) else str(error).strip()
        raise InputError(f"{location}: is not a readable image ({reason}). Save it again as PNG or JPEG.") from None


def _played(image: Image.Image, location: str) -> Iterator[Image.Image]:
    """The image itself, moved to each frame in turn."""
    if not is_animation(image):
        yield image
        return
    if (count := getattr(image, "n_frames", 1)) > MAX_VIDEO_FRAMES:
        raise _too_long(location)
    if count * image.width * image.height > MAX_HELD_PIXELS:  # Even timing them decodes them all.
        raise InputError(f"{location}: its {count} frames are over the limit of {MAX_HELD_PIXELS:,} pixels. Use MP4.")
    for index in range(bool(image.info.get("default_image")), count):  # An animated PNG may begin with a poster.
        image.seek(index)
        image.load()
        yield image


def _picture_frames(location: str, wanted: Container[int]) -> Iterator[tuple[int, Image.Image]]:
    with _picture(location) as image:
        for index, frame in enumerate(_played(image, location)):
            if index in wanted:
                yield index, as_viewed(frame, location)


def _picture_times(location: str) -> tuple[list[float | None], float]:
    """Pillow tells a frame's duration only once it has decoded it."""
    with _picture(location) as image:
        ends = list(accumulate(frame.info.get("duration", 0) for frame in _played(image, location)))  # Milliseconds.
    return [start / 1000 for start in (0, *ends[:-1])], 1000 * len(ends) / ends[-1] if ends[-1] else UNKNOWN_FPS


def _stream_frames(location: str, wanted: Container[int]) -> Iterator[tuple[int, Image.Image]]:
    with _opened(location) as (container, stream):
        stored, aspect = stream.codec_context, float(stream.sample_aspect_ratio or 1)
        if is_hdr := stored.color_trc in HDR_CURVES:
            warn(f"{location}: is HDR, and its colours will look washed out. Export it as SDR.")
        primaries = 0 if is_hdr else stored.color_primaries
        # Threads that take a frame each hold one each. And a later frame may be larger than the header says.
        stream.thread_type = "SLICE" if stream.width * stream.height > LARGE_PIXELS // 4 else "AUTO"
        stored.options = limit = {"max_pixels": str(MAX_PIXELS + MAX_PIXELS // 8)}  # FFmpeg counts its padding.
        frames = container.decode(stream)
        if stored.name in ALPHA_DECODERS and "alpha_mode" in map(str.lower, stream.metadata):
            decoder = av.CodecContext.create(ALPHA_DECODERS[stored.name], "r")
            assert isinstance(decoder, av.VideoCodecContext)
            decoder.colorspace, decoder.color_range, decoder.options = stored.colorspace, stored.color_range, limit
            frames = (frame for packet in container.demux(stream) for frame in decoder.decode(packet))
        for index, frame in enumerate(frames):
            if index in wanted:
                _check_pixels(location, *(size := (max(round(frame.width * aspect), 1), frame.height)))
                image = frame_as_viewed(frame, primaries)
                yield index, _upright(image if image.size == size else image.resize(size), frame)


def _stream_times(location: str) -> tuple[list[float | None], float]:
    stamps: list[float | None] = []
    with _opened(location) as (container, stream):
        unit = float(stream.time_base or 0)
        for packet in container.demux(stream):
            if packet.size and not packet.is_discard:  # A trimmed video keeps frames that are never shown.
                stamps.append(None if packet.pts is None else packet.pts * unit)
            if len(stamps) > MAX_VIDEO_FRAMES:
                raise _too_long(location)
        return stamps, float(stream.average_rate or stream.guessed_rate or UNKNOWN_FPS)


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


def _upright(image: Image.Image, frame: av.VideoFrame) -> Image.Image:
    if not is_mirrored(frame):
        return image.rotate(frame.rotation, expand=True) if frame.rotation else image
    # FFmpeg's angle takes the mirror for a half turn.
    return image.rotate(180 - frame.rotation, expand=True).transpose(Image.Transpose.FLIP_LEFT_RIGHT)


def is_mirrored(frame: av.VideoFrame) -> bool:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return matrix is not None and np.linalg.det(np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2]) < 0


def _too_long(location: str) -> InputError:
    return InputError(f"{location}: has more than {MAX_VIDEO_FRAMES:,} frames. Cut it to the part you need.")


def _check_pixels(location: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        limit = f"{MAX_PIXELS:,} pixels" if width * height > MAX_PIXELS else f"{MAX_SIDE:,} pixels a side"
        raise InputError(f"{location}: is {width}x{height}, over the limit of {limit}. Scale it down.")

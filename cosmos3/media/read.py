"""Images, videos and sounds may be local files or http(s) URLs. They are read as a viewer would show them.

A picture is a still or a video by its content. A dry run downloads nothing, so it goes by a URL's name.

- A photo is PNG, JPEG, WebP, AVIF, GIF, BMP or TIFF, or HEIC with the extra `heic`. It is turned as its EXIF says,
  converted to sRGB, and laid over white where it is transparent.
- A video is MP4, MOV, MKV, WebM or AVI, or an animated GIF, WebP, PNG or AVIF. It is turned and mirrored as in a
  player, converted from P3 or BT.2020, and laid over white. A variable rate is evened out, a video that is too short
  repeats its last frame, and HDR is not tone-mapped. Each of these three gets a warning.
- A sound is resampled, mixed down within full scale, and cut or padded to the clip.

An image or a frame may have 64,000,000 pixels, and 65,535 on a side. A video may have 100,000 frames, and 2,000,000,000
pixels in those that are held at once. An animated WebP, PNG or AVIF may have that many pixels in all.
"""

import functools
import hashlib
import io
import math
import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from PIL import Image

from cosmos3.errors import InputError, warn
from cosmos3.media.colour import HDR_CURVES, WIDE_PRIMARIES, as_viewed, frame_as_viewed
from cosmos3.media.lerobot import AGAIN, open_episode
from cosmos3.request.locations import (
    FORMATS,
    UNREADABLE,
    is_animation,
    is_episode,
    local_file,
    open_picture,
    picture_kind,
    version_of,
)

MAX_PIXELS = 64_000_000
MAX_SIDE = 65_535  # JPEG's. Resizing takes memory by the side, too.
LARGE_PIXELS = 4096 * 2304
MAX_VIDEO_FRAMES = 100_000
UNKNOWN_FPS = 24.0
MAX_HELD_PIXELS = 2_000_000_000  # In all the frames that `read_video` returns.
# Playlist formats are left out: they would make the decoder open other files and URLs.
VIDEO_OPTIONS = {"format_whitelist": "mov,mp4,matroska,webm,avi,gif", "protocol_whitelist": "file"}
SOUND_OPTIONS = VIDEO_OPTIONS | {"format_whitelist": "wav,w64,aiff,flac,mp3,ogg,aac,mov,mp4,matroska,webm"}
LOUDEST = 2.0  # Lossy codecs and resampling overshoot full scale, but by less.
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop a WebM's transparency.
MAX_REORDERED = 16  # How many frames a codec may store out of their order.
_decoding_large = threading.Lock()  # So that many requests at once take no more than one.
Image.core.set_block_size(2**26)  # glibc keeps freed blocks under 32 MiB, which is a whole photo for every thread.


@dataclass(frozen=True)
class VideoTiming:
    fps: float  # The file's average, unless another was asked for.
    shown: list[int]  # At each tick of that rate, the index of the stored frame that a player would show.


@dataclass(frozen=True)
class _VideoIndex:
    """A video's packets. Times are in `unit` seconds."""

    stamps: list[int | None]  # When each frame is shown, in the order of storing.
    unit: float
    declared_fps: float
    keyframes: list[tuple[int, int]]  # When each is shown, and when decoded. Empty if seeking cannot be trusted.

    @functools.cached_property
    def numbers(self) -> dict[int, int]:
        return {stamp: number for number, stamp in enumerate(sorted(s for s in self.stamps if s is not None))}

    def start_for(self, number: int) -> int:
        """The last keyframe from which that frame can be decoded."""
        return max(bisect_right(self.keyframes, list(self.numbers)[number], key=lambda frame: frame[0]) - 1, 0)


def read_image(location: str, fit: Callable[[Image.Image], Any] = lambda image: image) -> Any:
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
    fit: Callable[[Image.Image], Any] = lambda image: image,
) -> list[Any]:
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
    for index, image in _stored_frames(location, wanted):
        yield from [image] * wanted.pop(index)
        if not wanted:
            return
    if wanted:
        raise InputError(f"{location}: ends before its last frame: it is truncated or damaged. Copy or save it again.")


def video_timing(location: str, fps: float | None = None) -> VideoTiming:
    """Found from the timestamps alone, without decoding. At another `fps` the video lasts as long as at its own."""
    stamps, declared = _stored_times(location)
    if not stamps:
        raise InputError(f"{location}: holds no video frames. Give a video file.")
    times = sorted(stamp for stamp in stamps if stamp is not None)
    if len(times) < len(stamps) or times[0] == times[-1]:
        times = [index / declared for index in range(len(stamps))]
    if len(times) == 1:
        return VideoTiming(fps or declared, [0])
    gap = (times[-1] - times[0]) / (len(times) - 1)
    # Some containers round timestamps to milliseconds, but declare the exact rate.
    own = declared if abs(declared * gap - 1) < 0.01 else 1 / gap
    stride = own / (fps or own)  # In stored frames.
    length = len(times) - 1 + (1 if stride == 1 else np.median(np.diff(times)) / gap)  # The last lasts as most do.
    count = max(math.ceil(length / stride - 0.1), 1)
    if count > MAX_VIDEO_FRAMES:
        raise _too_long(location)
    # Half a tick of slack lets timestamps jitter without any frame being moved. It is the rule of FFmpeg's fps filter,
    # but for the slack being of the faster rate, so that a slower video still starts at the first frame.
    slack = min(stride, 1) / 2
    shown = [bisect_right(times, times[0] + (tick * stride + slack) * gap) - 1 for tick in range(count)]
    return VideoTiming(fps or own, shown)


def read_sound(location: str, rate: int, channels: int, count: int) -> np.ndarray:
    """The first `count` samples as float32 `[channels, count]`. A shorter sound ends in silence."""
    try:
        with av.open(f"file:{local_file(location)}", options=SOUND_OPTIONS, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise InputError(f"{location}: holds no sound. Give a WAV, FLAC or MP3 file.")
            stream = container.streams.audio[0]
            # Mono is spread afterwards, as FFmpeg would make it quieter.
            layout = "mono" if 1 in (channels, stream.channels) else "stereo"
            parts, length = [], 0
            for part in _mixed(container.decode(stream), layout, rate):
                parts.append(part)
                length += part.samples
                if length >= count:
                    break
    except av.FFmpegError as error:
        raise InputError(f"{location}: is not a readable sound ({error.strerror}). Save it as WAV.") from None
    if not parts:
        raise InputError(f"{location}: holds no sound. Give a WAV, FLAC or MP3 file.")
    samples = np.concatenate([part.to_ndarray() for part in parts], axis=1)[:, :count]
    if not np.isfinite(samples).all():
        raise InputError(f"{location}: holds samples that are not finite. Save it again as 16-bit WAV.")
    if (peak := np.abs(samples).max()) > LOUDEST:
        warn(f"{location}: peaks at {peak:.3g} times full scale, so it is turned down to full scale.")
        samples = samples / peak
    sound = np.zeros((channels, count), np.float32)
    sound[:, : samples.shape[1]] = samples
    return sound


def episode_digest(location: str) -> str:
    """Of the episode's own frames, as the rest of its file belongs to others."""
    hashed = hashlib.sha256()
    episode = open_episode(location)
    if episode.has_video:
        with _opened(location) as (container, stream):
            for packet, is_shown in _packets(location, container, stream):
                hashed.update(bytes(packet) if is_shown else b"")
    else:
        hashed.update(b"".join(episode.pictures()))
    return hashed.hexdigest()


def is_8_bit_colour(location: str) -> bool:
    """Whether an episode's frames are stored so. Other frames lose values when they are read."""
    episode = open_episode(location)
    if not episode.has_video:
        with suppress(*UNREADABLE), Image.open(io.BytesIO(episode.pictures()[0]), formats=FORMATS) as image:
            return image.mode in ("RGB", "RGBA")
        return False
    with _opened(location) as (_, stream):
        return stream.format is not None and [part.bits for part in stream.format.components[:3]] == [8, 8, 8]


def animation_frames(image: Image.Image, name: str) -> list[Image.Image]:
    """Of a picture that the caller has opened, which is left at the frame where it was."""
    try:
        position = image.tell()
        frames = [as_viewed(frame, name) for frame in _played(image, name)]
        image.seek(position)
    except InputError:
        raise
    except (*UNREADABLE, AttributeError):
        raise InputError(f"{name}: is an animation that is closed or damaged. Give its path.") from None
    return frames


def _stored_frames(location: str, wanted: Collection[int]) -> Iterator[tuple[int, Image.Image]]:
    if is_episode(location):
        return (_stream_frames if open_episode(location).has_video else _row_frames)(location, wanted)
    return (_picture_frames if _needs_pillow(location) else _stream_frames)(location, wanted)


def _stored_times(location: str) -> tuple[Sequence[float | None], float]:
    """When each frame is shown, and the rate that the file declares."""
    if is_episode(location):
        episode = open_episode(location)
        if episode.length > MAX_VIDEO_FRAMES:
            raise _too_long(location)
        return [index / episode.dataset.info.fps for index in range(episode.length)], episode.dataset.info.fps
    if _needs_pillow(location):
        return _picture_times(location)
    index = _index(location)
    return [None if stamp is None else stamp * index.unit for stamp in index.stamps], index.declared_fps


def _row_frames(location: str, wanted: Collection[int]) -> Iterator[tuple[int, Image.Image]]:
    """Of an episode that stores a picture file in each row."""
    pictures = open_episode(location).pictures()
    for index in sorted(wanted):
        try:
            with Image.open(io.BytesIO(pictures[index]), formats=FORMATS) as image:
                _check_pixels(location, *image.size)
                frame = as_viewed(image, location)
        except InputError:
            raise
        except UNREADABLE:
            raise InputError(f"{location}: frame {index} is not a readable image. {AGAIN}") from None
        yield index, frame


def _needs_pillow(location: str) -> bool:
    """FFmpeg reads no animated WebP, and no picture's colour profile. It does time a GIF without decoding it."""
    path = local_file(location)
    with path.open("rb") as file:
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


def _stream_frames(location: str, wanted: Collection[int]) -> Iterator[tuple[int, Image.Image]]:
    with _opened(location) as (container, stream):
        stored = stream.codec_context
        aspect = float(stream.sample_aspect_ratio or 1)
        is_hdr = stored.color_trc in HDR_CURVES
        if is_hdr:
            warn(f"{location}: is HDR, and its colours will look washed out. Export it as SDR.")
        primaries = 0 if is_hdr else stored.color_primaries
        # Threads that take a frame each hold one each. And a later frame may be larger than the header says.
        if not stored.is_open:
            stream.thread_type = "SLICE" if stream.width * stream.height > LARGE_PIXELS // 4 else "AUTO"
        stored.options = {"max_pixels": str(MAX_PIXELS + MAX_PIXELS // 8)}  # FFmpeg counts its padding.
        for index, frame in _numbered(location, container, stream, min(wanted, default=0)):
            if index in wanted:
                size = max(round(frame.width * aspect), 1), frame.height
                _check_pixels(location, *size)
                image = frame_as_viewed(frame, primaries)
                yield index, _upright(image if image.size == size else image.resize(size), frame)


def _numbered(
    location: str, container: InputContainer, stream: av.VideoStream, first: int
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Frames with their indexes, from the keyframe before frame `first` where the file lets us seek."""
    index = _index(location)
    limits = dict(stream.codec_context.options)
    keyframe = index.start_for(first) if index.keyframes else 0
    if keyframe == 0 and not is_episode(location):
        yield from enumerate(_decoded(container, stream, limits))
        return
    for start in (keyframe, 0):  # Under intra refresh, pictures begin only some way past a keyframe.
        container.seek(index.keyframes[start][1], stream=stream)
        frames = _decoded(container, stream, limits)
        head = list(islice(frames, 1))
        if head and head[0].pts is not None and head[0].pts <= list(index.numbers)[first]:
            break
    for frame in chain(head, frames):
        if frame.pts is not None and frame.pts in index.numbers:
            yield index.numbers[frame.pts], frame


def _decoded(container: InputContainer, stream: av.VideoStream, limits: dict[str, str]) -> Iterator[av.VideoFrame]:
    stored = stream.codec_context
    if stored.name not in ALPHA_DECODERS or "alpha_mode" not in map(str.lower, stream.metadata):
        return container.decode(stream)
    decoder = av.CodecContext.create(ALPHA_DECODERS[stored.name], "r")
    assert isinstance(decoder, av.VideoCodecContext)
    decoder.colorspace, decoder.color_range, decoder.options = stored.colorspace, stored.color_range, limits
    return (frame for packet in container.demux(stream) for frame in decoder.decode(packet))


def _index(location: str) -> _VideoIndex:
    return _cached_index(location, version_of(_video_file(location)))


@functools.lru_cache(16)  # A long video is read again for each of its windows.
def _cached_index(location: str, _version: object) -> _VideoIndex:
    stamps: list[int | None] = []
    keyframes: list[tuple[int, int]] = []
    with _opened(location) as (container, stream):
        for packet, is_shown in _packets(location, container, stream):
            if packet.is_keyframe and packet.pts is not None:
                keyframes.append((packet.pts, packet.pts if packet.dts is None else packet.dts))
            if is_shown:
                stamps.append(packet.pts)
            if len(stamps) > MAX_VIDEO_FRAMES:
                raise _too_long(location)
        # AVI stores no times of showing, and a GIF's frames build on each other.
        can_seek = container.format.name not in ("avi", "gif") and len({*stamps} - {None}) == len(stamps)
        declared = float(stream.average_rate or stream.guessed_rate or UNKNOWN_FPS)
        index = _VideoIndex(stamps, float(stream.time_base or 0), declared, sorted(keyframes) if can_seek else [])
    if is_episode(location):
        length = open_episode(location).length
        if len(stamps) != length or not index.keyframes:
            file = _video_file(location)
            raise InputError(f"{location}: has {length} rows, but {file} has {len(stamps)} frame(s) for it. {AGAIN}")
    return index


def _packets(location: str, container: InputContainer, stream: av.VideoStream) -> Iterator[tuple[av.Packet, bool]]:
    """Each, and whether it is shown. A trimmed video keeps some that are not, and so do an episode's neighbours."""
    packets = (packet for packet in container.demux(stream) if packet.size)
    if not is_episode(location):
        yield from ((packet, not packet.is_discard) for packet in packets)
        return
    episode = open_episode(location)
    _, second, offsets = episode.video()
    unit = float(stream.time_base or 1)
    tick = 1 / episode.dataset.info.fps / unit
    container.seek(max(int(second / unit - MAX_REORDERED * tick), 0), stream=stream)
    shown = set(offsets)
    for packet in packets:
        offset = math.floor(((packet.pts or 0) - second / unit) / tick + 0.5)
        if offset > offsets[-1] + MAX_REORDERED:
            return
        yield packet, not packet.is_discard and offset in shown


def _video_file(location: str) -> Path:
    return open_episode(location).video()[0] if is_episode(location) else local_file(location)


@contextmanager
def _opened(location: str) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    path = _video_file(location)
    name, fix = (path, AGAIN) if is_episode(location) else (location, "Save it as H.264 MP4.")
    try:
        with _shared_container(path) if is_episode(location) else _container(path) as container:
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise InputError(f"{name}: holds no video that can be decoded. {fix}")
            stream = container.streams.video[0]
            _check_pixels(location, stream.width, stream.height)
            yield container, stream
    except av.FFmpegError as error:
        raise InputError(f"{name}: is not a readable video ({error.strerror}). {fix}") from None


def _container(path: Path) -> InputContainer:
    return av.open(f"file:{path}", options=VIDEO_OPTIONS, metadata_errors="ignore")


@contextmanager
def _shared_container(path: Path) -> Iterator[InputContainer]:
    """Opening an MP4 reads the index of all its episodes, so it is kept open for the next one, unless it failed."""
    idle = _idle_containers(path, version_of(path))
    try:
        container = idle.pop()
    except IndexError:
        container = _container(path)
    with suppress(GeneratorExit):  # A reader of frames stops once it has those that it wants.
        yield container
    idle.append(container)


@functools.lru_cache(2)
def _idle_containers(_path: Path, _version: object) -> list[InputContainer]:
    return []


def _upright(image: Image.Image, frame: av.VideoFrame) -> Image.Image:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    is_mirrored = matrix is not None and np.linalg.det(np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2]) < 0
    if not is_mirrored:
        return image.rotate(frame.rotation, expand=True) if frame.rotation else image
    # FFmpeg's angle takes the mirror for a half turn.
    return image.rotate(180 - frame.rotation, expand=True).transpose(Image.Transpose.FLIP_LEFT_RIGHT)


def _mixed(frames: Iterator[av.AudioFrame], layout: str, rate: int) -> Iterator[av.AudioFrame]:
    """Without `rematrix_maxval`, which av 14's `AudioResampler` cannot set, a downmix adds up past full scale."""
    if (first := next(frames, None)) is None:
        return
    graph = av.filter.Graph()
    source = graph.add_abuffer(sample_rate=first.rate, format=first.format.name, layout=first.layout.name)
    mix = graph.add("aresample", f"{rate}:osf=fltp:ochl={layout}:rematrix_maxval=1")
    graph.link_nodes(source, mix, graph.add("abuffersink")).configure()
    for frame in chain([first], frames, [None]):
        graph.push(frame)
        with suppress(av.BlockingIOError, av.EOFError):
            while isinstance(part := graph.pull(), av.AudioFrame):
                yield part


def _too_long(location: str) -> InputError:
    return InputError(f"{location}: has more than {MAX_VIDEO_FRAMES:,} frames. Cut it to the part you need.")


def _check_pixels(location: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        limit = f"{MAX_PIXELS:,} pixels" if width * height > MAX_PIXELS else f"{MAX_SIDE:,} pixels a side"
        raise InputError(f"{location}: is {width}x{height}, over the limit of {limit}. Scale it down.")

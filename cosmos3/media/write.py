"""Encoding frames as they arrive: H.264 MP4, GIF, PNG or JPEG."""

import io
import os
import shutil
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import IO, Any

import av
import numpy as np
from av.video.reformatter import ColorRange
from PIL import Image

from cosmos3.errors import InputError
from cosmos3.media.colour import as_yuv

STILL_SUFFIXES = (".png", ".jpg", ".jpeg")
SUFFIXES = (".mp4", ".gif", *STILL_SUFFIXES)
BT709 = 1  # FFmpeg's code for it, as a matrix, as primaries and as a transfer curve.
BT601 = 6  # As a matrix.
AAC_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)


@dataclass(frozen=True)
class Sound:
    samples: np.ndarray  # [channels, samples] float32 in [-1, 1]
    rate: int


@dataclass(frozen=True)
class Clip:
    chunks: Iterable[np.ndarray]  # Each uint8 [frames, height, width, 3].
    fps: float
    sound: Sound | None = None
    video_quality: int = 10
    image_quality: int = 95


def clip_of(chunks: Iterable[np.ndarray], sound: np.ndarray | None, record: dict[str, Any]) -> Clip:
    track = None if sound is None else Sound(sound, record["run"]["sound_sampling_rate"])
    return Clip(chunks, record["fps"], track, record["video_save_quality"], record["image_save_quality"])


def encode_clip(clip: Clip, suffix: str) -> bytes:
    file = io.BytesIO()
    encode(clip, file, suffix)
    return file.getvalue()


def check_format(path: Path, num_frames: int, has_sound: bool) -> None:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{path}: the file name must end in one of {', '.join(SUFFIXES)}.")
    if suffix in STILL_SUFFIXES and num_frames > 1:
        raise InputError(f"{path}: holds one frame, but num_frames is {num_frames}. Use .mp4 or .gif, or make 1 frame.")
    if has_sound and suffix != ".mp4":
        raise InputError(f"{path}: cannot hold the sound. Use .mp4.")


def encode(clip: Clip, file: IO[bytes], suffix: str) -> None:
    frames = chain.from_iterable(clip.chunks)
    match suffix.lower():
        case ".mp4":
            # A player can start before the download ends only if the index comes first. To move it there,
            # FFmpeg reads its output back by name.
            with tempfile.TemporaryDirectory(prefix="cosmos3-") as folder:
                path = Path(folder) / "clip.mp4"
                _encode_mp4(clip, frames, path)
                with path.open("rb") as encoded:
                    shutil.copyfileobj(encoded, file)
        case ".gif":
            first, *rest = (Image.fromarray(frame).convert("P", palette=Image.Palette.ADAPTIVE) for frame in frames)
            # GIF counts in hundredths of a second; rounding each frame's end keeps the whole length right.
            ends = [10 * round(100 * index / clip.fps) for index in range(len(rest) + 2)]
            durations = np.diff(ends).tolist() if rest else ends[1]
            first.save(file, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
        case ".png":
            Image.fromarray(next(frames)).save(file, "PNG")
        case _:
            Image.fromarray(next(frames)).save(file, "JPEG", quality=clip.image_quality)


def encode_for_training(frames: Iterable[np.ndarray], rate: Fraction, path: Path) -> None:
    """As LeRobot does: AV1 with a keyframe every other frame, so that any one is quick to read."""
    os.environ.setdefault("SVT_LOG", "1")  # Or the encoder prints twenty lines about itself.
    with av.open(str(path), "w", format="mp4", container_options={"movflags": "+faststart"}) as container:
        video = container.add_stream("libsvtav1", rate, {"g": "2", "crf": "18", "preset": "10"}, pix_fmt="yuv420p")
        context = video.codec_context
        context.colorspace, context.color_range = BT601, ColorRange.MPEG  # Some loaders take every video for that.
        for index, pixels in enumerate(frames):
            if index == 0:
                video.height, video.width = pixels.shape[:2]
                try:
                    # For root, the encoder makes the thread that opens it real-time. That thread, and every process
                    # that it later starts, could then freeze the machine.
                    with ThreadPoolExecutor(1) as opener:
                        opener.submit(container.start_encoding).result()
                except av.FFmpegError:
                    asked = f"{video.width}x{video.height} at {float(rate):g} fps"
                    raise InputError(f"AV1 cannot hold {asked}. Use even sides from 64.") from None
            container.mux(video.encode(_timed_frame(pixels, index, rate, "bt601")))
        container.mux(video.encode())


def _timed_frame(pixels: np.ndarray, index: int, rate: Fraction, matrix: str) -> av.VideoFrame:
    frame = as_yuv(pixels, "yuv420p", matrix)
    frame.pts, frame.time_base = index, 1 / rate
    return frame


def _encode_mp4(clip: Clip, frames: Iterable[np.ndarray], path: Path) -> None:
    rate = Fraction(clip.fps).limit_denominator(1001)
    sound = clip.sound
    with av.open(str(path), "w", format="mp4", container_options={"movflags": "+faststart"}) as container:
        # Quality 10 stops short of lossless, which needs an H.264 profile that browsers do not play.
        # With AVX-512, x264's own macroblock tree reads unwritten memory, so equal frames would give unequal files.
        # Unless told that chroma lies between the pixels, a decoder shifts the colours by half a pixel.
        options = {"crf": str(42 - 3 * clip.video_quality), "x264-params": "cpu-independent=1:chromaloc=1"}
        video = container.add_stream("libx264", rate, options, pix_fmt="yuv420p")
        context = video.codec_context
        context.colorspace = context.color_primaries = context.color_trc = BT709
        context.color_range = ColorRange.MPEG
        context.thread_count, context.thread_type = 4, "FRAME"  # The bytes depend on the count, so it is fixed.
        if sound is not None:
            layout = "stereo" if len(sound.samples) == 2 else "mono"
            audio = container.add_stream("aac", sound.rate if sound.rate in AAC_RATES else 48000, layout=layout)
        for index, pixels in enumerate(frames):
            if index == 0:
                video.height, video.width = pixels.shape[:2]
            container.mux(video.encode(_timed_frame(pixels, index, rate, "bt709")))
            if sound is not None:  # Each frame brings its own stretch of sound, so the two end together.
                start, end = (round(edge / clip.fps * sound.rate) for edge in (index, index + 1))
                samples = np.ascontiguousarray(sound.samples[:, start:end])
                if samples.size:
                    track = av.AudioFrame.from_ndarray(samples, format="fltp", layout=layout)
                    track.sample_rate, track.pts, track.time_base = sound.rate, start, Fraction(1, sound.rate)
                    container.mux(audio.encode(track))
        container.mux([*video.encode(), *(audio.encode() if sound is not None else ())])

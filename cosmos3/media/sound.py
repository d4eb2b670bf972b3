"""Sound from a file, as the sound tokenizer takes it."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

import av
import numpy as np

from cosmos3.errors import InputError, warn
from cosmos3.media.fetch import local_file

# Playlist formats are left out: they would make the decoder open other files and URLs.
SOUND_OPTIONS = {
    "format_whitelist": "wav,w64,aiff,flac,mp3,ogg,aac,mov,mp4,matroska,webm",
    "protocol_whitelist": "file",
}
LOUDEST = 2.0  # Lossy codecs and resampling overshoot full scale, but by less.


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
                if (length := length + part.samples) >= count:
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

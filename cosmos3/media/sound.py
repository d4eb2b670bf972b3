"""Sound from a file, as the sound tokenizer takes it."""

import av
import numpy as np

from cosmos3.errors import InputError
from cosmos3.media.fetch import local_file

# Playlist formats are left out: they would make the decoder open other files and URLs.
SOUND_OPTIONS = {
    "format_whitelist": "wav,w64,aiff,flac,mp3,ogg,aac,mov,mp4,matroska,webm",
    "protocol_whitelist": "file",
}


def read_sound(location: str, rate: int, channels: int, count: int) -> np.ndarray:
    """The first `count` samples as float32 `[channels, count]`. A shorter sound ends in silence."""
    try:
        with av.open(f"file:{local_file(location)}", options=SOUND_OPTIONS, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise InputError(f"{location}: holds no sound. Give a WAV, FLAC or MP3 file.")
            stream = container.streams.audio[0]
            # Mono is spread afterwards, as FFmpeg would make it quieter.
            layout = "mono" if 1 in (channels, stream.channels) else "stereo"
            resampler = av.AudioResampler("fltp", layout, rate)
            parts, length = [], 0
            for frame in container.decode(stream):
                parts += (resampled := resampler.resample(frame))
                if (length := length + sum(part.samples for part in resampled)) >= count:
                    break
            parts += resampler.resample(None)
    except av.FFmpegError as error:
        raise InputError(f"{location}: is not a readable sound ({error.strerror}). Save it as WAV.") from None
    if not parts:
        raise InputError(f"{location}: holds no sound. Give a WAV, FLAC or MP3 file.")
    samples = np.concatenate([part.to_ndarray() for part in parts], axis=1)[:, :count]
    if not np.isfinite(samples).all():
        raise InputError(f"{location}: holds samples that are not finite. Save it again as 16-bit WAV.")
    sound = np.zeros((channels, count), np.float32)
    sound[:, : samples.shape[1]] = samples
    return sound

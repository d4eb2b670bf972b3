"""Making and inspecting media with the ffmpeg program, which shares no code with our readers and writers."""

import subprocess

import imageio_ffmpeg
import numpy as np


def ffmpeg(*args, stdin=b""):
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-y", "-hide_banner", *map(str, args)]
    return subprocess.run(command, input=stdin, capture_output=True, check=True)


def save_video(path, frames, *options, fps=10, lossless=False):
    height, width = frames[0].shape[:2]
    source = ("-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{width}x{height}", "-r", fps, "-i", "-")
    codec = ("-c:v", "libx264rgb", "-qp", 0) if lossless else ()
    ffmpeg(*source, *codec, *options, path, stdin=np.asarray(frames).tobytes())
    return str(path)


def play(path, height, width):
    """The frames that a player shows, and what it says of the file."""
    done = ffmpeg("-i", path, "-an", "-fps_mode", "passthrough", "-f", "rawvideo", "-pix_fmt", "rgb24", "-")
    return np.frombuffer(done.stdout, np.uint8).reshape(-1, height, width, 3), done.stderr.decode().split("Output #")[0]


def listen(path, rate):
    """`[2, samples]`"""
    raw = ffmpeg("-i", path, "-vn", "-ar", rate, "-ac", 2, "-f", "f32le", "-").stdout
    return np.frombuffer(raw, np.float32).reshape(-1, 2).T

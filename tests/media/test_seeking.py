"""A part of a video is decoded from the keyframe before it, and is what decoding from the start gives."""

import numpy as np
import pytest
from footage import ffmpeg, save_video

from cosmos3.media import read
from cosmos3.media.read import video_frames

COUNT = 40
KINDS = {
    "b-frames.mp4": ("-g", 6, "-bf", 3),
    "open-gop.mp4": ("-x264-params", "keyint=6:open-gop=1:bframes=3:b-adapt=0:scenecut=0"),
    "refresh.mp4": ("-x264-params", "keyint=6:intra-refresh=1"),
    "hevc.mkv": ("-c:v", "libx265", "-x265-params", "keyint=6:log-level=none"),
    "vp9.webm": ("-g", 6, "-deadline", "realtime"),
    "b-frames.avi": ("-c:v", "libx264", "-g", 6, "-bf", 3),
    "plain.gif": (),
}


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder, wide = tmp_path_factory.mktemp("seeking"), np.random.default_rng(0).integers(256, size=(8, 32, 3))
    scene = wide.astype(np.uint8).repeat(8, 0).repeat(8, 1)
    frames = [scene[:, 2 * index :][:, :96] for index in range(COUNT)]
    paths = [save_video(folder / name, frames, "-pix_fmt", "yuv420p", *options) for name, options in KINDS.items()]
    ffmpeg("-ss", 0.35, "-i", paths[0], "-c", "copy", trimmed := str(folder / "trimmed.mp4"))
    return {path: list(video_frames(path)) for path in (*paths, trimmed)}


@pytest.mark.parametrize("start", [5, 6, 11, 17, 24, 31])  # Around keyframes, which are 6 apart.
def test_a_part_is_what_the_whole_holds_there(videos, start):
    for path, whole in videos.items():
        assert list(video_frames(path, slice(start, start + 2))) == whole[start : start + 2], path


def test_a_late_part_is_not_decoded_from_the_start(videos, monkeypatch):
    decoded, real = [], read._decoded
    monkeypatch.setattr(read, "_decoded", lambda *args: (decoded.append(frame) or frame for frame in real(*args)))
    assert len(list(video_frames(next(iter(videos)), [COUNT - 1]))) == 1
    assert 0 < len(decoded) <= 2 * 6  # A container may seek to the keyframe before the one asked for.

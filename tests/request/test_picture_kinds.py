"""Whether a picture file is a still or a video decides the mode."""

import pytest
from helpers import SMALL_FLAGS

from tests.media.test_media_kinds import animation


@pytest.mark.parametrize(
    ("name", "count", "asked", "mode"),
    [
        *((name, 9, None, "video2video") for name in ("a.webp", "a.png", "a.avif")),
        *((name, 1, None, "image2video") for name in ("a.gif", "a.avif", "upload.mp4")),
        ("a.gif", 1, "video2video", "video2video"),
        ("a.webp", 9, "image2video", "image2video"),
    ],
)
def test_the_content_decides_the_mode(cli, tmp_path, name, count, asked, mode):
    made = animation(tmp_path / ("b.gif" if name.endswith(".mp4") else f"b.{name[2:]}"), count)
    (tmp_path / made).rename(name)
    flags = [*SMALL_FLAGS, "--set=num_frames=9", *([f"--set=mode={asked}"] if asked else [])]
    (plan,) = cli("generate", "--prompt", "x", f"--set=vision_path={name}", *flags, "--dry-run").lines
    assert plan["mode"] == mode

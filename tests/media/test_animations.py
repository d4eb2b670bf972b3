"""An animated picture is a video wherever a video is taken, and gives what the same frames in a video file give."""

import functools
from pathlib import Path

import numpy as np
import pytest
from engine_rig import serving
from footage import save_video
from helpers import SMALL
from PIL import Image

from tests.media.test_media import greys
from tests.media.test_media_kinds import animation

NAMES = ("a.png", "a.webp", "a.gif")
CALL = SMALL | {"num_frames": 9, "num_inference_steps": 1, "seed": 0, "fps": 20}
SLOTS = {
    "continued": lambda video: {"video": video},
    "last frames": lambda video: {"video": video, "condition_video_keep": "last"},
    "control": lambda video: {"control_videos": {"depth": video}},
    "labelled": lambda video: {
        "video": video,
        "mode": "inverse_dynamics",
        "domain_name": "pusht",
        "action_chunk_size": 8,
    },
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("animations")
    found = {name: animation(folder / name) for name in NAMES}
    return found | {"a.mp4": save_video(folder / "a.mp4", greys(9), fps=20, lossless=True)}


@pytest.mark.filterwarnings("ignore:.*have no effect")
@pytest.mark.parametrize("slot", SLOTS)
def test_in_python(load, checkpoints, files, slot):
    def made(video):
        return np.array(load(checkpoints() / "dense")("x", **CALL, **SLOTS[slot](video)).video)

    expected = made(files["a.mp4"])
    for name in NAMES:
        assert np.array_equal(made(files[name]), expected), name
    with Image.open(files["a.png"]) as opened:
        assert np.array_equal(made(opened), expected) and opened.tell() == 0


def test_over_http(checkpoints, files, tmp_path):
    size = {"prompt": "x", "size": "32x32", "num_frames": 9, "num_inference_steps": 1, "seed": 0}
    with serving(checkpoints() / "dense", tmp_path) as server:
        for field, more in (("input_reference", {}), ("control_reference", {"control_type": "depth"})):
            post = functools.partial(server.http.post, "/v1/videos/sync", data=size | more)
            replies = [post(files={field: Path(path).read_bytes()}) for path in files.values()]
            assert {reply.status_code for reply in replies} == {200}
            assert len({reply.content for reply in replies}) == 1, field

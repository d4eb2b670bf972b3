"""Whether a picture file is a still or a video decides the mode."""

import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from helpers import SMALL, SMALL_FLAGS

from cosmos3.request import locations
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


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Serves `tmp_path`, and lists the paths that were asked for."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(locations, "_downloaded", {})
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


@pytest.mark.filterwarnings("ignore:.*have no effect")
@pytest.mark.parametrize(("name", "field"), [("a.png", "vision_path"), ("a.webp", "vision_path"), ("a.png", "depth")])
def test_an_animation_behind_a_url_gives_the_clip_of_its_file(load, checkpoints, site, tmp_path, name, field):
    url, asked = site
    call = partial(load(checkpoints() / "dense"), "x", **SMALL | {"num_frames": 9, "num_inference_steps": 1, "seed": 0})
    expected = call(**{field: animation(tmp_path / name)})
    made = call(**{field: f"{url}/{name}"})
    assert made.record["mode"] == expected.record["mode"] and np.array_equal(made.video, expected.video)
    assert asked == [f"/{name}"]


def test_a_batch_downloads_a_picture_to_tell_its_kind_but_a_dry_run_does_not(cli, checkpoints, site, tmp_path):
    url, asked = site
    animation(tmp_path / "a.webp")
    model = ("--model", checkpoints() / "dense", "--no-guardrails")
    command = ("generate", *model, "--prompt=x", *SMALL_FLAGS, "--set=num_frames=9", "-o", "clip.mp4", "--video")
    assert cli(*command, f"{url}/a.webp", "--dry-run").code == 0 and not asked
    assert f"vision_path {url}/gone.webp: cannot be downloaded" in cli(*command, f"{url}/gone.webp").err
    assert cli(*command, f"{url}/a.webp").code == 0
    assert json.loads((tmp_path / "clip.json").read_text())["mode"] == "video2video"

    # An earlier release, whose records have no preset, read it as a still. Its clip stays finished.
    assert cli(*command, f"{url}/a.webp", "--set=mode=image2video", "--overwrite").code == 0
    assert "was made with another mode" in cli(*command, f"{url}/a.webp").err
    record = json.loads((tmp_path / "clip.json").read_text())
    del record["preset"]
    (tmp_path / "clip.json").write_text(json.dumps(record))
    assert "skipped 1" in cli(*command, f"{url}/a.webp").err

"""The review page: its routes on a real server, and a real browser at a desktop's width and at a phone's."""

import json
import shutil
import socket
import threading
from pathlib import Path

import httpx
import pytest
from engine_rig import eventually

from benchmarks import planning
from cosmos3 import Cosmos3Review
from cosmos3.serve import review
from cosmos3.serve.server import Server
from cosmos3.serve.service import Limits
from cosmos3.tools.review import ReviewFolder
from tests.batch.test_datasets import rows
from tests.serve.test_serve_page import CHROMIUM, PATIENCE_MS, SCREENS, browser, button, expect  # noqa: F401

HTML = '<img src=x onerror="document.title=1"></p><script>document.title=1</script> &amp;'


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    root = tmp_path_factory.mktemp("sample")
    planning.generate(planning.write_table(root / "a.csv", 1), root, "--steps=2", expect="made 1")
    return root / "row_0"


@pytest.fixture
def folder(sample, tmp_path):
    """30 clips. The first has markup in its name, prompt, label and scorer."""
    folder = planning.fill(tmp_path / "outputs", sample, 30)
    record = (place := (folder / "row_0").rename(folder / "<i>#&?%20")) / "sample_args.json"
    record.write_text(
        json.dumps(json.loads(record.read_text()) | {"name": place.name, "prompt": HTML, "extra": {HTML: HTML}})
    )
    Cosmos3Review(folder).score(lambda clip: 1 - clip.seed / 100, 0.715, HTML)  # It rejects the last.
    return folder


@pytest.fixture
def http(folder, monkeypatch):
    monkeypatch.setattr(review, "INDEX_SECONDS", 0)
    listening = socket.create_server(("127.0.0.1", 0))
    url, app = f"http://127.0.0.1:{listening.getsockname()[1]}", review.create_review_app(ReviewFolder(folder))
    (thread := threading.Thread(target=(server := Server(app, listening, Limits())).run_until)).start()
    with httpx.Client(base_url=url, timeout=60) as client:
        yield client
    server.should_exit = True
    thread.join()


def decided(folder):
    return {clip.name: clip.decision for clip in Cosmos3Review(folder).clips() if clip.decision}


def test_only_this_page_decides_and_only_the_folders_clips_are_served(http, folder, sample):
    sha256 = http.get("/clips").json()["clips"][1]["sha256"]
    body = {"clips": [["row_1", sha256]], "verdict": "rejected"}
    for headers in ({"Origin": "http://localhost:1"}, {"Origin": "null"}, {"Host": "elsewhere.test"}):
        assert http.post("/decisions", json=body, headers=headers).status_code == 403
    for bad, status in (({"verdict": "maybe"}, 400), ({"clips": [["row_1", "0"]]}, 409), ({"x": "x" * 2**20}, 413)):
        assert http.post("/decisions", json=body | bad).status_code == status
    assert decided(folder) == {}
    assert http.post("/decisions", json=body).json()["clips"][0]["is_rejected"]
    eventually(lambda: len(rows(folder)) == 28)

    def media(name):
        return http.get("/media", params={"name": name, "sha256": sha256})

    assert media("row_2").content == (sample / "vision.mp4").read_bytes()
    shutil.copytree(folder / "row_3", outside := folder.parent / "row_3")
    shutil.rmtree(folder / "row_3")
    (folder / "row_3").symlink_to(outside)
    (folder / "row_4/vision.mp4").unlink()
    (folder / "row_4/vision.mp4").symlink_to(outside / "vision.mp4")
    for name in ("../row_3", str(outside), "row_3", "row_4", "row_2/sample_args.json", "", "\0", "a" * 5000):
        assert media(name).status_code == 409, name


@pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on the PATH")
@pytest.mark.parametrize("screen", SCREENS)
def test_a_person_reviews_in_a_browser(browser, http, folder, screen):  # noqa: F811
    with browser.new_context(**SCREENS[screen]) as context:
        context.set_default_timeout(PATIENCE_MS)
        (page := context.new_page()).goto(str(http.base_url))
        tiles, status = page.get_by_role("article"), page.get_by_role("status")
        expect(tiles).to_have_count(24)
        expect(tiles.first).to_contain_text(f"<i>#&?%20 {HTML} 1 for {HTML} seed 0 · {HTML}: {HTML}")
        eventually(lambda: tiles.first.locator("video").evaluate("video => video.currentTime > 0"))
        assert page.locator("video").count() < 24 and page.locator("img, i").count() == 0

        for key in ("x", "ArrowRight", "x", "x", "ArrowRight", "a", "n"):  # The second x takes the first back.
            page.keyboard.press(key)
        expect(tiles.last).to_contain_text("rejected by score")
        button(tiles.last, "Accept").click()
        expect(status).to_have_text("30 clips, 1 rejected, 2 accepted")
        assert decided(folder) == {"<i>#&?%20": "rejected", "row_2": "accepted", "row_29": "accepted"}

        page.get_by_label("Show").select_option("undecided")
        page.get_by_label("Order").select_option("score")
        page.get_by_label("Search").fill("FALLS 2")
        page.reload()
        expect(tiles.first).to_contain_text("row_28")
        Path(folder, "row_28", "vision.mp4").unlink()
        button(tiles.first, "Reject").click()
        expect(page.get_by_role("alert")).to_contain_text("The decision on row_28 was not saved")
        button(page, "Refresh").click()
        expect(tiles.first).to_contain_text("row_27")
        count = tiles.count()
        button(page, "Accept the rest").click()
        expect(status).to_have_text(f"29 clips, 1 rejected, {2 + count} accepted")
        assert page.title() == "Review outputs" and not page.page_errors()
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]

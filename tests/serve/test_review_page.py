"""The review page: its routes on a real server, and a real browser at a desktop's width and at a phone's."""

import json
import shutil
import socket
import threading
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode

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
from tests.serve.browsing import REPEATS, alert, assert_sound, button, double_click, expect, hold

FIRST = "<i>#&?%20"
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
    record = (place := (folder / "row_0").rename(folder / FIRST)) / "sample_args.json"
    record.write_text(
        json.dumps(json.loads(record.read_text()) | {"name": place.name, "prompt": HTML, "extra": {HTML: HTML}})
    )
    Cosmos3Review(folder).score(lambda clip: 1 - clip.seed / 100, 0.715, HTML)  # It rejects the last.
    return folder


def copy_as(original, name, **changes):
    place = shutil.copytree(original, original.with_name(name))
    record = place / "sample_args.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"name": name} | changes))


@contextmanager
def reviewing(folder):
    listening = socket.create_server(("127.0.0.1", 0))
    url, app = f"http://127.0.0.1:{listening.getsockname()[1]}", review.create_review_app(ReviewFolder(folder))
    (thread := threading.Thread(target=(server := Server(app, listening, Limits())).run_until)).start()
    try:
        with httpx.Client(base_url=url, timeout=60) as client:
            yield client
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture
def http(folder, monkeypatch):
    monkeypatch.setattr(review, "INDEX_SECONDS", 0)
    with reviewing(folder) as client:
        yield client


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


def open_review(tab, http, **view):
    """Clips are not downloaded until a test calls `with_clips`, as playing them takes most of the time."""
    tab.goto("about:blank")
    tab.unroute_all()
    hold(tab, r"/media\?")
    tab.goto(f"{http.base_url}#{urlencode(view)}")
    expect(tab.get_by_role("article").first).to_be_focused()
    return tab


@pytest.fixture
def page(tab, http):
    yield open_review(tab, http)
    assert_sound(tab)
    tab.goto("about:blank")  # Its downloads would keep the server from stopping.


def with_clips(page):
    page.unroute_all()
    page.reload()
    expect(page.get_by_role("article").first).to_be_focused()


def names(page):
    return page.get_by_role("heading", level=2)


def saved(page):
    """Waits for the decisions that the page has sent."""
    page.evaluate("saving")


def clips_named(folder, *wanted):
    return [clip for clip in Cosmos3Review(folder).clips() if clip.name in wanted]


def test_a_person_reviews_in_a_browser(page, folder):
    with_clips(page)
    tiles, status = page.get_by_role("article"), page.get_by_role("status")
    expect(tiles).to_have_count(24)
    expect(tiles.first).to_contain_text(f"<i>#&?%20 {HTML} 1 for {HTML} seed 0 · {HTML}: {HTML}")
    eventually(lambda: tiles.first.locator("video").evaluate("video => video.currentTime > 0"))
    assert page.locator("video").count() < 24 and page.locator("img, i").count() == 0

    for key in ("x", "ArrowRight", "x", "x", "ArrowRight", "a", "n"):  # The second x takes the first back.
        page.keyboard.press(key)
    expect(tiles.last).to_contain_text("rejected by score")
    button(tiles.last, "Accept").click()
    expect(status).to_have_text("30 clips, 27 undecided, 1 rejected, 2 accepted")
    assert decided(folder) == {FIRST: "rejected", "row_2": "accepted", "row_29": "accepted"}

    page.get_by_label("Show").select_option("undecided")
    page.get_by_label("Order").select_option("score")
    page.get_by_label("Search").fill("FALLS 2")
    page.reload()
    expect(tiles.first).to_contain_text("row_28")
    Path(folder, "row_28", "vision.mp4").unlink()
    button(tiles.first, "Reject").click()
    expect(alert(page)).to_contain_text("The decision on row_28 was not saved")
    button(page, "Refresh").click()
    expect(tiles.first).to_contain_text("row_27")
    count = tiles.count()
    button(page, "Accept the rest").click()
    expect(status).to_have_text(f"29 clips, {26 - count} undecided, 1 rejected, {2 + count} accepted")
    assert page.title() == "Review outputs"


def test_what_was_decided_elsewhere_is_not_undone(page, folder):
    page.keyboard.press("a")
    saved(page)
    elsewhere = Cosmos3Review(folder)
    elsewhere.decide(clips_named(folder, FIRST, "row_1"), "rejected")
    elsewhere.score(lambda clip: clip.name != "row_2", name="late")
    page.keyboard.press("a")  # It would take back the acceptance that this tab still shows.
    expect(alert(page)).to_have_text(f"The decision that was made elsewhere on {FIRST} stands.")
    button(page, "Accept the rest").click()
    expect(page.get_by_role("status")).to_have_text("30 clips, 5 undecided, 4 rejected, 21 accepted")
    expect(alert(page)).to_have_text("The decision that was made elsewhere on row_1 and 1 more stands.")
    assert [clip.name for clip in elsewhere.clips() if clip.is_rejected] == [FIRST, "row_1", "row_2", "row_29"]


def test_a_press_that_is_repeated_decides_once_and_turns_one_page(page, folder):
    for n in range(30, 75):
        copy_as(folder / "row_1", f"row_{n}")
    button(page, "Refresh").click()
    expect(page.get_by_text("of 4")).to_be_visible()
    tiles, number = page.get_by_role("article"), page.get_by_role("spinbutton")
    for row, press_twice in enumerate(REPEATS, 1):
        press_twice(button(tiles.nth(row), "Reject"), lambda: saved(page))
        saved(page)
        assert decided(folder)[f"row_{row}"] == "rejected"
    tiles.nth(4).focus()
    for _ in range(2):
        page.keyboard.down("x")
    page.keyboard.up("x")
    saved(page)
    assert decided(folder)["row_4"] == "rejected"

    double_click(button(page, "Accept the rest"), lambda: expect(number).to_have_value("2"))
    saved(page)
    assert (len(decided(folder)), number.input_value()) == (24, "2")
    double_click(button(page, "Next page"), lambda: expect(number).to_have_value("3"))
    assert number.input_value() == "3"
    page.evaluate("() => { window.zooms = 0; Element.prototype.requestFullscreen = () => zooms++ }")
    double_click(tiles.first.locator(".stage"), lambda: None)
    assert page.evaluate("zooms") == 1


def test_a_refresh_or_reload_under_undecided_skips_no_clip(page, http, folder):
    for n in range(30, 75):
        copy_as(folder / "row_1", f"row_{n}")
    open_review(page, http, show="undecided")
    for look_again, first in ((button(page, "Refresh").click, "row_24"), (page.reload, "row_49")):
        button(page, "Accept the rest").click()
        expect(names(page).first).to_have_text(first)
        saved(page)
        look_again()
        expect(page.get_by_role("spinbutton")).to_have_value("1")
        expect(names(page).first).to_have_text(first)
    page.get_by_label("Show").select_option("all")  # Where nothing leaves the list, the place is kept.
    page.keyboard.press("n")
    page.reload()
    expect(names(page).first).to_have_text("row_24")


def test_a_failed_decision_turns_no_page_and_its_messages_end_with_their_cause(page, folder):
    page.clock.install()
    page.route("**/*", lambda route: route.abort())
    button(page, "Accept the rest").click()
    outage, unsaved = page.get_by_text("The server does not answer"), page.get_by_text("was not saved")
    for message in (outage, unsaved):
        expect(message).to_be_in_viewport()
    expect(names(page).first).to_have_text(FIRST)
    (last := page.get_by_role("article").last).scroll_into_view_if_needed()
    expect(last).to_contain_text("The clip did not load")

    page.unroute_all()
    page.clock.fast_forward(1000)
    expect(outage).to_be_hidden()
    expect(last.locator("video")).to_be_visible()
    expect(unsaved).to_be_visible()
    button(last, "Reject").click()
    expect(unsaved).to_be_hidden()
    expect(page.get_by_text("Not saved. Decide again.")).to_have_count(23)
    assert decided(folder) == {"row_23": "rejected"}


def test_a_label_is_matched_whole_and_the_matches_are_counted(page, folder):
    for n, split in enumerate(["valid", "invalid", "valid set", "validation"], 30):
        copy_as(folder / "row_1", f"row_{n}", extra={"split": split}, prompt="A set of balls.")
    button(page, "Refresh").click()
    expect(page.get_by_role("status")).to_have_text("34 clips, 33 undecided, 1 rejected, 0 accepted")
    for query, rows_found, count in (
        ("split: valid", [30], "1 matches"),
        ("balls SPLIT:Valid", [30], "1 matches"),
        ("split: valid set", [32], "1 matches"),
        ("split: val", [], "0 match"),
        ("valid", [30, 31, 32, 33], "4 match"),
        ("group: 1 falls 2", [22, 29], "2 match"),
    ):
        page.get_by_label("Search").fill(query)
        assert names(page).all_inner_texts() == [f"row_{n}" for n in rows_found]
        assert page.get_by_text(count, exact=True).is_visible()


def test_keys_work_after_a_menu_or_a_button_was_used(page, folder):
    for label, option in (("Size", "small"), ("Order", "name"), ("Show", "undecided")):
        page.get_by_label(label).focus()
        page.get_by_label(label).select_option(option)
        page.keyboard.press("ArrowDown")
        assert page.get_by_label(label).input_value() == option
        expect(page.locator("article:focus")).to_have_count(1)
    page.get_by_label("Show").select_option("all")
    page.get_by_label("Show").focus()  # As after it was opened, and closed with no choice.
    page.keyboard.press("a")
    button(page, "Refresh").click()
    expect(page.get_by_role("article").first).to_be_focused()
    for key in ("ArrowRight", "x"):
        page.keyboard.press(key)
    page.get_by_role("spinbutton").fill("2")
    for key in ("Enter", "x"):
        page.keyboard.press(key)
    saved(page)
    assert decided(folder) == {FIRST: "accepted", "row_1": "rejected", "row_24": "rejected"}

    page.get_by_label("Size").focus()  # Someone without a mouse can still walk through a menu.
    for key in ("ArrowDown", "ArrowUp", "ArrowUp"):
        page.keyboard.press(key)
    expect(page.get_by_label("Size")).to_have_value("medium")


@pytest.fixture(scope="module")
def two_rounds(tmp_path_factory):
    """row_0 and row_1 were replaced, and then row_1 again, with row_2. The second round was made in two runs."""
    root = tmp_path_factory.mktemp("rounds")

    def generate(count, made):
        table = planning.write_table(root / "a.csv", count)
        planning.generate(table, root / "outputs", "--steps=1", expect=f"made {made}")

    generate(3, made=3)
    Cosmos3Review(folder := root / "outputs").decide(clips_named(folder, "row_0", "row_1"), "rejected")
    generate(3, made=2)
    Cosmos3Review(folder).decide(clips_named(folder, "row_1", "row_2"), "rejected")
    generate(2, made=1)
    generate(3, made=1)
    generate(3, made=0)
    return folder


def test_replacements_are_those_of_the_latest_round(tab, two_rounds):
    with reviewing(two_rounds) as http:
        open_review(tab, http, show="replacements")
        assert names(tab).all_inner_texts() == ["row_1", "row_2"]
        tab.goto("about:blank")

"""The page, in a real browser, at a desktop's width and at a phone's."""

import re
import shutil
from urllib.request import urlopen

import httpx
import numpy as np
import pytest
import torch
from engine_rig import eventually, png, serving
from PIL import Image

from training.checker import track
from training.prompts import NOUNS, VERBS
from training.scenes import COLOURS

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 720}},
    "phone": {"viewport": {"width": 390, "height": 664}, "is_mobile": True, "color_scheme": "dark"},
}
KEY, PATIENCE_MS = "sesame", 60_000  # The bound only keeps a failure from hanging.
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on the PATH")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(None, tmp_path_factory.mktemp("jobs"), api_key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture(scope="module", params=SCREENS)
def tab(request, browser, server):
    with browser.new_context(**SCREENS[request.param]) as context:
        context.set_default_timeout(PATIENCE_MS)
        (tab := context.new_page()).goto(server.url)
        unlock(tab, KEY)
        yield tab


@pytest.fixture
def page(tab, server):
    """With no jobs. Whatever a test does, no script fails, nothing is fetched from elsewhere, and nothing overflows."""
    for job in jobs(server):
        server.http.delete(f"/v1/videos/{job['id']}")
    tab.unroute_all()
    tab.goto(server.url)
    expect(button(tab, "Generate")).to_be_visible()
    yield tab
    assert not tab.page_errors()
    assert all(request.url.removeprefix("blob:").startswith((server.url, "data:")) for request in tab.requests())
    assert tab.evaluate("document.documentElement.scrollWidth") <= tab.viewport_size["width"]


def jobs(server):
    return server.http.get("/v1/videos").json()["data"]


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def unlock(page, key):
    page.get_by_label("API key").fill(key)
    button(page, "Unlock").click()


def fill(page, **values):
    for name, value in values.items():
        label = re.compile(rf"^\s*{name.replace('_', ' ')}", re.IGNORECASE)
        if not (field := page.get_by_label(label)).is_visible():
            page.get_by_text("Settings", exact=True).click()
        field.select_option(value) if name == "reasoner" else field.fill(str(value))


def generate(page, **values):
    fill(page, **{"steps": 2} | values)
    button(page, "Generate").click()


def choose(page, content):
    page.get_by_label("First frame").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": content})


def clips(page):
    return page.locator("video:visible")


def wait_for_clips(page, count):
    """`expect` looks only once a second after its first tries, which adds up."""
    page.wait_for_function("count => document.querySelectorAll('video[src]:not([hidden])').length == count", arg=count)


def alert(page):
    return page.get_by_role("alert").filter(has_text=re.compile(r"\S"))


def test_a_running_job_survives_a_reload_and_can_be_cancelled(page, server):
    generate(page, steps=200, size="192x192")
    expect(page.get_by_text("Generating")).to_be_visible()
    page.reload()
    for part in (button(page, "Cancel"), page.get_by_role("progressbar"), page.get_by_text("Generating")):
        expect(part).to_be_in_viewport()
    button(page, "Cancel").click()
    expect(page.get_by_text("No clips yet")).to_be_visible()
    assert jobs(server) == []


def test_another_request_erases_no_clip_and_text_stays_text(page, server):
    generate(page, prompt=(prompt := '<img src=x> "seed":1 ' + "w" * 200))
    wait_for_clips(page, 1)
    generate(page, prompt="A blue square falls.")
    wait_for_clips(page, 2)
    page.get_by_label("Size").evaluate("input => input.removeAttribute('pattern')")
    generate(page, size="<b>pass_budget</b>")
    expect(alert(page)).to_contain_text("Size is '<b>pass_budget</b>'")
    expect(clips(page)).to_have_count(2)
    expect(page.get_by_role("heading", level=2)).to_have_text(["A blue square falls.", prompt])
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete").first.click()
    expect(page.get_by_role("heading", level=2)).to_have_text([prompt])
    assert [job["prompt"] for job in jobs(server)] == [prompt]


def test_a_failed_poll_or_download_abandons_no_job(page):
    def fail_once(pattern, fail):
        page.route(re.compile(pattern), fail, times=1)

    fail_once(r"/content$", lambda route: route.abort())
    fail_once(r"/v1/videos(\?.*|/\w+)$", lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"))
    generate(page)
    wait_for_clips(page, 1)
    expect(page.get_by_text("Trying again").filter(visible=True)).to_have_count(0)


def test_a_half_filled_schedule_is_kept_and_the_result_says_what_ran(page, server):
    seed = 2**64 - 59
    generate(page, steps=6, first_steps=1, last_steps="", reasoner="native", seed=seed)
    wait_for_clips(page, 1)
    assert jobs(server)[0]["precision_trace"] == ["W8A16", "W8A8", "W8A8", "W8A16", "W8A16", "W8A16"]
    expect(page.get_by_text(f"seed {seed} · reasoner native")).to_be_visible()
    page.reload()
    button(page, "Reuse").click()
    button(page, "Generate").click()
    again, first = eventually(lambda: len(found := jobs(server)) == 2 and found)
    assert first["cosmos3_mixed_precision"] == {"first_steps": 1, "last_steps": 3, "reasoner": "native"}
    assert all(again[name] == first[name] for name in ("seed", "num_inference_steps", "cosmos3_mixed_precision"))
    assert first["seed"] == seed


def test_a_wrong_key_is_said_to_be_wrong(page, server):
    page.evaluate("sessionStorage.clear()")
    assert page.reload().status == 401
    expect(page.locator("body")).not_to_contain_text("Bearer")
    unlock(page, "wrong")
    expect(alert(page)).to_have_text("That key is wrong. Check it and try again.")
    unlock(page, KEY)
    expect(button(page, "Generate")).to_be_visible()
    expect(button(page, "Play")).to_be_hidden()  # tiny-world cannot be played.
    assert httpx.get(f"{server.url}/metrics").headers["WWW-Authenticate"].startswith("Basic")  # For other clients.


def test_errors_use_the_forms_names(page):
    for values, message in (
        ({"steps": 201}, "Steps asks for 201 steps"),
        ({"pass_budget": 0.1}, "Pass budget is 0.1"),
        ({"pass_budget": "", "size": "65x64"}, "The width is 65"),
    ):
        generate(page, **values)
        expect(alert(page)).to_have_text(re.compile(f"^{message}"))
        expect(alert(page)).to_be_in_viewport()
    choose(page, b"not a picture")
    generate(page, size="")
    expect(alert(page)).to_have_text(re.compile("^First frame is not a readable picture"))
    expect(page.get_by_label("First frame")).to_have_attribute("aria-invalid", "true")


def test_a_first_frame_is_refused_if_empty_and_else_previewed_as_it_will_be_fitted(page, server):
    choose(page, b"")
    generate(page)
    expect(alert(page)).to_contain_text("First frame is an empty file")
    assert jobs(server) == []
    button(page, "Remove").click()
    expect(alert(page)).to_have_count(0)
    expect(page.get_by_label("First frame")).to_have_value("")
    choose(page, png(size=(48, 32)))
    expect(preview := page.get_by_role("img")).to_have_js_property("naturalWidth", 48)
    expect(page.get_by_text("48x32, cropped to its middle for 64x64")).to_be_visible()
    expect(preview).to_have_css("object-fit", "cover")
    fill(page, size="32x64")
    expect(page.get_by_text("48x32, stretched to 32x64")).to_be_visible()
    generate(page, size="48x32")
    expect(page.get_by_text("used whole")).to_be_visible()
    assert eventually(lambda: jobs(server))[0]["size"] == "48x32"
    assert len(list(server.folder.glob("*/input_reference.png"))) == 1


def test_a_new_user_is_told_the_words_sees_the_result_and_can_save_it(page, server):
    expect(page.get_by_text("at 64x64 only")).to_be_in_viewport()
    colours, shapes, motions = (text.strip().split(", ") for text in page.get_by_role("definition").all_inner_texts())
    assert (colours, shapes) == (list(COLOURS), list(NOUNS))
    assert all(motion in verbs for motion, verbs in zip(motions, VERBS.values(), strict=True))
    generate(page, seed=5)
    wait_for_clips(page, 1)
    expect(clips(page)).to_be_in_viewport(ratio=0.99)
    expect(clips(page)).not_to_have_js_property("currentTime", 0)
    expect(clips(page)).to_have_js_property("videoWidth", 64)
    expect(save := page.get_by_role("link", name="Save")).to_be_in_viewport()
    with page.expect_download() as download:
        save.click()
    assert download.value.suggested_filename == "A-red-ball-moves-left-5.mp4"
    assert download.value.path().read_bytes() == server.http.get(f"/v1/videos/{jobs(server)[0]['id']}/content").content


def test_the_bar_has_a_legend_that_counts_skipped_steps(page, server):
    generate(page, steps=8, first_steps=1, last_steps=1, pass_budget=0.5)
    wait_for_clips(page, 1)
    legend = ["2 at W8A16: high precision", "4 skipped: predicted", "2 at W8A8: low precision"]
    expect(page.get_by_role("listitem")).to_have_text(legend)
    colours = "spans => spans.map(span => getComputedStyle(span).backgroundColor)"
    named = dict(zip(("W8A16", "cached", "W8A8"), page.locator("li span").evaluate_all(colours), strict=True))
    assert len(set(named.values())) == 3
    assert page.locator(".bar span").evaluate_all(colours) == [
        named[step] for step in jobs(server)[0]["precision_trace"]
    ]


def test_older_jobs_can_be_reached_and_a_tuned_schedule_is_not_half_replaced(page, server):
    def listing(route):  # Jobs as release 1 stored them, without their settings.
        query = httpx.URL(route.request.url).params
        ids = range(int(query.get("after", -1)) + 1, 26)
        job = {"status": "failed", "progress": 0, "size": "8x8", "seed": 1, "error": {"message": "It broke."}}
        data = [job | {"id": str(id), "prompt": f"Job {id}"} for id in ids[: int(query["limit"])]]
        route.fulfill(json={"data": data, "has_more": len(data) < len(ids)})

    models = server.http.get("/v1/models").json()
    models["data"][0]["cosmos3_mixed_precision"] |= {"first_steps": None, "last_steps": None}
    page.route("**/v1/models", lambda route: route.fulfill(json=models))
    page.route(re.compile(r"/v1/videos\?"), listing)
    page.reload()
    button(page, "Show older clips").click()
    expect(page.get_by_role("heading", level=2)).to_have_text([f"Job {id}" for id in range(26)])
    expect(alert(page)).to_have_text(["It broke."] * 26)
    expect(button(page, "Show older clips")).to_be_hidden()
    generate(page, first_steps=1)
    expect(alert(page).first).to_contain_text("give both First steps and Last steps")


def shape_at(page):
    """In pixels from the left and the top."""
    picture = Image.open(urlopen(page.locator("canvas").evaluate("canvas => canvas.toDataURL()"))).convert("RGB")
    return track(torch.from_numpy(np.array(picture)).movedim(-1, 0)[None] / 255)[0].tolist()


def test_a_causal_model_is_steered_with_keys_and_touch(browser, tmp_path):
    with (
        serving("tiny-sim", tmp_path, api_key=KEY) as server,
        browser.new_context(**SCREENS["phone"], has_touch=True) as context,
    ):
        context.set_default_timeout(PATIENCE_MS)
        (page := context.new_page()).goto(server.url)
        unlock(page, KEY)
        button(page, "Play").tap()
        expect(page.get_by_text("Frame 0")).to_be_visible()
        x, y = shape_at(page)
        page.keyboard.down("ArrowLeft")
        eventually(lambda: shape_at(page)[0] < x - 10)
        page.keyboard.up("ArrowLeft")
        assert abs(shape_at(page)[1] - y) < 6

        for part in (page.locator("canvas"), pad := page.get_by_role("group", name="Direction pad")):
            expect(part).to_be_in_viewport(ratio=1)
        box, touch = pad.bounding_box(), context.new_cdp_session(page)
        top = {"x": box["x"] + 0.5 * box["width"], "y": box["y"] + 0.1 * box["height"]}
        touch.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [top]})
        eventually(lambda: shape_at(page)[1] < y - 10)
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        expect(pad.locator(".on")).to_have_count(0)

        button(page, "Stop").tap()
        eventually(lambda: server.engine.stats()["memory_rollouts_bytes"] == 0)
        assert not page.page_errors() and page.evaluate("document.documentElement.scrollWidth") <= 390

"""The page, in a real browser, at a desktop's width and at a phone's."""

import re
from urllib.request import urlopen

import httpx
import msgpack
import numpy as np
import pytest
import torch
from engine_rig import eventually, png, serving
from PIL import Image
from starlette.responses import Response
from starlette.testclient import TestClient

from cosmos3.serve.access import Guard
from tests.serve.browsing import (
    REPEATS,
    alert,
    assert_sound,
    button,
    double_click,
    expect,
    hold,
    hold_enter,
    is_phone,
    settle,
    until,
)
from training.checker import track
from training.prompts import LABELS, NOUNS, VERBS
from training.scenes import COLOURS, Scene, render

KEY = "sesame"
on_one_screen = pytest.mark.parametrize("tab", ["desktop"], indirect=True)  # Where the layout plays no part.


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(None, tmp_path_factory.mktemp("jobs"), api_key=KEY) as server:
        yield server


@pytest.fixture
def page(tab, server):
    """With no jobs. Whatever a test does, no script fails, nothing is fetched from elsewhere, and nothing overflows."""
    for job in jobs(server):
        server.http.delete(f"/v1/videos/{job['id']}")
    tab.unroute_all()
    if tab.goto(server.url).status == 401 and not tab.evaluate("sessionStorage.length"):
        unlock(tab, KEY)
    expect(button(tab, "Generate")).to_be_visible()
    yield tab
    assert_sound(tab)
    assert all(request.url.removeprefix("blob:").startswith((server.url, "data:")) for request in tab.requests())


def jobs(server):
    return server.http.get("/v1/videos").json()["data"]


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


@on_one_screen
def test_a_failed_poll_or_download_abandons_no_job(page):
    def fail_once(pattern, fail):
        page.route(re.compile(pattern), fail, times=1)

    fail_once(r"/content$", lambda route: route.abort())
    fail_once(r"/v1/videos(\?.*|/\w+)$", lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"))
    generate(page)
    wait_for_clips(page, 1)
    expect(page.get_by_text("Trying again").filter(visible=True)).to_have_count(0)


@on_one_screen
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
    expect(preview := page.get_by_role("img", name="Preview")).to_have_js_property("naturalWidth", 48)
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
    assert download.value.suggested_filename == f"A-red-ball-moves-left-5-{jobs(server)[0]['id'][-6:]}.mp4"
    assert download.value.path().read_bytes() == server.http.get(f"/v1/videos/{jobs(server)[0]['id']}/content").content


@on_one_screen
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


@on_one_screen
def test_older_jobs_can_be_reached_and_a_tuned_schedule_is_not_half_replaced(page, server):
    def listing(route):  # Jobs as release 1 stored them, without their settings.
        query = httpx.URL(route.request.url).params
        if "unfinished" in query:
            return route.fulfill(json={"data": []})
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


# A double click or a repeated key acts once.


class FakeJobs:
    """Stands in for the list of jobs, newest first, where real ones would have to keep running."""

    def __init__(self, page, statuses):
        same = {"progress": 0, "size": "64x64", "seed": 1, "model": "tiny"}
        self.jobs = [same | {"id": f"j{n}", "prompt": f"Job {n}", "status": each} for n, each in enumerate(statuses)]
        page.route(re.compile(r"/v1/videos(\?.*|/j\d+)$"), self.answer)
        page.reload()

    def answer(self, route):
        url, ids = httpx.URL(route.request.url), [job["id"] for job in self.jobs]
        if "unfinished" in url.params:
            return route.fulfill(json={"data": [job for job in self.jobs if job["status"] == "in_progress"]})
        if url.params:
            rest = self.jobs[ids.index(url.params["after"]) + 1 :] if "after" in url.params else self.jobs
            data = rest[: int(url.params["limit"])]
            return route.fulfill(json={"data": data, "has_more": len(data) < len(rest)})
        if (id := url.path.rpartition("/")[2]) not in ids:
            return route.fulfill(status=404)
        index = ids.index(id)
        route.fulfill(json=self.jobs.pop(index) if route.request.method == "DELETE" else self.jobs[index])


def titles(page):
    return page.get_by_role("heading", level=2)


def poll_now(page):
    """Rather than wait for the page's own timer."""
    page.evaluate("refresh()")


def test_generate_pressed_twice_makes_one_clip(page, server):
    fill(page, steps=1)
    # Keep the button under the pointer, where a phone would scroll to the new tile.
    page.evaluate("() => { Element.prototype.scrollIntoView = () => {} }")
    for count, press_twice in enumerate(REPEATS, 1):
        press_twice(button(page, "Generate"), lambda: expect(titles(page)).to_have_count(count))  # noqa: B023
        expect(button(page, "Generate")).to_be_enabled()
        assert len(jobs(server)) == count
        fill(page, seed=count)
    hold_enter(page.get_by_label("Seed"), lambda: expect(titles(page)).to_have_count(4))
    expect(button(page, "Generate")).to_be_enabled()
    assert len(jobs(server)) == 4

    posts = hold(page, "/v1/videos$")  # However slow the second click is, it waits for the first one's answer.
    for _ in range(2):
        button(page, "Generate").click(force=True)
    settle(page)
    assert len(posts) == 1
    posts[0].abort()


def test_a_double_click_cancels_one_job_and_shows_one_more_page(page):
    fake = FakeJobs(page, ["queued"] * 2 + ["failed"] * 72)
    double_click(button(page, "Cancel").first, lambda: expect(titles(page).first).to_have_text("Job 1"))
    settle(page)
    assert len(fake.jobs) == 73
    hold_enter(button(page, "Show older clips"), lambda: expect(titles(page)).to_have_count(48))
    poll_now(page)
    assert titles(page).count() == 48


def test_a_double_click_saves_one_file_and_opens_the_settings(page):
    double_click(page.get_by_text("Settings", exact=True), lambda: None)
    assert page.get_by_label("Seed").is_visible()
    generate(page, steps=1)
    wait_for_clips(page, 1)
    page.evaluate("() => { window.saves = 0; document.onclick = (event) => { saves++; event.preventDefault() } }")
    double_click(page.get_by_role("link", name="Save"), lambda: None)
    assert page.evaluate("saves") == 1


# The page tells the truth about the server.


def test_messages_about_an_outage_end_with_it(page, server):
    FakeJobs(page, ["queued"])
    expect(button(page, "Cancel")).to_be_visible()
    page.route("**/v1/**", outage := lambda route: route.abort())
    button(page, "Generate").click()
    button(page, "Cancel").click()
    expect(alert(page)).to_have_text(["The server does not answer."] * 2)
    expect(page.get_by_text("No contact with the server")).to_be_in_viewport()

    models = server.http.get("/v1/models").json()  # It comes back with other flags.
    models["data"][0] |= {"keep_seconds": 1800}
    expect(page.get_by_text("The server deletes each clip 24 hours after it is made")).to_be_visible()
    page.route("**/v1/models", lambda route: route.fulfill(json=models))
    page.unroute("**/v1/**", outage)
    expect(page.get_by_text("No contact with the server")).to_be_hidden()
    expect(alert(page)).to_have_count(0)
    expect(page.get_by_text("The server deletes each clip 30 minutes after it is made")).to_be_visible()


def test_a_clip_that_cannot_be_fetched_is_not_asked_for_without_end(page, server):
    generate(page, steps=1)
    wait_for_clips(page, 1)
    [video] = server.folder.glob("*/video.mp4")
    video.rename(aside := video.with_name("aside"))
    tries = []
    page.route("**/content", lambda route: (tries.append(route), route.continue_()))
    page.reload()
    page.get_by_role("article").scroll_into_view_if_needed()
    expect(page.get_by_text("The clip did not load. The file is gone from the server.")).to_be_visible()
    poll_now(page)
    settle(page)
    assert len(tries) == 1

    page.route("**/content", lambda route: (tries.append(route), route.abort()))
    button(page, "Try again").click()
    until(page, lambda: len(tries) == 4)
    expect(button(page, "Try again")).to_be_visible()
    poll_now(page)
    settle(page)
    assert len(tries) == 4

    page.unroute_all()
    aside.rename(video)
    button(page, "Try again").click()
    wait_for_clips(page, 1)


# What matters stays in sight.


def test_generate_is_in_sight_however_long_the_form_is(page):
    expect(button(page, "Generate")).to_be_in_viewport(ratio=1)
    choose(page, png())
    fill(page, first_steps=1)
    page.evaluate("scrollTo(0, 0), document.querySelector('#form').scrollTo(0, 0)")
    expect(button(page, "Generate")).to_be_in_viewport(ratio=1)


def test_a_running_job_stays_in_sight_behind_newer_ones_and_after_it_ends(page):
    fake = FakeJobs(page, ["failed"] * 30 + ["in_progress"])
    expect(titles(page)).to_have_text([f"Job {n}" for n in (30, *range(24))])
    expect(button(page, "Cancel")).to_be_in_viewport()
    fake.jobs[30] |= {"status": "failed", "error": {"message": "It broke."}}
    expect(page.get_by_role("article").first).to_contain_text("It broke.")
    poll_now(page)
    assert titles(page).first.inner_text() == "Job 30"
    fake.jobs.pop()
    poll_now(page)
    expect(titles(page)).to_have_count(24)


def test_the_server_lists_unfinished_jobs_alone_and_serves_only_a_first_frame_that_was_sent(server):
    def post(**fields):
        return server.http.post("/v1/videos", json={"prompt": "A red ball falls.", **fields}).json()["id"]

    slow, quick = post(num_inference_steps=200, size="192x192"), post(num_inference_steps=1)
    eventually(lambda: server.http.get(f"/v1/videos/{quick}").json()["status"] == "completed")
    listed = server.http.get("/v1/videos", params={"unfinished": True}).json()["data"]
    server.http.delete(f"/v1/videos/{slow}")
    assert [job["id"] for job in listed] == [slow]
    reply = server.http.get(f"/v1/videos/{quick}/content", params={"variant": "input_reference"})
    assert (reply.status_code, reply.json()["error"]["param"]) == (404, "variant")


def test_a_tile_shows_its_first_frame_and_reuse_makes_the_same_clip(page, server):
    def reuse(index):
        count = len(jobs(server))
        button(page, "Reuse").nth(index).click()
        expect(page.get_by_label("Prompt")).to_be_focused()
        button(page, "Generate").click()
        found = until(page, lambda: len(now := jobs(server)) > count and now[0]["status"] == "completed" and now)
        return [server.http.get(f"/v1/videos/{found[n]['id']}/content").content for n in (0, index + 1)]

    def post(files=None, **fields):
        server.http.post("/v1/videos", data={"prompt": "A ball.", "num_inference_steps": 1, **fields}, files=files)

    schedule = '{"first_steps": 0, "last_steps": 0}'
    post({"input_reference": png()}, size="64x64", cosmos3_mixed_precision=schedule)  # Stretched.
    post({"input_reference": png()})  # Cropped.
    post()
    page.reload()
    (stretched := page.get_by_role("article").last).scroll_into_view_if_needed()
    expect(stretched.get_by_role("img", name="The picture that it began from")).to_have_js_property("naturalWidth", 48)
    for count in (3, 4, 5):  # Each new clip moves the next original into the third place.
        expect(titles(page)).to_have_count(count)
        again, original = reuse(2)
        assert again == original
        assert page.get_by_text("which this form lacks").count() == 0

    post(guidance_scale=2)
    page.reload()
    button(page, "Reuse").first.click()
    expect(page.get_by_text(re.compile("That clip also used guidance.*, which this form lacks"))).to_be_in_viewport()


def test_two_schedules_of_one_prompt_save_under_two_names(page):
    for count in (1, 2):
        generate(page, seed=5, first_steps=count - 1, last_steps=0)
        wait_for_clips(page, count)
    names = page.get_by_role("link", name="Save").evaluate_all("links => links.map(link => link.download)")
    assert len(set(names)) == 2


# The built-in model, and what people type.


def test_sample_pictures_are_of_the_room_that_tiny_world_knows(page, server):
    expect(page.get_by_text("a photo turns to blotches")).to_be_in_viewport()
    samples = page.get_by_role("group", name="Sample pictures").get_by_role("button")
    trained = {prompt: label for label in LABELS for prompt in label.prompts()}
    for index, centre in enumerate([(50, 30), (32, 14), (14, 36), (32, 14)]):
        samples.nth(index).click()
        label = trained[page.get_by_label("Prompt").input_value()]
        url = samples.nth(index).locator("canvas").evaluate("canvas => canvas.toDataURL()")
        expected = render(Scene(label.colour, label.shape, torch.tensor([centre])))
        assert (pixels(url) - expected).abs().max() < 0.3  # Edges are smoothed in another way.
    fill(page, prompt="My own words.")
    samples.first.click()
    generate(page, steps=1)
    wait_for_clips(page, 1)
    assert jobs(server)[0]["prompt"] == "My own words."
    assert [Image.open(path).size for path in server.folder.glob("*/input_reference.png")] == [(64, 64)]


@on_one_screen
def test_a_blank_prompt_is_refused(page, server):
    generate(page, prompt=" \n ")
    expect(alert(page)).to_have_text("The prompt is blank. Describe a scene.")
    assert jobs(server) == []


@pytest.mark.parametrize(
    ("own", "sent", "status"), [("a ", "a", 200), ("a\n", "a ", 200), ("a ", "b", 401), (" ", "", 401)]
)
def test_spaces_around_a_key_are_no_part_of_it(own, sent, status):
    client = TestClient(Guard(Response(), own))
    assert client.get("/v1/models", auth=("", sent)).status_code == status


# Live play


@pytest.fixture(scope="module")
def simulator(tmp_path_factory):
    with serving("tiny-sim", tmp_path_factory.mktemp("jobs"), api_key=KEY) as server:
        yield server


@pytest.fixture
def game(tab, simulator):
    """A tab of its own, since a clock and a socket's route cannot be taken off again."""
    with tab.context.new_page() as page:
        page.goto(simulator.url)
        unlock(page, f"{KEY} ")  # As it is often pasted.
        expect(button(page, "Play")).to_be_visible()
        yield page
        assert_sound(page)


def fake_sockets(page):
    """They say nothing until a test does."""
    sockets = []
    page.route_web_socket(re.compile("realtime_video"), lambda socket: sockets.append(socket))
    page.reload()
    return sockets


def pixels(url):
    picture = Image.open(urlopen(url)).convert("RGB")
    return torch.from_numpy(np.array(picture)).movedim(-1, 0)[None] / 255


def shape_at(page):
    """In pixels from the left and the top."""
    return track(pixels(page.get_by_role("img", name="The world").evaluate("canvas => canvas.toDataURL()")))[0].tolist()


def test_a_causal_model_is_steered_with_keys_and_the_pad(game, simulator):
    button(game, "Play").click()
    expect(game.get_by_text("Frame 0")).to_be_visible()
    x, y = shape_at(game)
    game.keyboard.down("ArrowLeft")
    eventually(lambda: shape_at(game)[0] < x - 10)
    game.keyboard.up("ArrowLeft")
    assert abs(shape_at(game)[1] - y) < 6

    box = (pad := game.get_by_role("group", name="Direction pad")).bounding_box()
    top = {"x": box["x"] + 0.5 * box["width"], "y": box["y"] + 0.1 * box["height"]}
    touch = game.context.new_cdp_session(game)
    touch.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [top]})
    eventually(lambda: shape_at(game)[1] < y - 10)
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    expect(pad.locator(".on")).to_have_count(0)

    button(game, "Stop").click()
    eventually(lambda: simulator.engine.stats()["memory_rollouts_bytes"] == 0)


def test_play_and_stop_pressed_twice_act_once_and_a_blank_scene_not_at_all(game):
    sockets = fake_sockets(game)
    for press_twice in REPEATS:
        for pressed, then in (("Play", "Stop"), ("Stop", "Play")):
            press_twice(button(game, pressed), expect(button(game, then)).to_be_visible)
            assert button(game, then).is_visible()
    game.get_by_label("Scene").fill(" ")
    button(game, "Play").click()
    expect(alert(game)).to_have_text("The scene is blank. Describe one.")
    assert len(sockets) == len(REPEATS)


def test_a_silent_socket_is_reported_and_an_idle_ending_is_no_error(game):
    game.clock.install()
    sockets = fake_sockets(game)
    button(game, "Play").click()
    until(game, lambda: sockets)[0].send(msgpack.packb({"type": "error", "content": "No action came for 60 s."}))
    expect(game.get_by_text("The session ended after 60 s without a move")).to_be_in_viewport()
    expect(alert(game)).to_have_count(0)

    button(game, "Play").click()
    game.clock.fast_forward(5000)
    expect(game.get_by_text("Waiting for the server, which has sent nothing for")).to_be_in_viewport()
    expect(button(game, "Stop")).to_be_visible()  # The model may only be slow.
    game.route("**/v1/videos?*", lambda route: route.abort())
    poll_now(game)
    expect(alert(game)).to_have_text("The connection to the server was lost. Press Play to start again.")
    expect(button(game, "Play")).to_be_visible()


def test_the_world_and_its_pad_fit_small_screens_together(game):
    fake_sockets(game)
    own = game.viewport_size
    if not is_phone(game):
        expect(button(game, "Generate")).to_be_in_viewport(ratio=1)
    parts = (game.get_by_role("img", name="The world"), game.get_by_role("group", name="Direction pad"))
    for width, height in (own.values(), (320, 480), (360, 560), (568, 280), (667, 330), (844, 340), (768, 950)):
        game.set_viewport_size({"width": width, "height": height})
        game.evaluate("scrollTo(0, 0)")
        button(game, "Play").click()
        for part in (*parts, button(game, "Stop")):
            expect(part, f"{width}x{height}").to_be_in_viewport(ratio=0.99)
        assert_sound(game)
        button(game, "Stop").click()

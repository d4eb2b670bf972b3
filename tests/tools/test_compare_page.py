"""The report of `cosmos3 compare`, in a real browser."""

from helpers import SMALL_FLAGS

from tests.serve.browsing import expect
from tests.serve.conftest import SCREENS, browser  # noqa: F401
from tests.tools.test_compare import HOSTILE

TIMES = "[...document.querySelectorAll('#sample-0 video')].map(video => video.currentTime)"
BRIGHTNESS = "Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0])"


def test_it_fits_either_screen_and_keeps_its_clips_in_step(browser, checkpoints, cli, tmp_path):  # noqa: F811
    (tmp_path / "<img src=x>.yaml").write_text("num_inference_steps: 1")
    command = ("compare", "--model", checkpoints() / "dense", "--prompt", HOSTILE, *SMALL_FLAGS[:3], "--steps=2")
    specs = ("<img src=x>.yaml", f"model={checkpoints() / 'dense'}")
    (figures,) = cli(*command, "--fps=10", "--set=num_outputs=5", "--policy", *specs, "--json").lines
    for screen in SCREENS.values():
        with browser.new_context(**screen) as context:
            (page := context.new_page()).goto((tmp_path / "compare.html").as_uri())
            expect(page.locator(".verdict")).to_contain_text(figures["verdict"]["text"])
            expect(page.locator(".prompt").first).to_have_text(HOSTILE)
            assert page.locator("img").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth") <= screen["viewport"]["width"]
            assert (page.evaluate(BRIGHTNESS) < 128) == ("color_scheme" in screen)

            (section := page.locator("#sample-0")).get_by_label("Frame").fill("3")
            assert {round(time, 2) for time in page.evaluate(TIMES)} == {0.35}
            # One clip is put behind, and yet all start their next round together.
            section.scroll_into_view_if_needed()
            section.evaluate("""section => {
                const videos = [...section.querySelectorAll("video")];
                section.querySelector("button").click();
                videos[1].currentTime = 0;
                videos[1].onseeking = () => {
                    if (videos[0].currentTime > 0.3) return;
                    videos[1].onseeking = null;
                    section.dataset.frames = videos.map(video => Math.floor(video.currentTime * 10));
                };
            }""")
            expect(section).to_have_attribute("data-frames", "0,0,0")
            assert not page.page_errors()

"""The report of `cosmos3 evaluate`, in a real browser."""

import pytest

from cosmos3 import Cosmos3Warning, evaluate
from tests.serve.browsing import expect
from tests.serve.conftest import SCREENS, browser  # noqa: F401
from tests.tools.test_compare import HOSTILE
from tests.tools.test_evaluate import rightwards, scenes


def test_it_fits_either_screen_and_plays_the_failures(browser, load, tmp_path):  # noqa: F811
    def broken(observation):
        raise ValueError(HOSTILE)

    given = [scenes(1)[0] | {"prompt": HOSTILE}, scenes(2)[1]]
    settings = dict(model=load("tiny-sim"), success=lambda observation: observation["scene"] == "s1")
    with pytest.warns(Cosmos3Warning):
        evaluate({HOSTILE: rightwards, "broken": broken}, given, tmp_path, max_episode_steps=1, **settings)
    for screen in SCREENS.values():
        with browser.new_context(**screen) as context:
            (page := context.new_page()).goto((tmp_path / "evaluation.html").as_uri())
            expect(page.locator(".rates tbody tr").first).to_contain_text(f"{HOSTILE} 50% 1 of 2")
            expect(page.locator(".verdict")).to_contain_text(f"ValueError: {HOSTILE}")
            expect(page.locator("figure .prompt")).to_have_text(HOSTILE)
            expect(page.locator("video")).to_have_js_property("videoWidth", 64)
            assert page.locator("img, script").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth") <= screen["viewport"]["width"]

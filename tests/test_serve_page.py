"""The page, in a real browser."""

import shutil

import pytest
from engine_rig import png, serving

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on the PATH")
def test_the_page_plays_a_clip_and_shows_errors_as_text(checkpoints, tmp_path):
    with serving(checkpoints() / "fp8", tmp_path, api_key="sesame") as server, playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        page = browser.new_page(http_credentials={"username": "", "password": "sesame"})
        playwright.expect.set_options(timeout=120_000)
        page.set_default_timeout(120_000)
        page.goto(server.url)
        playwright.expect(page.get_by_label("First steps")).to_have_value("3")
        for label, value in {"Size": "48x32", "Seed": "5", "First steps": "1", "Last steps": "2"}.items():
            page.get_by_label(label).fill(value)
        page.get_by_label("Steps", exact=True).fill("4")
        page.get_by_label("First frame").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": png()})
        page.get_by_role("button", name="Generate").click()
        playwright.expect(page.get_by_role("status")).to_have_text("Seed 5: 1 × W8A16, 1 × W8A8, 2 × W8A16")  # noqa: RUF001
        playwright.expect(page.locator("video")).to_have_js_property("videoWidth", 48)
        playwright.expect(page.locator("video")).not_to_have_js_property("currentTime", 0)
        assert len(list(tmp_path.glob("*/input_reference.png"))) == 1

        page.get_by_label("Steps", exact=True).fill("200")
        page.get_by_label("Size").fill("128x128")
        page.get_by_role("button", name="Generate").click()
        playwright.expect(page.get_by_role("status")).to_contain_text("Generating")
        page.get_by_role("button", name="Cancel").click()
        playwright.expect(page.get_by_role("status")).to_have_text("Cancelled")

        page.get_by_label("Size").evaluate("input => input.removeAttribute('pattern')")
        page.get_by_label("Size").fill("<b>big</b>")
        page.get_by_role("button", name="Generate").click()
        playwright.expect(page.get_by_role("alert")).to_contain_text("size is '<b>big</b>'")
        browser.close()

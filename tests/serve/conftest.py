"""Chromium, for the tests of the pages."""

import shutil

import pytest

PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")  # The first is the lightest.
CHROMIUM = next(filter(None, map(shutil.which, PROGRAMS)), None)
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SCREENS = {
    "desktop": {"viewport": {"width": 1366, "height": 650}},
    "phone": {"viewport": {"width": 390, "height": 664}, "is_mobile": True, "has_touch": True, "color_scheme": "dark"},
}
# Clips that loop take much of a CPU, so each is paused once it has shown that it plays.
PAUSE_CLIPS = "addEventListener('timeupdate', ({ target }) => target.currentTime > 0 && target.pause(), true)"
PATIENCE_MS = 60_000  # The bound only keeps a failure from hanging.


@pytest.fixture(scope="module")
def browser():
    """It cannot outlast a module, as Playwright holds the thread's event loop."""
    playwright = pytest.importorskip("playwright.sync_api")
    if CHROMIUM is None:
        pytest.skip("Chromium is not on the PATH")
    playwright.expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture(scope="module", params=SCREENS)
def tab(request, browser):
    with browser.new_context(**SCREENS[request.param]) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.add_init_script(PAUSE_CLIPS)
        yield context.new_page()

"""What the tests of the pages share: ways to look and to wait, and ways to press a button twice."""

import itertools
import re
import time

import pytest

from tests.serve.conftest import PATIENCE_MS, SCREENS

expect = pytest.importorskip("playwright.sync_api").expect
GESTURES = itertools.count()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def alert(page):
    return page.get_by_role("alert").filter(has_text=re.compile(r"\S"))


def is_phone(page):
    return page.viewport_size == SCREENS["phone"]["viewport"]


def assert_sound(page):
    """No script has failed, and nothing is wider than the screen."""
    assert not page.page_errors()
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def until(page, condition):
    """Playwright runs routes and listeners only while it is being called."""
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while not (value := condition()):
        assert time.monotonic() < deadline
        page.wait_for_timeout(20)
    return value


def settle(page):
    """Whatever the page has sent so far has been seen by its routes when this returns."""
    page.evaluate("fetch('health').then(() => {}, () => {})")


def hold(page, pattern):
    """Requests that match wait in the list that this returns."""
    waiting = []
    page.route(re.compile(pattern), lambda route: waiting.append(route))
    return waiting


def start_of_gesture():
    """Events carry their own times. So however fast the machine is, each gesture is well apart from the last."""
    return time.time() + next(GESTURES)


def double_click(control, between):
    """A double tap on the phone. `between` waits until the first click has had its effect, the worst case."""
    page = control.page
    control.hover()  # It scrolls, and waits until nothing covers the control.
    box = control.bounding_box()
    devtools = page.context.new_cdp_session(page)
    start = start_of_gesture()
    point = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}

    def click(count):
        when = {"timestamp": start + 0.15 * (count - 1)}
        if is_phone(page):
            devtools.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [point], **when})
            devtools.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": [], **when})
            return
        for kind in ("mousePressed", "mouseReleased"):
            devtools.send("Input.dispatchMouseEvent", {"type": kind, "button": "left", "clickCount": count, **point})

    click(1)
    between()
    page.evaluate("() => { window.released = new Promise(resolve => addEventListener('mouseup', () => resolve())) }")
    click(2)
    page.evaluate("released")  # A tap's click comes a little after its touch.
    devtools.detach()


def repeat_enter(control, between, is_held):
    page = control.page
    control.focus()
    devtools = page.context.new_cdp_session(page)
    start = start_of_gesture()
    enter = {"key": "Enter", "code": "Enter", "windowsVirtualKeyCode": 13}

    def send(kind, seconds, **more):
        devtools.send("Input.dispatchKeyEvent", {"type": kind, "timestamp": start + seconds, **enter, **more})

    send("keyDown", 0, text="\r")
    if not is_held:
        send("keyUp", 0)
    between()
    send("keyDown", 0.6 if is_held else 0.15, text="\r", autoRepeat=is_held)
    send("keyUp", 0.6 if is_held else 0.15)
    devtools.detach()


def hold_enter(control, between):
    repeat_enter(control, between, is_held=True)


def enter_twice(control, between):
    repeat_enter(control, between, is_held=False)


REPEATS = (double_click, hold_enter, enter_twice)

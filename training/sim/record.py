"""Write docs/live.gif: the server's page in Chromium, while keys steer tiny-sim. It needs the extra `dev`."""

import io
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import Page, sync_playwright

GIF = Path(__file__).parents[2] / "docs" / "live.gif"
TICK_MS, TICKS_PER_PICTURE = 42, 2
# Each scene's keys, and for how many frames they are held.
SCENES = {
    "A red ball.": [("Left", 8), ("Up", 8), ("Right", 16), ("Down", 16), ("Left Up", 8), ("", 8)],
    "A cyan triangle.": [("Right Up", 8), ("Left", 16), ("Right Down", 16), ("Left", 12), ("", 8)],
}
# The page's clock is stepped by hand and waits for the server, so a busy machine gives the same recording.
COUNT_ROWS = """
    const send = WebSocket.prototype.send;
    WebSocket.prototype.send = function (message) {
        if (this.rows === undefined) {
            Object.assign(window.socket = this, { rows: -1, messages: 0 });
            this.addEventListener("message", () => this.messages++);
        }
        this.rows++;
        send.call(this, message);
    };
"""
HAS_CAUGHT_UP = "window.socket?.readyState === 1 && socket.messages === 1 + 2 * Math.floor(socket.rows / 4)"


def play(page: Page, scene: str, moves: list[tuple[str, int]]) -> list[Image.Image]:
    pictures, panel = [], page.locator("#play")
    page.get_by_label("Scene").fill(scene)
    page.get_by_role("button", name="Play").click()
    for keys, frames in moves:
        for key in keys.split():
            page.keyboard.down(f"Arrow{key}")
        for tick in range(frames):
            while not page.evaluate(HAS_CAUGHT_UP):
                page.wait_for_timeout(20)
            page.clock.run_for(TICK_MS)
            if tick % TICKS_PER_PICTURE == 0:
                pictures.append(Image.open(io.BytesIO(page.screenshot(clip=panel.bounding_box()))).convert("RGB"))
        for key in keys.split():
            page.keyboard.up(f"Arrow{key}")
    page.get_by_role("button", name="Stop").click()
    return pictures


def record(url: str) -> list[Image.Image]:
    with sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": 800, "height": 420}, color_scheme="dark")
        page.clock.install(time=0)
        page.add_init_script(COUNT_ROWS)
        page.add_init_script("Math.random = () => 0")  # The page draws its seed.
        page.goto(url)
        page.clock.pause_at(600)
        return [picture for scene, moves in SCENES.items() for picture in play(page, scene, moves)]


def main() -> None:
    with tempfile.TemporaryDirectory() as jobs:
        command = [sys.executable, "-m", "cosmos3", "serve", "--model", "tiny-sim", "--port", "0", "--jobs-dir", jobs]
        with subprocess.Popen([*command, "--no-guardrails"], stderr=subprocess.PIPE, text=True) as server:
            try:
                pictures = record(next(url for line in server.stderr or () for url in re.findall(r"http://\S+", line)))
            finally:
                server.terminate()
    # One palette and no dithering, so that what stays the same from picture to picture costs nothing.
    sheet = Image.new("RGB", (pictures[0].width, 2 * pictures[0].height))
    sheet.paste(pictures[4])
    sheet.paste(pictures[-8], (0, pictures[0].height))
    palette = sheet.quantize(64, Image.Quantize.MAXCOVERAGE, kmeans=2)
    first, *rest = (picture.quantize(palette=palette, dither=Image.Dither.NONE) for picture in pictures)
    first.save(GIF, save_all=True, append_images=rest, duration=TICK_MS * TICKS_PER_PICTURE, loop=0)
    print(f"{GIF}: {len(pictures)} pictures, {GIF.stat().st_size // 1000} kB")


if __name__ == "__main__":
    main()

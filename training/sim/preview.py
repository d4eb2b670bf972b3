"""Write docs/tiny-sim.gif: the model steered by arrow keys, beside the simulator given the same keys."""

from pathlib import Path

import torch
from PIL import Image, ImageDraw

from cosmos3 import Cosmos3Pipeline
from training import scenes
from training.evaluate import to_image
from training.sim.episodes import CENTRE
from training.sim.evaluate import as_video, begin

GIF = Path(__file__).parents[2] / "docs" / "tiny-sim.gif"
LOOK, SIDE, BAR = ("orange", "ball"), 160, 20
# (x, y, for how many frames)
KEYS = ((1, 0, 8), (0, -1, 4), (-1, 0, 8), (0, 0, 4), (0, 1, 10), (1, -1, 6), (0, 0, 4), (-1, -1, 7), (1, 1, 5))


def picture(made: torch.Tensor, true: torch.Tensor, action: list[float]) -> Image.Image:
    canvas = Image.new("RGB", (2 * SIDE + 80, SIDE + BAR), "white")
    draw = ImageDraw.Draw(canvas)
    for left, frame, title in ((80, made, "tiny-sim"), (80 + SIDE, true, "the simulator")):
        canvas.paste(to_image(frame).resize((SIDE - 2, SIDE), Image.Resampling.BILINEAR), (left + 2, BAR))
        draw.text((left + SIDE / 2, BAR / 2), title, "black", anchor="mm", font_size=13)
    for x, y, turn in ((0, -1, 0), (-1, 0, 90), (0, 1, 180), (1, 0, 270)):
        is_held = x * action[0] + y * action[1] > 0
        place = (40 + 20 * x, BAR + SIDE / 2 + 20 * y)
        draw.regular_polygon((place, 12), 3, turn, scenes.COLOURS[LOOK[0]] if is_held else "lightgray")
    return canvas


def main() -> None:
    actions = torch.tensor([[float(x), float(y)] for x, y, frames in KEYS for _ in range(frames)])
    pipe = Cosmos3Pipeline.from_pretrained("tiny-sim", enable_safety_checker=False)
    made = as_video(begin(pipe, LOOK, CENTRE, seed=0).step(actions))
    true = scenes.render(scenes.Scene(*LOOK, scenes.push(CENTRE, actions)[1:]))
    first, *rest = (picture(*frame).quantize(32) for frame in zip(made, true, actions.tolist(), strict=True))
    first.save(GIF, save_all=True, append_images=rest, duration=1000 / scenes.FPS, loop=0)


if __name__ == "__main__":
    main()

"""Write docs/tiny-world.gif: clips generated from unseen prompts, side by side at twice their size."""

from pathlib import Path

import torch
import torch.nn.functional as F

from training.checkpoint import CHECKPOINT
from training.evaluate import load, to_image
from training.scenes import FPS

GIF = Path(__file__).parent.parent / "docs" / "tiny-world.gif"
PROMPTS = (
    "A red ball falls.",
    "A yellow box slides left.",
    "A green square bounces.",
    "A purple ball rises.",
    "A blue triangle moves right.",
)


def main() -> None:
    generate = load(CHECKPOINT)
    clips = [F.pad(generate(prompt, seed=0).video, (1, 1), value=1.0) for prompt in PROMPTS]
    strip = F.interpolate(torch.cat(clips, dim=-1)[..., 1:-1], scale_factor=2, mode="bilinear")
    first, *rest = (to_image(frame) for frame in strip)
    first.save(GIF, save_all=True, append_images=rest, duration=1000 / FPS, loop=0)


if __name__ == "__main__":
    main()

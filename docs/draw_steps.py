"""Write docs/steps.svg: the steps of one tiny-world clip, how each ran, and the error of running it natively.

python -m docs.draw_steps
"""

from collections.abc import Iterator
from pathlib import Path

from cosmos3 import Cosmos3Pipeline
from cosmos3.engine.local import InlineEngine
from cosmos3.pipelines.resolve import resolve
from cosmos3.pipelines.skipping import SKIPPED
from cosmos3.request.sources import parse_source
from cosmos3.tools.sensitivity import step_errors

PICTURE = Path(__file__).parent / "steps.svg"
FIELDS = {"prompt": "A red ball bounces.", "seed": 0, "guidance_scale": 6.0, "flow_shift": 10.0}
BUDGET = 0.6
# Each label of a trace, with its colour and what it means.
KINDS = {
    "W8A16": ("#2f6fd0", "16-bit activations: closer"),
    "W8A8": ("#e8801a", "8-bit activations: fast"),
    SKIPPED: ("#c4c9d1", "skipped, and predicted from earlier steps"),
}
LEFT, CELL, BASE, TALLEST = 56, 22, 170, 110  # In pixels.


def text(x: float, y: float, words: str, anchor: str = "start", weight: str = "normal") -> str:
    return f'<text x="{x}" y="{y:.0f}" text-anchor="{anchor}" font-weight="{weight}">{words}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y:.1f}" width="{width}" height="{height:.1f}" rx="2" fill="{colour}"/>'


def shapes(trace: list[str], errors: list[float]) -> Iterator[str]:
    top = max(errors)
    yield text(LEFT, 26, "The error that each step would have with 8-bit activations", weight="bold")
    for percent in range(0, int(100 * top) + 1, 5):
        y = BASE - TALLEST * percent / 100 / top
        yield box(LEFT, y, CELL * len(trace), 0.5, "#c4c9d1")
        yield text(LEFT - 8, y + 4, f"{percent}%", "end")
    for step, (label, error) in enumerate(zip(trace, errors, strict=True)):
        height = TALLEST * error / top
        yield box(LEFT + step * CELL + 5, BASE - height, CELL - 10, height, "#57606a")
        yield box(LEFT + step * CELL + 1, BASE + 44, CELL - 2, 26, KINDS[label][0])
    yield text(LEFT, BASE + 34, f"How each of the {len(trace)} steps ran, from noise to the clip", weight="bold")
    for x, (colour, meaning) in zip((0, 220, 430), KINDS.values(), strict=True):
        yield box(LEFT + x + 1, BASE + 84, 14, 14, colour)
        yield text(LEFT + x + 22, BASE + 96, meaning)


def main() -> None:
    pipe = Cosmos3Pipeline.from_pretrained("tiny-world", revision="fp8", enable_safety_checker=False)
    assert isinstance(pipe.engine, InlineEngine)
    [clip] = pipe.generate(**FIELDS, output="latents", pass_budget=BUDGET).result()  # type: ignore[arg-type]
    request = resolve(parse_source(FIELDS, "the picture"), "python", pipe.engine.checkpoint.profile)
    errors = step_errors(pipe.engine.model, request)["by_step"]["paired"]
    width, height = LEFT + CELL * len(errors) + 24, BASE + 116
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="14" fill="#24292f">',
        box(0, 0, width, height, "#fff"),
        *shapes(clip.precision_trace, errors),
        "</svg>",
    ]
    PICTURE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()

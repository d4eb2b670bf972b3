"""The exact text that the model reads. Its sentences are those it was trained on, so they cannot be reworded."""

import json
from typing import Any, NamedTuple

from cosmos3.request.schema import Request
from cosmos3.request.sizes import nearest_aspect_ratio

SYSTEM = "You are a helpful assistant who will generate {medium}s from a give prompt."
DURATION = "The video is {duration:.1f} seconds long and is of {fps:.0f} FPS."
RESOLUTION = "This {medium} is of {{height}}x{{width}} resolution."
FRAMING = {
    "ego_view": "This video is captured from a first-person perspective looking at the scene.",
    "third_person_view": (
        "This video is captured from a third-person perspective looking towards the agent from the front."
    ),
    "wrist_view": "This video is captured from a wrist-mounted camera.",
    "concat_view": "This video contains concatenated views from multiple camera perspectives.",
}


class Texts(NamedTuple):
    positive: str
    negative: str
    system: str | None


def scene_texts(request: Request) -> Texts:
    """The prompts with the clip's duration and size added."""
    as_object = _json_object(request.prompt) if request.prompt_format == "framework" else None
    positive = _with_sentences(request.prompt, request) if as_object is None else _with_keys(as_object, request)
    negative = request.negative_prompt
    if request.negative_metadata_mode != "none":
        negative = _with_sentences(negative, request, inverse=request.negative_metadata_mode == "inverse")
    return Texts(positive, negative, _system_prompt(request))


def action_texts(request: Request, canvas: tuple[int, int]) -> Texts:
    """Action modes were trained on a JSON caption."""
    seconds, task = request.num_frames / request.fps, request.prompt.strip()
    task += "." if task and task[-1] not in ".!?" else ""
    caption = {
        "cinematography": {"framing": FRAMING[request.view_point or "ego_view"]},
        "actions": [{"time": f"0:00-{round(seconds) // 60}:{round(seconds) % 60:02d}", "description": task}],
        "duration": f"{int(seconds)}s",
        "fps": float(request.fps),
        "resolution": {"H": canvas[0], "W": canvas[1]},
        "aspect_ratio": nearest_aspect_ratio(*canvas),
    }
    return Texts(json.dumps(caption), request.negative_prompt, _system_prompt(request))


def _medium(request: Request) -> str:
    return "image" if request.num_frames == 1 else "video"


def _system_prompt(request: Request) -> str | None:
    return SYSTEM.format(medium=_medium(request)) if request.use_system_prompt else None


def _with_sentences(text: str, request: Request, inverse: bool = False) -> str:
    duration, resolution = DURATION, RESOLUTION.format(medium=_medium(request))
    if inverse:
        duration = request.inverse_duration_template or duration.replace(" is ", " is not ")
        resolution = request.inverse_resolution_template or resolution.replace(" is ", " is not ")
    else:
        duration, resolution = request.duration_template or duration, request.resolution_template or resolution
    sentences = []
    if request.add_duration_template and request.num_frames > 1:
        sentences.append(duration.format(duration=request.num_frames / request.fps, fps=request.fps))
    if request.add_resolution_template:
        sentences.append(resolution.format(height=request.height, width=request.width))
    text = text.strip() if request.prompt_format == "framework" else text
    for sentence in sentences:
        text = f"{text.rstrip('.')}. {sentence}" if text.rstrip(".") else sentence
    return text


def _json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _with_keys(prompt: dict[str, Any], request: Request) -> str:
    if request.num_frames == 1:
        prompt = {key: value for key, value in prompt.items() if key not in ("duration", "fps")}
    elif request.add_duration_template:
        prompt |= {"duration": f"{int(request.num_frames / request.fps)}s", "fps": float(request.fps)}
    if request.add_resolution_template:
        prompt |= {"resolution": {"H": request.height, "W": request.width}, "aspect_ratio": request.aspect_ratio}
    return json.dumps(prompt)

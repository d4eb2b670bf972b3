"""The exact text that the model reads. Its sentences are those it was trained on, so they cannot be reworded."""

import json
import math
from typing import Any, NamedTuple

from cosmos3.request.documents import json_object
from cosmos3.request.schema import Request
from cosmos3.request.sizes import PORTRAIT_CANVAS, SIZES, nearest_aspect_ratio

SYSTEM = "You are a helpful assistant who will generate {medium}s from a give prompt."
EDIT_SYSTEM = "You are a helpful assistant who will edit images based on the user's instructions."
TRANSFER_SYSTEM = (
    "You are a helpful assistant that generates images or videos following the user's instructions and control "
    "signals (edge maps, blur, depth, or segmentation)."
)
EMPHASIS = (
    " Follow the {hints} control video precisely: shape, contour, silhouette, position, and motion of every visible "
    "structure must align with the {hints} signal at every frame."
)
DURATION = "The video is {duration:.1f} seconds long and is of {fps:.0f} FPS."
RESOLUTION = "This {medium} is of {{height}}x{{width}} resolution."
FRAMING = {
    "ego_view": "This video is captured from a first-person perspective looking at the scene.",
    "third_person_view": (
        "This video is captured from a third-person perspective looking towards the agent from the front."
    ),
    "wrist_view": "This video is captured from a wrist-mounted camera.",
    "concat_view": "This video contains concatenated views from multiple camera perspectives.",
    "top_down_2d_view": "This video is captured from a top-down view of a flat 2D scene.",
    "video_game_view": "This video is captured from an in-game camera perspective in a virtual environment.",
}


class Texts(NamedTuple):
    positive: str
    negative: str
    system: str | None


def scene_texts(request: Request) -> Texts:
    """The prompts with the clip's duration and size added."""
    as_object = None if request.prompt_format == "diffusers" else json_object(request.prompt)
    positive = _with_sentences(request.prompt, request) if as_object is None else _with_keys(as_object, request)
    negative = request.negative_prompt
    if request.negative_metadata_mode != "none":
        negative = _with_sentences(negative, request, inverse=request.negative_metadata_mode == "inverse")
        negative = negative.lstrip(".").strip() if request.prompt_format == "framework" else negative
    return Texts(positive, negative, _system_prompt(request))


def transfer_texts(request: Request) -> Texts:
    """They describe one chunk, and serve for all. A causal model's describe the whole clip."""
    num_frames = request.chunk_frames if request.latent_chunk_size is None else request.num_frames
    fps = max(round(request.fps), 1)
    shape = {} if request.latent_chunk_size is None else {"aspect_ratio": _exact_aspect_ratio(request.size)}
    texts = scene_texts(request.model_copy(update={"num_frames": num_frames, "fps": fps, **shape}))
    if not request.emphasize_control_in_prompt:
        return texts
    return texts._replace(positive=texts.positive.rstrip() + EMPHASIS.format(hints=", ".join(request.hints)))


def action_texts(request: Request, canvas: tuple[int, int]) -> Texts:
    """Action modes were trained on a caption that says where the camera is. The framework gives none to no task."""
    if request.prompt_format == "vllm-omni" and (caption := json_object(request.prompt)) is not None:
        shape = {"height": canvas[0], "width": canvas[1], "aspect_ratio": _aspect_ratio(canvas)}
        positive = _with_keys(caption, request.model_copy(update=shape))
        return Texts(positive, request.negative_prompt, _system_prompt(request))
    framing = " ".join(filter(None, (FRAMING[request.view_point or "ego_view"], request.view_description)))
    write = _json_caption if request.action_caption == "json" else _text_caption
    is_bare = request.prompt_format != "diffusers" and not request.prompt.strip()
    return Texts("" if is_bare else write(request, framing, canvas), request.negative_prompt, _system_prompt(request))


def causal_texts(request: Request, canvas: tuple[int, int]) -> Texts:
    """Older causal checkpoints were trained on a caption, which does not say how long the clip is."""
    if request.action_caption == "text":
        return Texts(request.prompt, "", None)
    if not (task := request.prompt.strip()):
        return Texts("", "", None)
    if (caption := json_object(task)) is None:
        actions = [{"description": task if task[-1] in ".!?" else f"{task}."}]
        caption = {"cinematography": {"framing": FRAMING[request.view_point or "ego_view"]}, "actions": actions}
    caption.setdefault("resolution", {"H": canvas[0], "W": canvas[1]})
    caption.setdefault("aspect_ratio", _exact_aspect_ratio(canvas))
    return Texts(json.dumps(caption), "", None)


def _text_caption(request: Request, framing: str, canvas: tuple[int, int]) -> str:
    duration = DURATION.format(duration=int(request.num_frames / request.fps), fps=request.fps)
    resolution = RESOLUTION.format(medium="video").format(height=canvas[0], width=canvas[1])
    return " ".join(f"{part.rstrip().removesuffix('.')}." for part in (request.prompt, framing, duration, resolution))


def _json_caption(request: Request, framing: str, canvas: tuple[int, int]) -> str:
    seconds, task = request.num_frames / request.fps, request.prompt.strip()
    task += "." if task and task[-1] not in ".!?" else ""
    caption = {
        "cinematography": {"framing": framing},
        "actions": [{"time": f"0:00-{round(seconds) // 60}:{round(seconds) % 60:02d}", "description": task}],
        "duration": f"{int(seconds)}s",
        "fps": float(request.fps),
        "resolution": {"H": canvas[0], "W": canvas[1]},
        "aspect_ratio": _aspect_ratio(canvas),
    }
    return json.dumps(caption)


def _aspect_ratio(canvas: tuple[int, int]) -> str:
    return "2,3" if canvas == PORTRAIT_CANVAS else nearest_aspect_ratio(*canvas)


def _exact_aspect_ratio(canvas: tuple[int, int]) -> str:
    """A trained canvas keeps its name, though 832x480 is not quite 16:9."""
    (height, width), unit = canvas, math.gcd(*canvas)
    is_trained = any(canvas in sizes.values() for sizes in SIZES.values())
    return _aspect_ratio(canvas) if is_trained else f"{width // unit},{height // unit}"


def _medium(request: Request) -> str:
    return "image" if request.num_frames == 1 else "video"


def _system_prompt(request: Request) -> str | None:
    if not request.use_system_prompt:
        return None
    if request.hints:
        return TRANSFER_SYSTEM
    return EDIT_SYSTEM if request.mode == "image2image" else SYSTEM.format(medium=_medium(request))


def _with_sentences(text: str, request: Request, inverse: bool = False) -> str:
    as_framework = request.prompt_format == "framework"
    as_video = as_framework and inverse  # The framework words an image's negated sentences as a video's.
    duration, resolution = DURATION, RESOLUTION.format(medium="video" if as_video else _medium(request))
    if inverse:
        duration = request.inverse_duration_template or duration.replace(" is ", " is not ")
        resolution = request.inverse_resolution_template or resolution.replace(" is ", " is not ")
    else:
        duration, resolution = request.duration_template or duration, request.resolution_template or resolution
    sentences = []
    if request.add_duration_template and (request.num_frames > 1 or as_video):
        sentences.append(duration.format(duration=request.num_frames / request.fps, fps=request.fps))
    if request.add_resolution_template:
        sentences.append(resolution.format(height=request.height, width=request.width))
    text = text if request.prompt_format == "diffusers" else text.strip()
    for sentence in sentences:
        text = f"{text.rstrip('.')}. {sentence}" if text.rstrip(".") or as_framework else sentence
    return text


def _with_keys(prompt: dict[str, Any], request: Request) -> str:
    """vLLM-Omni writes them whatever the switches say, but adds an aspect ratio only in transfer."""
    always = request.prompt_format == "vllm-omni"
    if request.num_frames == 1:
        prompt = {key: value for key, value in prompt.items() if key not in ("duration", "fps")}
    elif always or request.add_duration_template:
        prompt |= {"duration": f"{int(request.num_frames / request.fps)}s", "fps": float(request.fps)}
    if always or request.add_resolution_template:
        prompt |= {"resolution": {"H": request.height, "W": request.width}}
        if request.aspect_ratio and (not always or request.hints or "aspect_ratio" in prompt):
            prompt["aspect_ratio"] = request.aspect_ratio
    return json.dumps(prompt)

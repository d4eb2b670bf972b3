"""The exact text that the model reads. Its sentences are those it was trained on, so they cannot be reworded."""

import json
import math
from typing import Any, NamedTuple

from cosmos3.request.documents import json_object
from cosmos3.request.schema import ActionPart, PromptPart, Request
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
TEMPLATES = ("duration_template", "resolution_template")  # The fields that reword those two.
INVERSE_TEMPLATES = ("inverse_duration_template", "inverse_resolution_template")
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


class Shot(NamedTuple):
    """What a caption says of the frames."""

    num_frames: int
    fps: float
    height: int | None
    width: int | None
    aspect_ratio: str | None
    is_transfer: bool = False

    @classmethod
    def of_chunk(cls, request: Request) -> "Shot":
        return cls(request.chunk_frames, request.fps, request.height, request.width, request.aspect_ratio)

    @property
    def seconds(self) -> float:
        return self.num_frames / self.fps

    @property
    def medium(self) -> str:
        return "image" if self.num_frames == 1 else "video"


def scene_texts(request: Request, chunk: int = 0) -> Texts:
    shot = Shot.of_chunk(request)
    system = EDIT_SYSTEM if request.mode == "image2image" else SYSTEM.format(medium=shot.medium)
    return _described(request.prompting, chunk, shot, system)


def transfer_texts(request: Request, as_one_clip: bool = False) -> Texts:
    """They serve every chunk, and describe one, or else the whole clip."""
    shot = Shot.of_chunk(request)._replace(fps=max(round(request.fps), 1), is_transfer=True)
    if as_one_clip:
        shot = shot._replace(num_frames=request.num_frames, aspect_ratio=_exact_aspect_ratio(request.size))
    texts = _described(request.prompting, 0, shot, TRANSFER_SYSTEM)
    if not request.emphasize_control_in_prompt:
        return texts
    return texts._replace(positive=texts.positive.rstrip() + EMPHASIS.format(hints=", ".join(request.hints)))


def action_texts(request: Request, canvas: tuple[int, int], chunk: int = 0) -> Texts:
    """Action modes were trained on a caption that says where the camera is."""
    prompting = request.prompting
    task = prompting.prompt_of(chunk)
    shot = Shot(request.chunk_frames, request.fps, *canvas, _aspect_ratio(canvas))
    if prompting.prompt_format == "vllm-omni" and (caption := json_object(task)) is not None:
        positive = _with_keys(caption, prompting, shot)
    elif prompting.prompt_format != "diffusers" and not task.strip():  # The framework gives no caption to no task.
        positive = ""
    else:
        framing = " ".join(filter(None, (FRAMING[request.view_point or "ego_view"], request.view_description)))
        if request.action_caption == "json":
            positive = _json_caption(task, framing, shot, request.idle_frames)
        else:
            positive = _text_caption(task, framing, shot)
    system = SYSTEM.format(medium=shot.medium) if prompting.use_system_prompt else None
    return Texts(positive, prompting.negative_prompt, system)


def causal_texts(prompt: str, action: ActionPart, canvas: tuple[int, int]) -> Texts:
    """Older causal checkpoints were trained on a caption, which does not say how long the clip is."""
    task = prompt.strip()
    if action.action_caption == "text":
        return Texts(prompt, "", None)
    if not task:
        return Texts("", "", None)
    caption = json_object(task)
    if caption is None:
        framing = FRAMING[action.view_point or "ego_view"]
        caption = {"cinematography": {"framing": framing}, "actions": [{"description": _as_sentence(task)}]}
    caption.setdefault("resolution", {"H": canvas[0], "W": canvas[1]})
    caption.setdefault("aspect_ratio", _exact_aspect_ratio(canvas))
    return Texts(json.dumps(caption), "", None)


def _described(prompting: PromptPart, chunk: int, shot: Shot, system: str) -> Texts:
    """The prompts with the shot's duration and size added."""
    prompt = prompting.prompt_of(chunk)
    caption = None if prompting.prompt_format == "diffusers" else json_object(prompt)
    positive = _with_sentences(prompt, prompting, shot) if caption is None else _with_keys(caption, prompting, shot)
    negative = prompting.negative_prompt
    if prompting.negative_metadata_mode != "none":
        negative = _with_sentences(negative, prompting, shot, inverse=prompting.negative_metadata_mode == "inverse")
        if prompting.prompt_format == "framework":
            negative = negative.lstrip(".").strip()
    return Texts(positive, negative, system if prompting.use_system_prompt else None)


def _with_sentences(text: str, prompting: PromptPart, shot: Shot, inverse: bool = False) -> str:
    as_framework = prompting.prompt_format == "framework"
    medium = "video" if as_framework and inverse else shot.medium  # It words an image's negated sentences so too.
    resolution = RESOLUTION.format(medium=medium)
    if inverse:
        duration = prompting.inverse_duration_template or DURATION.replace(" is ", " is not ")
        resolution = prompting.inverse_resolution_template or resolution.replace(" is ", " is not ")
    else:
        duration = prompting.duration_template or DURATION
        resolution = prompting.resolution_template or resolution
    sentences = []
    if prompting.add_duration_template and medium == "video":
        sentences.append(duration.format(duration=shot.seconds, fps=shot.fps))
    if prompting.add_resolution_template:
        sentences.append(resolution.format(height=shot.height, width=shot.width))
    if prompting.prompt_format != "diffusers":
        text = text.strip()
    for sentence in sentences:
        text = f"{text.rstrip('.')}. {sentence}" if text.rstrip(".") or as_framework else sentence
    return text


def _with_keys(caption: dict[str, Any], prompting: PromptPart, shot: Shot) -> str:
    """vLLM-Omni writes them whatever the switches say, but adds an aspect ratio only in transfer."""
    always = prompting.prompt_format == "vllm-omni"
    if shot.num_frames == 1:
        caption = {key: value for key, value in caption.items() if key not in ("duration", "fps")}
    elif always or prompting.add_duration_template:
        caption |= {"duration": f"{int(shot.seconds)}s", "fps": float(shot.fps)}
    if always or prompting.add_resolution_template:
        caption |= {"resolution": {"H": shot.height, "W": shot.width}}
        if shot.aspect_ratio and (not always or shot.is_transfer or "aspect_ratio" in caption):
            caption["aspect_ratio"] = shot.aspect_ratio
    return json.dumps(caption)


def _text_caption(task: str, framing: str, shot: Shot) -> str:
    duration = DURATION.format(duration=int(shot.seconds), fps=shot.fps)
    resolution = RESOLUTION.format(medium="video").format(height=shot.height, width=shot.width)
    return " ".join(f"{part.rstrip().removesuffix('.')}." for part in (task, framing, duration, resolution))


def _json_caption(task: str, framing: str, shot: Shot, idle_frames: int | None) -> str:
    minutes, seconds = divmod(round(shot.seconds), 60)
    action = {"time": f"0:00-{minutes}:{seconds:02d}", "description": _as_sentence(task.strip())}
    if idle_frames is not None:
        action["idle_frame"] = f"{idle_frames} out of {shot.num_frames - 1}."
    caption = {
        "cinematography": {"framing": framing},
        "actions": [action],
        "duration": f"{int(shot.seconds)}s",
        "fps": float(shot.fps),
        "resolution": {"H": shot.height, "W": shot.width},
        "aspect_ratio": shot.aspect_ratio,
    }
    return json.dumps(caption)


def _as_sentence(task: str) -> str:
    return f"{task}." if task and task[-1] not in ".!?" else task


def _aspect_ratio(canvas: tuple[int, int]) -> str:
    return "2,3" if canvas == PORTRAIT_CANVAS else nearest_aspect_ratio(*canvas)


def _exact_aspect_ratio(canvas: tuple[int, int]) -> str:
    """A trained canvas keeps its name, though 832x480 is not quite 16:9."""
    height, width = (side // math.gcd(*canvas) for side in canvas)
    is_trained = any(canvas in sizes.values() for sizes in SIZES.values())
    return _aspect_ratio(canvas) if is_trained else f"{width},{height}"

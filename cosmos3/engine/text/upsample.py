"""With `prompt_upsampling: true`, the reasoner first rewrites a short prompt as a JSON caption like those of training.

This applies to `text2image`, `text2video` and `image2video`. The framework's `prompt_upsampler_*` fields, such as
`prompt_upsampler_temperature`, say how the caption is drawn. One that `prompt_upsampler_max_tokens` cuts off is an
error. The record keeps the original as `extra.prompt_before_upsampling`. Our captions have only the main keys of
NVIDIA's, and their effect on quality is unmeasured.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from PIL import Image

from cosmos3.engine.interface import Completion, Conversation, MediaJob, Picture, TextJob
from cosmos3.errors import GenerationError, InputError, warn
from cosmos3.request.text import UPSAMPLER_PREFIX, UPSAMPLING, Sampling, parse_sampling

# The framework's defaults. Its 20,000 tokens are a bound, so they give way to a smaller cache.
DEFAULTS = {
    "default_max_tokens": 20_000,
    "temperature": 0.7,
    "top_p": 0.8,
    "top_k": 20,
    "presence_penalty": 1.5,
    "seed": 3407,
}
INSTRUCTION = (
    "Expand the idea below into a caption for {medium}, as JSON with the keys {keys}. Keep all that the idea states, "
    "add plausible detail that a camera would see, and leave a value empty if it does not apply.\n\nIdea: {prompt}"
)
MAX_CHARACTERS, MAX_ITEMS = 400, 4  # Of each text and list, so that a caption always ends.


class CaptionCutOff(InputError, GenerationError):
    """The run could not finish, but for a limit that the user set. So over HTTP it is a 400."""


def take_upsampling(fields: dict[str, Any], source: str) -> Sampling | None:
    """Remove the upsampler's fields from `fields`, and return how it samples if it is on."""
    given = {
        key.removeprefix(UPSAMPLER_PREFIX): fields.pop(key)
        for key in list(fields)
        if str(key).startswith(UPSAMPLER_PREFIX)
    }
    given = {name: value for name, value in given.items() if value is not None}
    if breaking := given.keys() & {"stop", "echo", "json_schema"}:
        raise InputError(f"{source}: {UPSAMPLER_PREFIX}{min(breaking)} would break the caption's JSON. Remove it.")
    sampling = parse_sampling(DEFAULTS | given, source, {name: UPSAMPLER_PREFIX + name for name in given})
    is_on = fields.pop(UPSAMPLING, None)
    if is_on not in (None, True, False):
        raise InputError(f"{source}: {UPSAMPLING} is {is_on!r:.80}, but must be true or false.")
    if given and not is_on:
        warn(f"{source}: {UPSAMPLER_PREFIX}{min(given)} has no effect without {UPSAMPLING}.")
    return sampling if is_on else None


def caption_job(job: MediaJob, sampling: Sampling) -> TextJob | None:
    """What to ask the reasoner, or None if the prompt is to stay as it is."""
    request = job.request
    if request.mode not in ("text2image", "text2video", "image2video"):
        warn(f"{request.name}: {UPSAMPLING} has no effect in {request.mode}.")
        return None
    if request.chunk_prompts:
        warn(f"{request.name}: {UPSAMPLING} has no effect beside chunk_prompts.")
        return None
    if request.prompt.lstrip().startswith(("{", "```")):
        warn(f"{request.name}: {UPSAMPLING} has no effect on a prompt that is JSON already.")
        return None
    moves = request.num_frames > 1
    first = [frame for frame in job.inputs.frames or () if isinstance(frame, Image.Image)][:1]
    medium = f"a video of {request.chunk_frames / request.fps:.1f} seconds" if moves else "an image"
    medium += " that starts with this frame" if first else ""
    schema = caption_schema(moves)
    text = INSTRUCTION.format(medium=medium, keys=", ".join(schema["properties"]), prompt=request.prompt)
    content = [Picture(first, max_pixels=request.size[0] * request.size[1]), text] if first else [text]
    conversation = Conversation([{"role": "user", "content": content}])
    return TextJob(conversation, sampling.model_copy(update={"json_schema": schema}), timeout=job.timeout)


def with_caption(job: MediaJob, completion: Completion) -> MediaJob:
    if completion.finish_reason == "length":
        raise CaptionCutOff(
            f"{job.request.name}: the caption was cut off after {len(completion.tokens)} tokens. "
            f"Raise {UPSAMPLER_PREFIX}max_tokens, or the size of the cache."
        )
    extra = job.request.extra | {"prompt_before_upsampling": job.request.prompt}
    prompt = json.dumps(json.loads(completion.text), ensure_ascii=False)
    return replace(job, request=job.request.model_copy(update={"prompt": prompt, "extra": extra}))


def caption_schema(moves: bool) -> dict[str, Any]:
    """The main keys of NVIDIA's captions. The loop adds those for size and duration."""
    text = {"type": "string", "maxLength": MAX_CHARACTERS}

    def record(properties: Mapping[str, Any]) -> dict[str, Any]:
        return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}

    def texts(*names: str) -> dict[str, Any]:
        return record(dict.fromkeys(names, text))

    def some(item: dict[str, Any]) -> dict[str, Any]:
        return {"type": "array", "items": item, "minItems": 1, "maxItems": MAX_ITEMS}

    scene = {
        "subjects": some(texts("description", "location", "action" if moves else "pose")),
        "background_setting": text,
        "lighting": texts("conditions", "direction"),
        "cinematography": texts(*["camera_motion"] * moves, "framing", "camera_angle"),
        "style_medium": text,
    }
    if moves:
        return record(scene | {"actions": some(texts("time", "description")), "temporal_caption": text})
    return record({"comprehensive_t2i_caption": text} | scene)

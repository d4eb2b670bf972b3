"""From OpenAI's messages to a `Conversation`, with its pictures read."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from cosmos3.engine.interface import Conversation, Picture
from cosmos3.engine.text.language import THINKING, VIDEO_FPS, sample_video
from cosmos3.media.read import read_image
from cosmos3.serve.bodies import ChatBody, ImagePart, Message, TextPart, VideoPart
from cosmos3.serve.errors import ApiError, bad
from cosmos3.serve.media import temporary_uploads
from cosmos3.serve.service import parse_object
from cosmos3.serve.settings import Settings


def read_conversation(body: ChatBody, settings: Settings, warnings: list[str]) -> Conversation:
    pixels_left = settings.limits.input_pixels

    def read(part: TextPart | ImagePart | VideoPart, param: str) -> str | Picture:
        nonlocal pixels_left
        if isinstance(part, TextPart):
            return part.text
        location = part.image_url if isinstance(part, ImagePart) else part.video_url
        with temporary_uploads(settings) as uploads, uploads.hidden(warnings, param):
            path = uploads.folder / uploads.take(location.url, param)
            if isinstance(part, ImagePart):
                picture = Picture([read_image(str(path))])
            else:
                options = body.media_io_kwargs.video, body.mm_processor_kwargs
                fps, count = options[0].fps or options[1].fps, options[0].num_frames or options[1].num_frames
                picture = sample_video(str(path), fps or VIDEO_FPS, count, pixels_left)
        pixels_left -= sum(frame.width * frame.height for frame in picture.frames)
        if pixels_left < 0:
            raise bad(param, f"takes the pictures past the limit of {settings.limits.input_pixels:,} pixels.")
        bounds = body.mm_processor_kwargs.size
        return replace(picture, min_pixels=bounds.shortest_edge, max_pixels=bounds.longest_edge)

    turns = [_turn(message) for message in body.messages]
    for index, message in enumerate(body.messages):
        if isinstance(parts := message.content, list):
            turns[index]["content"] = [read(part, f"messages.{index}.content.{i}") for i, part in enumerate(parts)]
    tools = [] if body.tool_choice == "none" else [tool.model_dump(exclude_none=True) for tool in body.tools]
    thinking = {} if body.reasoning_effort is None else {THINKING: body.reasoning_effort != "none"}  # As in vLLM.
    return Conversation(turns, tools, thinking | body.chat_template_kwargs)


def _turn(message: Message) -> dict[str, Any]:
    turn = message.model_dump(exclude_none=True)
    turn["role"] = "system" if message.role == "developer" else message.role
    for call in turn.get("tool_calls", ()):
        with suppress(ApiError):  # Templates expect the arguments as an object.
            call["function"]["arguments"] = parse_object(call["function"]["arguments"], "arguments")
    return turn

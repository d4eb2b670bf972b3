"""The bodies of OpenAI's text routes, and the engine's jobs that they ask for."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from PIL import Image
from pydantic import BaseModel, Field, StrictInt

from cosmos3.engine.interface import Conversation, Picture, TextJob
from cosmos3.engine.text.language import THINKING, VIDEO_FPS, sample_video, shrink_photo
from cosmos3.media.read import read_image
from cosmos3.pipelines.resolve import resolve_defaults
from cosmos3.request.sources import parse_source, stack
from cosmos3.request.text import Sampling, parse_sampling
from cosmos3.serve.errors import SOURCE, ApiError, bad
from cosmos3.serve.fields import temporary_uploads
from cosmos3.serve.parsing import UnsupportedFields, neutral, parse_object, validate
from cosmos3.serve.service import Service, Settings

UNSUPPORTED = UnsupportedFields(
    harmless={"service_tier": ("auto", "default"), "verbosity": ("medium",), "stream_interval": (1,)}
    | {"prompt_cache_retention": ("in_memory", "in-memory"), "watermarking": (True, False)}
    | neutral("prompt_cache_options prediction vllm_xargs", {})
    | neutral("priority routed_experts_prompt_start", 0)
    | neutral("truncation_side"),
    essential=neutral("use_beam_search include_stop_str_in_output ignore_eos", False)
    | neutral("return_tokens_as_token_ids return_token_ids return_token_offsets", False)
    | neutral("skip_special_tokens spaces_between_special_tokens", True)
    | neutral("min_p min_tokens", 0)
    | neutral("length_penalty best_of", 1)
    | neutral("stop_token_ids bad_words logprob_token_ids", [])
    | neutral("structured_outputs kv_transfer_params ec_transfer_params repetition_detection", {})
    | neutral("truncate_prompt_tokens prompt_logprobs allowed_token_ids cache_salt thinking_token_budget"),
)
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
Deferred = Annotated[Literal[False] | None, Field(exclude=True)]
Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # Or a million wrong items would make a million errors.


class MediaUrl(BaseModel):
    url: str


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: MediaUrl


class VideoPart(BaseModel):
    type: Literal["video_url"]
    video_url: MediaUrl


class FunctionCall(BaseModel):
    name: str
    arguments: str


class ToolCall(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(BaseModel):
    """Clients send our replies back whole, so other keys are let through."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[Annotated[TextPart | ImagePart | VideoPart, Field(discriminator="type")]] | str | None = None
    name: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None


class Function(BaseModel, extra="forbid"):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: Deferred = None

    def call_schema(self) -> dict[str, Any]:
        # With an id of their own, the arguments stay the root at which their references start.
        arguments: dict[str, Any] = {"type": "object", "$id": f"urn:tool:{self.name.encode().hex()}"}
        arguments |= self.parameters or NO_ARGUMENTS
        arguments.pop("$schema", None)  # Older drafts would overlook the id.
        return {
            "type": "object",
            "properties": {"name": {"const": self.name}, "arguments": arguments},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }


class Tool(BaseModel, extra="forbid"):
    type: Literal["function"]
    function: Function
    defer_loading: Deferred = None


class NamedSchema(BaseModel, extra="forbid"):
    name: str = ""
    description: str | None = None
    content: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(BaseModel, extra="forbid"):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def reply_schema(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise bad("response_format", "has the type json_schema, but no json_schema.")
        return self.json_schema.content


class StreamOptions(BaseModel, extra="forbid"):
    include_usage: bool | None = False
    include_obfuscation: bool | None = None  # OpenAI's padding of events, which clients ignore.
    continuous_usage_stats: Literal[False] | None = None


class VideoSampling(BaseModel, extra="forbid"):
    fps: Annotated[float, Field(gt=0, le=1000)] | None = None
    num_frames: Annotated[int, Field(gt=0)] | None = None


class MediaOptions(BaseModel, extra="forbid"):
    video: VideoSampling = VideoSampling()


class PixelBounds(BaseModel, extra="forbid"):
    """They are areas, though transformers calls them edges."""

    shortest_edge: Annotated[int, Field(gt=0, lt=2**40)] | None = None
    longest_edge: Annotated[int, Field(gt=0, lt=2**40)] | None = None


class ProcessorOptions(VideoSampling):
    size: PixelBounds = PixelBounds()
    do_sample_frames: Literal[True] = True


class TextBody(BaseModel, extra="forbid"):
    """The fields that it does not declare are those of `Sampling`."""

    model: str | None = None
    lora: Any = None
    n: Any = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_completion_tokens: Any = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    extra_params: dict[str, Any] = {}
    unsupported: ClassVar[dict[str, tuple[Any, ...]]]  # Beside `UNSUPPORTED.essential`.

    @classmethod
    def read(cls, service: Service, sent: dict[str, Any]) -> tuple[Self, list[TextJob]]:
        """It reads media, so it blocks."""
        rest = UNSUPPORTED._replace(essential=UNSUPPORTED.essential | cls.unsupported).remove(sent)
        body = validate(cls, {name: rest.pop(name) for name in cls.model_fields if name in rest})
        service.check_n(body.n)
        sampling = body._sampling(rest, service.settings)
        options = service.choose_adapter(body.model, body.lora)
        options |= {"reasoner": reasoner_precision(service, body.extra_params), "timeout": service.settings.timeout}
        return body, [TextJob(prompt, sampling, body.n, **options) for prompt in body._prompts(service.settings)]

    def _sampling(self, rest: dict[str, Any], settings: Settings) -> Sampling:
        own = {"default_max_tokens": settings.max_tokens, "json_schema": self.response_format.reply_schema()}
        for name in rest.keys() & own.keys():
            raise bad(name, "is not a field of this route. Use response_format and max_tokens.")
        if self.max_completion_tokens is None:
            return parse_sampling(rest | own, SOURCE)
        own["max_tokens"] = self.max_completion_tokens
        return parse_sampling(rest | own, SOURCE, {"max_tokens": "max_completion_tokens"})

    @abstractmethod
    def _prompts(self, settings: Settings) -> Sequence[Any]: ...


class ChatBody(TextBody):
    messages: Annotated[Items[Message], Field(min_length=1)]
    tools: Items[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    media_io_kwargs: MediaOptions = MediaOptions()
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    store: Literal[False] = False
    unsupported = (
        {"modalities": (["text"],), "function_call": ("none", "auto")}
        | neutral("add_generation_prompt include_reasoning", True)
        | neutral("continue_final_message add_special_tokens return_prompt_text return_assistant_tokens_mask", False)
        | neutral("functions documents", [])
        | neutral("audio moderation web_search_options chat_template")
    )

    @property
    def offered_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools

    def forced_tools(self) -> list[Function]:
        """Those of which one must be called."""
        offered = [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, Tool):
            named = [function for function in offered if function.name == self.tool_choice.function.name]
            if not named:
                raise bad("tool_choice", f"names {self.tool_choice.function.name!r:.80}, which is not in tools.")
            return named[:1]
        if self.tool_choice == "required" and not offered:
            raise bad("tool_choice", "is 'required', but tools is empty.")
        return offered if self.tool_choice == "required" else []

    def _sampling(self, rest: dict[str, Any], settings: Settings) -> Sampling:
        if self.top_logprobs and not self.logprobs:
            raise bad("top_logprobs", "needs logprobs to be true.")
        calls = [function.call_schema() for function in self.forced_tools()]
        sampling = super()._sampling(rest | {"logprobs": (self.top_logprobs or 0) if self.logprobs else None}, settings)
        if calls and sampling.json_schema is not None:
            raise bad("response_format", "cannot be followed, as tool_choice forces a call. Keep one.")
        if self.tools and sampling.echo:
            raise bad("echo", "cannot be used with tools.")
        return sampling.model_copy(update={"json_schema": {"anyOf": calls}}) if calls else sampling

    def _prompts(self, settings: Settings) -> Sequence[Any]:
        turns = _read_turns(self, settings)
        self.messages = []  # The reply keeps the body, and has no use for its data URLs.
        tools = [tool.model_dump(exclude_none=True) for tool in self.offered_tools]
        thinking = {} if self.reasoning_effort is None else {THINKING: self.reasoning_effort != "none"}  # As in vLLM.
        return [Conversation(turns, tools, thinking | self.chat_template_kwargs)]


class CompletionBody(TextBody):
    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]
    unsupported = neutral("suffix", "") | neutral("add_special_tokens", True) | neutral("prompt_embeds")

    def _prompts(self, settings: Settings) -> Sequence[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        prompts: Sequence[Any] = [self.prompt] if is_one else self.prompt
        if len(prompts) * self.n > settings.limits.n:
            raise bad("prompt", f"and n ask for more than {settings.limits.n} choices. Send fewer.")
        return prompts


def reasoner_precision(service: Service, additional_config: dict[str, Any]) -> Literal["a16", "native"] | None:
    """Of a policy, text needs only the reasoner's precision."""
    given = parse_source({"additional_config": additional_config}, SOURCE)
    if "policy" in given.fields:
        resolve_defaults(given, "http", service.engine.checkpoint.profile)  # Refuses a policy on dense weights.
    policy = stack([service.settings.defaults, given], SOURCE).fields.get("policy")
    return policy and policy.reasoner


def _read_turns(body: ChatBody, settings: Settings) -> list[dict[str, Any]]:
    bounds = body.mm_processor_kwargs.size
    pixels_left = settings.limits.input_pixels

    def shrink(image: Image.Image) -> Image.Image:
        nonlocal pixels_left
        small = shrink_photo(image, bounds.longest_edge)
        pixels_left -= math.prod(image.size) - math.prod(small.size)  # The limit also bounds the time for decoding.
        return small

    def read(part: TextPart | ImagePart | VideoPart, param: str) -> str | Picture:
        nonlocal pixels_left
        if isinstance(part, TextPart):
            return part.text
        location = part.image_url if isinstance(part, ImagePart) else part.video_url
        with temporary_uploads(settings) as uploads, uploads.hidden(param):
            path = uploads.folder / uploads.take(location.url, param)
            if isinstance(part, ImagePart):
                picture = Picture([read_image(str(path), shrink)])
            else:
                first = body.media_io_kwargs.video
                second = body.mm_processor_kwargs
                fps = first.fps or second.fps or VIDEO_FPS
                picture = sample_video(str(path), fps, first.num_frames or second.num_frames, pixels_left)
        pixels_left -= sum(frame.width * frame.height for frame in picture.frames)
        if pixels_left < 0:
            raise bad(param, f"takes the pictures past the limit of {settings.limits.input_pixels:,} pixels.")
        return replace(picture, min_pixels=bounds.shortest_edge, max_pixels=bounds.longest_edge)

    turns = [_turn(message) for message in body.messages]
    for index, message in enumerate(body.messages):
        if isinstance(message.content, list):
            parts = enumerate(message.content)
            turns[index]["content"] = [read(part, f"messages.{index}.content.{i}") for i, part in parts]
    return turns


def _turn(message: Message) -> dict[str, Any]:
    turn = message.model_dump(exclude_none=True)
    turn["role"] = "system" if message.role == "developer" else message.role
    for call in turn.get("tool_calls", ()):
        with suppress(ApiError):  # Templates expect the arguments as an object.
            call["function"]["arguments"] = parse_object(call["function"]["arguments"], "arguments")
    return turn

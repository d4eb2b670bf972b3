"""The bodies of OpenAI's text routes, less the fields of `Sampling`, which are checked there."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from cosmos3.serve.errors import ApiError

Deferred = Annotated[Literal[False] | None, Field(exclude=True)]
Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # Or a million wrong items would make a million errors.


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Location(BaseModel):
    url: str


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: Location


class VideoPart(BaseModel):
    type: Literal["video_url"]
    video_url: Location


class Call(BaseModel):
    name: str
    arguments: str


class ToolCall(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: Call


class Message(BaseModel):
    """Clients send our replies back whole, so other keys are let through."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[Annotated[TextPart | ImagePart | VideoPart, Field(discriminator="type")]] | str | None = None
    name: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None


class Function(Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: Deferred = None


class Tool(Strict):
    type: Literal["function"]
    function: Function
    defer_loading: Deferred = None


class Schema(Strict):
    name: str = ""
    description: str | None = None
    content: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class StreamOptions(Strict):
    include_usage: bool | None = False
    include_obfuscation: bool | None = None  # OpenAI's padding of events, which clients ignore.
    continuous_usage_stats: Literal[False] | None = None


class VideoSampling(Strict):
    fps: Annotated[float, Field(gt=0, le=1000)] | None = None
    num_frames: Annotated[int, Field(gt=0)] | None = None


class MediaOptions(Strict):
    video: VideoSampling = VideoSampling()


class PixelBounds(Strict):
    """They are areas, though transformers calls them edges."""

    shortest_edge: Annotated[int, Field(gt=0, lt=2**40)] | None = None
    longest_edge: Annotated[int, Field(gt=0, lt=2**40)] | None = None


class ProcessorOptions(VideoSampling):
    size: PixelBounds = PixelBounds()
    do_sample_frames: Literal[True] = True


class TextBody(Strict):
    model: str | None = None
    lora: Any = None
    n: Any = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_completion_tokens: Any = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    extra_params: dict[str, Any] = {}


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


class CompletionBody(TextBody):
    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]


Body = TypeVar("Body", bound=TextBody)


def parse_body(kind: type[Body], sent: dict[str, Any]) -> tuple[Body, dict[str, Any]]:
    """The body, and the fields that it leaves for `Sampling`."""
    try:
        body = kind.model_validate({name: value for name, value in sent.items() if name in kind.model_fields})
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(str(part) for part in fault["loc"] if "[" not in str(part))  # Less the names of types.
        raise ApiError(400, f"{where}: {fault['msg']}.", where) from None
    return body, {name: value for name, value in sent.items() if name not in kind.model_fields}

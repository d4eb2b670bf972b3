"""What a client sends, checked against its schema."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from cosmos3.serve.errors import bad
from cosmos3.serve.packing import unpack_map
from cosmos3.serve.service import check_nested

MAX_PROMPT_CHARACTERS = 2**16
Prompt = Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS)]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Conditions(Strict):
    domain_name: str | None = None
    domain_id: int | None = None
    action_rows: list[Any] | None = None


class Init(Strict):
    model_config = ConfigDict(extra="allow")  # Request fields.

    type: Literal["init"]
    prompt: Prompt
    first_frame: Any = None
    condition_inputs: Conditions = Conditions()
    max_chunks: PositiveInt | None = None
    lock_step: bool = False
    realtime_output_format: Literal["raw", "webp", "jpeg"] = "raw"
    realtime_output_pacing: bool = False
    realtime_preview_max_width: PositiveInt | None = None
    output_compression: Annotated[int, Field(ge=0, le=100)] | None = None


class Event(Strict):
    model_config = ConfigDict(extra="ignore")  # As in SGLang, whose clients add their own.

    type: Literal["event"]
    kind: Literal["action", "prompt"]
    payload: Any
    event_id: int | None = None


class NewPrompt(Strict):
    payload: Prompt


class Transition(BaseModel):
    actions: list[Any]


class States(BaseModel):
    mode: Literal["state"]
    transitions: list[Transition]


Model = TypeVar("Model", bound=BaseModel)


def read(message: bytes | None, most: int) -> dict[Any, Any]:
    """A null leaves its field unset."""
    check_nested(sent := unpack_map(message, most, "a map"), "The message")
    return {key: value for key, value in sent.items() if value is not None}


def parse(schema: type[Model], sent: Any, *parents: str) -> Model:
    try:
        return schema.model_validate(sent)
    except ValidationError as errors:
        error = errors.errors(include_url=False)[0]
        name, value = ".".join(f"{part!s:.80}" for part in (*parents, *error["loc"])), error["input"]
        if error["type"] == "missing":
            raise bad(name, "is missing.") from None
        shown = f"{value[:80] if isinstance(value, str | bytes) else value!r:.80}"
        raise bad(name, f"is {shown} ({error['msg']}).") from None

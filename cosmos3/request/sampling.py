"""How text is drawn from the reasoner."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, ValidationError

from cosmos3.errors import InputError, suggest
from cosmos3.request.types import Integer, Number, Text

DEFAULT_MAX_TOKENS = 1024
Penalty = Annotated[Number, Field(ge=-2, le=2)]
Stops = Annotated[
    tuple[Annotated[Text, Field(min_length=1, max_length=256)], ...],
    Field(max_length=16),
    BeforeValidator(lambda value: (value,) if isinstance(value, str) else value),
]


class Sampling(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    max_tokens: Annotated[Integer, Field(ge=0)] | None = None  # None: `default_max_tokens`, or as many as fit.
    default_max_tokens: Annotated[Integer, Field(ge=0)] = DEFAULT_MAX_TOKENS
    temperature: Annotated[Number, Field(ge=0, le=100)] = 1.0  # 0 takes the likeliest token.
    top_p: Annotated[Number, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[Integer, Field(ge=-1)] = 0  # 0 and -1 keep every token.
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[Number, Field(ge=0.01, le=100)] = 1.0
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[Number, Field(ge=-100, le=100)]] = {}
    seed: Annotated[Integer, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stops = ()
    logprobs: Annotated[Integer, Field(ge=0, le=20)] | None = None  # How many alternatives; 0 scores the token alone.
    echo: bool = False
    json_schema: dict[str, JsonValue] | None = None


def parse_sampling(given: Mapping[str, Any], source: str, spelled: Mapping[str, str] | None = None) -> Sampling:
    """A null leaves its field unset. `spelled` holds the user's names for the fields, where they differ."""
    try:
        return Sampling(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            raise InputError(f"{source}: unknown field {name!r}. {suggest(name, Sampling.model_fields)}") from None
        problem = fault["msg"].removeprefix("Value error, ").replace("Input should", "must")
        raise InputError(f"{source}: {(spelled or {}).get(name, name)} is {given[name]!r:.80}: {problem}.") from None

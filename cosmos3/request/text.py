"""The reasoner, which is the half of the model that reads prompts, can also answer questions.

```sh
cosmos3 generate --prompt "What moves?" --set model_mode=reasoner --set max_new_tokens=8 -o answer.txt
```

Such a sample takes `vision_path`, `video_fps`, `max_new_tokens`, `do_sample`, `temperature`, `top_k`, `top_p`,
`repetition_penalty` and `presence_penalty`. In a folder its answer is `reasoner_text.txt`. A batch runs these samples
before its clips, on the same copy of the weights.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, ValidationError

from cosmos3.errors import InputError, suggest, warn
from cosmos3.request.sources import ConfigSource
from cosmos3.request.types import Integer, Number, Text

DEFAULT_MAX_TOKENS = 1024
Penalty = Annotated[Number, Field(ge=-2, le=2)]
Stops = Annotated[
    tuple[Annotated[Text, Field(min_length=1, max_length=256)], ...],
    Field(max_length=16),
    BeforeValidator(lambda value: (value,) if isinstance(value, str) else value),
]
UPSAMPLING, UPSAMPLER_PREFIX = "prompt_upsampling", "prompt_upsampler_"
REASONER = "reasoner"  # In a layer, it stands for the mode of that name.
# No `Request` holds these, so a sample file's are set aside.
TEXT_FIELDS = (
    *("max_new_tokens", "do_sample", "temperature", "top_k", "top_p"),
    *("repetition_penalty", "presence_penalty", "video_fps"),
)


class Sampling(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    max_tokens: Annotated[Integer, Field(ge=0)] | None = None
    """The most tokens to write. Unset, it is `default_max_tokens`, or as many as fit."""
    default_max_tokens: Annotated[Integer, Field(ge=0)] = DEFAULT_MAX_TOKENS
    """The limit for a request that sets none."""
    temperature: Annotated[Number, Field(ge=0, le=100)] = 1.0
    """0 takes the likeliest token."""
    top_p: Annotated[Number, Field(ge=0, le=1)] = 1.0
    """Draw from the likeliest tokens that hold this much probability."""
    top_k: Annotated[Integer, Field(ge=-1)] = 0
    """Draw from this many of the likeliest tokens. 0 and -1 keep every token."""
    presence_penalty: Penalty = 0.0
    """Taken from the logit of each token already written."""
    frequency_penalty: Penalty = 0.0
    """Taken from a token's logit for each time that it was written."""
    repetition_penalty: Annotated[Number, Field(ge=0.01, le=100)] = 1.0
    """Above 1, it makes tokens that were already seen less likely."""
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[Number, Field(ge=-100, le=100)]] = {}
    """Added to the logits of these token ids."""
    seed: Annotated[Integer, Field(ge=-(2**63), lt=2**64)] | None = None
    """It decides the draws."""
    stop: Stops = ()
    """Texts that end the answer."""
    logprobs: Annotated[Integer, Field(ge=0, le=20)] | None = None
    """How many alternatives to report for each token. 0 scores the token alone. They are the model's own, before
    temperature and penalties."""
    echo: bool = False
    """Begin the answer with the prompt."""
    json_schema: dict[str, JsonValue] | None = None
    """A schema that the answer follows, unless it is cut off by its length."""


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


def split_reasoning(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields for `parse_source`, and those that are set aside."""
    modes = [key for key in ("mode", "model_mode") if str(given.get(key)).strip().lower() == REASONER]
    aside = {key: value for key, value in given.items() if key != REASONER and is_reasoning(key)}
    rest = {key: value for key, value in given.items() if key not in (*modes, *aside)}
    aside = {key: value for key, value in aside.items() if value is not None}
    return rest, aside | ({REASONER: True} if modes else {})


def reasoning_of(config: ConfigSource) -> dict[str, Any]:
    return {name: value for name, value in config.fields.items() if is_reasoning(name)}


def without_reasoning(config: ConfigSource) -> ConfigSource:
    return replace(config, fields={name: value for name, value in config.fields.items() if not is_reasoning(name)})


def refuse_reasoning(config: ConfigSource) -> ConfigSource:
    """For the commands that write no text."""
    aside = reasoning_of(config)
    if aside.get(REASONER):
        raise config.error("model_mode", "is reasoner, which only `cosmos3 generate` runs. Leave this sample out.")
    for name in filter(aside.get, aside):
        warn(f"{config.source}: {name} has no effect here.")
    return without_reasoning(config)


def is_reasoning(name: object) -> bool:
    return name in (REASONER, UPSAMPLING, *TEXT_FIELDS) or str(name).startswith(UPSAMPLER_PREFIX)

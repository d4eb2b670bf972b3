"""Field types that take a value as people write it, and refuse what is past the limits."""

import json
import math
import re
import string
from collections.abc import Container
from functools import partial
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

MAX_TEXT = 200_000
MAX_SIDE = 4096
MAX_FRAMES = 5001
MAX_CHUNKS = 1250
MAX_STEPS = 1000
MAX_ROW_VALUES = 1024  # Far more than any model takes.
FRAME_STRIDE = 4  # The VAE keeps the first frame, then packs four into each latent.


def _not_a_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def _encodable(value: Any) -> Any:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError("holds bytes that are not text. Write it as UTF-8") from None
    return value


def _folder_name(name: str) -> str:
    parts = re.split(r"[/\\]", name)
    if any(part.strip() in ("", ".", "..") or len(part.encode()) > 200 for part in parts) or min(name) < " ":
        raise ValueError("must name a folder inside the output folder: one short line, without '..' or a leading '/'")
    return name


def _interval(interval: tuple[float, float]) -> tuple[float, float]:
    if not 0 <= interval[0] < interval[1]:
        raise ValueError("must be [low, high] in timesteps from 0 to 1000")
    return interval


def as_lists(value: Any, limits: tuple[int, ...] = (MAX_FRAMES, MAX_ROW_VALUES)) -> Any:
    """Rows, from any mixture of lists, arrays and tensors. What is far too large is refused before it is copied."""
    is_array = hasattr(value, "tolist")
    if not (is_array or (limits and isinstance(value, list | tuple))):
        return value
    is_too_large = math.prod(getattr(value, "shape", ())) > math.prod(limits) if is_array else len(value) > limits[0]
    if is_too_large:
        raise ValueError(f"must be at most {MAX_FRAMES:,} rows of at most {MAX_ROW_VALUES:,} numbers")
    return value.tolist() if is_array else [as_lists(item, limits[1:]) for item in value]


def spelled(**synonyms: str) -> BeforeValidator:
    """Take an enum's value in any letter case, and under the other names given."""

    def canonical(value: Any) -> Any:
        word = _as_text(value)
        return synonyms.get(word.strip().lower(), word.strip().lower()) if isinstance(word, str) else word

    return BeforeValidator(canonical)


def is_plain_template(template: str, names: Container[str], specs: str) -> bool:
    """A template is a stranger's text, so it may name these values and do nothing else that `format` can."""
    return all(
        name is None or (name in names and not conversion and re.fullmatch(specs, spec or ""))
        for _, name, spec, conversion in string.Formatter().parse(template)
    )


def _template(first: str, second: str, template: str) -> str:
    if not is_plain_template(template, (first, second), r"(\.\d[fg])?"):
        raise ValueError(f"may only use {{{first}}} and {{{second}}}, as in {{x:.1f}}")
    return template


Integer = Annotated[int, BeforeValidator(_not_a_bool)]
Index = Annotated[Integer, Field(ge=0)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_a_bool)]
Text = Annotated[str, Field(max_length=MAX_TEXT), BeforeValidator(_as_text), AfterValidator(_encodable)]
JsonObject = Annotated[dict[str, JsonValue], AfterValidator(_encodable)]
Name = Annotated[Text, AfterValidator(_folder_name)]
Side = Annotated[Integer, Field(gt=0, le=MAX_SIDE)]
Interval = Annotated[tuple[Number, Number], AfterValidator(_interval)]
FrameCount = Annotated[Integer, Field(gt=0, le=MAX_FRAMES)]
Rows = Annotated[
    tuple[tuple[Number, ...], ...],
    Field(min_length=1, max_length=MAX_FRAMES),
    BeforeValidator(as_lists),
]
DurationTemplate = Annotated[Text, AfterValidator(partial(_template, "duration", "fps"))]
ResolutionTemplate = Annotated[Text, AfterValidator(partial(_template, "height", "width"))]
with_comma = BeforeValidator(lambda value: re.sub(r"\s*[:/x,]\s*", ",", value) if isinstance(value, str) else value)

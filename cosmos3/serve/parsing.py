"""From a client's JSON or msgpack to plain values, within limits on their number, size and depth."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import msgpack
from pydantic import BaseModel, ValidationError

from cosmos3.errors import InputError, warn
from cosmos3.request.documents import first_fault
from cosmos3.serve.errors import ApiError, bad

MAX_KEY = 2**16  # Errors quote unknown keys whole.
MAX_DEPTH = 128  # Much that reads nested values is recursive.
# These tell who asked, not what for.
LABELS = ("user", "safety_identifier", "metadata", "request_id", "session_id", "prompt_cache_key")
Parsed = TypeVar("Parsed", bound=BaseModel)


def check_count(texts: Sequence[str], most: int) -> None:
    """Before parsing, which nothing can interrupt. Strings count too, escaped or not, as some hold JSON themselves."""
    structure = sum(text.count(sign) for text in texts for sign in ("[", "{", ":", "\\u005", "\\u007"))
    commas = sum(text.count(sign) for text in texts for sign in (",", "\\u002"))
    if structure > most // 10 or commas > most:
        limit = f"{most:,} values, or {most // 10:,} lists, objects and keys"
        raise ApiError(413, f"The body has more than {limit}. Send less, or raise --limit values.")


def load_json(text: str) -> Any:
    """Python reads numbers that JSON cannot carry back, and takes quadratic time over long ones."""

    def finite(number: str) -> str:
        if not math.isfinite(float(number)):
            raise ValueError(f"{number:.20} is out of range")
        return number

    return json.loads(
        text, parse_int=lambda n: int(finite(n)), parse_float=lambda n: float(finite(n)), parse_constant=finite
    )


def parse_object(text: str, param: str) -> dict[str, Any]:
    try:
        value = load_json(text)
    except (ValueError, RecursionError) as error:
        raise bad(param, f"is not valid JSON ({error}).") from None
    if not isinstance(value, dict):
        raise bad(param, "must be a JSON object.")
    check_nested(value, param)
    return value


def check_nested(value: Any, param: str) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        keys = (key for item in level if isinstance(item, dict) for key in item)
        if any(len(key) > MAX_KEY for key in keys):
            raise bad(param, f"has a key of more than {MAX_KEY:,} characters.")
        children = [child for item in level for child in ((*item, *item.values()) if isinstance(item, dict) else item)]
        try:
            for child in children:
                if isinstance(child, str) and not child.isascii():
                    child.encode()
        except UnicodeEncodeError as error:
            raise bad(param, f"is not valid JSON ({error}).") from None
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return
    raise bad(param, f"is nested more than {MAX_DEPTH} deep.")


def unpack_map(
    message: bytes | None, most: int, what: str, convert: Callable[[dict[Any, Any]], Any] = lambda value: value
) -> dict[Any, Any]:
    """`convert` sees each map, from the innermost out."""
    count = 0

    def counted(values: Any) -> Any:
        nonlocal count
        count += 10 + len(values)  # As in a body, a tenth may be lists and maps.
        if count > most:
            raise ValueError(f"it has more than {most:,} values")
        return values

    try:
        if message is None:
            raise ValueError("it is text")
        lengths = {"max_array_len": most // 10, "max_map_len": most // 10}  # Hooks see a list only once it is whole.
        sent = msgpack.unpackb(message, object_hook=lambda value: convert(counted(value)), list_hook=counted, **lengths)
        if not isinstance(sent, dict):
            raise ValueError("it is not a map")
    except (ValueError, TypeError, KeyError, SyntaxError, OverflowError, msgpack.UnpackException) as error:
        raise InputError(f"The message is not {what} in binary msgpack ({error!s:.200}).") from None
    return sent


def without_nulls(sent: Mapping[Any, Any]) -> dict[Any, Any]:
    """A null leaves its field unset."""
    return {name: value for name, value in sent.items() if value is not None}


def validate(schema: type[Parsed], sent: Any, *parents: str) -> Parsed:
    try:
        return schema.model_validate(sent)
    except ValidationError as error:
        raise bad(*first_fault(error, *parents)) from None


class UnsupportedFields(NamedTuple):
    """A peer's fields that we lack, each with the neutral values at which it asks for nothing. Null is always one."""

    harmless: dict[str, tuple[Any, ...]]  # Another value gets a warning.
    essential: dict[str, tuple[Any, ...]]  # Another value is refused, as the reply would not be what was asked for.

    def remove(self, sent: Mapping[str, Any]) -> dict[str, Any]:
        known = self.harmless | self.essential
        for name, value in sent.items():
            if name not in known or _is_among(value, known[name]):
                continue
            if name in self.essential:
                instead = f", or send {json.dumps(known[name][0])}" if known[name] else ""
                raise bad(name, f"is {value!r:.80}, which this server does not implement. Remove it{instead}.")
            warn(f"{name} has no effect: this server has no such setting.")
        return {name: value for name, value in sent.items() if name not in known and name not in LABELS}


def neutral(names: str, *values: Any) -> dict[str, tuple[Any, ...]]:
    return dict.fromkeys(names.split(), values)


def _is_among(value: Any, values: tuple[Any, ...]) -> bool:
    if isinstance(value, str) and len(value) < 100:  # A form holds only text.
        with suppress(ValueError, RecursionError):
            value = json.loads(value.lower())
    return value is None or value in values

"""The errors and the warning that cosmos3 raises on purpose."""

import difflib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral

_collected: ContextVar[list[str] | None] = ContextVar("warnings", default=None)


class InputError(ValueError):
    """Something the user gave is wrong. The message names the file, the field and the fix."""


class GenerationError(RuntimeError):
    """A run that began with good input could not finish."""


class Cosmos3Warning(UserWarning):
    """The run goes on, but not quite as it was asked for."""


def warn(message: str) -> None:
    if (collected := _collected.get()) is None:
        warnings.warn(message, Cosmos3Warning, stacklevel=3)
    elif message not in collected:
        collected.append(message)


@contextmanager
def collect_warnings(into: list[str]) -> Iterator[None]:
    """Keep this thread's warnings for the one request that they concern."""
    token = _collected.set(into)
    try:
        yield
    finally:
        _collected.reset(token)


def whole_number(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} is {value!r}. Give a whole number from {least} up.")
    return int(value)


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them when they are few."""
    choices = sorted(choices)
    if nearest := difflib.get_close_matches(str(word)[:200].lower(), choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    if len(choices) > 30:
        return "Remove it, or see docs/reference/request-fields.md."
    return f"Choose from: {', '.join(choices)}."

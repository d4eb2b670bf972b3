"""Checking a part of a checkpoint's configuration against a schema."""

from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from cosmos3.errors import InputError

T = TypeVar("T")
RESTORE = "Restore the file from the published checkpoint."


def validated(schema: type[T], value: Any, file: object, fix: str, *parents: str) -> T:
    try:
        return TypeAdapter(schema).validate_python(value)
    except ValidationError as errors:
        error = errors.errors()[0]
        name = ".".join(map(str, (*parents, *error["loc"])))
        found = "is missing" if error["type"] == "missing" else f"is {error['input']!r:.80} ({error['msg']})"
        raise InputError(f"{file}: {name} {found}. {fix}") from None

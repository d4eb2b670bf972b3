"""Reading a WebSocket's msgpack, within the limit on values."""

from collections.abc import Callable
from typing import Any

import msgpack

from cosmos3.errors import InputError


def unpack_map(
    message: bytes | None, most: int, what: str, convert: Callable[[dict[Any, Any]], Any] = lambda value: value
) -> dict[Any, Any]:
    """`convert` sees each map, from the innermost out."""
    count = 0

    def counted(values: Any) -> Any:
        nonlocal count
        if (count := count + 10 + len(values)) > most:  # As in a body, a tenth may be lists and maps.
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

"""Chats and completions for a caller that has no server and no event loop."""

import asyncio
import json
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from functools import cache
from typing import Any

from cosmos3.engine.interface import Engine
from cosmos3.errors import GenerationError, InputError, warn
from cosmos3.serve.errors import ApiError
from cosmos3.serve.service import Service, body_fields
from cosmos3.serve.settings import Limits, Settings
from cosmos3.serve.text import start_chat, start_completion

UNLIMITED = 10**9  # The caller is the operator, and a request may wait out a long pause.


def submit(engine: Engine, body: Mapping[str, Any], is_chat: bool) -> Future[dict[str, Any]]:
    """Cancelling the future cancels the request."""
    if not isinstance(body, Mapping) or body.get("stream"):
        raise InputError("body must be a dict of OpenAI's fields without stream. To stream, use `cosmos3 serve`.")
    try:
        sent = json.dumps(dict(body))  # A copy, which the caller cannot change while it waits.
    except (TypeError, ValueError) as error:
        raise InputError(f"body is not JSON ({error}). Give pictures as data URLs.") from None
    settings = Settings(engine.checkpoint.source.name, timeout=UNLIMITED, limits=Limits(n=UNLIMITED))

    async def answer() -> dict[str, Any]:
        start = start_chat if is_chat else start_completion
        try:
            reply = await start(Service(engine, engine.checkpoint, settings), body_fields(sent))
            whole = await reply.whole()
        except ApiError as error:
            raise (InputError if error.status == 400 else GenerationError)(error.message) from None
        for message in reply.warnings:
            warn(message)
        return whole

    return asyncio.run_coroutine_threadsafe(answer(), _loop())


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="cosmos3-openai", daemon=True).start()
    return loop

"""The text routes without a server: a body goes in as a dict, and the reply comes out as one."""

import asyncio
import json
import tempfile
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from fastapi import Request
from fastapi.routing import APIRoute

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.engine.client import Client
from cosmos3.errors import GenerationError, InputError, warn
from cosmos3.serve.errors import ApiError
from cosmos3.serve.service import Service
from cosmos3.serve.settings import Limits, Settings
from cosmos3.serve.store import Store
from cosmos3.serve.text import text_routes

UNLIMITED = 10**9  # The caller is the operator, and a request may wait out a long pause.


class EmbeddedRoutes:
    def __init__(self, client: Client, checkpoint: Checkpoint) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="cosmos3-")
        self._store = Store(Path(self._folder.name))
        settings = Settings(checkpoint.source.name, timeout=UNLIMITED, limits=Limits(n=UNLIMITED))
        routes = text_routes(Service(client, checkpoint, settings), self._store).routes
        self._endpoints = {route.path: route.endpoint for route in routes if isinstance(route, APIRoute)}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def post(self, path: str, body: Mapping[str, Any]) -> Future[dict[str, Any]]:
        """Cancelling the future cancels the request."""
        if not isinstance(body, Mapping) or body.get("stream"):
            raise InputError("body must be a dict of OpenAI's fields without stream. To stream, use `cosmos3 serve`.")
        try:
            sent = json.dumps(dict(body)).encode()
        except (TypeError, ValueError) as error:
            raise InputError(f"body is not JSON ({error}). Give pictures as data URLs.") from None
        return asyncio.run_coroutine_threadsafe(self._answer(path, sent), self._loop)

    def close(self) -> None:
        """Call it after closing the client, which ends the requests."""
        asyncio.run_coroutine_threadsafe(_other_tasks(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._store.close()
        self._folder.cleanup()

    async def _answer(self, path: str, sent: bytes) -> dict[str, Any]:
        messages: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": sent})
        try:
            response = await self._endpoints[path](Request({"type": "http", "headers": []}, messages.get))
        except ApiError as error:
            raise (InputError if error.status == 400 else GenerationError)(error.message) from None
        for message in json.loads(response.headers.get("X-Warnings", "[]")):
            warn(message)
        return json.loads(response.body)


async def _other_tasks() -> None:
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

"""What the routes share: the engine as asyncio sees it, the models on offer, and a request's body."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastapi import Request

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.lora import lora_file
from cosmos3.engine.client import Client
from cosmos3.engine.interface import Ended, Event, Job, Progress
from cosmos3.errors import InputError, suggest
from cosmos3.serve.errors import ApiError, bad
from cosmos3.serve.settings import Settings

MAX_WARNINGS_HEADER = 4000
MAX_DEPTH = 128  # Of nested JSON. Much that reads it is recursive.


@dataclass(frozen=True)
class Service:
    client: Client
    checkpoint: Checkpoint
    settings: Settings

    def adapters(self) -> dict[str, Path]:
        """Listed for each request, so an adapter needs no restart."""
        found = dict(self.settings.loras)
        for path in sorted(self.settings.lora_folder.glob("[!.]*")) if self.settings.lora_folder else ():
            with suppress(InputError):
                lora_file(str(path))
                found[path.name if path.is_dir() else path.stem] = path
        return found

    def choose_adapter(self, model: Any, lora: Any) -> dict[str, Any]:
        """The request fields for an adapter named as the `model`, or in vLLM-Omni's `lora` object."""
        if lora is not None and (not isinstance(lora, dict) or "name" not in lora or lora.keys() - {"name", "scale"}):
            raise bad("lora", 'must be {"name": ..., "scale": ...}, with a name from /v1/models and no path.')
        wanted: dict[str, Any] = {
            "model": None if model == self.settings.name else model,
            "lora": lora and lora["name"],
        }
        if not (names := {param: name for param, name in wanted.items() if name is not None}):
            return {}
        adapters = self.adapters()
        for param, name in names.items():
            if not isinstance(name, str) or name not in adapters:
                offered = [*adapters, self.settings.name] if param == "model" else adapters
                raise bad(param, f"is {name!r:.80}, which is not served here. {suggest(name, offered)}")
        if len(set(names.values())) > 1:
            raise bad("lora", "and model name two adapters. Keep one.")
        scale = (lora or {}).get("scale", 1.0)
        if type(scale) not in (int, float) or not abs(scale) <= 100:
            raise bad("lora", "must have a scale from -100 to 100.")
        return {"lora_path": str(adapters[names.popitem()[1]].absolute()), "lora_scale": scale}

    def check_n(self, n: Any) -> int:
        if type(n) is not int or not 1 <= n <= self.settings.limits.n:
            raise bad("n", f"is {n!r:.80}, but must be from 1 to {self.settings.limits.n}.")
        return n


class Run:
    """Jobs in the engine. If `request` is given, they are cancelled when its client goes away."""

    def __init__(self, client: Client, request: Request | None = None) -> None:
        self.client, self.request = client, request
        self.ids: list[str] = []
        self.ended: dict[str, Ended] = {}
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._is_cancelled = False
        self._watcher: asyncio.Task[None] | None = None

    async def place(self, jobs: Sequence[Job]) -> None:
        """All of them or none. Checking a job tokenizes and resizes, so it runs off the event loop."""
        loop = asyncio.get_running_loop()

        def listen(event: Event) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._events.put_nowait, event)

        def submit() -> None:
            for job in jobs:
                self.ids.append(self.client.submit(job, listen))
            if self._is_cancelled:
                self.cancel()

        try:
            await asyncio.to_thread(submit)
        except BaseException:
            self.cancel()
            raise
        if self.request is not None:
            self._watcher = asyncio.create_task(self._watch(self.request))

    async def events(self) -> AsyncIterator[Event]:
        """Until all have finished. Raises for the first that ends otherwise."""
        try:
            while len(self.ended) < len(self.ids):
                event = await self._events.get()
                if isinstance(event, Ended):
                    self.ended[event.id] = event
                    if event.error is not None:
                        raise ApiError.of_ending(event)
                yield event
        finally:
            self.cancel()
            if self._watcher is not None:
                self._watcher.cancel()

    async def finish(self, on_progress: Callable[[Progress], None] | None = None) -> list[Any]:
        async for event in self.events():
            if on_progress is not None and isinstance(event, Progress):
                on_progress(event)
        return [output for id in self.ids for output in self.ended[id].outputs]

    def cancel(self) -> None:
        self._is_cancelled = True
        for id in self.ids:
            if id not in self.ended:
                self.client.engine.cancel(id)

    async def _watch(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.cancel()


def parse_object(text: str | bytes, param: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # Python reads more than JSON can carry back.
    except (ValueError, RecursionError) as error:
        raise bad(param, f"is not valid JSON ({error}).") from None
    if not isinstance(value, dict):
        raise bad(param, "must be a JSON object.")
    check_depth(value, param)
    return value


def check_depth(value: Any, param: str) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        if not (level := [child for own in children for child in own if isinstance(child, dict | list)]):
            return
    raise bad(param, f"is nested more than {MAX_DEPTH} deep.")


def body_fields(text: str | bytes) -> dict[str, Any]:
    """A null leaves its field unset."""
    return {key: value for key, value in parse_object(text, "body").items() if value is not None}


async def read_json(request: Request) -> dict[str, Any]:
    return body_fields(await request.body())


def warnings_header(warnings: Sequence[str]) -> dict[str, str]:
    """As JSON in ASCII, since warnings quote the user."""
    kept = [warning[:300] for warning in warnings]
    while len(json.dumps(kept)) > MAX_WARNINGS_HEADER:
        kept.pop()
    return {"X-Warnings": json.dumps(kept)} if kept else {}

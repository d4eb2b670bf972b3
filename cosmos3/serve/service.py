"""What the routes share: the engine as asyncio sees it, the models on offer, and a request's JSON."""

import asyncio
import json
import logging
import math
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import Request

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.lora import lora_file
from cosmos3.engine.interface import Engine, Job, JobFuture, Progress, TextDelta
from cosmos3.errors import InputError, collect_warnings, suggest
from cosmos3.serve.errors import ApiError, bad
from cosmos3.serve.settings import Settings

MAX_WARNINGS_HEADER = 4000
MAX_DEPTH = 128  # Of nested JSON. Much that reads it is recursive.


@dataclass(frozen=True)
class Service:
    engine: Engine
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

    def public(self, error: BaseException) -> ApiError:
        """The error as a client may see it. The server's folders, and trouble with its weights, are for the log."""
        failure, root = ApiError.of(error), re.escape(str(self.checkpoint.source.root))
        if re.match(rf"{root}/[^:]*\.safetensors:", failure.message):
            logging.getLogger("cosmos3").error("%s", failure.message)
            return ApiError(500, "The server could not read the model's weights. Its log says why.")
        message = re.sub(rf"{root}(?=[/:])", lambda _: self.settings.name, failure.message)
        if self.settings.lora_folder is not None:
            message = message.replace(f"{self.settings.lora_folder.absolute()}/", "")
        return ApiError(failure.status, message, failure.param)


class Run:
    """Jobs in the engine. If `request` is given, they are cancelled when its client goes away."""

    def __init__(self, service: Service, request: Request | None = None) -> None:
        self.service, self.request = service, request
        self.futures: list[JobFuture] = []
        self.outputs: dict[int, list[Any]] = {}  # Of the jobs that have finished, by their position.
        self.warnings: list[str] = []
        self.error: BaseException | None = None
        self._events: asyncio.Queue[tuple[int, Progress | TextDelta | JobFuture]] = asyncio.Queue()
        self._is_cancelled = False
        self._watcher: asyncio.Task[None] | None = None

    async def place(self, jobs: Sequence[Job]) -> None:
        """All of them or none. Checking a job tokenizes and resizes, so it runs off the event loop."""
        loop = asyncio.get_running_loop()

        def listen(position: int, event: Any) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._events.put_nowait, (position, event))

        def submit() -> None:
            for position, job in enumerate(jobs):
                self.futures.append(self.service.engine.submit(job, partial(listen, position)))
                self.futures[-1].add_done_callback(partial(listen, position))
            if self._is_cancelled:
                self.cancel()

        try:
            await asyncio.to_thread(submit)
        except BaseException:
            self.cancel()
            raise
        if self.request is not None:
            self._watcher = asyncio.create_task(self._watch(self.request))

    async def events(self) -> AsyncIterator[tuple[int, Progress | TextDelta]]:
        """Until all have finished. Raises for the first that ends otherwise."""
        try:
            while len(self.outputs) < len(self.futures):
                position, event = await self._events.get()
                if not isinstance(event, JobFuture):
                    yield position, event
                    continue
                self.error = event.exception()
                if self.error is not None:
                    raise self.service.public(self.error)
                with collect_warnings(self.warnings):
                    self.outputs[position] = event.result()
        finally:
            self.cancel()
            if self._watcher is not None:
                self._watcher.cancel()

    async def finish(self, on_progress: Callable[[Progress], None] | None = None) -> list[Any]:
        async for _, event in self.events():
            if on_progress is not None and isinstance(event, Progress):
                on_progress(event)
        return [output for position in sorted(self.outputs) for output in self.outputs[position]]

    def cancel(self) -> None:
        self._is_cancelled = True
        for future in self.futures:
            future.stop()

    async def _watch(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.cancel()


def check_count(texts: Sequence[str], most: int) -> None:
    """Before parsing, which nothing can interrupt. Strings count too, escaped or not, as some hold JSON themselves."""
    structure = sum(text.count(sign) for text in texts for sign in ("[", "{", ":", "\\u005", "\\u007"))
    if structure > most // 10 or sum(text.count(sign) for text in texts for sign in (",", "\\u002")) > most:
        limit = f"{most:,} values, or {most // 10:,} lists, objects and keys"
        raise ApiError(413, f"The body has more than {limit}. Send less, or raise --limit values.")


def load_json(text: str) -> Any:
    """Python reads numbers that JSON cannot carry back, and takes quadratic time over long ones."""

    def finite(number: str) -> float:
        if not math.isfinite(value := float(number)):
            raise ValueError(f"{number:.20} is out of range")
        return value

    def whole(number: str) -> int:
        finite(number)
        return int(number)

    return json.loads(text, parse_int=whole, parse_float=finite, parse_constant=finite)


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
        children = [child for item in level for child in ((*item, *item.values()) if isinstance(item, dict) else item)]
        try:
            for child in children:
                if isinstance(child, str) and not child.isascii():
                    child.encode()
        except UnicodeEncodeError as error:
            raise bad(param, f"is not valid JSON ({error}).") from None
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return
    raise bad(param, f"is nested more than {MAX_DEPTH} deep.")


def body_fields(text: str) -> dict[str, Any]:
    """A null leaves its field unset."""
    return {key: value for key, value in parse_object(text, "body").items() if value is not None}


def warnings_header(warnings: Sequence[str]) -> dict[str, str]:
    """As JSON in ASCII, since warnings quote the user."""
    kept = [warning[:300] for warning in warnings]
    while len(json.dumps(kept)) > MAX_WARNINGS_HEADER:
        kept.pop()
    return {"X-Warnings": json.dumps(kept)} if kept else {}

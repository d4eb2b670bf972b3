"""What every route and host shares: the operator's settings, the models on offer, and the engine as asyncio sees it."""

import asyncio
import copy
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from cosmos3.checkpoint.lora import lora_file
from cosmos3.engine.interface import Engine, Job, JobFuture, Progress, TextDelta
from cosmos3.engine.loader import Capacity, Loader
from cosmos3.engine.local import LocalEngine
from cosmos3.errors import InputError, suggest
from cosmos3.pipelines.resolve import resolve_defaults
from cosmos3.request.sources import ConfigSource
from cosmos3.request.text import DEFAULT_MAX_TOKENS
from cosmos3.serve.errors import ApiError, bad

POLL_SECONDS = 0.2
Outcome = TypeVar("Outcome")
logger = logging.getLogger("cosmos3")


@dataclass(frozen=True)
class Limits:
    """Change any of these with `--limit NAME=N`. A request past one gets status 400, unless its row says otherwise."""

    body_bytes: int = 128 * 2**20
    """The size of a body, a WebSocket message, or a file that a request names (128 MiB). More gets 413."""
    upload_bytes: int = 4 * 2**30
    """The size of the bodies of all open requests together (4 GiB). More gets 429."""
    socket_bytes: int = 512 * 2**20
    """The size of all WebSocket messages that are arriving or being answered (512 MiB), or twice `body_bytes` if that
    is more. Past it, the connection with the largest arriving message is closed."""
    values: int = 1_000_000
    """The values in a body or a WebSocket message, of which a tenth may be lists, objects and keys. In a body, every
    comma, colon and opening bracket counts, even inside text. More gets 413."""
    connections: int = 4096
    """Open connections, or fewer if `ulimit -Hn` is under twice this. Past it, the longest silent one is closed, but
    never one that waits for its result. Half of them may be WebSockets."""
    idle_seconds: int = 60
    """How long a client may keep the server waiting. A body that falls this far behind 16 KiB/s gets 408. A client
    that sends no headers in this time, or reads less than 64 KiB of a reply, is disconnected."""
    pixels: int = 1920 * 1088
    """The pixels of one generated frame (1920x1088)."""
    input_pixels: int = 250_000_000
    """The pixels of all frames held from an input video or a chat's pictures. Transfer's videos do not count."""
    frames: int = 401
    """A clip's frames, and also its seconds, the frames that its chunks repeat, and the frames of a video to label."""
    steps: int = 200
    """Denoising steps."""
    n: int = 16
    """The images or choices of one request."""
    sessions: int = 8
    """Live sessions, on all replicas together."""


@dataclass(frozen=True)
class Settings:
    name: str  # The model's, in requests and replies.
    keep_seconds: float = 24 * 3600  # How long a job stays after it has ended.
    timeout: float = 600  # Of requests that wait for their answer. Jobs have none.
    max_queue: int = Capacity.max_queue  # Of all replicas together.
    max_tokens: int = DEFAULT_MAX_TOKENS
    api_key: str | None = field(default=None, repr=False)
    policy_video: bool = False  # Whether `/predict` decodes it for a request that does not say.
    lora_folder: Path | None = None
    loras: dict[str, Path] = field(default_factory=dict)  # By name, beside those in the folder.
    uploads_only: bool = False  # Inside another server, which has no flag that would allow a folder or a site.
    allowed_folders: tuple[Path, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    limits: Limits = field(default_factory=Limits)
    defaults: ConfigSource = field(default_factory=lambda: ConfigSource("the server's defaults"))


@dataclass(frozen=True)
class Service:
    engine: Engine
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
        names = {} if model in (None, self.settings.name) else {"model": model}
        if lora and lora["name"] is not None:
            names["lora"] = lora["name"]
        if not names:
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
        failure = ApiError.of(error)
        source = self.engine.checkpoint.source
        root = f"(?:{re.escape(str(source.root))}|{re.escape(str(source.parts.root))})"
        if re.match(rf"{root}/[^:]*\.safetensors:", failure.message):
            logger.error("%s", failure.message)
            return ApiError(500, "The server could not read the model's weights. Its log says why.")
        message = re.sub(rf"{root}(?=[/:])", lambda _: self.settings.name, failure.message)
        if self.settings.lora_folder is not None:
            message = message.replace(f"{self.settings.lora_folder.absolute()}/", "")
        return ApiError(failure.status, message, failure.param)


def start_hosted(loader: Loader, settings: Settings) -> Service:
    """For a host that has routes of its own."""
    resolve_defaults(settings.defaults, "http", loader.checkpoint.profile)  # A bad default would fail every request.
    return Service(LocalEngine(loader), replace(settings, uploads_only=True))


class Submission:
    """One request's jobs in the engine. They are cancelled together when the wait for them ends."""

    def __init__(self, engine: Engine, has_progress: bool = True) -> None:
        self.engine, self.has_progress = engine, has_progress
        self.futures: list[JobFuture] = []
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[tuple[int, Progress | TextDelta | JobFuture]] = asyncio.Queue()
        self._is_cancelled = False

    async def start(self, jobs: Sequence[Job]) -> None:
        """All of them or none. Checking a job tokenizes and resizes, so it runs off the event loop."""
        try:
            await asyncio.to_thread(self._submit, jobs)
        except BaseException:
            self.cancel()
            raise

    async def progress(self) -> AsyncIterator[tuple[int, Progress | TextDelta]]:
        """Each event with its job's index, until all jobs have finished. Raises the error of the first that fails."""
        running = len(self.futures)
        try:
            while running:
                index, event = await self._events.get()
                if not isinstance(event, JobFuture):
                    yield index, event
                elif error := event.exception():
                    raise copy.copy(error)  # In a cycle with this frame, the future's own would keep the job alive.
                else:
                    running -= 1
        finally:
            self.cancel()

    async def outputs(self, on_progress: Callable[[Any], None] = lambda event: None) -> list[Any]:
        """Also gives the jobs' warnings."""
        async for _, event in self.progress():
            on_progress(event)
        return [output for future in self.futures for output in future.result()]

    def cancel(self) -> None:
        self._is_cancelled = True
        for future in self.futures:
            future.cancel()

    def _submit(self, jobs: Sequence[Job]) -> None:
        listeners = [partial(_notify, self._loop, self._events, index) for index in range(len(jobs))]
        self.futures = self.engine.submit_together(jobs, listeners if self.has_progress else [None] * len(jobs))
        for future, notify in zip(self.futures, listeners, strict=True):
            future.add_done_callback(notify)
        if self._is_cancelled:
            self.cancel()


def _notify(loop: asyncio.AbstractEventLoop, events: asyncio.Queue[Any], index: int, event: Any) -> None:
    with suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(events.put_nowait, (index, event))


async def cancel_when(abandoned: Awaitable[object], work: Awaitable[Outcome]) -> Outcome:
    """The result of `work`, unless `abandoned` ends first."""
    working = asyncio.ensure_future(work)
    watching = asyncio.ensure_future(abandoned)
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            return working.result()
        watching.result()  # A host may raise an error of its own.
        raise ApiError(499, "The request was cancelled.")
    finally:
        working.cancel()
        watching.cancel()


async def until(condition: Callable[[], object]) -> None:
    """Hosts do not announce that a client has gone; they have to be asked."""
    while not condition():
        await asyncio.sleep(POLL_SECONDS)

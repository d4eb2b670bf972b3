"""A request takes a place in the queue before its body is read, and keeps it until its reply has ended.

Each replica has `--max-queue` places for open requests and unfinished jobs. When none is free, a request gets 429 with
`Retry-After`. Slow uploads can keep at most half of the places from small requests. A client that disconnects cancels
its request, unless that made a job.

Bodies over 64 KiB wait in `TMPDIR`, and take turns in memory, up to `body_bytes` in all. Reading one takes about four
times its size, which `--max-memory` does not count.

Some limits are fixed. A form has at most 1,000 fields and 8 files. JSON nests at most 128 deep, and a key has at most
65,536 characters. A JSON schema has at most 1,000,000 characters, and must compile in a second of CPU time.
"""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from tempfile import SpooledTemporaryFile
from typing import Any, BinaryIO, cast
from urllib.parse import unquote_to_bytes

from fastapi import Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from cosmos3.errors import collect_warnings
from cosmos3.quant.tuned import POLICY_KEYS
from cosmos3.request.schema import HINTS
from cosmos3.request.text import UPSAMPLING
from cosmos3.serve.errors import ApiError, bad
from cosmos3.serve.fields import FILE_FIELDS, REFERENCES
from cosmos3.serve.parsing import MAX_DEPTH, check_count, check_nested, load_json, parse_object, without_nulls
from cosmos3.serve.service import Settings

SMALL_BYTES = 2**16  # uvicorn reads this much unasked, so such a body takes its place only once it is here.
SLOWEST_BYTES_PER_SECOND = 2**14
MAX_FILES = 8
MAX_FIELDS = 1000
PIECE = re.compile(rb".{1,65536}[^%]*", re.DOTALL)  # It never ends inside an escape.
# What a form's fields hold, where that is not plain text.
JSON_FIELDS = {"extra_params", "extra_args", "video_params", "lora", "image_reference", "video_reference"}
JSON_FIELDS |= {"additional_config", *POLICY_KEYS}
SWITCHES = {"guardrails", "stream", UPSAMPLING, *HINTS}  # No schema turns text into these booleans.
UPLOAD_FIELDS = {*REFERENCES, *FILE_FIELDS, "control_reference", "image"}


@dataclass(eq=False)
class Body:
    request: Request
    content: UploadFile
    size: int = 0
    has_arrived: bool = False
    warnings: list[str] = field(default_factory=list)  # All that its route has given so far.

    async def disconnected(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass


class Intake:
    """The engine has the last word on its queue. This spares the work for requests that it would refuse."""

    def __init__(self, settings: Settings, count_jobs: Callable[[], int]) -> None:
        self.limits = settings.limits
        self.max_queue = settings.max_queue
        self.count_jobs = count_jobs
        self._queue: set[Body] = set()
        self._websockets = 0
        self._bytes_on_disk = 0
        self._bytes_in_memory = 0
        self._next_turn = asyncio.Lock()
        self._memory_freed = asyncio.Event()

    async def admit(self, request: Request) -> AsyncIterator[Body]:
        """A route's dependency. The request keeps its place until its reply has ended."""
        declared = int(request.headers.get("content-length", 0))
        is_small = declared <= SMALL_BYTES and "transfer-encoding" not in request.headers
        try:
            self._check_size(declared, declared)
            self._check_room(is_small)
        except ApiError:
            await self._discard(request)
            raise
        with SpooledTemporaryFile(SMALL_BYTES) as file:
            body = Body(request, UploadFile(cast(BinaryIO, file)))
            try:
                if not is_small:
                    self._queue.add(body)
                await self._receive(body)
                if is_small:
                    self._check_room(is_small)
                    self._queue.add(body)
                with collect_warnings(body.warnings):
                    yield body
            finally:
                self._queue.discard(body)
                self._bytes_on_disk -= body.size

    async def admit_websocket(self) -> AsyncIterator[None]:
        most = self.limits.connections // 2  # They may rest for ever, so none makes way for a request.
        if self._websockets >= most:
            raise ApiError(429, f"{most} WebSockets are open. Close one.")
        self._websockets += 1
        try:
            yield
        finally:
            self._websockets -= 1

    @asynccontextmanager
    async def parsed(
        self, body: Body, is_form: bool = False, unpack: Callable[[bytes, int], dict[str, Any]] | None = None
    ) -> AsyncIterator[dict[str, Any]]:
        """Large bodies take turns in memory. The fields are emptied afterwards, so a request that waits holds none."""
        size = body.size if body.size > SMALL_BYTES else 0
        if size:
            async with self._next_turn:  # In order, or the largest would wait for ever.
                while self._bytes_in_memory + size > self.limits.body_bytes:
                    self._memory_freed.clear()
                    await self._memory_freed.wait()
        self._bytes_in_memory += size
        items: list[tuple[str, Any]] = []
        sent: dict[str, Any] = {}
        try:
            await body.content.seek(0)
            if is_form:
                items = await self._form_items(body)
                sent = await asyncio.to_thread(_form_fields, items, self.limits.values)
            elif unpack is not None:
                sent = await asyncio.to_thread(unpack, await body.content.read(), self.limits.values)
            else:
                sent = await asyncio.to_thread(_json_fields, body.content.file, self.limits.values)
            yield sent
        finally:
            for _, value in items:
                if isinstance(value, UploadFile):
                    value.file.close()
            sent.clear()
            body.content.file.close()
            self._bytes_in_memory -= size
            self._memory_freed.set()

    async def _receive(self, body: Body) -> None:
        chunks = body.request.stream()
        now = asyncio.get_running_loop().time
        credit = float(self.limits.idle_seconds)  # Waiting spends it, and bytes earn it back.
        while not body.has_arrived:
            deadline = now() + credit
            try:
                async with asyncio.timeout_at(deadline):
                    chunk = await anext(chunks, b"")
            except TimeoutError:
                raise ApiError(408, f"The body came at under {SLOWEST_BYTES_PER_SECOND:,} bytes a second.") from None
            credit = min(deadline - now() + len(chunk) / SLOWEST_BYTES_PER_SECOND, self.limits.idle_seconds)
            self._check_size(body.size + len(chunk), len(chunk))  # A chunked body declares no length.
            body.size += len(chunk)
            self._bytes_on_disk += len(chunk)
            await body.content.write(chunk)
            body.has_arrived = not chunk

    async def _discard(self, request: Request) -> None:
        """urllib reads a refusal only after it has sent all, and would see a broken pipe."""
        if request.headers.get("connection", "").lower() == "close" and "expect" not in request.headers:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.limits.idle_seconds):
                    async for _ in request.stream():
                        pass

    def _check_room(self, is_small: bool) -> None:
        taken = self.count_jobs() + len(self._queue)
        if is_small:  # Slow uploads cannot shut all others out.
            arriving = sum(not body.has_arrived for body in self._queue)
            taken -= max(arriving - self.max_queue // 2, 0)
        if taken >= self.max_queue:
            raise ApiError(429, f"The queue is full, with {self.max_queue} requests. Try again later.")

    def _check_size(self, size: int, more: int) -> None:
        if size > self.limits.body_bytes:
            raise ApiError(413, f"The body is over the limit of {self.limits.body_bytes:,} bytes.")
        most = max(self.limits.upload_bytes, self.limits.body_bytes)
        if size > SMALL_BYTES and self._bytes_on_disk + more > most:
            raise ApiError(429, f"The uploads under way are at the limit of {most:,} bytes. Try again later.")

    async def _form_items(self, body: Body) -> list[tuple[str, Any]]:
        async def chunks() -> AsyncGenerator[bytes, None]:
            while chunk := await body.content.read(4 * SMALL_BYTES):
                yield chunk

        headers = body.request.headers
        match headers.get("content-type", "").partition(";")[0].strip().lower():
            case "application/x-www-form-urlencoded":
                return await asyncio.to_thread(lambda: url_fields(body.content.file.read()))
            case "multipart/form-data":
                most = {"max_files": MAX_FILES, "max_fields": MAX_FIELDS, "max_part_size": self.limits.body_bytes}
                try:
                    form = await MultiPartParser(headers, chunks(), **most).parse()
                except MultiPartException as error:
                    raise ApiError(400, error.message) from None
                return form.multi_items()
        return []


def _json_fields(file: BinaryIO, most: int) -> dict[str, Any]:
    data = file.read()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise bad("body", f"is not valid JSON ({error}).") from None
    del data
    check_count([text], most)
    return without_nulls(parse_object(text, "body"))


def url_fields(data: bytes) -> list[tuple[str, Any]]:
    """As `parse_qsl`, but piece by piece: urllib takes some 200 bytes for each escape in a value, all at once."""

    def text(quoted: bytes) -> str:
        pieces = (unquote_to_bytes(piece[0].replace(b"+", b" ")) for piece in PIECE.finditer(quoted))
        return b"".join(pieces).decode(errors="replace")

    if data.count(b"&") >= MAX_FIELDS:
        raise bad("body", f"has more than {MAX_FIELDS} fields. Send nested values as JSON.")
    fields = (pair.partition(b"=") for pair in data.split(b"&") if pair)
    return [(text(key), text(value)) for key, _, value in fields]


def _form_fields(items: list[tuple[str, Any]], most: int) -> dict[str, Any]:
    """OpenAI's client flattens nested values to `a[b][c]` and `a[b][]`, and vLLM-Omni's clients send JSON."""
    check_count([text for item in items for text in item if isinstance(text, str)], most)
    fields: dict[str, Any] = {}
    for key, value in items:
        if value == "" and key not in ("prompt", "negative_prompt"):  # As FastAPI reads a form: left blank.
            continue
        *parents, leaf = re.findall(r"[^\[\]]+", key) or [key]
        if len(parents) >= MAX_DEPTH:
            raise bad(parents[0], f"is nested more than {MAX_DEPTH} deep.")
        if isinstance(value, UploadFile):
            if key.removesuffix("[]") not in UPLOAD_FIELDS:
                raise bad(key, "must be text, not an upload.")
            value = value.file
        elif parents:
            with suppress(ValueError, RecursionError):
                value = load_json(value)
        elif key in JSON_FIELDS:
            value = parse_object(value, key)
        elif key in SWITCHES and value in ("true", "false", "True", "False"):
            value = value.lower() == "true"
        target = fields
        for parent in parents:
            target = target.setdefault(parent, {})
            if not isinstance(target, dict):
                raise bad(parent, "is given twice. Send it once, as JSON.")
        if key.endswith("[]") and isinstance(target.setdefault(leaf, []), list):
            target[leaf].append(value)
        elif target.setdefault(leaf, value) is not value:
            raise bad(key, "is given twice. Keep one.")
    check_nested(fields, "body")
    return fields

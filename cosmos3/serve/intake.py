"""Reading a body: to the disk as it arrives, and into memory only when its turn comes, off the event loop."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from tempfile import SpooledTemporaryFile
from typing import IO, Any, BinaryIO, cast
from urllib.parse import unquote_to_bytes

from fastapi import Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from cosmos3.serve.admission import SMALL_BYTES
from cosmos3.serve.errors import ApiError, bad
from cosmos3.serve.service import body_fields, check_count
from cosmos3.serve.settings import Limits

MAX_FILES, MAX_FIELDS = 8, 1000
PIECE = re.compile(rb".{1,65536}[^%]*", re.DOTALL)  # It never ends inside an escape.


class Intake:
    """What it yields is emptied when the block ends, so a request that then waits in the queue holds no body."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self._held = limits, 0
        self._next, self._freed = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def json(self, request: Request) -> AsyncIterator[dict[str, Any]]:
        async with self._spooled(request) as body:
            sent = await asyncio.to_thread(self._parse_json, body.file)
            try:
                yield sent
            finally:
                sent.clear()

    @asynccontextmanager
    async def form(self, request: Request) -> AsyncIterator[list[tuple[str, Any]]]:
        async with self._spooled(request) as body:
            items = await self._parse_form(request, body)
            try:
                texts = [text for item in items for text in item if isinstance(text, str)]
                await asyncio.to_thread(check_count, texts, self.limits.values)
                texts.clear()
                yield items
            finally:
                while items:
                    if isinstance(value := items.pop()[1], UploadFile):
                        value.file.close()

    @asynccontextmanager
    async def _spooled(self, request: Request) -> AsyncIterator[UploadFile]:
        """The bodies in memory come to `body_bytes` at most. A slow client holds up none, as it gets no turn yet."""
        with SpooledTemporaryFile(SMALL_BYTES) as file:
            body = UploadFile(cast(BinaryIO, file))
            async for chunk in request.stream():
                await body.write(chunk)
            if size := file.tell() if file.tell() > SMALL_BYTES else 0:
                async with self._next:  # In order, or the largest would wait for ever.
                    while self._held and self._held + size > self.limits.body_bytes:
                        self._freed.clear()
                        await self._freed.wait()
            self._held += size
            try:
                file.seek(0)
                yield body
            finally:
                self._held -= size
                self._freed.set()

    def _parse_json(self, file: IO[bytes]) -> dict[str, Any]:
        data = file.read()
        try:
            text = data.decode(json.detect_encoding(data))
        except UnicodeDecodeError as error:
            raise bad("body", f"is not valid JSON ({error}).") from None
        del data
        check_count([text], self.limits.values)
        return body_fields(text)

    async def _parse_form(self, request: Request, body: UploadFile) -> list[tuple[str, Any]]:
        async def chunks() -> AsyncGenerator[bytes, None]:
            while chunk := await body.read(4 * SMALL_BYTES):
                yield chunk

        match request.headers.get("content-type", "").partition(";")[0].strip().lower():
            case "application/x-www-form-urlencoded":
                return await asyncio.to_thread(lambda: url_fields(body.file.read()))
            case "multipart/form-data":
                most = {"max_files": MAX_FILES, "max_fields": MAX_FIELDS, "max_part_size": self.limits.body_bytes}
                try:
                    return (await MultiPartParser(request.headers, chunks(), **most).parse()).multi_items()
                except MultiPartException as error:
                    raise ApiError(400, error.message) from None
        return []


def url_fields(data: bytes) -> list[tuple[str, Any]]:
    """As `parse_qsl`, but piece by piece: urllib takes some 200 bytes for each escape in a value, all at once."""

    def text(quoted: bytes) -> str:
        pieces = (unquote_to_bytes(piece[0].replace(b"+", b" ")) for piece in PIECE.finditer(quoted))
        return b"".join(pieces).decode(errors="replace")

    if data.count(b"&") >= MAX_FIELDS:
        raise bad("body", f"has more than {MAX_FIELDS} fields. Send nested values as JSON.")
    fields = (field.partition(b"=") for field in data.split(b"&") if field)
    return [(text(key), text(value)) for key, _, value in fields]

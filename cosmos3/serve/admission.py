"""A request takes a place in the queue before its body is read, and the body must then arrive in time."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cosmos3.serve.errors import ApiError
from cosmos3.serve.settings import Settings

SMALL_BYTES = 2**16  # uvicorn reads this much unasked, so such a body takes its place only once it is here.
SLOWEST_BYTES_PER_SECOND = 2**14


@dataclass(eq=False)
class Place:
    is_small: bool
    size: int = 0
    has_arrived: bool = False


class Admission:
    """The engine has the last word on its queue. This spares the work for requests that it would refuse."""

    def __init__(self, app: ASGIApp, settings: Settings, jobs: Callable[[], int]) -> None:
        self.app, self.limits, self.max_queue, self.jobs = app, settings.limits, settings.max_queue, jobs
        self.places: set[Place] = set()
        self.bytes = self.websockets = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await self._websocket(scope, receive, send)
        elif scope.get("method") == "POST":
            await self._post(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    async def _websocket(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.websockets >= (most := self.limits.connections // 2):  # They may rest for ever, so none makes way.
            return await ApiError(429, f"{most} WebSockets are open. Close one.").response()(scope, receive, send)
        self.websockets += 1
        try:
            await self.app(scope, receive, send)
        finally:
            self.websockets -= 1

    async def _post(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, now = Headers(scope=scope), asyncio.get_running_loop().time
        declared = int(headers.get("content-length", 0))
        place = Place(is_small=declared <= SMALL_BYTES and "transfer-encoding" not in headers)
        try:
            self._check_size(declared, declared)
            self._check_room(place)
        except ApiError as refusal:
            if headers.get("connection", "").lower() == "close" and "expect" not in headers:
                await self._discard(receive)  # urllib would see a broken pipe, as it reads only after it has sent all.
            return await refusal.response()(scope, receive, send)
        credit = float(self.limits.idle_seconds)  # Waiting spends it, and bytes earn it back.

        async def timed() -> Message:
            nonlocal credit
            if place.has_arrived:
                return await receive()
            try:
                async with asyncio.timeout_at(deadline := now() + credit):
                    message = await receive()
            except TimeoutError:
                raise ApiError(408, f"The body came at under {SLOWEST_BYTES_PER_SECOND:,} bytes a second.") from None
            size = len(message.get("body", b""))
            credit = min(deadline - now() + size / SLOWEST_BYTES_PER_SECOND, self.limits.idle_seconds)
            self._check_size(place.size + size, size)  # A chunked body declares no length.
            place.size, self.bytes = place.size + size, self.bytes + size
            place.has_arrived = not message.get("more_body")
            if place.is_small and place.has_arrived:
                self._check_room(place)
                self.places.add(place)
            return message

        async def leaving(message: Message) -> None:  # Before the reply ends, as the client's next request may follow.
            if message["type"] == "http.response.body" and not message.get("more_body"):
                self._release(place)
            await send(message)

        if not place.is_small:
            self.places.add(place)
        try:
            await self.app(scope, timed, leaving)
        finally:
            self._release(place)

    async def _discard(self, receive: Receive) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self.limits.idle_seconds):
                while (await receive()).get("more_body"):
                    pass

    def _release(self, place: Place) -> None:
        self.places.discard(place)
        place.size, self.bytes = 0, self.bytes - place.size

    def _check_room(self, place: Place) -> None:
        arriving = sum(not other.has_arrived for other in self.places)
        yielded = max(arriving - self.max_queue // 2, 0) if place.is_small else 0  # Slow uploads cannot shut all out.
        if self.jobs() + len(self.places) - yielded >= self.max_queue:
            raise ApiError(429, f"The queue is full, with {self.max_queue} requests. Try again later.")

    def _check_size(self, size: int, more: int) -> None:
        if size > self.limits.body_bytes:
            raise ApiError(413, f"The body is over the limit of {self.limits.body_bytes:,} bytes.")
        if size > SMALL_BYTES and self.bytes + more > (most := max(self.limits.upload_bytes, self.limits.body_bytes)):
            raise ApiError(429, f"The uploads under way are at the limit of {most:,} bytes. Try again later.")

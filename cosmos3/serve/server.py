"""uvicorn, with connections that can neither use up the process's files nor keep it waiting for ever.

uvicorn waits without end for a request's headers, and for a client to read. It also gathers each WebSocket message
whole before the application sees any of it. So the listening socket keeps the connections that it accepts, and an ASGI
middleware tells it when the server waits for one, and when it is done with a message.
"""

import asyncio
import gc
import logging
import resource
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import psutil
import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cosmos3.serve.service import Limits

GRACE_SECONDS = 10  # For the replies under way when the server is told to stop.
SPARE_FILES = 64  # For weights, media and the job store.
LOGGERS = ("uvicorn.error", "asyncio", "python_multipart.multipart")  # Clients can make these write.
REPEATS_PER_MINUTE = 10
PIECE_BYTES = 2**16  # Of a reply. A client must read this much in `idle_seconds`.
NEW_SECONDS = 0.1  # For so long, a silent connection may only be one that we have not read yet.
CLOSING_SECONDS = 0.2  # By then uvicorn has let go of a connection that has ended.


def connections_allowed(wanted: int) -> int:
    """Raises the process's limit on open files if it may. Each connection can need a file for its body or its reply."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    taken = psutil.Process().num_fds() + SPARE_FILES
    files = taken + 2 * wanted if hard == resource.RLIM_INFINITY else min(taken + 2 * wanted, hard)
    if 0 <= soft < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return max((files - taken) // 2, 2)


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, listening: socket.socket, limits: Limits) -> None:
        self.listener = Listener(app, listening, limits)
        config = uvicorn.Config(
            self.listener.serve,
            interface="asgi3",
            loop="asyncio",  # uvloop would not call the listener's `accept`.
            proxy_headers=False,  # A connection is known by its true address.
            log_level="warning",
            ws="websockets-sansio",  # It reads no further while a message waits.
            ws_max_size=limits.body_bytes,
            ws_ping_timeout=None,  # Pings wait behind unread frames. TCP still notices when they cannot be delivered.
            ws_per_message_deflate=False,  # It would compress every raw frame on the event loop.
            timeout_graceful_shutdown=GRACE_SECONDS,
            timeout_notify=0,  # So `callback_notify` is called every second.
        )
        super().__init__(config)
        for name in LOGGERS:
            logging.getLogger(name).addFilter(_REPEATS)

    def run_until(self, find_failure: Callable[[], Exception | None] = lambda: None) -> Exception | None:
        """Serve until a signal comes, or until there is a failure, which is returned."""
        failure = None

        async def check() -> None:
            nonlocal failure
            failure = find_failure()
            self.should_exit |= failure is not None

        self.config.callback_notify = check
        with self.listener:
            self.run([self.listener])
        return failure


class Connection(socket.socket):
    def __init__(self, accepted: socket.socket, on_large_message: Callable[[], None]) -> None:
        super().__init__(fileno=accepted.detach())
        self.on_large_message = on_large_message
        self.arriving_bytes = 0  # Since the application last took a message.
        self.taken_bytes = 0  # Of the WebSocket message that it has taken, until it asks for the next.
        self.is_websocket = False
        self.requests = 0
        self.waiting_since: float | None = None  # None while it is the server's turn.
        self._timer: asyncio.TimerHandle | None = None

    def recv(self, size: int, flags: int = 0) -> bytes:
        data = super().recv(size, flags)
        self.arriving_bytes += len(data)
        if self.is_websocket and self.arriving_bytes > PIECE_BYTES:
            self.on_large_message()
        return data

    def start_waiting(self, seconds: float | None) -> None:
        self.stop_waiting()
        self.waiting_since = time.monotonic()
        if seconds is not None:
            self._timer = asyncio.get_running_loop().call_later(seconds, self.drop)

    def stop_waiting(self) -> None:
        self.waiting_since = None
        if self._timer is not None:
            self._timer.cancel()

    def drop(self) -> None:
        """To uvicorn it looks as if the client had left."""
        with suppress(OSError):
            self.shutdown(socket.SHUT_RDWR)


class Listener(socket.socket):
    def __init__(self, app: ASGIApp, listening: socket.socket, limits: Limits) -> None:
        super().__init__(fileno=listening.detach())
        self.app = app
        self.limits = limits
        self._connections: dict[Any, Connection] = {}  # By the addresses of both ends.
        self._websockets: set[Connection] = set()  # Also those whose client has left, while they hold a message.
        self._abandoned_bytes = 0  # Of messages that never ended, since garbage was last collected.

    def accept(self) -> tuple[socket.socket, Any]:
        if len(self._connections) >= self.limits.connections:
            self._connections = {ends: each for ends, each in self._connections.items() if each.fileno() >= 0}
        if len(self._connections) >= self.limits.connections:
            self._make_way()
            raise BlockingIOError  # asyncio calls it again in the loop's next turn.
        accepted, address = super().accept()
        # Or the kernel would take megabytes ahead, and a slow reader would seem to stand still while they drain.
        accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, PIECE_BYTES)
        connection = Connection(accepted, self._limit_messages)
        connection.start_waiting(self.limits.idle_seconds)
        self._connections[address[:2], connection.getsockname()[:2]] = connection
        return connection, address

    def _make_way(self) -> None:
        """Drop the connection that has kept us waiting longest. If all wait for us, turn the new one away."""
        waiting = {each.waiting_since: each for each in self._connections.values() if each.waiting_since is not None}
        if not waiting:
            newest, _ = super().accept()
            newest.close()
        elif time.monotonic() - min(waiting) > NEW_SECONDS:
            waiting[min(waiting)].drop()

    def _limit_messages(self) -> None:
        """The largest goes, or a few messages that never end would shut all others out."""
        most = max(self.limits.socket_bytes, 2 * self.limits.body_bytes)
        if sum(each.arriving_bytes + each.taken_bytes for each in self._websockets) > most:
            logging.getLogger("uvicorn.error").warning("A WebSocket was closed, past --limit socket_bytes=%d.", most)
            largest = max(self._websockets, key=lambda each: each.arriving_bytes)
            self._abandon_message(largest)
            largest.drop()

    def _abandon_message(self, connection: Connection) -> None:
        """uvicorn's parser holds it in a reference cycle, and Python collects those by their number, not their size."""
        self._abandoned_bytes += connection.arriving_bytes
        connection.arriving_bytes = 0
        if self._abandoned_bytes > self.limits.body_bytes:
            self._abandoned_bytes = 0
            asyncio.get_running_loop().call_later(CLOSING_SECONDS, gc.collect)

    async def serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = self._connections.get((scope.get("client"), scope.get("server")))
        if connection is None:  # The lifespan, or a client that has left.
            return await self.app(scope, receive, send)
        expects_body = True

        async def receiving_message() -> Message:
            connection.taken_bytes = 0
            message = await receive()
            if message["type"] == "websocket.disconnect":
                self._abandon_message(connection)
            connection.taken_bytes = connection.arriving_bytes
            connection.arriving_bytes = 0
            return message

        async def receiving_body() -> Message:
            nonlocal expects_body
            if not expects_body:
                return await receive()
            connection.start_waiting(None)  # `Intake` times the body.
            message = await receive()
            connection.stop_waiting()
            expects_body = message.get("more_body", False)
            return message

        async def sending(message: Message) -> None:
            for piece in _pieces(message):
                connection.start_waiting(self.limits.idle_seconds)
                await send(piece)
                connection.stop_waiting()

        if scope["type"] == "websocket":
            connection.is_websocket = True
            connection.arriving_bytes = 0  # It may have carried bodies before.
            self._websockets.add(connection)
        connection.requests += 1
        connection.stop_waiting()
        try:
            await self.app(scope, receiving_message if connection.is_websocket else receiving_body, sending)
        finally:
            self._websockets.discard(connection)
            connection.requests -= 1
            if not connection.requests:
                connection.start_waiting(self.limits.idle_seconds)


def _pieces(message: Message) -> Iterator[Message]:
    """uvicorn buffers a body of any size at once, and waits for the client only before the next."""
    body = message.get("body", b"")
    last = max(len(body) - PIECE_BYTES, 0)
    for start in range(0, last, PIECE_BYTES):
        yield {**message, "body": body[start : min(start + PIECE_BYTES, last)], "more_body": True}
    yield {**message, "body": body[last:]} if last else message


class _Repeats(logging.Filter):
    """Passes only so many records a minute from one line of code about one kind of error."""

    def __init__(self) -> None:
        super().__init__()
        self._since = time.monotonic()
        self._counts = Counter[object]()

    def filter(self, record: logging.LogRecord) -> bool:
        if time.monotonic() - self._since > 60:
            self._since = time.monotonic()
            self._counts.clear()
        key = (record.pathname, record.lineno, record.exc_info and record.exc_info[0])
        self._counts[key] += 1
        return self._counts[key] <= REPEATS_PER_MINUTE


_REPEATS = _Repeats()

"""uvicorn, with connections that can neither use up the process's files nor keep it waiting for ever."""

import asyncio
import logging
import resource
import socket
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

import h11
import psutil
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from cosmos3.serve.settings import Limits

GRACE_SECONDS = 10  # For the replies under way when the server is told to stop.
SPARE_FILES = 64  # For weights, media and the job store.
LOGGERS = ("uvicorn.error", "asyncio", "python_multipart.multipart")  # Clients can make these write.
REPEATS_PER_MINUTE = 10


def connections_allowed(wanted: int) -> int:
    """Raises the process's limit on open files if it may. Each connection can need a file for its body or its reply."""
    (soft, hard), taken = resource.getrlimit(resource.RLIMIT_NOFILE), psutil.Process().num_fds() + SPARE_FILES
    files = taken + 2 * wanted if hard == resource.RLIM_INFINITY else min(taken + 2 * wanted, hard)
    if 0 <= soft < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return max((files - taken) // 2, 2)


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, listening: socket.socket, limits: Limits) -> None:
        self.listener = Listener(listening, limits)
        config = uvicorn.Config(
            app,
            loop="asyncio",  # uvloop would not call the listener's `accept`.
            http=cast(Any, partial(Connection, self.listener)),
            log_level="warning",
            ws_max_size=limits.body_bytes,
            ws_per_message_deflate=False,  # It would compress every raw frame on the event loop.
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        super().__init__(config)
        for name in LOGGERS:
            logging.getLogger(name).addFilter(_REPEATS)

    def run_on_listener(self) -> None:
        with self.listener:
            self.run([self.listener])


class Listener(socket.socket):
    """When it is full, the connection whose client has kept us waiting longest makes way for the new one."""

    def __init__(self, listening: socket.socket, limits: Limits) -> None:
        super().__init__(fileno=listening.detach())
        self.limits = limits
        self.connections: set[Connection] = set()
        self.starting = 0  # Accepted, and about to be among `connections`.
        self._sockets: list[socket.socket] = []  # WebSockets' too.

    def accept(self) -> tuple[socket.socket, Any]:
        """After a `BlockingIOError`, asyncio calls it again in the loop's next turn."""
        if len(self._sockets) >= self.limits.connections:
            self._sockets = [accepted for accepted in self._sockets if accepted.fileno() >= 0]
        if len(self._sockets) >= self.limits.connections:
            if self.starting:
                raise BlockingIOError
            if idle := [connection for connection in self.connections if connection.waits_for_client]:
                min(idle, key=lambda connection: connection.heard_at).transport.abort()
            else:
                super().accept()[0].close()
            raise BlockingIOError
        accepted, address = super().accept()
        self._sockets.append(accepted)
        self.starting += 1
        return accepted, address


class Connection(H11Protocol):
    """uvicorn waits without end for a request's headers, and for a client to read. `Admission` times the body."""

    def __init__(self, listener: Listener, **options: Any) -> None:
        super().__init__(**options)
        self.listener, self.app = listener, partial(self._serve, self.app)
        self.heard_at, self._requests, self._unsent = time.monotonic(), 0, 0
        self._timer = self.loop.call_later(listener.limits.idle_seconds, self._check)
        listener.starting -= 1

    @property
    def waits_for_client(self) -> bool:
        is_sending = self.conn.their_state is h11.SEND_BODY
        return not self._requests or is_sending or self.transport.get_write_buffer_size() > 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.listener.connections.add(self)

    def data_received(self, data: bytes) -> None:
        self.heard_at = time.monotonic()
        super().data_received(data)

    def resume_writing(self) -> None:
        self.heard_at, self._unsent = time.monotonic(), 0
        super().resume_writing()

    def handle_websocket_upgrade(self, event: h11.Request) -> None:
        self._leave()
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Closing waits for what is unsent, which a stalled client never takes.
            patience = min(1000 * self.listener.limits.idle_seconds, 2**31 - 1)
            self.transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, patience)
        super().handle_websocket_upgrade(event)

    def connection_lost(self, exc: Exception | None) -> None:
        self._leave()
        super().connection_lost(exc)

    def _leave(self) -> None:
        self.listener.connections.discard(self)
        self._timer.cancel()

    async def _serve(self, app: Callable[..., Awaitable[None]], *exchange: Any) -> None:
        self._requests += 1
        try:
            await app(*exchange)
        finally:
            self._requests -= 1
            self.heard_at, self._unsent = time.monotonic(), 0
            self._restart_timer()

    def _restart_timer(self) -> None:
        self._timer.cancel()
        if self in self.listener.connections:
            self._timer = self.loop.call_later(self.listener.limits.idle_seconds, self._check)

    def _check(self) -> None:
        before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        is_unread, is_unused = 0 < self._unsent == before, not self._unsent and not self._requests
        if is_unread or is_unused:
            self.transport.abort()
        else:
            self._restart_timer()


class _Repeats(logging.Filter):
    """Passes only so many records a minute from one line of code about one kind of error."""

    def __init__(self) -> None:
        super().__init__()
        self._since, self._counts = time.monotonic(), Counter[object]()

    def filter(self, record: logging.LogRecord) -> bool:
        if time.monotonic() - self._since > 60:
            self._since, self._counts = time.monotonic(), Counter()
        self._counts[key := (record.pathname, record.lineno, record.exc_info and record.exc_info[0])] += 1
        return self._counts[key] <= REPEATS_PER_MINUTE


_REPEATS = _Repeats()

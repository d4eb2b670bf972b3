"""One client's session: events come in while chunks are made and sent.

It holds the chunk that is being sent and the next, and no more. So a client that reads slowly only slows itself.
"""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np
from fastapi import WebSocket, WebSocketDisconnect

from cosmos3.api import call
from cosmos3.engine.interface import EngineStopped
from cosmos3.errors import GenerationError, InputError, collect_warnings
from cosmos3.serve.errors import ApiError
from cosmos3.serve.live import messages
from cosmos3.serve.live.actions import Chunk, FreeRunning, LockStep
from cosmos3.serve.live.frames import FrameFormat
from cosmos3.serve.live.messages import Event, Init, NewPrompt, States
from cosmos3.serve.live.opening import World
from cosmos3.serve.service import Service

DONE, REFUSED, FAILED = 1000, 1008, 1011  # Close codes.
EXPECTED = (ApiError, InputError, GenerationError)
MAX_WARNINGS = 16  # Of one chunk.


class Closing(Exception):
    def __init__(self, code: int, reason: str) -> None:
        self.code, self.reason = code, reason


class Line:
    """The socket. Both directions raise `WebSocketDisconnect` once the client is gone."""

    def __init__(self, socket: WebSocket, service: Service) -> None:
        self.socket, self.service, self.patience = socket, service, service.settings.limits.idle_seconds
        self._turn = asyncio.Lock()  # Nothing may come between a header and its payload.

    async def receive(self) -> bytes | None:
        if (message := await self.socket.receive())["type"] != "websocket.receive":
            raise WebSocketDisconnect
        return message.get("bytes")

    async def send(self, *parts: bytes) -> None:
        async with self._turn:
            for part in parts:
                try:
                    async with asyncio.timeout(self.patience):
                        await self.socket.send_bytes(part)
                except (TimeoutError, RuntimeError):  # It has stopped reading, or has left.
                    raise WebSocketDisconnect from None

    async def complain(self, error: Exception, event_id: Any = None) -> None:
        if not isinstance(error, EXPECTED):
            logging.getLogger("uvicorn.error").error("A live session failed.", exc_info=error)
        content = self.service.public(error).body["error"]["message"].removeprefix(f"{call.SOURCE}: ")
        about = {"event_id": event_id} if type(event_id) is int else {}
        await self.send(msgpack.packb({"type": "error", "content": content, **about}))

    async def refuse(self, problem: str) -> Closing:
        await self.complain(ApiError(400, problem))
        return Closing(REFUSED, problem)


@dataclass(frozen=True)
class Made:
    index: int
    event_id: int | None
    frames: np.ndarray
    started: float
    pace_seconds: float
    model_seconds: float


@dataclass
class LiveSession:
    line: Line
    threads: Executor
    init: Init
    world: World
    actions: FreeRunning | LockStep
    warnings: list[str]

    def __post_init__(self) -> None:
        init, self.id = self.init, uuid.uuid4().hex
        self.format = FrameFormat(init.realtime_output_format, init.output_compression, init.realtime_preview_max_width)
        self._heard, self._made = asyncio.Event(), asyncio.Queue[Made](1)

    async def run(self) -> None:
        """It ends by raising `Closing` or `WebSocketDisconnect`."""
        first = self.world.frame[None]
        tasks = [asyncio.create_task(work) for work in (self._listen(), self._make(), self._deliver(first))]
        try:
            await next(asyncio.as_completed(tasks))
        finally:
            self.world.close()  # Which stops a step that is running.
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _listen(self) -> None:
        while True:
            message, sent = await self.line.receive(), {}
            try:
                sent = await asyncio.to_thread(messages.read, message, self.world.limits.values)
                (await asyncio.to_thread(self._understand, sent))()
                self._heard.set()
            except EXPECTED as error:
                await self.line.complain(error, sent.get("event_id"))

    def _understand(self, sent: dict[Any, Any]) -> Callable[[], None]:
        """Checks an event, off the event loop, and returns what applies it."""
        event, actions = messages.parse(Event, sent), self.actions
        payload, id = event.payload, event.event_id
        if event.kind == "prompt":
            prompt = messages.parse(NewPrompt, {"payload": payload}).payload
            return lambda: actions.add_prompt(prompt)
        with collect_warnings([]):  # The step gives them again.
            if isinstance(payload, dict):
                rows = [each.actions for each in messages.parse(States, payload, "payload").transitions]
                rows = rows and self.world.checked(rows, "payload.transitions")
                return lambda: actions.add_states(rows, id)
            if isinstance(payload, list) and (not payload or isinstance(payload[0], list)):
                rows = self.world.checked(payload, "payload")
                return lambda: actions.add_script(rows, id)
            rows = self.world.checked([payload], "payload")
            return lambda: actions.add_row(rows[0], id)

    async def _make(self) -> None:
        index, due, seconds = 0, time.monotonic(), self.world.chunk_shape[0] / self.world.fps
        while index != self.init.max_chunks:
            # The wait comes before the actions are read, so that pacing does not make them stale.
            await asyncio.sleep(waited := max(due - time.monotonic(), 0))
            chunk, started = await self._next_chunk(), time.monotonic()
            if self.init.realtime_output_pacing:
                due = max(due + seconds, started)
            if (frames := await self._try(chunk)) is not None:
                model_seconds = time.monotonic() - started
                await self._made.join()
                self._made.put_nowait(Made(index, chunk.event_id, frames, started, waited, model_seconds))
                index += 1
        await self._made.join()
        raise Closing(DONE, "generation complete")

    async def _next_chunk(self) -> Chunk:
        while (chunk := self.actions.take()) is None:
            self._heard.clear()
            await self._made.join()  # It cannot answer frames that it does not have yet.
            try:
                async with asyncio.timeout(self.line.patience):
                    await self._heard.wait()
            except TimeoutError:
                raise await self.line.refuse(f"No action came for {self.line.patience} s.") from None
        return chunk

    async def _try(self, chunk: Chunk) -> np.ndarray | None:
        """After a step that fails, the world is as it was. In lock-step the client can then try other actions."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self.threads, self._step, chunk)
        except (InputError, ApiError, GenerationError) as error:
            await self._made.join()
            if chunk.prompt is not None and isinstance(error, InputError):
                await self.line.complain(error)
                return await self._try(chunk._replace(prompt=None))
            if isinstance(self.actions, LockStep):
                self.actions.clear()  # They were meant to follow this chunk.
            await self.line.complain(error, chunk.event_id)
            if isinstance(self.actions, LockStep) and not isinstance(error, EngineStopped):
                return None
            raise Closing(FAILED if isinstance(error, GenerationError) else REFUSED, "generation failed") from None

    def _step(self, chunk: Chunk) -> np.ndarray:
        warnings: list[str] = []
        with collect_warnings(warnings):
            frames = self.world.step(chunk.rows, chunk.prompt)
        self.warnings += warnings
        return frames

    async def _deliver(self, first: np.ndarray) -> None:
        """Chunk 0 begins with the first frame. In lock-step that goes ahead, as a policy must see it to act."""
        ahead, shape = list[bytes](), self.world.chunk_shape
        if self.init.lock_step:
            about = self._about(0, None) | {"chunk_shape": shape}
            ahead = await asyncio.to_thread(self.format.pack, first, about, after=self.format.batches(shape[0]))
            await self.line.send(*ahead)
        while True:
            made, began = await self._made.get(), time.monotonic()
            about, frames = self._about(made.index, made.event_id), made.frames
            if made.index == 0 and not ahead:
                frames = np.concatenate([first, frames])
            parts = await asyncio.to_thread(self.format.pack, frames, about, before=(before := len(ahead[:1])))
            packed = time.monotonic()
            await self.line.send(*parts)
            times = {
                "scheduler_forward_ms": made.model_seconds,
                "pace_wait_ms": made.pace_seconds,
                "raw_payload_build_ms": packed - began,
                "ws_write_ms": time.monotonic() - packed,
                "chunk_total_ms": time.monotonic() - made.started,
            }
            stats = {
                "type": "chunk_stats",
                "session_id": self.id,
                **about,
                **{name: round(1000 * seconds) for name, seconds in times.items()},
                "num_batches": before + self.format.batches(len(frames)),
                "num_frames": before + len(frames),
                "raw_bytes": (before + len(frames)) * first.nbytes,
                "ws_payload_bytes": sum(map(len, ahead + parts)),
                "content_type": self.format.content_type,
            }
            if warnings := [self.warnings.pop(0)[:300] for _ in self.warnings[:]]:
                stats["warnings"] = warnings[:MAX_WARNINGS]
            await self.line.send(msgpack.packb(stats))
            ahead = []
            self._made.task_done()

    def _about(self, index: int, event_id: int | None) -> dict[str, Any]:
        return {"request_id": f"{self.id}_{index}", "chunk_index": index, "event_id": event_id}

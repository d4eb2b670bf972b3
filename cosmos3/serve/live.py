"""The WebSocket `/v1/realtime_video/generate` steps a world: actions go in, and frames come back as they are made.

It speaks SGLang's protocol, in binary msgpack. A **free-running** session makes one chunk of frames after another,
whether or not actions come. We add a **lock-step** mode, which waits for them. Its frames are those of `pipe.rollout`
with the same seed and actions, though sessions that share a pass can differ in the last bits. The socket has not run on
a GPU or with NVIDIA's weights. This client works with `cosmos3 serve --model tiny-sim`:

```python
import msgpack
import numpy as np
from websockets.sync.client import connect


def frames(socket):
    header = msgpack.unpackb(socket.recv())
    if header["type"] == "error":
        raise RuntimeError(header["content"])
    pixels = header.get("payload") or socket.recv()
    return np.frombuffer(pixels, np.uint8).reshape(-1, header["height"], header["width"], 3)


with connect("ws://127.0.0.1:8000/v1/realtime_video/generate", max_size=None) as socket:
    socket.send(msgpack.packb({"type": "init", "prompt": "A red ball.", "seed": 0, "lock_step": True}))
    seen = frames(socket)  # The first frame.
    for _ in range(3):
        socket.send(msgpack.packb({"type": "event", "kind": "action", "payload": [[1, 0]] * 4}))
        seen, stats = frames(socket), msgpack.unpackb(socket.recv())
        print(seen.shape, stats["chunk_total_ms"])
```
"""

import asyncio
import copy
import logging
import time
import uuid
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgpack
import numpy as np
from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from cosmos3.api import call
from cosmos3.api.rollout import Rollout
from cosmos3.checkpoint.causal import read_row_layout
from cosmos3.engine.interface import EngineStopped
from cosmos3.errors import GenerationError, InputError, collect_warnings, warn
from cosmos3.media.read import read_image
from cosmos3.model.streams import FRAMES_PER_LATENT
from cosmos3.pipelines.anchoring import Anchor
from cosmos3.pipelines.modes import simulator_for
from cosmos3.request.locations import media_kind
from cosmos3.request.sources import ConfigSource, stack
from cosmos3.serve import live_protocol as protocol
from cosmos3.serve.access import SUBPROTOCOL
from cosmos3.serve.errors import EXPECTED, SOURCE, ApiError, bad
from cosmos3.serve.fields import FILE_FIELDS, REFERENCES, Uploads, temporary_uploads, translate
from cosmos3.serve.live_protocol import MAX_WAITING_ROWS, ChunkActions, FrameFormat, FreeRunning, Init, LockStep, Row
from cosmos3.serve.parsing import check_nested, unpack_map, validate, without_nulls
from cosmos3.serve.rendering import LENGTH_AND_SIZE, check_limits, parse_fields, without
from cosmos3.serve.service import Service

DONE, REFUSED, FAILED = 1000, 1008, 1011  # Close codes.
PLACE_SECONDS = 1  # A client that reconnects may be here before its old session has ended.
MAX_MESSAGE_BYTES = 2**23  # Over three times what the most rows of the widest model take.
TOO_LARGE = f"The message is over the limit of {MAX_MESSAGE_BYTES:,} bytes, which only an init's first_frame may pass."
MAX_WARNINGS = 16  # Of one chunk.
DEFAULT_SEED = 42
LENGTHS = ("num_frames", "max_frames", "seconds")
NOT_TAKEN = {*REFERENCES, *FILE_FIELDS, "control_reference", "action", "actions", "domain_names"}
NOT_TAKEN |= {"extra_params", "extra_args", "video_params"}


class Closing(Exception):
    """Its arguments are the close code and the reason."""


class LiveSocket:
    """Both directions raise `WebSocketDisconnect` once the client is gone."""

    def __init__(self, socket: WebSocket, service: Service) -> None:
        self.socket = socket
        self.service = service
        self.limits = service.settings.limits
        self._turn = asyncio.Lock()  # Nothing may come between a header and its payload.

    async def receive(self, is_init: bool = False) -> dict[Any, Any]:
        message = await self.socket.receive()
        if message["type"] != "websocket.receive":
            raise WebSocketDisconnect
        excess = len(message.get("bytes") or b"") - MAX_MESSAGE_BYTES
        if excess > 0 and not is_init:
            raise InputError(TOO_LARGE)
        sent = await asyncio.to_thread(unpack_map, message.get("bytes"), self.limits.values, "a map")
        image = sent.get("first_frame")
        if excess > (len(image) if isinstance(image, str | bytes) else 0):
            raise InputError(TOO_LARGE)
        await asyncio.to_thread(check_nested, sent, "The message")
        return without_nulls(sent)

    async def send(self, *parts: bytes) -> None:
        async with self._turn:
            try:
                for part in parts:
                    await self.socket.send_bytes(part)
            except RuntimeError:  # It has left.
                raise WebSocketDisconnect from None

    async def complain(self, error: Exception, event_id: Any = None) -> None:
        if not isinstance(error, EXPECTED):
            logging.getLogger("uvicorn.error").error("A live session failed.", exc_info=error)
        content = self.service.public(error).message.removeprefix(f"{call.SOURCE}: ")
        about = {"event_id": event_id} if type(event_id) is int else {}
        await self.send(msgpack.packb({"type": "error", "content": content, **about}))

    async def close_unless(self, awaited: Awaitable[Any], seconds: float, problem: str) -> Any:
        """Wait so long for it, and then give the client the `problem` and close."""
        with suppress(TimeoutError):
            return await asyncio.wait_for(awaited, seconds)
        await self.complain(ApiError(400, problem))
        raise Closing(REFUSED, problem)


def live_routes(service: Service) -> APIRouter:
    router = APIRouter()
    limits = service.settings.limits
    places = asyncio.Semaphore(limits.sessions)
    # Steps block. In asyncio's own few threads they would wait for each other, and hold up every other route.
    threads = ThreadPoolExecutor(limits.sessions, "cosmos3-live")

    async def play(socket: LiveSocket) -> None:
        silent = f"No init came for {limits.idle_seconds} s."
        init = validate(Init, await socket.close_unless(socket.receive(is_init=True), limits.idle_seconds, silent))
        full = f"The server is at its limit of {limits.sessions} live sessions."
        await socket.close_unless(places.acquire(), PLACE_SECONDS, full)
        try:
            session = await asyncio.get_running_loop().run_in_executor(threads, LiveSession, socket, threads, init)
            await session.run()
        finally:
            places.release()

    async def converse(socket: LiveSocket) -> tuple[Any, ...]:
        while True:
            try:
                await play(socket)
            except Closing as closing:
                return closing.args
            except WebSocketDisconnect:
                raise
            except Exception as error:
                await socket.complain(error)
                if not isinstance(error, EXPECTED):
                    return FAILED, "generation failed"

    @router.websocket("/v1/realtime_video/generate")
    async def live(socket: WebSocket) -> None:
        await socket.accept(SUBPROTOCOL if SUBPROTOCOL in socket.scope.get("subprotocols", ()) else None)
        with suppress(WebSocketDisconnect):
            code, reason = await converse(LiveSocket(socket, service))
            with suppress(RuntimeError):  # It has left.
                await socket.close(code, reason)

    return router


class MadeChunk(NamedTuple):
    number: int
    event_id: int | None
    frames: np.ndarray
    started: float
    pace_seconds: float
    model_seconds: float


class LiveSession:
    """After a bad `init`, send another. A bad event leaves the session as it was.

    Up to 4,096 rows and 64 prompts may wait. A prompt may have 65,536 characters, and a message 8 MiB besides its
    `first_frame`. The server's guardrail checks every prompt and every generated frame, and a session cannot turn it
    off. If it blocks a new prompt, the session goes on with the old one.

    A chunk fails if its frames are blocked, if it passes `--timeout`, or at the end of a history that has no window. In
    lock-step, the world then stays at its last frame and all waiting rows are dropped, so you can try other actions. A
    free-running session closes, with code 1008 at the end of the history and otherwise with 1011. The socket closes
    with 1000 after `max_chunks`. It closes with 1008 past the [limit](#limits) on `sessions`, or after `idle_seconds`
    without an `init` or, in lock-step, without an event.

    A session holds only the chunk that is being sent and the next, so a client that reads slowly slows only itself. The
    answers to its pings wait behind its unread frames, so such a client must not time them out. With Python's
    `websockets`, which would close after 20 s, pass `ping_interval=None`.
    """

    def __init__(self, socket: LiveSocket, threads: Executor, init: Init) -> None:
        """It reads the image and makes the first frame, so it blocks."""
        self.socket = socket
        self.threads = threads
        self.init = init
        self.id = uuid.uuid4().hex
        self.format = FrameFormat(init.realtime_output_format, init.output_compression, init.realtime_preview_max_width)
        self.warnings: list[str] = []
        self._heard = asyncio.Event()
        self._made = asyncio.Queue[MadeChunk](1)
        with collect_warnings(self.warnings):
            self.rollout = _open_rollout(socket.service, init)
            size, _ = self.rollout.chunk_shape
            self.anchor = None if init.lock_step else self._first_anchor()
            self.actions = FreeRunning(size, self.anchor.layout.still.tolist()) if self.anchor else LockStep(size)
            script = init.condition_inputs.action_rows
            if script is not None:
                self.actions.add_script(self._checked(script, "condition_inputs.action_rows"), None)
        init.first_frame = None  # Or it would stay in memory for as long as the session.

    def _first_anchor(self) -> Anchor:
        request = self.rollout.request
        checkpoint = self.socket.service.engine.checkpoint
        try:
            layout = read_row_layout(checkpoint.source, checkpoint.profile, request.domain_name or "")
        except InputError as error:
            raise InputError(f"{error} Or set lock_step, which needs no idle action.") from None
        is_left_to_rollout = request.action_format == "motion"
        return Anchor(layout._replace(unified=None) if is_left_to_rollout else layout)

    def _checked(self, rows: list[Any], name: str) -> list[Row]:
        """So that a bad row is refused when it comes, and never reaches a chunk."""
        if not 0 < len(rows) <= MAX_WAITING_ROWS:
            raise bad(name, f"has {len(rows)} rows, but must have 1 to {MAX_WAITING_ROWS}.")
        if not all(isinstance(row, list) for row in rows):
            raise bad(name, f"must be a list of rows, each of {self.rollout.chunk_shape[1]} numbers.")
        self.rollout.check_actions(rows, name)
        return rows

    async def run(self) -> None:
        """It ends by raising `Closing` or `WebSocketDisconnect`."""
        first = self.rollout.frame[None]
        tasks = [asyncio.create_task(work) for work in (self._listen(), self._make(), self._deliver(first))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            error = done.pop().exception()
            assert error is not None
            raise copy.copy(error) from error  # In a cycle with this frame, the task's own would keep the session.
        finally:
            self.rollout.close()  # Which stops a step that is running.
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _listen(self) -> None:
        while True:
            sent = {}
            try:
                sent = await self.socket.receive()
                apply = await asyncio.to_thread(self._check_event, sent)
                apply()
                self._heard.set()
            except EXPECTED as error:
                await self.socket.complain(error, sent.get("event_id"))

    def _check_event(self, sent: dict[Any, Any]) -> Callable[[], None]:
        """Runs off the event loop, and returns what applies the event on it."""
        event = validate(protocol.ClientEvent, sent)
        payload = event.payload
        if event.kind == "prompt":
            return partial(self.actions.add_prompt, validate(protocol.PromptEvent, sent).payload)
        with collect_warnings([]):  # The step gives them again.
            if isinstance(payload, dict):
                rows = [each.actions for each in validate(protocol.StatePayload, payload, "payload").transitions]
                rows = rows and self._checked(rows, "payload.transitions")
                return partial(self.actions.add_states, rows, event.event_id)
            if isinstance(payload, list) and (not payload or isinstance(payload[0], list)):
                return partial(self.actions.add_script, self._checked(payload, "payload"), event.event_id)
            [row] = self._checked([payload], "payload")
            return partial(self.actions.add_row, row, event.event_id)

    async def _make(self) -> None:
        seconds = self.rollout.chunk_shape[0] / self.rollout.fps
        due = time.monotonic()
        index = 0
        while index != self.init.max_chunks:
            # The wait comes before the actions are read, so that pacing does not make them stale.
            waited = max(due - time.monotonic(), 0)
            await asyncio.sleep(waited)
            chunk = await self._next_chunk()
            started = time.monotonic()
            if self.init.realtime_output_pacing:
                due = max(due + seconds, started)
            frames = await self._try(chunk)
            if frames is not None:
                model_seconds = time.monotonic() - started
                await self._made.join()
                self._made.put_nowait(MadeChunk(index, chunk.event_id, frames, started, waited, model_seconds))
                index += 1
        await self._made.join()
        raise Closing(DONE, "generation complete")

    async def _next_chunk(self) -> ChunkActions:
        seconds = self.socket.limits.idle_seconds
        while (chunk := self.actions.take()) is None:
            self._heard.clear()
            await self._made.join()  # It cannot answer frames that it does not have yet.
            await self.socket.close_unless(self._heard.wait(), seconds, f"No action came for {seconds} s.")
        return chunk

    async def _try(self, chunk: ChunkActions) -> np.ndarray | None:
        """After a step that fails, the world is as it was. In lock-step the client can then try other actions."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self.threads, self._step, chunk)
        except EXPECTED as error:
            await self._made.join()
            if chunk.prompt is not None and isinstance(error, InputError):
                await self.socket.complain(error)
                return await self._try(chunk._replace(prompt=None))
            if isinstance(self.actions, LockStep):
                self.actions.clear()  # They were meant to follow this chunk.
            await self.socket.complain(error, chunk.event_id)
            if isinstance(self.actions, LockStep) and not isinstance(error, EngineStopped):
                return None
            raise Closing(FAILED if isinstance(error, GenerationError) else REFUSED, "generation failed") from None

    def _step(self, chunk: ChunkActions) -> np.ndarray:
        warnings: list[str] = []
        with collect_warnings(warnings):
            rows, anchor = self._anchored(chunk)
            frames = self.rollout.step(rows, chunk.prompt)
        self.anchor = anchor
        self.warnings += warnings
        return frames

    def _anchored(self, chunk: ChunkActions) -> tuple[Any, Anchor | None]:
        """Held rows are motion by default. They are anchored here, as scripts of the other kind come between."""
        if self.anchor is None or not isinstance(self.actions, FreeRunning):
            return chunk.rows, None
        rows = [None if row is self.actions.idle else row for row in chunk.rows]
        return self.anchor.follow(rows, chunk.is_held and self.rollout.request.action_format != "normalized")

    async def _deliver(self, first: np.ndarray) -> None:
        """Chunk 0 begins with the first frame. In lock-step that goes ahead, as a policy must see it to act."""
        shape = self.rollout.chunk_shape
        ahead: list[bytes] = []
        if self.init.lock_step:
            about = self._about(0, None) | {"chunk_shape": shape}
            ahead = await asyncio.to_thread(self.format.pack, first, about, after=self.format.batches(shape[0]))
            await self.socket.send(*ahead)
        while True:
            made = await self._made.get()
            began = time.monotonic()
            about = self._about(made.number, made.event_id)
            frames = made.frames
            if made.number == 0 and not ahead:
                frames = np.concatenate([first, frames])
            before = 1 if ahead else 0
            parts = await asyncio.to_thread(self.format.pack, frames, about, before=before)
            packed = time.monotonic()
            await self.socket.send(*parts)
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
            warnings = [self.warnings.pop(0)[:300] for _ in range(len(self.warnings))]  # A step may be adding more.
            if warnings:
                stats["warnings"] = warnings[:MAX_WARNINGS]
            await self.socket.send(msgpack.packb(stats))
            ahead = []
            self._made.task_done()

    def _about(self, index: int, event_id: int | None) -> dict[str, Any]:
        return {"request_id": f"{self.id}_{index}", "chunk_index": index, "event_id": event_id}


def _open_rollout(service: Service, init: Init) -> Rollout:
    settings = service.settings
    mode = simulator_for(service.engine.checkpoint.profile)
    if not mode.is_real_time and not init.lock_step:
        raise bad("lock_step", f"must be true, as {settings.name} is not causal. Or serve tiny-sim.")
    check = partial(check_limits, limits=settings.limits)
    image = None
    with temporary_uploads(settings) as uploads, uploads.hidden():
        config = _read_config(service, init, uploads)
        if isinstance(init.first_frame, str | bytes):
            name = uploads.take(init.first_frame, "first_frame", suffix=".png")
            path = str(uploads.folder / name)
            image = path if media_kind(path) == "image" else read_image(path)  # An animation gives its first frame.
        elif init.first_frame is not None:
            raise bad("first_frame", "must be an image file's bytes, or a URL.")
        elif mode.needs_image:
            raise bad("first_frame", f"is missing, and {settings.name} cannot start without one.")
        rollout = Rollout(service.engine, config, image, settings.timeout, check)
        _ = rollout.frame  # It begins while the file is there. From a file, only one large photo is held at a time.
    return rollout


def _read_config(service: Service, init: Init, uploads: Uploads) -> ConfigSource:
    defaults = service.settings.defaults
    limits = service.settings.limits
    profile = service.engine.checkpoint.profile
    sent = {"prompt": init.prompt, "seed": defaults.fields.get("seed", DEFAULT_SEED), **(init.model_extra or {})}
    sent |= init.condition_inputs.model_dump(exclude={"action_rows"}, exclude_none=True)
    sent = protocol.UNSUPPORTED.remove(sent)
    for name in sent.keys() & NOT_TAKEN:
        raise bad(name, "is not taken here. Send fields at the top level, an image as first_frame, actions as events.")
    if "action_view_point" in sent:
        sent["view_point"] = sent.pop("action_view_point")
    fields = translate(sent, uploads)
    for name in fields.keys() & LENGTHS:
        del fields[name]
        warn(f"{name} has no effect: max_chunks sets the length.")
    if fields.pop("guardrails", None) is not None:
        warn("guardrails has no effect: live sessions follow the server's setting.")
    own = parse_fields(service, fields, uploads)
    pixels = own.fields.get("width", 1) * own.fields.get("height", 1)
    if pixels > limits.pixels:  # Before any is made.
        raise bad("size", f"asks for {pixels:,} pixels, but this server's limit is {limits.pixels:,}.")
    most = max(limits.frames // FRAMES_PER_LATENT, profile.causal.window_frames or 0)
    window = own.fields.get("window_frames", 0)
    if window > most:
        raise bad("window_frames", f"is {window}, but this server's limit is {most}.")
    for_clips = LENGTH_AND_SIZE if simulator_for(profile).needs_image else LENGTHS
    return stack([without(defaults, for_clips), own], SOURCE)

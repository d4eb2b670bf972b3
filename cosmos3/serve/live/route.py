"""The route, and the places that its sessions share."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from cosmos3.errors import collect_warnings
from cosmos3.serve.guard import SUBPROTOCOL
from cosmos3.serve.live import messages
from cosmos3.serve.live.messages import Init
from cosmos3.serve.live.opening import open_world
from cosmos3.serve.live.session import EXPECTED, FAILED, Closing, Line, LiveSession
from cosmos3.serve.service import Service

PLACE_SECONDS = 1  # A client that reconnects may be here before its old session has ended.


def live_routes(service: Service) -> APIRouter:
    router, limits = APIRouter(), service.settings.limits
    # Steps block. In asyncio's own few threads they would wait for each other, and hold up every other route.
    places, threads = asyncio.Semaphore(limits.sessions), ThreadPoolExecutor(limits.sessions, "cosmos3-live")

    def open_session(line: Line, init: Init) -> LiveSession:
        warnings: list[str] = []
        with collect_warnings(warnings):
            world, actions = open_world(service, init, warnings)
        init.first_frame = None  # Or it would stay in memory for as long as the session.
        return LiveSession(line, threads, init, world, actions, warnings)

    async def read_init(line: Line) -> Init:
        try:
            async with asyncio.timeout(limits.idle_seconds):
                message = await line.receive()
        except TimeoutError:
            raise await line.refuse(f"No init came for {limits.idle_seconds} s.") from None
        return await asyncio.to_thread(lambda: messages.parse(Init, messages.read(message, limits.values)))

    async def play(line: Line, init: Init) -> None:
        try:
            await asyncio.wait_for(places.acquire(), PLACE_SECONDS)
        except TimeoutError:
            raise await line.refuse(f"The server is at its limit of {limits.sessions} live sessions.") from None
        try:
            session = await asyncio.get_running_loop().run_in_executor(threads, open_session, line, init)
            await session.run()
        finally:
            places.release()

    async def converse(line: Line) -> Closing:
        while True:
            try:
                await play(line, await read_init(line))
            except Closing as closing:
                return closing.with_traceback(None)
            except WebSocketDisconnect:
                raise
            except Exception as error:
                await line.complain(error)
                if not isinstance(error, EXPECTED):
                    return Closing(FAILED, "generation failed")

    @router.websocket("/v1/realtime_video/generate")
    async def live(socket: WebSocket) -> None:
        await socket.accept(SUBPROTOCOL if SUBPROTOCOL in socket.scope.get("subprotocols", ()) else None)
        with suppress(WebSocketDisconnect):
            closing = await converse(Line(socket, service))
            with suppress(TimeoutError, RuntimeError):  # As in `Line.send`.
                await asyncio.wait_for(socket.close(closing.code, closing.reason), limits.idle_seconds)

    return router

"""Robot policies over openpi's WebSocket protocol: msgpack observations in, action chunks out."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import msgpack
import numpy as np
import torch
from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from cosmos3.engine.interface import MediaJob
from cosmos3.errors import InputError, collect_warnings
from cosmos3.pipelines import droid
from cosmos3.request.sources import parse_source, stack
from cosmos3.serve.errors import EXPECTED, SOURCE
from cosmos3.serve.parsing import unpack_map
from cosmos3.serve.rendering import check_limits
from cosmos3.serve.service import Limits, Service, Submission


class Dialect(NamedTuple):
    answer: Callable[[np.ndarray], Any]
    complaint: Callable[[str], Any]  # A text is sent as a text frame, which openpi's client raises.


DIALECTS = {
    "/": Dialect(lambda actions: {"action": actions}, lambda message: message),  # NVIDIA's RoboLab server.
    "/v1/realtime/robot/openpi": Dialect(lambda actions: actions, lambda text: {"type": "error", "message": text}),
}


def robot_routes(service: Service) -> APIRouter:
    router = APIRouter()
    settings = service.settings
    seeds = droid.seeds()

    def job_for(observation: dict[str, Any], seed: int) -> MediaJob:
        given = stack([parse_source({"seed": seed}, SOURCE), settings.defaults], SOURCE)
        request, inputs = droid.observe(observation, service.engine.checkpoint, given)
        check_limits(request, settings.limits)
        return MediaJob(request, inputs, output="latents", timeout=settings.timeout)

    async def respond(message: bytes | None, dialect: Dialect) -> Any:
        observation = await asyncio.to_thread(unpack, message, settings.limits.values)
        endpoint = str(observation.get("endpoint", "infer"))
        if endpoint == "reset":  # No state is kept between calls.
            return {"status": "reset successful"}
        if endpoint != "infer":
            raise InputError(f"endpoint is {endpoint!r:.80}, but must be 'infer' or 'reset'.")
        job = await asyncio.to_thread(job_for, observation, next(seeds))
        submission = Submission(service.engine)
        await submission.start([job])
        with collect_warnings([]):  # The protocol has no place for them.
            [output] = await submission.outputs()
        return dialect.answer(droid.actions(job.request, torch.from_numpy(output.action)))

    async def converse(socket: WebSocket) -> None:
        dialect = DIALECTS[socket.scope["route"].path]
        await socket.accept()
        with suppress(WebSocketDisconnect):
            await socket.send_bytes(pack({"model": settings.name, "image_resolution": droid.IMAGE_SIZE}))
            while (message := await socket.receive())["type"] == "websocket.receive":
                try:
                    reply = await respond(message.get("bytes"), dialect)
                except EXPECTED as error:
                    reply = dialect.complaint(service.public(error).message)
                await (socket.send_text(reply) if isinstance(reply, str) else socket.send_bytes(pack(reply)))

    for path in DIALECTS:
        router.add_api_websocket_route(path, converse)
    return router


def pack(value: Any) -> bytes:
    def as_map(array: np.ndarray) -> dict[bytes, Any]:
        return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}

    return msgpack.packb(value, default=as_map)


def unpack(message: bytes | None, most: int = Limits.values) -> dict[str, Any]:
    def as_array(value: dict[Any, Any]) -> Any:
        if b"__npgeneric__" in value:
            return value[b"data"]
        if b"__ndarray__" not in value:
            return value
        dtype = np.dtype(value[b"dtype"])
        if dtype.kind not in "buif":  # Objects would be pointers that the client chose.
            raise ValueError(f"an array holds {dtype}, not numbers")
        return np.frombuffer(value[b"data"], dtype).reshape(value[b"shape"]).copy()

    return unpack_map(message, most, "an observation", as_array)

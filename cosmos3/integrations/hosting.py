"""What a host with routes of its own needs beside the service."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from cosmos3.engine.interface import Output
from cosmos3.engine.loader import Loader
from cosmos3.engine.local import start_engine
from cosmos3.request.resolve import resolve_defaults
from cosmos3.serve.errors import ApiError
from cosmos3.serve.media import temporary_uploads
from cosmos3.serve.rendering import receive
from cosmos3.serve.service import Service
from cosmos3.serve.settings import Settings

WATCH_SECONDS = 0.2
T = TypeVar("T")


def start_service(loader: Loader, settings: Settings) -> Service:
    resolve_defaults(settings.defaults, "http", loader.checkpoint.profile)  # A bad default would fail every request.
    return Service(start_engine(loader), loader.checkpoint, replace(settings, uploads_only=True))


async def render(
    service: Service, sent: Mapping[str, Any], warnings: list[str], n: int = 1, encoded: bool = False
) -> list[Output]:
    """`sent` holds the fields of /v1/videos. The contents are frames, or if `encoded` an MP4 or one frame's PNG."""
    with temporary_uploads(service.settings) as uploads:
        _, rendering = await receive(service, sent, uploads, warnings, n=service.check_n(n), output="frames")
        if encoded:
            rendering.job = replace(rendering.job, output=".png" if rendering.job.request.num_frames == 1 else ".mp4")
        await rendering.place()
        return await rendering.finish()


async def while_wanted(work: Awaitable[T], is_cancelled: Callable[[], object]) -> T:
    """Hosts do not announce that a client has gone; they have to be asked."""
    task = asyncio.ensure_future(work)
    try:
        while (await asyncio.wait([task], timeout=WATCH_SECONDS))[1]:
            if is_cancelled():
                raise ApiError(499, "The request was cancelled.")
        return task.result()
    finally:
        task.cancel()

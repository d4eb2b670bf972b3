"""Our server without its routes, for a host that has its own."""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from cosmos3.api.engine import start_engine
from cosmos3.api.loader import Loader
from cosmos3.engine.client import Client
from cosmos3.engine.interface import Media
from cosmos3.errors import collect_warnings
from cosmos3.request.resolve import resolve
from cosmos3.serve.errors import ApiError, bad
from cosmos3.serve.fields import translate
from cosmos3.serve.media import Uploads
from cosmos3.serve.rendering import plan
from cosmos3.serve.service import Service
from cosmos3.serve.settings import Settings

WATCH_SECONDS = 0.2
T = TypeVar("T")


class ClosedUploads(Uploads):
    """A host has no setting that would allow a folder or a site, so media must come with the request."""

    def take(self, source: Any, param: str, *names: Any, **options: Any) -> str:
        if isinstance(source, str) and not source.startswith("data:"):
            raise bad(param, "is a path or a URL, which are not read here. Send the file itself, as a data URL.")
        return super().take(source, param, *names, **options)


@dataclass(frozen=True)
class Guest(Service):
    loras: Mapping[str, Path]

    @classmethod
    def start(cls, loader: Loader, settings: Settings, loras: Mapping[str, Path]) -> Self:
        resolve(settings.defaults, "http", loader.checkpoint.profile)  # A bad default would fail every request.
        return cls(Client(start_engine(loader)), loader.checkpoint, settings, loras)

    def adapters(self) -> dict[str, Path]:
        return dict(self.loras)

    async def render(
        self, sent: Mapping[str, Any], warnings: list[str], n: int = 1, encoded: bool = False
    ) -> list[Media]:
        """`sent` holds the fields of /v1/videos. The contents are frames, or if `encoded` an MP4 or one frame's PNG."""
        with tempfile.TemporaryDirectory(prefix="cosmos3-") as folder:
            uploads = ClosedUploads(self.settings, Path(folder))
            with collect_warnings(warnings):
                fields = await asyncio.to_thread(translate, sent, uploads)
            rendering = await asyncio.to_thread(
                plan, self, fields, uploads, warnings, n=self.check_n(n), output="frames"
            )
            if encoded:
                suffix = ".png" if rendering.job.request.num_frames == 1 else ".mp4"
                rendering.job = replace(rendering.job, output=suffix)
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

"""Running video jobs. One that a restart interrupted runs again from its stored seed, so its result is the same."""

import asyncio
import logging
import os
import time
from pathlib import Path
from typing import Any

import numpy as np

from cosmos3.engine.interface import Media, Progress
from cosmos3.errors import GenerationError, InputError
from cosmos3.media.atomic import atomic
from cosmos3.request.embodiments import EMBODIMENTS
from cosmos3.serve.errors import ApiError
from cosmos3.serve.media import Uploads
from cosmos3.serve.page import settings_of
from cosmos3.serve.rendering import Rendering, plan
from cosmos3.serve.service import Service
from cosmos3.serve.store import Job, Store

DEFAULTS_VERSION = "defaults_version"  # A job stores only what was sent, and must resume under the same defaults.
MAX_CRASHES = 3  # A job may itself be what kills the server.
SWEEP_SECONDS = 60.0


class Jobs:
    def __init__(self, service: Service, store: Store) -> None:
        self.service, self.store = service, store
        self._live: dict[str, tuple[Job, asyncio.Task[None]]] = {}
        self._resuming = asyncio.Lock()  # One at a time, so that they keep their order.

    async def create(self, fields: dict[str, Any], rendering: Rendering, folder: Path) -> dict[str, Any]:
        await asyncio.to_thread(_sync_files, folder)
        await rendering.place()
        job = Job(folder.name, fields | {DEFAULTS_VERSION: 2}, _first_view(folder.name, fields["model"], rendering))
        try:
            self.store.add(job)
        except BaseException:
            rendering.cancel()
            raise
        self._start(job, rendering)
        return job.view

    def view(self, job: Job) -> dict[str, Any]:
        """Progress changes too often to be stored."""
        return self._live[job.id][0].view if job.id in self._live else job.view

    def video(self, id: str) -> Path:
        return self.store.root / id / "video.mp4"

    async def delete(self, id: str) -> None:
        if id in self._live:
            (task := self._live[id][1]).cancel()
            await asyncio.wait([task])
        self.store.delete(id)

    def resume(self) -> None:
        for job in self.store.unfinished():
            job.crashes += job.view["status"] == "in_progress"
            self._requeue(job)
            self._start(job, None)

    async def sweep(self) -> None:
        while True:
            self.store.expire()
            await asyncio.sleep(min(SWEEP_SECONDS, self.service.settings.keep_seconds))

    async def suspend(self) -> None:
        """An orderly stop, which does not count against the jobs."""
        live = list(self._live.values())
        for _, task in live:
            task.cancel()
        await asyncio.gather(*(task for _, task in live), return_exceptions=True)
        for job, _ in live:
            if job.expires is None:
                self._requeue(job)

    def _requeue(self, job: Job) -> None:
        job.view |= {"status": "queued", "progress": 0}
        self.store.update(job)

    def _start(self, job: Job, rendering: Rendering | None) -> None:
        task = asyncio.create_task(self._run(job, rendering))
        self._live[job.id] = (job, task)
        task.add_done_callback(lambda _: self._live.pop(job.id))
        if rendering is not None:  # A task that is cancelled before it starts runs none of its code.
            task.add_done_callback(lambda _: rendering.cancel())

    async def _run(self, job: Job, rendering: Rendering | None) -> None:
        started = time.monotonic()

        def show(progress: Progress) -> None:
            job.view["progress"] = 99 * progress.step // progress.total  # The rest is decoding.
            if job.view["status"] == "queued":
                job.view["status"] = "in_progress"
                self.store.update(job)

        try:
            rendering = rendering or await self._place_again(job)
            [media] = await rendering.finish(show)
            _write(self.video(job.id), media)
            job.view |= _result_view(media, rendering.warnings) | {"inference_time_s": time.monotonic() - started}
        except Exception as error:
            if not isinstance(error, ApiError | InputError | GenerationError):
                logging.getLogger("cosmos3").exception("A job failed.")
            failure = ApiError.of(error)
            job.view |= {"status": "failed", "error": {"code": failure.status, "message": failure.message}}
        job.expires = time.time() + self.service.settings.keep_seconds
        job.view |= {"completed_at": int(time.time()), "expires_at": int(job.expires)}
        self.store.update(job)

    async def _place_again(self, job: Job) -> Rendering:
        if job.crashes >= MAX_CRASHES:
            raise GenerationError(f"The server died {job.crashes} times while it ran this job.")
        uploads = Uploads(self.service.settings, self.store.root / job.id)
        fields = dict(job.fields)
        first_defaults = fields.pop(DEFAULTS_VERSION, 1) == 1
        async with self._resuming:
            rendering = await asyncio.to_thread(plan, self.service, fields, uploads, [], first_defaults)
            rendering.warnings = list(job.view["warnings"])
            await rendering.place(patiently=True)
        return rendering


def _sync_files(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def _write(path: Path, media: Media) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(bytes(media.content))


def _first_view(id: str, model: str, rendering: Rendering) -> dict[str, Any]:
    request = rendering.job.request
    unknown = ("completed_at", "expires_at", "error", "remixed_from_video_id", "inference_time_s", "action")
    return {
        "id": id,
        "object": "video",
        "model": model,
        "prompt": request.prompt,
        "status": "queued",
        "progress": 0,
        "created_at": int(time.time()),
        **settings_of(request),
        "seconds": str(max(round(request.num_frames / request.fps), 1)),
        "duration_s": request.num_frames / request.fps,
        "fps": request.fps,
        "num_frames": request.num_frames,
        "media_type": "video/mp4",
        "file_name": f"{id}.mp4",
        "seed": request.seed,
        "warnings": list(rendering.warnings),
        **dict.fromkeys((*unknown, "precision_trace", "revised_prompt")),
    }


def _result_view(media: Media, warnings: list[str]) -> dict[str, Any]:
    record = media.record
    view = {"status": "completed", "progress": 100, "precision_trace": record["precision_trace"], "warnings": warnings}
    if "prompt_before_upsampling" in record["extra"]:
        view["revised_prompt"] = record["prompt"]
    if media.action is not None:
        if not np.isfinite(media.action).all():  # JSON cannot hold it, so no list of jobs could be sent.
            raise InputError("action_stats_path scales the actions past float32. Compute the statistics again.")
        view["action"] = {
            "data": media.action.tolist(),
            "shape": list(media.action.shape),
            "dtype": str(media.action.dtype),
            "raw_action_dim": record["raw_action_dim"],
            "action_mode": record["mode"],
            "domain_id": EMBODIMENTS[record["domain_name"]].domain,
        }
    return view

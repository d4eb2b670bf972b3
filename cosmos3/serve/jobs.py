"""Running video jobs. One that a restart interrupted runs again from its stored seed, so its result is the same.

A job may itself be what kills the server. So a crash is counted before anything touches the job, and taken back at
an orderly stop. Jobs that a crash met are suspects, which run one at a time; on its last attempt one runs alone.
"""

import asyncio
import logging
import math
import os
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from cosmos3.engine.interface import EngineStopped, Output, Overloaded, Progress
from cosmos3.errors import GenerationError, InputError
from cosmos3.media.atomic import atomic
from cosmos3.request.embodiments import embodiment_of
from cosmos3.serve.errors import ApiError
from cosmos3.serve.media import Uploads
from cosmos3.serve.page import settings_of
from cosmos3.serve.rendering import Rendering, plan
from cosmos3.serve.service import Service
from cosmos3.serve.store import NO_ROOM, Job, Store, no_room

DEFAULTS_VERSION = "defaults_version"  # A job stores only what was sent, and must resume under the same defaults.
MAX_CRASHES = 3
SWEEP_SECONDS = 5.0
FULL_DISK_SECONDS = 600.0  # How long a finished clip waits for room.


class Jobs:
    def __init__(self, service: Service, store: Store) -> None:
        self.service, self.store = service, store
        self._live: dict[str, tuple[Job, asyncio.Task[None]]] = {}
        self._resuming = asyncio.Lock()  # One at a time, so that they keep their order.
        self._suspects = asyncio.Lock()
        self._last_attempts: list[asyncio.Task[None]] = []
        self._counted: set[str] = set()  # Jobs whose `crashes` hold one in advance.

    def unfinished(self) -> int:
        return len(self._live)

    async def create(self, fields: dict[str, Any], rendering: Rendering, folder: Path) -> dict[str, Any]:
        if not all(task.done() for task in self._last_attempts):
            raise Overloaded("The server is running a job alone, as it may have caused a crash. Try again later.")
        await asyncio.to_thread(_sync_files, folder)
        await rendering.place()
        job = Job(folder.name, fields | {DEFAULTS_VERSION: 2}, _first_view(folder.name, fields["model"], rendering))
        job.crashes = 1
        try:
            self.store.add(job)
        except BaseException:
            rendering.cancel()
            raise
        self._counted.add(job.id)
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
        self._counted.discard(id)
        self.store.delete(id)

    def resume(self) -> None:
        jobs = self.store.unfinished()
        for job in jobs:
            if job.view["status"] == "in_progress":  # Only the first release stored it, and blamed all that ran.
                job.crashes = min(job.crashes + 1, MAX_CRASHES - 1)
                self._requeue(job)
        for job in sorted(jobs, key=lambda job: (-job.crashes, _pixels(job) if job.crashes else 0)):
            self._start(job, None)
            if job.crashes == MAX_CRASHES - 1:
                self._last_attempts.append(self._live[job.id][1])

    async def sweep(self) -> None:
        while True:
            try:
                self.store.expire()
                self.store.flush()
            except Exception:
                logging.getLogger("cosmos3").exception("Expired jobs could not be removed.")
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
        self._save_stopped(job)

    def _save_stopped(self, job: Job) -> None:
        """It stopped without a crash, so the one that was counted in advance is taken back."""
        job.crashes -= job.id in self._counted
        self._counted.discard(job.id)
        self.store.update(job)

    def _start(self, job: Job, rendering: Rendering | None) -> None:
        task = asyncio.create_task(self._run(job, rendering))
        self._live[job.id] = (job, task)
        task.add_done_callback(lambda _: self._live.pop(job.id))
        if rendering is not None:  # A task that is cancelled before it starts runs none of its code.
            task.add_done_callback(lambda _: rendering.cancel())

    async def _run(self, job: Job, rendering: Rendering | None) -> None:
        is_suspect = rendering is None and job.crashes > 0
        try:
            async with self._suspects if is_suspect else nullcontext():
                started = time.monotonic()
                rendering, media = await self._render(job, rendering)
            result = _result_view(media, rendering.warnings) | {"inference_time_s": time.monotonic() - started}
            await _write(self.video(job.id), media)
            job.view |= result
        except Exception as error:
            if not isinstance(error, ApiError | InputError | GenerationError):
                logging.getLogger("cosmos3").exception("A job failed.")
            failure = ApiError.of(error)
            job.view |= {"status": "failed", "error": {"code": failure.status, "message": failure.message}}
        job.expires = time.time() + self.service.settings.keep_seconds
        job.view |= {"completed_at": int(time.time()), "expires_at": int(job.expires)}
        self._save_stopped(job)

    async def _render(self, job: Job, rendering: Rendering | None) -> tuple[Rendering, Output]:
        def show(progress: Progress) -> None:  # The last percent is decoding.
            job.view |= {"status": "in_progress", "progress": 99 * progress.step // progress.total}

        try:
            rendering = rendering or await self._place_again(job)
            [media] = await rendering.finish(show)
        except Exception as error:
            cause = rendering.run.error if rendering and rendering.run else None
            if any(isinstance(each, EngineStopped) for each in (error, cause)):
                self._counted.discard(job.id)  # It counts as a crash.
                job.view |= {"status": "queued", "progress": 0}
                await asyncio.Future()  # The server is about to exit, and the next one will run it.
            raise
        return rendering, media

    async def _place_again(self, job: Job) -> Rendering:
        if job.crashes >= MAX_CRASHES:
            raise GenerationError(f"The server died {job.crashes} times while it ran this job.")
        uploads = Uploads(self.service.settings, self.store.root / job.id)
        fields = dict(job.fields)
        first_defaults = fields.pop(DEFAULTS_VERSION, 1) == 1
        if self._last_attempts and job.crashes < MAX_CRASHES - 1:
            await asyncio.wait(self._last_attempts)
        async with self._resuming:
            job.crashes += 1
            self._counted.add(job.id)
            self.store.update(job)
            while not self.store.flush():  # Uncounted, it could kill every restart.
                await asyncio.sleep(SWEEP_SECONDS)
            rendering = await asyncio.to_thread(plan, self.service, fields, uploads, [], first_defaults)
            rendering.warnings = list(job.view["warnings"])
            await rendering.place(patiently=True)
        return rendering


def _sync_files(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())


async def _write(path: Path, media: Output) -> None:
    deadline = time.monotonic() + FULL_DISK_SECONDS
    while True:
        try:
            with atomic(path) as scratch:
                scratch.write_bytes(bytes(media.content))
            return
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            if time.monotonic() >= deadline:
                raise no_room(error) from None
        await asyncio.sleep(SWEEP_SECONDS)


def _pixels(job: Job) -> int:
    """Small suspects go first, so that a long clip does not hold them up."""
    return job.view.get("num_frames", 1) * math.prod(map(int, job.view.get("size", "1").split("x")))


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


def _result_view(media: Output, warnings: list[str]) -> dict[str, Any]:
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
            "domain_id": embodiment_of(record["domain_name"], record["domain_id"]).domain,
        }
    return view

"""A job is a video request that the client polls for. It is on the disk before the server acknowledges it.

Each job is a row in `jobs.sqlite3` and a folder beside it, under `--jobs-dir`. Its `status` is `queued`, `in_progress`,
`completed` or `failed`. Beside OpenAI's fields, it has its `seed`, `warnings` and `precision_trace`, any predicted
`action`, and the names of its request's fields as `sent_fields`. It also has the `size`, `num_inference_steps`,
`pass_budget` and `cosmos3_mixed_precision` that it runs with. Under a tuned policy, `first_steps` and `last_steps` are
null. Jobs from earlier releases have only `size` of these four.

After a restart, an unfinished job runs again from its first step, with the same seed and defaults. If the engine stops,
or the last replica cannot be replaced, the server exits with code 1 and leaves its jobs to the next one.

A job may itself be what kills the server. So a crash counts against every job that had been taken up, while an orderly
stop does not. After a crash those jobs run one at a time, smallest first. A job with two crashes runs alone, and new
jobs get 429 meanwhile. A third crash fails it, even if a chat or an image was the cause.

While the disk is full, new jobs get 507, and deleting jobs still frees space. A finished clip waits 10 minutes for room
before its job fails. MP4s are encoded in `TMPDIR`. If that is full, a job waits as long and then runs once more.
"""

import asyncio
import json
import math
import os
import re
import secrets
import shutil
import sqlite3
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cosmos3.engine.interface import EngineStopped, Output, Overloaded, Progress
from cosmos3.errors import GenerationError, InputError, collect_warnings
from cosmos3.media.atomic import atomic
from cosmos3.request.migrations import drop_step_cache
from cosmos3.serve.errors import DISK_FULL, EXPECTED, ApiError
from cosmos3.serve.fields import Uploads
from cosmos3.serve.rendering import Rendering, describe_action, describe_settings, read_fields, revised_prompt
from cosmos3.serve.service import Service, logger

FORMAT_VERSION = 1
ID = re.compile(r"video_gen_[0-9a-f]{32}")
SCHEMA = """
CREATE TABLE IF NOT EXISTS jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    fields TEXT NOT NULL,     -- JSON: the request, with its seed, and its files by their names in the folder
    view TEXT NOT NULL,       -- JSON: the job as clients see it
    crashes INTEGER NOT NULL, -- how often the server died while it ran; a run under way is counted in advance
    expires REAL              -- null until it has ended
)
"""
LIVE = "(expires IS NULL OR expires > :now)"
DEFAULTS_VERSION = "defaults_version"  # A job stores only what was sent, and must resume under the same defaults.
MAX_CRASHES = 3
SWEEP_SECONDS = 5.0
RETRY_SECONDS = 0.5
FULL_DISK_SECONDS = 600.0  # How long a finished clip waits for room.
ENCODER_BYTES = 2**24  # The room that is worth another attempt at encoding.


@dataclass
class StoredJob:
    id: str
    fields: dict[str, Any]
    view: dict[str, Any]
    crashes: int = 0
    expires: float | None = None


class JobStore:
    """One thread uses it at a time. A change is on the disk when its method returns, unless the disk refuses it.

    Then `add` raises. An update or a deletion holds in memory, and a later `flush` saves it.
    """

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        path = root / "jobs.sqlite3"
        self._unsaved: dict[str, StoredJob | None] = {}  # None stands for a deleted job.
        try:
            root.mkdir(parents=True, exist_ok=True, mode=0o700)
            self.db = sqlite3.connect(path, timeout=1, isolation_level=None, check_same_thread=False)
            # The lock lasts until the process ends, however it ends, and keeps a second server from the same jobs.
            self.db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
            [version] = self.db.execute("PRAGMA user_version").fetchone()
            if version not in (0, FORMAT_VERSION):
                self.db.close()
                raise InputError(f"{path}: has format version {version}, but this release reads {FORMAT_VERSION}.")
            if version == 0:
                self.db.executescript(f"PRAGMA journal_mode = WAL; {SCHEMA}; PRAGMA user_version = {FORMAT_VERSION}")
        except (sqlite3.Error, OSError) as error:
            raise InputError(f"{path}: cannot be used ({error}). Is it another server's? Set --jobs-dir.") from None
        known = dict(self.db.execute("SELECT id, json_extract(view, '$.status') FROM jobs"))
        for id, status in known.items():
            if status == "completed" and not (root / id).exists():  # It was deleted while the disk was full.
                self.delete(id)
        for folder in root.iterdir():
            if ID.fullmatch(folder.name) and folder.name not in known:  # Its request was never answered.
                shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def new_folder(self) -> Iterator[Path]:
        """Its name is a new id. It stays if a job of that id is added meanwhile."""
        folder = self.root / f"video_gen_{secrets.token_hex(16)}"
        try:
            folder.mkdir()
            yield folder
        finally:
            if self.get(folder.name) is None:
                shutil.rmtree(folder, ignore_errors=True)

    def add(self, job: StoredJob) -> None:
        values = (job.id, json.dumps(job.fields), json.dumps(job.view), job.crashes)
        try:
            self.db.execute("INSERT INTO jobs (id, fields, view, crashes) VALUES (?, ?, ?, ?)", values)
        except sqlite3.OperationalError:
            raise ApiError(*DISK_FULL) from None

    def update(self, job: StoredJob) -> None:
        self._change(job.id, job)

    def flush(self) -> bool:
        """Whether every change is now on the disk."""
        with suppress(sqlite3.OperationalError):
            for id, job in list(self._unsaved.items()):
                if job is None:
                    self.db.execute("DELETE FROM jobs WHERE id = ?", (id,))
                else:
                    values = (json.dumps(job.view), job.crashes, job.expires, id)
                    self.db.execute("UPDATE jobs SET view = ?, crashes = ?, expires = ? WHERE id = ?", values)
                del self._unsaved[id]
        return not self._unsaved

    def get(self, id: str) -> StoredJob | None:
        return next(iter(self._select("id = :id", id=id)), None)

    def page(self, after: str | None, limit: int, newest_first: bool, unfinished: bool = False) -> list[StoredJob]:
        beyond = f"number {'<' if newest_first else '>'} (SELECT number FROM jobs WHERE id = :after)"
        order = f"ORDER BY number {'DESC' if newest_first else ''} LIMIT :limit"
        wanted = f"(:after IS NULL OR {beyond}) AND (expires IS NULL OR NOT :unfinished)"
        return self._select(f"{wanted} {order}", after=after, limit=limit, unfinished=unfinished)

    def unfinished(self) -> list[StoredJob]:
        return self.page(None, -1, newest_first=False, unfinished=True)

    def delete(self, id: str) -> None:
        shutil.rmtree(self.root / id, ignore_errors=True)  # First, as removing a row takes room.
        self._change(id, None)

    def expire(self) -> None:
        now = time.time()
        saved = [id for (id,) in self.db.execute(f"SELECT id FROM jobs WHERE NOT {LIVE}", {"now": now})]
        unsaved = [id for id, job in self._unsaved.items() if job and job.expires is not None and job.expires <= now]
        for id in saved + unsaved:
            self.delete(id)

    def close(self) -> None:
        self.flush()
        self.db.close()

    def _change(self, id: str, job: StoredJob | None) -> None:
        was_saved = not self._unsaved
        self._unsaved[id] = job
        if not self.flush() and was_saved:
            logger.warning("%s cannot be written. Is its disk full?", self.root)

    def _select(self, clause: str, **values: Any) -> list[StoredJob]:
        deleted = json.dumps([id for id, job in self._unsaved.items() if job is None])
        present = f"{LIVE} AND id NOT IN (SELECT value FROM json_each(:deleted))"
        query = f"SELECT id, fields, view, crashes, expires FROM jobs WHERE {present} AND {clause}"
        rows = self.db.execute(query, values | {"now": time.time(), "deleted": deleted})
        return [
            self._unsaved.get(id) or StoredJob(id, json.loads(fields), json.loads(view), *rest)
            for id, fields, view, *rest in rows
        ]


class JobRunner:
    """A crash is counted before anything touches a job, and taken back if it stops in order."""

    def __init__(self, service: Service, store: JobStore) -> None:
        self.service = service
        self.store = store
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._percent: dict[str, int] = {}  # Of the jobs in progress. It changes too often to be stored.
        self._resuming = asyncio.Lock()  # One at a time, so that they keep their order.
        self._suspects = asyncio.Lock()
        self._last_attempts: list[asyncio.Task[None]] = []
        self._counted: dict[str, StoredJob] = {}  # Jobs whose `crashes` hold one in advance.

    def count_unfinished(self) -> int:
        return len(self._tasks)

    async def create(self, rendering: Rendering, warnings: list[str]) -> dict[str, Any]:
        if not all(task.done() for task in self._last_attempts):
            raise Overloaded("The server is running a job alone, as it may have caused a crash. Try again later.")
        folder = rendering.uploads.folder
        await asyncio.to_thread(_sync_files, folder)
        await rendering.start()
        fields = {**rendering.fields, DEFAULTS_VERSION: 2}
        job = StoredJob(folder.name, fields, _first_view(folder.name, rendering, warnings), crashes=1)
        try:
            self.store.add(job)
        except BaseException:
            rendering.cancel()
            raise
        self._counted[job.id] = job
        task = self._start(job, rendering)
        task.add_done_callback(lambda _: rendering.cancel())  # If it is cancelled at once, it runs none of its code.
        return self.view(job)

    def view(self, job: StoredJob) -> dict[str, Any]:
        """With its progress, and the names of its request's fields."""
        sent = [name.replace("vision_path", "input_reference") for name in job.fields if name != DEFAULTS_VERSION]
        progress = {"status": "in_progress", "progress": self._percent[job.id]} if job.id in self._percent else {}
        return job.view | progress | {"sent_fields": sent}

    def video(self, id: str) -> Path:
        return self.store.root / id / "video.mp4"

    async def delete(self, id: str) -> None:
        if task := self._tasks.get(id):
            task.cancel()
            await asyncio.wait([task])
        self._counted.pop(id, None)
        self.store.delete(id)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Resume the stored jobs, and remove those that expire. Leaving is an orderly stop."""
        jobs = self.store.unfinished()
        for job in jobs:
            if job.view["status"] == "in_progress":  # Only the first release stored it, and blamed all that ran.
                job.crashes = min(job.crashes + 1, MAX_CRASHES - 1)
                job.view |= {"status": "queued", "progress": 0}
                self.store.update(job)
        for job in sorted(jobs, key=_resume_order):
            task = self._start(job, None)
            if job.crashes == MAX_CRASHES - 1:
                self._last_attempts.append(task)
        sweeper = asyncio.create_task(self._sweep())
        yield
        for task in (sweeper, *self._tasks.values()):
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        for job in list(self._counted.values()):
            self._save_stopped(job)

    async def _sweep(self) -> None:
        while True:
            try:
                self.store.expire()
                self.store.flush()
            except Exception:
                logger.exception("Expired jobs could not be removed.")
            await asyncio.sleep(min(SWEEP_SECONDS, self.service.settings.keep_seconds))

    def _save_stopped(self, job: StoredJob) -> None:
        """It stopped without a crash, so the one that was counted in advance is taken back."""
        if self._counted.pop(job.id, None):
            job.crashes -= 1
        self.store.update(job)

    def _start(self, job: StoredJob, rendering: Rendering | None) -> asyncio.Task[None]:
        task = asyncio.create_task(self._run(job, rendering))
        task.add_done_callback(lambda _: self._tasks.pop(job.id))
        self._tasks[job.id] = task
        return task

    async def _run(self, job: StoredJob, rendering: Rendering | None) -> None:
        is_suspect = rendering is None and job.crashes > 0
        try:
            async with self._suspects if is_suspect else nullcontext():
                started = time.monotonic()
                output = await self._render(job, rendering or await self._start_again(job))
            result = _result_view(output) | {"inference_time_s": time.monotonic() - started}
            await _when_room(lambda: _write(self.video(job.id), output.content))
            job.view |= result
        except EngineStopped:
            self._counted.pop(job.id, None)  # It counts as a crash.
            self._percent.pop(job.id, None)
            await asyncio.Future()  # The server is about to exit, and the next one will run it.
        except Exception as error:
            if not isinstance(error, EXPECTED):
                logger.exception("A job failed.")
            failure = self.service.public(error)
            job.view |= {"status": "failed", "error": {"code": failure.status, "message": failure.message}}
            job.view["progress"] = self._percent.get(job.id, 0)
        finally:
            self._percent.pop(job.id, None)
        job.expires = time.time() + self.service.settings.keep_seconds
        job.view |= {"completed_at": int(time.time()), "expires_at": int(job.expires)}
        self._save_stopped(job)

    async def _render(self, job: StoredJob, rendering: Rendering) -> Output:
        def show(progress: Progress) -> None:  # The last percent is decoding.
            self._percent[job.id] = 99 * progress.step // progress.total

        with collect_warnings(job.view["warnings"]):
            try:
                [output] = await rendering.outputs(show)
            except Exception as error:
                if not _is_disk_full(error):
                    raise
                await _when_room(_probe_temporary_folder)  # An MP4 is encoded there.
                await rendering.start(patiently=True)
                [output] = await rendering.outputs(show)
        return output

    async def _start_again(self, job: StoredJob) -> Rendering:
        if job.crashes >= MAX_CRASHES:
            raise GenerationError(f"The server died {job.crashes} times while it ran this job.")
        uploads = Uploads(self.service.settings, self.store.root / job.id)
        with collect_warnings(job.view["warnings"]):
            fields = drop_step_cache(job.fields, "The stored job")
        first_defaults = fields.pop(DEFAULTS_VERSION, 1) == 1
        if self._last_attempts and job.crashes < MAX_CRASHES - 1:
            await asyncio.wait(self._last_attempts)
        async with self._resuming:
            job.crashes += 1
            self._counted[job.id] = job
            self.store.update(job)
            while not self.store.flush():  # Uncounted, it could kill every restart.
                await asyncio.sleep(SWEEP_SECONDS)
            with collect_warnings([]):  # It gave them when it was accepted.
                rendering = await asyncio.to_thread(read_fields, self.service, fields, uploads, first_defaults)
            await rendering.start(patiently=True)
        return rendering


def _sync_files(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def _write(path: Path, content: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def _probe_temporary_folder() -> None:
    with tempfile.TemporaryFile() as file:
        file.write(bytes(ENCODER_BYTES))


def _is_disk_full(error: Exception) -> bool:
    return ApiError.of(error).status == 507


async def _when_room(write: Callable[[], None]) -> None:
    deadline = time.monotonic() + FULL_DISK_SECONDS
    while True:
        try:
            return write()
        except OSError as error:
            if not _is_disk_full(error):
                raise
            if time.monotonic() >= deadline:
                raise ApiError(*DISK_FULL) from None
        await asyncio.sleep(RETRY_SECONDS)


def _resume_order(job: StoredJob) -> tuple[int, int]:
    """Suspects go first, and among them the small ones, so that a long clip does not hold them up."""
    sides = map(int, job.view.get("size", "1").split("x"))
    pixels = job.view.get("num_frames", 1) * math.prod(sides)
    return -job.crashes, pixels if job.crashes else 0


def _first_view(id: str, rendering: Rendering, warnings: list[str]) -> dict[str, Any]:
    request = rendering.job.request
    unknown = ("completed_at", "expires_at", "error", "remixed_from_video_id", "inference_time_s", "action")
    return {
        "id": id,
        "object": "video",
        "model": rendering.fields["model"],
        "prompt": request.prompt,
        "status": "queued",
        "progress": 0,
        "created_at": int(time.time()),
        **describe_settings(request),
        "seconds": str(max(round(request.num_frames / request.fps), 1)),
        "duration_s": request.num_frames / request.fps,
        "fps": request.fps,
        "num_frames": request.num_frames,
        "media_type": "video/mp4",
        "file_name": f"{id}.mp4",
        "seed": request.seed,
        "warnings": warnings,
        **dict.fromkeys((*unknown, "precision_trace", "revised_prompt")),
    }


def _result_view(output: Output) -> dict[str, Any]:
    view = {"status": "completed", "progress": 100, "precision_trace": output.record["precision_trace"]}
    view["revised_prompt"] = revised_prompt(output)
    if output.action is not None:
        if not np.isfinite(output.action).all():  # JSON cannot hold it, so no list of jobs could be sent.
            raise InputError("action_stats_path scales the actions past float32. Compute the statistics again.")
        array = {"data": output.action.tolist(), "shape": list(output.action.shape), "dtype": str(output.action.dtype)}
        view["action"] = array | describe_action(output)
    return view

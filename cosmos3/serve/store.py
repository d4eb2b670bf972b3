"""Video jobs on disk: a row in SQLite, and a folder with the inputs and the result."""

import errno
import json
import logging
import re
import secrets
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cosmos3.errors import InputError
from cosmos3.serve.errors import ApiError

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
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass
class Job:
    id: str
    fields: dict[str, Any]
    view: dict[str, Any]
    crashes: int = 0
    expires: float | None = None


class Store:
    """One thread uses it at a time. A change is on the disk when its method returns, unless the disk refuses it.

    Then `add` raises. An update or a deletion holds in memory, and a later `flush` saves it.
    """

    def __init__(self, root: Path) -> None:
        self.root, path = root.absolute(), root / "jobs.sqlite3"
        self._unsaved: dict[str, Job | None] = {}  # None stands for a deleted job.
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
        except OSError as error:
            if error.errno in NO_ROOM:
                raise no_room(error) from None
            raise
        finally:
            if self.get(folder.name) is None:
                shutil.rmtree(folder, ignore_errors=True)

    def add(self, job: Job) -> None:
        values = (job.id, json.dumps(job.fields), json.dumps(job.view), job.crashes)
        try:
            self.db.execute("INSERT INTO jobs (id, fields, view, crashes) VALUES (?, ?, ?, ?)", values)
        except sqlite3.OperationalError as error:
            raise no_room(error) from None

    def update(self, job: Job) -> None:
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

    def get(self, id: str) -> Job | None:
        return next(iter(self._select("id = :id", id=id)), None)

    def page(self, after: str | None, limit: int, newest_first: bool) -> list[Job]:
        beyond = f"number {'<' if newest_first else '>'} (SELECT number FROM jobs WHERE id = :after)"
        order = f"ORDER BY number {'DESC' if newest_first else ''} LIMIT :limit"
        return self._select(f"(:after IS NULL OR {beyond}) {order}", after=after, limit=limit)

    def unfinished(self) -> list[Job]:
        return self._select("expires IS NULL ORDER BY number")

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

    def _change(self, id: str, job: Job | None) -> None:
        was_saved, self._unsaved[id] = not self._unsaved, job
        if not self.flush() and was_saved:
            logging.getLogger("cosmos3").warning("%s cannot be written. Is its disk full?", self.root)

    def _select(self, clause: str, **values: Any) -> list[Job]:
        deleted = json.dumps([id for id, job in self._unsaved.items() if job is None])
        present = f"{LIVE} AND id NOT IN (SELECT value FROM json_each(:deleted))"
        query = f"SELECT id, fields, view, crashes, expires FROM jobs WHERE {present} AND {clause}"
        rows = self.db.execute(query, values | {"now": time.time(), "deleted": deleted})
        return [
            self._unsaved.get(id) or Job(id, json.loads(fields), json.loads(view), *rest)
            for id, fields, view, *rest in rows
        ]


def no_room(error: OSError | sqlite3.Error) -> ApiError:
    reason = error.strerror if isinstance(error, OSError) else error
    return ApiError(507, f"The server cannot write to its disk ({reason}). Delete some videos, and try again.")

"""Accepted jobs survive a job that kills the server, and a full disk."""

import errno
import itertools
import shutil
import sqlite3
import threading
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from engine_rig import eventually, serving

from cosmos3 import InputError
from cosmos3.pipelines import loop
from cosmos3.serve import jobs
from cosmos3.serve.jobs import JobStore

FORM = {"prompt": "a cat", "size": "32x32", "num_frames": "1", "num_inference_steps": "3"}


def post(server, **fields):
    return server.http.post("/v1/videos", data=FORM | fields)


def statuses(server):
    return [job["status"] for job in server.http.get("/v1/videos", params={"order": "asc"}).json()["data"]]


def have_ended(server):
    return set(statuses(server)) <= {"completed", "failed"}


@pytest.fixture
def model(checkpoints):
    return checkpoints() / "dense"


@pytest.fixture
def gate(monkeypatch):
    """While it is clear, steps do nothing."""
    gate, step = threading.Event(), loop.step
    monkeypatch.setattr(loop, "step", lambda *args: gate.wait(0.01) and step(*args))
    return gate


@pytest.mark.parametrize("fatal_step", [0, 1])
def test_only_the_job_that_kills_the_server_fails(model, tmp_path, monkeypatch, fatal_step):
    """A death is a copy of the folder as it was at that moment, from which the next server starts."""
    step, are_posted = loop.step, threading.Event()

    def deadly(model, states):
        poison = [state for state in states if state.request.prompt == "poison"]
        if are_posted.is_set() and not poison:
            return step(model, states)
        step(model, [state for state in states if state.index < (fatal_step if state in poison else 1)])
        time.sleep(0.01)
        if are_posted.is_set() and next(calls) == 30:  # By now, all that may run beside it have begun.
            shutil.copytree(tmp_path / str(life), tmp_path / str(life + 1))
            died.set()

    monkeypatch.setattr(loop, "step", deadly)
    for life in range(jobs.MAX_CRASHES + 1):
        calls, died = itertools.count(), threading.Event()
        with serving(model, tmp_path / str(life)) as server:
            if life == 0:
                assert all(post(server, prompt=prompt).is_success for prompt in ("poison", *"abcd"))
                are_posted.set()
            eventually(lambda: died.is_set() or have_ended(server))  # noqa: B023
            found = statuses(server)
    assert not died.is_set() and found == ["failed", *["completed"] * 4]


def test_a_last_attempt_runs_alone_even_if_the_first_release_blamed_all(model, tmp_path, gate):
    with serving(model, tmp_path) as server:
        post(server), post(server), post(server)
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite3")) as db, db:  # As that release left two at a third death.
        db.execute("UPDATE jobs SET crashes = 2, view = json_set(view, '$.status', 'in_progress') WHERE number > 1")
    with serving(model, tmp_path) as server:
        assert post(server).status_code == 429
        eventually(lambda: server.engine.stats()["steps_total"] > 20)
        assert server.engine.stats()["requests_running"] == 1
        gate.set()
        eventually(lambda: have_ended(server))
        assert statuses(server) == ["completed"] * 3 and post(server).is_success


@pytest.fixture
def disk(monkeypatch):
    """While `disk.is_full`, SQLite and files refuse to be written, as they do then."""
    disk, connect, write_bytes = SimpleNamespace(is_full=False, refused=[]), sqlite3.connect, Path.write_bytes

    class Connection(sqlite3.Connection):
        def execute(self, query, *args):
            if disk.is_full and query.startswith(("INSERT", "UPDATE", "DELETE")):
                disk.refused.append(query.split()[0])
                raise sqlite3.OperationalError("database or disk is full")
            return super().execute(query, *args)

    def write(path, data):
        if disk.is_full:
            disk.refused.append("file")
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, data)

    monkeypatch.setattr(sqlite3, "connect", lambda *args, **options: connect(*args, factory=Connection, **options))
    monkeypatch.setattr(Path, "write_bytes", write)
    monkeypatch.setattr(jobs, "SWEEP_SECONDS", 0.02)
    monkeypatch.setattr(jobs, "RETRY_SECONDS", 0.02)
    return disk


def test_a_clip_waits_for_room_on_the_disk(model, tmp_path, disk, gate):
    with serving(model, tmp_path) as server:
        job = post(server).json()
        disk.is_full = True
        gate.set()
        eventually(lambda: disk.refused)
        assert post(server).status_code == 507
        disk.is_full = False
        eventually(lambda: have_ended(server))
        expected = server.http.post("/v1/videos/sync", data=FORM | {"seed": job["seed"]}).content
        assert server.http.get(f"/v1/videos/{job['id']}/content").content == expected
        assert server.engine.stats()["requests_running"] == 0


def test_a_job_ends_though_the_disk_stays_full(model, tmp_path, disk, gate, monkeypatch):
    monkeypatch.setattr(jobs, "FULL_DISK_SECONDS", 0)
    with serving(model, tmp_path) as server:
        id = post(server).json()["id"]
        disk.is_full = True
        gate.set()
        assert eventually(lambda: server.http.get(f"/v1/videos/{id}").json()["error"])["code"] == 507
        disk.is_full = False
    with closing(JobStore(tmp_path)) as store:
        assert store.get(id).view["status"] == "failed"


def test_deleting_frees_a_full_disk(model, tmp_path, disk):
    with serving(model, tmp_path) as server:
        gone, kept = (post(server).json()["id"] for _ in range(2))
        eventually(lambda: have_ended(server))
        disk.is_full = True
        assert server.http.delete(f"/v1/videos/{gone}").status_code == 200 and not (tmp_path / gone).exists()
        assert server.http.get(f"/v1/videos/{gone}").status_code == 404 and statuses(server) == ["completed"]
    with closing(JobStore(tmp_path)) as store:  # Its row could never be removed.
        assert [job.id for job in store.page(None, -1, True)] == [kept]


def test_expiry_goes_on_with_a_full_disk(model, tmp_path, disk, monkeypatch):
    now = SimpleNamespace(time=lambda: 0, monotonic=time.monotonic)
    monkeypatch.setattr("cosmos3.serve.jobs.time", now)
    with serving(model, tmp_path) as server:
        id = post(server).json()["id"]
        eventually(lambda: have_ended(server))
        disk.is_full, now.time = True, lambda: float("inf")
        eventually(lambda: disk.refused.count("DELETE") > 3)
        assert not (tmp_path / id).exists()


def test_a_newer_job_database_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite3")) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(InputError, match="format version 2"):
        JobStore(tmp_path)

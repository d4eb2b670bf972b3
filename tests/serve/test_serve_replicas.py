"""A server replaces dead replicas. If it cannot, it exits and leaves its jobs to the next one."""

import threading
from contextlib import closing

import httpx
import numpy as np
import pytest
from engine_rig import eventually

from cosmos3 import Cosmos3Engine
from cosmos3.cli import serve
from cosmos3.cluster.replica import Ended, Lost, Replica
from cosmos3.cluster.router import MAX_LOSSES, Router
from cosmos3.engine.interface import Output
from cosmos3.engine.loader import Loader
from cosmos3.runtime.placement import Placement
from cosmos3.serve.jobs import JobStore
from tests.cluster.test_replicas import clip, gate, latents  # noqa: F401


@pytest.fixture
def loader(checkpoints):
    return Loader.open(checkpoints() / "dense", None, Placement.choose("cpu"), False)


class Mortal:
    """A replica that answers once it is left in peace, and dies of the seed 13."""

    def __init__(self, peace):
        self.peace, self.seeds, self.is_dead = peace, {}, False

    def submit(self, id, job):
        self.seeds[id] = job.request.seed

    def poll(self, timeout):
        seen = dict(self.seeds)
        threading.Event().wait(0.05)
        if self.is_dead:
            raise Lost("It was closed.")
        if not self.peace.is_set() or seen != self.seeds:
            return []
        if 13 in seen.values():
            raise Lost("It died.")
        return [(id, Ended([Output(self.seeds.pop(id))])) for id in seen]

    def close(self):
        self.is_dead = True


def test_only_the_job_that_kills_replicas_fails(loader):
    peace, spawned = threading.Event(), []
    router = Router([Mortal(peace)], loader, respawn=lambda *_: spawned.append(1) or Mortal(peace))
    with Cosmos3Engine(router) as engine:
        poison, *others = (clip(engine, seed=seed) for seed in (13, 1, 2, 3))
        peace.set()
        assert [future.result(120)[0].content for future in others] == [1, 2, 3]
        assert "replica that ran this request has stopped" in str(poison.exception(120))
        assert clip(engine, seed=4).result(120)[0].content == 4 and len(spawned) == MAX_LOSSES


def test_a_new_replica_takes_over_the_jobs_and_the_totals(loader, gate):  # noqa: F811
    router = Router([first := Replica(loader, 0, 0)], loader, respawn=lambda index, _: Replica(loader, index, 0))
    with Cosmos3Engine(router) as engine, closing(first):
        gate.open.set()
        expected = latents(engine)
        assert engine.stats()["requests_finished_total"] == 1
        gate.open.clear()
        running = clip(engine)
        router.retire(router.members[0], "The test says so.")
        gate.open.set()
        assert np.array_equal(running.result(120)[0].content, expected)
        assert (engine.stats()["requests_finished_total"], engine.stats()["replicas_alive"]) == (2, 1)


def test_a_server_that_cannot_replace_its_last_replica_exits(checkpoints, loader, cli, tmp_path, monkeypatch):
    def fail(*_):
        raise Lost("Its node is gone.")

    def send_a_job():
        form = {"prompt": "a cat", "size": "32x32", "num_frames": "1", "seed": "13"}
        httpx.post(f"http://127.0.0.1:{eventually(lambda: ports)[0]}/v1/videos", data=form, timeout=120)
        peace.set()

    def listen(*args, listen=serve.listen):
        ports.append((listener := listen(*args)).getsockname()[1])
        return listener

    peace, ports = threading.Event(), []
    monkeypatch.setattr(serve, "listen", listen)
    monkeypatch.setattr("cosmos3.cluster.launch.launch", lambda *_: Router([Mortal(peace)], loader, respawn=fail))
    threading.Thread(target=send_a_job, daemon=True).start()
    finished = cli("serve", "--model", checkpoints() / "dense", "--replicas", 1, "--port", 0, "--jobs-dir", tmp_path)
    assert finished.code == 1 and "Every replica has stopped" in finished.err
    with closing(JobStore(tmp_path)) as store:
        assert [(job.view["status"], job.crashes) for job in store.unfinished()] == [("queued", 1)]

"""A replica in a Ray actor, and its stand-in here."""

import functools
import logging
import os
import pickle
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, cast

import psutil
import ray
import torch.distributed as dist

from cosmos3.api.loader import Loader
from cosmos3.cluster.bundles import InBundle, Needs
from cosmos3.cluster.channel import Rendezvous
from cosmos3.cluster.replica import POLL_SECONDS, Lost, Replica
from cosmos3.cluster.session import this_host
from cosmos3.engine.scheduler import reportable
from cosmos3.errors import GenerationError, collect_warnings
from cosmos3.parallel.workers import WorkerGroup
from cosmos3.runtime.placement import Placement

CONCURRENT_CALLS = 32  # One of them is always a `poll`.


class Worker:
    """Calls and answers travel as plain pickles. Ray's own would give read-only arrays that die with the session."""

    def host(self) -> str:
        return this_host()

    def convene(self, placement: Placement) -> Rendezvous:
        """On rank 0 of a replica that has several."""
        self._meeting, self._store = Rendezvous.open(self.host(), placement.layout.ranks, placement.layout.timeout)
        return self._meeting

    def follow(self, placement: Placement, meeting: Rendezvous, rank: int) -> None:
        """On the other ranks. The process ends with it, since a closed socket is how the rest learn of a failure."""
        try:
            self._join(placement, meeting, meeting.store(), rank).follow()
        except Exception:
            logging.getLogger("cosmos3").exception("Rank %d failed.", rank)
        os._exit(1)

    def load(self, loader: Loader, index: int, seed: int) -> list[str]:
        """Return the warnings."""
        if loader.placement.layout.ranks > 1:
            self._join(loader.placement, self._meeting, self._store, 0)
        warnings: list[str] = []
        with collect_warnings(warnings):
            self.replica = Replica(loader, index, seed, self.host())
        return warnings

    def call(self, method: str, args: bytes) -> bytes:
        return pickle.dumps(getattr(self.replica, method)(*pickle.loads(args)))

    def _join(self, placement: Placement, meeting: Rendezvous, store: dist.Store, rank: int) -> WorkerGroup:
        for interface, addresses in psutil.net_if_addrs().items():  # Gloo would go by the host's name, not Ray's way.
            if any(address.address == self.host() for address in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        limit = timedelta(seconds=meeting.timeout)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=meeting.size, timeout=limit)
        return WorkerGroup.join(placement.device, placement.layout.timeout)


class RemoteReplica:
    """It has the methods of `Replica`, with the same results and errors."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._call, method)

    def cancel(self, id: str) -> None:
        """An event loop calls this, so it does not wait."""
        self._worker.call.remote("cancel", pickle.dumps((id,)))

    def _call(self, method: str, *args: Any) -> Any:
        return pickle.loads(fetch(self._worker.call.remote(method, pickle.dumps(args))))


class ReplicaActors:
    """The processes of one replica, a rank in each bundle."""

    def __init__(self, needs: Needs, bundles: Sequence[InBundle]) -> None:
        options: dict[str, Any] = {"num_cpus": needs.cpus, "num_gpus": needs.gpus, "max_concurrency": CONCURRENT_CALLS}
        self._actor: Any = ray.remote(**options)(Worker)
        self._bundles = bundles
        self._workers: list[Any] = []

    @property
    def replica(self) -> Replica:
        return cast(Replica, RemoteReplica(self._workers[0]))

    def spawn(self) -> None:
        self._workers = [self._actor.options(scheduling_strategy=bundle).remote() for bundle in self._bundles]

    def hosts(self) -> list[Any]:
        return [worker.host.remote() for worker in self._workers]

    def load(self, loader: Loader, index: int, seed: int) -> Any:
        """Returns at once, with a reference to the warnings."""
        leader, *others = self._workers
        if others:
            meeting = fetch(leader.convene.remote(loader.placement))
            for rank, other in enumerate(others, 1):
                other.follow.remote(loader.placement, meeting, rank)
        return leader.load.remote(loader, index, seed)

    def kill(self) -> None:
        while self._workers:
            ray.kill(self._workers.pop())


def wait(answers: list[Any], is_unwanted: Callable[[], bool], timeout: float = float("inf")) -> None:
    deadline = time.monotonic() + timeout
    while ray.wait(answers, num_returns=len(answers), timeout=POLL_SECONDS)[1]:
        if is_unwanted() or time.monotonic() > deadline:
            raise Lost("Its processes did not start in time.")


def fetch(answer: Any) -> Any:
    """`ray.get`, with the error that the worker raised in place of Ray's wrapper."""
    try:
        return ray.get(answer)
    except ray.exceptions.RayTaskError as error:
        cause: Any = error.cause
        raise cause if isinstance(cause, GenerationError) else reportable(cause) from None
    except ray.exceptions.RayError as error:
        raise Lost(f"Its process is gone ({type(error).__name__}).") from None

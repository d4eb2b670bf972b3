"""Replicas as Ray actors: the bundle that each process goes to, the actor, and its stand-in here."""

import logging
import os
import pickle
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import psutil
import ray
import torch.distributed as dist
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as InBundle

from cosmos3.cluster.replica import Lost, Rendezvous, Replica
from cosmos3.engine.loader import Loader
from cosmos3.engine.scheduler import reportable
from cosmos3.errors import GenerationError, InputError, collect_warnings
from cosmos3.parallel.workers import WorkerGroup
from cosmos3.runtime.placement import Placement

WAIT_SECONDS = 0.1
CONCURRENT_CALLS = 32  # One of them is always a `poll`.

Bundle = dict[str, float]  # What one process needs, such as {"CPU": 1, "GPU": 0.4}.


class Worker:
    """Calls and answers travel as plain pickles. Ray's own would give read-only arrays that die with the session."""

    def host(self) -> str:
        return ray.util.get_node_ip_address()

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
    """The processes of one replica, a rank in each bundle. It has the methods, results and errors of `Replica`."""

    def __init__(self, needs: Bundle, bundles: Sequence[InBundle]) -> None:
        actor = _remote(Worker, needs, max_concurrency=CONCURRENT_CALLS)
        self._ranks = [actor.options(scheduling_strategy=bundle).remote() for bundle in bundles]
        self._worker = self._ranks[0]

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *args: pickle.loads(fetch(self._worker.call.remote(method, pickle.dumps(args))))

    def cancel(self, id: str) -> None:
        """An event loop calls this, so it does not wait."""
        self._worker.call.remote("cancel", pickle.dumps((id,)))

    def load(self, loader: Loader, index: int, seed: int) -> Any:
        """Returns at once, with a reference to the warnings."""
        if len(self._ranks) > 1:
            meeting = fetch(self._worker.convene.remote(loader.placement))
            for rank, other in enumerate(self._ranks[1:], 1):
                other.follow.remote(loader.placement, meeting, rank)
        return self._worker.load.remote(loader, index, seed)

    def load_unless(self, is_unwanted: Callable[[], bool], loader: Loader, index: int, timeout: float) -> None:
        """In place of a dead replica. Its node may be gone too, so the processes get only `timeout` to start."""
        try:
            _wait([worker.host.remote() for worker in self._ranks], is_unwanted, timeout)
            loading = self.load(loader, index, secrets.randbits(63))
            _wait([loading], is_unwanted)
            fetch(loading)
        except BaseException:
            self.kill()
            raise

    def kill(self) -> None:
        while self._ranks:
            ray.kill(self._ranks.pop())


def _remote(target: Any, needs: Bundle, **options: Any) -> Any:
    return ray.remote(num_cpus=needs.get("CPU", 0), num_gpus=needs.get("GPU", 0), **options)(target)


def _wait(answers: list[Any], is_unwanted: Callable[[], bool], timeout: float = float("inf")) -> None:
    deadline = time.monotonic() + timeout
    while ray.wait(answers, num_returns=len(answers), timeout=WAIT_SECONDS)[1]:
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


@contextmanager
def reserve(count: int, needs: Bundle, shared: PlacementGroup | None, timeout: float) -> Iterator[list[InBundle]]:
    """`count` bundles in order of node and GPU, so that neighbouring ranks are close. `shared` stays its owner's."""
    group = shared or ray.util.placement_group([needs] * count, "PACK")
    try:
        fitting = [
            index
            for index, bundle in enumerate(group.bundle_specs)
            if all(bundle.get(name, 0) >= amount for name, amount in needs.items())
        ]
        if len(fitting) < count:
            raise InputError(
                f"placement_group has {len(fitting)} bundle(s) with {_describe(needs)}, but the replicas need {count}. "
                "Add bundles, or ask for fewer replicas."
            )
        try:
            if not group.wait(timeout):
                raise TimeoutError
            bundles = [InBundle(group, index) for index in _in_order(group, fitting, timeout)[:count]]
            if shared is not None:  # Its bundles may be full of the trainer's actors.
                _gpus_in(bundles, needs, timeout)
        except TimeoutError:
            free = {name: ray.available_resources().get(name, 0) for name in needs}
            raise GenerationError(
                f"Ray found no place for {count} process(es) with {_describe(needs)} each in {timeout:g} s; it has "
                f"{_describe(free)} unreserved. Add nodes, free what other actors hold, or ask for fewer replicas."
            ) from None
        yield bundles
    finally:
        if shared is None:
            ray.util.remove_placement_group(group)


def _in_order(group: PlacementGroup, indexes: list[int], timeout: float) -> list[int]:
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    with_gpu = [index for index in indexes if group.bundle_specs[index].get("GPU")]
    found = _gpus_in([InBundle(group, index) for index in with_gpu], {"GPU": 0.001}, timeout)
    gpus = {index: str(ids[0]).zfill(4) for index, ids in zip(with_gpu, found, strict=True)}  # 9 precedes 10.
    return sorted(indexes, key=lambda index: (nodes[index], gpus.get(index, "")))


def _gpus_in(bundles: list[InBundle], needs: Bundle, timeout: float) -> list[list[int] | list[str]]:
    """Ray tells only a task that runs in a bundle which GPU it has."""
    ask = _remote(lambda: ray.get_gpu_ids(), needs)
    answers = [ask.options(scheduling_strategy=bundle).remote() for bundle in bundles]
    try:
        return ray.get(answers, timeout=timeout)
    finally:
        for answer in answers:
            ray.cancel(answer)


def _describe(resources: Bundle) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())

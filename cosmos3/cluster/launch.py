"""The factory: it starts replicas on Ray, and returns them as one engine."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from cosmos3.api.loader import Loader
from cosmos3.cluster.replica import Replica
from cosmos3.cluster.router import Router
from cosmos3.cluster.session import cores, ray_session
from cosmos3.errors import InputError, warn


@dataclass(frozen=True)
class Hosting:
    """How many replicas there are, and where. A replica has a process for each rank of its parallel layout."""

    replicas: int
    ray_address: str | None = None
    placement_group: Any = None
    num_gpus: float | None = None  # Of each process. None: 1 on a GPU, else 0.
    num_cpus: float | None = None  # None: 1, but see `launch`.
    placement_timeout: float = 120
    replaces_dead: bool = False  # Not for a trainer: a new replica would lack the weights that it has sent.

    def __post_init__(self) -> None:
        if type(self.replicas) is not int or self.replicas < 1:
            raise InputError(f"replicas is {self.replicas!r}. Give a whole number from 1 up.")
        if self.num_gpus is not None and not 0 < self.num_gpus <= 1:
            raise InputError(f"num_gpus is {self.num_gpus}. Give a share of one GPU, up to 1; for more, set parallel.")
        if self.num_cpus is not None and not (0 <= self.num_cpus < 1 or self.num_cpus % 1 == 0 < self.num_cpus):
            raise InputError(f"num_cpus is {self.num_cpus}. Give a whole number, or a share of one core.")
        if not self.placement_timeout > 0:
            raise InputError(f"placement_timeout is {self.placement_timeout}. Give a positive number of seconds.")


def launch(loader: Loader, hosting: Hosting, seed: int | None = None) -> Router:
    """Closing the router ends the processes, and the Ray that was started for them."""
    loader = replace(loader)  # Without a guardrail that it may have loaded: each replica loads its own.
    device, ranks = loader.placement.device, loader.placement.layout.ranks
    if device.index is not None:
        raise InputError(f"device is '{device}', but Ray chooses each replica's GPU. Use 'cuda'.")
    count, seed = hosting.replicas * ranks, secrets.randbits(63) if seed is None else seed
    with ExitStack() as stack:
        is_ours = stack.enter_context(ray_session(hosting.ray_address, max(cores(), count)))

        from cosmos3.cluster.bundles import Needs, reserve
        from cosmos3.cluster.remote import ReplicaActors, fetch, wait

        cpus = max(cores() // count, 1) if is_ours else 1  # Ray gives a process a thread for each.
        gpus = 1 if device.type == "cuda" else 0
        needs = Needs(cpus if hosting.num_cpus is None else hosting.num_cpus, hosting.num_gpus or gpus)
        if is_ours and needs.gpus * count > (present := torch.cuda.device_count()):
            raise InputError(
                f"replicas is {hosting.replicas}, which takes {needs.gpus * count:g} GPU(s), but this machine has "
                f"{present}. Ask for fewer, or join a cluster with ray_address."
            )
        bundles = stack.enter_context(reserve(count, needs, hosting.placement_group, hosting.placement_timeout))
        groups = [ReplicaActors(needs, bundles[start : start + ranks]) for start in range(0, count, ranks)]
        for group in groups:
            stack.callback(group.kill)
            group.spawn()

        def respawn(index: int, is_unwanted: Callable[[], bool]) -> Replica:
            (group := groups[index]).kill()  # Some of its ranks may be left.
            group.spawn()
            try:
                wait(group.hosts(), is_unwanted, hosting.placement_timeout)  # Their node may be gone.
                wait([loading := group.load(loader, index, secrets.randbits(63))], is_unwanted)
                fetch(loading)
            except BaseException:
                group.kill()
                raise
            return group.replica

        loading = [group.load(loader, index, seed) for index, group in enumerate(groups)]
        for message in dict.fromkeys(message for answer in loading for message in fetch(answer)):
            warn(message)
        replicas, close = [group.replica for group in groups], stack.pop_all().close
        return Router(replicas, loader.capacity.max_queue, close, respawn if hosting.replaces_dead else None)

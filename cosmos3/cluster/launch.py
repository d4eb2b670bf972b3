"""Without an address, cosmos3 starts its own Ray on loopback, with no dashboard or usage statistics.

That Ray stops with the command, and may leave a token in `~/.ray`. It must be version 2.61.0, which the extra installs,
because we patch it: no setting keeps it on loopback, or stops it from asking cloud metadata services.

A Ray that you join is not patched, so use your cluster's version, though only 2.61.0 has been tested. From a node
without a GPU, add `--device cuda`. Every node needs Ray, cosmos3, and the checkpoint under the same name. Adapters,
transfer controls and long inverse-dynamics videos must be at the same path on every node. Other media are read, and
results are written, where the command runs.
"""

import logging
import os
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import psutil
import torch

from cosmos3.cluster.replica import Replica
from cosmos3.cluster.router import Router
from cosmos3.engine.loader import Loader
from cosmos3.errors import GenerationError, InputError, warn, whole_number

# Ray has no setting for what the patches in `_own_ray` do. This is the release whose source they were checked
# against: read the next one's for new outside contacts before moving it, here and in pyproject.toml.
PATCHED_RAY = "2.61.0"
CONNECT_SECONDS = 10
LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this is what keeps a node on loopback.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_worker_niceness": "0",  # By default any other busy process would starve the replicas.
}


@dataclass(frozen=True)
class Hosting:
    """In Python, `Cosmos3Replicas.from_pretrained` places the replicas with these arguments."""

    replicas: int = 1
    """How many replicas to start. They go into a `PACK` placement group, ordered by node and GPU."""
    ray_address: str | None = None
    """The Ray to join, as `HOST:PORT`, or `auto` for this node's. Unset, it is any that this process has joined."""
    placement_group: Any = None
    """A trainer's own group, with a bundle for each rank of each replica. It is never removed."""
    num_gpus: float | None = None
    """The share of a GPU that each rank reserves, such as 0.4 beside a trainer. Set `max_memory` to match."""
    num_cpus: float | None = None
    """The cores that each rank reserves. Unset, it is 1, or an equal share of the machine on our own Ray."""
    placement_timeout: float = 120
    """How many seconds to wait for a place before failing."""
    replaces_dead: bool = False  # Not for a trainer: a new replica would lack the weights that it has sent.

    def __post_init__(self) -> None:
        whole_number("replicas", self.replicas)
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
    count = hosting.replicas * ranks
    seed = secrets.randbits(63) if seed is None else seed
    with ExitStack() as stack:
        is_ours = stack.enter_context(ray_session(hosting.ray_address, max(_cores(), count)))

        import ray

        from cosmos3.cluster.actors import RemoteReplica, fetch, reserve

        cpus = hosting.num_cpus
        if cpus is None:
            cpus = max(_cores() // count, 1) if is_ours else 1  # Ray gives a process a thread for each.
        gpus = hosting.num_gpus or int(device.type == "cuda")
        if is_ours and gpus * count > torch.cuda.device_count():
            raise InputError(
                f"replicas is {hosting.replicas}, which takes {gpus * count:g} GPU(s), but this machine has "
                f"{torch.cuda.device_count()}. Ask for fewer, or join a cluster with ray_address."
            )
        needs = {name: amount for name, amount in (("CPU", cpus), ("GPU", gpus)) if amount}
        bundles = stack.enter_context(reserve(count, needs, hosting.placement_group, hosting.placement_timeout))
        replicas: list[Any] = []

        def spawn(index: int) -> RemoteReplica:
            return RemoteReplica(needs, bundles[index * ranks : (index + 1) * ranks])

        def respawn(index: int, is_unwanted: Callable[[], bool]) -> Replica:
            replicas[index].kill()  # Some of its ranks may be left.
            replicas[index] = spawn(index)
            replicas[index].load_unless(is_unwanted, loader, index, hosting.placement_timeout)
            return replicas[index]

        for index in range(hosting.replicas):
            replicas.append(spawn(index))
            stack.callback(lambda index: replicas[index].kill(), index)
        loading = [replica.load(loader, index, seed) for index, replica in enumerate(replicas)]
        for message in dict.fromkeys(message for answer in loading for message in fetch(answer)):
            warn(message)
        host = ray.util.get_node_ip_address()
        return Router(replicas, loader, stack.pop_all().close, respawn if hosting.replaces_dead else None, host)


@contextmanager
def ray_session(address: str | None, cpus: int, gpus: int | None = None) -> Iterator[bool]:
    """Yield whether a Ray was started, with these resources. One that the caller has joined is left as it is."""
    if find_spec("ray") is None:
        raise InputError("Replicas need Ray. Install the extra: pip install 'cosmos3[ray]'.")
    is_local = address is None or address.rpartition(":")[0] in ("127.0.0.1", "localhost", "[::1]")
    with patch.dict(os.environ, LOCAL_ENVIRONMENT if is_local else {}):  # Ray reads some of them on import.
        import ray

    if ray.is_initialized():
        if address is not None:
            warn(f"ray_address {address} has no effect, as this process has already joined a Ray.")
        yield False
        return
    with ExitStack() as patches:
        try:
            if address is None:
                _own_ray(cpus, gpus, patches)
            else:
                _join(address, is_local)
            yield address is None
        finally:
            ray.shutdown()


def _own_ray(cpus: int, gpus: int | None, lasting_patches: ExitStack) -> None:
    import ray

    if ray.__version__ != PATCHED_RAY:
        raise InputError(
            f"Ray is at {ray.__version__}, but only {PATCHED_RAY} is known to stay on this machine when cosmos3 starts "
            f"it. Install ray=={PATCHED_RAY}, or start Ray yourself and give ray_address."
        )
    # Ray reports a dead worker on stdout, where `generate` lists its files, even without `log_to_driver`.
    show = ray._private.worker.print_to_stdstream

    def show_on_stderr(data: dict[str, Any], *args: Any, **options: Any) -> None:
        show(data | {"is_err": True}, *args, **options)

    lasting_patches.enter_context(patch("ray._private.worker.print_to_stdstream", show_on_stderr))
    try:
        with (
            patch.dict(os.environ, LOCAL_ENVIRONMENT),
            # The caller may have imported Ray already. It would then listen on the machine's outward address.
            patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
            # With the dashboard and statistics off, its process still asks three clouds' metadata services where it is.
            patch("ray._private.node.Node.start_api_server"),
        ):
            ray.init(
                "local",
                num_cpus=cpus,
                num_gpus=gpus,
                resources={"TPU": 0},  # Finding one would ask a metadata service too.
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
    except Exception as error:  # It raises the base class.
        raise GenerationError(f"Ray did not start ({error}). Its logs are in ray/ under $TMPDIR.") from error


def _join(address: str, is_local: bool) -> None:
    import ray

    host, _, port = address.rpartition(":")
    if address != "auto" and (not host or "/" in host or not port.isdecimal() or int(port) >= 2**16):
        raise InputError(f"ray_address is {address!r}. Give the head's HOST:PORT, or 'auto' on one of its nodes.")
    try:
        if address != "auto":  # Ray itself would go on trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
        with patch.dict(os.environ, LOCAL_ENVIRONMENT if is_local else {}):
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ray.exceptions.RayError) as error:
        raise InputError(f"ray_address: cannot join {address} ({error}). Check it with `ray status`.") from None


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1

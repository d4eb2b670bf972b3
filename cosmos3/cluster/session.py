"""Starting a Ray of our own, which talks to nothing beyond this machine, or joining one.

Ray has no setting for what the three patches of `ray._private` do. So pyproject.toml pins the release whose source
they were checked against: read the next one's for new outside contacts before moving the pin.
"""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec
from unittest.mock import patch

import psutil

from cosmos3.errors import GenerationError, InputError, warn

CONNECT_SECONDS = 10
LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this is what keeps a node on loopback.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_worker_niceness": "0",  # By default any other busy process would starve the replicas.
}


def require_ray() -> None:
    if find_spec("ray") is None:
        raise InputError("Replicas need Ray. Install the extra: pip install 'cosmos3[ray]'.")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1


def this_host() -> str:
    import ray

    return ray.util.get_node_ip_address()


@contextmanager
def ray_session(address: str | None, cpus: int, gpus: int | None = None) -> Iterator[bool]:
    """Yield whether a Ray was started, with these resources. One that the caller has joined is left as it is."""
    require_ray()
    import ray

    if ray.is_initialized():
        if address is not None:
            warn(f"ray_address {address} has no effect, as this process has already joined a Ray.")
        yield False
        return
    with _notices_on_stderr():
        try:
            _start(cpus, gpus) if address is None else _join(address)
            yield address is None
        finally:
            ray.shutdown()


def _notices_on_stderr() -> AbstractContextManager[object]:
    """Ray reports a dead worker on stdout, where `generate` lists its files, even without `log_to_driver`."""
    from ray._private import worker

    show = worker.print_to_stdstream
    return patch.object(worker, "print_to_stdstream", lambda data, *a, **k: show(data | {"is_err": True}, *a, **k))


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Otherwise Ray listens on the machine's outward address, even if it is given a loopback one."""
    # The variable reaches new processes. This one read it when Ray was imported, perhaps by the caller.
    with patch.dict(os.environ, LOCAL_ENVIRONMENT), patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False):
        yield


def _start(cpus: int, gpus: int | None) -> None:
    import ray

    try:
        # With the dashboard and statistics off, its process still asks three clouds' metadata services where it is.
        with _on_loopback(), patch("ray._private.node.Node.start_api_server"):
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


def _join(address: str) -> None:
    import ray

    host, _, port = address.rpartition(":")
    if address != "auto" and (not host or "/" in host or not port.isdecimal() or int(port) >= 2**16):
        raise InputError(f"ray_address is {address!r}. Give the head's HOST:PORT, or 'auto' on one of its nodes.")
    try:
        if address != "auto":  # Ray itself would go on trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
        with _on_loopback() if host in ("127.0.0.1", "localhost", "[::1]") else nullcontext():
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ray.exceptions.RayError) as error:
        raise InputError(f"ray_address: cannot join {address} ({error}). Check it with `ray status`.") from None

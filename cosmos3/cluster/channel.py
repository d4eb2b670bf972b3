"""The process group that carries weights. It stands apart from torch's default one, which is the trainer's own."""

import socket
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from cosmos3.errors import GenerationError

Header = dict[str, tuple[tuple[int, ...], torch.dtype]]  # The tensors of an update, in the order of sending.


@dataclass(frozen=True)
class Rendezvous:
    """Where `size` processes meet. The one that listens is rank 0."""

    host: str
    port: int
    size: int
    timeout: float

    @classmethod
    def open(cls, host: str, size: int, timeout: float) -> tuple[Self, dist.Store]:
        """Given only a port, the store would listen on every interface."""
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        meeting = cls(host, listener.getsockname()[1], size, timeout)
        return meeting, meeting.store(is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())

    def store(self, **options: Any) -> dist.Store:
        return dist.TCPStore(self.host, self.port, self.size, timeout=timedelta(seconds=self.timeout), **options)


class Channel:
    """Over gloo, as weights go to host memory, and NCCL cannot join a trainer and a replica that share a GPU."""

    def __init__(self, meeting: Rendezvous, rank: int, host: str, store: dist.Store | None = None) -> None:
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._timeout = timedelta(seconds=meeting.timeout)
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
        try:
            self._store = store or meeting.store()
            self._group: Any = dist.ProcessGroupGloo(self._store, rank, meeting.size, options)
        except RuntimeError as error:
            raise _broken(error) from None

    def send_all(self, tensors: Iterable[Tensor]) -> None:
        try:
            for tensor in tensors:
                self._broadcast(tensor.cpu().contiguous())
        except BaseException:
            self.close()
            raise

    def receive(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self._broadcast(tensor := torch.empty(shape, dtype=dtype))
        return tensor

    def close(self) -> None:
        """Closing the sockets also frees the ranks that wait for this one."""
        self._group = None

    def _broadcast(self, tensor: Tensor) -> None:
        try:
            self._group.broadcast(tensor.view(-1).view(torch.uint8), 0).wait()
        except RuntimeError as error:
            raise _broken(error) from None


def _broken(error: RuntimeError) -> GenerationError:
    reason = " ".join(str(error).split())[:200]
    return GenerationError(
        f"The weights' process group broke ({reason}). No weight changed. Call init_weight_update_communicator again."
    )

"""Rank 0 leads, and the other ranks do what it sends them.

Only rank 0 reads requests, draws noise, asks the policy and the skip rule, and writes files. So ranks cannot
disagree, and whatever drives a model on one device, threads and schedulers included, drives it on many:

    workers = WorkerGroup.join(device)  # On every rank, after `init_process_group` or under `torchrun`.
    if workers.rank:
        workers.follow()  # Until rank 0 calls `dismiss` or exits.
    else:
        model = Model(checkpoint, Placement.choose(device, parallel="sequence=2"))  # The others load their parts.
"""

from __future__ import annotations

import atexit
import copy
import io
import itertools
import os
import pickle
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from cosmos3.errors import GenerationError, InputError
from cosmos3.model.interrupt import interrupt_when
from cosmos3.parallel.layout import Layout

T = TypeVar("T")
BACKENDS = {"cpu": "gloo", "cuda": "nccl"}
BEATS_PER_TIMEOUT = 4


@dataclass(frozen=True)
class Group:
    """Ranks count from 0 within the group. By default it is this process alone, and moves nothing.

    Each collective either completes, or raises `GenerationError` within the group's timeout.
    """

    rank: int = 0
    size: int = 1
    handle: Any = None

    @classmethod
    def among(cls, teams: Sequence[Sequence[int]], backend: str, timeout: int) -> Group:
        """Divide the world into `teams`, and return this rank's. Every rank must make the same call."""
        if len(teams[0]) == 1:
            return cls()
        lists, limit = [list(team) for team in teams], timedelta(seconds=timeout)
        handle, _ = _or_lost(dist.new_subgroups_by_enumeration, lists, timeout=limit, backend=backend)
        return cls(handle.rank(), handle.size(), handle)

    def broadcast(self, x: Tensor, source: int) -> Tensor:
        """Overwrite the contiguous `x` with that of `source`."""
        if x.numel():  # As bytes, since backends know only some dtypes.
            self._call(dist.broadcast, x.as_strided([x.numel()], [1]).view(torch.uint8), group_src=source)
        return x

    def sum(self, x: Tensor) -> Tensor:
        self._call(dist.all_reduce, x := x.contiguous())
        return x

    def max(self, x: Tensor) -> Tensor:
        self._call(dist.all_reduce, x := x.contiguous(), dist.ReduceOp.MAX)
        return x

    def exchange(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """All to all: the next `sent[i]` rows of `x` go to rank i, and `received[i]` rows come from it."""
        if self.size == 1:
            return x
        out = x.new_empty(sum(received), *x.shape[1:])
        self._call(dist.all_to_all_single, out, x.contiguous(), list(received), list(sent))
        return out

    def send(self, x: Tensor, to: int) -> None:
        self._call(dist.send, x, group_dst=to)

    def receive(self, into: Tensor, source: int) -> None:
        self._call(dist.recv, into, group_src=source)

    def announce(self, value: Any = None) -> Any:
        """Rank 0's `value`, on every rank."""
        self._call(dist.broadcast_object_list, box := [value], group_src=0)
        return box[0]

    def collect(self, value: Any) -> list[Any]:
        """Every rank's `value`, on every rank."""
        self._call(dist.all_gather_object, values := [value] * self.size, value)
        return values

    def _call(self, collective: Callable[..., Any], *args: Any, **options: Any) -> None:
        if self.size > 1:
            _or_lost(collective, *args, group=self.handle, **options)


def _or_lost(call: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Backends report a closed connection or a timeout as one of several `RuntimeError`s."""
    try:
        return call(*args, **options)
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:200]
        raise GenerationError(
            f"Another rank has died or did not answer in time ({reason}). See its output, and start all ranks again; "
            "if it was only slow, raise the timeout in parallel."
        ) from error


class _Message(NamedTuple):
    alive: set[int]  # The keys of the objects that rank 0 still has. The others can go.
    call: bytes | None = None  # None only says that rank 0 is still there.
    key: int | None = None  # Under which the result is kept.


class WorkerGroup:
    """All ranks of the default process group. A process belongs to one worker group at most."""

    current: ClassVar[WorkerGroup | None] = None

    @classmethod
    def join(cls, device: torch.device, timeout: int = Layout.timeout) -> WorkerGroup:
        """Every rank calls this once, with its own device. Without a process group, `torchrun`'s is started."""
        if cls.current is None:
            if not dist.is_initialized():
                _or_lost(dist.init_process_group, "gloo", timeout=timedelta(seconds=timeout))
                atexit.register(dist.destroy_process_group)
            cls.current = cls(device, timeout)
        return cls.current

    def __init__(self, device: torch.device, timeout: int) -> None:
        self.device, self.backend = device, BACKENDS[device.type]
        if device.type == "cuda":
            torch.cuda.set_device(device.index or 0)
        everyone = [range(dist.get_world_size())]
        self.hosts = Group.among(everyone, "gloo", timeout)  # Waiting here holds no GPU, and sees a death at once.
        self.devices = Group.among(everyone, self.backend, timeout)
        self.rank, self.size = self.hosts.rank, self.hosts.size
        self._keys, self._serials = {id(self): 0}, itertools.count(1)
        self._lock, self._ended = threading.RLock(), threading.Event()
        self._why_ended = "were dismissed"
        atexit.register(self._leave)  # Handlers run in reverse, so this follows `dismiss`.
        if self.rank == 0:
            threading.Thread(target=self._beat, args=(timeout / BEATS_PER_TIMEOUT,), daemon=True).start()
            atexit.register(self.dismiss)

    def run(self, function: Callable[..., T], *args: Any) -> T:
        """On rank 0: call `function(*args)` on every rank, and return the result here.

        Both are pickled; an object that was made or mirrored stands for each rank's own. Calls from several threads
        take turns. If one raises, the ranks are out of step, and every later one is refused.
        """
        with self._ordering(function, args):
            return function(*args)

    def make(self, factory: Callable[..., T], *args: Any) -> T:
        """Like `run`, but each rank keeps its result for as long as rank 0 keeps this one."""
        with self._ordering(factory, args, key := next(self._serials)):
            return self._remember(factory(*args), key)

    def mirror(self, own: T, factory: Callable[..., T] = copy.copy, *args: Any) -> T:
        """Give the other ranks a counterpart of `own`, unless they have one: `factory(*args)`, or else a copy."""
        with self._lock:
            if id(own) not in self._keys:
                with self._ordering(factory, args or (own,), key := next(self._serials)):
                    self._remember(own, key)
        return own

    @torch.no_grad()
    def follow(self) -> None:
        """On the other ranks: do as rank 0 says until dismissed. If this raises, let the process end."""
        kept: dict[int, Any] = {0: self}
        devices, device = self.devices, self.device

        class Unpacker(pickle.Unpickler):
            def persistent_load(self, name: Any) -> Any:
                """It is called for each tensor in the order in which `_pack` listed them."""
                if isinstance(name, int):
                    return kept[name]
                shape, dtype = name
                return devices.broadcast(torch.empty(shape, dtype=dtype, device=device), 0)

        def obey(call: bytes, key: int | None) -> None:
            function, args = Unpacker(io.BytesIO(call)).load()
            result = function(*args)
            if key is not None:
                kept[key] = result

        while (message := self.hosts.announce()) is not None:
            for key in kept.keys() - message.alive:
                del kept[key]
            if message.call is not None:
                obey(message.call, message.key)

    def dismiss(self) -> None:
        """On rank 0: let `follow` return on the others."""
        with self._lock, suppress(GenerationError):
            if not self._ended.is_set():
                self._ended.set()
                self.hosts.announce(None)

    def _leave(self) -> None:
        """Wait for gloo's threads. One that frees the last message while Python ends would abort the process."""
        if self.hosts.handle is not None and dist.is_initialized():
            dist.destroy_process_group(self.hosts.handle)
        self.hosts = Group()

    @contextmanager
    def _ordering(self, function: Callable[..., Any] | None, args: Any, key: int | None = None) -> Iterator[None]:
        with self._lock, interrupt_when(None):  # Rank 0 alone would stop, and leave the others out of step.
            if self._ended.is_set():
                raise GenerationError(f"The ranks {self._why_ended}. Start them again.")
            call, tensors = self._pack((function, args)) if function else (None, [])
            try:
                self.hosts.announce(_Message(set(self._keys.copy().values()), call, key))
                for tensor in tensors:
                    self.devices.broadcast(tensor.contiguous(), 0)
                yield
            except BaseException as error:
                self._why_ended = f"stopped at an earlier error ({str(error) or type(error).__name__})"
                self._ended.set()
                raise

    def _pack(self, value: Any) -> tuple[bytes, list[Tensor]]:
        """A small pickle, and beside it the tensors, which go from device to device. Kept objects are only named."""
        keys, device = self._keys, self.device
        tensors: list[Tensor] = []

        class Packer(pickle.Pickler):
            def persistent_id(self, part: Any) -> Any:
                if isinstance(part, Tensor) and part.device.type == device.type:
                    tensors.append(part.detach())
                    return tuple(part.shape), part.dtype
                return keys.get(id(part))

        Packer(file := io.BytesIO()).dump(value)
        return file.getvalue(), tensors

    def _remember(self, own: T, key: int) -> T:
        self._keys[id(own)] = key
        weakref.finalize(own, self._keys.pop, id(own), None)
        return own

    def _beat(self, seconds: float) -> None:
        """So that the others can tell a rank 0 that is idle or decoding from one that is gone."""
        with suppress(GenerationError):  # The next call reports it.
            while not self._ended.wait(seconds):
                with self._ordering(None, ()):
                    pass


def lead_or_follow(layout: Layout, device: torch.device) -> None:
    """For a program that every rank runs. It returns on rank 0; the others work for it, and exit when it does."""
    if layout.ranks == 1:
        return
    started = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if started != layout.ranks:
        raise InputError(
            f"parallel is '{layout}', which takes {layout.ranks} processes, not {started}. "
            f"Start it with `torchrun --nproc-per-node {layout.ranks}`."
        )
    if device.type == "cuda" and WorkerGroup.current is None and "LOCAL_RANK" in os.environ:
        if device.index is not None:
            raise InputError(f"device is '{device}', but each rank needs its own. Use 'cuda' and CUDA_VISIBLE_DEVICES.")
        if (local := int(os.environ["LOCAL_RANK"])) >= torch.cuda.device_count():
            raise InputError(f"parallel is '{layout}', but this host has no GPU {local}. Start fewer ranks on it.")
        device = torch.device("cuda", local)
    if (workers := WorkerGroup.join(device, layout.timeout)).rank:
        workers.follow()
        raise SystemExit(0)

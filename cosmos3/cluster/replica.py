"""An engine that can sleep and take new weights, and the process group that carries them to it."""

import gc
import queue
import random
import socket
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from cosmos3.engine.interface import EngineStopped, Job, JobFuture, Output, Progress, StepJob, TextDelta, outcome_of
from cosmos3.engine.loader import Loader
from cosmos3.engine.local import LocalEngine
from cosmos3.errors import GenerationError, collect_warnings
from cosmos3.parallel.workers import WorkerGroup
from cosmos3.runtime.update import UpdatableWeights

PROGRESS_SECONDS = 0.25  # Progress waits this long for other events: a Ray call for each short step costs too much.
HISTORY_GONE = "This rollout's history is gone: the replica that held it {}. Call reset, perhaps with the latest frame."

TensorSpecs = dict[str, tuple[tuple[int, ...], torch.dtype]]  # Those of an update, in the order of sending.


class Lost(GenerationError):
    """The replica will never answer again."""


@dataclass(frozen=True)
class Ended:
    """What a job's future held, on its way to the router's future."""

    outputs: list[Any]
    error: Exception | None = None
    warnings: tuple[str, ...] = ()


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


class WeightChannel:
    """A process group apart from torch's default one, which is the trainer's own.

    It runs over gloo, as weights go to host memory, and NCCL cannot join a trainer and a replica that share a GPU.
    """

    def __init__(self, meeting: Rendezvous, rank: int, host: str, store: dist.Store | None = None) -> None:
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._timeout = timedelta(seconds=meeting.timeout)
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
        with _reporting_breaks():
            self._store = store or meeting.store()
            self._group: Any = dist.ProcessGroupGloo(self._store, rank, meeting.size, options)

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Rank 0 sends the contiguous `tensor`, and the others fill it."""
        with _reporting_breaks():
            self._group.broadcast(tensor.view(-1).view(torch.uint8), 0).wait()
        return tensor

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """Closing the sockets also frees the ranks that wait for this one."""
        try:
            yield
        except BaseException:
            self._group = None
            raise


class Replica:
    """It sleeps and takes weights by stopping its engine, and starting another. The router first lets its jobs end."""

    def __init__(self, loader: Loader, index: int, seed: int, host: str = "127.0.0.1") -> None:
        self.loader, self.index, self.host = loader.reopen(), index, host
        self.weights = UpdatableWeights(self.loader.checkpoint)
        self._workers = WorkerGroup.current if loader.placement.layout.ranks > 1 else None
        self.version = 0  # How many updates it has taken.
        self._seeds = random.Random(f"{seed}/{index}")
        self._events = queue.SimpleQueue[tuple[str, Progress | TextDelta | None]]()  # None: that job has ended.
        self._futures: dict[str, JobFuture] = {}
        self._earlier: Counter[str] = Counter()  # The totals of engines that have stopped.
        self._staged: dict[str, Tensor] = {}
        self._histories: dict[str, Any] = {}  # Of rollouts, which know them by name.
        self._channel: WeightChannel | None = None
        self._engine: LocalEngine | None = None
        self._why_lost: str | None = None
        self._is_asleep = False
        self._lock = threading.RLock()
        self._start()

    def submit(self, id: str, job: Job) -> None:
        if self._why_lost is not None:
            raise Lost(self._why_lost)
        if missing := self.weights.missing:
            raise GenerationError(
                f"A level-2 sleep dropped the weights, and {len(missing)} have not been sent again, such as "
                f"{min(missing)}. Send them with update_named_weights."
            )
        if self._is_asleep:
            raise GenerationError("The replicas are asleep. Call wake_up.")
        job = swap_history(job, self._history_named)
        try:
            future = self._start().submit(job, lambda event: self._events.put((id, event)))
        except EngineStopped as error:
            raise Lost(str(error)) from None
        self._futures[id] = future
        future.add_done_callback(lambda _: self._events.put((id, None)))

    def forget(self, names: Iterable[str]) -> None:
        """No rollout refers to these histories any more."""
        for name in names:
            self._histories.pop(name, None)

    def cancel(self, id: str) -> None:
        future = self._futures.get(id)
        if future is not None:
            future.stop()

    def poll(self, timeout: float) -> list[tuple[str, Progress | TextDelta | Ended]]:
        """What has happened to which job since the last call, waiting up to `timeout` seconds for something."""
        why_lost = self._why_lost
        events = []
        with suppress(queue.Empty):
            events.append(self._events.get(why_lost is None, timeout))
            deadline = time.monotonic() + PROGRESS_SECONDS
            while isinstance(events[-1][1], Progress):
                events.append(self._events.get(timeout=max(deadline - time.monotonic(), 0)))
            while True:
                events.append(self._events.get_nowait())
        if why_lost is not None and not events:
            raise Lost(why_lost)
        return [(id, event or self._ended(self._futures.pop(id))) for id, event in events]

    def stats(self) -> dict[str, int]:
        with self._lock:
            now = {} if self._engine is None else self._engine.stats()
            totals = {name: self._earlier[name] + now.get(name, 0) for name in now or self._earlier}
        return totals | {"weights_held_bytes": sum(x.nbytes for x in list(self.weights.shards.held.values()))}

    def close(self) -> None:
        self._stop()
        self._why_lost = "It was closed."

    def reset_prefix_cache(self) -> None:
        if self._engine is not None:
            self._engine.cache.pool.forget()

    def sleep(self, level: int) -> None:
        self._is_asleep = True
        self._unload()
        self._on_every_rank(UpdatableWeights.hold if level == 1 else UpdatableWeights.drop, self.weights)
        self.loader.checkpoint.source.stop_watching(entry.file for entry in self.weights.shards.entries.values())

    def wake_up(self) -> None:
        if not self.weights.missing:
            self._start()
        self._is_asleep = False

    def connect(self, meeting: Rendezvous, rank: int) -> None:
        self._channel = WeightChannel(meeting, rank, self.host)

    def check(self, specs: TensorSpecs) -> None:
        self.weights.check({name: shape for name, (shape, _) in specs.items()})

    def stage(self, specs: TensorSpecs) -> None:
        """Receive and requantize an update. Until `commit` it changes nothing, so jobs may run meanwhile."""
        assert self._channel is not None
        with self._channel.closing_on_error():
            for name, (shape, dtype) in specs.items():
                received = self._channel.broadcast(torch.empty(shape, dtype=dtype))
                self._staged |= self.weights.pack(name, received)

    def discard(self) -> None:
        self._staged = {}

    def commit(self) -> None:
        """The next job loads the model, so an update in many parts pays for that once."""
        self._unload()
        while self._staged:
            self._on_every_rank(UpdatableWeights.replace, self.weights, *self._staged.popitem())
        self.version += 1

    def _on_every_rank(self, function: Callable[..., object], *args: Any) -> None:
        if self._workers is None:
            function(*args)
            return
        try:
            self._workers.run(function, *args)
        except Exception as error:
            self._why_lost = str(error)
            raise Lost(self._why_lost) from None

    def _require_ranks(self) -> None:
        self._on_every_rank(int)  # Any call will do.

    def _start(self) -> LocalEngine:
        with self._lock:
            if self._engine is None:
                self._require_ranks()
                self._engine = LocalEngine(self.loader, self._seeds.getrandbits(63), self.weights)
            return self._engine

    def _stop(self) -> None:
        """The model, the codecs, the K/V cache and rollouts' histories all go with the engine."""
        with self._lock:
            engine, self._engine = self._engine, None
            if engine is None:
                return
            engine.close()
            self._histories.clear()
            for name, count in engine.stats().items():
                self._earlier[name] += count if name.endswith("_total") else 0

    def _unload(self) -> None:
        if self._engine is None:
            return
        self._stop()
        if self._workers is not None:
            gc.collect()  # The other ranks let go of their parts once this one has.
        self._on_every_rank(_free_memory)

    def _ended(self, future: JobFuture) -> Ended:
        error: Any = future.exception()
        if isinstance(error, EngineStopped):
            raise Lost(str(error))
        if outcome_of(error) == "failed":
            self._require_ranks()  # If a dead rank is why, the job is to move and not to fail.
        with collect_warnings([]):  # They are for the router's caller.
            outputs = [] if error else future.result()
        outputs = [swap_history(self._signed(output), self._keep) for output in outputs]
        return Ended(outputs, error, tuple(future.warnings))

    def _keep(self, history: Any) -> str:
        name = uuid.uuid4().hex
        self._histories[name] = history
        return name

    def _history_named(self, name: str) -> Any:
        if name not in self._histories:
            raise GenerationError(HISTORY_GONE.format("slept, or took new weights"))
        return self._histories[name]

    def _signed(self, output: Any) -> Any:
        if not isinstance(output, Output) or not output.record:
            return output
        run = output.record["run"] | {"replica": self.index}
        if self.version:
            run["weight_version"] = self.version
        return replace(output, record=output.record | {"run": run})


def history_in(message: object) -> Any:
    """The history in a step's job or output. It stays on its replica's device, and a name travels in its place."""
    return message.state.history if isinstance(message, StepJob | Output) and message.state else None


def swap_history(message: Any, swap: Callable[[Any], Any]) -> Any:
    history = history_in(message)
    return message if history is None else replace(message, state=replace(message.state, history=swap(history)))


@contextmanager
def _reporting_breaks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:200]
        raise GenerationError(
            f"The weights' process group broke ({reason}). No weight changed. "
            "Call init_weight_update_communicator again."
        ) from None


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()

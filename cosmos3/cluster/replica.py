"""An engine that can sleep and take new weights. It does both by stopping, and starting again from its weights."""

import gc
import queue
import random
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cosmos3.api.engine import start_engine
from cosmos3.api.loader import Loader
from cosmos3.cluster.channel import Channel, Header, Rendezvous
from cosmos3.cluster.histories import GONE, history_of, with_histories, with_history
from cosmos3.engine.interface import Ended, Event, Job, Media, Progress, Stepped
from cosmos3.engine.local import LocalEngine
from cosmos3.errors import GenerationError
from cosmos3.parallel.workers import WorkerGroup
from cosmos3.runtime.update import UpdatableWeights

POLL_SECONDS = 0.1
PROGRESS_SECONDS = 0.25  # Progress waits this long for other events: a Ray call for each short step costs too much.


class Lost(GenerationError):
    """The replica will never answer again."""


class Replica:
    """It implements `Engine`. Call the further methods only while it has no jobs; see `Router.quiet`."""

    def __init__(self, loader: Loader, index: int, seed: int, host: str = "127.0.0.1") -> None:
        self.loader, self.index, self.host = loader.reopen(), index, host
        self.weights = UpdatableWeights(self.loader.checkpoint)
        self._workers = WorkerGroup.current if loader.placement.layout.ranks > 1 else None
        self.version = 0  # How many updates it has taken.
        self._seeds = random.Random(f"{seed}/{index}")
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._earlier: Counter[str] = Counter()  # The totals of engines that have stopped.
        self._staged: dict[str, Tensor] = {}
        self._histories: dict[str, Any] = {}  # Of rollouts, which know them by name.
        self._channel: Channel | None = None
        self._engine: LocalEngine | None = None
        self._ending: str | None = None
        self._is_asleep = False
        self._lock = threading.RLock()
        self._start()

    def submit(self, id: str, job: Job) -> None:
        if self._ending is not None:
            raise Lost(self._ending)
        if missing := self.weights.missing:
            raise GenerationError(
                f"A level-2 sleep dropped the weights, and {len(missing)} have not been sent again, such as "
                f"{min(missing)}. Send them with update_named_weights."
            )
        if self._is_asleep:
            raise GenerationError("The replicas are asleep. Call wake_up.")
        if (name := history_of(job)) is not None:
            if name not in self._histories:
                raise GenerationError(GONE.format("slept, or took new weights"))
            job = with_history(job, self._histories[name])
        self._start().submit(id, job)

    def forget(self, names: Iterable[str]) -> None:
        """No rollout refers to these histories any more."""
        for name in names:
            self._histories.pop(name, None)

    def cancel(self, id: str) -> None:
        if (engine := self._engine) is not None:
            engine.cancel(id)

    def poll(self, timeout: float) -> list[Event]:
        ending = self._ending
        try:
            events = [self._events.get(ending is None, timeout)]
        except queue.Empty:
            if ending is None:
                return []
            raise Lost(ending) from None
        deadline = time.monotonic() + PROGRESS_SECONDS
        with suppress(queue.Empty):
            while isinstance(events[-1], Progress):
                events.append(self._events.get(timeout=max(deadline - time.monotonic(), 0)))
        return [*events, *(self._events.get() for _ in range(self._events.qsize()))]

    def stats(self) -> dict[str, int]:
        with self._lock:
            now = {} if self._engine is None else self._engine.stats()
            totals = {name: self._earlier[name] + now.get(name, 0) for name in now or self._earlier}
        return totals | {"weights_held_bytes": sum(x.nbytes for x in list(self.weights.shards.held.values()))}

    def close(self) -> None:
        self._stop()
        self._ending = "It was closed."

    def reset_prefix_cache(self) -> None:
        if self._engine is not None:
            self._engine.cache.pool.forget()

    def sleep(self, level: int) -> None:
        self._is_asleep = True
        self._stop()
        self._on_every_rank(UpdatableWeights.hold if level == 1 else UpdatableWeights.drop, self.weights)

    def wake_up(self) -> None:
        if not self.weights.missing:
            self._start()
        self._is_asleep = False

    def connect(self, meeting: Rendezvous, rank: int) -> None:
        self._channel = Channel(meeting, rank, self.host)

    def check(self, header: Header) -> None:
        self.weights.check({name: shape for name, (shape, _) in header.items()})

    def stage(self, header: Header) -> None:
        """Receive and requantize an update. Until `commit` it changes nothing, so jobs may run meanwhile."""
        assert self._channel is not None
        try:
            for name, (shape, dtype) in header.items():
                self._staged |= self.weights.pack(name, self._channel.receive(shape, dtype))
        except BaseException:
            self._channel.close()
            raise

    def discard(self) -> None:
        self._staged = {}

    def commit(self) -> None:
        """The next job loads the model, so an update in many parts pays for that once."""
        self._stop()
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
            self._ending = str(error)
            raise Lost(self._ending) from None

    def _require_ranks(self) -> None:
        self._on_every_rank(int)  # Any call will do.

    def _start(self) -> LocalEngine:
        with self._lock:
            if self._engine is None:
                self._require_ranks()
                self._engine = start_engine(self.loader, self._seeds.getrandbits(63), self.weights)
                self._forwarder = threading.Thread(target=self._forward, args=(self._engine,), daemon=True)
                self._forwarder.start()
            return self._engine

    def _stop(self) -> None:
        """The model, the codecs, the K/V cache and rollouts' histories all go with the engine."""
        with self._lock:
            if (engine := self._engine) is None:
                return
            self._engine = None
            engine.close()
            self._forwarder.join()
            self._histories.clear()
            self._earlier.update({name: n * name.endswith("_total") for name, n in engine.stats().items()})
        del engine
        gc.collect()  # The other ranks let go of their parts once this one has.
        self._on_every_rank(_free_memory)

    def _forward(self, engine: LocalEngine) -> None:
        try:
            while True:
                self._pass_on(engine.poll(POLL_SECONDS))
        except GenerationError as error:
            if engine is self._engine:
                self._ending = str(error)

    def _pass_on(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, Ended):
                if event.status == "failed":
                    self._require_ranks()  # If a dead rank is why, the job is to move and not to fail.
                event = with_histories(self._signed(event), self._keep)
            self._events.put(event)

    def _keep(self, history: Any) -> str:
        self._histories[name := uuid.uuid4().hex] = history
        return name

    def _signed(self, ended: Ended) -> Ended:
        facts = {"replica": self.index} | ({"weight_version": self.version} if self.version else {})
        outputs = list(ended.outputs)
        for index, out in enumerate(outputs):
            if isinstance(out, Media | Stepped) and out.record:
                outputs[index] = replace(out, record=out.record | {"run": out.record["run"] | facts})
        return replace(ended, outputs=outputs)


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()

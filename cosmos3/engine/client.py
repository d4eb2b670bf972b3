"""The caller's side of an engine: it polls, and hands each job's events to whoever placed it."""

import copy
import queue
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from typing import Any

from cosmos3.engine.interface import Ended, Engine, EngineStopped, Event, Job, Overloaded, Progress
from cosmos3.errors import GenerationError, warn

POLL_SECONDS = 0.02  # Closing waits this long, which a short batch would notice.


class Client:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.failure: EngineStopped | None = None  # Why the engine no longer answers.
        self._listeners: dict[str, Callable[[Event], object]] = {}
        self._room = threading.Condition()  # Notified when a job ends.
        self._pump = threading.Thread(target=self._deliver, name="cosmos3-client", daemon=True)
        self._pump.start()

    def submit(self, job: Job, listener: Callable[[Event], object]) -> str:
        """Return the job's id. `listener` is called on the client's thread, and must neither block nor raise."""
        id = uuid.uuid4().hex
        self._listeners[id] = listener
        try:
            if self.failure is not None:
                raise EngineStopped(str(self.failure))
            self.engine.submit(id, job)
        except BaseException:
            self._listeners.pop(id, None)
            raise
        return id

    def start(self, job: Job, on_progress: Callable[[Progress], object] = lambda _: None) -> Future[Sequence[Any]]:
        """The job's outputs, or its error. Cancelling the future cancels the job, even while it runs."""
        future: Future[Sequence[Any]] = Future()

        def settle(event: Event) -> None:
            if isinstance(event, Progress):
                on_progress(event)
            elif isinstance(event, Ended):
                for message in event.warnings:
                    with suppress(Warning):  # Under `-W error` it would end the client's thread.
                        warn(message)
                with suppress(InvalidStateError):  # It was cancelled meanwhile.
                    future.set_exception(event.error) if event.error else future.set_result(event.outputs)

        id = self.submit(job, settle)
        future.add_done_callback(lambda _: self.engine.cancel(id) if future.cancelled() else None)
        return future

    def run(self, jobs: Sequence[Job], check: Callable[[], object]) -> list[Sequence[Any]]:
        """The outputs of all, after waiting for room in the queue. If one fails or `check` raises, all are stopped."""
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        ids: list[str] = []
        outputs: dict[str, Sequence[Any]] = {}
        try:
            for job in jobs:
                ids.append(self._submit_when_room(job, events.put, check))
            while len(outputs) < len(ids):
                check()
                with suppress(queue.Empty):
                    if isinstance(event := events.get(timeout=POLL_SECONDS), Ended):
                        for message in event.warnings:
                            warn(message)
                        if event.error is not None:
                            raise copy.copy(event.error)  # In a cycle with this frame, it would keep the jobs alive.
                        outputs[event.id] = event.outputs
        finally:
            for id in set(ids) - outputs.keys():
                self.engine.cancel(id)
        return [outputs[id] for id in ids]

    def close(self) -> None:
        self.engine.close()
        self._pump.join()

    def _submit_when_room(self, job: Job, listener: Callable[[Event], object], check: Callable[[], object]) -> str:
        since, timeout = time.monotonic(), job.timeout
        while True:
            with suppress(Overloaded):
                return self.submit(job, listener)
            with self._room:
                self._room.wait(POLL_SECONDS)
            check()
            if timeout is not None:
                if (left := since + timeout - time.monotonic()) <= 0:
                    raise GenerationError("The request timed out while it waited for room in the queue.")
                job = replace(job, timeout=left)

    def _hand_out(self, events: Sequence[Event]) -> None:
        for event in events:
            find = self._listeners.pop if isinstance(event, Ended) else self._listeners.get
            if (listener := find(event.id, None)) is not None:
                listener(event)
            if isinstance(event, Ended):
                with self._room:
                    self._room.notify_all()

    def _deliver(self) -> None:
        try:
            while True:  # No variable here keeps the last event, and with it a rollout's history.
                self._hand_out(self.engine.poll(POLL_SECONDS))
        except Exception as error:
            self.failure = EngineStopped(f"The engine has stopped: {error}")
        while self._listeners:
            id, listener = self._listeners.popitem()
            listener(Ended(id, "failed", error=self.failure))

"""The caller's side of an engine: it polls, and hands each job's events to whoever placed it."""

import threading
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from cosmos3.engine.interface import Ended, Engine, EngineStopped, Event, Job, Progress
from cosmos3.errors import warn

POLL_SECONDS = 0.02  # Closing waits this long, which a short batch would notice.


class Client:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.failure: EngineStopped | None = None  # Why the engine no longer answers.
        self._listeners: dict[str, Callable[[Event], object]] = {}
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

    def close(self) -> None:
        self.engine.close()
        self._pump.join()

    def _deliver(self) -> None:
        try:
            while True:
                for event in self.engine.poll(POLL_SECONDS):
                    find = self._listeners.pop if isinstance(event, Ended) else self._listeners.get
                    if (listener := find(event.id, None)) is not None:
                        listener(event)
        except Exception as error:
            self.failure = EngineStopped(f"The engine has stopped: {error}")
        while self._listeners:
            id, listener = self._listeners.popitem()
            listener(Ended(id, "failed", error=self.failure))

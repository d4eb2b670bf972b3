"""An engine in this process: one thread runs the scheduler, and any other may place jobs."""

import logging
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import get_args

import torch

from cosmos3.engine.admission import MemoryBudget
from cosmos3.engine.cache import PagedReasoner
from cosmos3.engine.interface import Ended, Event, Job, MediaJob, Overloaded, Status, StepJob
from cosmos3.engine.media import Delivery, MediaTask
from cosmos3.engine.scheduler import Scheduler, Task
from cosmos3.engine.steps import StepTask
from cosmos3.engine.text.language import Language
from cosmos3.engine.text.task import TextTask
from cosmos3.errors import GenerationError, InputError, collect_warnings
from cosmos3.runtime.model import Model

IDLE_SECONDS = 0.5  # How late a deadline can be noticed while nothing steps.
DECODING_THREADS = 4


@dataclass(frozen=True)
class Capacity:
    max_queue: int = 64  # Jobs in the engine, running ones included.
    batch_tokens: int = 4096  # Jobs stop joining a pass when it has this many.
    cache_tokens: int | None = None  # None: see `api.engine`.
    # Each media job runs alone, in all of the memory, so that neither its plan nor its last bits depend on the others.
    exclusive_media: bool = False


class LocalEngine:
    """It implements `Engine`. `seed` starts the seeds of jobs that bring none."""

    def __init__(self, model: Model, delivery: Delivery, capacity: Capacity, seed: int | None = None) -> None:
        assert capacity.cache_tokens is not None
        self.model, self.delivery, self.capacity = model, delivery, capacity
        self.cache = PagedReasoner(model.reasoner, capacity.cache_tokens)
        self.budget = MemoryBudget(model, Language(model))
        if capacity.exclusive_media:  # Only text has to fit beside the cache.
            self.budget.room -= self.cache.store.nbytes
        self._seeds = random.Random(seed)
        self._tasks: dict[str, Task] = {}
        self._arrivals: list[Task] = []
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._lock, self._wake, self._is_closed = threading.Lock(), threading.Event(), False
        self._decoders = ThreadPoolExecutor(DECODING_THREADS, "cosmos3-decode")
        self.scheduler = Scheduler(capacity.batch_tokens, self._decoders, self._emit, self._wake.set)
        self._thread = threading.Thread(target=self._run, name="cosmos3-engine", daemon=True)
        self._thread.start()

    def submit(self, id: str, job: Job) -> None:
        self._check_room()  # Before the work of checking it, and again below, where it counts.
        warnings: list[str] = []
        with collect_warnings(warnings):
            task = self._task(id, job)
        task.warnings += warnings
        with self._lock:
            self._check_room()
            self._tasks[id] = task
            self._arrivals.append(task)
        self._wake.set()

    def cancel(self, id: str) -> None:
        if (task := self._tasks.get(id)) is not None:
            task.is_cancelled = True
            self._wake.set()

    def poll(self, timeout: float) -> list[Event]:
        was_alive = self._thread.is_alive()
        try:
            first = self._events.get(was_alive, timeout)
        except queue.Empty:
            if was_alive:
                return []
            raise GenerationError("It was closed." if self._is_closed else "Its scheduler failed.") from None
        return [first, *(self._events.get() for _ in range(self._events.qsize()))]

    def stats(self) -> dict[str, int]:
        scheduler, pool = self.scheduler, self.cache.pool
        running = len(scheduler.running) + len(scheduler.concluding)
        return {
            "requests_waiting": max(len(self._tasks) - running, 0),
            "requests_running": running,
            **{f"requests_{status}_total": scheduler.endings[status] for status in get_args(Status)},
            "steps_total": scheduler.steps,
            "request_steps_total": scheduler.task_steps,
            "memory_reserved_bytes": self.budget.reserved,
            "memory_rollouts_bytes": self.budget.held,
            "cache_blocks": pool.count,
            "cache_blocks_held": pool.count - pool.available,
            "cache_blocks_idle": pool.idle,
            "cache_evictions_total": pool.evictions,
            "prompt_tokens_total": self.cache.prompt_tokens,
            "prompt_tokens_cached_total": self.cache.cached_tokens,
        }

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for task in self._tasks.values():
                task.is_cancelled = True
        self._wake.set()
        self._thread.join()
        self._decoders.shutdown()

    def _task(self, id: str, job: Job) -> Task:
        if job.n < 1:
            raise InputError(f"n is {job.n}, but must be at least 1.")
        if isinstance(job, StepJob):
            return StepTask(id, job, self.cache, self.budget, self.delivery, self._emit)
        seed = {"seed": self._seeds.getrandbits(31)}
        if isinstance(job, MediaJob):
            if job.request.seed is None:
                job = replace(job, request=job.request.model_copy(update=seed))
            return MediaTask(id, job, self.cache, self.budget, self.delivery, self._emit, self.capacity.exclusive_media)
        if job.sampling.seed is None:
            job = replace(job, sampling=job.sampling.model_copy(update=seed))
        return TextTask(id, job, self.cache, self.budget, self._emit)

    def _check_room(self) -> None:
        if self._is_closed:
            raise GenerationError("The engine is closed.")
        if len(self._tasks) >= self.capacity.max_queue:
            raise Overloaded(f"The queue is full, with {self.capacity.max_queue} requests. Try again later.")

    def _emit(self, event: Event) -> None:
        if isinstance(event, Ended):
            with self._lock:
                del self._tasks[event.id]
        self._events.put(event)

    @torch.no_grad()
    def _run(self) -> None:
        try:
            while self._tasks or not self._is_closed:
                self._wake.clear()
                with self._lock:
                    while self._arrivals:
                        self.scheduler.add(self._arrivals.pop(0))
                if not self.scheduler.step() and (self._tasks or not self._is_closed):
                    self._wake.wait(IDLE_SECONDS)
        except Exception:
            logging.getLogger("cosmos3").exception("The scheduler failed.")

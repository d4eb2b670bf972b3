"""Who runs next. The task with the least work left leads each step, and those that can share its pass ride along."""

import logging
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from typing import Any, Self

import torch

from cosmos3.engine.interface import Ended, Event, Status
from cosmos3.errors import GenerationError, InputError, collect_warnings

# One step in this many is led by the oldest task, so none starves. It is above the 30 steps of an action request,
# which therefore meets two steps of a long video at most: the one under way, and one of these.
FAIR_TURN = 32
PASS_TOKENS = 256  # Reading the weights once costs about as much as computing this many tokens.

logger = logging.getLogger("cosmos3")


class Task(ABC):
    """An order inside the engine."""

    def __init__(self, id: str, timeout: float | None, emit: Callable[[Event], None]) -> None:
        self.id, self.emit = id, emit
        self.deadline = float("inf") if timeout is None else time.monotonic() + timeout
        self.is_cancelled = False  # The one field that other threads set.
        self.error: Exception | None = None
        self.warnings: list[str] = []
        self.steps = 0

    @property
    def is_unwanted(self) -> bool:
        return self.is_cancelled or time.monotonic() >= self.deadline

    @property
    @abstractmethod
    def tokens(self) -> int:
        """How many its next step computes."""

    @property
    @abstractmethod
    def remaining(self) -> int:
        """Its work left, in tokens, with `PASS_TOKENS` for each step."""

    @property
    @abstractmethod
    def is_done(self) -> bool: ...

    @abstractmethod
    def may_ride_with(self, leader: "Task") -> bool: ...

    def yields_to(self, concluding: "Task") -> bool:
        """Whether its steps are so long that one would hold up the other's answer."""
        return False

    @abstractmethod
    def reserve(self) -> bool:
        """Take all that it can come to need, or nothing."""

    @abstractmethod
    def start(self) -> None: ...

    @classmethod
    @abstractmethod
    def advance(cls, batch: Sequence[Self]) -> None:
        """One step of each. If it raises, a task whose `steps` did not grow can take the step again."""

    @abstractmethod
    def conclude(self) -> Sequence[Any]:
        """The outputs. It runs beside the scheduler, since decoding a video takes as long as many steps."""

    @abstractmethod
    def release(self) -> None:
        """Free whatever it holds, however far it came."""


class Scheduler:
    """One thread drives it."""

    def __init__(self, batch_tokens: int, executor: Executor, emit: Callable[[Event], None], wake: Callable[[], None]):
        self.batch_tokens, self.executor, self.emit, self.wake = batch_tokens, executor, emit, wake
        self.waiting: set[Task] = set()  # A task holds nothing until the step in which it first runs.
        self.running: set[Task] = set()
        self.concluding: dict[Task, Future[Sequence[Any]]] = {}
        self.endings: Counter[Status] = Counter()
        self.steps = self.task_steps = 0
        self._by_age: list[Task] = []  # The waiting and the running.
        self._fair_turn_at = FAIR_TURN

    def add(self, task: Task) -> None:
        self.waiting.add(task)
        self._by_age.append(task)

    def step(self) -> bool:
        """Whether there was anything to run."""
        self._retire()
        if batch := self._choose():
            self._advance([task for task in batch if task.error is None])
            self.steps += 1
            self.task_steps += len(batch)
            self._retire()
        return bool(batch)

    def _choose(self) -> list[Task]:
        willing = (task for task in self._by_age if not any(map(task.yields_to, self.concluding)))
        queue = sorted(willing, key=lambda task: task.remaining)
        if self._by_age and self.steps >= self._fair_turn_at:
            if self._admit(oldest := self._by_age[0]):
                self._fair_turn_at = self.steps + FAIR_TURN
                queue = [oldest, *(task for task in queue if task is not oldest)]
            else:  # Nothing else gets in until there is room for it.
                queue = [task for task in queue if task in self.running]
        batch: list[Task] = []
        room = self.batch_tokens
        for task in queue:
            if (not batch or (task.tokens <= room and task.may_ride_with(batch[0]))) and self._admit(task):
                batch.append(task)
                room -= task.tokens
        return batch

    def _admit(self, task: Task) -> bool:
        if task in self.running:
            return True
        try:
            if not task.reserve():
                return False
            with collect_warnings(task.warnings):
                task.start()
        except Exception as error:
            task.error = reportable(error)
        self.waiting.remove(task)
        self.running.add(task)
        return True

    def _advance(self, batch: list[Task]) -> None:
        if not batch:
            return
        before = [task.steps for task in batch]
        try:
            return type(batch[0]).advance(batch)
        except Exception as error:
            if len(batch) == 1:
                batch[0].error = reportable(error)
                return
        # One of them is at fault, or together they were too large. Out here the failed pass's tensors are free.
        for task, steps in zip(batch, before, strict=True):
            if task.steps == steps and task.error is None:
                self._advance([task])

    def _retire(self) -> None:
        for task in [task for task in self._by_age if task.error or task.is_unwanted or task.is_done]:
            self._by_age.remove(task)
            self.waiting.discard(task)
            self.running.discard(task)
            if task.error or task.is_unwanted:
                self._end(task)
            else:
                self.concluding[task] = self.executor.submit(_conclude, task)
                self.concluding[task].add_done_callback(lambda _: self.wake())
        for task in [task for task, future in self.concluding.items() if future.done()]:
            self._end(task, self.concluding.pop(task).result())

    def _end(self, task: Task, outputs: Sequence[Any] = ()) -> None:
        task.release()
        status: Status = "failed" if task.error else "finished"
        if task.is_cancelled:
            status, task.error = "cancelled", GenerationError("The request was cancelled.")
        elif task.is_unwanted and not outputs:
            status, task.error = "timed_out", GenerationError("The request timed out.")
        self.endings[status] += 1
        self.emit(Ended(task.id, status, () if task.error else outputs, task.error, task.warnings))


def _conclude(task: Task) -> Sequence[Any]:
    try:
        with collect_warnings(task.warnings):
            return task.conclude()
    except Exception as error:
        task.error = reportable(error)
        return ()


def reportable(error: Exception) -> Exception:
    """A new error, which can be pickled and whose traceback keeps no tensors alive."""
    if isinstance(error, InputError):
        return InputError(str(error))
    if isinstance(error, GenerationError):
        return GenerationError(str(error))
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return GenerationError("The device ran out of memory. Ask for less, or lower max_memory so that plans fit.")
    logger.error("A request failed.", exc_info=error)
    return GenerationError(f"The request failed with {type(error).__name__}: {error}")

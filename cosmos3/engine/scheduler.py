"""A request starts once the most memory and cache that it could need are free. One that could never fit is refused.

Three lanes share the time equally: text, control loops (live sessions, rollouts and policies), and clips. Within a
lane, the oldest request has half of the time, and in the rest the one with the least work left leads. Others of its
kind join the leader, up to 4,096 tokens, and share its pass if they have the same precision and adapter. If a shared
pass fails, each of them tries alone.

A step cannot be paused, so before a long one, the others get as much time as it will take. Beside a clip, a chat
therefore takes about twice as long, and a live session pauses for each of the clip's steps. A cancelled or timed-out
request stops at the next block or VAE layer. A shared pass, or a step under `--parallel`, runs to its end.

A request that runs alone gives the same clip every time. It is also the pipeline's clip for the same `preset` and
fields, unless its negative prompt has 256 tokens or more. Sharing a pass, `n` above 1, or a cached prefix of a text can
change the last bits, which quantized steps or sampling can spread into a different result. This was checked on a CPU.
"""

import logging
import time
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self, get_args

import torch

from cosmos3.engine.interface import Cancelled, JobFuture, TimedOut, outcome_of
from cosmos3.errors import GenerationError, InputError, collect_warnings
from cosmos3.model.block import Tower
from cosmos3.model.interrupt import Interrupted, interrupt_when
from cosmos3.pipelines.footprint import OVERHEAD, block_bytes
from cosmos3.pipelines.memory import HEADROOM
from cosmos3.runtime.model import Model
from cosmos3.runtime.residency import STREAMED_BLOCKS, MemoryPlan

LaneName = Literal["text", "control", "clips"]  # Control is a rollout's steps and a policy's actions.
FAIR_TURN = 32  # After this many steps, nothing else is admitted until there is room for the oldest task.
RETURN_SECONDS = 0.1  # How long a clip leaves a control loop to come back with its next step.
BATCH_TOKENS = 4096  # Tasks stop joining a pass when it has this many.
PASS_TOKENS = 256  # Reading the weights once costs about as much as computing this many tokens.
RECENT_STEPS = 8  # The longest of these predicts the next, as a skipped step takes no time.
WORKING_SHARE = 0.1  # Of the memory: what the reasoner must leave free, to stay on the device between tokens.

logger = logging.getLogger("cosmos3")


@dataclass(frozen=True, eq=False)
class Claim:
    """A request's worst case, in bytes. The towers and `language` are weights, which requests share."""

    own: int
    reasoner: int = 0
    generator: int = 0
    language: int = 0
    held: int = 0  # The part of `own` that a rollout's history holds already.

    @property
    def alone(self) -> int:
        return _total([self])


class _Unloadable(Protocol):
    @property
    def nbytes(self) -> int: ...

    def unload(self) -> None: ...


class MemoryBudget:
    """Device memory, promised to each request before it starts, so that none runs out."""

    def __init__(self, model: Model, language: _Unloadable) -> None:
        self.model, self.language = model, language
        kind = model.device.type
        self.room = int((model.placement.budget() or 0) * HEADROOM[kind]) - OVERHEAD[kind]
        self._block_bytes = {
            tower: [block_bytes(model.config, formats) for formats in model.weights.formats[tower][: blocks.count]]
            for tower, blocks in model.blocks.items()
        }
        self._claims: set[Claim] = set()
        self._held: dict[int, int] = {}  # The bytes of each part of the rollouts' histories, by its `id`.

    @property
    def reserved(self) -> int:
        return self._with_held(self._claims.copy())

    @property
    def held(self) -> int:
        return sum(self._held.copy().values())

    @property
    def reasoner_stays(self) -> bool:
        """Between tokens, unless that would leave no room to work in."""
        return self._weights("reasoner") + self.language.nbytes <= self.room * (1 - WORKING_SHARE)

    def claim_for_text(self, own: int) -> Claim:
        reasoner = self._weights("reasoner", None if self.reasoner_stays else STREAMED_BLOCKS)
        return Claim(own, reasoner, language=self.language.nbytes)

    def claim_for_plan(self, plan: MemoryPlan, more: int) -> Claim:
        """A plan's peak holds at least the weights that it keeps throughout. The rest counts as its own."""
        reasoner = self._weights("reasoner") if plan.reasoner_stays else 0
        throughout = self._weights("generator", plan.blocks_throughout)
        own = plan.peak_bytes - OVERHEAD[self.model.device.type] - reasoner - throughout
        return Claim(own + more, reasoner, self._weights("generator", plan.blocks_denoising))

    def fits(self, claim: Claim) -> bool:
        """Alone it always does: a request that would not was refused when it came.

        Requests end by themselves, but rollouts need not. So one that only they keep out fails instead of waiting.
        """
        need = self._with_held([*self._claims, claim])
        if need <= self.room:
            return True
        if not self._claims and self.held > claim.held:
            raise GenerationError(
                f"Open rollouts hold {self.held / 1e6:,.1f} MB, which leaves {(need - self.room) / 1e6:,.1f} MB too "
                "little for this request. Close some of them, or set a smaller window_frames."
            )
        return not self._claims

    def hold(self, parts: Iterable[tuple[object, int]]) -> None:
        """Count each part's bytes, once, until nothing refers to it."""
        for part, size in parts:
            if id(part) not in self._held:
                self._held[id(part)] = size
                weakref.finalize(part, self._held.pop, id(part), None)

    def take(self, claim: Claim) -> None:
        self._claims.add(claim)
        everything = Claim(0, self._weights("reasoner"), self._weights("generator"), self.language.nbytes)
        if self._with_held([*self._claims, everything]) > self.room:  # Earlier requests' weights must make way.
            if not any(claim.generator for claim in self._claims):
                self.model.residency.evict("generator")
            if not any(claim.language for claim in self._claims):
                self.language.unload()

    def release(self, claim: Claim) -> None:
        self._claims.discard(claim)

    def _with_held(self, claims: Collection[Claim]) -> int:
        return _total(claims) + max(self.held - sum(claim.held for claim in claims), 0)

    def _weights(self, tower: Tower, blocks: int | None = None) -> int:
        whole = sum(self._block_bytes[tower][:blocks])
        return whole // (self.model.placement.layout.tensor if tower == "generator" else 1)


def _total(claims: Collection[Claim]) -> int:
    shared = zip(*((claim.reasoner, claim.generator, claim.language) for claim in claims), strict=True)
    return sum(map(max, shared)) + sum(claim.own for claim in claims)


class Task(ABC):
    """A job inside the engine."""

    lane: LaneName

    def __init__(self, future: JobFuture, timeout: float | None, budget: MemoryBudget) -> None:
        self.future, self.budget = future, budget
        self.model, self.source = budget.model, budget.model.checkpoint.source
        self.deadline = float("inf") if timeout is None else time.monotonic() + timeout
        self.error: Exception | None = None
        self.steps = 0
        self.is_started = False
        self.step_seconds: list[float] = []
        self.waiting_since: float | None = None  # For its next step, on the scheduler's clock.

    @property
    def decodes(self) -> bool:
        return self.lane != "text"

    @property
    def is_unwanted(self) -> bool:
        return self.future.is_stopping or time.monotonic() >= self.deadline

    @property
    @abstractmethod
    def claim(self) -> Claim:
        """Raises `InputError` if it can never fit."""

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

    def reserve(self) -> bool:
        """Take all that it can come to need, or nothing."""
        if not self.budget.fits(self.claim):
            return False
        self.budget.take(self.claim)
        return True

    @classmethod  # noqa: B027
    def start_together(cls, batch: Sequence[Self]) -> None:
        """The part of `start` that several can share. If it raises, each does that alone."""

    def start(self) -> None:  # noqa: B027
        """Work that comes before the first step."""

    @classmethod
    @abstractmethod
    def advance(cls, batch: Sequence[Self]) -> None:
        """One step of each. If it raises, a task whose `steps` did not grow can take the step again."""

    @abstractmethod
    def conclude(self) -> Sequence[Any]:
        """The outputs. If it `decodes`, this runs beside the scheduler, as that takes as long as many steps."""

    @classmethod
    def conclude_all(cls, batch: Sequence[Self]) -> list[list[Any]]:
        """For tasks that end together."""
        return [list(task.conclude()) for task in batch]

    def release(self) -> None:
        """Free whatever it holds, however far it came."""
        self.budget.release(self.claim)


@dataclass
class Lane:
    spent: float = 0.0  # Its seconds so far. Time that it had no use for counts too, so none can be saved up.
    oldest_waited: float = 0.0  # The seconds that its other tasks have had since its oldest last ran.


class Scheduler:
    """One thread drives it."""

    def __init__(self, executor: Executor, wake: Callable[[], None]) -> None:
        self.executor, self.wake = executor, wake
        self.jobs: set[JobFuture] = set()  # All that have not ended. Other threads add to it, and read its length.
        self.tasks: list[Task] = []  # Those that wait or run, oldest first.
        self.running: set[Task] = set()  # A task holds nothing until it is next in its lane.
        self.concluding: dict[Task, Future[Sequence[Any]]] = {}
        self.endings: Counter[str] = Counter()
        self.steps = self.task_steps = 0
        self.clock: Callable[[], float] = time.perf_counter
        self._lanes = {name: Lane() for name in get_args(LaneName)}
        self._seconds_per_token = 0.0  # In the last step.
        self._control_returns_by = float("-inf")
        self._room_due_at = FAIR_TURN

    def step(self) -> bool:
        """Whether there was anything to run."""
        self._retire()
        tasks = self._eligible()
        batches = [self._choose([task for task in tasks if task.lane == name]) for name in self._lanes]
        batches = [batch for batch in batches if batch]
        if not batches:
            return False
        self._run(min(batches, key=self._spent_after))
        least = min(self._lanes[task.lane].spent for task in self.running)
        for lane in self._lanes.values():
            lane.spent = max(lane.spent, least)
        self._retire()
        return True

    def _expected_seconds(self, task: Task) -> float:
        recent = task.step_seconds[1:][-RECENT_STEPS:] or task.step_seconds  # The first may have loaded weights.
        return max(recent, default=self._seconds_per_token * (task.tokens + PASS_TOKENS))

    def _spent_after(self, batch: list[Task]) -> float:
        return self._lanes[batch[0].lane].spent + max(map(self._expected_seconds, batch))

    def _gives_way(self, task: Task) -> bool:
        """To an answer that is being decoded, or a control loop between its steps. Never for longer than its step."""
        now = self.clock()
        if task.waiting_since is None:
            task.waiting_since = now
        if now - task.waiting_since > self._expected_seconds(task):
            return False
        expects_control = task.lane == "clips" and now < self._control_returns_by
        return expects_control or any(map(task.yields_to, self.concluding))

    def _eligible(self) -> list[Task]:
        if self.tasks and self.steps >= self._room_due_at:
            if not self._admit(self.tasks[0]):  # Nothing else gets in until there is room for it.
                return [task for task in self.tasks if task in self.running]
            self._room_due_at = self.steps + FAIR_TURN
        return self.tasks

    def _choose(self, by_age: list[Task]) -> list[Task]:
        """Among one lane's tasks."""
        queue = sorted((task for task in by_age if not self._gives_way(task)), key=lambda task: task.remaining)
        if by_age and self._lanes[by_age[0].lane].oldest_waited > self._expected_seconds(by_age[0]):
            queue = [by_age[0], *(task for task in queue if task is not by_age[0])]
        batch: list[Task] = []
        room = BATCH_TOKENS
        for task in queue:
            has_place = not batch or (task.tokens <= room and task.may_ride_with(batch[0]))
            if has_place and self._admit(task):
                batch.append(task)
                room -= task.tokens
        return batch

    def _admit(self, task: Task) -> bool:
        if task in self.running:
            return True
        try:
            if not task.reserve():
                return False
        except Exception as error:
            task.error = reportable(error)
        self.running.add(task)
        return True

    def _run(self, batch: list[Task]) -> None:
        began = self.clock()
        self._start([task for task in batch if not task.is_started and task.error is None])
        prepared = self.clock()
        tokens = sum(task.tokens for task in batch)
        self._advance([task for task in batch if task.error is None])
        self.steps += 1
        self.task_steps += len(batch)
        ended = self.clock()
        self._seconds_per_token = (ended - prepared) / (tokens + PASS_TOKENS)
        for task in batch:
            task.step_seconds.append(ended - prepared)
            task.waiting_since = ended
        oldest = next(task for task in self.tasks if task.lane == batch[0].lane)
        lane = self._lanes[oldest.lane]
        lane.spent += ended - began
        lane.oldest_waited = 0.0 if oldest in batch else lane.oldest_waited + ended - began

    def _start(self, batch: list[Task]) -> None:
        if len(batch) > 1:
            with suppress(Exception), interrupt_when(lambda: all(task.is_unwanted for task in batch)):
                batch[0].source.require_unchanged(only_mapped=True)
                type(batch[0]).start_together(batch)
        for task in batch:
            task.is_started = True
            _attempt(task, task.start)

    def _advance(self, batch: list[Task]) -> None:
        if not batch:
            return
        before = [task.steps for task in batch]
        try:
            with interrupt_when(lambda: all(task.is_unwanted for task in batch)):  # Only short passes are shared.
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
        for task in [task for task in self.tasks if task.error or task.is_unwanted or task.is_done]:
            self.tasks.remove(task)
            self.running.discard(task)
            if task.error or task.is_unwanted:
                self._end(task)
            elif not task.decodes:
                self._end(task, _attempt(task, task.conclude))
            else:
                self.concluding[task] = self.executor.submit(_attempt, task, task.conclude)
                self.concluding[task].add_done_callback(lambda _: self.wake())
        for task in [task for task, future in self.concluding.items() if future.done()]:
            self._end(task, self.concluding.pop(task).result())

    def _end(self, task: Task, outputs: Sequence[Any] = ()) -> None:
        task.release()
        if task.lane == "control":
            self._control_returns_by = self.clock() + RETURN_SECONDS
        if task.future.is_stopping:
            task.error = Cancelled("The request was cancelled.")
        elif task.is_unwanted and not outputs:
            task.error = TimedOut("The request timed out.")
        self.endings[outcome_of(task.error)] += 1
        self.jobs.discard(task.future)
        task.future.end(outputs, task.error)


def _attempt(task: Task, work: Callable[[], Any]) -> Any:
    """What `work` returns. If it raises, the task has the error."""
    try:
        with collect_warnings(task.future.warnings), interrupt_when(lambda: task.is_unwanted):
            task.source.require_unchanged(only_mapped=True)
            result = work()
            task.source.require_unchanged()
            return result
    except Exception as error:
        task.error = reportable(error)
        return ()


def reportable(error: Exception) -> Exception:
    """A new error, which can be pickled and whose traceback keeps no tensors alive."""
    if isinstance(error, InputError):
        return InputError(str(error))
    if isinstance(error, GenerationError):
        return GenerationError(str(error))
    if isinstance(error, Interrupted):
        return GenerationError("The request was stopped.")
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return GenerationError("The device ran out of memory. Ask for less, or lower max_memory so that plans fit.")
    logger.error("A request failed.", exc_info=error)
    return GenerationError(f"The request failed with {type(error).__name__}: {error}")

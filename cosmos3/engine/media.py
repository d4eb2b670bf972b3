"""A media job as it runs: `n` states of the denoising loop, prepared once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol, Self

from cosmos3.engine.admission import MemoryBudget
from cosmos3.engine.cache import PagedReasoner
from cosmos3.engine.interface import Event, Media, MediaJob, Progress, StepJob, Stepped
from cosmos3.engine.scheduler import PASS_TOKENS, Task
from cosmos3.errors import InputError
from cosmos3.pipelines import loop
from cosmos3.pipelines.footprint import SOLVER_COPIES, Footprint
from cosmos3.pipelines.memory import plan_memory
from cosmos3.pipelines.stepping import Continuation, Move

RIDER_SIZE = 4  # A request this many times the leader's size would slow it too much to share its passes.


class Delivery(Protocol):
    """Guardrails and run records, which belong to the layer above."""

    def screen(self, job: MediaJob) -> None: ...

    def deliver(self, job: MediaJob, state: loop.State, is_unwanted: Callable[[], bool]) -> Media: ...

    def screen_move(self, move: Move) -> None: ...

    def deliver_steps(self, continuations: Sequence[Continuation]) -> list[Stepped]: ...


class DenoisingTask(Task):
    """`job.n` samples of one request, which take `total` steps. Each further one holds `added` more bytes."""

    def __init__(
        self,
        id: str,
        job: MediaJob | StepJob,
        total: int,
        budget: MemoryBudget,
        emit: Callable[[Event], None],
        added: int = 0,
    ) -> None:
        super().__init__(id, job.timeout, emit)
        self.total, self.budget = total, budget
        self.model, request = budget.model, job.request
        plan = plan_memory(self.model.checkpoint, self.model.placement, request)
        need = Footprint(self.model.checkpoint, self.model.placement, request, 0)
        self._tokens = job.n * need.tokens * (1 if request.guidance_scale == 1 else 2)
        # Samples are decoded in turn, and no more of them share a pass than fill one chunk.
        sharing = min(job.n, max(plan.chunk_rows // need.tokens, 1))
        latents = SOLVER_COPIES * 4 * self.model.config.latent_channel * math.prod(need.latent_grid)
        more = (job.n - 1) * (latents + added) + (sharing - 1) * need.denoising(plan.chunk_rows)
        if more and plan.peak_bytes + more > (self.model.placement.budget() or 0):
            asked = f"n is {job.n}" if isinstance(job, MediaJob) else f"There are {job.n} plans"
            raise InputError(f"{asked}, and that many at once can never fit the memory. Ask for fewer.")
        self.claim = budget.claim_for_plan(plan, more)

    @property
    def tokens(self) -> int:
        return self._tokens

    @property
    def remaining(self) -> int:
        return (self.total - self.steps) * (self.tokens + PASS_TOKENS)

    def may_ride_with(self, leader: Task) -> bool:
        return type(leader) is type(self) and not self._dwarfs(leader)

    def yields_to(self, concluding: Task) -> bool:
        return self._dwarfs(concluding)

    def reserve(self) -> bool:
        if fits := self.budget.fits(self.claim):
            self.budget.take(self.claim)
        return fits

    def release(self) -> None:
        self.budget.release(self.claim)

    def _dwarfs(self, other: Task) -> bool:
        assert isinstance(other, DenoisingTask)
        return self.tokens * self.total > RIDER_SIZE * other.tokens * other.total


class MediaTask(DenoisingTask):
    def __init__(
        self,
        id: str,
        job: MediaJob,
        cache: PagedReasoner,
        budget: MemoryBudget,
        delivery: Delivery,
        emit: Callable[[Event], None],
        is_exclusive: bool = False,
    ) -> None:
        if ((seed := job.request.seed) or 0) + job.n > 2**64:
            raise InputError(f"seed is {seed}, which takes the last of {job.n} seeds past 2**64. Lower it.")
        history = Footprint(budget.model.checkpoint, budget.model.placement, job.request, 0).history
        super().__init__(id, job, job.request.total_steps, budget, emit, history)
        self.job, self.cache, self.delivery, self.is_exclusive = job, cache, delivery, is_exclusive
        if is_exclusive:  # Nothing fits beside it.
            self.claim = replace(self.claim, own=max(budget.room, self.claim.own))
        self.states: list[loop.State] = []
        delivery.screen(job)

    @property
    def is_done(self) -> bool:
        return bool(self.states) and all(state.done for state in self.states)

    def start(self) -> None:
        if self.is_exclusive:
            self.cache.free()
        read = None if self.is_exclusive else self.cache.read
        first = loop.prepare(self.model, self.job.request, self.job.inputs, read)
        seed = first.request.seed or 0
        self.states = [first, *(loop.fork(self.model, first, seed + offset) for offset in range(1, self.job.n))]

    @classmethod
    def advance(cls, batch: Sequence[Self]) -> None:
        try:  # After a pass that failed, some of a task's samples may be a step ahead.
            loop.step(batch[0].model, [s for task in batch for s in task.states if len(s.trace) == task.steps])
        finally:
            for task in batch:
                task.error = next((state.error for state in task.states if state.error), None)
                if (steps := min(len(state.trace) for state in task.states)) > task.steps:
                    task.steps = steps
                    task.emit(Progress(task.id, steps, task.total, task.states[0].trace[-1]))

    def conclude(self) -> list[Media]:
        return [self.delivery.deliver(self.job, state, lambda: self.is_unwanted) for state in self.states]

    def release(self) -> None:
        self.states = []
        super().release()

"""A media order as it runs: `n` states of the denoising loop, prepared once."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol, Self

from cosmos3.engine.admission import Ledger
from cosmos3.engine.cache import PagedReasoner
from cosmos3.engine.interface import Event, Media, MediaOrder, Progress
from cosmos3.engine.scheduler import PASS_TOKENS, Task
from cosmos3.errors import InputError
from cosmos3.pipelines import loop
from cosmos3.pipelines.footprint import SOLVER_COPIES, Footprint
from cosmos3.pipelines.memory import plan_memory

RIDER_SIZE = 4  # A request this many times the leader's size would slow it too much to share its passes.


class Delivery(Protocol):
    """Guardrails and run records, which belong to the layer above."""

    def screen(self, order: MediaOrder) -> None: ...

    def deliver(self, order: MediaOrder, state: loop.State, is_unwanted: Callable[[], bool]) -> Media: ...


class MediaTask(Task):
    def __init__(
        self,
        id: str,
        order: MediaOrder,
        cache: PagedReasoner,
        ledger: Ledger,
        delivery: Delivery,
        emit: Callable[[Event], None],
    ) -> None:
        super().__init__(id, order.timeout, emit)
        self.order, self.cache, self.ledger, self.delivery = order, cache, ledger, delivery
        self.model, request = ledger.model, order.request
        if (request.seed or 0) + order.n > 2**64:
            raise InputError(f"seed is {request.seed}, which takes the last of {order.n} seeds past 2**64. Lower it.")
        plan = plan_memory(self.model.checkpoint, self.model.placement, request)
        need = Footprint(self.model.checkpoint, self.model.placement, request, 0)
        self._tokens = order.n * need.tokens * (1 if request.guidance_scale == 1 else 2)
        # Samples are decoded in turn, and no more of them share a pass than fill one chunk.
        sharing = min(order.n, max(plan.chunk_rows // need.tokens, 1))
        latents = SOLVER_COPIES * 4 * self.model.config.latent_channel * math.prod(need.latent_grid)
        more = (order.n - 1) * latents + (sharing - 1) * need.denoising(plan.chunk_rows)
        if more and plan.peak_bytes + more > (self.model.placement.budget() or 0):
            raise InputError(f"n is {order.n}, and that many at once can never fit the memory. Ask for fewer.")
        self.claim = ledger.claim_for_plan(plan, more)
        self.states: list[loop.State] = []
        delivery.screen(order)

    @property
    def total(self) -> int:
        return self.order.request.total_steps

    @property
    def tokens(self) -> int:
        return self._tokens

    @property
    def remaining(self) -> int:
        return (self.total - self.steps) * (self.tokens + PASS_TOKENS)

    @property
    def is_done(self) -> bool:
        return bool(self.states) and all(state.done for state in self.states)

    def may_ride_with(self, leader: Task) -> bool:
        return isinstance(leader, MediaTask) and self.tokens * self.total <= RIDER_SIZE * leader.tokens * leader.total

    def yields_to(self, concluding: Task) -> bool:
        return not self.may_ride_with(concluding)

    def reserve(self) -> bool:
        if fits := self.ledger.fits(self.claim):
            self.ledger.take(self.claim)
        return fits

    def start(self) -> None:
        first = loop.prepare(self.model, self.order.request, self.order.inputs, self.cache.read)
        seed = first.request.seed or 0
        self.states = [first, *(loop.fork(self.model, first, seed + offset) for offset in range(1, self.order.n))]

    @classmethod
    def advance(cls, batch: Sequence[Self]) -> None:
        try:  # After a pass that failed, some of a task's samples may be a step ahead.
            loop.step(batch[0].model, [s for task in batch for s in task.states if len(s.trace) == task.steps])
        finally:
            for task in batch:
                task.error = next((state.error for state in task.states if state.error), None)
                if (steps := min(len(state.trace) for state in task.states)) > task.steps:
                    task.steps = steps
                    task.emit(Progress(task.id, steps, task.total))

    def conclude(self) -> list[Media]:
        return [self.delivery.deliver(self.order, state, lambda: self.is_unwanted) for state in self.states]

    def release(self) -> None:
        self.states = []
        self.ledger.release(self.claim)

"""A rollout's step as it runs: one continuation for each of its plans."""

from collections.abc import Callable, Sequence
from typing import Self

from cosmos3.engine.admission import MemoryBudget
from cosmos3.engine.cache import PagedReasoner
from cosmos3.engine.interface import Event, StepJob, Stepped
from cosmos3.engine.media import Delivery, DenoisingTask
from cosmos3.pipelines import stepping


class StepTask(DenoisingTask):
    def __init__(
        self,
        id: str,
        job: StepJob,
        cache: PagedReasoner,
        budget: MemoryBudget,
        delivery: Delivery,
        emit: Callable[[Event], None],
    ) -> None:
        super().__init__(id, job, job.move.chunks * job.request.num_inference_steps, budget, emit)
        self.move, self.cache, self.delivery = job.move, cache, delivery
        self.continuations: list[stepping.Continuation] = []
        delivery.screen_move(job.move)

    @property
    def is_done(self) -> bool:
        return bool(self.continuations) and all(each.done for each in self.continuations)

    def start(self) -> None:
        self.continuations = stepping.begin(self.model, self.move, self.cache.read)

    @classmethod
    def advance(cls, batch: Sequence[Self]) -> None:
        try:  # After a pass that failed, some of a task's plans may be a step ahead.
            stepping.step(batch[0].model, [c for task in batch for c in task.continuations if c.steps == task.steps])
        finally:
            for task in batch:
                task.error = next((each.state.error for each in task.continuations if each.state.error), None)
                task.steps = min(each.steps for each in task.continuations)

    def conclude(self) -> list[Stepped]:
        return self.delivery.deliver_steps(self.continuations)

    def release(self) -> None:
        self.continuations = []
        super().release()

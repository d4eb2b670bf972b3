"""A rollout's step as it runs: one continuation for each of its plans."""

from collections.abc import Callable, Sequence
from dataclasses import replace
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
        move, model = job.move, budget.model
        total = max(move.chunks, 1) * job.request.num_inference_steps
        super().__init__(id, job, total, budget, emit, added := move.added_bytes(model))
        if move.past.history is not None:
            held = sum(size for _, size in move.past.history.parts(model))
            self.claim = replace(self.claim, own=self.claim.own + added, held=held)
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
            due = [each for task in batch for each in task.continuations if each.steps == task.steps and not each.done]
            if due:  # A given image takes no steps.
                stepping.step(batch[0].model, due)
        finally:
            for task in batch:
                task.error = stepping.error_of(task.continuations)
                task.steps = min(each.steps for each in task.continuations)

    def conclude(self) -> list[Stepped]:
        outcomes = self.delivery.deliver_steps(self.continuations)
        for outcome in outcomes:
            if outcome.past.history is not None:
                self.budget.hold(outcome.past.history.parts(self.model))
        return outcomes

    def release(self) -> None:
        self.continuations = []
        super().release()

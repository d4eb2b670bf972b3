"""A causal rollout's history stays on its replica's device. Jobs and answers carry something in its place."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cosmos3.engine.interface import Ended, Job, StepJob, Stepped

GONE = "This rollout's history is gone: the replica that held it {}. Call reset, perhaps with the latest frame."


def history_of(job: Job) -> Any:
    return job.move.past.history if isinstance(job, StepJob) else None


def with_history(job: Job, history: Any) -> StepJob:
    assert isinstance(job, StepJob)
    return replace(job, move=replace(job.move, past=replace(job.move.past, history=history)))


def with_histories(ended: Ended, exchange: Callable[[Any], Any]) -> Ended:
    outputs = [
        replace(out, past=replace(out.past, history=exchange(out.past.history)))
        if isinstance(out, Stepped) and out.past.history is not None
        else out
        for out in ended.outputs
    ]
    return replace(ended, outputs=outputs)

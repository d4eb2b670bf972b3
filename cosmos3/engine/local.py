"""The two engines in this process: one with a thread that runs the scheduler, and one on its caller's thread."""

import copy
import functools
import itertools
import logging
import math
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import torch

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.weights import Weights
from cosmos3.engine.cache import BLOCK_TOKENS, PagedReasoner, bytes_per_token
from cosmos3.engine.guardrail import Guardrail
from cosmos3.engine.interface import (
    OUTCOMES,
    DecodeJob,
    Engine,
    Job,
    JobFuture,
    MediaJob,
    OnProgress,
    Output,
    Overloaded,
    StepJob,
    TextJob,
    TimedOut,
    outcome_of,
)
from cosmos3.engine.loader import Capacity, Loader
from cosmos3.engine.scheduler import MemoryBudget, Scheduler, Task
from cosmos3.engine.tasks import DecodeTask, MediaTask, Resources, StepTask, VideoTask
from cosmos3.engine.text.language import Language
from cosmos3.engine.text.task import TextTask
from cosmos3.errors import GenerationError, InputError, collect_warnings
from cosmos3.media.write import Clip, encode_clip
from cosmos3.model.interrupt import interrupt_when
from cosmos3.pipelines import loop
from cosmos3.pipelines.footprint import Footprint
from cosmos3.pipelines.memory import HEADROOM, plan_memory
from cosmos3.pipelines.state import PromptReader
from cosmos3.runtime.model import Model
from cosmos3.runtime.placement import Placement

CACHE_TOKENS, CACHE_SHARE = 32_768, 0.1  # The default cache: this many tokens, or this share of the memory if less.
WAIT_SECONDS = 0.01  # How late a task that waits can notice that its turn or its deadline has come.
DECODING_THREADS = 4
CLOSED = "The engine is closed."
AnyJob = TypeVar("AnyJob", bound=Job)


class LocalEngine(Engine):
    """One thread runs the scheduler, and any other may submit. `seed` starts the seeds of jobs that bring none."""

    def __init__(
        self,
        loader: Loader,
        seed: int | None = None,
        weights: Weights | None = None,
        encode: Callable[[Clip, str], Any] = encode_clip,
    ) -> None:
        self.checkpoint, self.capacity = loader.checkpoint, loader.capacity
        guardrail = loader.guardrail  # It too may fail, so it comes before the weights.
        placement = loader.placement
        placement.require_present()
        tokens = _cache_tokens(self.checkpoint, placement, self.capacity)
        if not self.capacity.exclusive_media:  # Requests are planned within the memory that the cache leaves.
            cache_bytes = tokens * bytes_per_token(self.checkpoint.model, placement.dtype)
            placement = replace(placement, max_memory=(placement.budget() or 0) - cache_bytes)
        self.model = model = Model(self.checkpoint, placement, weights)
        self.language = Language(model)
        self.cache = PagedReasoner(model.reasoner, tokens)
        self.budget = MemoryBudget(model, self.language)
        self.resources = Resources(guardrail, self.budget, self.cache.read, encode)
        if self.capacity.exclusive_media:
            self.budget.room -= self.cache.store.nbytes  # Only text has to fit beside the cache.
            self.resources = replace(self.resources, read_prompts=model.reasoner.read, evicted_cache=self.cache)
        self._seeds = random.Random(seed)
        self._arrivals: list[Task] = []
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._decoders = ThreadPoolExecutor(DECODING_THREADS, "cosmos3-decode")
        self.scheduler = Scheduler(self._decoders, self._wake.set)
        self._thread = threading.Thread(target=self._run, name="cosmos3-engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job, on_progress: OnProgress | None = None) -> JobFuture:
        return self.submit_together([job], [on_progress])[0]

    def submit_together(self, jobs: Sequence[Job], listeners: Sequence[OnProgress | None]) -> list[JobFuture]:
        """They reach the scheduler at once, so they can share their first pass."""
        self._check_room(len(jobs))  # Before the work of checking the jobs, and again below, where it counts.
        futures = [JobFuture(on_progress, self._wake.set) for on_progress in listeners]
        tasks = [self._task(job, future) for job, future in zip(jobs, futures, strict=True)]
        with self._lock:
            self._check_room(len(jobs))
            self.scheduler.jobs.update(futures)
            self._arrivals += tasks
        self._wake.set()
        return futures

    def stats(self) -> dict[str, int]:
        scheduler, pool = self.scheduler, self.cache.pool
        running = len(scheduler.running) + len(scheduler.concluding)
        return {
            "requests_waiting": max(len(scheduler.jobs) - running, 0),
            "requests_running": running,
            **_totals(scheduler.endings),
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
            self._why_stopped = self._why_stopped or CLOSED
        for future in self.scheduler.jobs.copy():
            future.stop()
        self._wake.set()
        self._thread.join()
        self._decoders.shutdown()

    def _task(self, job: Job, future: JobFuture) -> Task:
        job = _with_seed(job, self._seeds)
        with collect_warnings(future.warnings):
            if isinstance(job, TextJob):
                task: Task = TextTask(job, future, self.language, self.cache, self.budget)
            else:
                task = video_task(job, future, self.resources)
            _ = task.claim  # Raises if it can never fit.
        return task

    def _check_room(self, count: int) -> None:
        self.require_running()
        if len(self.scheduler.jobs) + count > self.capacity.max_queue:
            raise Overloaded(f"The queue is full, with {self.capacity.max_queue} requests. Try again later.")

    @torch.no_grad()
    def _run(self) -> None:
        try:
            while True:
                self._wake.clear()
                with self._lock:
                    self.scheduler.tasks += self._arrivals
                    self._arrivals.clear()
                has_run = self.scheduler.step()
                if self._why_stopped and not self.scheduler.jobs:
                    return
                if not has_run:
                    self._wake.wait(WAIT_SECONDS if self.scheduler.tasks else None)
        except Exception:
            logging.getLogger("cosmos3").exception("The scheduler failed.")
        with self._lock:
            self._why_stopped = "The engine has stopped: its scheduler failed."
        while self.scheduler.jobs:
            self.scheduler.jobs.pop().end(error=self.failure)


class InlineEngine(Engine):
    """It runs each job at once, on its caller's thread. So it has no queue, and keeps no cache between jobs."""

    def __init__(self, model: Model, guardrail: Guardrail | None = None, capacity: Capacity | None = None) -> None:
        self.model, self.checkpoint = model, model.checkpoint
        self.guardrail = guardrail or Guardrail()
        self.capacity = capacity or Capacity()
        self.language = Language(model)
        self.budget = MemoryBudget(model, self.language)
        self._seeds = random.Random()
        self._endings: Counter[str] = Counter()
        self._text_lock = threading.Lock()

    def submit(self, job: Job, on_progress: OnProgress | None = None) -> JobFuture:
        """The future is done."""
        future = JobFuture(on_progress)
        try:
            if isinstance(job, TextJob):
                outputs = self._write(job, future)
            else:
                [outputs] = self._drive([self._task(job, future)])
        except GenerationError as error:
            future.end(error=error)
        else:
            future.end(outputs)
        return future

    def generate(self, job: MediaJob, after_step: Callable[[loop.State], bool]) -> Output:
        """`after_step` may change the state, and returns True to decode it as it is."""
        task = self._task(job, JobFuture())
        assert isinstance(task, MediaTask)
        return self._drive([task], should_stop=lambda: after_step(task.states[0]))[0][0]

    def run(self, jobs: Sequence[Job], check: Callable[[], object] = lambda: None) -> list[list[Any]]:
        """Steps of rollouts share their passes, as many plans at a time as fit the memory."""
        steps = [job for job in jobs if isinstance(job, StepJob)]
        if not steps or len(steps) < len(jobs):
            return super().run(jobs, check)
        at_once = self._plans_at_once(steps[0]) if sum(job.n for job in steps) > 1 else 1
        parts = [replace(job, plans=plans) for job in steps for plans in job.plans.split(at_once)]
        parts_at_once = at_once // max(part.n for part in parts)
        outputs: list[Output] = []
        for start in range(0, len(parts), parts_at_once):
            tasks = [self._task(part, JobFuture()) for part in parts[start : start + parts_at_once]]
            outputs += itertools.chain(*self._drive(tasks, check))
        in_order = iter(outputs)
        return [list(itertools.islice(in_order, job.n)) for job in steps]

    def stats(self) -> dict[str, int]:
        return {**_totals(self._endings), "memory_rollouts_bytes": self.budget.held}

    def close(self) -> None:
        self._why_stopped = CLOSED

    def _task(self, job: MediaJob | DecodeJob | StepJob, future: JobFuture) -> VideoTask:
        read_prompts: PromptReader = self.model.reasoner.read
        if not isinstance(job, DecodeJob) and job.prompt_memo is not None:
            read_prompts = functools.partial(job.prompt_memo.read, self.model.reasoner)
        resources = Resources(self.guardrail, self.budget, read_prompts)
        return video_task(_with_seed(job, self._seeds), future, resources)

    @torch.no_grad()
    def _write(self, job: TextJob, future: JobFuture) -> list[Any]:
        """A text has a cache and the language weights only while it is written, so that clips keep all the memory."""
        with self._text_lock:
            tokens = _cache_tokens(self.checkpoint, self.model.placement, self.capacity)
            cache = PagedReasoner(self.model.reasoner, tokens)
            budget = MemoryBudget(self.model, self.language)
            budget.room -= cache.store.nbytes
            task = TextTask(_with_seed(job, self._seeds), future, self.language, cache, budget)
            try:
                task.reserve()
                return self._drive([task])[0]
            finally:
                self.language.unload()

    def _drive(
        self,
        tasks: Sequence[Task],
        check: Callable[[], object] | None = None,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> list[list[Any]]:
        """Tasks of one kind, from start to end in shared passes."""

        def look_up() -> bool:
            if check is not None:
                check()
            if time.monotonic() >= deadline:
                raise TimedOut("The request timed out.")
            return False

        self.require_running()
        kind, source = type(tasks[0]), self.checkpoint.source
        deadline = min(task.deadline for task in tasks)
        can_end_early = check is not None or math.isfinite(deadline)
        try:
            with interrupt_when(look_up if can_end_early else None):
                source.require_unchanged(only_mapped=True)
                for task in tasks:
                    task.start()
                while running := [task for task in tasks if not task.is_done]:
                    kind.advance(running)
                    for task in running:
                        if task.error is not None:
                            raise copy.copy(task.error)  # The task's own would be in a cycle with this frame.
                    if should_stop():
                        break
                source.require_unchanged(only_mapped=True)
                outputs = kind.conclude_all(tasks)
                source.require_unchanged()
        except Exception as error:
            self._endings[outcome_of(error)] += 1
            raise
        self._endings["finished"] += len(tasks)
        return outputs

    def _plans_at_once(self, job: StepJob) -> int:
        model = self.model
        plan = plan_memory(model.checkpoint, model.placement, job.request)
        footprint = Footprint(model.checkpoint, model.placement, job.request, 0)
        spare = (model.placement.budget() or 0) * HEADROOM[model.device.type] - plan.peak_bytes
        each = footprint.added_history(job.chunks, not job.is_trial) + footprint.denoising(plan.chunk_rows)
        return 1 + max(int(spare // each), 0)


def video_task(job: MediaJob | DecodeJob | StepJob, future: JobFuture, resources: Resources) -> VideoTask:
    if isinstance(job, MediaJob):
        return MediaTask(job, future, resources)
    if isinstance(job, StepJob):
        return StepTask(job, future, resources)
    return DecodeTask(job, future, resources)


def _with_seed(job: AnyJob, seeds: random.Random) -> AnyJob:
    if job.n < 1:
        raise InputError(f"n is {job.n}, but must be at least 1.")
    seed = {"seed": seeds.getrandbits(31)}
    if isinstance(job, MediaJob) and job.request.seed is None and job.inputs.generator is None:
        return replace(job, request=job.request.model_copy(update=seed))
    if isinstance(job, TextJob) and job.sampling.seed is None:
        return replace(job, sampling=job.sampling.model_copy(update=seed))
    return job


def _cache_tokens(checkpoint: Checkpoint, placement: Placement, capacity: Capacity) -> int:
    most = (placement.budget() or 0) // bytes_per_token(checkpoint.model, placement.dtype)
    tokens = capacity.cache_tokens
    if tokens is None:
        tokens = min(CACHE_TOKENS, int(CACHE_SHARE * most))
    if not BLOCK_TOKENS <= tokens < most:
        raise InputError(f"cache_tokens is {tokens}, but must be from {BLOCK_TOKENS} to {most} here.")
    return tokens


def _totals(endings: Counter[str]) -> dict[str, int]:
    return {f"requests_{outcome}_total": endings[outcome] for outcome in OUTCOMES}

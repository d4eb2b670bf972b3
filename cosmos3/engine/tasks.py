"""Each kind of job as it runs. The scheduler interleaves these tasks, and the pipeline steps them itself."""

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cosmos3.engine.cache import PagedReasoner
from cosmos3.engine.guardrail import Guardrail
from cosmos3.engine.interface import DecodeJob, JobFuture, MediaJob, Output, Progress, StepJob
from cosmos3.engine.record import make_record
from cosmos3.engine.scheduler import PASS_TOKENS, Claim, MemoryBudget, Task
from cosmos3.errors import InputError
from cosmos3.media.pixels import to_bytes
from cosmos3.media.write import SUFFIXES, Clip, check_format, clip_of, encode_clip
from cosmos3.pipelines import loop, stepping
from cosmos3.pipelines.footprint import SOLVER_COPIES, Footprint
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.memory import plan_memory
from cosmos3.pipelines.modes import mode_of
from cosmos3.pipelines.modes.action import encode_observations
from cosmos3.pipelines.state import PromptReader
from cosmos3.runtime.residency import MemoryPlan

RIDER_SIZE = 4  # A request this many times the leader's size would slow it too much to share its passes.

# The forms of a clip in memory, each made from chunks of [frames, 3, height, width] in [0, 1].
ARRAYS: dict[str, Callable[[Iterator[Tensor]], Any]] = {
    "frames": lambda chunks: np.concatenate([to_bytes(chunk) for chunk in chunks]),
    "pil": lambda chunks: [Image.fromarray(frame) for chunk in chunks for frame in to_bytes(chunk)],
    "np": lambda chunks: np.concatenate([chunk.permute(0, 2, 3, 1).cpu().numpy() for chunk in chunks]),
    "pt": lambda chunks: torch.cat(list(chunks)),
}


@dataclass(frozen=True)
class Resources:
    """What an engine lends to a task."""

    guardrail: Guardrail
    budget: MemoryBudget
    read_prompts: PromptReader
    encode: Callable[[Clip, str], Any] = encode_clip
    evicted_cache: PagedReasoner | None = None  # If given, a clip runs alone, and takes this cache's memory too.


class VideoTask(Task):
    """`job.n` samples of one request, which take `total` steps of the generator."""

    def __init__(
        self, job: MediaJob | DecodeJob | StepJob, future: JobFuture, resources: Resources, total: int
    ) -> None:
        super().__init__(future, job.timeout, resources.budget)
        self.request, self.n, self.total = job.request, job.n, total
        self.lane = "control" if isinstance(job, StepJob) or job.request.mode == "policy" else "clips"
        self.resources, self.guardrail = resources, resources.guardrail
        self.footprint = Footprint(self.model.checkpoint, self.model.placement, job.request, 0)
        self.memory: MemoryPlan | None = None  # The plan that its claim is for, if it makes one.

    @functools.cached_property
    def tokens(self) -> int:
        branches = 1 if self.request.guidance_scale == 1 else 2
        return self.n * self.footprint.tokens * branches

    @property
    def remaining(self) -> int:
        return (self.total - self.steps) * (self.tokens + PASS_TOKENS)

    @functools.cached_property
    def claim(self) -> Claim:
        return self._claim(f"n is {self.n}", self.footprint.history)

    def may_ride_with(self, leader: Task) -> bool:
        return type(leader) is type(self) and not self._dwarfs(leader)

    def yields_to(self, concluding: Task) -> bool:
        return self._dwarfs(concluding)

    def _claim(self, asked: str, history_bytes: int) -> Claim:
        """The request's own plan, and what each further sample adds to it."""
        model, footprint = self.model, self.footprint
        plan = self.memory = plan_memory(model.checkpoint, model.placement, self.request)
        # Samples are decoded in turn, and no more of them share a pass than fill one chunk.
        sharing = min(self.n, max(plan.chunk_rows // footprint.tokens, 1))
        latent_bytes = SOLVER_COPIES * 4 * model.config.latent_channel * math.prod(footprint.latent_grid)
        more = (self.n - 1) * (latent_bytes + history_bytes) + (sharing - 1) * footprint.denoising(plan.chunk_rows)
        if more and plan.peak_bytes + more > (model.placement.budget() or 0):
            raise InputError(f"{asked}, and that many at once can never fit the memory. Ask for fewer.")
        return self.budget.claim_for_plan(plan, more)

    def _dwarfs(self, other: Task) -> bool:
        assert isinstance(other, VideoTask)
        return self.tokens * self.total > RIDER_SIZE * other.tokens * other.total

    def _record(self, state: loop.State, **more: Any) -> dict[str, Any]:
        facts = {"passes": state.passes, **state.attention.facts(), "guardrails": self.guardrail.is_on, **more}
        checkpoint, placement = self.model.checkpoint, self.model.placement
        return make_record(checkpoint, placement, state.request, state.precision, state.memory, state.trace, **facts)


class MediaTask(VideoTask):
    """`n` states of the denoising loop, prepared once."""

    def __init__(self, job: MediaJob, future: JobFuture, resources: Resources) -> None:
        request = job.request
        if (request.seed or 0) + job.n > 2**64:
            raise InputError(f"seed is {request.seed}, which takes the last of {job.n} seeds past 2**64. Lower it.")
        if job.output in SUFFIXES:
            check_format(Path(f"output{job.output}"), request.num_frames, request.enable_sound)
        super().__init__(job, future, resources, request.total_steps)
        self.job = job
        if not job.guardrails:
            self.guardrail = Guardrail()
        self.states: list[loop.State] = []
        self.prepare_seconds = 0.0
        if request.prompt != job.checked_prompt:
            self.guardrail.check_prompt(request)

    @functools.cached_property
    def claim(self) -> Claim:
        claim = super().claim
        if self.resources.evicted_cache is None:
            return claim
        return replace(claim, own=max(self.budget.room, claim.own))  # Nothing fits beside it.

    @property
    def decodes(self) -> bool:
        return self.job.output != "actions" or self.request.mode not in ("policy", "inverse_dynamics")

    @property
    def is_done(self) -> bool:
        return bool(self.states) and all(state.done for state in self.states)

    @classmethod
    def start_together(cls, batch: Sequence[Self]) -> None:
        if batch[0].lane != "control":
            return
        began, model = time.perf_counter(), batch[0].model
        encoded = encode_observations(model, [task.request for task in batch], [task.job.inputs for task in batch])
        for task, inputs in zip(batch, encoded, strict=True):
            task.job = replace(task.job, inputs=inputs)
        batch[0].prepare_seconds = time.perf_counter() - began

    def start(self) -> None:
        if self.resources.evicted_cache is not None:
            self.resources.evicted_cache.free()
        began = time.perf_counter()
        first = loop.prepare(self.model, self.request, self.job.inputs, self.resources.read_prompts, self.memory)
        first.keeps_video = self.decodes
        seed = self.request.seed or 0
        self.states = [first, *(loop.fork(self.model, first, seed + offset) for offset in range(1, self.n))]
        self.prepare_seconds += time.perf_counter() - began

    @classmethod
    def advance(cls, batch: Sequence[Self]) -> None:
        # After a pass that failed, some of a task's samples may be a step ahead.
        due = [state for task in batch for state in task.states if len(state.trace) == task.steps]
        try:
            loop.step(batch[0].model, due)
        finally:
            for task in batch:
                task._take_stock()

    def conclude(self) -> list[Output]:
        began = time.perf_counter()
        outputs = [self._output(state) for state in self.states]
        seconds = {"prepare": self.prepare_seconds, "denoise": sum(self.step_seconds)}
        seconds["decode"] = time.perf_counter() - began
        return [replace(output, seconds=seconds) for output in outputs]

    def release(self) -> None:
        self.states = []
        super().release()

    def _take_stock(self) -> None:
        self.error = next((state.error for state in self.states if state.error), None)
        steps = min(len(state.trace) for state in self.states)
        if steps > self.steps:
            self.steps = steps
            self.future.report(Progress(steps, self.total, self.states[0].trace[-1]))

    def _output(self, state: loop.State) -> Output:
        result = loop.finish(self.model, state)
        action = None if result.action is None else result.action.numpy()
        sound, facts = None, {}
        if result.sound is not None and self.model.sound is not None:
            sound = result.sound.float().cpu().numpy()
            facts["sound_sampling_rate"] = self.model.sound.config.sampling_rate
        record = self._record(state, **facts)
        if self.job.output == "actions":
            return Output(None, sound, action, record)
        chunks = self.guardrail.check_frames(result.frames)
        if self.job.output in SUFFIXES:
            file = self.resources.encode(clip_of(map(to_bytes, chunks), sound, record), self.job.output)
            return Output(file, None, action, record, result.trajectory)
        content = result.latents.cpu().numpy() if self.job.output == "latents" else ARRAYS[self.job.output](chunks)
        return Output(content, sound, action, record, result.trajectory)


class DecodeTask(VideoTask):
    """Its one step does nothing. Taking it shows that the memory for decoding has been reserved."""

    def __init__(self, job: DecodeJob, future: JobFuture, resources: Resources) -> None:
        super().__init__(job, future, resources, total=1)
        self.latents = torch.from_numpy(job.latents)

    @property
    def is_done(self) -> bool:
        return self.steps > 0

    @classmethod
    def advance(cls, batch: Sequence[Self]) -> None:
        for task in batch:
            task.steps = 1

    def conclude(self) -> list[Output]:
        memory = self.memory or plan_memory(self.model.checkpoint, self.model.placement, self.request)
        chunks = mode_of(self.request).frames(self.model, self.request, Inputs(), [self.latents], memory)
        return [Output(ARRAYS["frames"](self.guardrail.check_frames(chunks)))]


class StepTask(VideoTask):
    """A rollout's step: a run of the loop for each of its plans."""

    def __init__(self, job: StepJob, future: JobFuture, resources: Resources) -> None:
        super().__init__(job, future, resources, max(job.chunks, 1) * job.request.num_inference_steps)
        self.job = job
        self.runs: list[stepping.ActionRun] = []
        if job.request.prompt != job.state.checked_prompt:
            self.guardrail.check_prompt(job.request)

    @functools.cached_property
    def claim(self) -> Claim:
        added = self.footprint.added_history(self.job.chunks, not self.job.is_trial)
        claim = self._claim(f"There are {self.n} plans", added)
        history = self.job.state.history
        if history is None:
            return claim
        return replace(claim, own=claim.own + added, held=sum(size for _, size in history.parts(self.model)))

    @property
    def is_done(self) -> bool:
        return bool(self.runs) and all(run.done for run in self.runs)

    def start(self) -> None:
        job = self.job
        self.runs = stepping.begin(
            self.model, job.state, job.plans, self.resources.read_prompts, job.is_trial, job.only_last
        )

    @classmethod
    def advance(cls, batch: Sequence[Self]) -> None:
        # After a pass that failed, some of a task's plans may be a step ahead.
        due = [run for task in batch for run in task.runs if run.steps == task.steps and not run.done]
        try:
            if due:  # A given image takes no steps.
                stepping.step(batch[0].model, due)
        finally:
            for task in batch:
                task.error = next((run.state.error for run in task.runs if run.state.error), None)
                task.steps = min(run.steps for run in task.runs)

    def conclude(self) -> list[Output]:
        return self.conclude_all([self])[0]

    @classmethod
    def conclude_all(cls, batch: Sequence[Self]) -> list[list[Any]]:
        stepping.finish(batch[0].model, [run for task in batch for run in task.runs])
        return [[task._output(run) for run in task.runs] for task in batch]

    def release(self) -> None:
        self.runs = []
        super().release()

    def _output(self, run: stepping.ActionRun) -> Output:
        if self.guardrail.is_on:
            chunks = (torch.from_numpy(part).permute(0, 3, 1, 2) / 255 for part in run.frames)
            frames = ARRAYS["frames"](self.guardrail.check_frames(chunks))
        else:
            frames = np.concatenate(run.frames)
        if self.job.is_trial:
            return Output(frames)
        state = replace(run.reached, frame=frames[-1].copy(), checked_prompt=self.request.prompt)
        if state.history is not None:
            self.budget.hold(state.history.parts(self.model))
        return Output(frames, record=self._record(run.state), state=state)

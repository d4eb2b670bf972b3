"""A request on its way through the loop, and a rollout between its steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cosmos3.errors import GenerationError
from cosmos3.model.generator import Branch, PassPlan
from cosmos3.model.history import History
from cosmos3.model.lora import Lora
from cosmos3.model.reasoner import PromptKV
from cosmos3.model.streams import Stream
from cosmos3.pipelines.attention import AttentionSchedule
from cosmos3.pipelines.guidance import Guidance
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.precision import PrecisionSchedule
from cosmos3.pipelines.prompts import Texts
from cosmos3.pipelines.skipping import SkipRule, StepView
from cosmos3.pipelines.solver import Solver, noise_generator
from cosmos3.pipelines.stochastic import StochasticSolver, Trajectory
from cosmos3.quant.precision import Precision
from cosmos3.request.schema import Request
from cosmos3.runtime.residency import MemoryPlan

# Gives the keys and values of tokenized prompts: the reasoner itself, or a cache in front of it.
PromptReader = Callable[[Sequence[Sequence[int]], Precision, Lora | None], list[PromptKV]]


@dataclass(eq=False)
class State:
    """All that one request changes as it runs. The model holds nothing of it."""

    request: Request
    inputs: Inputs
    precision: PrecisionSchedule
    attention: AttentionSchedule
    guidance_by_step: Sequence[Guidance]  # Of any chunk.
    memory: MemoryPlan
    lora: Lora | None
    generator: torch.Generator
    read_prompts: PromptReader
    keeps_video: bool = True  # If not, only its actions are read at the end.
    # Of the current chunk. The mode sets these.
    texts: Texts | None = None
    token_ids: list[tuple[int, ...]] = field(default_factory=list)  # The prompt's, then the negative's if it is used.
    prompts: list[PromptKV] = field(default_factory=list)  # Likewise.
    controls: list[Stream] = field(default_factory=list)
    streams: list[Stream] = field(default_factory=list)
    history: History | None = None  # The earlier frames that it attends to.
    solvers: Sequence[Solver] = ()
    skipping: SkipRule = field(default_factory=SkipRule)
    chunk_start: int = 0  # The steps taken before it.
    # Of the whole run.
    earlier_chunks: list[list[Stream]] = field(default_factory=list)  # Their final streams, on the host.
    trace: list[str] = field(default_factory=list)
    passes: int = 0  # Of the generator, one for each guidance branch of a computed step.
    error: GenerationError | None = None

    @property
    def index(self) -> int:
        """Steps taken, over all chunks."""
        return len(self.trace)

    @property
    def total_steps(self) -> int:
        return self.request.total_steps

    @property
    def done(self) -> bool:
        return self.error is not None or self.index == self.total_steps

    @property
    def chunk_step(self) -> int:
        """Steps taken in the chunk that `streams` hold."""
        return self.index - self.chunk_start

    @property
    def is_chunk_done(self) -> bool:
        return self.chunk_step == self.precision.num_steps or all(stream.is_given for stream in self.streams)

    @property
    def skips_video(self) -> bool:
        """Whether nothing will read the video that this step makes."""
        is_last = self.index == self.total_steps - 1
        return is_last and not (self.keeps_video or self.request.normalize_cfg or self.request.rollout)

    @property
    def chunks(self) -> list[list[Stream]]:
        """The streams of each that has begun."""
        return [*self.earlier_chunks, self.streams] if self.streams else []

    @property
    def latents(self) -> Tensor:
        """The video's, with its chunks one after another. If there are several, it is on the host."""
        if not self.earlier_chunks:
            return self.streams[0].latents
        return torch.cat([streams[0].latents.cpu() for streams in self.chunks], 2)

    @property
    def timestep(self) -> float:
        return self.solvers[0].timesteps[self.chunk_step].item()

    @property
    def sigma(self) -> float:
        return self.solvers[0].sigma(self.chunk_step)

    @property
    def guidance(self) -> Guidance:
        return self.guidance_by_step[self.chunk_step]

    @property
    def step(self) -> StepView:
        return StepView(self.chunk_step, self.sigma, self.timestep, self.streams, self.guidance)

    def restarted(self, request: Request, inputs: Inputs) -> Self:
        """For a request with the same schedules, which shares this one's prompts and history."""
        generator = noise_generator(request.seed, inputs)
        return replace(self, request=request, inputs=inputs, generator=generator, earlier_chunks=[], trace=[], passes=0)

    def pass_plan(self, chunk_step: int) -> PassPlan:
        precision = self.precision.at(chunk_step)
        return PassPlan(precision, self.attention.at(chunk_step, precision))

    def branches(self, precision: Precision) -> list[Branch]:
        streams = [*self.controls, *self.streams]
        seen = self.history and self.history.seen_from(self.streams[0].first_step)
        prompted = Branch(streams, self.prompts[0], self.timestep, self.request.control_weights, seen)
        if self.skips_video:
            prompted = replace(prompted, skips_video=True)
        paired = precision.native and self.memory.pairs_branches
        branches = [replace(prompted, feedback=self.guidance.feedback) if paired else prompted]
        if self.guidance.without_controls:
            alone = replace(self.streams[0], clips_before=0)
            branches.append(Branch([alone], self.prompts[0], self.timestep, paired=paired))
        if self.guidance.negative:
            branches.append(replace(prompted, prompt=self.prompts[1], paired=paired))
        return branches

    def guided(self, outputs: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        """One velocity for each stream, from the generator's output for each branch, which begins with its controls."""
        own = [output[-len(self.streams) :] for output in outputs]
        if self.skips_video:
            return [own[0][0], *self.guidance.combine([velocities[1:] for velocities in own])]
        return self.guidance.combine(own)

    def trajectory(self) -> Trajectory | None:
        solver = self.solvers[0]
        return solver.trajectory(self.streams[0], self.token_ids) if isinstance(solver, StochasticSolver) else None


@dataclass(frozen=True)
class RolloutState:
    """How far a rollout has come. A step makes a new one, so a fork is a second reference."""

    request: Request  # Of its start, but with the prompt that holds now.
    inputs: Inputs  # What the next chunk starts from.
    frame: np.ndarray | None  # The latest, as the user saw it. None while the model has yet to make the first.
    pending: Tensor  # [rows, width]: actions that do not yet fill a chunk.
    chunks: int = 0
    checked_prompt: str | None = None  # The last that the guardrail has passed.
    history: Any = None  # `Histories`, if the mode keeps them. Outside a replica, a handle stands in for them.

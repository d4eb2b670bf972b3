"""A request on its way through the loop."""

from dataclasses import dataclass, field, replace

import torch

from cosmos3.errors import GenerationError
from cosmos3.model.generator import Branch, PassPlan
from cosmos3.model.lora import Lora
from cosmos3.model.reasoner import PromptKV
from cosmos3.model.streams import Stream
from cosmos3.pipelines.attention import AttentionSchedule
from cosmos3.pipelines.guidance import Guidance
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.precision import PrecisionPlan
from cosmos3.pipelines.skipping.rule import SkipRule, Step
from cosmos3.pipelines.solver import Solver
from cosmos3.request.schema import Request
from cosmos3.runtime.residency import MemoryPlan


@dataclass(frozen=True)
class StepPlan(PassPlan):
    """All that the loop needs to know of a step."""

    computes: bool = True  # Otherwise the skipping rule predicts it.


@dataclass(eq=False)
class State:
    """All that one request changes as it runs. The model holds nothing of it."""

    request: Request
    precision: PrecisionPlan
    attention: AttentionSchedule
    memory: MemoryPlan
    lora: Lora | None
    prompts: list[PromptKV]  # The prompt's, then the negative prompt's if any step is guided.
    inputs: Inputs
    generator: torch.Generator
    # Of the current chunk.
    controls: list[Stream] = field(default_factory=list)
    streams: list[Stream] = field(default_factory=list)
    solvers: list[Solver] = field(default_factory=list)
    skipping: SkipRule = field(default_factory=SkipRule)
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
    def chunk_step(self) -> int:
        """Steps taken in the chunk that `streams` hold."""
        return self.index - len(self.earlier_chunks) * self.request.num_inference_steps

    @property
    def done(self) -> bool:
        return self.error is not None or self.index == self.total_steps

    @property
    def timestep(self) -> float:
        return self.solvers[0].timesteps[self.index % self.request.num_inference_steps].item()

    @property
    def sigma(self) -> float:
        return self.solvers[0].sigma(self.index % self.request.num_inference_steps)

    @property
    def guidance(self) -> Guidance:
        return Guidance.at(self.request, self.timestep)

    @property
    def step(self) -> Step:
        is_protected = self.precision.protects(self.index)
        return Step(self.chunk_step, self.sigma, self.timestep, self.streams, self.guidance, is_protected)

    def plan_step(self) -> StepPlan:
        precision = self.precision.at(self.index)
        return StepPlan(precision, self.attention.at(self.chunk_step, precision), self.skipping.computes(self.step))

    def branches(self) -> list[Branch]:
        prompted = Branch([*self.controls, *self.streams], self.prompts[0], self.timestep, self.request.control_weights)
        branches = [prompted]
        if self.guidance.without_controls:
            branches.append(Branch([replace(self.streams[0], clips_before=0)], self.prompts[0], self.timestep))
        if self.guidance.negative:
            branches.append(replace(prompted, prompt=self.prompts[1]))
        return branches

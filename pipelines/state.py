"""A request on its way through the loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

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
from cosmos3.pipelines.precision import PrecisionPlan
from cosmos3.pipelines.prompts import Texts
from cosmos3.pipelines.samplers import StepSolver
from cosmos3.pipelines.skipping.rule import SkipRule, Step
from cosmos3.quant.precision import Precision
from cosmos3.request.schema import Request
from cosmos3.runtime.residency import MemoryPlan

# Gives the keys and values of tokenized prompts: the reasoner itself, or a cache in front of it.
PromptReader = Callable[[Sequence[Sequence[int]], Precision, Lora | None], list[PromptKV]]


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
    read_prompts: PromptReader
    texts: Texts  # What `prompts` were read from.
    # Of the current chunk.
    controls: list[Stream] = field(default_factory=list)
    streams: list[Stream] = field(default_factory=list)
    solvers: Sequence[StepSolver] = ()
    skipping: SkipRule = field(default_factory=SkipRule)
    chunk_start: int = 0  # The steps taken before it.
    history: History | None = None  # The frames before it, in a causal mode.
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
        return self.index - self.chunk_start

    @property
    def is_chunk_done(self) -> bool:
        return self.chunk_step == self.request.num_inference_steps or all(stream.is_given for stream in self.streams)

    @property
    def latents(self) -> Tensor:
        """The video's, with its chunks one after another. If there are several, it is on the host."""
        earlier, last = [chunk[0].latents for chunk in self.earlier_chunks], self.streams[0].latents
        return torch.cat([*earlier, last.cpu()], 2) if earlier else last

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
        return Step(self.chunk_step, self.sigma, self.timestep, self.streams, self.guidance)

    @cached_property
    def history_after(self) -> History | None:
        """With the chunk's own frames, once it is done. All that go on from this state share them."""
        return self.remembering()

    def remembering(self) -> History | None:
        if self.history is None:
            return None
        streams, count = [*self.controls, *self.streams], self.streams[0].length
        cuts = [(stream, stream.length // count) for stream in streams]
        frames = [[stream.steps(at * size, (at + 1) * size) for stream, size in cuts] for at in range(count)]
        return self.history.then(frames, self.prompts[0])

    def plan_step(self) -> StepPlan:
        precision = self.precision.at(self.index)
        return StepPlan(precision, self.attention.at(self.chunk_step, precision), self.skipping.computes(self.step))

    def plan_clean_pass(self) -> PassPlan:
        precision = self.precision.at(last := self.request.num_inference_steps - 1)
        return PassPlan(precision, self.attention.at(last, precision))

    def branches(self, precision: Precision) -> list[Branch]:
        streams, weights = [*self.controls, *self.streams], self.request.control_weights
        seen = self.history and self.history.seen_from(self.streams[0].first_step)
        prompted = Branch(streams, self.prompts[0], self.timestep, weights, seen)
        paired = precision.native and self.memory.pairs_branches
        branches = [prompted]
        if self.guidance.without_controls:
            alone = replace(self.streams[0], clips_before=0)
            branches.append(Branch([alone], self.prompts[0], self.timestep, paired=paired))
        if self.guidance.negative:
            branches.append(replace(prompted, prompt=self.prompts[1], paired=paired))
        return branches

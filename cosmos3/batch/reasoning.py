"""The reasoner's part in `cosmos3 generate`: it answers `reasoner` samples, and upsamples the prompts of others."""

import sys
from collections import deque
from collections.abc import Callable, Collection, Generator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cosmos3.batch.destinations import FileId
from cosmos3.batch.planning import Plan, Planner
from cosmos3.batch.samples import Faults, Overrides, Resolver
from cosmos3.batch.text import SHARED_FIELDS, Question
from cosmos3.engine.interface import MediaJob, TextJob
from cosmos3.engine.text.upsample import caption_job, take_upsampling, with_caption
from cosmos3.errors import GenerationError, InputError, warn
from cosmos3.pipelines.inputs import read_inputs
from cosmos3.request.files import Sample
from cosmos3.request.reasoning import REASONER, UPSAMPLING, reasoning_of, without_reasoning
from cosmos3.request.sampling import Sampling
from cosmos3.request.sources import ConfigSource, stack

RESOLVED_FIELDS = (*SHARED_FIELDS, "prompt_path", "num_outputs", "policy")
AT_ONCE = 16  # Jobs in the engine.


class Reasoning:
    def __init__(self, planner: Planner, overrides: Overrides) -> None:
        self.planner, self.overrides = planner, overrides
        plain = Overrides(without_reasoning(overrides.config), without_reasoning(overrides.flags))
        self.resolver = Resolver(plain, planner.checkpoint.profile)
        self.questions: list[Question] = []
        self.records: list[dict[str, Any]] = []  # As planned, for samples of both kinds.
        self._upsampling: dict[str, Sampling] = {}  # By the sample's name.

    def plan(self, sample: Sample) -> list[Plan]:
        """The plans of a sample that makes media. One that makes text goes to `questions`."""
        source, config, planner = sample.config.source, without_reasoning(sample.config), self.planner
        given = stack([self.overrides.config, sample.config, self.overrides.flags], source)
        aside = reasoning_of(given)
        if aside.get(REASONER):
            for name in sorted(config.fields.keys() - {*RESOLVED_FIELDS, "vision_path"} | aside.keys() & {UPSAMPLING}):
                warn(f"{source}: {name} has no effect when model_mode is reasoner.")
            shared = ConfigSource(
                source, {k: v for k, v in config.fields.items() if k in RESOLVED_FIELDS}, config.sources
            )
            for like in self.resolver(replace(sample, config=shared)):
                like = like.model_copy(update={"vision_path": None})
                self.questions.append(Question.of(given, like, planner.checkpoint, planner.placement, planner.dry_run))
                self.records.append(self.questions[-1].record)
            return []
        sampling = take_upsampling(aside, source)
        for name in aside.keys() & sample.config.fields.keys():
            warn(f"{source}: {name} has no effect unless model_mode is reasoner.")
        plans = planner.sample(replace(sample, config=config), self.resolver)
        self.records += [plan.record for plan in plans]
        if sampling is not None:
            self._upsampling |= {plan.request.name: sampling for plan in plans}
            if planner.dry_run:
                warn(f"{source}: a dry run shows the prompt before {UPSAMPLING}.")
        return plans

    def upsample(self, plans: Sequence[Plan]) -> list[Plan]:
        """Captions follow from their seed, so a second run finds its outputs finished."""
        asked = {}
        for request in (plan.request for plan in plans if plan.request.name in self._upsampling):
            media = MediaJob(*read_inputs(request, self.planner.checkpoint))
            if (job := caption_job(media, self._upsampling[request.name])) is not None:
                asked[request.name] = (request, job)
        upsampled = {}
        with closing(self._run([partial(lambda job: job, job) for _, job in asked.values()])) as futures:
            for future, (request, _) in zip(futures, asked.values(), strict=True):
                captioned = with_caption(MediaJob(request), *future.result()).request
                upsampled[request.name] = self.planner.request(captioned, request.name)
        return [upsampled.get(plan.request.name, plan) for plan in plans]

    def keep_pending(self, output: Path, overwrite: bool, inputs: Collection[FileId], faults: Faults) -> None:
        """Drop the questions whose answers are there."""
        if self.questions and output.suffix.lower() == ".txt" and len(self.records) > 1:
            raise InputError(f"{output}: is one file, but there are {len(self.records)} samples. Give -o a folder.")
        checked = faults.each(self.questions, lambda q: q if q.is_pending(output, overwrite, inputs) else None)
        self.questions = list(filter(None, checked))

    def answer(self, output: Path) -> int:
        """Print each file's path as it is finished, and return how many samples failed."""
        failures = 0
        with closing(self._run([question.read for question in self.questions])) as futures:
            for future, question in zip(futures, self.questions, strict=True):
                try:
                    print(question.write(output, *future.result()), flush=True)
                except (InputError, GenerationError, OSError) as error:
                    failures += 1
                    print(f"error: {question.record['name']} failed: {error}", file=sys.stderr)
        return failures

    def _run(self, jobs: Sequence[Callable[[], TextJob]]) -> Generator[Future[Sequence[Any]], None, None]:
        """A future for each job, in turn. The model is loaded for them, and gone when they are done."""
        if not jobs:
            return
        from cosmos3.api.engine import start_engine
        from cosmos3.api.loader import Loader
        from cosmos3.engine.client import Client

        with closing(Client(start_engine(Loader(self.planner.checkpoint, self.planner.placement, False)))) as client:
            running: deque[Future[Sequence[Any]]] = deque()
            for make in jobs:
                try:
                    running.append(client.start(make()))
                except InputError as error:
                    running.append(refused := Future[Sequence[Any]]())
                    refused.set_exception(error)
                if len(running) == AT_ONCE:
                    yield running.popleft()
            yield from running

"""Looking for the cheapest candidate that holds a floor of quality.

Candidates come in sweeps of one setting, along which cost and quality rise together. Of each sweep only the best one
that is cheaper than the best candidate so far is tried, and only if it holds the floor is the sweep bisected. So a
setting gets in only by making the plan cheaper. Cost is counted in passes, and a pass is priced by timing its kernels.
"""

import functools
import math
import statistics
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from cosmos3.errors import GenerationError, InputError, collect_warnings, warn
from cosmos3.pipelines.skipping import SKIPPED
from cosmos3.quant.tuned import TunedPolicy
from cosmos3.request.files import parse_fields
from cosmos3.request.schema import NO_SPEEDUPS, SKIP_FIELDS, Request
from cosmos3.tools.sensitivity import Ranking
from cosmos3.tools.tune.measurements import REPEATS, SENSITIVITY_GENERATIONS, Candidate, Measurements, Quality, as_tuned

SEA_THRESHOLDS = (1.0, 0.7, 0.5, 0.35, 0.3, 0.25, 0.2, 0.15, 0.12, 0.1, 0.07, 0.05, 0.035, 0.02, 0.01)
STEP_RATIO = 0.93  # A sweep of step counts falls by this factor, or by one step if that is more.
ATTENTION: dict[str, Any] = {"sparse_attention": True, "attention_backend": "sage", "attention_8bit": True}
TIMED_STEPS = 6
MIN_GAIN = 1.03  # Less is not worth a lossy setting.
MAX_RANKED_CLIPS = 4


class Search:
    def __init__(self, measurements: Measurements, clips: list[Request], floor: float, precision_only: bool) -> None:
        experiment = measurements.experiment
        self.measurements, self.experiment, self.clips = measurements, experiment, clips
        self.floor, self.precision_only = floor, precision_only
        self.planned = functools.cache(self._dry_run)
        self.start = Candidate.given(clips[0])
        self.tried: dict[Candidate, Quality] = {}
        self.prices: dict[str, float] = {}  # The time of a pass with a setting, over that without.
        self._usual: list[str] = []  # The warnings that the samples draw as they are.
        with collect_warnings(self._usual):
            experiment.dry_run(experiment.checkpoint, experiment.requests_under())

    @property
    def passed(self) -> list[Candidate]:
        """Cheapest first."""
        return sorted((each for each, quality in self.tried.items() if quality.holds(self.floor)), key=self.cost)

    @property
    def best(self) -> Candidate:
        return next(iter(self.passed), self.start)

    def run(self) -> None:
        """The largest gains come first, in case the generations run out."""
        self.tried[self.start] = self.measurements.assess(self.start, self.clips, self.floor)
        if self.tried[self.start].mean < self.floor:
            return
        for field in self._step_fields():
            for_fewer_steps = len(self.clips) if field == "pass_budget" else 0
            with self.measurements.keeping(for_fewer_steps):
                self._bisect(self._step_sweep(self.start, field))
        if self.start.policy is not None:
            self._search_precision(self.start.policy)
        if not self.precision_only:
            self._search_attention()

    def cost(self, candidate: Candidate) -> tuple[float, int, int]:
        """Priced passes. At a tie, the fewest steps win, and then the fewest at A16."""
        if (record := self.planned(candidate)) is None:
            return 0, 0, 0  # As is a budget that is too small.
        passes, trace = record["run"]["passes"], record["precision_trace"]
        if passes is None:  # What a cache skips shows only in a run.
            [score] = self.measurements.scores(candidate, self.clips[:1])
            passes, trace = score.passes, score.trace
        steps, policy = candidate.num_inference_steps, candidate.own_policy
        cost = passes * math.prod(self.prices.get(name, 1) for name in candidate.speedups)
        if policy is None:
            return cost, steps, 0
        computed = [step % steps for step, label in enumerate(trace) if label != SKIPPED]
        native = statistics.fmean(step not in policy.a16_steps for step in computed)
        native *= 1 - self.experiment.checkpoint.model.flop_share(policy.pinned_layers)
        return cost * (1 - native * (1 - self.prices.get("native", 1))), steps, len(policy.a16_steps)

    def _dry_run(self, candidate: Candidate) -> dict[str, Any] | None:
        """The first sample's record. None if it is refused, or draws a warning of its own, such as "has no effect"."""
        warnings: list[str] = []
        try:
            with collect_warnings(warnings):
                requests = self.experiment.requests_under(parse_fields(candidate.to_fields(), "the plan"))
                records = self.experiment.dry_run(self.experiment.checkpoint, requests)
        except InputError:
            return None
        return records[0] if candidate == self.start or set(warnings) <= set(self._usual) else None

    def _holds(self, candidate: Candidate) -> bool:
        if candidate not in self.tried and self.planned(candidate):
            with _surviving(candidate):
                self.tried[candidate] = self.measurements.assess(candidate, self.clips, self.floor)
        return candidate in self.tried and self.tried[candidate].holds(self.floor)

    def _bisect(self, sweep: Sequence[Candidate]) -> None:
        cheaper = sweep[: bisect_left(sweep, self.cost(self.best), key=self.cost)]
        if cheaper and self._holds(cheaper[-1]):
            bisect_left(cheaper, True, key=self._holds)

    def _step_fields(self) -> list[str]:
        """The ways to compute fewer steps."""
        if self.precision_only:
            return []
        if self.start.speedups.keys() & SKIP_FIELDS:
            return ["num_inference_steps"]
        return ["pass_budget", "num_inference_steps", "sea_cache"]

    def _step_sweep(self, candidate: Candidate, field: str) -> list[Candidate]:
        """It ends with all steps computed."""
        total = self.start.num_inference_steps
        powers = range(1, math.ceil(-math.log(total, STEP_RATIO)) + 1)
        counts = sorted({round(total * STEP_RATIO**power) for power in powers} - {total})
        budgets = [math.ceil(round(1000 * count / total, 6)) / 1000 for count in counts]
        sweeps: dict[str, Sequence[float]] = {"num_inference_steps": counts, "pass_budget": budgets}
        values = sweeps.get(field, SEA_THRESHOLDS)
        return [candidate.having(field, value) for value in (*values, getattr(self.start, field))]

    def _try_with_best(self, field: str, value: Any) -> None:
        """One change to the best candidate, which may pay for computing more steps."""
        best, fields = self.best, self._step_fields()
        used = [name for name in fields if getattr(best, name) != getattr(self.start, name)]
        changed = best.having(field, value)
        self._bisect(self._step_sweep(changed, (used or fields)[0]) if fields else [changed])

    def _sweep_policies(self, policies: Iterable[TunedPolicy]) -> None:
        best = self.best
        self._bisect([replace(best, policy=policy) for policy in policies])

    def _search_precision(self, a16: TunedPolicy) -> None:
        native = replace(a16, a16_steps=())
        if not self._pays("native", self.start, replace(self.start, policy=native)):
            return
        self._try_with_best("policy", native)
        self._try_with_best("policy", as_tuned(self.clips[0].policy or native, a16.num_steps))
        # Ranking may take a third of the generations that are left.
        count = (self.measurements.limit - self.measurements.used) // (3 * SENSITIVITY_GENERATIONS)
        records = zip(self.clips, self.experiment.dry_run(self.experiment.checkpoint, self.clips), strict=True)
        of_one_chunk = [clip for clip, record in records if len(record["precision_trace"]) == a16.num_steps]
        clips = of_one_chunk[: min(count, MAX_RANKED_CLIPS)]
        if self.best.policy == native or not clips:
            return
        ranking = Ranking.of(self.experiment.checkpoint.model, list(map(self.measurements.sensitivity, clips)))
        pins = ranking.pins()
        self._try_with_best("policy", ranking.policy(0, pins[-1]))
        for pinned in ((), pins[-1]):
            self._sweep_policies(ranking.policy(count, pinned) for count in range(a16.num_steps))
        if (chosen := self.best.policy) and chosen.pinned_layers == pins[-1]:
            self._sweep_policies(replace(chosen, pinned_layers=pinned) for pinned in pins)

    def _search_attention(self) -> None:
        for name, value in ATTENTION.items():
            policy = self.best.own_policy
            if name == "attention_8bit" and not (policy and len(policy.a16_steps) < policy.num_steps):
                continue  # It acts on native steps alone.
            plain = replace(self.start, policy=self.best.policy)
            if getattr(plain, name) == NO_SPEEDUPS[name] and self._pays(name, plain, plain.having(name, value)):
                self._try_with_best(name, value)

    def _pays(self, name: str, without: Candidate, candidate: Candidate) -> bool:
        """Price a setting by a few steps with it and without, in turn."""
        if not self.planned(candidate):
            return False
        pair = [without, candidate]
        short = [replace(each, num_inference_steps=min(TIMED_STEPS, each.num_inference_steps)) for each in pair]
        pair = short if all(map(self.planned, short)) else pair
        with _surviving(candidate):
            times = self.measurements.times(pair, [self.clips[0]] * REPEATS, "seconds")
            self.prices[name] = 1 / speedup(times[pair[1]], times[pair[0]])
        return self.prices.get(name, 1) * MIN_GAIN < 1


def speedup(times: Sequence[float], others: Sequence[float]) -> float:
    return statistics.median(other / own for own, other in zip(times, others, strict=True))


@contextmanager
def _surviving(candidate: Candidate) -> Iterator[None]:
    """A lossy run may overflow, which rules out that candidate and no other."""
    try:
        yield
    except GenerationError as error:
        warn(f"The candidate ({candidate}) failed, and is left out: {error}")

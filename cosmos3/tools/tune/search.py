"""Looking for the cheapest candidate that holds a floor of quality.

Candidates come in ladders, along which cost and quality rise together. Of each ladder only the best rung that is
cheaper than the best candidate so far is tried, and only if it holds the floor is the ladder bisected. So a setting
gets in only by making the plan cheaper. Cost is counted in passes, and a pass is priced by timing its kernels.
"""

import math
import statistics
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from cosmos3.errors import GenerationError, warn
from cosmos3.quant.tuned import TunedPolicy
from cosmos3.request.schema import NO_SPEEDUPS, SKIP_FIELDS, Request
from cosmos3.tools.tune.candidate import Candidate, as_tuned
from cosmos3.tools.tune.measurements import SENSITIVITY_GENERATIONS, Measurements
from cosmos3.tools.tune.quality import Quality, assess
from cosmos3.tools.tune.ranking import Ranking
from cosmos3.tools.tune.rules import Rules

THRESHOLDS = (1.0, 0.7, 0.5, 0.35, 0.3, 0.25, 0.2, 0.15, 0.12, 0.1, 0.07, 0.05, 0.035, 0.02, 0.01)  # Of SeaCache.
RUNG = 0.93  # A ladder of step counts falls by this factor, or by one step if that is more.
ATTENTION: dict[str, Any] = {"sparse_attention": True, "attention_backend": "sage", "attention_8bit": True}
TIMED_STEPS, REPEATS = 6, 3
MIN_GAIN = 1.03  # Timing cannot tell less from chance.
MAX_RANKED_CLIPS = 4


class Search:
    def __init__(
        self, measurements: Measurements, rules: Rules, clips: Sequence[Request], floor: float, precision_only: bool
    ) -> None:
        self.measurements, self.rules, self.clips, self.floor = measurements, rules, clips, floor
        self.precision_only = precision_only
        self.start = Candidate.given(clips[0])
        self.tried: dict[Candidate, Quality] = {}
        self.prices: dict[str, float] = {}  # The time of a pass with a setting, over that without.

    @property
    def passed(self) -> list[Candidate]:
        """Cheapest first."""
        return sorted((each for each, quality in self.tried.items() if quality.holds(self.floor)), key=self.cost)

    @property
    def best(self) -> Candidate:
        return next(iter(self.passed), self.start)

    def run(self) -> None:
        """The largest gains come first, in case the generations run out."""
        self.tried[self.start] = assess(self.measurements, self.start, self.clips, self.floor)
        if self.tried[self.start].mean < self.floor:
            return
        for field in self._schedule_fields():
            with self.measurements.keeping(len(self.clips) * (field == "pass_budget")):  # To try fewer steps.
                self.climb(self._schedules(self.start, field))
        if self.start.policy is not None:
            self._precision(self.start.policy)
        if not self.precision_only:
            self._attention()

    def holds(self, candidate: Candidate) -> bool:
        if candidate not in self.tried and self.rules.allow(candidate):
            with _surviving(candidate):
                self.tried[candidate] = assess(self.measurements, candidate, self.clips, self.floor)
        return candidate in self.tried and self.tried[candidate].holds(self.floor)

    def climb(self, ladder: Sequence[Candidate]) -> None:
        cheaper = ladder[: bisect_left(ladder, self.cost(self.best), key=self.cost)]
        if cheaper and self.holds(cheaper[-1]):
            bisect_left(cheaper, True, key=self.holds)

    def cost(self, candidate: Candidate) -> tuple[float, int, int]:
        """Priced passes. At a tie, the fewest steps win, and then the fewest at A16."""
        if not self.rules.allow(candidate):
            return 0, 0, 0  # As is a budget that is too small.
        if (planned := self.rules.schedule(candidate)) is None:  # What a cache skips shows only in a run.
            (outcome,) = self.measurements.outcomes(candidate, self.clips[:1])
            planned = outcome.passes, outcome.computed
        passes, computed = planned
        steps, policy = candidate.num_inference_steps, candidate.own_policy
        price = math.prod(self.prices.get(name, 1) for name in candidate.speedups)
        if policy is None:
            return passes * price, steps, 0
        native = statistics.fmean(step % steps not in policy.a16_steps for step, runs in enumerate(computed) if runs)
        saved = native * (1 - self.rules.share_of(policy.pinned_layers)) * (1 - self.prices.get("native", 1))
        return passes * price * (1 - saved), steps, len(policy.a16_steps)

    def _schedule_fields(self) -> list[str]:
        if self.precision_only:
            return []
        if self.start.speedups.keys() & SKIP_FIELDS:
            return ["num_inference_steps"]
        return ["pass_budget", "num_inference_steps", "sea_cache"]

    def _schedules(self, candidate: Candidate, field: str) -> list[Candidate]:
        """The ladder of one way to compute fewer steps, which ends with all of them."""
        total = self.start.num_inference_steps
        counts = sorted({round(total * RUNG**n) for n in range(1, math.ceil(-math.log(total, RUNG)) + 1)} - {total})
        budgets = [math.ceil(round(1000 * count / total, 6)) / 1000 for count in counts]
        ladders: dict[str, Sequence[float]] = {"num_inference_steps": counts, "pass_budget": budgets}
        values = ladders.get(field, THRESHOLDS)
        return [_with(candidate, field, value) for value in (*values, getattr(self.start, field))]

    def _around_best(self, field: str, value: Any) -> list[Candidate]:
        """The best candidate's ladder with one change, which may pay for computing more steps."""
        best, fields = self.best, self._schedule_fields()
        changed = _with(best, field, value)
        used = [name for name in fields if getattr(best, name) != getattr(self.start, name)]
        return self._schedules(changed, (used or fields)[0]) if fields else [changed]

    def _precision(self, a16: TunedPolicy) -> None:
        native = replace(a16, a16_steps=())
        if not self._is_faster("native", self.start, replace(self.start, policy=native)):
            return
        for policy in (native, as_tuned(self.clips[0].policy or native, a16.num_steps)):
            self.climb(self._around_best("policy", policy))
        if self.best.policy == native or not (clips := self._clips_to_rank()):
            return
        ranking = Ranking(self.measurements, clips)
        pins = ranking.pins()

        def climb_policies(policies: Iterable[TunedPolicy]) -> None:
            best = self.best
            self.climb([replace(best, policy=policy) for policy in policies])

        self.climb(self._around_best("policy", ranking.policy(0, pins[-1])))
        for pinned in ((), pins[-1]):
            climb_policies(ranking.policy(count, pinned) for count in range(a16.num_steps))
        if (chosen := self.best.policy) and chosen.pinned_layers == pins[-1]:
            climb_policies(replace(chosen, pinned_layers=pinned) for pinned in pins)

    def _clips_to_rank(self) -> list[Request]:
        """Those that a third of the remaining generations pay for."""
        count = (self.measurements.limit - self.measurements.used) // (3 * SENSITIVITY_GENERATIONS)
        return [clip for clip in self.clips if self.rules.is_one_chunk(clip)][: min(count, MAX_RANKED_CLIPS)]

    def _attention(self) -> None:
        for name, value in ATTENTION.items():
            policy = self.best.own_policy
            if name == "attention_8bit" and not (policy and len(policy.a16_steps) < policy.num_steps):
                continue  # It acts on native steps alone.
            plain = replace(self.start, policy=self.best.policy)
            if getattr(plain, name) == NO_SPEEDUPS[name] and self._is_faster(name, plain, _with(plain, name, value)):
                self.climb(self._around_best(name, value))

    def _is_faster(self, name: str, without: Candidate, candidate: Candidate) -> bool:
        """Price a setting by a few steps with it and without, in turn."""
        if not self.rules.allow(candidate):
            return False
        pair = without, candidate
        short = [replace(each, num_inference_steps=min(TIMED_STEPS, each.num_inference_steps)) for each in pair]
        timed = short if all(map(self.rules.allow, short)) else pair
        with _surviving(candidate):
            times = in_turn(timed, lambda each, repeat: self.measurements.seconds(each, self.clips[0], repeat)[0])
            self.prices[name] = 1 / speedup(times[timed[1]], times[timed[0]])
        return self.prices.get(name, 1) * MIN_GAIN < 1


def in_turn(candidates: Sequence[Candidate], time: Callable[[Candidate, int], float]) -> dict[Candidate, list[float]]:
    """Each one's times. They alternate, so that a machine that slows down does so for all."""
    rounds = [[time(candidate, repeat) for candidate in candidates] for repeat in range(REPEATS)]
    return dict(zip(candidates, map(list, zip(*rounds, strict=True)), strict=True))


def speedup(times: Sequence[float], others: Sequence[float]) -> float:
    return statistics.median(other / own for own, other in zip(times, others, strict=True))


@contextmanager
def _surviving(candidate: Candidate) -> Iterator[None]:
    """A lossy run may overflow, which rules out that candidate and no other."""
    try:
        yield
    except GenerationError as error:
        warn(f"The candidate ({candidate}) failed, and is left out: {error}")


def _with(candidate: Candidate, field: str, value: Any) -> Candidate:
    return replace(candidate, **{field: value})

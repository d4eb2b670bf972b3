"""What is known of a candidate without running it: whether `generate` would take it, and what it would compute."""

from collections.abc import Callable, Iterable, Sequence

from cosmos3.batch.planning import Plan, Planner
from cosmos3.errors import InputError, collect_warnings
from cosmos3.pipelines.attention import AttentionSchedule
from cosmos3.pipelines.skipping import SKIPPED
from cosmos3.request.files import parse_fields
from cosmos3.request.schema import Request
from cosmos3.request.sources import ConfigSource
from cosmos3.tools.tune.candidate import Candidate


class Rules:
    """A candidate that is refused, or that draws a warning of its own, such as "has no effect", is none."""

    def __init__(self, planner: Planner, requests_under: Callable[..., Sequence[Request]]) -> None:
        self.planner, self.requests_under = planner, requests_under
        self._plans: dict[Candidate, Plan | None] = {}
        self._usual: list[str] = []  # The warnings that the samples draw as they are.
        with collect_warnings(self._usual):
            first = self._plan()
        self._given = Candidate.given(first.request)

    def allow(self, candidate: Candidate) -> bool:
        return self._planned(candidate) is not None

    def schedule(self, candidate: Candidate) -> tuple[int, list[bool]] | None:
        """The first sample's passes, and whether each of its steps is computed, if that is known beforehand."""
        plan = self._planned(candidate)
        if plan is None or (passes := plan.record["run"]["passes"]) is None:
            return None
        return passes, [label != SKIPPED for label in plan.record["precision_trace"]]

    def share_of(self, layers: Iterable[str]) -> float:
        """Of the generator's linear FLOPs."""
        return sum(self.planner.checkpoint.model.group_shares[name.rsplit(".", 1)[1]] for name in layers)

    def is_one_chunk(self, clip: Request) -> bool:
        return len(self.planner.request(clip, clip.name).record["precision_trace"]) == clip.num_inference_steps

    def _planned(self, candidate: Candidate) -> Plan | None:
        if candidate not in self._plans:
            warnings: list[str] = []
            try:
                with collect_warnings(warnings):
                    plan = self._plan(parse_fields(candidate.to_fields(), "the plan"))
            except InputError:
                plan = None
            is_quiet = candidate == self._given or set(warnings) <= set(self._usual)
            self._plans[candidate] = plan if is_quiet else None
        return self._plans[candidate]

    def _plan(self, *configs: ConfigSource) -> Plan:
        """Check every sample, and return the first one's plan."""
        planner = self.planner
        plans = [planner.request(request, request.name) for request in self.requests_under(*configs)]
        for plan in plans:
            filled = plan.request.model_copy(update={name: plan.record[name] for name in plan.from_media})
            AttentionSchedule.of(planner.checkpoint, planner.placement, filled)
        return plans[0]

"""One choice of all that a plan may set, and what is known of it without running it."""

from dataclasses import dataclass, replace
from typing import Any

from cosmos3.batch.planning import Planner
from cosmos3.errors import InputError, collect_warnings
from cosmos3.pipelines.attention import AttentionSchedule
from cosmos3.quant.tuned import Policy, TunedPolicy, write_policy
from cosmos3.request.files import parse_fields
from cosmos3.request.schema import NO_SPEEDUPS, Request
from cosmos3.request.sources import ConfigSource
from cosmos3.tools.experiment import Experiment


@dataclass(frozen=True)
class Candidate:
    """The fields are a request's, but `policy` counts the steps of the full run, however many are taken."""

    num_inference_steps: int
    policy: TunedPolicy | None = None
    pass_budget: float = 1.0
    sea_cache: float = 0.0
    attention_8bit: bool = False
    attention_backend: str = "auto"
    sparse_attention: bool = False
    dense_attention_layers: tuple[int, ...] = ()

    @classmethod
    def full(cls, request: Request) -> "Candidate":
        """Every step computed, at A16."""
        steps = request.num_inference_steps
        return cls(steps, None if request.policy is None else TunedPolicy(steps, tuple(range(steps))))

    @classmethod
    def given(cls, request: Request) -> "Candidate":
        """The same, with the speed-ups that the user set."""
        return replace(cls.full(request), **{name: getattr(request, name) for name in request.speedups})

    @property
    def own_policy(self) -> TunedPolicy | None:
        """For the steps that are taken."""
        return self.policy and as_tuned(self.policy, self.num_inference_steps)

    @property
    def speedups(self) -> dict[str, Any]:
        """Those that are on."""
        return {name: value for name, value in vars(self).items() if value != NO_SPEEDUPS.get(name, value)}

    def having(self, field: str, value: Any) -> "Candidate":
        return replace(self, **{field: value})

    def applied_to(self, request: Request) -> Request:
        return request.with_fields(**vars(self) | {"policy": self.own_policy})

    def to_fields(self) -> dict[str, Any]:
        """As a config file holds it. `pass_budget` is always there, and so marks the file as a plan."""
        steps = {"num_inference_steps": self.num_inference_steps, "pass_budget": self.pass_budget}
        return steps | self.speedups | (write_policy(self.own_policy) if self.own_policy else {})

    def __str__(self) -> str:
        parts = ["1 step" if self.num_inference_steps == 1 else f"{self.num_inference_steps} steps"]
        parts += [name if value is True else f"{name}={value}" for name, value in self.speedups.items()]
        if policy := self.own_policy:
            count = len(policy.a16_steps)
            parts.append({0: "native", policy.num_steps: "A16"}.get(count, f"{count} at A16"))
            parts += [f"{len(policy.pinned_layers)} pinned"] if policy.pinned_layers else []
        return ", ".join(parts)


def as_tuned(policy: Policy, num_steps: int) -> TunedPolicy:
    """What `policy` does in a run of `num_steps`."""
    a16_steps = tuple(step for step in range(num_steps) if policy.use_high_precision(step, num_steps))
    pinned = policy.pinned_layers if isinstance(policy, TunedPolicy) and len(a16_steps) < num_steps else ()
    return TunedPolicy(num_steps, a16_steps, pinned, policy.reasoner)


class DryRuns:
    """Plans the samples under a candidate, as `generate --dry-run` does."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self._planner = Planner(experiment.checkpoint, experiment.placement, dry_run=False)
        self._usual: list[str] = []  # The warnings that the samples draw as they are.
        with collect_warnings(self._usual):
            self._plan()

    def record(self, candidate: Candidate) -> dict[str, Any] | None:
        """The first sample's. None if it is refused, or draws a warning of its own, such as "has no effect"."""
        warnings: list[str] = []
        try:
            with collect_warnings(warnings):
                record = self._plan(parse_fields(candidate.to_fields(), "the plan"))
        except InputError:
            return None
        is_given = candidate == Candidate.given(self.experiment.requests[0])
        return record if is_given or set(warnings) <= set(self._usual) else None

    def is_one_chunk(self, clip: Request) -> bool:
        return len(self._planner.request(clip, clip.name).record["precision_trace"]) == clip.num_inference_steps

    def _plan(self, *configs: ConfigSource) -> dict[str, Any]:
        plans = [self._planner.request(request, request.name) for request in self.experiment.requests_under(*configs)]
        for plan in plans:
            filled = plan.request.with_fields(**{name: plan.record[name] for name in plan.from_media})
            AttentionSchedule.of(self.experiment.checkpoint, self.experiment.placement, filled)
        return plans[0].record

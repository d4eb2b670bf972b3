"""One choice of all that a plan may set."""

from dataclasses import dataclass, replace
from typing import Any

from cosmos3.quant.tuned import Policy, TunedPolicy, write_policy
from cosmos3.request.schema import NO_SPEEDUPS, Request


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

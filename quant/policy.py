"""The first/last step policy: which denoising steps keep 16-bit activations."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from cosmos3.errors import suggest

POLICY_KEY = "cosmos3_mixed_precision"
Reasoner = Literal["a16", "native"]


@dataclass(frozen=True)
class Cosmos3MixedPrecisionConfig:
    """Run the first and last steps with 16-bit activations (A16), and those between with quantized ones (native).

    The class and its key mean what they do in vLLM-Omni. Pass it as `cosmos3_mixed_precision`, or under that key of
    `additional_config`: in a call, to `from_pretrained`, on an engine or in a rollout. Files and HTTP requests hold its
    fields as a mapping, in which `{enabled: false}` runs everything natively.

    A policy from a stronger source replaces a weaker one whole. A dotted `--set` changes just one field, unless it sets
    `enabled=false` or stands over a tuned policy. Enabling a policy on dense weights is an error.
    """

    first_steps: int = 3
    """The number of A16 steps at the start."""
    last_steps: int = 3
    """The number of A16 steps at the end. The two ranges may overlap."""
    reasoner: Reasoner = "a16"
    """How the prompt is read: `a16` or `native`."""

    def __post_init__(self) -> None:
        check_count(self.first_steps, f"{POLICY_KEY}.first_steps")
        check_count(self.last_steps, f"{POLICY_KEY}.last_steps")
        object.__setattr__(self, "reasoner", parse_reasoner(self.reasoner, POLICY_KEY))

    def use_high_precision(self, step_index: int, num_steps: int) -> bool:
        """Whether iteration `step_index` of a loop of `num_steps` runs at A16."""
        check_step(step_index, num_steps)
        return step_index < self.first_steps or step_index >= num_steps - self.last_steps

    @classmethod
    def resolve_additional_config(
        cls, additional_config: Mapping[str, Any] | None
    ) -> tuple[bool, Cosmos3MixedPrecisionConfig | None]:
        """Return whether a policy is given, and the policy, which is None if everything runs native."""
        if additional_config is None:
            return False, None
        if POLICY_KEY not in check_mapping(additional_config, "additional_config"):
            return False, None
        given = additional_config[POLICY_KEY]
        fields = dict(vars(given) if isinstance(given, cls) else check_mapping(given, POLICY_KEY))
        check_fields(fields, ("enabled", "first_steps", "last_steps", "reasoner"), POLICY_KEY)
        enabled = fields.pop("enabled", True)
        if not isinstance(enabled, bool):
            raise TypeError(f"{POLICY_KEY}.enabled must be true or false, not {enabled!r}.")
        if not enabled and fields:
            raise ValueError(f"{POLICY_KEY}: enabled is false, so remove {', '.join(fields)}.")
        config = cls(**fields)
        return True, config if enabled and config != ALL_NATIVE else None

    @classmethod
    def from_additional_config(cls, additional_config: Mapping[str, Any] | None) -> Cosmos3MixedPrecisionConfig | None:
        return cls.resolve_additional_config(additional_config)[1]


class PolicyChange(dict[str, Any]):
    """Fields that were set one by one, as `--set cosmos3_mixed_precision.first_steps=5` does. The others stay."""

    @property
    def reasoner(self) -> Reasoner | None:
        return parse_reasoner(self["reasoner"], POLICY_KEY) if "reasoner" in self else None

    def applied_to(self, weaker: object) -> Cosmos3MixedPrecisionConfig | PolicyChange:
        if isinstance(weaker, PolicyChange):
            return PolicyChange(weaker | self)
        fields = {name: value for name, value in self.items() if name != "enabled"}
        switches_on = "enabled" in self and weaker == ALL_NATIVE
        if switches_on or not isinstance(weaker, Cosmos3MixedPrecisionConfig):
            return Cosmos3MixedPrecisionConfig(**fields)
        return replace(weaker, **fields)


def check_step(step_index: int, num_steps: int) -> None:
    if num_steps <= 0:
        raise ValueError(f"num_steps must be positive, not {num_steps}.")
    if not 0 <= step_index < num_steps:
        raise IndexError(f"step_index {step_index} is outside a loop of {num_steps} steps.")


def check_count(value: object, field: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 0:
        raise TypeError(f"{field} must be a non-negative integer, not {value!r}.")


def check_mapping(value: object, field: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{field} must be a mapping of names to values, not {type(value).__name__}.")
    return value


def check_fields(fields: Mapping[str, Any], known: tuple[str, ...], parent: str) -> None:
    for name in fields:
        if name not in known:
            raise ValueError(f"{parent} has an unknown field {name!r}. {suggest(name, known)}")


def parse_reasoner(value: object, parent: str) -> Reasoner:
    match str(value).lower():
        case "a16":
            return "a16"
        case "native":
            return "native"
    raise ValueError(f"{parent}.reasoner must be 'a16' or 'native', not {value!r}.")


ALL_NATIVE = Cosmos3MixedPrecisionConfig(0, 0, "native")

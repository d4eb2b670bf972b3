"""The richer policy that `cosmos3 tune` writes, and the choice between the two kinds of policy."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from cosmos3.quant.policy import (
    ALL_NATIVE,
    POLICY_KEY,
    Cosmos3MixedPrecisionConfig,
    PolicyChange,
    Reasoner,
    check_count,
    check_fields,
    check_mapping,
    check_step,
    parse_reasoner,
)

TUNED_KEY = "cosmos3_tuned_precision"
POLICY_KEYS = (POLICY_KEY, TUNED_KEY)
FORMAT_VERSION = 1


@dataclass(frozen=True)
class TunedPolicy:
    """`cosmos3 tune` writes a policy that can keep any steps at A16, and some layers at A16 in the other steps too.

    ```yaml
    cosmos3_tuned_precision:
      format_version: 1
      num_steps: 35
      a16_steps: [0, 1, 2, 3, 4, 5]
      pinned_layers: [layers.0.qkv]
      reasoner: a16
    ```

    At another step count, steps are mapped by their position, with a warning. A pinned layer is a block's `qkv`, `out`,
    `up` (with the gate) or `down`. `tune` pins at most 10% of the generator's linear FLOPs, which the record shows as
    `pinned_share`. One file or call may not hold both this and `cosmos3_mixed_precision`.
    """

    num_steps: int
    a16_steps: tuple[int, ...] = ()
    pinned_layers: tuple[str, ...] = ()
    reasoner: Reasoner = "a16"

    def use_high_precision(self, step_index: int, num_steps: int) -> bool:
        """At another step count, a step takes the precision of the tuned step at its relative position."""
        check_step(step_index, num_steps)
        return round(step_index * (self.num_steps - 1) / max(num_steps - 1, 1)) in self.a16_steps

    @classmethod
    def parse(cls, value: object) -> TunedPolicy:
        fields = check_mapping(value, TUNED_KEY)
        if (version := fields.get("format_version")) != FORMAT_VERSION:
            raise ValueError(
                f"{TUNED_KEY}.format_version is {version!r}, but this release reads {FORMAT_VERSION}. "
                "Upgrade cosmos3, or run `cosmos3 tune` again."
            )
        check_fields(fields, ("format_version", "num_steps", "a16_steps", "pinned_layers", "reasoner"), TUNED_KEY)
        check_count(fields.get("num_steps"), f"{TUNED_KEY}.num_steps")
        if (num_steps := fields["num_steps"]) == 0:
            raise ValueError(f"{TUNED_KEY}.num_steps must be at least 1.")
        steps, layers = fields.get("a16_steps", []), fields.get("pinned_layers", [])
        if not isinstance(steps, list | tuple) or not all(type(i) is int and 0 <= i < num_steps for i in steps):
            raise ValueError(f"{TUNED_KEY}.a16_steps must list steps from 0 to {num_steps - 1}, not {steps!r}.")
        if not isinstance(layers, list | tuple) or not all(isinstance(name, str) for name in layers):
            raise TypeError(f"{TUNED_KEY}.pinned_layers must list names such as 'layers.0.down', not {layers!r}.")
        return cls(num_steps, tuple(steps), tuple(layers), parse_reasoner(fields.get("reasoner", "a16"), TUNED_KEY))


Policy = Cosmos3MixedPrecisionConfig | TunedPolicy


def read_policy(config: Mapping[str, Any]) -> Policy | PolicyChange | None:
    """The policy that one config source sets, if it sets one."""
    if all(key in config for key in POLICY_KEYS):
        raise ValueError(f"{POLICY_KEY} and {TUNED_KEY} are both set. Keep one of them.")
    if TUNED_KEY in config:
        return TunedPolicy.parse(config[TUNED_KEY])
    present, policy = Cosmos3MixedPrecisionConfig.resolve_additional_config(config)
    if not present:
        return None
    given = config[POLICY_KEY]
    if isinstance(given, PolicyChange) and given.get("enabled", True):
        return given
    return policy or ALL_NATIVE


def write_policy(policy: Policy) -> dict[str, Any]:
    """The configuration from which `read_policy` gives this policy back."""
    if isinstance(policy, TunedPolicy):
        lists = {"a16_steps": list(policy.a16_steps), "pinned_layers": list(policy.pinned_layers)}
        return {TUNED_KEY: {"format_version": FORMAT_VERSION} | asdict(policy) | lists}
    return {POLICY_KEY: {"enabled": False} if policy == ALL_NATIVE else asdict(policy)}

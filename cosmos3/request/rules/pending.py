"""A request while it is being resolved."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from cosmos3.errors import InputError, warn
from cosmos3.quant.tuned import Policy
from cosmos3.request.causal import CausalProfile
from cosmos3.request.defaults import EntryPoint
from cosmos3.request.hints import HINTS
from cosmos3.request.sources import FIELDS, ConfigSource
from cosmos3.request.trained import TrainedSize


@dataclass(frozen=True)
class ModelProfile:
    """What a request must know of a checkpoint."""

    name: str
    defaults: ConfigSource = field(default_factory=lambda: ConfigSource("the checkpoint"))  # They beat the table.
    action_defaults: ConfigSource = field(
        default_factory=lambda: ConfigSource("the checkpoint")
    )  # Of a trained policy.
    fixed_sigmas: tuple[float, ...] = ()  # A distilled checkpoint's schedule.
    pixels_per_latent: int = 16
    trained_sizes: tuple[TrainedSize, ...] = ()  # Empty if unknown.
    is_edge: bool = False
    is_super: bool = False
    use_system_prompt: bool = True
    negative_prompt: str = ""  # The framework's default for videos, where the checkpoint ships it.
    has_sound: bool = False
    encodes_sound: bool = False
    action_dim: int = 0
    action_domains: int = 0
    policy: Policy | None = None  # None: the weights are dense.
    pinnable: frozenset[str] = frozenset()
    causal: CausalProfile | None = None

    def lacks_control(self, *configs: ConfigSource) -> bool:
        """Whether it only follows a control video, and none of these has a hint."""
        has_hint = any(name in config.fields for config in configs for name in HINTS)
        return self.causal is not None and bool(self.causal.hints) and not has_hint


@dataclass(frozen=True)
class PendingRequest:
    config: ConfigSource  # The defaults with what the user said on top. Rules change its fields in place.
    given: ConfigSource  # What the user said.
    entry_point: EntryPoint
    model: ModelProfile

    @property
    def fields(self) -> dict[str, Any]:
        return self.config.fields

    @property
    def mode(self) -> str:
        return self.fields["mode"]

    def error(self, name: str, problem: str) -> InputError:
        return self.config.error(name, problem)

    def drop(self, names: Iterable[str], when: str) -> None:
        """Remove fields that do not apply, and say so of those that the user set."""
        for name in names:
            value = self.fields.pop(name, None)
            # A run record holds every field, so the schema's own default says nothing.
            if value is not None and self.given.fields.get(name) and value != FIELDS[name].default:
                warn(f"{self.given.sources[name]}: {name} has no effect {when}.")

    def drop_defaults(self, names: Iterable[str]) -> None:
        for name in set(names) - self.given.fields.keys():
            self.fields.pop(name, None)

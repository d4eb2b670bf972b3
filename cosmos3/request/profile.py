"""What a request must know of a checkpoint."""

from dataclasses import dataclass, field

from cosmos3.quant.tuned import Policy
from cosmos3.request.schema import HINTS
from cosmos3.request.sizes import TrainedSize
from cosmos3.request.sources import ConfigSource


@dataclass(frozen=True)
class CausalEmbodiment:
    domain: int
    width: int
    offset: tuple[float, ...] = ()  # With `scale`, what normalises raw rows. Empty if the caller does that.
    scale: tuple[float, ...] = ()


@dataclass(frozen=True)
class CausalProfile:
    """Of a checkpoint that makes a few frames at a time, and remembers them. The defaults are any other's."""

    chunk_size: int | None = None  # In latent frames, as are the next two.
    window_frames: int | None = None
    sink_frames: int = 0
    # It follows either a control video,
    hints: tuple[str, ...] = ()
    # or actions.
    embodiments: dict[str, CausalEmbodiment] = field(default_factory=dict)
    default_embodiment: str = ""
    has_json_caption: bool = False

    @property
    def is_unified(self) -> bool:
        """All embodiments share one layout of normalised rows, so that a clip can change between them."""
        return any(not embodiment.scale for embodiment in self.embodiments.values())


@dataclass(frozen=True)
class ModelProfile:
    name: str
    # They beat the preset's. The second are those that a robot policy was trained with.
    defaults: ConfigSource = field(default_factory=lambda: ConfigSource("the checkpoint"))
    action_defaults: ConfigSource = field(default_factory=lambda: ConfigSource("the checkpoint"))
    fixed_sigmas: tuple[float, ...] = ()  # A distilled checkpoint's schedule.
    pixels_per_latent: int = 16
    trained_sizes: tuple[TrainedSize, ...] = ()  # Smallest first, and empty if unknown.
    is_edge: bool = False
    is_super: bool = False
    use_system_prompt: bool = True
    negative_prompt: str = ""  # The framework's default for videos, where the checkpoint ships it.
    max_prompt_tokens: int | None = None
    has_sound: bool = False
    encodes_sound: bool = False
    action_dim: int = 0
    action_domains: int = 0
    policy: Policy | None = None  # None: no step can be native.
    pinnable: frozenset[str] = frozenset()
    causal: CausalProfile = field(default_factory=CausalProfile)

    @property
    def required_hints(self) -> tuple[str, ...]:
        """If there are any, it makes nothing without one of these control videos."""
        return self.causal.hints

    def in_motion(self, defaults: ConfigSource) -> dict[str, str]:
        """The fields under which a repeated row of actions keeps moving, unless `defaults` choose otherwise."""
        is_open = self.causal.is_unified and "action_format" not in defaults.fields
        return {"action_format": "motion"} if is_open else {}

    def lacks_control(self, *configs: ConfigSource) -> bool:
        has_hint = any(name in config.fields for config in configs for name in HINTS)
        return bool(self.required_hints) and not has_hint

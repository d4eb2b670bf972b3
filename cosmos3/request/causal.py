"""What a request must know of a causal checkpoint: one that makes a few frames at a time, and remembers them."""

from dataclasses import dataclass, field

MAX_REMEMBERED_FRAMES = 901  # Without a window, the longest clip that these models were trained on.
MAX_PROMPT_TOKENS = 4096  # Training cut longer ones.


@dataclass(frozen=True)
class CausalEmbodiment:
    domain: int
    width: int
    offset: tuple[float, ...] = ()  # With `scale`, what normalises raw rows. Empty if the caller does that.
    scale: tuple[float, ...] = ()


@dataclass(frozen=True)
class CausalProfile:
    chunk_size: int  # In latent frames, as are the next two.
    window_frames: int | None
    sink_frames: int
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

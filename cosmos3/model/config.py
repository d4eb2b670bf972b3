"""The fields of `transformer/config.json` that change the maths. The defaults are Nano's."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ModelConfig:
    hidden_size: int = 4096
    intermediate_size: int = 12288
    num_hidden_layers: int = 36
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    head_dim: int = 128
    vocab_size: int = 151936
    hidden_act: Literal["silu", "relu2"] = "silu"
    attention_bias: Literal[False] = False
    rms_norm_eps: float = 1e-6
    qk_norm_for_text: bool = True
    use_und_k_norm_for_gen: bool = False
    rope_theta: float = 5e6
    rope_axes_dim: tuple[int, int, int] = (24, 20, 20)
    latent_channel: int = 48
    latent_patch_size: int = 2
    timestep_scale: float = 0.001
    base_fps: float = 24.0
    enable_fps_modulation: bool = True
    unified_3d_mrope_temporal_modality_margin: int = 15000
    unified_3d_mrope_reset_spatial_ids: bool = True
    sound_gen: bool = False
    sound_dim: int | None = None
    sound_latent_fps: float = 25.0
    action_gen: bool = False
    action_dim: int | None = None
    num_embodiment_domains: int = 32

    @property
    def patch_dim(self) -> int:
        return self.latent_channel * self.latent_patch_size**2

    @property
    def linear_shapes(self) -> dict[str, dict[str, tuple[int, int]]]:
        """(in, out) of each linear of a block, by group and name."""
        hidden, mlp = self.hidden_size, self.intermediate_size
        q, kv = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        gate = {"gate": (hidden, mlp)} if self.hidden_act == "silu" else {}
        return {
            "qkv": {"q": (hidden, q), "k": (hidden, kv), "v": (hidden, kv)},
            "out": {"out": (q, hidden)},
            "up": {"up": (hidden, mlp), **gate},
            "down": {"down": (mlp, hidden)},
        }

    def flop_share(self, groups: Iterable[str]) -> float:
        """The share of a tower's linear FLOPs that these groups take, named as in `layers.0.down`."""
        sizes = {group: sum(i * o for i, o in shapes.values()) for group, shapes in self.linear_shapes.items()}
        shares = {group: size / sum(sizes.values()) / self.num_hidden_layers for group, size in sizes.items()}
        return sum((shares[name.rsplit(".", 1)[1]] for name in groups), 0.0)

"""How the tensors of a block are named in a checkpoint, for each tower."""

import re
from typing import NamedTuple

from cosmos3.model.block import Tower
from cosmos3.model.config import ModelConfig

TOWERS: tuple[Tower, ...] = ("reasoner", "generator")
EMBEDDING = "embed_tokens.weight"
TEXT_HEAD = ("norm.weight", "lm_head.weight")  # Generation does not read these.
# Published FP8 checkpoints repeat each scale under ModelOpt's own names.
REDUNDANT_SUFFIXES = (".weight_quantizer._scale", ".weight_quantizer._amax", ".input_quantizer._amax")

# fmt: off
_STORED = {
    # in `Block`       reasoner                               generator
    "qkv.q":          ("self_attn.to_q",                      "self_attn.add_q_proj"),
    "qkv.k":          ("self_attn.to_k",                      "self_attn.add_k_proj"),
    "qkv.v":          ("self_attn.to_v",                      "self_attn.add_v_proj"),
    "out.out":        ("self_attn.to_out",                    "self_attn.to_add_out"),
    "up.up":          ("mlp.up_proj",                         "mlp_moe_gen.up_proj"),
    "up.gate":        ("mlp.gate_proj",                       "mlp_moe_gen.gate_proj"),
    "down.down":      ("mlp.down_proj",                       "mlp_moe_gen.down_proj"),
    "attention_norm": ("input_layernorm.weight",              "input_layernorm_moe_gen.weight"),
    "mlp_norm":       ("post_attention_layernorm.weight",     "post_attention_layernorm_moe_gen.weight"),
    "q_norm":         ("self_attn.norm_q.weight",             "self_attn.norm_added_q.weight"),
    "k_norm":         ("self_attn.norm_k.weight",             "self_attn.norm_added_k.weight"),
    "shared_k_norm":  ("self_attn.k_norm_und_for_gen.weight", ""),
}
# fmt: on
_EXPORT_PREFIX = re.compile(r"^(model\.)?(net\.)?(language_model\.(model\.)?)?")
# The parts of names that NVIDIA's framework spells otherwise.
_IN_FRAMEWORK = {
    **{f"to_{part}": f"{part}_proj" for part in "qkv"},
    **{f"add_{part}_proj": f"{part}_proj_moe_gen" for part in "qkv"},
    **{f"norm_{part}": f"{part}_norm" for part in "qk"},
    **{f"norm_added_{part}": f"{part}_norm_moe_gen" for part in "qk"},
    "to_out": "o_proj",
    "to_add_out": "o_proj_moe_gen",
    "proj_in": "vae2llm",
    "proj_out": "llm2vae",
    "action_proj_in": "action2llm",
    "action_proj_out": "llm2action",
    "audio_proj_in": "sound2llm",
    "audio_proj_out": "llm2sound",
    "audio_modality_embed": "sound_modality_embed",
    "linear_1": "mlp.0",
    "linear_2": "mlp.2",
}


def is_unread(stored: str) -> bool:
    """Whether a checkpoint may hold this tensor although generation does not read it."""
    return stored in TEXT_HEAD or stored.endswith(REDUNDANT_SUFFIXES)


def framework_name(stored: str) -> str:
    """Without the prefixes that lead to the framework's modules."""
    return ".".join(_IN_FRAMEWORK.get(part, part) for part in stored.split("."))


def diffusers_name(exported: str) -> str:
    name = f".{_EXPORT_PREFIX.sub('', exported)}."
    if not name.startswith(".visual."):  # The vision encoder has names of its own, some of them the same.
        for ours, theirs in _IN_FRAMEWORK.items():
            name = name.replace(f".{theirs}.", f".{ours}.")
    return name.strip(".")


def stored_name(tower: Tower, index: int, name: str) -> str:
    """For a linear ("qkv.q"), one of its tensors ("qkv.q.weight") or a norm of block `index`."""
    parts = name.split(".")
    return ".".join((f"layers.{index}", _STORED[".".join(parts[:2])][TOWERS.index(tower)], *parts[2:]))


class LinearSpec(NamedTuple):
    tower: Tower
    block: int
    group: str
    linear: str
    shape: tuple[int, int]  # (in, out)

    @property
    def serving_name(self) -> str:
        """The name under which a mixed checkpoint's `quantized_layers` lists it: vLLM-Omni's."""
        name = stored_name("reasoner", self.block, f"{self.group}.{self.linear}")
        if self.tower == "reasoner":
            return f"language_model.{name}"
        return f"gen_{name.replace('self_attn', 'cross_attention')}"


def linear_places(config: ModelConfig) -> dict[str, LinearSpec]:
    """Every linear of every block, by its stored name."""
    return {
        stored_name(tower, block, f"{group}.{linear}"): LinearSpec(tower, block, group, linear, shape)
        for tower in TOWERS
        for block in range(config.num_hidden_layers)
        for group, shapes in config.linear_shapes.items()
        for linear, shape in shapes.items()
    }

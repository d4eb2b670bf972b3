"""The shapes of NVIDIA's models, so that they can be planned for without a download."""

import re
import shutil
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from cosmos3.checkpoint.config import Checkpoint, open_checkpoint
from cosmos3.checkpoint.quantization import quantization_config
from cosmos3.checkpoint.shards import write_json
from cosmos3.checkpoint.source import BUILT_IN_FOLDER, Source
from cosmos3.model.config import ModelConfig
from cosmos3.quant.formats import Format
from cosmos3.quant.policy import Cosmos3MixedPrecisionConfig

NANO = ModelConfig(action_gen=True, action_dim=64)
SUPER = replace(NANO, hidden_size=5120, intermediate_size=25600, num_hidden_layers=64, num_attention_heads=64)
EDGE = replace(
    NANO,
    hidden_size=2048,
    intermediate_size=9216,
    num_hidden_layers=28,
    num_attention_heads=16,
    vocab_size=131072,
    hidden_act="relu2",
    qk_norm_for_text=False,
    use_und_k_norm_for_gen=True,
)
SHAPES = {"nano": NANO, "super": SUPER, "edge": EDGE}
WAN_VAE: dict[str, Any] = {
    **{"base_dim": 160, "decoder_base_dim": 256, "num_res_blocks": 2, "z_dim": 48, "is_residual": True},
    **{"in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16},
    **{"latents_mean": [0.0] * 48, "latents_std": [1.0] * 48},
}
NAME = re.compile(r"nvidia/Cosmos3-(Nano|Super|Edge)(-Policy-DROID|-Text2Image|-Image2Video)?(-4Step)?(-FP8)?", re.I)
FOUR_STEPS = [1.0, 15 / 16, 5 / 6, 5 / 8]
NEGATIVE_PROMPT_CHARACTERS = 15_000  # Of the one that they come with, which takes memory.


def write_configs(root: Path, config: ModelConfig, fmt: Format, vae: dict[str, Any]) -> dict[str, Any]:
    """All but the weights, which is enough to plan a run. Returns the transformer's config."""
    for part in ("scheduler", "text_tokenizer"):
        shutil.copytree(BUILT_IN_FOLDER / "dense" / part, root / part)
    stored = asdict(config) | {"_class_name": "Cosmos3OmniTransformer", "patch_latent_dim": config.patch_dim}
    if fmt is not Format.DENSE:
        stored["quantization_config"] = quantization_config(fmt, Cosmos3MixedPrecisionConfig())
    for part, values in (("vae", vae), ("transformer", stored)):
        (root / part).mkdir()
        write_json(root / part / "config.json", values)
    shutil.copy(BUILT_IN_FOLDER / "dense" / "model_index.json", root)
    return stored


def published(name: str, revision: str | None = None, quantization: str | None = None) -> Checkpoint | None:
    """It has no files, so it can be planned for but not loaded. None for a name that is not in the table."""
    match = NAME.fullmatch(name)
    if match is None:
        return None
    size, _, is_distilled, is_fp8 = match.groups()
    config = SHAPES[size.lower()]
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_configs(root, config, Format.FP8 if is_fp8 or revision == "fp8" else Format.DENSE, WAN_VAE)
        if is_distilled:
            write_json(root / "modular_model_index.json", {"distilled_sigmas": FOUR_STEPS})
        checkpoint = open_checkpoint(Source(name, revision, root), quantization)
    negative_prompt = " " * NEGATIVE_PROMPT_CHARACTERS
    profile = replace(checkpoint.profile, negative_prompt=negative_prompt, has_sound=config is not EDGE)
    return replace(checkpoint, profile=profile)

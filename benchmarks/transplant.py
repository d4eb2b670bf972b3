"""A Cosmos3 checkpoint whose towers hold SmolLM2-135M-Instruct: Hugging Face's trained weights, with their outliers.

Without norms on queries and keys the reasoner is a Llama, so transformers can check it. The generator's output means
nothing.
"""

import json
import shutil
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from cosmos3.checkpoint.names import EMBEDDING, TOWERS, stored_name
from cosmos3.checkpoint.source import BUILT_IN_FOLDER, WEIGHTS_FILE
from cosmos3.checkpoint.tokenizer import START_OF_GENERATION
from cosmos3.media.atomic import atomic_folder

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_NAMES = {
    **{f"qkv.{name}.weight": f"self_attn.{name}_proj" for name in "qkv"},
    "out.out.weight": "self_attn.o_proj",
    "up.up.weight": "mlp.up_proj",
    "up.gate.weight": "mlp.gate_proj",
    "down.down.weight": "mlp.down_proj",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
}
SAME_FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("vocab_size", "rms_norm_eps", "rope_theta"),
)
HEAD_DIM, ROPE_AXES = 64, [12, 10, 10]


def download() -> Path:
    return Path(snapshot_download(SOURCE, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"]))


def write(out: Path) -> None:
    """tiny-world lends its VAE, scheduler and defaults."""
    source = download()
    llama = json.loads((source / "config.json").read_text())
    with atomic_folder(out) as folder:
        skipped = shutil.ignore_patterns("text_tokenizer")
        shutil.copytree(BUILT_IN_FOLDER / "dense", folder, ignore=skipped, dirs_exist_ok=True)
        (folder / "text_tokenizer").mkdir()
        for name in ("tokenizer.json", "tokenizer_config.json"):  # A spare special token becomes the one we need.
            text = (source / name).read_text("utf-8").replace("<reponame>", START_OF_GENERATION)
            (folder / "text_tokenizer" / name).write_text(text, "utf-8")
        config = json.loads((file := folder / "transformer" / "config.json").read_text())
        config |= {key: llama[key] for key in SAME_FIELDS}
        config |= {"head_dim": HEAD_DIM, "qk_norm_for_text": False, "action_gen": False, "action_dim": None}
        file.write_text(json.dumps(config | {"rope_axes_dim": ROPE_AXES, "rope_scaling": {"mrope_section": ROPE_AXES}}))
        tensors = _towers(load_file(source / "model.safetensors"), llama["num_hidden_layers"])
        tensors |= _random_heads(llama["hidden_size"], config["patch_latent_dim"])
        save_file({key: t.bfloat16().clone() for key, t in tensors.items()}, folder / "transformer" / WEIGHTS_FILE)


def _towers(llama: dict[str, torch.Tensor], blocks: int) -> dict[str, torch.Tensor]:
    tensors = dict.fromkeys((EMBEDDING, "lm_head.weight"), llama["model.embed_tokens.weight"])
    tensors |= dict.fromkeys(("norm.weight", "norm_moe_gen.weight"), llama["model.norm.weight"])
    for index in range(blocks):
        for ours, theirs in LLAMA_NAMES.items():
            names = [stored_name(tower, index, ours) for tower in TOWERS]
            tensors |= dict.fromkeys(names, llama[f"model.layers.{index}.{theirs}.weight"])
        tensors |= {stored_name("generator", index, name): torch.ones(HEAD_DIM) for name in ("q_norm", "k_norm")}
    return tensors


def _random_heads(width: int, patch: int) -> dict[str, torch.Tensor]:
    rng, tensors = torch.Generator().manual_seed(0), dict[str, torch.Tensor]()
    shapes = {"proj_in": (width, patch), "proj_out": (patch, width)}
    shapes |= {"time_embedder.linear_1": (width, 256), "time_embedder.linear_2": (width, width)}
    for name, shape in shapes.items():
        tensors |= {f"{name}.weight": 0.02 * torch.randn(shape, generator=rng), f"{name}.bias": torch.zeros(shape[0])}
    return tensors

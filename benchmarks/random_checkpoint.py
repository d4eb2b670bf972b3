"""Checkpoints of real shapes and random weights, for timing and memory. They are kept in build/ and never committed."""

import functools
import math
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint, open_checkpoint
from cosmos3.checkpoint.names import EMBEDDING, TOWERS, stored_name
from cosmos3.checkpoint.quantization import quantized_tensors
from cosmos3.checkpoint.shards import Entry, Shards, write_transformer
from cosmos3.checkpoint.source import locate
from cosmos3.checkpoint.weights import Weights
from cosmos3.model.block import Block
from cosmos3.model.config import ModelConfig
from cosmos3.model.heads import Heads
from cosmos3.quant.formats import Format
from cosmos3.tools.doctor.published import WAN_VAE, write_configs

BUILD = Path(__file__).parents[1] / "build"
THIN_VAE = WAN_VAE | {"base_dim": 8, "decoder_base_dim": 8, "num_res_blocks": 1}
INPUT_AMAX = 16.0


def random_checkpoint(name: str, config: ModelConfig, fmt: Format, vae: dict[str, Any]) -> Path:
    """Every format of one config holds the same weights, rounded its own way."""
    from diffusers import AutoencoderKLWan

    if not (root := BUILD / f"{name}-{fmt}").exists():
        shutil.rmtree(scratch := root.with_suffix(".partial"), ignore_errors=True)
        stored = write_configs(scratch, config, fmt, vae)
        torch.manual_seed(0)
        AutoencoderKLWan(**vae).bfloat16().save_pretrained(scratch / "vae")
        shutil.rmtree(scratch / "transformer")
        copies = ({name: tensor.clone() for name, tensor in part.items()} for part in _tensors(config, fmt))
        write_transformer(scratch / "transformer", stored, copies)
        scratch.rename(root)
    return root


def held_checkpoints(
    folder: Path, config: ModelConfig, formats: Iterable[Format], vae: dict[str, Any], device: torch.device
) -> dict[Format, tuple[Checkpoint, Weights]]:
    """Made in seconds at any depth: `device` draws one block of each tower, and host memory holds it for all.

    Only the configs and the VAE are written to `folder`.
    """
    from diffusers import AutoencoderKLWan

    torch.manual_seed(0)
    with device:
        codec = AutoencoderKLWan(**vae).bfloat16()
    codec.cpu().save_pretrained(folder / "vae")
    held: dict[Format, tuple[Checkpoint, Weights]] = {}
    for fmt in formats:
        write_configs(folder / fmt, config, fmt, vae)
        shutil.rmtree(folder / fmt / "vae")
        (folder / fmt / "vae").symlink_to(folder / "vae")
        with device:
            tensors = {name: tensor for part in _tensors(config, fmt) for name, tensor in part.items()}
        to_host = functools.cache(Tensor.cpu)  # Pageable, as a mapped file is.
        checkpoint = open_checkpoint(locate(folder / fmt))
        shards = _HeldShards({name: to_host(tensor) for name, tensor in tensors.items()}, folder / fmt / "transformer")
        held[fmt] = checkpoint, Weights(checkpoint, shards)
    return held


class _HeldShards(Shards):
    def __init__(self, tensors: dict[str, Tensor], folder: Path) -> None:
        self.folder, self.tensors = folder, tensors
        self.entries = {name: Entry(self.folder, tuple(x.shape), x.dtype) for name, x in tensors.items()}

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        return {key: self.tensors[key] for key in keys}


def _tensors(config: ModelConfig, fmt: Format) -> Iterator[dict[str, Tensor]]:
    def random(name: str, like: Tensor) -> Tensor:
        if "norm" in name:
            return torch.ones(like.shape, dtype=torch.bfloat16)
        bound = math.sqrt(3 if name == EMBEDDING else 3 / like.shape[-1])  # Keeps activations near unit scale.
        return torch.empty(like.shape).uniform_(-bound, bound).bfloat16()

    with torch.device("meta"):
        table = torch.empty(config.vocab_size, config.hidden_size)
        top = Heads(config).state_dict() | {EMBEDDING: table, "lm_head.weight": table, "norm.weight": table[0]}
        dense = {name: Format.DENSE for group in config.linear_shapes.values() for name in group}
        blocks = {tower: Block(config, tower, dense).state_dict() for tower in TOWERS}
    yield from ({name: random(name, like)} for name, like in top.items())
    for tower in TOWERS:
        weights = {name: random(name, like) for name, like in blocks[tower].items()}
        linears = {name.removesuffix(".weight"): w for name, w in weights.items() if name.endswith(".weight")}
        block = {name: weight for name, weight in weights.items() if not name.endswith(".weight")}
        for name, weight in linears.items():
            block |= quantized_tensors(name, weight, torch.tensor(INPUT_AMAX), fmt)
        for index in range(config.num_hidden_layers):  # Blocks repeat, which changes neither time nor memory.
            yield {stored_name(tower, index, name): tensor for name, tensor in block.items()}

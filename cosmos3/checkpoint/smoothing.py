"""What `quantize` folded into norms and weights. Generating needs none of it; tensors made for the dense model do."""

import functools
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.export import write_json
from cosmos3.checkpoint.names import linear_places, stored_name
from cosmos3.checkpoint.shards import AGAIN, WEIGHTS_FILE, Shards
from cosmos3.errors import InputError

FOLDER = "smoothing"  # Apart from the transformer's files, where other readers would take it for weights.
NORMS = {"qkv": "attention_norm", "up": "mlp_norm"}  # The groups of linears that read a norm.


def write_smoothing(root: Path, factors: dict[str, Tensor], config: dict[str, Any]) -> None:
    """Store what each norm was divided by and its linears multiplied by, and say so in the transformer's `config`."""
    (root / FOLDER).mkdir()
    (root / FOLDER / WEIGHTS_FILE).write_bytes(save(factors))
    config["quantization_config"]["producer"]["smoothing_version"] = 1
    write_json(root / "transformer" / "config.json", config)


class Smoothing:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    def apply(self, name: str, dense: Tensor) -> Tensor:
        """The dense model's tensor `name`, or an adapter's first matrix for it, as this checkpoint needs it."""
        factors = self._factors.get(name)
        return dense if factors is None else dense.float() * factors.to(dense.device)

    @functools.cached_property
    def _factors(self) -> dict[str, Tensor]:
        if not self.checkpoint.quantization.is_smoothed:
            return {}
        shards, config = Shards(self.checkpoint.source, FOLDER), self.checkpoint.model
        shards.check(dict.fromkeys(shards.entries, torch.empty(config.hidden_size)))
        stored, factors = shards.read(shards.entries), dict[str, Tensor]()
        for norm, own in stored.items():
            if not (own.isfinite() & (own > 0)).all():
                raise InputError(f"{shards.entries[norm].file}: {norm} is zero, negative or not finite. {AGAIN}")
        for name, (tower, block, group, *_) in linear_places(config).items():
            if group in NORMS and (norm := stored_name(tower, block, NORMS[group])) in stored:
                factors |= {f"{name}.weight": stored[norm].clone(), norm: 1 / stored[norm]}
        return factors

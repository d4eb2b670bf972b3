"""Reading LoRA adapters as PEFT and diffusers save them."""

import copy
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cosmos3.checkpoint.names import TOWERS, stored_name
from cosmos3.checkpoint.shards import open_safetensors
from cosmos3.errors import InputError
from cosmos3.model.config import ModelConfig
from cosmos3.model.heads import Heads
from cosmos3.model.lora import Adapter, Lora
from cosmos3.request.documents import as_mapping, parse_json, read_mapping

FILE_NAMES = ("adapter_model.safetensors", "pytorch_lora_weights.safetensors")
KEY = re.compile(
    r"(?:base_model\.model\.)?(?:transformer\.)?(?P<module>.+?)\."
    r"(?:(?P<down>lora_A|lora[._]down)(?:\.\w+)?\.weight|(?P<up>lora_B|lora[._]up)(?:\.\w+)?\.weight|alpha)"
)


class _Place(NamedTuple):
    tower: str
    block: int
    group: str
    linear: str


def lora_file(path: str) -> Path:
    """The weights of the adapter at `path`, which is a file or the folder that holds one."""
    candidates = [Path(path) / name for name in FILE_NAMES] if Path(path).is_dir() else [Path(path)]
    for file in candidates:
        if file.suffix.lower() == ".safetensors" and file.is_file():
            return file
    raise InputError(f"{path}: lora_path must be a .safetensors file, or a folder with {' or '.join(FILE_NAMES)}.")


def read_adapters(path: str, config: ModelConfig) -> dict[str, Adapter]:
    """The checked adapters, by the stored name of the linear that each changes. Needs no model weights."""
    file = lora_file(path)
    parts: dict[str, dict[str, Tensor]] = {}
    with open_safetensors(file) as opened:
        settings = _settings(file, opened.metadata() or {})
        for key in opened.keys():  # noqa: SIM118  (not a mapping)
            if (match := KEY.fullmatch(key)) is None:
                raise InputError(f"{file}: {key} is not a plain LoRA tensor. Train without DoRA, biases or embeddings.")
            part = "down" if match["down"] else "up" if match["up"] else "alpha"
            parts.setdefault(match["module"], {})[part] = opened.get_tensor(key).float()
    if not parts:
        raise InputError(f"{file}: holds no tensors. Save the adapter again.")
    shapes, adapters = _linear_shapes(config), {}
    for name, tensors in parts.items():
        if name not in shapes:
            raise InputError(f"{file}: adapts {name}, which generation does not use. Train it on other layers.")
        down, up = tensors.get("down", torch.empty(0, 0)), tensors.get("up", torch.empty(0, 0))
        rank, (inputs, outputs) = len(down), shapes[name]
        if not rank or (down.shape, up.shape) != ((rank, inputs), (outputs, rank)):
            raise InputError(
                f"{file}: the factors of {name} are {list(down.shape)} and {list(up.shape)}, but must be "
                f"[rank, {inputs}] and [{outputs}, rank]. Use the checkpoint that the adapter was trained on."
            )
        alpha = float(tensors["alpha"]) if "alpha" in tensors else _alpha(settings, name, rank)
        adapters[name] = Adapter(down, up * alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank))
        if not all(factor.isfinite().all() for factor in adapters[name]):
            raise InputError(f"{file}: the factors of {name} are not finite. Save the adapter again.")
    return adapters


def load_lora(path: str, scale: float, heads: Heads) -> Lora:
    """For the model that `heads` belongs to, on its device and in its dtype."""
    config, like = heads.config, heads.proj_in.weight
    blocks: dict[str, list[dict[str, dict[str, Adapter]]]] = {
        tower: [{} for _ in range(config.num_hidden_layers)] for tower in TOWERS
    }
    places, merged = _places(config), None
    for name, (down, up) in read_adapters(path, config).items():
        if place := places.get(name):
            group = blocks[place.tower][place.block].setdefault(place.group, {})
            group[place.linear] = Adapter(down.to(like), (scale * up).to(like))
        else:
            merged = merged or copy.deepcopy(heads)
            weight = merged.get_parameter(f"{name}.weight")
            weight.add_((scale * up @ down).to(weight))
    return Lora(blocks["reasoner"], blocks["generator"], merged)


def _places(config: ModelConfig) -> dict[str, _Place]:
    return {
        stored_name(tower, block, f"{group}.{linear}"): _Place(tower, block, group, linear)
        for tower in TOWERS
        for block in range(config.num_hidden_layers)
        for group, linears in config.linear_shapes.items()
        for linear in linears
    }


def _linear_shapes(config: ModelConfig) -> dict[str, tuple[int, int]]:
    with torch.device("meta"):
        heads = {n: (m.in_features, m.out_features) for n, m in Heads(config).named_modules() if type(m) is nn.Linear}
    return heads | {name: config.linear_shapes[p.group][p.linear] for name, p in _places(config).items()}


def _settings(file: Path, metadata: dict[str, str]) -> dict[str, Any]:
    if "lora_adapter_metadata" in metadata:
        stored = as_mapping(parse_json(metadata["lora_adapter_metadata"], str(file)), str(file))
        return {key.removeprefix("transformer."): value for key, value in stored.items()}
    beside = file.with_name("adapter_config.json")
    return read_mapping(beside) if beside.exists() else {}


def _alpha(settings: dict[str, Any], name: str, rank: int) -> float:
    for pattern, alpha in (settings.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", name):  # PEFT's rule.
            return alpha
    return settings.get("lora_alpha", rank)

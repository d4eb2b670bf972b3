"""Reading LoRA adapters as the usual trainers save them."""

from pathlib import Path

import torch
from torch import Tensor, nn

from cosmos3.checkpoint.lora_names import KEY, framework_name, plain
from cosmos3.checkpoint.lora_settings import CONFIG_FILE, read_settings
from cosmos3.checkpoint.names import linear_places
from cosmos3.checkpoint.shards import open_safetensors
from cosmos3.errors import InputError, warn
from cosmos3.model.config import ModelConfig
from cosmos3.model.heads import Heads
from cosmos3.model.lora import Adapter

FILE_NAMES = ("adapter_model.safetensors", "pytorch_lora_weights.safetensors")


def lora_file(path: str) -> Path:
    """The weights of the adapter at `path`, which is a file or the folder that holds one."""
    candidates = [Path(path) / name for name in FILE_NAMES] if Path(path).is_dir() else [Path(path)]
    for file in candidates:
        if file.suffix.lower() == ".safetensors" and file.is_file():
            return file
    raise InputError(f"{path}: lora_path must be a .safetensors file, or a folder with {' or '.join(FILE_NAMES)}.")


def lora_stamp(path: str) -> tuple[int, int, bytes]:
    """Changes when the adapter's weights or its config do."""
    stat, beside = (file := lora_file(path)).stat(), file.with_name(CONFIG_FILE)
    return stat.st_mtime_ns, stat.st_size, beside.read_bytes() if beside.is_file() else b""


def read_adapters(path: str, config: ModelConfig) -> dict[str, Adapter]:
    """The checked adapters, by the stored name of the linear that each changes. Needs no model weights."""
    file, shapes, adapters = lora_file(path), _linear_shapes(config), {}
    header, parts = _read_parts(file)
    settings, in_framework = read_settings(file, header), {plain(framework_name(name)): name for name in shapes}
    names = {plain(name): name for name in shapes}
    names |= {plain(place.serving_name): name for name, place in linear_places(config).items()}
    for module, tensors in parts.items():
        if (name := names.get(plain(module)) or in_framework.get(plain(module))) is None:
            raise InputError(
                f"{file}: adapts {module}, which is none of the linears that this checkpoint generates with, such as "
                f"{next(reversed(shapes))}. Use the checkpoint that it was trained on, or remove those tensors."
            )
        if name in adapters:
            raise InputError(f"{file}: adapts {name} twice, once as {module}. Save one adapter to a file.")
        down, up = tensors.get("down", torch.empty(0, 0)), tensors.get("up", torch.empty(0, 0))
        rank, (inputs, outputs) = len(down), shapes[name]
        if not rank or (down.shape, up.shape) != ((rank, inputs), (outputs, rank)):
            raise InputError(
                f"{file}: the factors of {module} are {list(down.shape)} and {list(up.shape)}, but must be "
                f"[rank, {inputs}] and [{outputs}, rank]. Use the checkpoint that the adapter was trained on."
            )
        alpha = float(tensors["alpha"]) if "alpha" in tensors else None
        adapters[name] = Adapter(down, up * settings.scale(module, rank, alpha))
        if not all(factor.isfinite().all() for factor in adapters[name]):
            raise InputError(f"{file}: the factors of {module} are not finite. Save the adapter again.")
    if settings.lora_alpha is None and not any("alpha" in tensors for tensors in parts.values()):
        fix = f"so alpha is taken to equal the rank. Set lora_alpha in an {CONFIG_FILE} beside it"
        if any(plain(module) not in names for module in parts):
            warn(f"{file}: does not store its alpha, {fix}: NVIDIA's framework trains with 32 by default.")
        elif (trained := header.get("ss_network_alpha")) and trained.removesuffix(".0") != str(rank):
            warn(f"{file}: ss_network_alpha is {trained}, but converters fold that into the factors, {fix} if not.")
    return adapters


def _read_parts(file: Path) -> tuple[dict[str, str], dict[str, dict[str, Tensor]]]:
    """The header, and each module's "down", "up" and "alpha"."""
    parts: dict[str, dict[str, Tensor]] = {}
    with open_safetensors(file) as opened:
        for key in opened.keys():  # noqa: SIM118  (not a mapping)
            if (match := KEY.fullmatch(key)) is None:
                raise InputError(
                    f"{file}: {key} is not a plain LoRA tensor. Save the factors alone, and train without DoRA, LoHa, "
                    "LoKr, biases or embeddings."
                )
            part, tensor = "down" if match["down"] else "up" if match["up"] else "alpha", opened.get_tensor(key)
            if part in (tensors := parts.setdefault(match["module"], {})):
                raise InputError(f"{file}: adapts {match['module']} twice, once in {key}. Save one adapter to a file.")
            if tensor.numel() != 1 if part == "alpha" else tensor.ndim != 2:
                raise InputError(f"{file}: {key} has the shape {list(tensor.shape)}. Save the adapter again.")
            tensors[part] = tensor.float()
        if not parts:
            raise InputError(f"{file}: holds no tensors. Save the adapter again.")
        return opened.metadata() or {}, parts


def _linear_shapes(config: ModelConfig) -> dict[str, tuple[int, int]]:
    with torch.device("meta"):
        heads = {n: (m.in_features, m.out_features) for n, m in Heads(config).named_modules() if type(m) is nn.Linear}
    return heads | {name: place.shape for name, place in linear_places(config).items()}

"""LoRA adapters are read as the usual trainers save them.

`lora_path` is a `.safetensors` file, or a folder with `adapter_model.safetensors` or
`pytorch_lora_weights.safetensors`. Its tensors may be named as in PEFT, diffusers, ComfyUI (`diffusion_model.…`), kohya
and musubi (`lora_unet_…`), vLLM-Omni, or NVIDIA's framework (`q_proj_moe_gen`).

An adapter's effect is scaled by its alpha, which is the first of these that exists:

1. A layer's `.alpha` tensor.
2. The header's `lora_adapter_metadata`, `lora_alpha`, `network_alpha` or `alpha`. A prefix such as `transformer.` may
   come before each name. `ss_network_alpha` is not applied, because converters fold it into the factors.
3. `lora_alpha` in an `adapter_config.json` beside the file. NVIDIA's framework stores no alpha, so write yours there.
4. The rank.

An adapter and its config count as inputs. If either changes, the next request sees it, and a batch makes the sample
again. DoRA, trained biases and embeddings, and PEFT's variants such as aLoRA are refused. So are PiSSA, OLoRA and the
like, unless they were saved as plain LoRA.
"""

import ast
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import FiniteFloat
from torch import Tensor, nn

from cosmos3.checkpoint.names import framework_name, linear_places
from cosmos3.checkpoint.shards import open_safetensors
from cosmos3.checkpoint.source import ADAPTER_FILES, cached_digest
from cosmos3.errors import InputError, warn
from cosmos3.model.config import ModelConfig
from cosmos3.model.heads import Heads
from cosmos3.model.lora import Adapter
from cosmos3.request.documents import as_mapping, read_mapping, validated

KEY = re.compile(
    r"(?:base_model\.model\.)?(?:transformer\.)?(?P<module>.+?)[._]"
    r"(?:(?:(?P<down>lora_A|lora[._]down)|(?P<up>lora_B|lora[._]up))(?:(?:\.\w+)?\.weight)?|(?<=\.)alpha)"
)
# Of PEFT, diffusers, ComfyUI, kohya and musubi, LyCORIS, NVIDIA's framework, and torch's own wrappers.
PREFIXES = re.compile(
    r"^((base_model|transformer|diffusion_model|lora|unet|lycoris|net|language_model|model|module)_)+"
)
WRAPPERS = re.compile(r"_(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)\.")
CONFIG_FILE = "adapter_config.json"
# Not kohya's `ss_network_alpha`: musubi's converter folds it into the factors, but keeps the header.
OTHER_ALPHAS = ("network_alpha", "alpha")
SETTING_PREFIXES = re.compile(r"^((base_model|transformer|diffusion_model|dit|lora|unet|net|model|module)\.)+")
METADATA = "lora_adapter_metadata"  # diffusers' copy of the whole config.
# PEFT's variants whose tensors look like a plain adapter's, and its initialisations that alter the base weights.
VARIANTS = ("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "use_bdlora", "use_qalora")
ALTERS_BASE = ("pissa", "olora", "corda", "astra", "lora_ga")


def lora_file(path: str) -> Path:
    """The weights of the adapter at `path`, which is a file or the folder that holds one."""
    candidates = [Path(path) / name for name in ADAPTER_FILES] if Path(path).is_dir() else [Path(path)]
    for file in candidates:
        if file.suffix.lower() == ".safetensors" and file.is_file():
            return file
    raise InputError(f"{path}: lora_path must be a .safetensors file, or a folder with {' or '.join(ADAPTER_FILES)}.")


def lora_digests(path: str) -> tuple[str, str]:
    """Of the adapter's weights, and of its config. The second is empty if it has none."""
    file = lora_file(path)
    beside = file.with_name(CONFIG_FILE)
    return cached_digest(file), cached_digest(beside) if beside.is_file() else ""


def read_adapters(path: str, config: ModelConfig) -> dict[str, Adapter]:
    """The checked adapters, by the stored name of the linear that each changes. Needs no model weights."""
    file = lora_file(path)
    header, parts = _read_parts(file)
    settings = _read_settings(file, header)
    shapes = _linear_shapes(config)
    in_framework = {_plain(framework_name(name)): name for name in shapes}
    names = {_plain(name): name for name in shapes}
    names |= {_plain(place.serving_name): name for name, place in linear_places(config).items()}
    adapters = {}
    for module, tensors in parts.items():
        if (name := names.get(_plain(module)) or in_framework.get(_plain(module))) is None:
            raise InputError(
                f"{file}: adapts {module}, which is none of the linears that this checkpoint generates with, such as "
                f"{next(reversed(shapes))}. Use the checkpoint that it was trained on, or remove those tensors."
            )
        if name in adapters:
            raise InputError(f"{file}: adapts {name} twice, once as {module}. Save one adapter to a file.")
        down, up = tensors.get("down", torch.empty(0, 0)), tensors.get("up", torch.empty(0, 0))
        rank = len(down)
        inputs, outputs = shapes[name]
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
        if any(_plain(module) not in names for module in parts):
            warn(f"{file}: does not store its alpha, {fix}: NVIDIA's framework trains with 32 by default.")
        elif (trained := header.get("ss_network_alpha")) and trained.removesuffix(".0") != str(rank):
            warn(f"{file}: ss_network_alpha is {trained}, but converters fold that into the factors, {fix} if not.")
        elif unread := [key for key in header if key.endswith("alpha") and key != "ss_network_alpha"]:
            warn(f"{file}: {unread[0]} is {header[unread[0]]:.20}, but that name is unknown, {fix}.")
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
            part = "down" if match["down"] else "up" if match["up"] else "alpha"
            tensor = opened.get_tensor(key)
            if part in (tensors := parts.setdefault(match["module"], {})):
                raise InputError(f"{file}: adapts {match['module']} twice, once in {key}. Save one adapter to a file.")
            if tensor.numel() != 1 if part == "alpha" else tensor.ndim != 2:
                raise InputError(f"{file}: {key} has the shape {list(tensor.shape)}. Save the adapter again.")
            tensors[part] = tensor.to(torch.float32, copy=True)  # A mapped one would change with its file.
        if not parts:
            raise InputError(f"{file}: holds no tensors. Save the adapter again.")
        return opened.metadata() or {}, parts


def _linear_shapes(config: ModelConfig) -> dict[str, tuple[int, int]]:
    with torch.device("meta"):
        heads = {n: (m.in_features, m.out_features) for n, m in Heads(config).named_modules() if type(m) is nn.Linear}
    return heads | {name: place.shape for name, place in linear_places(config).items()}


def _plain(module: str) -> str:
    """Without prefixes, and with underscores for dots: kohya writes them so, which cannot be undone."""
    return PREFIXES.sub("", WRAPPERS.sub("", module).replace(".", "_"))


@dataclass(frozen=True)
class LoraSettings:
    lora_alpha: FiniteFloat | None = None
    alpha_pattern: dict[re.Pattern[str], FiniteFloat] | None = None
    use_rslora: bool | None = None

    def scale(self, module: str, rank: int, own_alpha: float | None) -> float:
        patterns = (self.alpha_pattern or {}).items()
        matched = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key.pattern})", module))  # PEFT's rule.
        alpha = next(alpha for alpha in (own_alpha, *matched, self.lora_alpha, rank) if alpha is not None)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _read_settings(file: Path, header: dict[str, str]) -> LoraSettings:
    """The header is the file's own, so it beats a config that may be a neighbour's."""
    beside = file.with_name(CONFIG_FILE)
    in_config = _plain_settings(read_mapping(beside) if beside.exists() else {})
    own = {name: _from_text(text) for name, text in _plain_settings(header).items()}
    metadata = _plain_settings(as_mapping(own.pop(METADATA, {}), f"{file}: {METADATA}"))
    if "lora_alpha" in metadata:
        settings = _checked(own | metadata, file)
    else:
        _checked(in_config, beside)  # So that a fault is blamed on the file that has it.
        settings = _checked(in_config | own | metadata, file)
    if "lora_alpha" in in_config and _checked(in_config, beside).lora_alpha != settings.lora_alpha:
        warn(f"{beside}: lora_alpha has no effect, as {file.name} has its own, {settings.lora_alpha}. Use lora_scale.")
    return settings


def _plain_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Without the prefixes that name the model, and with one name for alpha."""
    settings = {SETTING_PREFIXES.sub("", key): value for key, value in stored.items()}
    for name in OTHER_ALPHAS:
        if name in settings:
            settings.setdefault("lora_alpha", settings[name])
    return settings


def _from_text(text: str) -> Any:
    """A header holds only text: JSON, or a value as Python prints it."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(text)
    return text


def _checked(stored: dict[str, Any], file: Path) -> LoraSettings:
    if variant := next(filter(stored.get, VARIANTS), None):
        raise InputError(f"{file}: {variant} is set, but only plain LoRA is implemented. Train without it.")
    if str(start := stored.get("init_lora_weights")).lower().startswith(ALTERS_BASE):
        raise InputError(
            f"{file}: init_lora_weights is {start!r}, so the adapter fits only the base weights that it altered. "
            "Save it with PEFT's path_initial_model_for_weight_conversion."
        )
    return validated(LoraSettings, stored, file, "Correct it, or save the adapter again.")

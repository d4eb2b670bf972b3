"""How strong an adapter is, as its header or the `adapter_config.json` beside it says."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import FiniteFloat

from cosmos3.checkpoint.validation import validated
from cosmos3.errors import InputError, warn
from cosmos3.request.documents import as_mapping, parse_json, read_mapping

CONFIG_FILE = "adapter_config.json"
# Weakest first. Not kohya's `ss_network_alpha`: musubi's converter folds it into the factors, but keeps the header.
IN_HEADER = {**dict.fromkeys(("alpha", "network_alpha", "lora_alpha"), "lora_alpha"), "use_rslora": "use_rslora"}
# PEFT's variants whose tensors look like a plain adapter's, and its initialisations that alter the base weights.
VARIANTS = ("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "use_bdlora", "use_qalora")
ALTERS_BASE = ("pissa", "olora", "corda", "astra", "lora_ga")


@dataclass(frozen=True)
class Settings:
    lora_alpha: FiniteFloat | None = None
    alpha_pattern: dict[re.Pattern[str], FiniteFloat] | None = None
    use_rslora: bool | None = None

    def scale(self, module: str, rank: int, own_alpha: float | None) -> float:
        patterns = (self.alpha_pattern or {}).items()
        matched = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key.pattern})", module))  # PEFT's rule.
        alpha = next(alpha for alpha in (own_alpha, *matched, self.lora_alpha, rank) if alpha is not None)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_settings(file: Path, header: dict[str, str]) -> Settings:
    """The header is the file's own, so it beats a config that may be a neighbour's."""
    beside = file.with_name(CONFIG_FILE)
    in_config = read_mapping(beside) if beside.exists() else {}
    if "lora_adapter_metadata" in header:  # diffusers' copy of the whole config.
        stored = as_mapping(parse_json(header["lora_adapter_metadata"], str(file)), str(file))
        settings = _checked({key.removeprefix("transformer."): value for key, value in stored.items()}, file)
    else:
        own = {field: header[key] for key, field in IN_HEADER.items() if key in header}
        settings = replace(_checked(in_config, beside), **{key: getattr(_checked(own, file), key) for key in own})
    if "lora_alpha" in in_config and _checked(in_config, beside).lora_alpha != settings.lora_alpha:
        warn(f"{beside}: lora_alpha has no effect, as {file.name} has its own, {settings.lora_alpha}. Use lora_scale.")
    return settings


def _checked(stored: dict[str, Any], file: Path) -> Settings:
    if variant := next(filter(stored.get, VARIANTS), None):
        raise InputError(f"{file}: {variant} is set, but only plain LoRA is implemented. Train without it.")
    if str(start := stored.get("init_lora_weights")).lower().startswith(ALTERS_BASE):
        raise InputError(
            f"{file}: init_lora_weights is {start!r}, so the adapter fits only the base weights that it altered. "
            "Save it with PEFT's path_initial_model_for_weight_conversion."
        )
    return validated(Settings, stored, file, "Correct it, or save the adapter again.")

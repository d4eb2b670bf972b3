"""Writing a transformer in the published layout, a shard at a time."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from cosmos3.checkpoint.quantization import StepPolicy
from cosmos3.checkpoint.shards import INDEX_FILE, WEIGHTS_FILE
from cosmos3.quant.formats import NVFP4_BLOCK, Format
from cosmos3.quant.gptq import Hessian
from cosmos3.quant.policy import Cosmos3MixedPrecisionConfig
from cosmos3.quant.registry import LINEARS

SHARD_BYTES = 2**30
DENSE_MODULES = (
    *("proj_in", "proj_out", "time_embedder*", "audio_proj_in", "audio_proj_out", "action_proj_in"),
    *("action_proj_out", "lm_head", "model.visual*", "visual*"),
)


def quantized_tensors(
    name: str, weight: Tensor, input_amax: Tensor, fmt: Format, hessian: Hessian | None = None
) -> dict[str, Tensor]:
    return {f"{name}.{suffix}": tensor for suffix, tensor in LINEARS[fmt].export(weight, input_amax, hessian).items()}


def quantization_config(fmt: Format, policy: Cosmos3MixedPrecisionConfig | None) -> dict[str, Any]:
    config: dict[str, Any] = {"quant_algo": fmt.name, "producer": {"name": "cosmos3"}, "ignore": list(DENSE_MODULES)}
    if policy is not None:
        config["runtime"] = {"diffusion_step_policy": StepPolicy.of(policy).model_dump()}
    if "quant_type" in LINEARS[fmt].declaration:  # diffusers' field, which comes with its own list of dense modules.
        config["modules_to_not_convert"] = [name.rstrip("*") for name in DENSE_MODULES if "." not in name]
    return config | LINEARS[fmt].declaration


def declaration(formats: Mapping[str, Format], policy: Cosmos3MixedPrecisionConfig | None) -> dict[str, Any]:
    """For linears in these formats, by `Place.serving_name`. Several make ModelOpt's mixed form."""
    first, *others = used = dict.fromkeys(formats.values())
    if not others:
        return quantization_config(first, policy)
    groups, layers = {}, dict[str, Any]()
    for index, fmt in enumerate(used):
        names = sorted(name for name in formats if formats[name] is fmt)
        groups[f"group_{index}"] = LINEARS[fmt].declaration["config_groups"]["group_0"] | {"targets": names}
        grouping = {"group_size": NVFP4_BLOCK} if fmt is Format.NVFP4 else {}
        layers |= dict.fromkeys(names, {"quant_algo": fmt.name} | grouping)
    mixed = {"quant_algo": "MIXED_PRECISION", "config_groups": groups, "quantized_layers": layers}
    return quantization_config(Format.NVFP4, policy) | mixed


def write_transformer(folder: Path, config: dict[str, Any], parts: Iterable[dict[str, Tensor]]) -> None:
    """`parts` is read lazily, and no more than a shard of it is held."""
    folder.mkdir(parents=True)
    written: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        save_file(pending, folder / str(len(written)), metadata={"format": "pt"})
        written.append(list(pending))
        pending.clear()

    for part in parts:
        if sum(tensor.nbytes for tensor in pending.values()) >= SHARD_BYTES:
            flush()
        pending.update({name: tensor.contiguous() for name, tensor in part.items()})
        total += sum(tensor.nbytes for tensor in part.values())
    flush()
    weight_map: dict[str, str] = {}
    write_json(folder / "config.json", config)
    for index, names in enumerate(written):
        numbered = WEIGHTS_FILE.replace(".", f"-{index + 1:05d}-of-{len(written):05d}.")
        file = (folder / str(index)).rename(folder / (numbered if len(written) > 1 else WEIGHTS_FILE))
        file.chmod((folder / "config.json").stat().st_mode)  # safetensors makes its files private.
        weight_map |= dict.fromkeys(names, file.name)
    if len(written) > 1:
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")

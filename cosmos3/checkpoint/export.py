"""Writing a transformer in the published layout, a shard at a time."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from cosmos3.checkpoint.quantization import INT8_FORMAT_VERSION, StepPolicy
from cosmos3.checkpoint.shards import INDEX_FILE, WEIGHTS_FILE
from cosmos3.quant import gptq
from cosmos3.quant.formats import FP8_MAX, NVFP4_BLOCK, Format
from cosmos3.quant.policy import Cosmos3MixedPrecisionConfig
from cosmos3.quant.registry import LINEARS

SHARD_BYTES = 2**30
DENSE_MODULES = (
    *("proj_in", "proj_out", "time_embedder*", "audio_proj_in", "audio_proj_out", "action_proj_in"),
    *("action_proj_out", "lm_head", "model.visual*", "visual*"),
)


def quantized_tensors(
    name: str, weight: Tensor, input_amax: Tensor, fmt: Format, grams: Tensor | None = None
) -> dict[str, Tensor]:
    """All that a checkpoint stores for the linear `name`. With its inputs' `grams`, GPTQ rounds it."""
    tensors = LINEARS[fmt].pack(weight, input_amax)
    if grams is not None:
        tensors["weight"] = gptq.codes(fmt, weight, tensors, grams)
    if fmt is Format.FP8:  # NVIDIA's FP8 checkpoints repeat the scales under ModelOpt's own names.
        tensors["weight_quantizer._scale"] = tensors["weight_scale"].clone()
        tensors["weight_quantizer._amax"] = tensors["weight_scale"] * FP8_MAX
        tensors["input_quantizer._amax"] = tensors["input_scale"] * FP8_MAX
    return {f"{name}.{suffix}": tensor for suffix, tensor in tensors.items()}


def quantization_config(fmt: Format, policy: Cosmos3MixedPrecisionConfig | None) -> dict[str, Any]:
    config: dict[str, Any] = {"quant_algo": fmt.name, "producer": {"name": "cosmos3"}, "ignore": list(DENSE_MODULES)}
    if policy is not None:
        config["runtime"] = {"diffusion_step_policy": StepPolicy.of(policy).model_dump()}
    if fmt is Format.INT8:
        return config | {"quant_method": "cosmos3", "format_version": INT8_FORMAT_VERSION}
    numbers: dict[str, Any] = {"dynamic": False, "num_bits": fmt.bits, "type": "float"}
    if fmt is Format.NVFP4:
        numbers["group_size"] = config["group_size"] = NVFP4_BLOCK
    else:
        unconverted = [name.rstrip("*") for name in DENSE_MODULES if "." not in name]
        config |= {"quant_type": "FP8_FP8", "weight_only": False, "modules_to_not_convert": unconverted}
        config["calib_cfg"] = {"method": "max"}
    group = {"input_activations": numbers, "weights": numbers, "targets": ["Linear"]}
    return config | {"quant_method": "modelopt", "config_groups": {"group_0": group}}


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

"""The folder that NVIDIA's `cosmos_framework.scripts.export_model` writes after training loads without conversion.

This follows the framework's source, and has run only on small exports that our tests write.

An export holds the transformer and its training settings. The VAE, the tokenizers, the scheduler and the model's sizes
come from its base model, whose own transformer is not downloaded. The record names it as `run.base_model` and
`run.base_commit`. To choose it yourself, set `base_model` in the export's `cosmos3_defaults.json`. A relative path
starts at the export, and `base_revision` pins a Hub name.

- LoRA factors beside a weight are merged at load, with the run's `lora_alpha`. The merged weights stay in host memory.
- A distilled export brings its own schedule, and an Edge policy its own defaults.
- Causal exports, LiDAR and modality embeddings for vision are refused. So is `cosmos3 quantize` on an export.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import AliasPath, BaseModel, Field, FiniteFloat, PositiveInt
from torch import Tensor

from cosmos3.checkpoint.causal import MANIFEST
from cosmos3.checkpoint.names import diffusers_name
from cosmos3.checkpoint.shards import AGAIN, Shards
from cosmos3.checkpoint.source import EXPORT_WEIGHTS, Source
from cosmos3.errors import InputError
from cosmos3.request.documents import read_mapping, validated

VISUAL = "visual."
INFERENCE = "rectified_flow_inference_config"
TEXT_MODEL = ("vlm_config", "model_instance", "config")


class _Expert(BaseModel):
    patch_spatial: PositiveInt = 2
    timestep_range: FiniteFloat = 1.0
    # Diffusers' layout has no place for other values of these.
    enable_vision_modality_embeddings: Literal[False] = False
    enable_media_modality_embedding: Literal[False] = False
    vision_temporal_position_mode: Literal["latent_index"] = "latent_index"


class _FixedSteps(BaseModel):
    t_list: list[float]
    sample_type: Literal["sde", "ode"] = "sde"


class _Training(BaseModel):
    """Of `model.config`, what diffusers names otherwise or has no name for."""

    diffusion_expert_config: _Expert
    state_ch: PositiveInt
    max_action_dim: PositiveInt
    qk_norm_for_text: bool = Field(True, validation_alias=AliasPath(*TEXT_MODEL, "qk_norm_for_text"))
    use_und_k_norm_for_gen: bool = Field(False, validation_alias=AliasPath(*TEXT_MODEL, "use_und_k_norm_for_gen"))
    timesteps: PositiveInt = Field(1000, validation_alias=AliasPath(INFERENCE, "num_train_timesteps"))
    fixed_step_sampler_config: _FixedSteps | None = None
    lidar_state_ch: None = None
    lora_alpha: FiniteFloat = 32


def _training(source: Source) -> tuple[_Training, dict[str, Any]]:
    file = source.root / "config.json"
    stored = read_mapping(file)["model"].get("config")
    return validated(_Training, stored, file, "cosmos3 cannot run such an export.", "model", "config"), stored


def transformer_config(source: Source) -> tuple[dict[str, Any], Path]:
    """As `transformer/config.json` would hold it, and the file to name in errors."""
    file = source.parts.root / "transformer" / "config.json"
    config = read_mapping(file)
    if source.base is None:
        return config, file
    training, stored = _training(source)
    expert = training.diffusion_expert_config
    config = {name: value for name, value in config.items() if name not in ("quantization_config", MANIFEST)}
    config |= stored | stored["diffusion_expert_config"]  # Most settings have the same names.
    config |= {
        "latent_channel": training.state_ch,
        "latent_patch_size": expert.patch_spatial,
        "patch_latent_dim": training.state_ch * expert.patch_spatial**2,
        "action_dim": training.max_action_dim,
        "timestep_scale": expert.timestep_range / training.timesteps,
        "qk_norm_for_text": training.qk_norm_for_text,
        "use_und_k_norm_for_gen": training.use_und_k_norm_for_gen,
    }
    return config, source.root / "config.json"


def scheduler_config(source: Source) -> dict[str, Any]:
    config = read_mapping(source.parts.root / "scheduler" / "scheduler_config.json")
    if source.base is None:
        return config
    training, _ = _training(source)
    if (fixed := training.fixed_step_sampler_config) is None:
        if config.get("fixed_step_sampler_config"):
            raise InputError(f"{source.name}: is not distilled, but {source.base.name} is. Name another base_model.")
        return config
    return {
        "_class_name": "FlowMatchEulerDiscreteScheduler",
        "num_train_timesteps": training.timesteps,
        "stochastic_sampling": fixed.sample_type == "sde",
        "fixed_step_sampler_config": fixed.model_dump(),
    }


class ExportShards(Shards):
    """Under diffusers' names. A weight with LoRA factors beside it is merged when it is first read, and then kept."""

    def __init__(self, source: Source) -> None:
        self.stored = Shards(source, "", EXPORT_WEIGHTS)
        self.folder, self.alpha = self.stored.folder, _training(source)[0].lora_alpha
        self.names = {diffusers_name(key): key for key in self.stored.entries}
        self.visual = [name for name in self.names if name.startswith(VISUAL)]
        self.factors: dict[str, list[str]] = {}
        for linear in {name.partition(".lora_")[0] for name in self.names if ".lora_" in name}:
            self.factors[f"{linear}.weight"] = self._factors_of(linear)
        hidden = {*self.visual, *(name for pair in self.factors.values() for name in pair)}
        self.entries = {name: self.stored.entries[key] for name, key in self.names.items() if name not in hidden}
        self._merged: dict[str, Tensor] = {}

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        keys = list(keys)
        stored = self.stored.read(self.names[key] for key in keys)
        tensors = {key: stored[self.names[key]] for key in keys}
        for key in tensors.keys() & self.factors.keys():
            if key not in self._merged:
                down, up = (factor.float() for factor in self.read(self.factors[key]).values())
                merged = torch.addmm(tensors[key].float(), up, down, alpha=self.alpha / len(down))
                self._merged[key] = merged.to(tensors[key].dtype)
            tensors[key] = self._merged[key]
        return tensors

    def _factors_of(self, linear: str) -> list[str]:
        names = [f"{linear}.{part}" for part in ("weight", "lora_A.weight", "lora_B.weight")]
        match [self.stored.entries[self.names[name]].shape for name in names if name in self.names]:
            case [weight, (rank, inputs), (outputs, same)] if weight == (outputs, inputs) and rank == same > 0:
                return names[1:]
        raise InputError(f"{self.folder}: {linear} lacks a weight, a lora_A and a lora_B that fit together. {AGAIN}")

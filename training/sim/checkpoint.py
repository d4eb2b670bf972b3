"""Writes tiny-sim in the format of Cosmos3-Nano-Sim-Bimanual: tiny-world's files, with a manifest and new weights."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from diffusers import Cosmos3OmniTransformer, FlowMatchEulerDiscreteScheduler
from safetensors.torch import save

from training.checkpoint import CHECKPOINT as TINY_WORLD
from training.scenes import FPS, FRAMES, SIZE
from training.sim.model import ACTIONS, RECENT, SIGMAS, SINKS
from training.tokenizer import CHAT_TEMPLATE
from training.transformer import ACTION_WIDTH, PUSHT
from training.vae import STRIDE

CHECKPOINT = TINY_WORLD.parent.parent / "tiny_sim"
CACHE = SINKS + RECENT + 1  # It counts the frame being made.
SAMPLER = {"sample_type": "sde", "t_list": SIGMAS}
# The vocabulary has its words in lower case only.
LOWER_CASE_TEMPLATE = CHAT_TEMPLATE.replace("turn.content", "(turn.content | lower)")


def digest(value: dict[str, Any]) -> str:
    """As NVIDIA's exporter signs the parts of a manifest."""
    return hashlib.sha256(json.dumps(value, separators=(",", ":"), sort_keys=True).encode()).hexdigest()


def conditioning(config: dict[str, Any]) -> dict[str, Any]:
    identity = {"type": "affine", "offset": [0.0] * ACTION_WIDTH, "scale": [1.0] * ACTION_WIDTH, "forward_clamp": False}
    normalizer = {"schema_version": 1, "method": "identity", "transform": identity, "derivation": {}}
    layout = {"id": "pusht_xy_v1", "fields": [{"name": "push", "offset": 0, "size": ACTION_WIDTH}]}
    pusht = {"domain_id": PUSHT, "raw_action_dim": ACTION_WIDTH, "layout": layout}
    contract = {
        "schema_version": 3,
        "action_tokens_per_frame": ACTIONS,
        "model_action_dim": config["action_dim"],
        "num_embodiment_domains": config["num_embodiment_domains"],
        "default_embodiment": "pusht",
        "padding": {"stage": "after_normalization", "value": 0.0},
    }
    return contract | {
        "mode": "action",
        "embodiments": {"pusht": pusht | {"normalizer": normalizer | {"transform_sha256": digest(normalizer)}}},
        "contract_sha256": digest(
            contract | {"embodiments": {"pusht": pusht | {"normalizer_sha256": digest(normalizer)}}}
        ),
    }


def manifest(config: dict[str, Any], weights: bytes, steps: int) -> dict[str, Any]:
    return {
        "schema_version": 1,
        "checkpoint_id": "tiny-sim",
        "checkpoint_iteration": steps,
        "checkpoint_hash": hashlib.sha256(weights).hexdigest(),
        "attention_mode": "three_way",
        "video_temporal_causal": True,
        "chunk_size": 1,  # A person steers it, and two latent frames take the shape across most of the room.
        "window_frames": CACHE,
        "sink_frames": SINKS,
        "text_cache_max_len": 512,
        "fixed_step_sampler_config": SAMPLER | {"num_train_timesteps": 1000},
        "latent_patch_size": config["latent_patch_size"],
        "vae_spatial_compression_factor": STRIDE,
        "temporal_compression_factor": ACTIONS,
        "temporal_modality_margin": config["unified_3d_mrope_temporal_modality_margin"],
        "unified_3d_mrope_reset_spatial_ids": True,
        "base_fps": float(config["base_fps"]),
        "enable_fps_modulation": True,
        "conditioning": conditioning(config),
    }


def write_checkpoint(model: Cosmos3OmniTransformer, steps: int, folder: Path) -> None:
    for part in ("vae", "text_tokenizer"):
        shutil.copytree(TINY_WORLD / part, folder / part, dirs_exist_ok=True)
    (folder / "text_tokenizer" / "chat_template.jinja").write_text(LOWER_CASE_TEMPLATE)
    weights = save({name: value.to(torch.bfloat16) for name, value in model.state_dict().items()}, {"format": "pt"})
    config, index = (
        json.loads((TINY_WORLD / name).read_text()) for name in ("transformer/config.json", "model_index.json")
    )
    scheduler = FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
    files = {
        "model_index.json": index
        | {"_class_name": "Cosmos3NanoSimBimanualPipeline", "scheduler": ["diffusers", type(scheduler).__name__]},
        "config.json": {"model": {"config": {"kv_cache_inference_size": CACHE, "attention_sink_size": SINKS}}},
        "cosmos3_defaults.json": {
            "format_version": 1,
            "defaults": {"height": SIZE, "width": SIZE, "num_frames": FRAMES, "fps": FPS},
        },
        "scheduler/scheduler_config.json": json.loads(scheduler.to_json_string())
        | {"fixed_step_sampler_config": SAMPLER},
        "transformer/config.json": config
        | {
            "joint_attn_implementation": "three_way",
            "video_temporal_causal": True,
            "cosmos3_nano_sim_bimanual": manifest(config, weights, steps),
        },
    }
    for name, value in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")
    (folder / "transformer" / "diffusion_pytorch_model.safetensors").write_bytes(weights)

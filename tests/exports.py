"""Training exports, named and configured as `export_model` of NVIDIA's framework (commit 5eee9ed) writes them."""

import json
import re

from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file

OUTSIDE_THE_TEXT_MODEL = {
    "proj_in": "vae2llm",
    "proj_out": "llm2vae",
    "action_proj_in": "action2llm",
    "action_proj_out": "llm2action",
    "action_modality_embed": "action_modality_embed",
    "audio_proj_in": "sound2llm",
    "audio_proj_out": "llm2sound",
    "audio_modality_embed": "sound_modality_embed",
    "time_embedder": "time_embedder",
    "lm_head": "language_model.lm_head",
}
INSIDE = [
    (r"\.to_([qkv])\.", r".\1_proj."),
    (r"\.add_([qkv])_proj\.", r".\1_proj_moe_gen."),
    (r"\.to_out\.", ".o_proj."),
    (r"\.to_add_out\.", ".o_proj_moe_gen."),
    (r"\.norm_([qk])\.", r".\1_norm."),
    (r"\.norm_added_([qk])\.", r".\1_norm_moe_gen."),
    (r"\.linear_1\.", ".mlp.0."),
    (r"\.linear_2\.", ".mlp.2."),
]


def exported_name(name):
    first, dot, rest = name.partition(".")
    name = OUTSIDE_THE_TEXT_MODEL.get(first, f"language_model.model.{first}") + dot + rest
    for pattern, replacement in INSIDE:
        name = re.sub(pattern, replacement, name)
    return f"model.net.{name}"


def training_config(config):
    """For the model that this `transformer/config.json` describes."""
    text_model = "Nemotron-2B-Dense-VL" if config["hidden_act"] == "relu2" else "Qwen3-VL-8B-Instruct"
    instance = {name: config[name] for name in ("qk_norm_for_text", "use_und_k_norm_for_gen")}
    instance["base_config"] = {"json_file": f"cosmos3://vfm/models/vlm/configs/{text_model}.json"}
    expert = {name: value for name, value in config.items() if re.match("unified_3d|base_fps|enable_fps", name)}
    expert |= {"patch_spatial": config["latent_patch_size"], "timestep_range": config["timestep_scale"] * 1000}
    same = ("action_gen", "sound_gen", "sound_dim", "sound_latent_fps", "num_embodiment_domains")
    return {name: config[name] for name in same} | {
        "_type": "omni_mot_model_config",
        "diffusion_expert_config": expert,
        "fixed_step_sampler_config": None,
        "joint_attn_implementation": "two_way",
        "lora_enabled": False,
        "lora_alpha": 32,
        "lora_rank": 16,
        "max_action_dim": config["action_dim"],
        "natten_parameter_list": None,
        "rectified_flow_inference_config": {"num_train_timesteps": 1000, "shift": 1},
        "state_ch": config["latent_channel"],
        "video_temporal_causal": False,
        "vlm_config": {"model_instance": {"config": instance}},
    }


def write_export(twin, root, base=None, more=None, **settings):
    """Of the checkpoint `twin`. `more` holds further tensors, by their exported names."""
    root.mkdir()
    files = (twin / "transformer").glob("*.safetensors")
    tensors = {exported_name(name): tensor for file in files for name, tensor in load_file(file).items()}
    save_torch_state_dict(tensors | (more or {}), root, max_shard_size="1MB")
    training = training_config(json.loads((twin / "transformer/config.json").read_text())) | settings
    model = {"_target": "omni_mot_model", "config": training}
    (root / "config.json").write_text(json.dumps({"model_type": "cosmos3_omni", "model": model}))
    (root / "checkpoint.json").write_text("{}")
    if base is not None:
        (root / "cosmos3_defaults.json").write_text(json.dumps({"base_model": str(base)}))
    return root

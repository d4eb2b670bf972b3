"""Write tiny seeded random Cosmos3 checkpoints in the published on-disk layouts.

Usage: make_fixtures.py OUT [--seed N] [--shape a|b|edge] [--clip F]

OUT/dense               BF16 pipeline, loadable by diffusers.
OUT/fp8                 Both towers in ModelOpt FP8, with the 3/3 step policy.
OUT/nvfp4               Both towers in ModelOpt NVFP4, with the 3/3 step policy.
OUT/nvfp4-mixed         NVIDIA's NVFP4 recipe: NVFP4 generator, but FP8 in its last block
                        and in the reasoner, whose policy is "native".
OUT/<name>-dequantized  <name> with each quantized weight expanded to float32.
OUT/bimanual            dense as a causal checkpoint that takes unified actions; bimanual-fp8 is fp8 likewise.
OUT/bimanual-raw        The same, with an older export's raw actions and caption.
OUT/sim-transfer        dense as a causal checkpoint that follows a control video.

--clip multiplies every calibrated input scale. At 0.1 the native steps saturate, which moves
the result far more than rounding noise does, so that a whole run reveals its schedule.

The quantized checkpoints have no modelopt_state.pth, so diffusers cannot load them;
it loads their dequantized twins.
"""

from __future__ import annotations

import argparse
import json
import math
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers import (
    AutoencoderKLWan,
    Cosmos3AVAEAudioTokenizer,
    Cosmos3OmniPipeline,
    Cosmos3OmniTransformer,
    UniPCMultistepScheduler,
)
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor, nn
from transformers import Qwen2Tokenizer

Json = dict[str, Any]
State = dict[str, Tensor]

FP8_MAX, FP4_MAX, BLOCK = 448.0, 6.0, 16
E2M1 = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])
GENERATOR = re.compile(r"add_[qkv]_proj|to_add_out|mlp_moe_gen")
DENSE_MODULES = (
    "proj_in proj_out time_embedder* audio_proj_in audio_proj_out "
    "action_proj_in action_proj_out lm_head model.visual* visual*"
).split()
SPECIAL_TOKENS = [
    f"<|{name}|>"
    for name in (
        "endoftext im_start im_end object_ref_start object_ref_end box_start box_end "
        "quad_start quad_end vision_start vision_end vision_pad image_pad video_pad"
    ).split()
]
WORDS = "are helpful assistant who will generate images videos from give prompt seconds long and is of not resolution"
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


@dataclass(frozen=True)
class Shape:
    transformer: Json
    scheduler: Json
    sound: Json | None
    pipeline: Json
    shards: int = 1


# fmt: off
SHAPES = {
    # Nano's settings at a small size, with the Karras scheduler of NVIDIA's converter.
    "a": Shape(
        transformer=dict(
            num_hidden_layers=2, hidden_size=64, intermediate_size=128, num_attention_heads=4,
            num_key_value_heads=2, head_dim=32, rope_axes_dim=[6, 5, 5], latent_channel=48,
            action_dim=64, sound_dim=16,
        ),
        scheduler=dict(use_karras_sigmas=True, sigma_max=200.0, sigma_min=0.147),
        sound=dict(dec_c_mults=[1, 1, 2, 2, 4], encoder_enabled=False),
        pipeline={},
    ),
    # Differs from "a" wherever an implementation might have fixed a constant.
    "b": Shape(
        transformer=dict(
            num_hidden_layers=3, hidden_size=96, intermediate_size=160, num_attention_heads=6,
            num_key_value_heads=3, head_dim=16, rope_axes_dim=[4, 2, 2], latent_channel=12,
            action_dim=16, num_embodiment_domains=21, sound_dim=8, sound_latent_fps=20.0,
            rope_theta=1e4, rms_norm_eps=1e-5, base_fps=16, timestep_scale=0.002,
            unified_3d_mrope_temporal_modality_margin=100,
        ),
        scheduler=dict(flow_shift=5.0),
        sound=dict(
            sampling_rate=16000, dec_strides=[4, 5, 5, 8], dec_c_mults=[1, 2, 2, 3], enc_dim=4,
            enc_num_blocks=1, enc_latent_dim=16, enc_c_mults=[1, 2], enc_strides=[5, 10],
        ),
        pipeline={},
        shards=3,
    ),
    # Cosmos3-Edge's architecture switches and its linear flow schedule; no sound.
    "edge": Shape(
        transformer=dict(
            num_hidden_layers=2, hidden_size=64, intermediate_size=192, num_attention_heads=4,
            num_key_value_heads=2, head_dim=16, rope_axes_dim=[4, 2, 2], latent_channel=48,
            action_dim=64, rope_theta=1e8, rms_norm_eps=1e-5, hidden_act="relu2",
            qk_norm_for_text=False, use_und_k_norm_for_gen=True,
        ),
        scheduler=dict(flow_shift=3.0),
        sound=None,
        pipeline=dict(default_use_system_prompt=False, use_native_flow_schedule=True),
    ),
}
# fmt: on


def randomize(model: nn.Module, rng: torch.Generator, gains: dict[str, float]) -> None:
    """Fill every parameter so that activations stay near unit scale, then round to BF16."""
    for name, param in sorted(model.named_parameters()):
        noise = torch.randn(param.shape, generator=rng)
        if "norm" in name or name.endswith("weight_g"):
            value = 1 + 0.2 * noise
        elif "embed_tokens" in name:
            value = noise
        elif param.ndim == 1 or re.search(r"bias|alpha|beta", name):
            value = 0.1 * noise
        elif name.endswith("fc.weight"):
            value = noise / math.sqrt(model.get_submodule(name.removesuffix(".fc.weight")).input_size)
        else:
            value = noise / math.sqrt(param[0].numel())
        gain = math.prod(g for pattern, g in gains.items() if re.search(pattern, name))
        param.data = (gain * value).bfloat16()


def build_tokenizer() -> Qwen2Tokenizer:
    """Byte-level BPE with a few merges; special tokens come last, in Qwen's order."""
    tokens = sorted(ByteLevel.alphabet())
    merges = []
    for word in WORDS.split():
        word = "\u0120" + word  # The byte-level spelling of a leading space.
        for end in range(2, len(word) + 1):
            if word[:end] not in tokens:
                tokens.append(word[:end])
                merges.append((word[: end - 1], word[end - 1]))
    return Qwen2Tokenizer(
        vocab={token: i for i, token in enumerate(tokens + SPECIAL_TOKENS)},
        merges=merges,
        unk_token=None,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        extra_special_tokens=SPECIAL_TOKENS[1:],
        chat_template=CHAT_TEMPLATE,
    )


def build_pipeline(shape: Shape, rng: torch.Generator) -> Cosmos3OmniPipeline:
    tokenizer = build_tokenizer()
    channels = shape.transformer["latent_channel"]
    transformer = Cosmos3OmniTransformer(
        **shape.transformer,
        rope_scaling={"mrope_section": shape.transformer["rope_axes_dim"]},
        vocab_size=math.ceil(len(tokenizer) / 32) * 32,
        patch_latent_dim=4 * channels,
        action_gen=True,
        sound_gen=shape.sound is not None,
    )
    randomize(transformer, rng, {"norm_added_q": 1.5, "modality_embed": 5.0, "time_embedder.*weight": 1.5})
    vae = AutoencoderKLWan(
        base_dim=4,
        decoder_base_dim=5,
        z_dim=channels,
        num_res_blocks=1,
        is_residual=True,
        in_channels=12,
        out_channels=12,
        patch_size=2,
        scale_factor_spatial=16,
        latents_mean=[round(v, 4) for v in (0.2 * torch.randn(channels, generator=rng)).tolist()],
        latents_std=[round(v, 4) for v in (0.4 + 0.6 * torch.rand(channels, generator=rng)).tolist()],
    )
    randomize(vae, rng, {"decoder.conv_out.weight": 0.6})
    sound = None
    if shape.sound is not None:
        sound = Cosmos3AVAEAudioTokenizer(vocoder_input_dim=shape.transformer["sound_dim"], dec_dim=4, **shape.sound)
        randomize(sound, rng, {r"res_unit.\.conv2.weight_g": 0.3, "decoder.conv2.weight_g": 0.3, "bias": 0.3})
    return Cosmos3OmniPipeline(
        transformer=transformer,
        text_tokenizer=tokenizer,
        vae=vae,
        scheduler=UniPCMultistepScheduler(use_flow_sigmas=True, prediction_type="flow_prediction", **shape.scheduler),
        sound_tokenizer=sound,
        enable_safety_checker=False,
        **shape.pipeline,
    )


def calibrate(dense: Path, rng: torch.Generator) -> dict[str, Tensor]:
    """Return the largest input magnitude that each decoder linear sees in two generations."""
    pipe = Cosmos3OmniPipeline.from_pretrained(dense, dtype=torch.float32, enable_safety_checker=False)
    pipe.set_progress_bar_config(disable=True)
    amax: dict[str, Tensor] = {}
    for name, module in pipe.transformer.layers.named_modules(prefix="layers"):
        if isinstance(module, nn.Linear):
            amax[name] = torch.zeros(())

            def record(_: nn.Module, args: tuple[Tensor], name: str = name) -> None:
                amax[name] = torch.maximum(amax[name], args[0].abs().max())

            module.register_forward_pre_hook(record)
    common = dict(num_frames=9, height=64, width=96, num_inference_steps=8, output_type="latent", generator=rng)
    pipe("Rain falls on a busy street", enable_sound=pipe.sound_tokenizer is not None, **common)
    pipe("A drone flies over 3 hills", image=torch.rand(3, 64, 96, generator=rng), **common)
    # Rounding keeps the files the same on machines whose float32 sums differ in the last bits.
    return {name: value.bfloat16().float() for name, value in amax.items()}


def to_fp8(weight: Tensor, input_amax: Tensor) -> tuple[State, Tensor]:
    """Return one linear's FP8 tensors, keyed by suffix, and its dequantized weight."""
    scale = weight.abs().max() / FP8_MAX
    codes = (weight / scale).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale, "input_scale": input_amax / FP8_MAX}, codes.float() * scale


def to_nvfp4(weight: Tensor, input_amax: Tensor) -> tuple[State, Tensor]:
    """Return one linear's NVFP4 tensors, keyed by suffix, and its dequantized weight."""
    global_scale = weight.abs().max() / (FP4_MAX * FP8_MAX)
    blocks = weight.unflatten(1, (-1, BLOCK))
    block_scale = (blocks.abs().amax(-1) / (FP4_MAX * global_scale)).clamp(2**-9, FP8_MAX).to(torch.float8_e4m3fn)
    step = (block_scale.float() * global_scale).unsqueeze(-1)
    size = (blocks / step).abs()
    midpoints = (E2M1[1:] + E2M1[:-1]) / 2
    down, up = torch.bucketize(size, midpoints), torch.bucketize(size, midpoints, right=True)
    index = torch.where(down % 2 == 0, down, up)  # Ties go to the even code.
    codes = (index + 8 * (blocks < 0)).flatten(1).to(torch.uint8)
    tensors = {
        "weight": codes[:, 0::2] | (codes[:, 1::2] << 4),
        "weight_scale": block_scale,
        "weight_scale_2": global_scale,
        "input_scale": input_amax / (FP4_MAX * FP8_MAX),
    }
    return tensors, (E2M1[index] * blocks.sign() * step).flatten(1)


def serving_name(name: str) -> str:
    """Return the vLLM-Omni module name under which `quantized_layers` lists a linear."""
    if not GENERATOR.search(name):
        return f"language_model.{name}"
    name = re.sub(r"self_attn\.add_(.)_proj", r"cross_attention.to_\1", name)
    return "gen_" + name.replace("self_attn.to_add_out", "cross_attention.to_out").replace("mlp_moe_gen", "mlp")


def quantization_config(algo: str, formats: dict[str, str]) -> Json:
    config: Json = {"quant_method": "modelopt", "quant_algo": algo}
    config["producer"] = {"name": "modelopt", "version": "0.44.0"}
    if algo == "MIXED_PRECISION":
        layers = {
            serving_name(name): {"quant_algo": fmt} | ({"group_size": BLOCK} if fmt == "NVFP4" else {})
            for name, fmt in formats.items()
        }
        return config | {"group_size": BLOCK, "exclude_modules": [], "quantized_layers": layers}
    spec: Json = {"dynamic": False, "num_bits": 8, "type": "float"}
    if algo == "FP8":
        unconverted = [name.rstrip("*") for name in DENSE_MODULES if name != "model.visual*"]
        config |= {"quant_type": "FP8_FP8", "weight_only": False, "modules_to_not_convert": unconverted}
        config |= {"calib_cfg": {"method": "max"}, "disable_conv_quantization": False, "forward_loop": None}
        config |= {f"{prefix}{unit}_quantize": None for prefix in ("", "scale_") for unit in ("block", "channel")}
    else:
        spec |= {"num_bits": 4, "group_size": BLOCK}
        config["group_size"] = BLOCK
    group = {"input_activations": spec, "weights": spec, "targets": ["Linear"]}
    return config | {"config_groups": {"group_0": group}, "ignore": DENSE_MODULES}


def step_policy(reasoner: str) -> Json:
    return {
        "schema_version": 1,
        "type": "first_last_n",
        "index_space": "denoising_loop_iteration",
        "scope": ["transformer"],
        "default_mode": "native",
        "first_steps": {"count": 3, "mode": "a16"},
        "last_steps": {"count": 3, "mode": "a16"},
        "overlap": "a16",
        "reasoner": reasoner,
    }


def write_json(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")


def write_transformer(root: Path, config: Json, state: State, shards: int) -> None:
    """Replace root/transformer. Shards interleave, so a weight and its scales can lie apart."""
    folder, stem = root / "transformer", "diffusion_pytorch_model"
    shutil.rmtree(folder)
    folder.mkdir()
    write_json(folder / "config.json", config)
    weight_map: dict[str, str] = {}
    for i in range(shards):
        file = f"{stem}-{i + 1:05d}-of-{shards:05d}.safetensors" if shards > 1 else f"{stem}.safetensors"
        keys = sorted(state)[i::shards]
        save_file({key: state[key].clone() for key in keys}, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(keys, file)
    if shards > 1:
        metadata = {"total_size": sum(tensor.nbytes for tensor in state.values())}
        write_json(folder / f"{stem}.safetensors.index.json", {"metadata": metadata, "weight_map": weight_map})


def conditionings(config: Json) -> dict[str, Json]:
    """By variant. Only what changes the maths: real manifests also hold hashes and provenance."""
    actions = {"mode": "action", "action_tokens_per_frame": 4, "model_action_dim": config["action_dim"]}
    width, domains = config["action_dim"] - 5, {"agibotworld": 15, "camera_pose": 2, "hand_pose": 3}
    unified = actions | {
        "schema_version": 5,
        "default_embodiment": "agibotworld",
        "embodiments": {name: {"domain_id": domain, "input_action_dim": width} for name, domain in domains.items()},
        "training_config_excerpt": {"loader": {"format_prompt_as_json": False}},
    }
    transform = {"type": "affine", "forward_clamp": False, "offset": [0.5, -1.0], "scale": [2.0, 0.25]}
    pusht = {"domain_id": 4, "raw_action_dim": 2, "normalizer": {"transform": transform}}
    return {
        "bimanual": unified,
        "bimanual-fp8": unified,
        "bimanual-raw": actions | {"schema_version": 3, "default_embodiment": "pusht", "embodiments": {"pusht": pusht}},
        "sim-transfer": {
            "mode": "control_video",
            "hints": ["edge", "blur", "depth", "seg"],
            "transfer_control_attention_mode": "causal_control_with_rgb_history",
            "share_vision_temporal_positions": True,
            "system_prompt_id": "cosmos3_transfer_v1",
        },
    }


def make_causal(root: Path, conditioning: Json, window: int = 5, sinks: int = 2) -> None:
    """Mark an ordinary checkpoint as NVIDIA's exporter marks a causal one."""

    def amend(name: str, **fields: Any) -> None:
        write_json(root / name, json.loads((root / name).read_text()) | fields)

    config, takes_actions = json.loads((root / "transformer/config.json").read_text()), conditioning["mode"] == "action"
    sampler = {"sample_type": "sde", "t_list": [1.0, 15 / 16, 5 / 6, 5 / 8], "num_train_timesteps": 1000}
    same = ("base_fps", "latent_patch_size", "enable_fps_modulation", "unified_3d_mrope_reset_spatial_ids")
    manifest = {name: config[name] for name in same} | {
        "schema_version": 1,
        "attention_mode": "three_way",
        "video_temporal_causal": True,
        "chunk_size": 2 if takes_actions else 1,
        "window_frames": window,
        "sink_frames": sinks,
        "temporal_modality_margin": config["unified_3d_mrope_temporal_modality_margin"],
        "temporal_compression_factor": 4,
        "vae_spatial_compression_factor": 16,
        "fixed_step_sampler_config": sampler,
        "conditioning": conditioning,
    }
    marks = {"joint_attn_implementation": "three_way", "video_temporal_causal": True}
    amend("transformer/config.json", cosmos3_nano_sim_bimanual=manifest, **marks)
    amend("model_index.json", _class_name=f"Cosmos3NanoSim{'Bimanual' if takes_actions else 'Transfer'}Pipeline")
    trained = {"kv_cache_inference_size": window, "attention_sink_size": sinks}
    write_json(root / "config.json", {"model": {"config": trained}})
    scheduler = {"_class_name": "FlowMatchEulerDiscreteScheduler", "stochastic_sampling": True}
    write_json(root / "scheduler/scheduler_config.json", scheduler | {"fixed_step_sampler_config": sampler})


def make_fixtures(out: Path, seed: int = 0, shape_name: str = "a", clip: float = 1.0) -> None:
    shape, rng, dense = SHAPES[shape_name], torch.Generator().manual_seed(seed), out / "dense"
    pipe = build_pipeline(shape, rng)
    pipe.save_pretrained(dense)
    state = pipe.transformer.state_dict()
    config = json.loads((dense / "transformer" / "config.json").read_text())
    if shape_name == "edge":
        config |= {"backbone_type": "cosmos3_edge_nemotron_dense", "temporal_compression_factor": 4}
    write_transformer(dense, config, state, shape.shards)
    amax = calibrate(dense, rng)

    last = f"layers.{config['num_hidden_layers'] - 1}."
    mixed = {name: "NVFP4" if GENERATOR.search(name) and not name.startswith(last) else "FP8" for name in amax}
    for variant, algo, formats, reasoner in (
        ("fp8", "FP8", dict.fromkeys(amax, "FP8"), "a16"),
        ("nvfp4", "NVFP4", dict.fromkeys(amax, "NVFP4"), "a16"),
        ("nvfp4-mixed", "MIXED_PRECISION", mixed, "native"),
    ):
        packed, expanded = dict(state), dict(state)
        for name, fmt in formats.items():
            quantize = to_fp8 if fmt == "FP8" else to_nvfp4
            tensors, expanded[f"{name}.weight"] = quantize(state[f"{name}.weight"].float(), clip * amax[name])
            if algo == "FP8":  # Published FP8 checkpoints repeat the scales under ModelOpt's own names.
                tensors["weight_quantizer._scale"] = tensors["weight_scale"]
                tensors["weight_quantizer._amax"] = tensors["weight_scale"] * FP8_MAX
                tensors["input_quantizer._amax"] = tensors["input_scale"] * FP8_MAX
            packed |= {f"{name}.{suffix}": tensor for suffix, tensor in tensors.items()}
        quant = quantization_config(algo, formats)
        root = shutil.copytree(dense, out / variant, dirs_exist_ok=True)
        write_json(root / "hf_quant_config.json", quant)
        quant["runtime"] = {"diffusion_step_policy": step_policy(reasoner)}
        write_transformer(root, config | {"quantization_config": quant}, packed, shape.shards)
        twin = shutil.copytree(dense, out / f"{variant}-dequantized", dirs_exist_ok=True)
        write_transformer(twin, config, expanded, shape.shards)
    for variant, conditioning in conditionings(config).items():
        base = out / "fp8" if variant.endswith("fp8") else dense
        make_causal(shutil.copytree(base, out / variant, dirs_exist_ok=True), conditioning)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shape", choices=SHAPES, default="a")
    parser.add_argument("--clip", type=float, default=1.0)
    args = parser.parse_args()
    make_fixtures(args.out, args.seed, args.shape, args.clip)


if __name__ == "__main__":
    main()

"""The figures of NVIDIA's published checkpoints, with no weights."""

import itertools
import json
import math
import shutil

import pytest
import torch
from diffusers import AutoencoderKLWan, Cosmos3OmniTransformer

from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.names import TEXT_HEAD, TOWERS
from cosmos3.checkpoint.shards import Entry, Shards
from cosmos3.checkpoint.source import locate
from cosmos3.checkpoint.weights import Weights
from cosmos3.runtime.codecs import VideoCodec, _empty
from cosmos3.runtime.residency import load_block

# fmt: off
COMMON = dict(
    _class_name="Cosmos3OmniTransformer", attention_bias=False, attention_dropout=0.0, base_fps=24,
    enable_fps_modulation=True, head_dim=128, hidden_act="silu", latent_channel=48, latent_patch_size=2,
    num_embodiment_domains=32, num_key_value_heads=8, patch_latent_dim=192, rms_norm_eps=1e-6, rope_theta=5000000,
    rope_scaling={"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"}, sound_dim=64,
    sound_latent_fps=25, timestep_scale=0.001, unified_3d_mrope_reset_spatial_ids=True,
    unified_3d_mrope_temporal_modality_margin=15000, vocab_size=151936,
)
NANO = COMMON | dict(
    hidden_size=4096, intermediate_size=12288, num_attention_heads=32, num_hidden_layers=36, action_dim=64,
    action_gen=True, sound_gen=True, dtype="bfloat16", freeze_und=False, initializer_range=0.02,
    joint_attn_implementation="two_way", max_action_dim=64, max_position_embeddings=262144, model_type="qwen3_vl_text",
    position_embedding_type="unified_3d_mrope", qk_norm=False, qk_norm_for_diffusion=True, qk_norm_for_text=True,
    temporal_compression_factor_sound=1, use_cache=True, use_moe=True, video_temporal_causal=False,
)
SUPER_TEXT2IMAGE = COMMON | dict(
    hidden_size=5120, intermediate_size=25600, num_attention_heads=64, num_hidden_layers=64, action_dim=32,
    action_gen=False, sound_gen=False, rope_axes_dim=[24, 20, 20],
)
# We have not seen Edge's config. These are the settings from which NVIDIA's converter writes it.
EDGE = COMMON | dict(
    hidden_size=2048, intermediate_size=9216, num_attention_heads=16, num_hidden_layers=28, vocab_size=131072,
    hidden_act="relu2", rms_norm_eps=1e-5, rope_theta=100000000, action_dim=64, action_gen=True, sound_gen=False,
    sound_dim=None, qk_norm_for_text=False, use_und_k_norm_for_gen=True, backbone_type="cosmos3_edge_nemotron_dense",
)
VAE = dict(  # Its means and deviations are left out.
    _class_name="AutoencoderKLWan", attn_scales=[], base_dim=160, clip_output=False, decoder_base_dim=256,
    dim_mult=[1, 2, 4, 4], dropout=0.0, in_channels=12, is_residual=True, num_res_blocks=2, out_channels=12,
    patch_size=2, scale_factor_spatial=16, scale_factor_temporal=4, temperal_downsample=[False, True, True], z_dim=48,
    latents_mean=[0.0] * 48, latents_std=[1.0] * 48,
)
# The tensors of nvidia/Cosmos3-Edge at revision 6f58f6b, by shape, as the mere.run project recorded them.
EDGE_TOP = {
    (2048,): "action_modality_embed norm.weight norm_moe_gen.weight proj_in.bias time_embedder.linear_1.bias "
        "time_embedder.linear_2.bias",
    (32, 2048): "action_proj_in.bias.weight",
    (32, 64): "action_proj_out.bias.weight",
    (32, 131072): "action_proj_in.fc.weight action_proj_out.fc.weight",
    (131072, 2048): "embed_tokens.weight lm_head.weight",
    (2048, 192): "proj_in.weight",
    (192,): "proj_out.bias",
    (192, 2048): "proj_out.weight",
    (2048, 256): "time_embedder.linear_1.weight",
    (2048, 2048): "time_embedder.linear_2.weight",
}
EDGE_LAYER = {
    (2048,): "input_layernorm input_layernorm_moe_gen post_attention_layernorm post_attention_layernorm_moe_gen",
    (2048, 9216): "mlp.down_proj mlp_moe_gen.down_proj",
    (9216, 2048): "mlp.up_proj mlp_moe_gen.up_proj",
    (1024, 2048): "self_attn.add_k_proj self_attn.add_v_proj self_attn.to_k self_attn.to_v",
    (2048, 2048): "self_attn.add_q_proj self_attn.to_add_out self_attn.to_out self_attn.to_q",
    (128,): "self_attn.k_norm_und_for_gen self_attn.norm_added_k self_attn.norm_added_q",
}
# fmt: on


def with_configs(root, transformer):
    shutil.copytree(locate("tiny-world").root, root, ignore=shutil.ignore_patterns("*.safetensors", "cosmos3_*"))
    for part, config in (("transformer", transformer), ("vae", VAE)):
        (root / part / "config.json").write_text(json.dumps(config))
    return root


class EmptyShards(Shards):
    """Real names and shapes, with no contents."""

    def __init__(self, folder, shapes):
        self.folder, self.unread = folder, set(shapes)
        self.entries = {name: Entry(folder, shape, torch.bfloat16) for name, shape in shapes.items()}

    def read(self, keys):
        tensors = {key: torch.empty(self.entries[key].shape, dtype=torch.bfloat16, device="meta") for key in keys}
        self.unread -= tensors.keys()
        return tensors


def left_over(root, shapes):
    """The tensors that loading all of both towers does not read. A missing or misshapen one is an error."""
    shards = EmptyShards(root, shapes)
    weights = Weights(open_checkpoint(locate(root)), shards)
    weights.heads()
    weights.embedding()
    for tower, index in itertools.product(TOWERS, range(weights.config.num_hidden_layers)):
        load_block(weights, tower, index, torch.device("meta"), torch.bfloat16)
    return shards.unread - set(TEXT_HEAD)  # Writing text reads those.


def test_edges_549_tensors_load_with_none_left_over(tmp_path):
    census = {name: shape for shape, names in EDGE_TOP.items() for name in names.split()}
    for shape, names in EDGE_LAYER.items():
        census |= {f"layers.{index}.{name}.weight": shape for index in range(28) for name in names.split()}
    assert (len(census), sum(map(math.prod, census.values()))) == (549, 3_369_657_024)
    assert not left_over(with_configs(tmp_path / "edge", EDGE), census)


@pytest.mark.parametrize(
    ("config", "count", "parameters", "is_super"),
    [(NANO, 814, 15_173_669_120, False), (SUPER_TEXT2IMAGE, 1420, 63_997_928_640, True)],
)
def test_nanos_and_supers_configs_build_diffusers_shapes(tmp_path, config, count, parameters, is_super):
    with torch.device("meta"):
        theirs = Cosmos3OmniTransformer.from_config(config).state_dict()
    shapes = {name: tuple(tensor.shape) for name, tensor in theirs.items()}
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (count, parameters)
    root = with_configs(tmp_path / "model", config)
    assert not left_over(root, shapes)
    checkpoint = open_checkpoint(locate(root))
    assert (checkpoint.profile.is_super, checkpoint.model.rope_axes_dim) == (is_super, (24, 20, 20))


def test_the_vaes_config_builds_the_right_shapes(tmp_path):
    root = with_configs(tmp_path / "nano", NANO)
    assert open_checkpoint(locate(root)).profile.pixels_per_latent == 16
    codec = VideoCodec(_empty(AutoencoderKLWan, root / "vae"))
    assert sum(parameter.numel() for parameter in codec.vae.parameters()) == 704_688_668
    latents = codec.encode(torch.empty(5, 3, 480, 832, device="meta"))
    assert latents.shape == (1, 48, 2, 30, 52)
    assert torch.cat(list(codec.decode(latents))).shape == (5, 3, 480, 832)

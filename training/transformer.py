"""The two-tower transformer, and a batched forward pass over diffusers' modules, which take one clip at a time."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import Cosmos3OmniTransformer
from torch import Tensor, nn

from training.vae import CHANNELS

PUSHT, ACTION_WIDTH = 4, 2  # The domain's id and how many action columns it uses.
PATCH, HEAD_DIM = 2, 32
Rotation = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Inputs:
    """Clips that share a prompt are adjacent, and every prompt has the same number of them."""

    prompts: list[list[int]]
    latents: Tensor  # [clips, CHANNELS, frames, height, width]
    noisy_frames: Tensor  # [clips, frames] bool
    timesteps: Tensor  # [clips] in [0, 1000)
    fps: float
    actions: Tensor | None = None  # [clips, steps, ACTION_WIDTH]
    noisy_actions: bool = False


def build_transformer(vocab_size: int, seed: int) -> Cosmos3OmniTransformer:
    torch.manual_seed(seed)
    model = Cosmos3OmniTransformer(
        hidden_size=128,
        intermediate_size=320,
        num_hidden_layers=5,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=HEAD_DIM,
        vocab_size=math.ceil(vocab_size / 64) * 64,
        latent_channel=CHANNELS,
        latent_patch_size=PATCH,
        patch_latent_dim=CHANNELS * PATCH**2,
        # Nano's wavelengths are far too long to tell the cells of a 4x4 grid apart.
        rope_theta=100.0,
        rope_axes_dim=[8, 4, 4],
        rope_scaling={"mrope_section": [8, 4, 4]},
        unified_3d_mrope_temporal_modality_margin=8,
        timestep_scale=0.01,
        action_gen=True,
        action_dim=16,
        num_embodiment_domains=PUSHT + 1,
    )
    for name, weight in model.named_parameters():
        if name.startswith(("lm_head", "proj_out", "action_proj_out", "action_proj_in.bias")):
            nn.init.zeros_(weight)
        elif name in ("embed_tokens.weight", "action_modality_embed"):
            nn.init.normal_(weight, std=0.5)
    model.lm_head.requires_grad_(False)
    model.norm.requires_grad_(False)
    return model


def normalize(norm: Any, x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + norm.eps) * norm.weight


def heads(x: Tensor) -> Tensor:  # [batch, tokens, heads * HEAD_DIM] -> [batch, heads, tokens, HEAD_DIM]
    return x.unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2)


def rotation(model: Cosmos3OmniTransformer, positions: Tensor) -> Rotation:  # [3, batch, tokens]
    cos, sin = model.rotary_emb(positions, positions.device, torch.float32)
    sign = torch.tensor([-1.0, 1.0]).repeat_interleave(HEAD_DIM // 2)
    return cos[:, None], (sin * sign)[:, None]


def rotated_heads(x: Tensor, norm: nn.Module, turn: Rotation) -> Tensor:
    x = normalize(norm, heads(x))
    return torch.addcmul(x * turn[0], x.roll(HEAD_DIM // 2, -1), turn[1])


def read_prompts(model: Cosmos3OmniTransformer, ids: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each layer's text keys and values. Padding comes last, so causal attention hides it."""
    turn = rotation(model, torch.arange(ids.shape[1]).expand(3, 1, -1))
    x, memory = model.embed_tokens(ids), []
    for layer in model.layers:
        attention, y = layer.self_attn, normalize(layer.input_layernorm, x)
        keys, values = rotated_heads(attention.to_k(y), attention.norm_k, turn), heads(attention.to_v(y))
        memory.append((keys, values))
        if layer is not model.layers[-1]:
            queries = rotated_heads(attention.to_q(y), attention.norm_q, turn)
            mixed = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
            x = x + attention.to_out(mixed.transpose(1, 2).flatten(2))
            x = x + layer.mlp(normalize(layer.post_attention_layernorm, x))
    return memory


def embed(model: Cosmos3OmniTransformer, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The generator's tokens [clips, tokens, hidden] and their positions [3, tokens], with time starting at 0."""
    patches = F.pixel_unshuffle(inputs.latents.transpose(1, 2), PATCH).unflatten(2, (CHANNELS, -1))
    patches = patches.permute(0, 1, 4, 5, 3, 2).flatten(-2)  # [clips, frames, rows, columns, patch * channels]
    time = model.time_embedder(model.time_proj(inputs.timesteps * model.config.timestep_scale))[:, None]
    x = (model.proj_in(patches) + (inputs.noisy_frames[..., None] * time)[:, :, None, None]).flatten(1, 3)
    positions = torch.cartesian_prod(*(torch.arange(float(size)) for size in patches.shape[1:4])).T
    if inputs.actions is not None:
        padded = F.pad(inputs.actions, (0, model.action_dim - ACTION_WIDTH))
        pushes = model.action_proj_in(padded, torch.full((len(x),), PUSHT)) + model.action_modality_embed
        x = torch.cat([x, pushes + inputs.noisy_actions * time], dim=1)
        moments = torch.arange(1, pushes.shape[1] + 1) / 4
        positions = torch.cat([positions, F.pad(moments[None], (0, 0, 0, 2))], dim=1)
    return x, positions * torch.tensor([[model.config.base_fps / inputs.fps], [1], [1]])


def predict(model: Cosmos3OmniTransformer, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Velocities of the latents and of the actions, in the shapes of the inputs."""
    clips, _, frames, height, width = inputs.latents.shape
    share = clips // len(inputs.prompts)
    ids = nn.utils.rnn.pad_sequence([torch.tensor(prompt) for prompt in inputs.prompts], batch_first=True)
    lengths = torch.tensor([len(prompt) for prompt in inputs.prompts]).repeat_interleave(share)
    x, positions = embed(model, inputs)
    positions = positions[:, None].repeat(1, clips, 1)
    positions[0] += lengths[:, None] + model.config.unified_3d_mrope_temporal_modality_margin
    turn = rotation(model, positions)
    visible = F.pad(torch.arange(ids.shape[1]) < lengths[:, None], (0, x.shape[1]), value=True)[:, None, None]
    for layer, (text_keys, text_values) in zip(model.layers, read_prompts(model, ids), strict=True):
        attention, y = layer.self_attn, normalize(layer.input_layernorm_moe_gen, x)
        queries = rotated_heads(attention.add_q_proj(y), attention.norm_added_q, turn)
        keys = rotated_heads(attention.add_k_proj(y), attention.norm_added_k, turn)
        keys = torch.cat([text_keys.repeat_interleave(share, 0), keys], dim=2)
        values = torch.cat([text_values.repeat_interleave(share, 0), heads(attention.add_v_proj(y))], dim=2)
        mixed = F.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
        x = x + attention.to_add_out(mixed.transpose(1, 2).flatten(2))
        x = x + layer.mlp_moe_gen(normalize(layer.post_attention_layernorm_moe_gen, x))
    x = normalize(model.norm_moe_gen, x)
    count = frames * height * width // PATCH**2
    patches = model.proj_out(x[:, :count]).view(clips, frames, height // PATCH, width // PATCH, PATCH, PATCH, CHANNELS)
    latents = patches.permute(0, 6, 1, 2, 4, 3, 5).reshape(inputs.latents.shape)
    return latents, model.action_proj_out(x[:, count:], torch.full((clips,), PUSHT))[..., :ACTION_WIDTH]

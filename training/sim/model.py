"""The causal layout as one masked pass over diffusers' modules. It shares no code with the engine, and so checks it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from diffusers import Cosmos3OmniTransformer
from torch import Tensor

from training.transformer import ACTION_WIDTH, PATCH, PUSHT, heads, normalize, read_prompts, rotated_heads, rotation

ACTIONS = 4  # To a latent frame.
SINKS, RECENT = 1, 2  # The latent frames that history keeps: the first, and the newest.
SIGMAS = (1.0, 15 / 16, 5 / 6, 5 / 8)


@dataclass(frozen=True)
class Prompt:
    keys: Tensor  # [layers, heads, tokens, HEAD_DIM]
    values: Tensor


@dataclass(frozen=True)
class Frames:
    """Latent frames in any order. One number can occur twice: clean as history, and noisy as what is being made."""

    latents: Tensor  # [clips, frames, CHANNELS, height, width]
    actions: Tensor  # [clips, frames, ACTIONS, ACTION_WIDTH]
    null: Tensor  # [clips, frames] bool: the frame has no actions
    numbers: Tensor  # [clips, frames]: each one's place in its episode
    sigmas: Tensor  # [clips, frames]; 0 is clean


@torch.no_grad()
def read_prompt(model: Cosmos3OmniTransformer, ids: list[int]) -> Prompt:
    return Prompt(*map(torch.cat, zip(*read_prompts(model, torch.tensor([ids])), strict=True)))


def sees(frames: Frames) -> Tensor:  # [clips, frames, frames] bool
    """A frame reads itself, and the clean frames that history still holds when it is made."""
    mine, theirs = frames.numbers[:, :, None], frames.numbers[:, None]
    held = (theirs < mine) & ((theirs < SINKS) | (theirs >= mine - RECENT))
    return held & (frames.sigmas == 0)[:, None] | torch.eye(mine.shape[1], dtype=torch.bool)


def embed(model: Cosmos3OmniTransformer, frames: Frames) -> Tensor:  # [clips, frames, ACTIONS + patches, hidden]
    patches = F.pixel_unshuffle(frames.latents, PATCH).unflatten(2, (-1, PATCH**2))
    patches = patches.permute(0, 1, 4, 5, 3, 2).flatten(-2).flatten(2, 3)
    time = model.time_embedder(model.time_proj(1000 * frames.sigmas.flatten() * model.config.timestep_scale))
    time = time.unflatten(0, frames.sigmas.shape) * (frames.sigmas > 0)[..., None]
    rows = F.pad(frames.actions * ~frames.null[..., None, None], (0, model.action_dim - ACTION_WIDTH))
    pushes = model.action_proj_in(rows.flatten(1, 2), torch.full((len(rows),), PUSHT)) + model.action_modality_embed
    return torch.cat([pushes.unflatten(1, (-1, ACTIONS)), model.proj_in(patches) + time[:, :, None]], dim=2)


def positions(frames: Frames, stride: float) -> Tensor:  # [3, clips, frames, tokens], with frame 0 at time 0
    grid = torch.cartesian_prod(*(torch.arange(size / PATCH) for size in frames.latents.shape[-2:])).T
    before = (torch.arange(1, ACTIONS + 1) / ACTIONS - 1) * ~frames.null[..., None]
    time = (frames.numbers[..., None] + F.pad(before, (0, grid.shape[1]))) * stride
    return torch.stack([time, *(axis.expand_as(time) for axis in F.pad(grid, (ACTIONS, 0)))])


def predict(model: Cosmos3OmniTransformer, prompts: list[Prompt], frames: Frames, fps: float) -> Tensor:
    """The velocities of `frames.latents`, with a prompt for each clip."""
    lengths = torch.tensor([prompt.keys.shape[2] for prompt in prompts])
    longest = int(lengths.max())
    text_keys, text_values = (
        torch.stack([F.pad(part, (0, 0, 0, longest - part.shape[2])) for part in parts], dim=1)
        for parts in ([prompt.keys for prompt in prompts], [prompt.values for prompt in prompts])
    )
    x = embed(model, frames)
    clips, count, tokens, _ = x.shape
    places = positions(frames, model.config.base_fps / fps).flatten(2)
    places[0] += lengths[:, None] + model.config.unified_3d_mrope_temporal_modality_margin
    turn = rotation(model, places)
    text = (torch.arange(longest) < lengths[:, None, None]).expand(-1, count, -1)
    visible = torch.cat([text, sees(frames).repeat_interleave(tokens, 2)], dim=2)
    mask = torch.where(visible, 0.0, -torch.inf).repeat_interleave(tokens, 1)[:, None]
    valued = ~(frames.null[..., None] & (torch.arange(tokens) < ACTIONS)).view(clips, 1, -1, 1)
    x = x.flatten(1, 2)
    for layer, prompt_keys, prompt_values in zip(model.layers, text_keys, text_values, strict=True):
        attention, y = layer.self_attn, normalize(layer.input_layernorm_moe_gen, x)
        queries = rotated_heads(attention.add_q_proj(y), attention.norm_added_q, turn)
        keys = torch.cat([prompt_keys, rotated_heads(attention.add_k_proj(y), attention.norm_added_k, turn)], dim=2)
        values = torch.cat([prompt_values, heads(attention.add_v_proj(y)) * valued], dim=2)
        mixed = F.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True)
        x = x + attention.to_add_out(mixed.transpose(1, 2).flatten(2))
        x = x + layer.mlp_moe_gen(normalize(layer.post_attention_layernorm_moe_gen, x))
    patches = model.proj_out(normalize(model.norm_moe_gen, x.unflatten(1, (count, tokens))[:, :, ACTIONS:]))
    height, width = frames.latents.shape[-2:]
    patches = patches.view(clips, count, height // PATCH, width // PATCH, PATCH, PATCH, -1)
    return patches.permute(0, 1, 6, 2, 4, 3, 5).reshape(frames.latents.shape)

"""A causal checkpoint's whole run as one masked pass, from its stored tensors. It shares no code with cosmos3.

The sequence holds the prompt, every finished frame, and every noisy chunk at each of its steps.
"""

import json
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from helpers import tensors_of

GENERATOR = ("self_attn.add_q_proj", "self_attn.add_k_proj", "self_attn.add_v_proj", "self_attn.to_add_out")
REASONER = ("self_attn.to_q", "self_attn.to_k", "self_attn.to_v", "self_attn.to_out")


@dataclass
class Part:
    """Tokens that all see each other."""

    latents: torch.Tensor  # [1, channels, time, height, width]
    frame: int
    sigma: float | None = None  # None: finished, and so seen by later parts.
    is_control: bool = False


def sees(reader, read, window, sinks):
    is_earlier = read.frame < reader.frame or (read.frame == reader.frame and read.is_control > reader.is_control)
    is_kept = window is None or read.frame < sinks or reader.frame - read.frame < window - sinks
    return reader is read or (read.sigma is None and is_earlier and is_kept)


class MaskedPass:
    def __init__(self, root):
        self.config = json.loads((root / "transformer/config.json").read_text())
        self.weights = {name: tensor.float() for name, tensor in tensors_of(root).items()}
        self.has_actions = self.config["cosmos3_nano_sim_bimanual"]["conditioning"]["mode"] == "action"

    def velocities(self, prompt, parts, fps, window, sinks, actions=None, domains=None):
        """Of the noisy parts. `actions` are normalised, and `domains` has one for each row."""
        embedded = [self.embed(part, len(prompt), fps, actions, domains) for part in parts]
        x, positions, is_null, is_patch = (torch.cat(each) for each in zip(*embedded, strict=True))
        sizes = torch.tensor([len(prompt), *(len(tokens) for tokens, *_ in embedded)])
        between = torch.tensor([[True] + [sees(a, b, window, sinks) for b in parts] for a in parts])
        between = torch.cat((torch.zeros(1, len(sizes), dtype=torch.bool), between))
        mask = between.repeat_interleave(sizes, 0).repeat_interleave(sizes, 1)
        mask[: len(prompt), : len(prompt)] = torch.ones(len(prompt), len(prompt)).tril() > 0
        positions = torch.cat((torch.arange(len(prompt))[:, None].expand(-1, 3), positions))
        text = self.weights["embed_tokens.weight"][list(prompt)]
        for layer in (f"layers.{index}." for index in range(self.config["num_hidden_layers"])):
            theirs = self.heads(text, layer, "", REASONER, ("norm_q", "norm_k"))
            own = self.heads(x, layer, "_moe_gen", GENERATOR, ("norm_added_q", "norm_added_k"))
            own[2][is_null] = 0
            q, k, v = (torch.cat(pair) for pair in zip(theirs, own, strict=True))
            q, k, v = (y.transpose(0, 1) for y in (self.rotate(q, positions), self.rotate(k, positions), v))
            attended = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(0, 1).flatten(1)
            text = self.mlp(text + self.linear(attended[: len(prompt)], layer + REASONER[3]), layer, "")
            x = self.mlp(x + self.linear(attended[len(prompt) :], layer + GENERATOR[3]), layer, "_moe_gen")
        out = self.linear(self.norm(x, "norm_moe_gen"), "proj_out")
        pieces = zip(parts, out.split(sizes[1:].tolist()), is_patch.split(sizes[1:].tolist()), strict=True)
        return [self.unpatch(own[patches], part.latents) for part, own, patches in pieces if part.sigma is not None]

    def embed(self, part, prompt_length, fps, actions, domains):
        origin, base = prompt_length + self.config["unified_3d_mrope_temporal_modality_margin"], self.config["base_fps"]
        tokens = []
        for frame, latent in enumerate(part.latents[0].unbind(1), part.frame):
            for j in range(4 * self.has_actions):
                row, is_null = 4 * (frame - 1) + j, actions is None or frame == 0
                values = torch.zeros(self.config["action_dim"])
                if not is_null:
                    values[: actions.shape[1]] = actions[row]
                domain = domains[max(row, 0) % len(domains)]
                weight = self.weights["action_proj_in.fc.weight"][domain].view(len(values), -1)
                x = values @ weight + self.weights["action_proj_in.bias.weight"][domain]
                step = 4 * frame if is_null and frame == part.frame else row + 1
                tokens.append((x + self.weights["action_modality_embed"], (step, 0, 0), is_null, False))
            for row in range(latent.shape[1] // 2):
                for column in range(latent.shape[2] // 2):
                    patch = latent[:, 2 * row : 2 * row + 2, 2 * column : 2 * column + 2].permute(1, 2, 0).flatten()
                    tokens.append((self.linear(patch, "proj_in"), (4 * frame, row, column), False, True))
        x, positions, is_null, is_patch = zip(*tokens, strict=True)
        x, positions, is_patch = torch.stack(x), torch.tensor(positions).float(), torch.tensor(is_patch)
        positions[:, 0] = positions[:, 0] / fps * (base / 4) + origin
        if part.sigma is not None:
            angles = (
                1000 * part.sigma * self.config["timestep_scale"] * torch.exp(-math.log(1e4) * torch.arange(128) / 128)
            )
            hidden = F.silu(self.linear(torch.cat((angles.cos(), angles.sin())), "time_embedder.linear_1"))
            x[is_patch] += self.linear(hidden, "time_embedder.linear_2")
        return x, positions, torch.tensor(is_null), is_patch

    def heads(self, x, layer, tower, projections, norms):
        x = self.norm(x, f"{layer}input_layernorm{tower}")
        q, k, v = (self.linear(x, layer + name).view(len(x), -1, self.config["head_dim"]) for name in projections[:3])
        return self.norm(q, f"{layer}self_attn.{norms[0]}"), self.norm(k, f"{layer}self_attn.{norms[1]}"), v

    def rotate(self, x, positions):
        size, (_, rows, columns) = self.config["head_dim"], self.config["rope_axes_dim"]
        frequencies = 1.0 / self.config["rope_theta"] ** (torch.arange(0, size, 2).float() / size)
        angles = positions[:, :1] * frequencies
        for axis, count in ((1, rows), (2, columns)):
            angles[:, axis : 3 * count : 3] = positions[:, axis, None] * frequencies[axis : 3 * count : 3]
        cos, sin, (a, b) = angles.cos()[:, None], angles.sin()[:, None], x.chunk(2, -1)
        return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)

    def mlp(self, x, layer, tower):
        y, name = self.norm(x, f"{layer}post_attention_layernorm{tower}"), f"{layer}mlp{tower}"
        hidden = F.silu(self.linear(y, f"{name}.gate_proj")) * self.linear(y, f"{name}.up_proj")
        return x + self.linear(hidden, f"{name}.down_proj")

    def linear(self, x, name):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, x, name):
        return F.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.config["rms_norm_eps"])

    @staticmethod
    def unpatch(tokens, like):
        _, channels, time, height, width = like.shape
        grid = tokens.view(time, height // 2, width // 2, 2, 2, channels)
        return grid.permute(5, 0, 1, 3, 2, 4).reshape(like.shape)

"""The dense layers that carry each modality into the generator and out again. Names are the checkpoint's."""

import functools
import math
from collections import OrderedDict

import torch
from torch import Tensor, nn

from cosmos3.model.config import ModelConfig
from cosmos3.model.streams import Stream
from cosmos3.quant import ops

TIME_FEATURES = 256
TIME_PERIOD = 10_000


class DomainLinear(nn.Module):
    """A linear with a weight and a bias for each embodiment."""

    def __init__(self, in_features: int, out_features: int, domains: int) -> None:
        super().__init__()
        self.fc = nn.Embedding(domains, in_features * out_features)
        self.bias = nn.Embedding(domains, out_features)

    def forward(self, x: Tensor, domain: int | tuple[int, ...]) -> Tensor:
        if isinstance(domain, tuple):
            return torch.stack([self(row, own) for row, own in zip(x, domain, strict=True)])
        return x @ self.fc.weight[domain].view(x.shape[-1], -1) + self.bias.weight[domain]


class Heads(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, hidden = config, config.hidden_size
        self.time_embedder = nn.Sequential(
            OrderedDict(linear_1=nn.Linear(TIME_FEATURES, hidden), act=nn.SiLU(), linear_2=nn.Linear(hidden, hidden))
        )
        self.norm_moe_gen = nn.RMSNorm(hidden)
        self.proj_in, self.proj_out = nn.Linear(config.patch_dim, hidden), nn.Linear(hidden, config.patch_dim)
        if config.sound_gen and config.sound_dim:
            self.audio_proj_in = nn.Linear(config.sound_dim, hidden)
            self.audio_proj_out = nn.Linear(hidden, config.sound_dim)
            self.audio_modality_embed = nn.Parameter(torch.zeros(hidden))
        if config.action_gen and config.action_dim:
            self.action_proj_in = DomainLinear(config.action_dim, hidden, config.num_embodiment_domains)
            self.action_proj_out = DomainLinear(hidden, config.action_dim, config.num_embodiment_domains)
            self.action_modality_embed = nn.Parameter(torch.zeros(hidden))

    def place(self, device: torch.device, dtype: torch.dtype) -> "Heads":
        """Move to `device`. The time embedder works in float32 whatever the model's dtype."""
        for name, parameter in self.named_parameters():
            parameter.data = parameter.data.to(torch.float32 if name.startswith("time_embedder") else dtype)
        return self.to(device).requires_grad_(False)

    def embed(self, stream: Stream, time: Tensor) -> Tensor:  # [tokens, hidden]
        """`time` is from `embed_time`."""
        tokens = stream.to_tokens(self.config).to(self.proj_in.weight.dtype)
        match stream.kind:
            case "vision":
                x = self.proj_in(tokens)
            case "sound":
                x = self.audio_proj_in(tokens) + self.audio_modality_embed
            case "action":
                x = self.action_proj_in(tokens, stream.domain) + self.action_modality_embed
        if stream.is_given:
            return x.flatten(0, 1)
        return (x + stream.noisy_steps()[:, None, None] * time).flatten(0, 1)

    def velocity(self, stream: Stream, x: Tensor) -> Tensor:
        """Float32, shaped like the stream's latents, and zero where they are clean."""
        if stream.is_given:
            return torch.zeros_like(stream.latents)
        return self._project_out(stream, ops.rms_norm(x, self.norm_moe_gen.weight, self.config.rms_norm_eps))

    def bypass(self, stream: Stream, timestep: float) -> Tensor:
        """The velocity if there were no blocks and no norm between the heads."""
        return self._project_out(stream, self.embed(stream, self.embed_time(timestep)))

    def _project_out(self, stream: Stream, x: Tensor) -> Tensor:
        match stream.kind:
            case "vision":
                tokens = self.proj_out(x)
            case "sound":
                tokens = self.audio_proj_out(x)
            case "action":
                tokens = self.action_proj_out(x, stream.domain)
        return torch.where(stream.noisy_mask(), stream.from_tokens(tokens.float(), self.config), 0)

    def embed_time(self, timestep: float) -> Tensor:  # [hidden]
        weight = self.proj_in.weight
        return self.time_embedder(_sinusoids(timestep * self.config.timestep_scale, weight.device)).to(weight.dtype)


@functools.lru_cache(256)  # Chunks and requests repeat their schedules.
@torch.inference_mode(False)  # Or no later pass could take gradients.
def _sinusoids(time: float, device: torch.device) -> Tensor:  # [TIME_FEATURES] float32, not to be changed
    half = TIME_FEATURES // 2
    angles = time * torch.exp(-math.log(TIME_PERIOD) * torch.arange(half, device=device) / half)
    return torch.cat((angles.cos(), angles.sin()))

"""A very thin Wan VAE, 8x in space and 4x in time, and its training."""

import random
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import patchify, unpatchify
from torch import Tensor, nn

from training import scenes
from training.loop import Plan, fit

CHANNELS, STRIDE = 8, 8
CANVAS_MARGIN = 16  # Enough of an action run's padded canvas to give nearly the same latents as all of it.
# (clips, frames, side). Small crops are cheap; the larger ones teach long clips and the room's edges.
BATCHES = ((6, 5, 32), (4, 9, 32), (6, 5, 32), (2, 17, 48))


def build_vae(seed: int) -> AutoencoderKLWan:
    torch.manual_seed(seed)
    vae = AutoencoderKLWan(
        base_dim=8,
        decoder_base_dim=16,
        z_dim=CHANNELS,
        dim_mult=[1, 2, 2],
        num_res_blocks=1,
        temperal_downsample=[True, True],
        is_residual=True,
        in_channels=12,
        out_channels=12,
        patch_size=2,
        scale_factor_spatial=STRIDE,
        latents_mean=[0.0] * CHANNELS,
        latents_std=[1.0] * CHANNELS,
    )
    for name, weight in vae.named_parameters():
        if ".attentions." in name:
            # Global attention would make latents depend on the canvas, and action runs pad theirs to 16 times the area.
            weight.requires_grad_(False)
            if ".proj." in name:
                weight.zero_()
    return vae


def convolve(conv: nn.Conv3d, x: Tensor) -> Tensor:
    frames, side = conv.kernel_size[0] - 1, conv.kernel_size[1] // 2
    x = F.pad(x, (0, 0, 0, 0, frames, 0)) if frames else x
    return F.conv3d(x.contiguous(memory_format=torch.channels_last_3d), conv.weight, conv.bias, padding=(0, side, side))


def activate(norm: Any, x: Tensor) -> Tensor:
    return F.silu(x * torch.rsqrt((x * x).mean(1, keepdim=True) + 1e-12) * norm.gamma)


def residual(blocks: Any, x: Tensor) -> Tensor:
    for block in blocks:
        skip = x if block.in_dim == block.out_dim else convolve(block.conv_shortcut, x)
        x = skip + convolve(block.conv2, activate(block.norm2, convolve(block.conv1, activate(block.norm1, x))))
    return x


def each_frame(layer: nn.Module, x: Tensor) -> Tensor:
    frames = x.transpose(1, 2).flatten(0, 1).contiguous(memory_format=torch.channels_last)
    return layer(frames).unflatten(0, (len(x), -1)).transpose(1, 2)


def encode(vae: AutoencoderKLWan, pixels: Tensor) -> Tensor:  # [clips, 3, frames, h, w] in [-1, 1]
    """The posterior mean. Whole clips in channels-last order run much faster than diffusers' chunks."""
    net = vae.encoder
    x = convolve(net.conv_in, patchify(pixels, 2))
    for block in net.down_blocks:
        y = residual(block.resnets, x)
        if block.downsampler is not None:
            y = each_frame(block.downsampler.resample, y)
            y = torch.cat([y[:, :, :1], block.downsampler.time_conv(y)], dim=2)
        x = y + block.avg_shortcut(x)
    x = convolve(net.conv_out, activate(net.norm_out, residual(net.mid_block.resnets, x)))
    return convolve(vae.quant_conv, x)[:, :CHANNELS]


def decode(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    """Pixels, not yet clamped to [-1, 1]."""
    net = vae.decoder
    x = residual(net.mid_block.resnets, convolve(net.conv_in, convolve(vae.post_quant_conv, latents)))
    for block in net.up_blocks:
        y = residual(block.resnets, x)
        if block.upsampler is not None:
            pairs = convolve(block.upsampler.time_conv, y[:, :, 1:]).unflatten(1, (2, -1))
            y = torch.cat([y[:, :, :1], pairs.permute(0, 2, 3, 1, 4, 5).flatten(2, 3)], dim=2)
            y = each_frame(block.upsampler.resample, y) + block.avg_shortcut(x, first_chunk=True)
        x = y
    return unpatchify(convolve(net.conv_out, activate(net.norm_out, x)), 2)


def encode_on_canvas(vae: AutoencoderKLWan, pixels: Tensor) -> Tensor:
    """Encode as an action run does: repeat the right and bottom edges, then crop the latents."""
    height, width = pixels.shape[-2:]
    padded = F.pad(pixels, (0, CANVAS_MARGIN, 0, CANVAS_MARGIN, 0, 0), mode="replicate")
    return encode(vae, padded)[..., : height // STRIDE, : width // STRIDE]


def to_pixels(scene: scenes.Scene) -> Tensor:  # [3, frames, SIZE, SIZE] in [-1, 1]
    return scenes.render(scene).transpose(0, 1) * 2 - 1


def random_crop(frames: int, side: int, rng: random.Random) -> Tensor:
    """A short clip, cropped near the shape so that the loss is not all background."""
    path = scenes.random_pushes(rng) if rng.random() < 0.4 else scenes.random_path(rng.choice(scenes.MOTIONS), rng)
    path = path[rng.randint(0, scenes.FRAMES - frames) :][:frames]
    pixels = to_pixels(scenes.Scene(rng.choice(list(scenes.COLOURS)), rng.choice(scenes.SHAPES), path))
    corner = (round((centre - side / 2 + rng.uniform(-8, 8)) / STRIDE) * STRIDE for centre in path.mean(0).tolist())
    x, y = (min(max(value, 0), scenes.SIZE - side) for value in corner)
    return pixels[..., y : y + side, x : x + side]


def reconstruction_loss(vae: AutoencoderKLWan, step: int, rng: random.Random) -> Tensor:
    clips, frames, side = BATCHES[step % len(BATCHES)]
    pixels = torch.stack([random_crop(frames, side, rng) for _ in range(clips)])
    latents = (encode_on_canvas if rng.random() < 0.2 else encode)(vae, pixels)
    # Noise teaches the decoder to forgive the transformer's errors; the penalty stops latents outgrowing the noise.
    error = decode(vae, latents + 0.25 * torch.rand(clips, 1, 1, 1, 1) * torch.randn_like(latents)) - pixels
    return error.square().mean() * 4 + error.abs().mean() + 0.02 * latents.square().mean()


def train_vae(plan: Plan, file: Path) -> AutoencoderKLWan:
    vae = build_vae(plan.seed)
    matrices = [w for name, w in vae.named_parameters() if w.requires_grad and "weight" in name and w[0].numel() > 32]
    fit(vae, matrices, partial(reconstruction_loss, vae), plan, file)
    return vae

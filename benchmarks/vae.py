"""Our pass through the VAE against diffusers', at the real width with random weights, on this machine.

python -m benchmarks.vae [decode] [encode] [--size 192 320] [--frames 9] [--dtype float32] [--device cpu]
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from benchmarks.random_checkpoint import random_checkpoint
from cosmos3.checkpoint.shards import Shards
from cosmos3.checkpoint.source import locate
from cosmos3.quant.formats import Format
from cosmos3.runtime.codecs import VideoCodec, load_component
from cosmos3.runtime.placement import Placement
from cosmos3.tools.doctor.published import NANO, WAN_VAE

THIN_MODEL = replace(NANO, num_hidden_layers=2, vocab_size=1024, hidden_size=64, intermediate_size=64)


def timed(run: Callable[[], Tensor], warm_up: bool) -> tuple[Tensor, float]:
    if warm_up:
        run().cpu()
    start = time.perf_counter()
    return run().cpu(), time.perf_counter() - start


def compare(parts: list[str], frames: int, height: int, width: int, placement: Placement) -> None:
    device, dtype = placement.device, placement.codec_dtype
    shards = Shards(locate(random_checkpoint("wan-vae", THIN_MODEL, Format.DENSE, WAN_VAE)), "vae")
    codec = VideoCodec(load_component(AutoencoderKLWan, shards, dtype).to(device))
    vae = AutoencoderKLWan.from_pretrained(shards.folder, torch_dtype=dtype).to(device)
    latents = torch.randn(1, vae.z_dim, frames // 4 + 1, height // 16, width // 16, device=device)
    pixels = torch.rand(frames, 3, height, width, device=device) * 2 - 1
    runs = {
        "decode": (
            lambda: vae.decode(latents.to(dtype)).sample[0].transpose(0, 1).float() / 2 + 0.5,
            lambda: torch.cat(list(codec.decode(latents))),
        ),
        "encode": (
            lambda: vae.encode(pixels.transpose(0, 1)[None].to(dtype).contiguous()).latent_dist.mean.float(),
            lambda: codec.encode(pixels),
        ),
    }
    for part in parts:
        (expected, theirs), (got, ours) = (timed(run, warm_up=device.type == "cuda") for run in runs[part])
        print(
            f"{part} {width}x{height}, {frames} frames, {dtype}: diffusers {theirs:.2f} s, cosmos3 {ours:.2f} s, "
            f"{theirs / ours:.2f}x; largest difference {(got - expected).abs().max():.1e}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["decode", "encode"])
    parser.add_argument("--size", type=int, nargs=2, default=[192, 320], help="height and width, multiples of 16")
    parser.add_argument("--frames", type=int, default=9, help="4k + 1")
    parser.add_argument("--dtype")
    parser.add_argument("--device")
    args = parser.parse_args()
    with torch.no_grad():
        compare(args.parts, args.frames, args.size[0], args.size[1], Placement.choose(args.device, args.dtype))

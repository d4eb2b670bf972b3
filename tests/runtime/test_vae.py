"""Our pass through the Wan VAE against diffusers' own, on the same modules."""

import copy

import pytest
import torch
from diffusers import AutoencoderKLWan
from torch.utils.flop_counter import FlopCounterMode

from cosmos3.checkpoint.shards import Shards
from cosmos3.checkpoint.source import locate
from cosmos3.runtime.codecs import TILE_OVERLAP, VideoCodec, load_component
from cosmos3.tools.doctor.published import WAN_VAE

RANDOM = {
    "wan-2.2": WAN_VAE | {"base_dim": 4, "decoder_base_dim": 8},
    "wan-2.1": {"base_dim": 4, "num_res_blocks": 1},
}


@pytest.fixture(scope="module", params=[*RANDOM, "tiny-world", "fixture"])
def codec(request, checkpoints):
    if request.param not in RANDOM:
        source = locate(checkpoints() / "dense" if request.param == "fixture" else request.param)
        return VideoCodec(load_component(AutoencoderKLWan, Shards(source, "vae"), torch.float32))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        vae = AutoencoderKLWan(**RANDOM[request.param]).eval().requires_grad_(False)
        for name, parameter in vae.named_parameters():
            if name.endswith("gamma"):
                parameter.uniform_(0.5, 1.5)
    return VideoCodec(vae)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def ours(codec, latents, tile=None):
    return torch.cat(list(codec.decode(latents, tile)))


def theirs(codec, latents):
    clip = codec.vae.decode((latents * codec.std + codec.mean).to(codec.vae.dtype)).sample
    return clip[0].transpose(0, 1).float() / 2 + 0.5


@pytest.mark.parametrize("grid", [(1, 1, 1), (2, 1, 4), (5, 3, 2)])
def test_decoding_matches_diffusers(codec, grid):
    latents = noise(1, codec.vae.z_dim, *grid)
    torch.testing.assert_close(ours(codec, latents), theirs(codec, latents), rtol=0, atol=3e-5)


@pytest.mark.parametrize("frames", [1, 5, 17])
def test_encoding_matches_diffusers(codec, frames):
    pixels = noise(frames, 3, 32, 48).tanh()
    mean = codec.vae.encode(pixels.transpose(0, 1)[None].contiguous()).latent_dist.mean
    torch.testing.assert_close(codec.encode(pixels), (mean - codec.mean) / codec.std, rtol=0, atol=3e-5)


def test_tiles_match_diffusers_where_they_do_not_overlap(codec):
    latents, step = noise(1, codec.vae.z_dim, 3, 2, 12), 8 - TILE_OVERLAP
    tiled, alone = ours(codec, latents, tile=8), step * codec.vae.config.scale_factor_spatial
    for part, tile in ((slice(alone), latents[..., :8]), (slice(-alone, None), latents[..., step:])):
        torch.testing.assert_close(tiled[..., part], theirs(codec, tile)[..., part], rtol=0, atol=5e-4)  # Float16.


def test_two_clips_can_be_decoded_in_turns(codec):
    clips = noise(2, 1, codec.vae.z_dim, 3, 2, 2)
    in_turns = zip(*zip(*map(codec.decode, clips), strict=True), strict=True)
    assert all(torch.equal(torch.cat(chunks), ours(codec, clip)) for chunks, clip in zip(in_turns, clips, strict=True))


def test_bfloat16_errs_about_as_much_as_in_diffusers(codec):
    latents, half = noise(1, codec.vae.z_dim, 3, 2, 2), VideoCodec(copy.deepcopy(codec.vae).bfloat16())
    exact = theirs(codec, latents)
    assert (ours(half, latents) - exact).norm() < 1.5 * (theirs(half, latents) - exact).norm()


def test_the_real_decoder_takes_a_third_fewer_operations():
    with torch.device("meta"):
        codec, latents = VideoCodec(AutoencoderKLWan(**WAN_VAE).requires_grad_(False)), torch.empty(1, 48, 3, 45, 80)
    counts = []
    for decode in (ours, theirs):
        with FlopCounterMode(display=False) as counter:
            decode(codec, latents)
        counts.append(counter.get_total_flops())
    assert counts[0] < 2 / 3 * counts[1]

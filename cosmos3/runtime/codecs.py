"""diffusers' video VAE and sound tokenizer, driven so that calls share no state and frames come in chunks."""

import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan, Cosmos3AVAEAudioTokenizer
from diffusers.models.autoencoders.autoencoder_kl_wan import patchify, unpatchify
from torch import Tensor
from torch.nn.utils.parametrize import register_parametrization

from cosmos3.checkpoint.shards import Shards
from cosmos3.checkpoint.source import Source
from cosmos3.errors import InputError
from cosmos3.model.streams import FRAMES_PER_LATENT
from cosmos3.request.documents import read_mapping
from cosmos3.request.locations import version_of
from cosmos3.runtime.tiny_decoder import TinyPass, read_tiny_decoder
from cosmos3.runtime.vae import CausalPass, VaeHistory, joined, parted

TILE_OVERLAP = 4  # In latents.
BATCH_AREA = 1024  # Of the latents that are decoded together. A larger batch gains nothing, and costs memory.
BATCH_PIXELS = 4 * 256**2  # Of the images that are encoded together, for the same reason.
LARGE_WEIGHT = 2**18  # In elements. Smaller ones are not worth widening at every use.


class _Widened(torch.nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def load_component(cls: Any, shards: Shards, dtype: torch.dtype, **settings: Any) -> Any:
    """In float32, large weights that are stored in bfloat16 stay so, and are widened as each layer runs.

    `from_pretrained` would change torch's default dtype and device for every thread, and others may be denoising.
    """
    module = _empty(cls, shards.folder, **settings)
    expected = module.state_dict()
    shards.check(expected)
    tensors = shards.read(expected)
    widen = dtype == torch.float32 and all(tensor.dtype == torch.bfloat16 for tensor in tensors.values())
    module.load_state_dict(tensors, assign=True)
    module.eval().requires_grad_(False)
    if widen:
        _compute_in_float32(module)
    else:
        for parameter in module.parameters():
            parameter.data = parameter.data.to(dtype)
    return module


def _empty(cls: Any, folder: Path, **settings: Any) -> Any:
    path = folder / "config.json"
    stored = read_mapping(path)
    try:
        with torch.device("meta"):
            return cls.from_config(stored, **settings)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise InputError(f"{path}: diffusers cannot build {cls.__name__} from it ({error}). Restore it.") from None


def _compute_in_float32(model: torch.nn.Module) -> None:
    for layer in list(model.modules()):
        for name, tensor in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
            if name == "weight" and tensor.numel() > LARGE_WEIGHT:
                register_parametrization(layer, name, _Widened(), unsafe=True)
            elif tensor.dtype == torch.bfloat16:
                tensor.data = tensor.data.float()


class VideoCodec:
    def __init__(self, vae: AutoencoderKLWan) -> None:
        self.vae = vae
        self.device, self.dtype = vae.device, vae.dtype  # diffusers walks through every module to answer.
        self.patch = vae.config.patch_size or 1
        self.mean, self.std = (
            torch.tensor(values, device=self.device).view(-1, 1, 1, 1)
            for values in (vae.config.latents_mean, vae.config.latents_std)
        )
        self._tiny_weights = functools.lru_cache(1)(lambda path, _: read_tiny_decoder(path, vae.device, vae.dtype))

    def encode(self, pixels: Tensor) -> Tensor:
        """`[4k + 1, 3, height, width]` in [-1, 1] to normalised float32 latents `[1, channels, k + 1, h, w]`."""
        return torch.cat(list(self.encode_pieces([pixels[:1], pixels[1:]] if len(pixels) > 1 else [pixels])), 2)

    def encode_pieces(self, pieces: Iterable[Tensor]) -> Iterator[Tensor]:
        """One latent frame at a time. The first piece is one frame, and each other a multiple of four."""
        encoder = CausalPass(self.vae.encoder, self.vae.quant_conv)
        for chunk in (chunk for piece in pieces for chunk in piece.split(FRAMES_PER_LATENT)):
            yield self._encoded(encoder, chunk.transpose(0, 1)[None])

    def encode_images(self, images: Tensor) -> list[Tensor]:
        """`encode` for each of `[images, 3, height, width]`. Small ones run as a batch."""
        size = max(BATCH_PIXELS // math.prod(images.shape[-2:]), 1)
        latents: list[Tensor] = []
        for batch in images[:, :, None].split(size):
            latents += self._encoded(CausalPass(self.vae.encoder, self.vae.quant_conv), batch).split(1)
        return latents

    def decode(self, latents: Tensor, tile: int | None = None, tiny_path: str | None = None) -> Iterator[Tensor]:
        """Yield float32 `[frames, 3, height, width]` in [0, 1]. `tile` bounds the latents' side decoded at once."""
        if tile is not None and tiny_path is None and max(latents.shape[-2:]) > tile:
            yield from (chunk.float() for chunk in self._decode_tiles(latents, tile).split(FRAMES_PER_LATENT))
            return
        decoder = self._decoder(tiny_path, {})
        yield from (self._decoded(decoder, latent)[0] for latent in latents.split(1, 2))

    @staticmethod
    def batch_size(latents: Tensor) -> int:
        """How many clips like this one are decoded together."""
        return max(BATCH_AREA // math.prod(latents.shape[-2:]), 1)

    def decode_on(
        self, latents: Sequence[Tensor], histories: Sequence[VaeHistory | None], tiny_path: str | None = None
    ) -> list[tuple[Tensor, VaeHistory]]:
        """The next frames of several clips, and the history after them. Small ones that are alike run as a batch."""
        alike: dict[Hashable, list[int]] = {}
        for index, (own, history) in enumerate(zip(latents, histories, strict=True)):
            alike.setdefault((own.shape, sum(map(len, (history or {}).values()))), []).append(index)
        results: dict[int, tuple[Tensor, VaeHistory]] = {}
        for group in alike.values():
            size = self.batch_size(latents[group[0]])
            for batch in (group[start : start + size] for start in range(0, len(group), size)):
                history = joined([histories[index] or {} for index in batch])
                decoder = self._decoder(tiny_path, history)
                together = torch.cat([latents[index].to(self.device) for index in batch])
                frames = torch.cat([self._decoded(decoder, latent) for latent in together.split(1, 2)], 1)
                results |= {index: (frames[clip], parted(decoder.history, clip)) for clip, index in enumerate(batch)}
        return [results[index] for index in range(len(latents))]

    def _encoded(self, encoder: CausalPass, pixels: Tensor) -> Tensor:  # Both [clips, channels, time, height, width].
        x = patchify(pixels.to(self.device, self.dtype).contiguous(), self.patch)
        posterior_mean = encoder(x).chunk(2, 1)[0].contiguous()
        return (posterior_mean.float() - self.mean) / self.std

    def _decoder(self, tiny_path: str | None, history: VaeHistory) -> CausalPass | TinyPass:
        if tiny_path is None:
            return CausalPass(self.vae.post_quant_conv, self.vae.decoder, history=history)
        return TinyPass(self._tiny_weights(tiny_path, str(version_of(Path(tiny_path)))), history)

    def _decoded(self, decoder: CausalPass | TinyPass, latent: Tensor) -> Tensor:  # [clips, frames, 3, height, width]
        if isinstance(decoder, TinyPass):
            return decoder(latent.to(self.dtype))
        x = decoder((latent * self.std + self.mean).to(self.dtype))
        return unpatchify(x, self.patch).transpose(1, 2).float().clamp(-1, 1) / 2 + 0.5

    def _decode_tiles(self, latents: Tensor, tile: int) -> Tensor:
        """Blend overlapping tiles on the host. The decoder sees far, so this is close to the whole, not equal."""
        scale = self.vae.config.scale_factor_spatial
        time, height, width = latents.shape[-3:]
        clip = torch.zeros(FRAMES_PER_LATENT * (time - 1) + 1, 3, height * scale, width * scale, dtype=torch.float16)
        for top, row_weight in _tiles(height, tile, scale):
            for left, column_weight in _tiles(width, tile, scale):
                area = clip[..., top * scale : (top + tile) * scale, left * scale : (left + tile) * scale]
                done = 0
                for frames in self.decode(latents[..., top : top + tile, left : left + tile]):
                    area[done : done + len(frames)] += frames.cpu() * row_weight[:, None] * column_weight
                    done += len(frames)
        return clip.clamp_(0, 1)


class SoundCodec:
    """Its weights are large and few runs need them, so they are fetched and loaded on first use."""

    def __init__(self, source: Source, device: torch.device, dtype: torch.dtype) -> None:
        self.source, self.device, self.dtype = source, device, dtype

    @functools.cached_property
    def config(self) -> Any:
        return _empty(Cosmos3AVAEAudioTokenizer, self.source.root / "sound_tokenizer").config

    @functools.cached_property
    def tokenizer(self) -> Cosmos3AVAEAudioTokenizer:
        shards = Shards(self.source, "sound_tokenizer")
        encodes = any(key.startswith("encoder.") for key in shards.entries)
        return load_component(Cosmos3AVAEAudioTokenizer, shards, self.dtype, encoder_enabled=encodes).to(self.device)

    def latent_length(self, seconds: float) -> int:
        hop = self.config.hop_size or math.prod(self.config.dec_strides)
        return math.ceil(int(seconds * self.config.sampling_rate) / hop)

    def encode(self, samples: Tensor) -> Tensor:  # [channels, samples] -> float32 [dim, time]
        if self.tokenizer.encoder is None:
            raise InputError(f"{self.source.name}: its sound tokenizer has no encoder. Remove sound_path.")
        return self.tokenizer.encode(samples[None].to(self.device), force_pad=True).latent_dist.mode()[0].float()

    def decode(self, latents: Tensor) -> Tensor:  # [dim, time] -> [channels, samples]
        return self.tokenizer.decode(latents[None].to(self.tokenizer.dtype))[0]


def _tiles(length: int, tile: int, scale: int) -> Iterator[tuple[int, Tensor]]:
    """Each tile's first latent, and a weight per pixel. Where tiles overlap their weights sum to one."""
    starts = range(0, max(length - TILE_OVERLAP, 1), tile - TILE_OVERLAP)
    ramp = (torch.arange(TILE_OVERLAP * scale) + 0.5) / (TILE_OVERLAP * scale)
    for start in starts:
        weight = torch.ones(min(tile, length - start) * scale)
        if start != starts[0]:
            weight[: len(ramp)] *= ramp
        if start != starts[-1]:
            weight[-len(ramp) :] *= 1 - ramp
        yield start, weight

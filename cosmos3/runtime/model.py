"""Everything that a run needs, loaded."""

import copy
import functools

import torch
from diffusers import AutoencoderKLWan

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.lora import lora_stamp, read_adapters
from cosmos3.checkpoint.names import TOWERS, linear_places
from cosmos3.checkpoint.shards import Shards
from cosmos3.checkpoint.smoothing import Smoothing
from cosmos3.checkpoint.tokenizer import Tokenizer
from cosmos3.checkpoint.weights import Weights
from cosmos3.model.compiled import CompiledGenerator
from cosmos3.model.generator import Generator
from cosmos3.model.graphs import GraphedGenerator
from cosmos3.model.heads import Heads
from cosmos3.model.lora import Adapter, Lora
from cosmos3.model.reasoner import Reasoner
from cosmos3.parallel.splits.generator import check_layout
from cosmos3.request.causal import MAX_PROMPT_TOKENS
from cosmos3.runtime.blocks import Blocks, load_block
from cosmos3.runtime.codecs import SoundCodec, VideoCodec, load_component
from cosmos3.runtime.distributed import spread_generator
from cosmos3.runtime.placement import Placement
from cosmos3.runtime.residency import Residency

MAX_LORAS = 8  # Kept on the device between requests.


class Model:
    """Blocks reach the device as a memory plan allows; see `residency`.

    With a parallel layout, make it on rank 0. It holds that rank's part of the generator, and all else.
    """

    def __init__(self, checkpoint: Checkpoint, placement: Placement, weights: Weights | None = None) -> None:
        self.checkpoint, self.placement, self.config = checkpoint, placement, checkpoint.model
        source, device, dtype = checkpoint.source, placement.device, placement.dtype
        check_layout(placement.layout, self.config)
        self.weights = weights or Weights(checkpoint)
        self.tokenizer = Tokenizer(source, MAX_PROMPT_TOKENS if checkpoint.profile.causal else None)
        vae = load_component(AutoencoderKLWan, Shards(source, "vae"), placement.codec_dtype)
        self.video = VideoCodec(vae.to(device))
        self.sound = SoundCodec(source, device, placement.codec_dtype) if checkpoint.profile.has_sound else None
        load = functools.partial(load_block, self.weights, device=device, dtype=dtype)
        self.blocks = {
            tower: Blocks(self.config.num_hidden_layers, functools.partial(load, tower), device) for tower in TOWERS
        }
        self.reasoner = Reasoner(self.config, self.weights.embedding(), self.blocks["reasoner"], device, dtype)
        self.generator: Generator
        if placement.layout.ranks > 1:
            self.generator = spread = spread_generator(checkpoint, self.weights, placement)
            self.blocks["generator"] = spread.blocks
        else:
            generator = CompiledGenerator if placement.compile else GraphedGenerator
            heads, blocks = self.weights.heads().place(device, dtype), self.blocks["generator"]
            self.generator = generator(self.config, heads, blocks, resident=blocks.resident)
        self.residency, heads, smoothing = Residency(self.blocks), self.generator.heads, Smoothing(checkpoint)
        self._loras = functools.lru_cache(MAX_LORAS)(lambda path, scale, _: _load_lora(path, scale, heads, smoothing))

    def lora(self, path: str | None, scale: float) -> Lora | None:
        """The same object for the same adapter while its files are unchanged, so that requests can share passes."""
        return None if path is None else self._loras(path, scale, lora_stamp(path))

    @property
    def device(self) -> torch.device:
        return self.placement.device


def _load_lora(path: str, scale: float, heads: Heads, smoothing: Smoothing) -> Lora:
    """For the model that `heads` belongs to, on its device and in its dtype."""
    config, like = heads.config, heads.proj_in.weight
    blocks: dict[str, list[dict[str, dict[str, Adapter]]]] = {
        tower: [{} for _ in range(config.num_hidden_layers)] for tower in TOWERS
    }
    places, merged = linear_places(config), None
    for name, (down, up) in read_adapters(path, config).items():
        if place := places.get(name):
            group = blocks[place.tower][place.block].setdefault(place.group, {})
            group[place.linear] = Adapter(smoothing.apply(f"{name}.weight", down).to(like), (scale * up).to(like))
        else:
            merged = merged or copy.deepcopy(heads)
            weight = merged.get_parameter(f"{name}.weight")
            weight.add_((scale * up @ down).to(weight))
    return Lora(blocks["reasoner"], blocks["generator"], merged)

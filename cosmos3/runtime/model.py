"""Everything that a run needs, loaded onto one device or onto all ranks of a worker group."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.lora import lora_digests, read_adapters
from cosmos3.checkpoint.names import TOWERS, linear_places
from cosmos3.checkpoint.shards import Shards
from cosmos3.checkpoint.source import Source
from cosmos3.checkpoint.tokenizer import Tokenizer
from cosmos3.checkpoint.weights import Smoothing, Weights
from cosmos3.errors import GenerationError, InputError, warn
from cosmos3.model.block import Block
from cosmos3.model.generator import Branch, Generator, PassPlan
from cosmos3.model.graphs import CompiledGenerator, GraphedGenerator
from cosmos3.model.heads import Heads
from cosmos3.model.lora import Adapter, Lora
from cosmos3.model.reasoner import Reasoner
from cosmos3.parallel.layout import Layout, portions
from cosmos3.parallel.splits import Mesh, SplitGenerator, narrowed, split_block
from cosmos3.parallel.workers import WorkerGroup
from cosmos3.runtime.codecs import SoundCodec, VideoCodec, load_component
from cosmos3.runtime.placement import Placement
from cosmos3.runtime.residency import Blocks, Residency, load_block

MAX_LORAS = 8  # Kept on the device between requests.
_mesh = functools.cache(Mesh.of)  # Process groups are never freed, so models with one layout share theirs.


class Model:
    """Blocks reach the device as a memory plan allows; see `residency`.

    With a parallel layout, make it on rank 0. It holds that rank's part of the generator, and all else.
    """

    def __init__(self, checkpoint: Checkpoint, placement: Placement, weights: Weights | None = None) -> None:
        self.checkpoint, self.placement, self.config = checkpoint, placement, checkpoint.model
        source, device, dtype = checkpoint.source, placement.device, placement.dtype
        checkpoint.check_layout(placement.layout)
        self.weights = weights or Weights(checkpoint)
        self.digest = source.digest  # Taken now, so that a later change can be told from a new date.
        self.weights.check_split(placement.layout.tensor)
        self.tokenizer = Tokenizer(source.parts, checkpoint.profile.max_prompt_tokens)
        vae = load_component(AutoencoderKLWan, Shards(source.parts, "vae"), placement.codec_dtype)
        self.video = VideoCodec(vae.to(device))
        self.sound = SoundCodec(source.parts, device, placement.codec_dtype) if checkpoint.profile.has_sound else None
        load = functools.partial(load_block, self.weights, device=device, dtype=dtype)
        self.blocks = {
            tower: Blocks(self.config.num_hidden_layers, functools.partial(load, tower), device, source)
            for tower in TOWERS
        }
        self.reasoner = Reasoner(self.config, self.weights.embedding(), self.blocks["reasoner"], device, dtype)
        self.generator: Generator
        if placement.layout.ranks > 1:
            self.generator = distributed = _distribute(checkpoint, self.weights, placement)
            self.blocks["generator"] = distributed.blocks
        else:
            generator = CompiledGenerator if placement.compile else GraphedGenerator
            heads = self.weights.heads().place(device, dtype)
            blocks = self.blocks["generator"]
            self.generator = generator(self.config, heads, blocks, resident=blocks.resident)
        self.residency = Residency(self.blocks)
        heads, smoothing = self.generator.heads, Smoothing(checkpoint)  # Not through `self`, which would be a cycle.
        self._loras = functools.lru_cache(MAX_LORAS)(functools.partial(_load_lora, heads, smoothing))

    def lora(self, path: str | None, scale: float) -> Lora | None:
        """The same object for the same adapter while its files are unchanged, so that requests can share passes."""
        return None if path is None else self._loras(path, scale, lora_digests(path))

    @property
    def device(self) -> torch.device:
        return self.placement.device


def _load_lora(heads: Heads, smoothing: Smoothing, path: str, scale: float, digests: tuple[str, str]) -> Lora:
    """For the model that `heads` belongs to, on its device and in its dtype."""
    config, like = heads.config, heads.proj_in.weight
    blocks: dict[str, list[dict[str, dict[str, Adapter]]]] = {
        tower: [{} for _ in range(config.num_hidden_layers)] for tower in TOWERS
    }
    places = linear_places(config)
    merged = None
    for name, (down, up) in read_adapters(path, config).items():
        if place := places.get(name):
            group = blocks[place.tower][place.block].setdefault(place.group, {})
            group[place.linear] = Adapter(smoothing.apply(f"{name}.weight", down).to(like), (scale * up).to(like))
        else:
            merged = merged or copy.deepcopy(heads)
            weight = merged.get_parameter(f"{name}.weight")
            weight.add_((scale * up @ down).to(weight))
    if lora_digests(path) != digests:
        raise GenerationError(f"{path}: changed while it was read. Try again once it is written.")
    return Lora(blocks["reasoner"], blocks["generator"], merged)


@dataclass
class DistributedGenerator(SplitGenerator):
    """Each rank has one. `evaluate` on rank 0's makes the others take part.

    Each also has its own `weights`, so whatever changes them or the blocks must do so through `workers.run`.
    """

    blocks: Blocks
    weights: Weights = field(kw_only=True)
    workers: WorkerGroup = field(kw_only=True)

    def evaluate(
        self, branches: Sequence[Branch], plan: PassPlan, chunk_rows: int, lora: Lora | None
    ) -> list[list[Tensor]]:
        if len(branches) < self.mesh.guidance.size:
            warn(f"parallel has guidance={self.mesh.guidance.size}, but steps with fewer branches leave ranks idle.")
        for lasting in filter(None, (lora, *(branch.prompt for branch in branches))):
            self.workers.mirror(lasting)  # Sent once, not at every step.
        return self.workers.run(self._take_part, self.blocks.limit, branches, plan, chunk_rows, lora)

    def _take_part(
        self, resident: int, branches: Sequence[Branch], plan: PassPlan, chunk_rows: int, lora: Lora | None
    ) -> list[list[Tensor]]:
        self.blocks.keep(resident)
        self.blocks.release_freed()
        return super().evaluate(branches, plan, chunk_rows, lora)


def _distribute(checkpoint: Checkpoint, weights: Weights, placement: Placement) -> DistributedGenerator:
    """On rank 0. The others read the files that it has, so every host needs them at the same path."""
    workers, layout = WorkerGroup.current, placement.layout
    if workers is None or workers.size != layout.ranks or workers.device.type != placement.device.type:
        raise InputError(
            f"parallel is '{layout}', but no {layout.ranks} ranks on {placement.device.type} have joined this process. "
            f"Start it with `torchrun --nproc-per-node {layout.ranks}`, and keep its kind of device."
        )
    on_disk = checkpoint.source.on_disk()  # The Hub's options may hold a token, which stays here.
    _require_alike(workers.run(_describe_ranks, workers, on_disk))
    workers.mirror(weights, type(weights), replace(checkpoint, source=on_disk))
    return workers.make(_load_part, workers, on_disk, weights, layout, placement.dtype)


def _load_part(
    workers: WorkerGroup, source: Source, weights: Weights, layout: Layout, dtype: torch.dtype
) -> DistributedGenerator:
    config, device = weights.config, workers.device
    mesh = _mesh(layout, workers.backend)
    stage = portions(config.num_hidden_layers, layout.pipeline)[mesh.pipeline.rank]

    def load(index: int) -> Block:
        if layout.tensor == 1:
            return load_block(weights, "generator", stage[index], device, dtype)
        mapped = load_block(weights, "generator", stage[index], torch.device("cpu"), dtype)
        return split_block(mesh.tensor, mapped, config, device)

    heads = weights.heads().place(device, dtype)
    blocks = Blocks(len(stage), load, device, source)
    own_config = narrowed(config, layout.tensor)
    return DistributedGenerator(own_config, heads, blocks, stage.start, mesh=mesh, weights=weights, workers=workers)


def _describe_ranks(workers: WorkerGroup, source: Source) -> list[dict[str, str]]:
    gpu = torch.cuda.get_device_name(workers.device) if workers.device.type == "cuda" else "cpu"
    digest = source.on_disk().digest  # Of this rank's own files: `source` came with rank 0's.
    return workers.hosts.collect({"device": gpu, f"checkpoint in {source.root}": digest})


def _require_alike(ranks: Sequence[dict[str, str]]) -> None:
    """Rank 0 plans precision and memory for its own GPU, and reads the prompt with its own weights."""
    for rank, facts in enumerate(ranks):
        for name, first in ranks[0].items():
            if (own := facts[name]) != first:
                raise InputError(f"parallel: the {name} is {own} on rank {rank}, but {first} on rank 0. Use the same.")

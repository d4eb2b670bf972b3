"""Loading a generator onto all ranks of a worker group, and driving it from rank 0."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.source import Source
from cosmos3.checkpoint.weights import Weights
from cosmos3.errors import InputError, warn
from cosmos3.model.block import Block
from cosmos3.model.generator import Branch, PassPlan
from cosmos3.model.lora import Lora
from cosmos3.parallel.layout import Layout, portions
from cosmos3.parallel.mesh import Mesh
from cosmos3.parallel.splits.generator import SplitGenerator
from cosmos3.parallel.splits.tensor import narrowed, split_block
from cosmos3.parallel.workers import WorkerGroup
from cosmos3.runtime.blocks import Blocks, load_block
from cosmos3.runtime.placement import Placement

_mesh = functools.cache(Mesh.of)  # Process groups are never freed, so models with one layout share theirs.


@dataclass
class SpreadGenerator(SplitGenerator):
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
        return super().evaluate(branches, plan, chunk_rows, lora)


def spread_generator(checkpoint: Checkpoint, weights: Weights, placement: Placement) -> SpreadGenerator:
    """On rank 0. The others read the files that it has, so every host needs them at the same path."""
    workers, layout = WorkerGroup.current, placement.layout
    if workers is None or workers.size != layout.ranks or workers.device.type != placement.device.type:
        raise InputError(
            f"parallel is '{layout}', but no {layout.ranks} ranks on {placement.device.type} have joined this process. "
            f"Start it with `torchrun --nproc-per-node {layout.ranks}`, and keep its kind of device."
        )
    on_disk = replace(checkpoint.source, hub_options=None)  # They may hold a token, which stays here.
    _require_alike(workers.run(_describe_ranks, workers, on_disk))
    workers.mirror(weights, type(weights), replace(checkpoint, source=on_disk))
    return workers.make(_load_part, workers, weights, layout, placement.dtype)


def _load_part(workers: WorkerGroup, weights: Weights, layout: Layout, dtype: torch.dtype) -> SpreadGenerator:
    mesh, config, device = _mesh(layout, workers.backend), weights.config, workers.device
    stage = portions(config.num_hidden_layers, layout.pipeline)[mesh.pipeline.rank]

    def load(index: int) -> Block:
        if layout.tensor == 1:
            return load_block(weights, "generator", stage[index], device, dtype)
        mapped = load_block(weights, "generator", stage[index], torch.device("cpu"), dtype)
        return split_block(mesh.tensor, mapped, config, device)

    heads, blocks = weights.heads().place(device, dtype), Blocks(len(stage), load, device)
    own_config = narrowed(config, layout.tensor)
    return SpreadGenerator(own_config, heads, blocks, stage.start, mesh=mesh, weights=weights, workers=workers)


def _describe_ranks(workers: WorkerGroup, source: Source) -> list[dict[str, str]]:
    gpu = torch.cuda.get_device_name(workers.device) if workers.device.type == "cuda" else "cpu"
    commit = replace(source).commit  # Of this rank's own files: `source` came with rank 0's.
    return workers.hosts.collect({"device": gpu, f"checkpoint in {source.root}": commit})


def _require_alike(ranks: Sequence[dict[str, str]]) -> None:
    """Rank 0 plans precision and memory for its own GPU, and reads the prompt with its own weights."""
    for rank, facts in enumerate(ranks):
        for name, value in facts.items():
            if value != (first := ranks[0][name]):
                raise InputError(
                    f"parallel: the {name} is {value} on rank {rank}, but {first} on rank 0. Use the same."
                )

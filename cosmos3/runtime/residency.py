"""Which blocks stay on the device, and the streaming of the others."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch

from cosmos3.checkpoint.names import stored_name
from cosmos3.checkpoint.source import Source
from cosmos3.checkpoint.weights import Weights
from cosmos3.model.block import Block, Tower
from cosmos3.model.streams import upload

STREAMED_BLOCKS = 3  # On a GPU at once: the last, the running and the next.


def load_block(weights: Weights, tower: Tower, index: int, device: torch.device, dtype: torch.dtype) -> Block:
    block = weights.empty_block(tower, index)
    wanted = {stored_name(tower, index, name): (name, tensor) for name, tensor in block.state_dict().items()}
    tensors = {}
    for key, tensor in weights.shards.read(wanted).items():
        name, like = wanted[key]
        tensor = upload(tensor.view(like.shape), device)
        if like.dtype == torch.float32:
            tensor = tensor.float()
        elif tensor.dtype == torch.float32 and name.endswith(".weight"):
            tensor = tensor.to(dtype)  # Weights stay as stored, unless that is wider than the run can use.
        tensors[name] = tensor
    block.assign(tensors)
    return block


class Blocks:
    """Iterates over a tower. A block that does not stay is loaded while the one before it runs, and then dropped."""

    def __init__(self, count: int, load: Callable[[int], Block], device: torch.device, source: Source) -> None:
        self.count, self.load, self.device, self.source = count, load, device, source
        self._resident: dict[int, Block] = {}
        self.limit = 0
        self._has_freed = False

    def resident(self) -> list[Block]:
        """The whole tower if all of it is on the device, else nothing."""
        resident = self._resident
        return [resident[index] for index in range(self.count)] if len(resident) == self.count else []

    def keep(self, limit: int) -> None:
        """Let the first `limit` blocks stay once they are loaded, and drop the others now."""
        self.limit = limit
        if max(self._resident.copy(), default=-1) >= limit:
            self._resident = {index: block for index, block in self._resident.copy().items() if index < limit}
            self._has_freed = True

    def __iter__(self) -> Iterator[Block]:
        self.source.require_unchanged(only_mapped=True)  # On a CPU, resident blocks too are mapped from their files.
        if resident := self.resident():
            yield from resident
            return
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # What activations left is of no use to the copying stream.
        self._has_freed |= self.limit < self.count
        with ThreadPoolExecutor(1) as loader:
            upcoming: Future[Block] = loader.submit(self._prefetch, 0)
            for index in range(self.count):
                block = upcoming.result()
                if index + 1 < self.count:
                    upcoming = loader.submit(self._prefetch, index + 1)
                if self.device.type == "cuda":
                    # Its memory belongs to the copying stream, which would otherwise reuse it under running kernels.
                    for tensor in block.buffers():
                        tensor.record_stream(torch.cuda.current_stream(self.device))
                yield block
                if self.device.type == "cuda" and index not in self._resident:
                    # Without this the host would run ahead of the GPU, and load every block.
                    torch.cuda.current_stream(self.device).synchronize()

    def _prefetch(self, index: int) -> Block:
        if (block := self._resident.get(index)) is not None:
            return block
        if self.device.type == "cuda":
            with torch.cuda.stream(self._copying):
                block = self.load(index)
            self._copying.synchronize()  # Before another thread can find the block.
        else:
            block = self.load(index)
        if index < self.limit:
            self._resident[index] = block
        return block

    def release_freed(self) -> None:
        """torch reuses memory only on the stream that allocated it, so activations could not take what blocks left."""
        if self._has_freed and self.device.type == "cuda":
            torch.cuda.empty_cache()
        self._has_freed = False

    @functools.cached_property
    def _copying(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)


@dataclass(frozen=True)
class MemoryPlan:
    peak_bytes: int
    reasoner_stays: bool
    # How many of the generator's blocks stay on the device in each stage; the others stream.
    blocks_preparing: int
    blocks_denoising: int
    blocks_decoding: int
    chunk_rows: int
    vae_tile: int | None
    pairs_branches: bool = False  # In native steps a request's guidance branches share a pass, and round together.

    @property
    def blocks_throughout(self) -> int:
        return min(self.blocks_preparing, self.blocks_decoding)


@dataclass(frozen=True)
class Residency:
    """It alone decides which blocks stay. Callers name the work that they are about to do."""

    towers: Mapping[Tower, Blocks]

    def for_preparing(self, plan: MemoryPlan) -> None:
        self.for_text(plan.reasoner_stays)
        self._keep("generator", plan.blocks_preparing)

    def for_denoising(self, plans: Iterable[MemoryPlan]) -> None:
        self._keep("generator", min(plan.blocks_denoising for plan in plans))

    def for_next_chunk(self, plan: MemoryPlan) -> None:
        """A chunk may begin by decoding the last one, and then by encoding."""
        self._keep("generator", plan.blocks_throughout)

    def for_decoding(self, plan: MemoryPlan) -> None:
        self._keep("generator", plan.blocks_decoding)

    def for_text(self, reasoner_stays: bool) -> None:
        self._keep("reasoner", self.towers["reasoner"].count if reasoner_stays else 0)

    def evict(self, *towers: Tower) -> None:
        """By default, both."""
        for tower in towers or self.towers:
            self._keep(tower, 0)

    def _keep(self, tower: Tower, limit: int) -> None:
        self.towers[tower].keep(limit)
        for blocks in self.towers.values():
            blocks.release_freed()

"""Tensor parallelism (Shoeybi et al., 2019): each rank holds some heads and some of the MLP's width of every block."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from cosmos3.model.block import Block
from cosmos3.model.config import ModelConfig
from cosmos3.model.lora import Adapter, BlockLora
from cosmos3.model.streams import upload
from cosmos3.parallel.group import Group
from cosmos3.quant.formats import Format
from cosmos3.quant.precision import LINEAR_GROUPS, BlockPrecision
from cosmos3.quant.torch_ops import InputFormat, Paired, Quantized, Rows, largest_magnitude, quantize_with

# These read a part of their input, so each rank's output is one term of a sum. The others write a part of their output.
SUMMED = ("out", "down")


def narrowed(config: ModelConfig, ranks: int) -> ModelConfig:
    """The model of which one rank's part of a block is a whole block."""
    widths = ("num_attention_heads", "num_key_value_heads", "intermediate_size")
    return replace(config, **{name: getattr(config, name) // ranks for name in widths})


def split_block(group: Group, whole: Block, config: ModelConfig, device: torch.device) -> Block:
    """Copy this rank's part of a generator block to `device`. Codes and scales are cut, never rounded again."""
    formats = {name: x.format for g in LINEAR_GROUPS for name, x in getattr(whole, g).named_children()}
    with torch.device("meta"):
        part = PartialBlock(group, narrowed(config, group.size), formats)
    tensors = whole.state_dict()
    for name, like in part.state_dict().items():
        for axis, size in enumerate(like.shape):
            if size != tensors[name].shape[axis]:
                tensors[name] = tensors[name].narrow(axis, group.rank * size, size)
    part.assign({name: upload(x.clone(memory_format=torch.contiguous_format), device) for name, x in tensors.items()})
    return part


class PartialBlock(Block):
    """A narrower block, which adds up its two outputs with the other ranks'. It takes whole adapters."""

    def __init__(self, group: Group, config: ModelConfig, formats: Mapping[str, Format]) -> None:
        super().__init__(config, "generator", formats)
        self.peers = group

    def _fused_format(self, group: str, precision: BlockPrecision, lora: BlockLora | None) -> InputFormat | None:
        return None if self._scales_tokens(group, precision) else super()._fused_format(group, precision, lora)

    def _multiply(self, group: str, x: Tensor | Quantized, precision: BlockPrecision) -> list[Rows]:
        if isinstance(x, Tensor) and (target := self._scales_tokens(group, precision)):
            x = quantize_with(lambda values: self.peers.max(largest_magnitude(values)), x, target)
        return super()._multiply(group, x, precision)

    def _project(
        self, group: str, x: Tensor | Quantized, precision: BlockPrecision, lora: BlockLora | None
    ) -> list[Rows]:
        if lora and group in lora:
            lora = {group: {name: self._own_part(group, adapter) for name, adapter in lora[group].items()}}
        outputs = super()._project(group, x, precision, lora)
        return [self._sum(y) for y in outputs] if group in SUMMED else outputs

    def _sum(self, y: Rows) -> Rows:
        return y._replace(rows=self.peers.sum(y.rows)) if isinstance(y, Paired) else self.peers.sum(y)

    def _scales_tokens(self, group: str, precision: BlockPrecision) -> InputFormat | None:
        """The format, if it scales a token by its largest channel, and that may lie on another rank."""
        target = super()._fused_format(group, precision, None)
        return target if group in SUMMED and target is not None and target.scale is None else None

    def _own_part(self, group: str, adapter: Adapter) -> Adapter:
        rank, ranks = self.peers.rank, self.peers.size
        if group in SUMMED:
            return adapter._replace(down=adapter.down.chunk(ranks, dim=1)[rank])
        return adapter._replace(up=adapter.up.chunk(ranks)[rank])

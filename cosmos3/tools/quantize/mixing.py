"""Choosing the layers of an NVFP4 model that stay in FP8."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from tqdm.auto import tqdm

from cosmos3.checkpoint.names import TOWERS
from cosmos3.model.block import Block, Tower
from cosmos3.model.config import ModelConfig
from cosmos3.quant.formats import Format
from cosmos3.quant.precision import LINEAR_GROUPS
from cosmos3.quant.registry import LINEARS
from cosmos3.runtime.model import Model
from cosmos3.tools.quantize.calibrate import Calibration, GroupKey
from cosmos3.tools.quantize.passes import Pass

PROBED_TOKENS = 1024  # The ranking settles long before a Gram matrix does,
PROBED_PASSES = 4  # but it should see several noise levels.


def most_sensitive(model: Model, calibration: Calibration, spare_bytes: int) -> set[GroupKey]:
    """The groups that save most error per byte. Text and video have no common measure, so each tower gets half."""
    chosen: set[GroupKey] = set()
    left = 0
    for tower in TOWERS:
        errors = dict(_errors(model, tower, calibration.passes[tower]))
        left += spare_bytes // len(TOWERS)
        for key in sorted(errors, key=lambda key: -errors[key] / extra_bytes(model.config, key[2])):
            if (extra := extra_bytes(model.config, key[2])) <= left:
                chosen.add(key)
                left -= extra
    return chosen


def extra_bytes(config: ModelConfig, group: str) -> int:
    shapes = config.linear_shapes[group].values()
    return sum(LINEARS[Format.FP8].nbytes(*shape) - LINEARS[Format.NVFP4].nbytes(*shape) for shape in shapes)


@torch.no_grad()
def _errors(model: Model, tower: Tower, passes: list[Pass]) -> Iterator[tuple[GroupKey, float]]:
    """How far each group, alone in NVFP4, moves its block's output: the relative squared error, summed over tokens."""
    count = max(PROBED_PASSES, len(passes) * PROBED_TOKENS // sum(len(each.x) for each in passes))
    probes = [replace(passes[index]) for index in sorted({n * len(passes) // count for n in range(count)})]
    for index in tqdm(range(model.config.num_hidden_layers), f"ranking the {tower}", unit="block", disable=None):
        block = model.blocks[tower].load(index)
        trials = {group: _with_nvfp4(model.config, tower, block, group) for group in LINEAR_GROUPS}
        errors = dict.fromkeys(trials, 0.0)
        for probe in probes:
            exact = probe.through(model, block, index)
            size = exact.float().square().sum(1).clamp(min=torch.finfo(torch.float32).tiny)
            for group, trial in trials.items():
                moved = probe.through(model, trial, index).float() - exact
                errors[group] += float((moved.square().sum(1) / size).sum())
            probe.x = exact.cpu()
        yield from (((tower, index, group), error) for group, error in errors.items())


def _with_nvfp4(config: ModelConfig, tower: Tower, dense: Block, group: str) -> Block:
    tensors, shapes = dense.state_dict(), config.linear_shapes
    for name in shapes[group]:
        weight = tensors[f"{group}.{name}.weight"]
        packed = LINEARS[Format.NVFP4].pack(weight, weight.new_ones(()))
        tensors |= {f"{group}.{name}.{suffix}": tensor for suffix, tensor in packed.items()}
    formats = {name: Format.NVFP4 if own == group else Format.DENSE for own in shapes for name in shapes[own]}
    with torch.device("meta"):
        block = Block(config, tower, formats)
    block.assign(tensors)
    return block

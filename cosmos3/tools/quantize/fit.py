"""Quantizing a tower block by block, and choosing the layers of an NVFP4 model that stay in FP8.

Only one block's Gram matrices exist at a time: Nano's 72 would take 58 GB.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from tqdm.auto import tqdm

from cosmos3.checkpoint.names import TOWERS, stored_name
from cosmos3.checkpoint.quantization import quantized_tensors
from cosmos3.checkpoint.weights import NORMS
from cosmos3.model.block import Block, Tower
from cosmos3.model.config import ModelConfig
from cosmos3.quant.formats import Format
from cosmos3.quant.gptq import Hessian, damped
from cosmos3.quant.linear import LinearGroup
from cosmos3.quant.precision import LINEAR_GROUPS
from cosmos3.quant.registry import LINEARS
from cosmos3.quant.smoothing import smoothed_norm
from cosmos3.runtime.model import Model
from cosmos3.tools.quantize.calibrate import Calibration, GroupKey, Pass

SAMPLED_ROWS = 256  # On which smoothing is tried.
PROBED_TOKENS = 1024  # The ranking settles long before a Gram matrix does,
PROBED_PASSES = 4  # but it should see several noise levels.


def enough_text(config: ModelConfig) -> int:
    """The tokens from which the reasoner is fitted. With fewer, it might read other text worse than before."""
    return config.hidden_size // 2


def reasoner_note(calibration: Calibration, config: ModelConfig) -> str:
    tokens, enough = calibration.text_tokens, enough_text(config)
    if tokens >= enough:
        return f"The reasoner is fitted to {tokens:,} tokens of text."
    return f"The reasoner is not fitted: it read {tokens:,} tokens of text, and needs {enough:,}. Add more by --text."


@dataclass
class Activations:
    """What one group of linears reads."""

    gram: Tensor  # [in, in]: x.T @ x
    stride: int
    count: int = 0
    rows: list[Tensor] = field(default_factory=list)  # Every `stride`th.

    def add(self, x: Tensor) -> None:
        x = x.float()
        self.gram.addmm_(x.T, x)
        self.rows.append(x[(-1 - self.count) % self.stride :: self.stride].clone())
        self.count += len(x)


@dataclass
class Fitter:
    model: Model
    calibration: Calibration
    formats: Mapping[GroupKey, Format]
    gptq: bool
    smooths: bool
    factors: dict[str, Tensor]  # Of the norms that were smoothed so far.

    def blocks(self) -> Iterator[dict[str, Tensor]]:
        """The tensors that change in each block."""
        config = self.model.config
        for tower, index in itertools.product(TOWERS, range(config.num_hidden_layers)):
            is_fitted = tower == "generator" or self.calibration.text_tokens >= enough_text(config)
            seen = self._advance(tower, index, watches=self.gptq and is_fitted)
            tensors: dict[str, Tensor] = {}
            for group in LINEAR_GROUPS:
                tensors |= self._quantize((tower, index, group), seen.pop(group, None))
            yield tensors

    @torch.no_grad()
    def _advance(self, tower: Tower, index: int, watches: bool) -> dict[str, Activations]:
        """Take the tower's passes through the dense block."""
        model, passes = self.model, self.calibration.passes[tower]
        seen: dict[str, Activations] = {}
        stride = max(sum(len(each.x) for each in passes) // SAMPLED_ROWS, 1)

        def observe(group: str, _: LinearGroup, args: tuple[Tensor, ...]) -> None:
            if group not in seen:
                seen[group] = Activations(torch.zeros(2 * args[0].shape[1:], device=model.device), stride)
            seen[group].add(args[0])

        block = model.blocks[tower].load(index)
        for group in LINEAR_GROUPS if watches else ():
            block.get_submodule(group).register_forward_pre_hook(functools.partial(observe, group))
        for each in passes:
            each.x = each.through(model, block, index).cpu()
        return seen

    def _quantize(self, key: GroupKey, inputs: Activations | None) -> dict[str, Tensor]:
        tower, index, group = key
        fmt, largest = self.formats[key], self.calibration.largest[key]
        names = [stored_name(tower, index, f"{group}.{name}") for name in self.model.config.linear_shapes[group]]
        weights = [self._read(f"{name}.weight") for name in names]
        tensors, hessian = {}, None
        if inputs is not None:
            gram = damped(inputs.gram, inputs.count)
            if self.smooths and fmt is Format.NVFP4 and group in NORMS:
                norm = stored_name(tower, index, NORMS[group])
                dense = self._read(norm).to(gram.device), torch.cat(weights).to(gram.device)
                if smoothed := smoothed_norm(*dense, inputs.gram.diagonal(), torch.cat(inputs.rows)):
                    tensors[norm], self.factors[norm] = (tensor.cpu() for tensor in smoothed)
                    weights = [weight.float() * self.factors[norm] for weight in weights]
                    factors = smoothed[1]
                    gram, largest = gram / factors / factors[:, None], largest / factors
            hessian = Hessian.of(gram)
        elif self.gptq:  # With all inputs taken to be alike, only the search for scales is left.
            hessian = Hessian.of(torch.eye(len(largest), device=self.model.device))
        for name, weight in zip(names, weights, strict=True):
            tensors |= quantized_tensors(name, weight, largest.max().cpu(), fmt, hessian)
        return tensors

    def _read(self, name: str) -> Tensor:
        return self.model.weights.shards.read([name])[name]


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

"""Quantizing a tower block by block. Only one block's Gram matrices exist at a time: Nano's 72 would take 58 GB."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cosmos3.checkpoint.names import TOWERS, stored_name
from cosmos3.checkpoint.quantization import quantized_tensors
from cosmos3.checkpoint.weights import NORMS
from cosmos3.model.block import Tower
from cosmos3.model.config import ModelConfig
from cosmos3.quant.formats import Format
from cosmos3.quant.gptq import Hessian, damped
from cosmos3.quant.linear import LinearGroup
from cosmos3.quant.precision import LINEAR_GROUPS
from cosmos3.quant.smoothing import smoothed_norm
from cosmos3.runtime.model import Model
from cosmos3.tools.quantize.calibrate import Calibration, GroupKey

SAMPLED_ROWS = 256  # On which smoothing is tried.


def enough_text(config: ModelConfig) -> int:
    """The tokens from which the reasoner is fitted. With fewer, it might read other text worse than before."""
    return config.hidden_size // 2


def reasoner_note(calibration: Calibration, config: ModelConfig) -> str:
    tokens, enough = calibration.text_tokens, enough_text(config)
    if tokens >= enough:
        return f"The reasoner is fitted to {tokens:,} tokens of text."
    return f"The reasoner is not fitted: it read {tokens:,} tokens of text, and needs {enough:,}. Add more by --text."


@dataclass
class Inputs:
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
            seen, tensors = self._advance(tower, index, watches=self.gptq and is_fitted), dict[str, Tensor]()
            for group in LINEAR_GROUPS:
                tensors |= self._quantize((tower, index, group), seen.pop(group, None))
            yield tensors

    @torch.no_grad()
    def _advance(self, tower: Tower, index: int, watches: bool) -> dict[str, Inputs]:
        """Take the tower's passes through the dense block."""
        model, passes, seen = self.model, self.calibration.passes[tower], dict[str, Inputs]()
        stride = max(sum(len(each.x) for each in passes) // SAMPLED_ROWS, 1)

        def observe(group: str, _: LinearGroup, args: tuple[Tensor, ...]) -> None:
            if group not in seen:
                seen[group] = Inputs(torch.zeros(2 * args[0].shape[1:], device=model.device), stride)
            seen[group].add(args[0])

        block = model.blocks[tower].load(index)
        for group in LINEAR_GROUPS if watches else ():
            block.get_submodule(group).register_forward_pre_hook(functools.partial(observe, group))
        for each in passes:
            each.x = each.through(model, block, index).cpu()
        return seen

    def _quantize(self, key: GroupKey, inputs: Inputs | None) -> dict[str, Tensor]:
        (tower, index, group), fmt, largest = key, self.formats[key], self.calibration.largest[key]
        names = [stored_name(tower, index, f"{group}.{name}") for name in self.model.config.linear_shapes[group]]
        weights, tensors, hessian = [self._read(f"{name}.weight") for name in names], {}, None
        if inputs is not None:
            gram = damped(inputs.gram, inputs.count)
            if self.smooths and fmt is Format.NVFP4 and group in NORMS:
                norm, energy = stored_name(tower, index, NORMS[group]), inputs.gram.diagonal()
                dense = self._read(norm).to(gram.device), torch.cat(weights).to(gram.device)
                if smoothed := smoothed_norm(*dense, energy, torch.cat(inputs.rows)):
                    tensors[norm], self.factors[norm] = (tensor.cpu() for tensor in smoothed)
                    weights, factors = [weight.float() * self.factors[norm] for weight in weights], smoothed[1]
                    gram, largest = gram / factors / factors[:, None], largest / factors
            hessian = Hessian.of(gram)
        elif self.gptq:  # With all inputs taken to be alike, only the search for scales is left.
            hessian = Hessian.of(torch.eye(len(largest), device=self.model.device))
        for name, weight in zip(names, weights, strict=True):
            tensors |= quantized_tensors(name, weight, largest.max().cpu(), fmt, hessian)
        return tensors

    def _read(self, name: str) -> Tensor:
        return self.model.weights.shards.read([name])[name]

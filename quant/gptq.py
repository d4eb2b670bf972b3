"""GPTQ (Frantar et al., 2022): as each column of a weight is rounded, the columns still to come make up for its error.

Each block of 16 columns is rounded under several scales, and each row keeps the scale that disturbs its output least.
Only the values of codes and scales differ from plain rounding, so every reader of the format takes them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cosmos3.quant.formats import NVFP4_BLOCK as BLOCK

DAMPING = 0.6  # With as many rows as columns. It falls as sampling errors do, with the root of the rows.
FLOOR = 2.5  # Of the median channel's energy: what a channel that calibration found quiet may yet carry.


def damped(gram: Tensor, rows: int) -> Tensor:
    """`gram`, which is `x.T @ x` of so many rows, trusted only as far as they allow.

    The usual share of the mean diagonal would be set by a few huge channels, and ignore how little was seen.
    """
    energy = gram.diagonal()
    typical = energy[energy > 0].median().nan_to_num(1.0)
    return gram.diagonal_scatter(energy + DAMPING * (len(gram) / rows) ** 0.5 * (energy + FLOOR * typical))


class Hessian(NamedTuple):
    """What errors in a linear's columns cost on its inputs, factored for rounding them one after another."""

    order: Tensor  # [in]. Large inputs go first, while many columns can still help, and blocks stay together.
    shares: Tensor  # [in, in], in that order: how far column i moves for each unit of error in an earlier column j.
    costs: Tensor  # [in]: of the squared error that is then left in each column.

    @classmethod
    def of(cls, gram: Tensor) -> Hessian:
        """For a `gram` that is `damped`."""
        energy = gram.diagonal().view(-1, BLOCK)
        blocks = energy.amax(1).argsort(descending=True, stable=True)
        order = (BLOCK * blocks[:, None] + energy[blocks].argsort(descending=True, stable=True)).flatten()
        backwards = order.flip(0)  # This factor saves the paper's inversion (Chee et al., 2023, show them equal).
        lower = torch.linalg.cholesky(gram[backwards[:, None], backwards])
        pivots = lower.diagonal().clone()
        return cls(order, lower.div_(pivots).flip(0, 1).T.contiguous(), pivots.square().flip(0))


def rounded(
    weight: Tensor,  # [out, in]
    hessian: Hessian,
    scales_to_try: Callable[[Tensor], Tensor],  # A block's columns [16, out] -> [tries, out]
    nearest: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor]:
    """Values on the grid of `nearest`, `[out, in]`, and the scale that each block of them takes, `[out, in / 16]`."""
    order, shares, costs = hessian
    columns = weight.to(order.device, torch.float32).T[order].contiguous()
    errors, values, scales = torch.empty_like(columns), torch.empty_like(columns), []
    for start in range(0, len(columns), BLOCK):
        block = slice(start, start + BLOCK)
        wanted = torch.addmm(columns[block], shares[block, :start], errors[:start])
        tries = scales_to_try(wanted)
        grid, loss = _round_block(columns[block], wanted, shares[block, block], costs[block], tries, nearest)
        best = loss.min(0, keepdim=True).indices
        scales.append(tries.gather(0, best)[0])
        values[block] = grid.gather(1, best.expand(BLOCK, 1, -1))[:, 0]
        errors[block] = columns[block] - values[block] * scales[-1]
    return values[order.argsort()].T.contiguous(), torch.stack(scales, 1)[:, order[::BLOCK].argsort()]


def _round_block(
    columns: Tensor, wanted: Tensor, shares: Tensor, costs: Tensor, scales: Tensor, nearest: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Under every one of `scales` at once: the values `[16, tries, out]`, and their loss `[tries, out]`."""
    values, errors, left = (scales.new_empty(BLOCK, *scales.shape) for _ in range(3))
    for index in range(BLOCK):
        target = (shares[index, :index] @ errors[:index].flatten(1)).view_as(scales).add_(wanted[index])
        values[index] = value = nearest(target / scales)
        torch.addcmul(target, value, scales, value=-1, out=left[index])
        torch.addcmul(columns[index], value, scales, value=-1, out=errors[index])
    return values, (costs @ left.square_().flatten(1)).view_as(scales)

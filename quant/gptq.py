"""GPTQ (Frantar et al., 2022): as each column of a weight is rounded, the columns still to come make up for its error.

Only the codes differ from plain rounding. The scales and the layout stay, so every reader of the format takes them.
"""

from collections.abc import Callable

import torch
from torch import Tensor

# Errors move only within a span of columns. Whole Gram matrices would take 29 GB for Nano's generator, and these 1.8.
MAX_SPAN = 512
DAMPING = 0.01  # Of the mean diagonal. It keeps errors out of directions that calibration never saw.


def gram(x: Tensor) -> Tensor:
    """The products of a linear's inputs `[rows, in]` with each other, by span: `[spans, width, width]`."""
    width = max(width for width in range(1, MAX_SPAN + 1) if x.shape[1] % width == 0)
    spans = _by_span(x.float(), width)
    return spans @ spans.mT


def rounded(weight: Tensor, steps: Tensor, grams: Tensor, nearest: Callable[[Tensor], Tensor]) -> Tensor:
    """`weight / steps` on the grid of `nearest`. Columns with large inputs go first, while many can still help."""
    weight, steps = weight.to(grams.device, torch.float32), steps.to(grams.device).expand(weight.shape)
    spans, width = grams.shape[:2]
    order = grams.diagonal(dim1=1, dim2=2).argsort(descending=True, stable=True)
    span = torch.arange(spans, device=grams.device)[:, None]
    shares = _shares(grams[span[..., None], order[:, :, None], order[:, None, :]])
    columns, steps = (_by_span(tensor, width)[span, order] for tensor in (weight, steps))
    errors, result = torch.empty_like(columns), torch.empty_like(columns)
    for index in range(width):
        wanted = columns[:, index] - (shares[:, None, :index, index] @ errors[:, :index])[:, 0]
        result[span[:, 0], order[:, index]] = value = nearest(wanted / steps[:, index])
        errors[:, index] = wanted - value * steps[:, index]
    return result.flatten(0, 1).T.contiguous()


def _shares(grams: Tensor) -> Tensor:
    """`[span, i, j]`: how far the later column j moves for each unit of column i's error, by least squares."""
    grams = grams.to(torch.float64, copy=True)
    diagonal = grams.diagonal(dim1=1, dim2=2)
    level = diagonal.mean(1, keepdim=True)
    diagonal += DAMPING * torch.where(level > 0, level, 1.0)
    upper = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(grams)), upper=True)
    return (upper / upper.diagonal(dim1=1, dim2=2)[..., None]).float()


def _by_span(matrix: Tensor, width: int) -> Tensor:  # [rows, in] -> [spans, width, rows]
    return matrix.T.unflatten(0, (-1, width))

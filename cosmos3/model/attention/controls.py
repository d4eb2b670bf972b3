"""Attention that weighs several control videos, as NVIDIA's framework does it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def attend_by_control(
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
    queries: Tensor,  # Of each control, then of the target. All are equally long.
    keys: Tensor,  # The prompt's, then as the queries.
    values: Tensor,
    weights: Sequence[float],  # They sum to one. With none, this is plain attention.
) -> Tensor:
    """Each control meets the prompt and the target, but no other control. The target takes the weighted mean."""
    if not weights:
        return attend(queries, keys, values)
    rows = len(queries) // (len(weights) + 1)
    prompt = len(keys) - len(queries)
    attended = torch.zeros_like(queries)
    for index, weight in enumerate(weights):
        own = slice(index * rows, (index + 1) * rows)
        seen = (torch.cat((x[:prompt], x[prompt:][own], x[-rows:])) for x in (keys, values))
        attended[own], target = attend(torch.cat((queries[own], queries[-rows:])), *seen).split(rows)
        attended[-rows:] += weight * target
    return attended

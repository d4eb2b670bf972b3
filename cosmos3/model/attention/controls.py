"""Attention that weighs several control videos, as NVIDIA's framework does it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cosmos3.model.attention.dense import Attend


def attend_by_control(
    attend: Attend,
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


def spans_of_pair(spans: Sequence[range], tokens: int, controls: int) -> list[range]:
    """Where `spans` of all the queries lie among those of one control and the target. Controls are all alike."""
    skipped = max(controls - 1, 0) * tokens // (controls + 1)
    return [range(max(span.start - skipped, 0), span.stop - skipped) for span in spans if span.stop > skipped]

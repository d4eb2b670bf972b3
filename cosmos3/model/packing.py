"""Where the tokens of several branches lie among the rows of one pass.

Branches follow each other, except paired ones, which take turns token by token. So any cut between two tokens, into
chunks or among ranks, keeps a pair together.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor


class Span(NamedTuple):
    """Consecutive rows in which every token has as many branches."""

    start: int
    stop: int
    branches: int


@dataclass(frozen=True)
class Packing:
    spans: tuple[Span, ...]
    branch_rows: Sequence[Sequence[slice]]  # For each branch, in the order of its tokens.
    chunk_rows: int  # How many go through the linears at once, which is where activations are widest.
    held: range  # The rows that this rank takes through them.

    @classmethod
    def of(cls, groups: Sequence[Sequence[int]], chunk_rows: int) -> Packing:
        """For the token counts of groups of paired branches. A shorter branch lacks the first tokens: the controls."""
        spans: list[Span] = []
        branch_rows: list[list[slice]] = []
        start = 0
        for counts in groups:
            group_rows: list[list[slice]] = [[] for _ in counts]
            for length, shorter in pairwise(sorted({*counts, 0}, reverse=True)):
                present = [rows for rows, count in zip(group_rows, counts, strict=True) if count >= length]
                stop = start + (length - shorter) * len(present)
                for turn, rows in enumerate(present):
                    rows.append(slice(start + turn, stop, len(present)))
                if spans and spans[-1].branches == len(present):  # Then they can share a matmul.
                    start = spans.pop().start
                spans.append(Span(start, stop, len(present)))
                start = stop
            branch_rows += group_rows
        return cls(tuple(spans), branch_rows, chunk_rows, range(start))

    @cached_property
    def chunks(self) -> list[tuple[slice, int]]:
        """Of the held rows, counted from the first, each with its number of branches."""
        chunks = []
        for span in self.spans:
            start = max(span.start, self.held.start) - self.held.start
            stop = min(span.stop, self.held.stop) - self.held.start
            size = max(self.chunk_rows // span.branches, 1) * span.branches
            chunks += [(slice(row, min(row + size, stop)), span.branches) for row in range(start, stop, size)]
        return chunks

    def token_start(self, row: int) -> int:
        """The first row of the token that `row` belongs to."""
        return row - sum((row - span.start) % span.branches for span in self.spans if span.start <= row < span.stop)

    def pack(self, branches: Sequence[Tensor]) -> Tensor:
        packed = branches[0].new_empty(self.spans[-1].stop, *branches[0].shape[1:])
        for index, values in enumerate(branches):
            self.write(packed, index, values)
        return packed

    def read(self, packed: Tensor, branch: int) -> Tensor:
        """A view where that is possible."""
        parts = [packed[rows] for rows in self.branch_rows[branch]]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def write(self, packed: Tensor, branch: int, values: Tensor) -> None:
        start = 0
        for rows in self.branch_rows[branch]:
            part = packed[rows]
            part.copy_(values[start : start + len(part)])
            start += len(part)

"""The attention of one guidance branch in one block."""

from typing import NamedTuple

import torch
from torch import Tensor

from cosmos3.model.attention.controls import attend_by_control
from cosmos3.model.attention.dense import attention
from cosmos3.model.attention.int8 import attention_8bit
from cosmos3.model.attention.plan import BlockAttention


class Context(NamedTuple):
    """What a branch attends to beside itself, and what its own tokens are."""

    keys: Tensor  # The prompt's.
    values: Tensor
    tokens: int  # The branch's own.
    control_weights: tuple[float, ...]
    exact: tuple[range, ...]  # Own tokens that sparse attention may not approximate.


def attend_branch(method: BlockAttention, context: Context, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    keys, values = torch.cat((context.keys, k)), torch.cat((context.values, v))
    attend = attention_8bit if method.in_8_bits else attention
    return attend_by_control(attend, q, keys, values, context.control_weights)

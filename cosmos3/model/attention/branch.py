"""The attention of one guidance branch in one block."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from cosmos3.model.attention.backends import dense_attention
from cosmos3.model.attention.controls import attend_by_control, spans_of_pair
from cosmos3.model.attention.int8 import attention_8bit
from cosmos3.model.attention.past import BlockHistory
from cosmos3.model.attention.plan import BlockAttention
from cosmos3.model.attention.sparse import sparse_attention_


class Context(NamedTuple):
    """What a branch attends to beside itself, and what its own tokens are."""

    keys: Tensor  # The prompt's.
    values: Tensor
    tokens: int  # The branch's own.
    control_weights: tuple[float, ...]
    exact: tuple[range, ...]  # Own tokens that sparse attention may not approximate.
    history: BlockHistory | None = None


def attend_branch(method: BlockAttention, context: Context, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """It may overwrite `q`."""
    later_keys, later_values = ([k], [v]) if context.history is None else context.history.with_own(k, v)
    keys, values = torch.cat((context.keys, *later_keys)), torch.cat((context.values, *later_values))
    backend = method.backend
    if backend in ("cudnn", "sdpa") and context.history is not None and not context.history.is_full:
        backend = "flash"  # cuDNN would build a plan for each length.
    attend = attention_8bit if method.in_8_bits else dense_attention(backend)
    if method.is_sparse:
        exact = spans_of_pair(context.exact, len(q), len(context.control_weights))
        attend = partial(sparse_attention_, exact=exact, dense=attend)
    return attend_by_control(attend, q, keys, values, context.control_weights)

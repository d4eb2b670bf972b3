"""Attention with 8-bit queries and keys."""

from torch import Tensor

from cosmos3.model.attention.dense import attention
from cosmos3.quant import torch_ops
from cosmos3.quant.kernels.dispatch import trusted_kernel


def attention_8bit(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Scores come from INT8 queries and keys. Values keep 16 bits."""
    if kernel := trusted_kernel("attention_8bit", (q, k, v)):
        return kernel(q, k, v)
    return attention(*torch_ops.round_queries_and_keys(q, k), v)

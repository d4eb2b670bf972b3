"""One pre-norm transformer block. Both towers are made of it; they differ in what they attend to."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor, nn

from cosmos3.model.config import ModelConfig
from cosmos3.model.lora import BlockLora
from cosmos3.model.streams import Rope
from cosmos3.quant import ops
from cosmos3.quant.formats import Format
from cosmos3.quant.linear import LinearGroup
from cosmos3.quant.precision import BlockPrecision
from cosmos3.quant.registry import LINEARS
from cosmos3.quant.torch_ops import InputFormat, Quantized, Rows

Tower = Literal["reasoner", "generator"]


class Block(nn.Module):
    """The halves on either side of attention work token by token, so any sequences can be packed into `x`."""

    attention_norm: Tensor
    mlp_norm: Tensor
    q_norm: Tensor | None
    k_norm: Tensor | None
    shared_k_norm: Tensor | None  # Edge norms the reasoner's keys for the generator, but not for itself.

    def __init__(self, config: ModelConfig, tower: Tower, formats: Mapping[str, Format]) -> None:
        """`formats` holds each linear's, by its name in `config.linear_shapes`."""
        super().__init__()
        self.eps, self.head_dim = config.rms_norm_eps, config.head_dim
        self.qkv, self.out, self.up, self.down = (
            LinearGroup(**{name: LINEARS[formats[name]](*shape) for name, shape in shapes.items()})
            for shapes in config.linear_shapes.values()
        )
        norms_heads = tower == "generator" or config.qk_norm_for_text
        for name, size, present in (
            ("attention_norm", config.hidden_size, True),
            ("mlp_norm", config.hidden_size, True),
            ("q_norm", config.head_dim, norms_heads),
            ("k_norm", config.head_dim, norms_heads),
            ("shared_k_norm", config.head_dim, config.use_und_k_norm_for_gen and not norms_heads),
        ):
            self.register_buffer(name, torch.ones(size, dtype=torch.bfloat16) if present else None)

    def assign(self, tensors: Mapping[str, Tensor]) -> None:
        """Take `tensors` as the weights, without copying them."""
        self.load_state_dict(tensors, assign=True)
        for group in (self.qkv, self.out, self.up, self.down):
            group.compare_input_scales()

    def before_attention(
        self, x: Tensor, rope: Rope, precision: BlockPrecision, lora: BlockLora | None = None
    ) -> tuple[Tensor, ...]:
        """Queries, keys, values, and the keys that the generator sees: `[tokens, heads, head_dim]` each."""
        normed = self._norm(x, self.attention_norm, "qkv", precision, lora)
        q, k, v = (y.unflatten(-1, (-1, self.head_dim)) for y in self._project("qkv", normed, precision, lora))
        keys = ops.norm_rope(k, self.k_norm, self.eps, *rope)
        shared_keys = keys if self.shared_k_norm is None else ops.norm_rope(k, self.shared_k_norm, self.eps, *rope)
        return ops.norm_rope(q, self.q_norm, self.eps, *rope), keys, ops.plain(v), shared_keys

    def after_attention(
        self, x: Tensor, attended: Tensor, precision: BlockPrecision, lora: BlockLora | None = None
    ) -> Tensor:
        x = ops.add(x, *self._project("out", attended.flatten(1), precision, lora))
        normed = self._norm(x, self.mlp_norm, "up", precision, lora)
        hidden = self._activate(self._project("up", normed, precision, lora), precision, lora)
        return ops.add(x, *self._project("down", hidden, precision, lora))

    def _fused_format(self, group: str, precision: BlockPrecision, lora: BlockLora | None) -> InputFormat | None:
        """The format in which a group's input can be produced at once. An adapter needs it at 16 bits."""
        if lora and group in lora:
            return None
        return getattr(self, group).shared_format(getattr(precision, group), precision.pairing)

    def _norm(
        self, x: Tensor, weight: Tensor, group: str, precision: BlockPrecision, lora: BlockLora | None
    ) -> Tensor | Quantized:
        target = self._fused_format(group, precision, lora)
        return ops.rms_norm_quantize(x, weight, self.eps, target) if target else ops.rms_norm(x, weight, self.eps)

    def _activate(self, projected: list[Rows], precision: BlockPrecision, lora: BlockLora | None) -> Tensor | Quantized:
        up, *gates = projected
        gate = gates[0] if gates else None
        target = self._fused_format("down", precision, lora)
        return ops.activate_quantize(up, gate, target) if target else ops.activate(up, gate)

    def _multiply(self, group: str, x: Tensor | Quantized, precision: BlockPrecision) -> list[Rows]:
        return getattr(self, group)(x, getattr(precision, group), precision.pairing)

    def _project(
        self, group: str, x: Tensor | Quantized, precision: BlockPrecision, lora: BlockLora | None
    ) -> list[Rows]:
        outputs = self._multiply(group, x, precision)
        if not lora or group not in lora:
            return outputs
        assert isinstance(x, Tensor)
        adapters = (lora[group].get(name) for name, _ in getattr(self, group).named_children())
        return [
            ops.plain(y) if adapter is None else ops.add(adapter(x), y)
            for y, adapter in zip(outputs, adapters, strict=True)
        ]

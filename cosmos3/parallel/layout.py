"""The `parallel` option: how many ranks share a clip in each way."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cosmos3.errors import InputError, suggest, whole_number
from cosmos3.model.config import ModelConfig

# Ranks are numbered with the last changing fastest.
AXES = ("guidance", "pipeline", "sequence", "tensor")
ALIGNMENT = 32  # Of a linear's sizes: the strictest that a format's matmul asks for.


@dataclass(frozen=True)
class Layout:
    """`parallel` is text such as `guidance=2,sequence=4`, or a mapping, with the keys below.

    The product of the four splits is the number of ranks. Ranks count through `tensor` first, and then `sequence`,
    `pipeline` and `guidance`, so those that talk most share a host. If a rank dies, the others fail at their next
    exchange with it. Every call then raises `GenerationError`, or inside an NCCL exchange torch ends the process.
    """

    guidance: int = 1
    """Each rank takes the prompt's pass or the negative prompt's, and only their results travel, once a step. At
    most 2 ranks have work, or 3 in transfer."""
    pipeline: int = 1
    """Each rank takes consecutive blocks, and hands the hidden states on. It is at most the blocks (36 in Nano)."""
    sequence: int = 1
    """Each rank takes some tokens, and in attention some heads (Ulysses). Queries, keys, values and results travel
    in every block. `tensor` times `sequence` must divide the heads (32 in Nano)."""
    tensor: int = 1
    """Each rank takes a slice of every linear layer, and the hidden states are summed twice in every block. It must
    divide the key/value heads (8 in Nano)."""
    timeout: int = 600
    """Seconds that a rank waits for a frozen one. Keep it above the slowest step; the first also loads the weights."""

    @classmethod
    def parse(cls, given: str | Mapping[str, int] | Layout | None) -> Layout:
        """From "guidance=2,sequence=4", or the same as a mapping. None is one device."""
        if given is None or isinstance(given, Layout):
            return given or cls()
        pairs: list[Any]
        if isinstance(given, str):
            pairs = [[word.strip() for word in part.partition("=")[::2]] for part in given.split(",")]
        elif isinstance(given, Mapping):
            pairs = list(given.items())
        else:
            raise InputError(f"parallel is {given!r}. Say how to share the work, such as 'guidance=2,sequence=4'.")
        counts: dict[str, int] = {}
        for name, count in pairs:
            if name not in (known := (*AXES, "timeout")):
                raise InputError(f"parallel has no {name!r}. {suggest(name, known)}")
            if name in counts:
                raise InputError(f"parallel gives {name} twice. Keep one.")
            counts[name] = whole_number(f"parallel: {name}", int(count) if str(count).isdecimal() else count)
        return cls(**counts)

    @property
    def degrees(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in AXES}

    @property
    def ranks(self) -> int:
        return math.prod(self.degrees.values())

    def __str__(self) -> str:
        return ",".join(f"{axis}={size}" for axis, size in self.degrees.items() if size > 1)


def check_layout(layout: Layout, config: ModelConfig) -> None:
    """Refuse a layout into which this model cannot be cut."""
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    widths = (config.intermediate_size, heads * config.head_dim)
    cuts = [n for n in range(2, kv_heads + 1) if not kv_heads % n and not any(w % (n * ALIGNMENT) for w in widths)]
    own = heads // layout.tensor
    rules = (
        ("tensor", [1, *cuts], f"its {kv_heads} key/value heads and its MLP of {widths[0]} must divide evenly"),
        ("sequence", [n for n in range(1, own + 1) if not own % n], f"tensor x sequence must divide its {heads} heads"),
    )
    for axis, allowed, reason in rules:
        if (size := getattr(layout, axis)) not in allowed:
            choices = " or ".join(map(str, allowed))
            raise InputError(f"parallel: {axis}={size} does not suit this model, as {reason}. Use {choices}.")
    if layout.pipeline > (blocks := config.num_hidden_layers):
        raise InputError(f"parallel: pipeline={layout.pipeline}, but this model has {blocks} blocks. Use at most that.")


def portions(count: int, parts: int) -> list[range]:
    """Cut `range(count)` into consecutive parts. Where it does not divide, the first ones are longer by one."""
    size, extra = divmod(count, parts)
    starts = [part * size + min(part, extra) for part in range(parts + 1)]
    return [range(starts[part], starts[part + 1]) for part in range(parts)]

"""Count the operations of real code on the `meta` device, as a GPU would launch them, and price them for a card."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from cosmos3.quant import ops
from cosmos3.quant.cards import CARDS, Card
from cosmos3.quant.kernels.variants import HOMES

WITHOUT_KERNEL = {"empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view", "lift_fresh"}
MATMULS = {
    torch.float8_e4m3fn: ("fp8_matmul", 1),
    torch.int8: ("int8_matmul", 1),
    torch.float4_e2m1fn_x2: ("fp4_matmul", 2),
}


@dataclass(frozen=True)
class Rates:
    """All that is assumed. The defaults are an H100's, and are fitted to the times that NVIDIA publishes for it."""

    matmul: float = 720e12  # In FLOP/s.
    fp8_matmul: float = 1250e12
    int8_matmul: float = 1250e12
    fp4_matmul: float = 0.0
    attention: float = 650e12
    convolution: float = 500e12
    memory: float = 2.7e12  # In bytes/s.
    link: float = 16e9  # From the host's memory, through pinned buffers.
    launch: float = 2e-6  # The seconds of the shortest kernel.
    kept_blocks: float = 1 / 6  # The share of the video's key blocks that Sol-Attn attends to exactly.
    sparse_efficiency: float = 0.6  # The FLOP/s of its kernel, over those of dense attention.
    speedup_8bit: float = 1.0  # Of 8-bit attention over dense. Its values keep 16 bits, so 1.33 is the most possible.

    @classmethod
    def of(cls, card: Card) -> "Rates":
        """Any card is taken to reach the same shares of its peaks as an H100 does."""
        h100, fitted = CARDS["h100"], cls()
        speed = card.bfloat16 / h100.bfloat16
        per_quantized_peak = fitted.fp8_matmul / h100.fp8
        return cls(
            matmul=fitted.matmul * speed,
            fp8_matmul=per_quantized_peak * card.fp8,
            int8_matmul=per_quantized_peak * card.int8,
            fp4_matmul=per_quantized_peak * card.fp4,
            attention=fitted.attention * speed,
            convolution=fitted.convolution * speed,
            memory=fitted.memory * card.bandwidth / h100.bandwidth,
        )


@dataclass(frozen=True)
class Operation:
    kind: str  # The field of `Rates` that bounds it.
    flops: int
    bytes: int  # Read and written, each once.

    def seconds(self, rates: Rates) -> float:
        return max(self.flops / getattr(rates, self.kind), self.bytes / rates.memory, rates.launch)


Count = Counter[Operation]


def seconds(count: Count, rates: Rates) -> float:
    return sum(times * operation.seconds(rates) for operation, times in count.items())


def flops(count: Count) -> int:
    return sum(times * operation.flops for operation, times in count.items())


def only(kind: str, count: Count) -> Count:
    return Counter({operation: times for operation, times in count.items() if operation.kind == kind})


def repeated(count: Count, times: int) -> Count:
    return Counter({operation: times * each for operation, each in count.items()})


def counted(run: Callable[[], Any]) -> Count:
    recorder = _Recorder()
    with torch.no_grad(), ExitStack() as stack:
        # A GPU has one kernel for each of these. On `meta` they would fall apart into many operations.
        fused = [(ops, name) for name in HOMES if hasattr(ops, name)]
        for module, name in (*fused, (F, "rms_norm"), (F, "scaled_dot_product_attention")):
            stack.enter_context(mock.patch.object(module, name, recorder.as_one(getattr(module, name))))
        with recorder:
            run()
    return recorder.count


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.count: Count = Counter()
        self._is_inside_kernel = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if not func.is_view and name not in WITHOUT_KERNEL:
            self._record(name, args, out)
        return out

    def as_one(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            if self._is_inside_kernel:
                return function(*args, **kwargs)
            with _disable_current_modes(), mock.patch.object(self, "_is_inside_kernel", True):
                out = function(*args, **kwargs)
            self._record(function.__name__, args, out)
            return out

        return run

    def _record(self, name: str, args: Any, out: Any) -> None:
        if not _bytes(out):  # It ran on the host.
            return
        if name in ("mm", "addmm", "_int_mm") or "scaled_mm" in name:
            left = args[name == "addmm"]
            kind, values_per_element = MATMULS.get(left.dtype, ("matmul", 1))
            operation = Operation(kind, 2 * out.numel() * left.shape[1] * values_per_element, _bytes(args, out))
        elif "attention" in name:  # A causal one is counted in full; only the prompt's is.
            operation = Operation("attention", 4 * args[0].numel() * args[1].shape[2], _bytes(args[0], args[:3]))
        elif name == "convolution":
            operation = Operation(name, 2 * out.numel() * args[1].shape[1:].numel(), _bytes(args, out))
            if args[2] is not None:  # torch adds the bias after cuDNN's kernel.
                self._record("add_", out, out)
        else:
            operation = Operation("memory", 0, _bytes(args) if name == "copy_" else _bytes(args, out))
        self.count[operation] += 1


def _bytes(*values: Any) -> int:
    return sum(x.numel() * x.element_size() for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_meta)

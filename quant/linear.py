"""Linear layers with two paths over one copy of their weights: A16 and native."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cosmos3.quant import ops
from cosmos3.quant.formats import Format, cpu_has_fast_bfloat16, runs_natively
from cosmos3.quant.gptq import Hessian
from cosmos3.quant.kernels.dispatch import MARGIN, seconds_per_call, trusted_kernel
from cosmos3.quant.kernels.variants import FEW_ROWS, QUANTIZED
from cosmos3.quant.precision import UNPAIRED, Pairing
from cosmos3.quant.torch_ops import InputFormat, Quantized, Rows, StoredWeight, unpair_into

TILE_ROWS = 512  # Of a weight decoded at once on a CPU: a tile of Nano's stays in the last-level cache.
# Between FEW_ROWS and this, decoding inside the matmul may beat decoding first, so both are timed.
MAX_FUSED_ROWS = 512
TIMED_ROWS = 128  # One timing serves this many sizes: they take as many of the kernel's tiles.

_fused_wins: dict[tuple[object, ...], bool] = {}


class Linear(nn.Module):
    """A dense linear without bias. Quantized formats subclass it; buffers have the checkpoint's names."""

    format: ClassVar[Format] = Format.DENSE
    # What a checkpoint's `quantization_config` says of the format, beside its name in `quant_algo`.
    declaration: ClassVar[dict[str, Any]] = {"quant_method": "cosmos3", "format_version": 1}
    is_calibrated: ClassVar[bool] = False  # Whether `pack` needs to know how large its inputs get.
    quantizing_copies: ClassVar[int] = 0  # Float32 temporaries per activation while torch, not a kernel, quantizes it.
    column_group: ClassVar[int] = 1  # So many input columns share a scale.
    weight: Tensor
    weight_scale: Tensor  # Of a quantized format,
    input_scale: Tensor  # and of a calibrated one.

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        for name, (shape, dtype) in self.layout(in_features, out_features).items():
            self.register_buffer(name, torch.empty(shape, dtype=dtype))

    @staticmethod
    def layout(in_features: int, out_features: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        return {"weight": ((out_features, in_features), torch.bfloat16)}

    @staticmethod
    def pack(weight: Tensor, input_amax: Tensor) -> dict[str, Tensor]:
        """The tensors to store for a dense `weight` whose inputs reach `input_amax`."""
        return {"weight": weight}

    @classmethod
    def export(cls, weight: Tensor, input_amax: Tensor, hessian: Hessian | None = None) -> dict[str, Tensor]:
        """All that a checkpoint holds for the linear. With a `hessian`, a calibrated format rounds by GPTQ."""
        return cls.pack(weight, input_amax)

    @classmethod
    @functools.cache
    def nbytes(cls, in_features: int, out_features: int) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in cls.layout(in_features, out_features).values())

    def decode(self, rows: slice, dtype: torch.dtype) -> Tensor:
        return self.weight[rows].to(dtype)

    def stored(self) -> StoredWeight:
        return StoredWeight(self.format, self.weight, self.weight_scale)

    def input_format(self, pairing: Pairing = UNPAIRED) -> InputFormat:
        return InputFormat(self.format, self.input_scale if self.is_calibrated else None, pairing)

    def native(self, x: Quantized) -> Rows:
        raise NotImplementedError("A dense linear has no native path.")

    def a16(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            if self.format in QUANTIZED and self._fusing_pays(x):
                return ops.decode_matmul(x, self.stored())
            return F.linear(x, self.decode(slice(None), x.dtype))
        fast = x.dtype == torch.bfloat16 and cpu_has_fast_bfloat16()
        operand = x if fast else x.float()
        return self.by_tiles(lambda rows: F.linear(operand, self.decode(rows, operand.dtype)), x.shape[0], x.dtype)

    def _fusing_pays(self, x: Tensor) -> bool:
        if torch.compiler.is_compiling() or len(x) > MAX_FUSED_ROWS:  # Compiled, both ways are the same code.
            return False
        if len(x) <= FEW_ROWS:
            return True
        key = (x.device, x.dtype, self.format, self.in_features, self.out_features, (len(x) - 1) // TIMED_ROWS)
        if key not in _fused_wins:
            kernel = trusted_kernel("decode_matmul", (x, self.stored()))
            if kernel is None or torch.cuda.is_current_stream_capturing():  # A capture forbids a timing.
                return False
            fused = seconds_per_call(lambda: kernel(x, self.stored()), x.device)
            apart = seconds_per_call(lambda: F.linear(x, self.decode(slice(None), x.dtype)), x.device)
            _fused_wins[key] = MARGIN * fused < apart
        return _fused_wins[key]

    def by_tiles(
        self, multiply: Callable[[slice], Tensor], count: int, dtype: torch.dtype, branches: int = 1
    ) -> Tensor:
        """Gather `multiply` over tiles of the weight's rows, so that no whole weight is ever expanded.

        If its rows are paired `branches`, gathering also recovers those.
        """
        if self.out_features <= TILE_ROWS and branches == 1:
            return multiply(slice(None)).to(dtype)
        out = torch.empty(count, self.out_features, dtype=dtype)
        for start in range(0, self.out_features, TILE_ROWS):
            rows = slice(start, start + TILE_ROWS)
            if branches == 1:
                out[:, rows] = multiply(rows)
            else:
                unpair_into(out[:, rows], multiply(rows), branches)
        return out

    def forward(self, x: Tensor | Quantized, native: bool = False, pairing: Pairing = UNPAIRED) -> Rows:
        """From `[rows, in]` to `[rows, out]`."""
        if isinstance(x, Quantized):
            return self.native(x)
        if native and runs_natively(self.format, x.device):
            return ops.plain(self.native(ops.quantize(x, self.input_format(pairing))))
        return self.a16(x)


class LinearGroup(nn.Module):
    """Linears that read the same input, and so can share one quantization of it."""

    def __init__(self, **linears: Linear) -> None:
        super().__init__()
        for name, linear in linears.items():
            self.add_module(name, linear)
        self.shares_input = False

    def __iter__(self) -> Iterator[Linear]:
        return cast("Iterator[Linear]", iter(self._modules.values()))  # `children` would cost a small model 1%.

    def compare_input_scales(self) -> None:
        """Call once the weights are in. Calibration gives a group one input scale, but no format demands it."""
        first, *rest = self
        if first.format.capability and all(linear.format is first.format for linear in rest):
            scales = [linear.input_format().scale for linear in self]
            self.shares_input = len({float(s) for s in scales if s is not None and not s.is_meta}) <= 1

    def shared_format(self, native: bool, pairing: Pairing) -> InputFormat | None:
        """The format in which every member takes its input, if there is one: the producer can then quantize."""
        if not (native and self.shares_input):
            return None
        first = next(iter(self))
        return first.input_format(pairing) if runs_natively(first.format, first.weight.device) else None

    def forward(self, x: Tensor | Quantized, native: bool, pairing: Pairing = UNPAIRED) -> list[Rows]:
        """Either all outputs are `Paired`, or none is."""
        if isinstance(x, Tensor) and (target := self.shared_format(native, pairing)):
            x = ops.quantize(x, target)
        return [linear(x, native, pairing) for linear in self]

"""The operations that have a kernel, and what tells one compiled form of a kernel from another."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch

from cosmos3.quant.formats import Format
from cosmos3.quant.precision import UNPAIRED
from cosmos3.quant.torch_ops import as_stored

QUANTIZED = (Format.FP8, Format.FP8_DYNAMIC, Format.INT8, Format.NVFP4)
FEW_ROWS = 64  # Up to here a GPU spends its time on reading the weight, so it decodes inside the matmul.

# The module of this package that holds each operation's kernel, under the operation's own name and signature.
HOMES = {
    "quantize": "rowwise",
    "rms_norm": "rowwise",
    "rms_norm_quantize": "rowwise",
    "activate": "rowwise",
    "activate_quantize": "rowwise",
    "unpair": "rowwise",
    "norm_rope": "rowwise",
    "decode_fp8": "weights",
    "decode_fp8_dynamic": "weights",
    "decode_int8": "weights",
    "decode_nvfp4": "weights",
    "decode_matmul": "weights",
    "scale_sums": "weights",
    "attention_8bit": "attention",
}


class Variant(NamedTuple):
    op: str
    dtype: torch.dtype  # Of the activations.
    width: int  # The last axis of the first argument.
    format: Format | None = None
    bare: bool = False  # The optional argument, a gate, a residual or a norm's weight, is None.
    kv_heads: int = 0
    tall: bool = False  # `decode_matmul` with more than FEW_ROWS rows, which takes larger tiles.
    branches: int = 1  # That it pairs or unpairs.
    reads_paired: bool = False

    @classmethod
    def of_call(cls, op: str, args: tuple[Any, ...]) -> "Variant":
        x, branches_read = as_stored(args[0])
        dtype = args[-1] if isinstance(args[-1], torch.dtype) else x.dtype
        fmt = getattr(args[-1], "format", None)
        branches = max(branches_read, getattr(args[-1], "pairing", UNPAIRED).branches)
        kv_heads = args[1].shape[1] if op == "attention_8bit" else 0
        tall = op == "decode_matmul" and len(args[0]) > FEW_ROWS
        return cls(op, dtype, x.shape[-1], fmt, args[1] is None, kv_heads, tall, branches, branches_read > 1)

    def __str__(self) -> str:
        details = [self.format, str(self.dtype).removeprefix("torch."), f"width {self.width}"]
        if self.bare:
            details.append({"norm_rope": "no norm", "unpair": "no residual"}.get(self.op, "relu2"))
        if self.tall:
            details.append("many rows")
        if self.branches > 1:
            details.append(f"{'from' if self.reads_paired else 'to'} {self.branches} paired branches")
        return f"{self.op} ({', '.join(filter(None, details))})"

    @property
    def has_kernel(self) -> bool:
        """Tensor cores would round float32 operands, so torch keeps those matmuls."""
        if self.dtype == torch.float32:
            return self.op not in ("decode_matmul", "attention_8bit")
        return self.dtype in (torch.bfloat16, torch.float16)

    @property
    def native_format(self) -> Format | None:
        """The format that a GPU must multiply in to run this. Any GPU can decode any format."""
        if self.op == "attention_8bit":
            return Format.INT8
        return self.format if self.op.endswith("quantize") else None

    def kernel(self) -> Callable[..., Any]:
        """This imports triton."""
        return getattr(import_module(f"cosmos3.quant.kernels.{HOMES[self.op]}"), self.op)


def all_variants(
    dtype: torch.dtype = torch.bfloat16, hidden: int = 4096, mlp: int = 12288, head_dim: int = 128, kv_heads: int = 8
) -> Iterator[Variant]:
    """Every operation in every format, by default at Nano's sizes."""
    yield Variant("rms_norm", dtype, hidden)
    for bare in (False, True):
        yield Variant("activate", dtype, mlp, bare=bare)
        yield Variant("norm_rope", dtype, head_dim, bare=bare)
    for fmt in QUANTIZED:
        yield Variant("quantize", dtype, hidden, fmt)
        yield Variant("rms_norm_quantize", dtype, hidden, fmt)
        yield from (Variant("activate_quantize", dtype, mlp, fmt, bare) for bare in (False, True))
        yield Variant(f"decode_{fmt}", dtype, hidden * fmt.bits // 8)
        yield from (Variant("decode_matmul", dtype, hidden, fmt, tall=tall) for tall in (False, True))
    yield from paired_variants(2, dtype, hidden, mlp, head_dim)
    yield Variant("scale_sums", dtype, hidden)
    yield Variant("attention_8bit", dtype, head_dim, kv_heads=kv_heads)


def paired_variants(branches: int, dtype: torch.dtype, hidden: int, mlp: int, head_dim: int) -> Iterator[Variant]:
    """Those that a paired step takes."""
    reading = partial(Variant, branches=branches, reads_paired=True)
    yield reading("norm_rope", dtype, head_dim)
    yield reading("unpair", dtype, head_dim, bare=True)
    yield reading("unpair", dtype, hidden)
    yield reading("activate", dtype, mlp)
    for fmt in QUANTIZED:
        yield Variant("quantize", dtype, hidden, fmt, branches=branches)
        yield Variant("rms_norm_quantize", dtype, hidden, fmt, branches=branches)
        yield reading("activate_quantize", dtype, mlp, fmt)

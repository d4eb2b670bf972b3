"""Run a kernel on seeded inputs and compare it with its torch version on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from cosmos3.quant import torch_ops
from cosmos3.quant.formats import FP4_MAX, FP8_MAX, NVFP4_BLOCK, Format
from cosmos3.quant.kernels.variants import FEW_ROWS, Variant
from cosmos3.quant.precision import Pairing
from cosmos3.quant.torch_ops import InputFormat, Paired, Quantized, Rows, StoredWeight

ROWS = 37  # No tile divides it.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2**-8, torch.bfloat16: 2**-5}  # Of a value plus its row's RMS.
FLIPPED_SHARE = 1e-3  # A last-bit difference before a quantizer flips the odd code.


def reference(op: str) -> Callable[..., Any]:
    own: dict[str, Callable[..., Any]] = {"attention_8bit": _attention_8bit, "decode_matmul": _decode_matmul}
    return own.get(op) or getattr(torch_ops, op)


def _decode_matmul(x: Tensor, weight: StoredWeight) -> Tensor:
    return F.linear(x, values_of(Quantized(*weight[1:], x.dtype)).to(x.dtype))


def rounded_to_int8(x: Tensor) -> Tensor:
    """Queries or keys as 8-bit attention sees them, scaled per token and head. In float32."""
    return torch_ops.quantize(x.flatten(0, 1), InputFormat(Format.INT8, None)).values().view(x.shape)


def _attention_8bit(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    keys, values = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (rounded_to_int8(k), v.float()))
    scores = torch.einsum("qhd,khd->qhk", rounded_to_int8(q), keys) / q.shape[-1] ** 0.5
    return torch.einsum("qhk,khd->qhd", scores.softmax(-1), values).to(v.dtype), scores.logsumexp(-1)


def probe(variant: Variant, rows: int = ROWS) -> tuple[Any, ...]:
    """Arguments for `variant` on the CPU. Rows differ in scale; one holds a NaN, one an infinity and one only zeros."""
    op, dtype, width, fmt, bare, kv_heads, tall, branches, reads_paired = variant
    rows = (rows + 2 * FEW_ROWS * tall) * branches
    rng = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=rng)

    def scales(*shape: int) -> Tensor:
        return (0.5 * normal(*shape)).exp()

    def activations(*shape: int) -> Tensor:
        x = normal(rows, *shape) * scales(rows, *(1 for _ in shape))
        flat = x.view(rows, -1)
        flat[1:2, -1], flat[2:3, 0], flat[3:4] = torch.nan, torch.inf, 0
        return x.to(dtype)

    def output(x: Tensor) -> Rows:
        return Paired(x, branches) if reads_paired else x

    def stored(fmt: Format, count: int, columns: int) -> StoredWeight:
        byte = torch.randint(256, (count, columns * fmt.bits // 8), generator=rng, dtype=torch.uint8)
        if fmt is Format.INT8:
            return StoredWeight(fmt, byte.view(torch.int8), scales(count, 1) / 1000)
        if fmt is Format.NVFP4:
            block_scale = torch_ops.to_e4m3(scales(count, columns // NVFP4_BLOCK) ** 6)
            return StoredWeight(fmt, byte, scales() / 1000, block_scale)
        byte[1:][byte[1:] & 0x7F == 0x7F] = 0  # Only the first row keeps its NaNs.
        scale = scales() if fmt is Format.FP8 else scales(count, 1)
        return StoredWeight(fmt, byte.view(torch.float8_e4m3fn), scale / 1000)

    # These scales clip the largest activations.
    static = {Format.FP8: torch.tensor(5 / FP8_MAX), Format.NVFP4: torch.tensor(5 / (FP4_MAX * FP8_MAX))}
    target = () if fmt is None else (InputFormat(fmt, static.get(fmt), Pairing(branches, feedback=0.4)),)
    match op:
        case "quantize":
            return activations(width), *target
        case "rms_norm" | "rms_norm_quantize":
            return activations(width), scales(width).to(dtype), 1e-2, *target
        case "activate" | "activate_quantize":
            up = output(activations(width))
            return up, None if bare else output((2 * normal(rows, width)).to(dtype)), *target
        case "unpair":
            return output(activations(width)), None if bare else normal(rows, width).to(dtype)
        case "norm_rope":
            angles = 3 * normal(rows, width // 2)
            heads = output(activations(3, width))
            return heads, None if bare else scales(width).to(dtype), 1e-2, angles.cos(), angles.sin()
        case "decode_fp8" | "decode_fp8_dynamic" | "decode_int8":
            return *stored(Format(op.removeprefix("decode_")), rows, width)[1:3], dtype
        case "decode_nvfp4":
            weight = stored(Format.NVFP4, rows, 2 * width)
            return weight.codes, weight.block_scale, weight.scale, dtype
        case "decode_matmul" if fmt is not None:
            return activations(width), stored(fmt, 2 * rows + 1, width)
        case "scale_sums":
            sums = (1e7 * normal(rows, width)).int()
            return sums, activations(1).float() / 1000, scales(width, 1) / 1000, dtype
        case "attention_8bit":
            keys, values = (normal(8 * rows + 1, kv_heads, width) for _ in range(2))
            return activations(2 * kv_heads, width) / 2, (keys + 4 * normal(width)).to(dtype), values.to(dtype)
    raise ValueError(f"There is no probe for {variant}.")


def values_of(result: Tensor | Quantized) -> Tensor:
    """In float32, on the CPU."""
    result = moved(result, torch.device("cpu"))
    return result.float() if isinstance(result, Tensor) else result.values()


def moved(tensors: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(device), tensors)


def difference(result: Any, expected: Any) -> str | None:
    """How `result` departs from `expected` by more than rounding, if it does."""
    if type(expected) is tuple:  # Attention, and the log-sum-exp of its scores.
        return difference(result[0], expected[0]) or difference(result[1].half(), expected[1].half())
    got, wanted = values_of(result), values_of(expected)
    if (got.shape, result.dtype) != (wanted.shape, expected.dtype):
        return f"it gives {result.dtype} {list(got.shape)} for {expected.dtype} {list(wanted.shape)}"
    if not torch.equal(got.isfinite(), wanted.isfinite()):
        return "its non-finite values are not where torch's are"
    got, wanted = (x.nan_to_num(0, 0, 0) for x in (got, wanted))
    allowed = TOLERANCE[expected.dtype] * (wanted.abs() + wanted.square().mean(-1, keepdim=True).sqrt())
    wrong = int(((got - wanted).abs() > allowed).sum())
    if wrong > (FLIPPED_SHARE * wanted.numel() if isinstance(expected, Quantized) else 0):
        return f"{wrong} of {wanted.numel()} values differ from torch's"
    return None


def find_fault(variant: Variant, device: torch.device, rows: int = ROWS) -> str | None:
    """Why the kernel cannot be trusted on `device`, if it cannot."""
    with torch.device("cpu"):
        args = probe(variant, rows)
        expected = reference(variant.op)(*args)
    return fault_of(lambda: difference(variant.kernel()(*moved(args, device)), expected))


def fault_of(compare: Callable[[], str | None]) -> str | None:
    """The difference that `compare` finds in a kernel's result, or the error that it raises."""
    try:
        return compare()
    except torch.OutOfMemoryError:
        raise  # That says nothing about the kernel.
    except Exception as error:  # Triton's compiler, assembler and launcher share no class of error.
        last_line = str(error).strip().rpartition("\n")[2]
        return f"{type(error).__name__}: {last_line}"

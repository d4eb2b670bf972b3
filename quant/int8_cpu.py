"""Integer matmuls for CPUs. Which is fastest, or even right, depends on the processor, so they are tried."""

import functools
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

# Takes activations `[rows, in]` int8; the result takes weights `[out, in]` int8 and gives their sums in float32.
Kernel = Callable[[Tensor], Callable[[Tensor], Tensor]]


def onednn(codes: Tensor) -> Callable[[Tensor], Tensor]:
    unsigned = codes.view(torch.uint8) ^ 0x80  # Adds 128, which the zero point takes off again.

    def multiply(weight: Tensor) -> Tensor:
        packed = torch.ops.onednn.qlinear_prepack(weight, list(codes.shape))
        scales, zeros = torch.ones(len(weight)), torch.zeros(len(weight), dtype=torch.int64)
        return torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 128, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )

    return multiply


def int_mm(codes: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda weight: torch._int_mm(codes, weight.T).float()


def float32(codes: Tensor) -> Callable[[Tensor], Tensor]:
    """The last resort, for a processor on which no integer kernel is right."""
    values = codes.float()
    return lambda weight: F.linear(values, weight.float())


@functools.cache
def fastest_kernel() -> Kernel:
    rng = torch.Generator().manual_seed(0)
    codes = torch.randint(-127, 128, (256, 1024), generator=rng, dtype=torch.int8)
    weight = torch.randint(-64, 65, (512, 1024), generator=rng, dtype=torch.int8)
    codes[0], weight[0], weight[1, ::2], weight[1, 1::2] = 127, 64, -127, -1  # The extremes that the format allows.
    expected = float32(codes)(weight)  # Exact: no sum here passes 2**24.

    def seconds(kernel: Kernel) -> float:
        try:
            if not torch.equal(kernel(codes)(weight), expected):
                return float("inf")
        except (RuntimeError, AttributeError):  # This build of torch lacks it.
            return float("inf")
        start = time.perf_counter()
        kernel(codes)(weight)
        return time.perf_counter() - start

    times: dict[Kernel, float] = {kernel: min(seconds(kernel) for _ in range(2)) for kernel in (onednn, int_mm)}
    best = min(times, key=times.__getitem__)
    return best if times[best] < float("inf") else float32

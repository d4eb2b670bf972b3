"""Time a call on a GPU, to choose between kernels at first use."""

import time
from collections.abc import Callable

import torch

BATCHES, CALLS = 3, 4
MARGIN = 1.05  # A kernel must beat the usual one by this much, so that noise seldom changes a run's last bits.


def seconds_per_call(call: Callable[[], object], device: torch.device) -> float:
    """The best of a few batches, after one call that compiles. Launch time counts where it outlasts the kernel."""
    call()
    batches = []
    for _ in range(BATCHES):
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        torch.cuda.synchronize(device)
        batches.append(time.perf_counter() - start)
    return min(batches) / CALLS

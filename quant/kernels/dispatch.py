"""Each operation has a torch version and kernels, which are checked and timed on the GPU at hand.

At first use, each kernel is compared with torch on the CPU. If it differs or does not compile, torch takes over with a
warning, and `cosmos3 doctor` shows it. No check runs during a CUDA graph's capture, so run a step before capturing it.
Torch also runs without triton, under `torch.compile`, for gradients, and for `decode_matmul` and `attention_8bit` in
float32.

Attention backends and `decode_matmul` are timed once per process, GPU and size. A kernel must win by 5%, so that noise
seldom changes a run's last bits.
"""

import functools
import inspect
import threading
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from cosmos3.errors import warn
from cosmos3.quant.formats import runs_natively
from cosmos3.quant.kernels import selfcheck
from cosmos3.quant.kernels.variants import HOMES, Variant, all_variants
from cosmos3.quant.torch_ops import as_stored

P = ParamSpec("P")
R = TypeVar("R")

BATCHES, CALLS = 3, 4  # Of a timing.
MARGIN = 1.05  # A kernel must beat the usual one by this much, so that noise seldom changes a run's last bits.

_lock = threading.RLock()
_faults: dict[tuple[torch.device, Variant], str | None] = {}  # None: the kernel passed.
_warned: set[tuple[torch.device, str]] = set()


def with_kernel(reference: Callable[P, R]) -> Callable[P, R]:
    """On a GPU, run the Triton kernel of the same name in place of `reference`."""
    op, signature = reference.__name__, inspect.signature(reference)

    @functools.wraps(reference)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():  # The compiler fuses the torch version by itself.
            return reference(*args, **kwargs)
        inputs: tuple[Any, ...] = signature.bind(*args, **kwargs).args if kwargs else args
        kernel = trusted_kernel(op, inputs)
        return kernel(*inputs) if kernel else reference(*args, **kwargs)

    return run


def trusted_kernel(op: str, inputs: tuple[Any, ...]) -> Callable[..., Any] | None:
    """The Triton kernel of `op`, if it can take these inputs and has passed its check."""
    x, _ = as_stored(inputs[0])
    if torch.compiler.is_compiling() or not (_on_gpu(x) and x.numel()) or _needs_gradient((x, *inputs)):
        return None
    variant = Variant.of_call(op, inputs)
    on_their_gpu = torch.cuda.device_of(x)  # Triton launches on the current GPU, wherever the tensors are.

    def launch(*inputs: Any) -> Any:
        with on_their_gpu:
            return variant.kernel()(*inputs)

    with on_their_gpu:
        return launch if variant.has_kernel and _trusted(variant, x.device) else None


def kernel_report(device: torch.device | str) -> dict[str, str]:
    """What runs each operation on `device`. On a GPU this compiles and checks every kernel at Nano's sizes."""
    device = torch.device(device)
    if device.type != "cuda":
        return dict.fromkeys(HOMES, "torch")
    if not torch.cuda.is_available():
        return dict.fromkeys(HOMES, "unknown: no CUDA device is visible")
    faults: dict[str, list[str]] = {op: [] for op in HOMES}
    with torch.cuda.device(device):
        device = torch.device("cuda", torch.cuda.current_device())
        for variant in all_variants():
            usable = variant.native_format is None or runs_natively(variant.native_format, device)
            if usable and (fault := _fault(variant, device)):
                faults[variant.op].append(f"{variant}: {fault}" if _has_triton() else fault)
    return {op: f"torch ({'; '.join(dict.fromkeys(found))})" if found else "triton" for op, found in faults.items()}


def _on_gpu(x: Tensor) -> bool:
    return x.is_cuda and type(x) is Tensor  # A fake tensor has no memory to hand to a kernel.


def _needs_gradient(inputs: tuple[Any, ...]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in inputs)


def _has_triton() -> bool:
    return find_spec("triton") is not None


def _trusted(variant: Variant, device: torch.device) -> bool:
    if (device, variant) not in _faults and torch.cuda.is_current_stream_capturing():
        return False  # The check reads its result back, which a capture forbids. A later call will make it.
    return _fault(variant, device) is None


def _fault(variant: Variant, device: torch.device) -> str | None:
    if (device, variant) not in _faults:
        with _lock:
            if (device, variant) not in _faults:
                _check(variant, device)
    return _faults[device, variant]


def _check(variant: Variant, device: torch.device) -> None:
    if _has_triton():
        fault = selfcheck.find_fault(variant, device)
        topic, message = variant.op, f"The Triton kernel {variant} failed its check on {device}: {fault}."
    else:
        topic = fault = "triton is not installed"
        message = f"The fused kernels cannot run on {device}: {fault} (`pip install triton`)."
    _faults[device, variant] = fault
    if fault and (device, topic) not in _warned:
        _warned.add((device, topic))
        warn(f"{message} The slower torch version runs instead.")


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

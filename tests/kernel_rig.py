"""Two ways to exercise Triton kernels without a GPU: its interpreter, and its compiler."""

import io
import multiprocessing
import os
import re
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter, jit

# The interpreter keeps these as unsigned integers, since numpy lacks them.
NARROW = {tl.bfloat16: (torch.bfloat16, torch.uint16), tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8)}


@contextmanager
def interpreter_process() -> Iterator[Callable[..., Any]]:
    """Gives `run(function, *args)`. Triton reads TRITON_INTERPRET on import, so it needs a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="1", OMP_NUM_THREADS="1"):
            pool.submit(os.getpid).result()

        def run(function: Callable[..., Any], *args: Any, corrected: bool = True) -> Any:
            return _loads(pool.submit(_serve, _dumps((function, args)), corrected).result())

        yield run


def _dumps(value: Any) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _loads(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=False)


def _serve(call: bytes, corrected: bool) -> bytes:
    function, args = _loads(call)
    warnings.simplefilter("ignore", RuntimeWarning)  # numpy remarks on every NaN.
    with _corrections() if corrected else ExitStack():
        return _dumps(function(*args))


def as_on_sm_89(function: Callable[..., Any], *args: Any) -> Any:
    """Interpret `function` with the cast to FP8 that Triton emits for sm_89, which first truncates to float16."""
    exact = interpreter.InterpreterBuilder.create_fp_to_fp

    def cast(self: Any, source: Any, target: Any, rounding: Any) -> Any:
        if target.scalar == tl.float8e4nv:
            source = interpreter.TensorHandle((source.data.view(np.int32) & ~0x1FFF).view(np.float32), tl.float32)
        return exact(self, source, target, rounding)

    with mock.patch.object(interpreter.InterpreterBuilder, "create_fp_to_fp", cast):
        return function(*args)


def _widened(handle: Any) -> Any:
    if handle.dtype.scalar not in NARROW:
        return handle
    values = torch.from_numpy(handle.data.copy()).view(NARROW[handle.dtype.scalar][0])
    return interpreter.TensorHandle(values.float().numpy(), tl.float32)


@contextmanager
def _corrections() -> Iterator[None]:
    """Route the interpreter's FP8 and bfloat16 casts and its bfloat16 `tl.dot` through torch."""
    builder = interpreter.InterpreterBuilder
    plain_cast, plain_dot = builder.cast_impl, builder.create_dot

    def cast(self: Any, source: Any, target: Any, rounding: Any = None) -> Any:
        if target.scalar not in NARROW:
            return plain_cast(self, _widened(source), target)
        dtype, storage = NARROW[target.scalar]
        values = torch.from_numpy(_widened(source).data.astype(np.float32))
        if dtype == torch.float8_e4m3fn:
            values = values.clamp(-448, 448)  # As the GPU's `cvt.rn.satfinite` does.
        return interpreter.TensorHandle(values.to(dtype).view(storage).numpy(), target.scalar)

    def dot(self: Any, a: Any, b: Any, *rest: Any) -> Any:
        return plain_dot(self, _widened(a), _widened(b), *rest)

    with mock.patch.multiple(builder, cast_impl=cast, create_fp_to_fp=cast, create_dot=dot):
        yield


def compile_launches(capability: int, function: Callable[..., Any], *args: Any) -> list[Any]:
    """Call `function`, but compile each kernel that it launches for `capability` and run none.

    The arguments go through Triton's own launch path, so the result is specialised as it would be on the GPU.
    """
    gpu = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    compiled, launch = [], jit.JITFunction.run

    def compile_only(self: Any, *args: Any, warmup: bool, **options: Any) -> None:
        compiled.append(launch(self, *args, warmup=True, **options))

    with (
        mock.patch.object(jit, "driver", SimpleNamespace(active=gpu)),
        mock.patch.object(jit.JITFunction, "run", compile_only),
    ):
        function(*args)
    return compiled


def narrow_products(kernel: Any) -> list[str]:
    """The 32-bit multiplications in a kernel's IR. Without one, no offset made from a tile's number can wrap."""
    return re.findall(r"arith\.muli .* : (?:tensor<[\dx]+)?i32\b", kernel.asm["ttir"])


def assembler_report(kernel: Any) -> str:
    """What ptxas says of a kernel, which Triton hides: its registers, its spills, and any loss of performance."""
    target = re.search(r"\.target (\w+)", kernel.asm["ptx"])[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(kernel.asm["ptx"])
        command = [triton.knobs.nvidia.ptxas.path, "-v", f"--gpu-name={target}", "kernel.ptx"]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr


@triton.jit
def _copy(source: tl.tensor, out: tl.tensor) -> None:
    offsets = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + offsets, tl.load(source + offsets).to(out.dtype.element_ty))


@triton.jit
def _square(source: tl.tensor, out: tl.tensor) -> None:
    offsets = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + offsets, tl.dot(tl.load(source + offsets), tl.load(source + offsets)))


def plain_cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A textbook kernel, 32-bit offsets and all."""
    out = torch.empty_like(x, dtype=dtype)
    _copy[(x.numel() // 256,)](x, out)
    return out


def plain_square(x: torch.Tensor) -> torch.Tensor:  # [16, 16]
    out = torch.empty_like(x, dtype=torch.float32)
    _square[(1,)](x, out)
    return out

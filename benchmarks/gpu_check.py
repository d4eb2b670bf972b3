"""**None of the GPU code has run on a GPU**, and its tile sizes are untuned. Run `make gpu-check` first on yours.

It needs no network or weights, writes 1.4 GB to a temporary folder, and prints each row as it ends. It exits with 1 on
a mismatch or a failed row, and with 2 without a GPU. It has four parts, of which the first and the last need only torch
and triton:

1. It checks every kernel, both paths of every linear layer, and attention, and names what the GPU lacks.
2. It checks `tiny-sim` against the CPU. Then it times a full-size Nano with random weights as each causal checkpoint,
   with its peak memory beside the plan, and as a robot policy.
3. It times clips of 189 frames from that Nano at 1280x720, 832x480 and 320x192: in diffusers, in BF16, and in FP8 with
   each rounding and each speed-up. Real weights will give `sea_cache` another count of passes.
4. It times a layer and a step in every format.

No clip starts after seven minutes. One that would overrun its share of the time is extrapolated from one pass of each
kind and three decoded latent frames, and is marked `*`.
"""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import torch

from benchmarks.gpu_timing import WORKLOADS, Workload, random_weights, timing_table
from cosmos3.model.attention.dense import attention
from cosmos3.model.config import ModelConfig
from cosmos3.quant import ops, torch_ops
from cosmos3.quant.formats import Format, runs_natively
from cosmos3.quant.kernels.selfcheck import difference, find_fault, values_of
from cosmos3.quant.kernels.variants import QUANTIZED, all_variants
from cosmos3.quant.linear import FEW_ROWS
from cosmos3.quant.registry import LINEARS

SECONDS = 450  # Timings get what the checks leave of this.
EPISODE_SECONDS = 130
TOLERANCE = 6e-3  # Relative L2. Rounding to bfloat16 costs less than half of it, and any quantizer more than all.

Outcome = tuple[str, str | None]  # What was checked, and what is wrong with it.


def check_kernels(config: ModelConfig, device: torch.device, native: Sequence[Format]) -> Iterator[Outcome]:
    sizes = config.hidden_size, config.intermediate_size, config.head_dim, config.num_key_value_heads
    rows = 150 if device.type == "cuda" else 5  # More than any kernel's tile, except in Triton's slow interpreter.
    for variant in all_variants(torch.bfloat16, *sizes):
        if variant.native_format in (None, *native):
            yield str(variant), find_fault(variant, device, rows)


def check_linears(config: ModelConfig, device: torch.device, native: Sequence[Format]) -> Iterator[Outcome]:
    """Against a float32 matmul, on the CPU, of the decoded weight and the input as the format rounds it."""
    shapes = sorted({shape for group in config.linear_shapes.values() for shape in group.values()})
    for fmt in QUANTIZED:
        for shape in shapes:
            linear = LINEARS[fmt](*shape)
            linear.load_state_dict(random_weights(fmt, *shape, device), assign=True)
            weight = linear.cpu().decode(slice(None), torch.float32)
            x = torch.randn(2 * FEW_ROWS + 3, shape[0]).bfloat16()
            expected = {False: x.float() @ weight.T}
            if fmt in native:
                expected[True] = values_of(ops.quantize(x, linear.input_format())) @ weight.T
            linear.to(device)
            # Few rows take other code than many. Float32 is tried on one shape, as it compiles every kernel anew.
            runs = [(1, x.dtype), (FEW_ROWS // 2 + 1, x.dtype), (len(x), x.dtype)]
            runs += [(len(x), torch.float32)] if shape == shapes[0] else []
            for is_native, wanted in expected.items():
                faults = (
                    fault_of(f"{rows} rows of {dtype}", wanted[:rows], linear, x[:rows].to(device, dtype), is_native)
                    for rows, dtype in runs
                )
                yield f"{fmt} {fmt.label(is_native)} linear {shape[0]} -> {shape[1]}", next(filter(None, faults), None)


def check_attention(config: ModelConfig, device: torch.device) -> Iterator[Outcome]:
    q = torch.randn(300, config.num_attention_heads, config.head_dim).bfloat16().float()
    k, v = torch.randn(2, 300, config.num_key_value_heads, config.head_dim).bfloat16().float()
    for dtype in (torch.bfloat16, torch.float32):
        for causal in (False, True):
            inputs = (x.to(device, dtype) for x in (q, k, v))
            name = f"{'causal' if causal else 'full'} attention"
            yield f"{name} in {dtype}", fault_of(name, attention(q, k, v, causal), attention, *inputs, causal)


def check_large_offsets(device: torch.device) -> Iterator[Outcome]:
    """Quantize a tensor whose last rows lie past element 2**31. It takes 6.5 GB."""
    if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] > 8e9:
        tail, target = torch.randn(4, 4096).bfloat16(), torch_ops.InputFormat(Format.INT8, None)
        x = torch.zeros(2**31 // 4096 + 4, 4096, dtype=tail.dtype, device=device)
        x[-4:] = tail
        codes, scale, *_ = ops.quantize(x, target)
        result = torch_ops.Quantized(codes[-4:], scale[-4:], None, tail.dtype)
        yield "quantize past 2**31 elements", difference(result, ops.quantize(tail, target))
    else:
        print("skipped  quantize past 2**31 elements: it needs a GPU with 8 GB free")


def fault_of(case: str, expected: torch.Tensor, function: Callable[..., torch.Tensor], *args: object) -> str | None:
    try:
        error = float((function(*args).float().cpu() - expected).norm() / expected.norm())
    except (RuntimeError, ValueError) as refusal:  # One refusal by cuBLAS should not hide the other results.
        return f"{case}: {refusal}"
    return None if error <= TOLERANCE else f"{case}: relative error {error:.1e}"


def episodes(device: torch.device, deadline: float) -> Iterator[str]:
    from benchmarks.gpu_episodes import Job, episode_table

    yield from episode_table(Job(), device, min(deadline, time.monotonic() + EPISODE_SECONDS))


def clips(device: torch.device, deadline: float) -> Iterator[str]:
    from benchmarks.gpu_clips import Job, clip_table

    yield from clip_table(Job(), device, deadline)


def attempted(name: str, lines: Iterator[str]) -> Iterator[str]:
    try:
        yield from lines
    except Exception as error:
        yield f"\n{name} FAILED: {type(error).__name__}: {error}. They need all that `make install` installs."


@torch.no_grad()
def run(device: torch.device, config: ModelConfig, workloads: Sequence[Workload], seconds: float) -> int:
    deadline = time.monotonic() + seconds
    torch.manual_seed(0)
    native = [fmt for fmt in QUANTIZED if runs_natively(fmt, device)]
    for fmt in QUANTIZED:
        if fmt not in native:
            print(f"skipped  {fmt} {fmt.label(native=True)}: this GPU has no {fmt} matmul")
    mismatches = 0
    for name, fault in chain(
        check_kernels(config, device, native),
        check_linears(config, device, native),
        check_attention(config, device),
        check_large_offsets(device),
    ):
        print(f"MISMATCH {name}: {fault}" if fault else f"ok       {name}", flush=True)
        mismatches += fault is not None
    print(f"\n{mismatches} mismatches.")
    failures = 0
    for line in chain(
        attempted("Causal episodes", episodes(device, deadline)),
        attempted("Whole clips", clips(device, deadline)),
        timing_table(config, device, native, workloads, deadline),
    ):
        print(line, flush=True)
        failures += "FAILED" in line
    return 1 if mismatches or failures else 0


def main() -> int:
    if not torch.cuda.is_available():
        print(f"gpu_check needs an NVIDIA GPU, and torch {torch.__version__} sees none.", file=sys.stderr)
        return 2
    gpu = torch.cuda.get_device_properties(0)
    print(f"{gpu.name} (sm_{gpu.major}{gpu.minor}), torch {torch.__version__}")
    return run(torch.device("cuda", 0), ModelConfig(), WORKLOADS, SECONDS)


if __name__ == "__main__":
    sys.exit(main())

"""A lower bound on Python's time for a pass of 36 blocks, with and without CUDA graphs. It needs no GPU.

The GPU's code path runs on tiny CPU tensors, with Triton's real argument binding and cache lookup. Launches, of
kernels and of graphs, are left out, and so is the host code of cuBLAS and cuDNN.
"""

import time
from types import SimpleNamespace
from typing import Any, no_type_check

import torch
import torch.nn.functional as F
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from benchmarks.gpu_timing import Workload, random_block, random_branches
from cosmos3.model.attention import dense
from cosmos3.model.config import ModelConfig
from cosmos3.model.generator import Generator, PassPlan
from cosmos3.model.graphs import Buffers, CapturedPass, GraphedGenerator
from cosmos3.model.heads import Heads
from cosmos3.quant.formats import Format
from cosmos3.quant.fp8 import Fp8Linear
from cosmos3.quant.kernels import dispatch
from cosmos3.quant.linear import Linear
from cosmos3.quant.precision import A16, NATIVE

CPU, CONFIG = torch.device("cpu"), ModelConfig(32, 64, 36, 2, 1, 16)


class Replaying(GraphedGenerator):
    captured = None

    def run_blocks(self, x: Any, rope: Any, contexts: Any, plan: PassPlan, packing: Any, _: Any) -> torch.Tensor:
        if self.captured is None:
            buffers = Buffers(*(buffer[: len(x)] for buffer in Buffers.of(CONFIG, x, rope)))
            graphs: Any = [SimpleNamespace(replay=lambda: None)] * (CONFIG.num_hidden_layers + 1)
            self.captured = CapturedPass(buffers, graphs, 0)
        return self._replay(self.captured, x, rope, contexts, plan, packing)


@no_type_check  # It replaces parts of torch and triton.
def take_the_gpus_path() -> None:
    h100, launch = GPUTarget("cuda", 90, 32), jit.JITFunction.run
    driver = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0, "get_current_target": lambda: h100}
    jit.driver = SimpleNamespace(active=SimpleNamespace(**driver))
    jit.JITFunction.run = lambda self, *args, warmup, **options: launch(self, *args, warmup=True, **options)
    dispatch._on_gpu, dispatch._trusted, dense._grouped_backend = lambda _: True, lambda *_: True, lambda *_: "cuDNN"
    F.scaled_mm = lambda a, b, *_, output_dtype, **__: torch.empty(len(a), b.shape[1], dtype=output_dtype)
    F.scaled_dot_product_attention = lambda q, *_, **__: torch.empty_like(q)
    Linear.a16 = lambda self, x: x.new_empty(len(x), len(self.decode(slice(None), x.dtype)))
    Fp8Linear.native = Fp8Linear.scaled_mm
    torch.Tensor.is_cuda, torch.Tensor.is_cpu = True, False
    torch.cuda.device_of = lambda _, guard=torch.cuda.device: guard(-1)


@torch.no_grad()
def main() -> None:
    blocks = {fmt: [random_block(CONFIG, fmt, CPU)] * CONFIG.num_hidden_layers for fmt in (Format.DENSE, Format.FP8)}
    heads = Heads(CONFIG).place(CPU, torch.bfloat16)
    branches = random_branches(CONFIG, Workload("", (1, 2, 2), 4), CPU)[:1]
    take_the_gpus_path()
    for fmt, precision in ((Format.DENSE, A16), (Format.FP8, A16), (Format.FP8, NATIVE)):
        best = []
        for generator in (Generator(CONFIG, heads, blocks[fmt]), Replaying(CONFIG, heads, [], resident=list)):
            times = []
            for _ in range(30):
                start = time.thread_time()
                generator(branches, PassPlan(precision))
                times.append(time.thread_time() - start)
            best.append(1e3 * min(times))
        print(f"{fmt.label(precision.native):<7}{best[0]:5.1f} ms without graphs, {best[1]:4.1f} ms with them")


if __name__ == "__main__":
    main()

"""The code that a GPU runs, on `meta` and on fake CUDA tensors: layouts, tracing, graph capture and attention."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu_timing import Workload, random_block, random_branches
from cosmos3.model.attention import dense
from cosmos3.model.attention.branch import PassAttention
from cosmos3.model.attention.dense import attention
from cosmos3.model.block import Block
from cosmos3.model.config import ModelConfig
from cosmos3.model.generator import Generator, PassPlan
from cosmos3.model.heads import Heads
from cosmos3.model.streams import Rope
from cosmos3.quant.formats import Format
from cosmos3.quant.precision import A16, NATIVE
from cosmos3.quant.registry import LINEARS, STORED

META, BF16, NANO = torch.device("meta"), torch.bfloat16, ModelConfig()
VIDEO = Workload("720p, 189 frames", (48, 45, 80))
TOKENS = 48 * 23 * 40
NATIVE_MATMUL = {Format.FP8: "_scaled_mm_v2", Format.NVFP4: "_scaled_mm_v2", Format.INT8: "_int_mm"}
NATIVE_MATMUL[Format.FP8_DYNAMIC] = "_scaled_mm_v2"
ALL_8BIT = PassPlan(NATIVE, PassAttention(in_8_bits=True))


class Calls(TorchDispatchMode):
    """Counts operators, and holds `_int_mm` to the rules of its CUDA kernel, which `meta` does not know."""

    def __init__(self):
        super().__init__()
        self.counts, self.largest = Counter(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        self.counts[name] += 1
        if name == "_int_mm":
            a, b = args
            assert a.shape[0] > 16 and a.shape[1] % 8 == 0 and b.shape[1] % 8 == 0
            assert a.is_contiguous() and b.T.is_contiguous()
        result = func(*args, **(kwargs or {}))
        self.largest = max([self.largest, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
        return result


class NoHostTensors(TorchFunctionMode):
    """A CUDA graph holds no copy from the host. A read from the GPU fails on `meta` by itself."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        assert func not in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor), "a copy from the host"
        assert not any(isinstance(x, torch.Tensor) and x.is_cpu for x in tree_leaves((args, kwargs, result)))
        return result


def step(block, plan, layers, workload=VIDEO):
    with META:
        heads = Heads(NANO).place(META, BF16)
    branches = random_branches(NANO, workload, META)
    with Calls() as calls:
        velocities = Generator(NANO, heads, [block] * layers)(branches, plan, chunk_rows=2 * TOKENS)
    assert [velocity.shape for (velocity,) in velocities] == [(1, 48, *workload.latents)] * 2
    return calls


def empty_block(fmt):
    with META:
        block = Block(NANO, "generator", {name: fmt for group in NANO.linear_shapes.values() for name in group})
    block.assign(block.state_dict())
    return block


def rows_and_rope(rows, device):
    angles = torch.empty(rows, NANO.head_dim // 2, device=device)
    return torch.empty(rows, NANO.hidden_size, dtype=BF16, device=device), Rope(angles, angles.clone())


@pytest.mark.parametrize(
    ("fmt", "precision"), [*product((Format.DENSE, *NATIVE_MATMUL), [NATIVE]), *product(Format, [A16])]
)
def test_a_whole_step_of_nano_at_720p_passes_the_layout_checks(fmt, precision):
    calls = step(empty_block(fmt), PassPlan(precision), NANO.num_hidden_layers)
    matmuls = Counter({name: calls.counts[name] for name in ("_scaled_mm_v2", "_int_mm", "mm")})
    per_linear = 2 if fmt.startswith("convrot") else 1  # One rotates its input.
    assert matmuls == Counter({NATIVE_MATMUL.get(fmt, "mm") if precision.native else "mm": 36 * 7 * per_linear})
    assert calls.largest == 2 * TOKENS * NANO.intermediate_size  # So there is no mask and no matrix of scores.


@pytest.mark.parametrize("fmt", [Format.FP8, Format.NVFP4])
def test_the_layout_checks_can_fail(fmt):
    block = empty_block(fmt)
    block.down.down.weight = block.down.down.weight.T.contiguous().T
    with pytest.raises(RuntimeError, match=r"col_major|stride"):
        step(block, PassPlan(NATIVE), 1)


def test_the_layout_checks_notice_scales_that_are_not_swizzled(monkeypatch):
    monkeypatch.setattr("cosmos3.quant.torch_ops.swizzle", torch.flatten)
    with pytest.raises(RuntimeError, match="scale_a must have"):
        step(random_block(NANO, Format.NVFP4, META), PassPlan(NATIVE), 1, Workload("image", (1, 6, 10)))


@pytest.mark.parametrize("fmt", list(NATIVE_MATMUL))
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize("rows", [1, 16, 17, 129])
def test_any_number_of_rows_passes(fmt, dtype, rows):
    with META, Calls() as calls:
        linear, x = LINEARS[fmt](4096, 1024), torch.empty(4096, rows, dtype=dtype).T
        assert {(y.shape, y.dtype) for y in (linear(x, native=True), linear(x))} == {((rows, 1024), dtype)}
    assert calls.counts[NATIVE_MATMUL[fmt]] == 1


@pytest.mark.parametrize("fmt", list(Format))
@pytest.mark.parametrize("plan", [ALL_8BIT, PassPlan(A16)], ids=["native", "a16"])
def test_the_blocks_never_touch_the_host(monkeypatch, fmt, plan):
    def guarded(*args, **kwargs):
        with NoHostTensors():
            passes.append(run_blocks(*args, **kwargs))
        return passes[-1]

    run_blocks, passes = Generator.run_blocks, []
    monkeypatch.setattr(Generator, "run_blocks", guarded)
    for workload in (Workload("few rows", (1, 4, 4)), VIDEO):
        step(empty_block(fmt), plan, 1, workload)
    assert len(passes) == 2


def test_a_copy_from_the_host_is_noticed():
    with NoHostTensors(), pytest.raises(AssertionError):
        torch.tensor([1.0], device=META)


@pytest.mark.parametrize(
    ("fmt", "precision", "rows"),
    [
        *product((Format.DENSE, *NATIVE_MATMUL), [NATIVE], [500]),
        *product((Format.DENSE, *STORED), [A16], [500, 8]),
        *product((Format.FP8_DYNAMIC, Format.NF4, Format.CONVROT_INT4), [A16], [8]),
    ],
)
def test_both_halves_of_a_block_trace_as_one_graph(fmt, precision, rows):
    torch.compiler.reset()
    block, (x, rope), precision = empty_block(fmt), rows_and_rope(rows, META), precision.of_block(0)
    backend = "aot_eager" if precision.qkv else "eager"
    before, after = (
        torch.compile(half, backend=backend, fullgraph=True) for half in (block.before_attention, block.after_attention)
    )
    q, *_ = before(x, rope, precision)
    assert after(x, q, precision).shape == x.shape


def test_fake_cuda_tensors_take_the_torch_versions():
    with FakeTensorMode(), torch.device("cuda"):
        linear = LINEARS[Format.FP8](64, 32)
        assert linear(torch.empty(3, 64, dtype=BF16)).is_cuda


def plain_attention(q, k, v, causal):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    if causal:
        scores = scores + torch.full_like(scores, -torch.inf).triu(1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


@pytest.fixture
def qkv():
    rng = torch.Generator().manual_seed(0)
    return [torch.randn(40, heads, 16, generator=rng) for heads in (6, 2, 2)]


@pytest.mark.parametrize("causal", [False, True])
def test_attention_on_a_cpu_copies_nothing_and_sets_no_flags(monkeypatch, qkv, causal):
    monkeypatch.delattr(dense, "sdpa_kernel")
    with Calls() as calls:
        result = attention(*qkv, causal)
    torch.testing.assert_close(result, plain_attention(*qkv, causal))
    assert set(calls.counts) - {"transpose", "unsqueeze", "select", "all", "_local_scalar_dense"} == {
        "_scaled_dot_product_flash_attention_for_cpu"
    }


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("backend", ["cuDNN", None])
def test_attention_for_a_gpu_copies_nothing_with_or_without_a_grouped_backend(monkeypatch, qkv, causal, backend):
    def sdpa(q, k, v, **options):
        assert [x.data_ptr() for x in (q, k, v)] == [x.data_ptr() for x in qkv]
        assert options.get("enable_gqa", False) == bool(backend)
        return real(q, k, v, **options)

    real = F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", sdpa)
    monkeypatch.setattr(dense, "_grouped_backend", lambda *args: backend)
    result = dense._on_gpu(*(x.transpose(0, 1)[None] for x in qkv), causal, False)
    torch.testing.assert_close(result[0].transpose(0, 1), plain_attention(*qkv, causal))


def test_two_threads_leave_the_attention_flags_as_they_were(monkeypatch, qkv):
    def attend(delay):
        start.wait()
        time.sleep(delay)  # The second thread arrives while the first is inside, and leaves after it.
        dense._on_gpu(*(x.transpose(0, 1)[None] for x in qkv), False, False)

    start = threading.Barrier(2)
    monkeypatch.setattr(dense, "_grouped_backend", lambda *args: time.sleep(0.1))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), ThreadPoolExecutor(2) as pool:
        list(pool.map(attend, (0, 0.03)))
        assert not torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize(("tokens", "causal"), [(3, False), (70, True), (600, False)])
def test_attention_on_a_cpu_turns_no_broken_row_into_zeros(dtype, tokens, causal):
    for operand, bad in [(0, torch.nan), (0, torch.inf), (1, torch.inf), (1, torch.nan)]:
        qkv = torch.randn(3, tokens, 1, 32, generator=torch.Generator().manual_seed(0)).to(dtype)
        qkv[operand, 2, 0, 7] = bad
        result = attention(*qkv, causal)
        assert not result.isfinite().all()
        assert result.ne(0).any(-1).all()


def test_avoiding_cudnn_puts_it_behind_every_other_backend(monkeypatch, qkv):
    orders = []
    monkeypatch.setattr(dense, "_grouped_backend", lambda *args: orders.append(torch._C._get_sdp_priority_order()))
    for avoid_cudnn in (False, True):
        dense._on_gpu(*(x.transpose(0, 1)[None] for x in qkv), False, avoid_cudnn)
    assert [order.index(int(torch.nn.attention.SDPBackend.CUDNN_ATTENTION)) for order in orders] == [0, 3]

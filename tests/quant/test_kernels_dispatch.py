"""The self-check at first use and the fallback. The CPU plays the GPU, and torch functions play the kernels."""

import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from benchmarks.gpu_timing import Workload, random_block, random_branches
from cosmos3.errors import Cosmos3Warning
from cosmos3.model.attention.branch import PassAttention
from cosmos3.model.config import ModelConfig
from cosmos3.model.generator import Generator, PassPlan
from cosmos3.model.heads import Heads
from cosmos3.quant import ops
from cosmos3.quant.formats import Format
from cosmos3.quant.kernels import dispatch, selfcheck
from cosmos3.quant.kernels.selfcheck import difference, probe, reference
from cosmos3.quant.kernels.variants import HOMES, Variant, all_variants
from cosmos3.quant.precision import NATIVE

pytestmark = pytest.mark.filterwarnings("error::cosmos3.errors.Cosmos3Warning")

CPU = torch.device("cpu")
X, WEIGHT = torch.arange(-64.0, 64).view(2, 64), torch.linspace(0.5, 2, 64)
rms_norm = reference("rms_norm")


@pytest.fixture
def gpu(monkeypatch):
    """`gpu.kernel` stands for every kernel, and `gpu.rows` lists the rows of each call to it."""
    gpu = SimpleNamespace(kernel=rms_norm, rows=[], capturing=False)

    def kernel(*args):
        gpu.rows.append(len(args[0]))
        return gpu.kernel(*args)

    monkeypatch.setattr(Variant, "kernel", lambda self: kernel)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: gpu.capturing)
    for name, value in {"_on_gpu": lambda x: True, "_has_triton": lambda: True}.items():
        monkeypatch.setattr(dispatch, name, value)
    monkeypatch.setattr(dispatch, "_faults", {})
    monkeypatch.setattr(dispatch, "_warned", set())
    return gpu


def test_a_kernel_is_checked_once_per_variant_and_then_runs(gpu):
    for _ in range(2):
        ops.rms_norm(X, WEIGHT, 1e-6)
        ops.rms_norm(X.bfloat16(), eps=1e-6, weight=WEIGHT)
        ops.rms_norm(X[:, :32], WEIGHT[:32], 1e-6)
    assert gpu.rows == [selfcheck.ROWS, 2] * 3 + [2] * 3


def refuses(*args):
    raise RuntimeError("out of resource: shared memory")


def forgets_the_last_row(x, weight, eps):
    return torch.cat((rms_norm(x[:-1], weight, eps), torch.zeros_like(x[:1])))


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (refuses, "shared memory"),
        (forgets_the_last_row, "values differ"),
        (lambda x, weight, eps: rms_norm(x, weight, 1e-12), "values differ"),
        (lambda *args: rms_norm(*args).nan_to_num(), "non-finite"),
        (lambda *args: rms_norm(*args).double(), "float64"),
    ],
)
def test_a_faulty_kernel_gives_way_to_torch_with_one_warning(gpu, kernel, reason):
    gpu.kernel = kernel
    with pytest.warns(Cosmos3Warning, match=f"rms_norm.*{reason}") as caught:
        for x in (X, X, X.bfloat16()):
            assert torch.equal(ops.rms_norm(x, WEIGHT, 1e-6), rms_norm(x, WEIGHT, 1e-6))
    assert len(caught) == 1
    assert gpu.rows == [selfcheck.ROWS] * 2


def test_running_out_of_memory_is_no_verdict(gpu):
    gpu.kernel = mock.Mock(side_effect=torch.OutOfMemoryError)
    with pytest.raises(torch.OutOfMemoryError):
        ops.rms_norm(X, WEIGHT, 1e-6)
    gpu.kernel = rms_norm
    ops.rms_norm(X, WEIGHT, 1e-6)
    assert gpu.rows[-1] == 2


def test_without_triton_one_warning_covers_every_kernel(gpu, monkeypatch):
    monkeypatch.setattr(dispatch, "_has_triton", lambda: False)
    with pytest.warns(Cosmos3Warning, match="pip install triton") as caught:
        ops.activate(ops.rms_norm(X, WEIGHT, 1e-6), None)
    assert len(caught) == 1
    assert gpu.rows == []


def test_a_capture_runs_checked_kernels_and_postpones_checks(gpu):
    for gpu.capturing in (True, False, True):
        ops.rms_norm(X, WEIGHT, 1e-6)
    assert gpu.rows == [selfcheck.ROWS, 2, 2]


def test_threads_wait_for_one_check(gpu):
    gpu.kernel, start = lambda *args: time.sleep(0.05) or rms_norm(*args), threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: (start.wait(), ops.rms_norm(X, WEIGHT, 1e-6)), range(4)))
    assert gpu.rows == [selfcheck.ROWS, 2, 2, 2, 2]


def test_torch_runs_what_no_kernel_can(gpu):
    torch.compile(ops.rms_norm, backend="eager", fullgraph=True)(X, WEIGHT, 1e-6)
    assert ops.rms_norm(X, WEIGHT.clone().requires_grad_(), 1e-6).requires_grad
    ops.rms_norm(X[:0], WEIGHT, 1e-6)
    ops.rms_norm(X.double(), WEIGHT, 1e-6)
    assert gpu.rows == []


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_only_a_gpu_runs_kernels(monkeypatch, device):
    monkeypatch.setattr(Variant, "kernel", refuses)
    ops.rms_norm(X.to(device), WEIGHT.to(device), 1e-6)
    assert dispatch.kernel_report(torch.device(device)) == dict.fromkeys(HOMES, "torch")


def test_the_report_names_what_failed_and_ignores_what_the_gpu_lacks(gpu, monkeypatch):
    def find_fault(variant, device):
        return "it is wrong" if variant.op == "scale_sums" or variant.native_format is Format.NVFP4 else None

    h100 = {"is_available": lambda: True, "current_device": lambda: 0, "device": nullcontext}
    h100["get_device_properties"] = lambda device: SimpleNamespace(major=9, minor=0)
    monkeypatch.setattr(selfcheck, "find_fault", find_fault)
    with mock.patch.multiple(torch.cuda, **h100), pytest.warns(Cosmos3Warning):
        report = dispatch.kernel_report(torch.device("cuda"))
    assert report == dict.fromkeys(HOMES, "triton") | {
        "scale_sums": "torch (scale_sums (bfloat16, width 4096): it is wrong)",
    }


@pytest.mark.parametrize("variant", list(all_variants(torch.bfloat16, 64, 96, 32, 2)), ids=str)
def test_each_probe_is_of_its_variant_and_exposes_a_small_error(variant):
    args = probe(variant)
    assert Variant.of_call(variant.op, args) == variant
    expected = reference(variant.op)(*args)
    if type(expected) is tuple:
        assert "values differ" in difference((expected[0], expected[1] * 1.1), expected)
        wrong = expected[0] * 1.1, expected[1]
    else:
        wrong = expected * 1.1 if isinstance(expected, torch.Tensor) else expected._replace(scale=expected.scale * 1.1)
    assert difference(expected, expected) is None
    assert "values differ" in difference(wrong, expected)


def step_with_and_without_kernels(fmt):
    torch.manual_seed(0)
    config = ModelConfig(64, 128, 1, num_attention_heads=2, num_key_value_heads=1, head_dim=32, rope_axes_dim=(6, 5, 5))
    generator = Generator(config, Heads(config).place(CPU, torch.bfloat16), [random_block(config, fmt, CPU)])
    args = random_branches(config, Workload("toy", (2, 4, 6), 5), CPU), PassPlan(NATIVE, PassAttention(in_8_bits=True))
    with (
        mock.patch.multiple(dispatch, _on_gpu=lambda x: True, _faults=(faults := {})),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: False),
        warnings.catch_warnings(action="error", category=Cosmos3Warning),
    ):
        fused = generator(*args)[0][0]
    return fused, generator(*args)[0][0], {variant.op for _, variant in faults}


def test_a_step_through_the_real_kernels_equals_one_through_torch():
    pytest.importorskip("triton")
    from kernel_rig import interpreter_process

    with interpreter_process() as interpret:
        fused, plain, checked = interpret(step_with_and_without_kernels, Format.INT8)
    assert checked >= {"rms_norm_quantize", "norm_rope", "attention_8bit", "quantize", "activate_quantize"}
    assert (fused - plain).norm() / plain.norm() < 0.02

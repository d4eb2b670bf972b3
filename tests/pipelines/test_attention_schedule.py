"""Which attention each step and layer of a request gets, and what is refused before weights load."""

import functools
import sys
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace

import oracle
import pytest
import torch
from helpers import SMALL
from oracle import relative_l2

from cosmos3 import Cosmos3Warning, InputError
from cosmos3.model.attention import backends, branch, sparse
from cosmos3.model.attention.dense import attention, attention_with_lse
from cosmos3.pipelines.attention import MIN_SPARSE_TOKENS, AttentionSchedule
from cosmos3.pipelines.resolve import resolve
from cosmos3.quant.precision import A16, NATIVE
from cosmos3.request.sources import parse_source
from cosmos3.runtime.placement import Placement

LONG = {"prompt": "a cube", "height": 512, "width": 512, "num_frames": 33, "num_inference_steps": 3}  # 2,304 tokens
CPU, GPU = Placement.choose("cpu"), Placement.choose("cuda:99")


@pytest.fixture
def schedule(checkpoints, load):
    checkpoint = load(checkpoints() / "fp8").engine.model.checkpoint

    def of(placement=CPU, **fields):
        request = resolve(parse_source(LONG | fields, "call"), "files", checkpoint.profile)
        return AttentionSchedule.of(checkpoint, placement, request)

    return of


@pytest.mark.parametrize(("steps", "dense"), [(1, 0), (2, 0), (4, 1), (14, 4), (35, 10), (50, 10)])
def test_at_most_a_third_of_the_steps_stay_dense(schedule, steps, dense):
    made = schedule(sparse_attention=True, num_inference_steps=steps)
    for precision in (A16, NATIVE):
        assert [made.at(step, precision).sparse_blocks for step in range(steps)] == (
            [set()] * dense + [{0, 1}] * (steps - dense)
        )
    assert made.facts() == {"attention_backend": "sdpa", "sparse_attention_from_step": dense}


def test_a_sparse_run_departs_after_the_early_steps_in_the_chosen_layers(checkpoints, load, monkeypatch):
    pipe, calls, real = load(checkpoints() / "dense"), [], branch.sparse_attention_
    monkeypatch.setattr(branch, "sparse_attention_", lambda *args, **kwargs: calls.append(1) or real(*args, **kwargs))
    monkeypatch.setitem(MIN_SPARSE_TOKENS, "cpu", 0)
    call = LONG | {"height": 256, "width": 256, "guidance_scale": 1.0}
    exact = oracle.generate(pipe, **call)
    sparse = oracle.generate(pipe, **call, sparse_attention=True, dense_attention_layers=[0])
    assert len(calls) == 2
    assert torch.equal(sparse.steps[0], exact.steps[0])
    assert 0 < relative_l2(sparse.steps[1], exact.steps[1]) < 0.1


def test_a_short_clip_stays_exact_with_a_warning(checkpoints, load):
    pipe, call = load(checkpoints() / "dense"), SMALL | {"seed": 0, "output_type": "latent"}
    with pytest.warns(Cosmos3Warning, match="sparse_attention has no effect.*pays from 2,048"):
        asked = pipe("a cube", **call, sparse_attention=True)
    assert torch.equal(asked.video, pipe("a cube", **call).video)
    assert asked.record["run"]["sparse_attention_from_step"] is None


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dense_attention_layers": [0]}, "no effect without sparse_attention"),
        ({"sparse_attention": True, "dense_attention_layers": [1, 0]}, "names every layer"),
        ({"sparse_attention": True, "placement": GPU}, "2,304 video tokens, and on cuda it pays from 12,000"),
        ({"attention_8bit": True}, "is slower"),
    ],
)
def test_a_setting_that_cannot_help_is_named(schedule, fields, message):
    with pytest.warns(Cosmos3Warning, match=message):
        assert not schedule(**fields).at(2, NATIVE).sparse_blocks


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--attention-backend", "flash"], "'flash' needs a GPU. Use 'auto'."),
        (["--attention-backend", "fa3", "--device", "cuda:99", "--dtype", "float32"], "needs dtype bfloat16"),
        (["--attention-backend", "sage", "--set", "attention_8bit=true"], "Keep one"),
        (["--sparse-attention", "--set", "dense_attention_layers=[2]"], "has 2, but the model has 2 layers"),
    ],
)
def test_a_dry_run_refuses_what_cannot_run(checkpoints, cli, flags, message):
    folder = checkpoints() / "fp8"
    done = cli("generate", "--model", folder, "--prompt", "a", "--dry-run", *flags)
    assert done.code == 2 and message in done.err


@pytest.fixture
def gpu(monkeypatch):
    """An H100 whose tensors are the CPU's. `gpu.seconds` is what each backend takes; `gpu.install` adds a package."""
    gpu = SimpleNamespace(seconds={"cudnn": 1.0, "flash": 1.7}, timed=[], major=9, minor=0, flex_works=True)

    def install(name, function):
        backend = backends.BACKENDS[name]
        for module in (backend.modules[0].partition(".")[0], backend.modules[0]):
            monkeypatch.setitem(sys.modules, module, ModuleType(module))
            sys.modules[module].__spec__ = object()
        setattr(sys.modules[backend.modules[0]], backend.function, function)
        backends._installed.cache_clear()

    real = backends.HeadLayout.random
    monkeypatch.setattr(backends.HeadLayout, "random", lambda self, *sizes: real(self._replace(device="cpu"), *sizes))
    monkeypatch.setattr(backends, "grouped_backend", lambda *qkv, avoid_cudnn: "flash" if avoid_cudnn else "cudnn")
    timed = functools.cache(lambda name, *shape: gpu.timed.append(name) or (0, gpu.seconds[name]))
    monkeypatch.setattr(backends, "_timed", timed)
    monkeypatch.setattr(sparse, "passes_check", lambda *args: gpu.flex_works)
    monkeypatch.setattr(Placement, "is_present", True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(torch.cuda, "device_of", nullcontext)
    gpu.install = install
    yield gpu
    backends.fault.cache_clear()
    backends._exact_backends.cache_clear()
    backends._installed.cache_clear()


def flash_attn_func(q, k, v):
    return attention(q[0], k[0], v[0])[None]


def sageattn(q, k, v, tensor_layout="HND", return_lse=False):
    assert tensor_layout == "NHD" and return_lse
    out, lse = attention_with_lse(q[0], k[0], v[0])
    return 1.05 * out[None], lse.T[None]


@pytest.mark.parametrize(
    ("seconds", "chosen"),
    [({}, "cudnn"), ({"flash": 0.8}, "flash"), ({"fa3": 0.98}, "cudnn"), ({"fa3": 0.9, "fa4": 0.7}, "fa4")],
)
def test_the_fastest_exact_backend_runs_and_is_timed_once_per_size(schedule, gpu, seconds, chosen):
    gpu.install("fa3", flash_attn_func)
    gpu.install("fa4", lambda *qkv: (flash_attn_func(*qkv), None))
    gpu.install("sage", sageattn)
    gpu.seconds |= {"fa3": 2, "fa4": 2, "sage": 0.1} | seconds
    made = schedule(GPU)
    assert made.at(0, A16).backend == made.facts()["attention_backend"] == chosen
    gpu.timed.clear()
    assert schedule(GPU, prompt="another cube").backend == chosen and not gpu.timed
    assert schedule(GPU, attention_backend="sage").backend == "sage" and not gpu.timed
    assert schedule(GPU, num_frames=1).backend == chosen and gpu.timed


def test_a_wrong_backend_is_passed_over_or_refused(schedule, gpu):
    gpu.install("fa3", lambda q, k, v: flash_attn_func(q, k.flip(2), v))
    gpu.seconds["fa3"] = 0.1
    with pytest.warns(Cosmos3Warning, match="fa3 failed its check"):
        assert schedule(GPU).backend == "cudnn"
    with pytest.raises(InputError, match="'fa3' failed its check"):
        schedule(GPU, attention_backend="fa3")


def test_a_backend_that_this_machine_lacks_is_refused_with_those_that_it_has(schedule, gpu):
    with pytest.raises(InputError, match="'fa4' is not installed.*flash-attn-4.*Use 'auto' or 'cudnn' or 'flash'\\."):
        schedule(GPU, attention_backend="fa4")
    gpu.install("fa3", flash_attn_func)
    gpu.major = 12
    with pytest.raises(InputError, match="does not run on sm_120"):
        schedule(GPU, attention_backend="fa3")


@pytest.mark.filterwarnings("error::cosmos3.errors.Cosmos3Warning")
def test_8_bits_warn_only_where_they_are_slower(schedule, gpu):
    gpu.seconds["8bit"] = 0.9
    schedule(GPU, attention_8bit=True)
    gpu.seconds["8bit"] = 1.25
    backends._timed.cache_clear()
    with pytest.warns(Cosmos3Warning, match="1.25 times as long as cudnn"):
        assert schedule(GPU, attention_8bit=True).at(0, NATIVE).in_8_bits


def test_the_record_says_dense_when_the_sparse_kernel_fails_its_check(schedule, gpu):
    for gpu.flex_works, first in ((True, 1), (False, None)):
        assert schedule(GPU, sparse_attention=True, num_frames=201).facts()["sparse_attention_from_step"] == first

"""Dense attention attends to every key. By default it runs on the exact backend that is fastest for the request.

Backends are timed on as many queries as the request has, up to 16,384. The time that cuDNN takes to plan for a new
prompt length counts too, so short requests may get another backend than long ones. Chat never uses cuDNN, which would
plan for every token. The record names the choice as `run.attention_backend`, which is `sdpa` on a CPU and in float32.

`fa3` also accepts a build that is imported as `flash_attn_3_nv` or `fa3_fwd_interface`. `sage` comes from
thu-ml/SageAttention, and does not run on sm_100 or beside `attention_8bit`. Those two lossy kernels attend to the
prompt exactly, because its keys and values come from other weights than the video's and have other ranges. They round
everything else, including a causal model's history.
"""

import functools
import math
import sys
import time
from collections.abc import Callable, Container
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cosmos3.errors import warn
from cosmos3.model.attention.dense import Attend, attention, attention_with_lse, grouped_backend
from cosmos3.quant.kernels.dispatch import MARGIN, seconds_per_call, trusted_kernel
from cosmos3.quant.kernels.selfcheck import fault_of, rounded_to_int8

MAX_TIMED_TOKENS = 16384  # By then every kernel has reached its peak rate.
CHECKED_SIZE = (200, 333)  # Queries and keys. No tile divides them.
MERGED_PARTS = 4  # The prompt's share is added to a part of the queries at a time, which bounds its memory.


class Backend(NamedTuple):
    """Another package's function takes `[batch, tokens, heads, head_dim]`, with grouped heads and longer keys."""

    majors: Container[int]  # Of the compute capabilities that it runs on.
    modules: tuple[str, ...] = ("torch",)  # The first that is installed is used.
    function: str = ""
    source: str = ""
    options: dict[str, Any] | None = None
    is_lossy: bool = False  # If so, it must also return the log-sum-exp.


FA3_MODULES = ("flash_attn_interface", "flash_attn_3_nv.flash_attn_interface", "fa3_fwd_interface")
SAGE_OPTIONS = {"tensor_layout": "NHD", "return_lse": True}
BACKENDS = {
    "cudnn": Backend(range(8, sys.maxsize)),
    "flash": Backend(range(8, sys.maxsize)),
    "fa3": Backend((8, 9), FA3_MODULES, "flash_attn_func", "flash-attention's hopper folder"),
    "fa4": Backend(range(8, 13), ("flash_attn.cute",), "flash_attn_func", "flash-attn-4, a pre-release on PyPI"),
    "sage": Backend((8, 9, 12), ("sageattention",), "sageattn", "thu-ml/SageAttention", SAGE_OPTIONS, is_lossy=True),
}


def dense_attention(name: str, prompt: int) -> Attend:
    """`name` is one of BACKENDS, "8bit", or "sdpa" for torch's own choice. The first `prompt` keys are the prompt's."""
    if name in ("sdpa", "cudnn", "flash"):
        return functools.partial(attention, avoid_cudnn=name == "flash")
    if name == "8bit":
        return functools.partial(_with_exact_prompt, attention_8bit, prompt)
    backend = BACKENDS[name]
    function = getattr(import_module(_installed(backend.modules) or backend.modules[0]), backend.function)

    def call(q: Tensor, k: Tensor, v: Tensor) -> Any:
        with torch.cuda.device_of(q):
            return function(q[None], k[None], v[None], **backend.options or {})

    def exact(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = call(q, k, v)
        return out[0][0] if isinstance(out, tuple) else out[0]  # Some versions add the log-sum-exp.

    def lossy(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = call(q, k, v)
        return out[0], lse[0].T

    return functools.partial(_with_exact_prompt, lossy, prompt) if backend.is_lossy else exact


def attention_8bit(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """As `attention_with_lse`, but scores come from INT8 queries and keys. Values keep 16 bits."""
    if kernel := trusted_kernel("attention_8bit", (q, k, v)):
        return kernel(q, k, v)
    return attention_with_lse(rounded_to_int8(q).to(q.dtype), rounded_to_int8(k).to(k.dtype), v)


def _with_exact_prompt(
    lossy: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]], prompt: int, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    """The prompt's keys and values come from the other tower's weights, so they share no mean or range with the rest.

    A history's come from the same weights, and are most of an episode's keys, so they are rounded.
    """
    k = k - k[prompt:].mean(0)  # Softmax does not notice, and the outliers that these keys share go with it.
    out, lse = lossy(q, k[prompt:], v[prompt:])
    parts = (x.chunk(MERGED_PARTS) for x in (q, out, lse))
    for queries, attended, own_lse in zip(*parts, strict=True):
        from_prompt, prompt_lse = attention_with_lse(queries, k[:prompt], v[:prompt])
        share = (prompt_lse - own_lse).sigmoid()  # Of each query's softmax.
        attended.lerp_(from_prompt, share[..., None].to(out.dtype))
    return out


class HeadLayout(NamedTuple):
    """All that a kernel's support depends on."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_dim: int

    def random(self, queries: int, keys: int) -> list[Tensor]:
        rng = torch.Generator().manual_seed(0)

        def draw(tokens: int, heads: int) -> Tensor:  # The host is slow to draw many rows, so they repeat.
            rows = torch.randn(min(tokens, 512), heads, self.head_dim, generator=rng, device="cpu")
            return rows.to(self.device, self.dtype).repeat(math.ceil(tokens / len(rows)), 1, 1)[:tokens]

        return [draw(queries, self.heads), draw(keys, self.kv_heads), draw(keys, self.kv_heads)]


class AttentionWork(NamedTuple):
    """What one guidance branch of a request asks of a backend."""

    queries: int
    prompt_keys: int
    history_keys: int
    calls: int


def obstacle(name: str, device: torch.device, dtype: torch.dtype, is_present: bool = True) -> str | None:
    """Why a backend cannot run, as far as is known without running it."""
    backend = BACKENDS[name]
    if device.type != "cuda":
        return "needs a GPU"
    if dtype == torch.float32:
        return "needs dtype bfloat16 or float16"
    if not is_present:
        return None
    gpu = torch.cuda.get_device_properties(device)
    if gpu.major not in backend.majors:
        return f"does not run on sm_{gpu.major}{gpu.minor}"
    return None if _installed(backend.modules) else f"is not installed (it comes from {backend.source})"


@functools.cache
def fault(name: str, layout: HeadLayout) -> str | None:
    """Why a backend cannot be trusted, from one run on seeded inputs."""
    q, k, v = layout.random(*CHECKED_SIZE)
    if name in ("cudnn", "flash") and grouped_backend(q, k, v, avoid_cudnn=name == "flash") != name:
        return "torch's SDPA cannot use it for this model on this GPU"
    expected = attention(q.cpu().float(), k.cpu().float(), v.cpu().float())
    tolerance = 0.1 if BACKENDS[name].is_lossy else 0.02

    def compare() -> str | None:
        result = dense_attention(name, len(k) - len(q))(q, k, v)
        error = float((result.cpu().float() - expected).norm() / expected.norm())
        return None if error < tolerance else f"it is {error:.0%} from torch's result"

    return fault_of(compare)


def fastest(layout: HeadLayout, work: AttentionWork) -> str:
    best, *others = _exact_backends(layout) or ["sdpa"]
    for name in others:
        if MARGIN * seconds(name, layout, work) < seconds(best, layout, work):
            best = name
    return best


def seconds(name: str, layout: HeadLayout, work: AttentionWork) -> float:
    """Of all the calls. Prompts seldom repeat their length, so this counts cuDNN's planning for a new one."""
    queries = min(work.queries, MAX_TIMED_TOKENS)
    planning, each = _timed(name, layout, queries, _size_class(work.prompt_keys), _size_class(work.history_keys))
    return planning + work.calls * each


@functools.cache
def _exact_backends(layout: HeadLayout) -> list[str]:
    """Those that work here."""
    usable = []
    for name, backend in BACKENDS.items():
        if backend.is_lossy or obstacle(name, layout.device, layout.dtype):
            continue
        if (found := fault(name, layout)) is None:
            usable.append(name)
        elif backend.function:
            warn(f"Attention backend {name} failed its check on {layout.device}, so it is not used: {found}.")
    return usable


@functools.cache
def _timed(name: str, layout: HeadLayout, queries: int, prompt: int, history: int) -> tuple[float, float]:
    """The seconds that the first call of a new shape adds, and those of each call."""
    dense_attention(name, 1)(*layout.random(*CHECKED_SIZE))  # Loading and compiling are paid once for all shapes.
    qkv = layout.random(queries, prompt + history + queries)
    call = functools.partial(dense_attention(name, prompt), *qkv)
    torch.cuda.synchronize(layout.device)
    start = time.perf_counter()
    call()
    torch.cuda.synchronize(layout.device)
    first = time.perf_counter() - start
    each = seconds_per_call(call, layout.device)
    return max(first - each, 0), each


def _size_class(keys: int) -> int:
    """The nearest power of two, so that few prompts cause a new timing."""
    return min(2 ** round(math.log2(keys)), MAX_TIMED_TOKENS) if keys else 0


@functools.cache
def _installed(modules: tuple[str, ...]) -> str | None:
    for module in modules:
        with suppress(ImportError):  # Its parent is absent, or built for another torch.
            if find_spec(module):
                return module
    return None

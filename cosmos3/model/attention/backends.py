"""The kernels that can attend to every key, exactly or in 8 bits, and the choice among them by timing."""

import functools
import math
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cosmos3.errors import warn
from cosmos3.model.attention.dense import Attend, attention, grouped_backend
from cosmos3.quant.kernels.dispatch import trusted_kernel
from cosmos3.quant.kernels.selfcheck import fault_of, round_queries_and_keys
from cosmos3.quant.kernels.timing import MARGIN, seconds_per_call

TIMED_TOKENS = (256, 16384)  # Past the second, every kernel has reached its peak rate.


class Backend(NamedTuple):
    """Another package's function takes `[batch, tokens, heads, head_dim]`, with grouped heads and longer keys."""

    majors: range  # Of the compute capabilities that it runs on.
    module: str = "torch"
    function: str = ""
    options: dict[str, Any] | None = None
    source: str = ""
    is_lossy: bool = False


BACKENDS = {
    "cudnn": Backend(range(8, sys.maxsize)),
    "flash": Backend(range(8, sys.maxsize)),
    "fa3": Backend(range(8, 10), "flash_attn_interface", "flash_attn_func", None, "flash-attention's hopper folder"),
    "fa4": Backend(range(8, 13), "flash_attn.cute", "flash_attn_func", None, "flash-attn-4, a pre-release on PyPI"),
    "sage": Backend(range(8, 13), "sageattention", "sageattn", {"tensor_layout": "NHD"}, "thu-ml/SageAttention", True),
}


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


def dense_attention(name: str) -> Attend:
    """`name` is one of BACKENDS, or "sdpa" for torch's own choice."""
    if name in ("sdpa", "cudnn", "flash"):
        return functools.partial(attention, avoid_cudnn=name == "flash")
    backend = BACKENDS[name]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        function = getattr(import_module(backend.module), backend.function)
        with torch.cuda.device_of(q):
            out = function(q[None], k[None], v[None], **backend.options or {})
        return (out[0] if isinstance(out, tuple) else out)[0]  # Some versions add the log-sum-exp.

    return attend


def obstacle(name: str, device: torch.device, dtype: torch.dtype, is_present: bool = True) -> str | None:
    """Why a backend cannot run, as far as is known without running it."""
    backend = BACKENDS[name]
    if device.type != "cuda":
        return "needs a GPU"
    if dtype == torch.float32:
        return "needs dtype bfloat16 or float16"
    if not is_present:
        return None
    if not _is_installed(backend.module):
        return f"is not installed (it comes from {backend.source})"
    gpu = torch.cuda.get_device_properties(device)
    return None if gpu.major in backend.majors else f"does not run on sm_{gpu.major}{gpu.minor}"


@functools.cache
def fault(name: str, heads: HeadLayout) -> str | None:
    """Why a backend cannot be trusted, from one run on seeded inputs."""
    q, k, v = heads.random(200, 333)
    if name in ("cudnn", "flash") and grouped_backend(q, k, v, avoid_cudnn=name == "flash") != name:
        return "torch's SDPA cannot use it for this model on this GPU"
    expected = attention(q.cpu().float(), k.cpu().float(), v.cpu().float())

    def compare() -> str | None:
        error = float((dense_attention(name)(q, k, v).cpu().float() - expected).norm() / expected.norm())
        return None if error < (0.1 if BACKENDS[name].is_lossy else 0.02) else f"it is {error:.0%} from torch's result"

    return fault_of(compare)


@functools.cache
def fastest(heads: HeadLayout, tokens: int) -> str:
    """Among the exact backends that work here. `tokens` is a `size_class`."""
    usable = []
    for name, backend in BACKENDS.items():
        if backend.is_lossy or obstacle(name, heads.device, heads.dtype):
            continue
        if (found := fault(name, heads)) is None:
            usable.append(name)
        elif backend.function:
            warn(f"Attention backend {name} failed its check on {heads.device}, so it is not used: {found}.")
    best, *others = usable or ["sdpa"]
    for name in others:
        if MARGIN * seconds(name, heads, tokens) < seconds(best, heads, tokens):
            best = name
    return best


def size_class(tokens: int) -> int:
    least, most = TIMED_TOKENS
    return min(max(1 << tokens.bit_length() - 1, least), most)


@functools.cache
def seconds(name: str, heads: HeadLayout, tokens: int) -> float:
    """Of one call. `name` may also be "8bit"."""
    attend, qkv = attention_8bit if name == "8bit" else dense_attention(name), heads.random(tokens, tokens)
    return seconds_per_call(lambda: attend(*qkv), heads.device)


def _is_installed(module: str) -> bool:
    parent = module.rpartition(".")[0]
    try:
        return (not parent or find_spec(parent) is not None) and find_spec(module) is not None
    except ImportError:  # Looking for a submodule imports its parent, which may be built for another torch.
        return False


def attention_8bit(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Scores come from INT8 queries and keys. Values keep 16 bits."""
    if kernel := trusted_kernel("attention_8bit", (q, k, v)):
        return kernel(q, k, v)
    return attention(*round_queries_and_keys(q, k), v)

"""A simulated GPU: tensors that say "cuda" and obey CUDA's rules, but hold their values on the CPU.

The product runs down its GPU branches, data-dependent code included. What a GPU would refuse raises: mixed devices,
`.numpy()`, a CPU generator, a matmul's dtypes and layouts, a wait during a graph's capture. Waits are counted by source
line. Kernels are replaced by torch versions, and nothing is asynchronous, so races do not show.

`install` patches torch for good, so tests call it in a process of its own: see `gpu_process`.
"""

import contextlib
import ctypes
import multiprocessing
import sys
import threading
import weakref
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

PACKAGE = f"{Path(__file__).parents[1] / 'cosmos3'}/"
GPU, CPU, MEMORY = torch.device("cuda", 0), torch.device("cpu"), 80 * 10**9
INDEXING = {"index", "index_put_", "index_put", "_index_put_impl_"}
READS_BACK = {"_local_scalar_dense", "nonzero", "equal", "allclose", "masked_select", "_linalg_check_errors"}
READS_BACK |= {"_unique2", "unique_consecutive", "bincount"}
PLANNING_SECONDS, CUDNN_FLOPS, FLASH_FLOPS = 0.06, 650e12, 350e12
COMPOSITE = {"to", "is_nonzero", "item", "linear", "reshape", "contiguous", "matmul"}  # Whole, in inference mode.

seen = SimpleNamespace(waits=Counter(), cudnn_shapes=set(), captures=0, replays=0, bytes=0, peak_bytes=0)
seen.seconds = 0.0  # Only attention advances this clock.
seen.reserved = Counter()  # By stream: freed memory serves only the stream that allocated it, until `empty_cache`.
seen.peak_reserved = 0
seen.fast_accumulation = set()  # What FP8 matmuls have asked for.
_freed_workspaces = Counter()  # By stream.
_live = Counter()
graphs = weakref.WeakSet()
_thread = threading.local()
_allocations = weakref.WeakValueDictionary()


def tree_leaves(value):
    """This and the next stand in for torch's pytree functions, which are slow."""
    if isinstance(value, dict):
        value = list(value.values())
    return [leaf for item in value for leaf in tree_leaves(item)] if isinstance(value, (list, tuple)) else [value]


def tree_map_only(kind, function, value):
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {key: tree_map_only(kind, function, item) for key, item in value.items()}
    if not isinstance(value, (list, tuple)):
        return value
    items = [tree_map_only(kind, function, item) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def gpu_process():
    """An executor whose one process has the simulated GPU."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), install)


class Allocation:
    """It lives as long as the product holds a tensor on its memory."""

    def __init__(self, size):
        self.size, self.stream = size, getattr(_thread, "stream", None)
        _live[self.stream] += size
        seen.reserved[self.stream] = max(seen.reserved[self.stream], _live[self.stream])
        seen.peak_reserved = max(seen.peak_reserved, seen.reserved.total())
        seen.bytes += size
        seen.peak_bytes = max(seen.peak_bytes, seen.bytes)

    def __del__(self, seen=seen, live=_live):
        live[self.stream] -= self.size
        seen.bytes -= self.size


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, **_):
        values = getattr(values, "host", values)  # accelerate rebuilds a parameter by calling its class.
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        with torch.inference_mode(False):
            self = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=GPU, **layout)
        storage = values.untyped_storage()
        self.host, self.allocation = values, _allocations.get(storage._cdata) or Allocation(storage.nbytes())
        _allocations[storage._cdata] = self.allocation
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})

    def __repr__(self):
        return f"GpuTensor({self.host!r})"

    def __deepcopy__(self, memo):
        twin = GpuTensor(self.host.clone())
        twin._is_param = getattr(self, "_is_param", False)
        return twin

    def new_tensor(self, data, dtype=None):
        return torch.tensor(data, dtype=dtype or self.dtype).to(GPU)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    def record_stream(self, stream):
        pass

    def data_ptr(self):
        return self.host.data_ptr()

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, new):
        torch.Tensor.data.__set__(self, new)
        self.host, self.allocation = new.host, new.allocation


class Graph:
    """As on a GPU, a capture computes nothing, and a replay repeats its operations on the very same memory."""

    def __init__(self):
        self.operations, self.own, self.borrowed = [], set(), []

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert getattr(_thread, "stream", None), "CUDA graphs must be captured on a non-default stream."
        _thread.graph = self
        self.stream = _thread.stream
        self.workspace = _freed_workspaces[self.stream]
        seen.captures += 1
        graphs.add(self)

    def __del__(self):
        """Torch then frees the cuBLAS workspace of the capture's stream, whoever else still uses it."""
        if hasattr(self, "stream"):
            _freed_workspaces[self.stream] += 1

    def capture_end(self):
        _thread.graph = None

    def record(self, function, inputs, plain, results):
        self.borrowed += [weakref.ref(x.allocation) for x in _on_gpu(inputs) if x.allocation not in self.own]
        fresh = {x.allocation for x in _on_gpu(results)} - {x.allocation for x in _on_gpu(inputs)}
        self.own |= fresh
        targets = [x.host if getattr(x, "allocation", None) in fresh else None for x in tree_leaves(results)]
        for target in targets:
            if target is not None:
                target.untyped_storage().fill_(0xFF)  # NaN in every float format.
        self.operations.append((function, plain, targets))

    def replay(self):
        assert all(allocation() for allocation in self.borrowed), "A graph reads memory that was freed."
        assert self.workspace == _freed_workspaces[self.stream], "A graph reads a cuBLAS workspace that was freed."
        seen.replays += 1
        with _disable_current_modes(), torch.inference_mode():
            for function, (args, kwargs), targets in self.operations:
                for target, result in zip(targets, tree_leaves(function(*args, **kwargs)), strict=True):
                    if target is not None:
                        target.copy_(result)


def _on_gpu(values):
    return [x for x in tree_leaves(values) if isinstance(x, GpuTensor)]


def _wait():
    """Counted under the product's innermost line, or under "diffusers" if that has called it."""
    if getattr(_thread, "graph", None):
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    frame = sys._getframe()
    while frame and not ((file := frame.f_code.co_filename).startswith(PACKAGE) or "/diffusers/" in file):
        frame = frame.f_back
    if frame:
        seen.waits["diffusers" if "/diffusers/" in file else f"{file.removeprefix(PACKAGE)}:{frame.f_lineno}"] += 1


def _launch(function, args, kwargs, in_place=False, is_view=False):
    """Run `function` on the values, and put its results on the GPU."""
    plain, graph = tree_map_only(GpuTensor, lambda x: x.host, (args, kwargs)), getattr(_thread, "graph", None)
    if in_place:
        target = kwargs.get("out", args[0])
        graph.record(function, (args, kwargs), plain, target) if graph else function(*plain[0], **plain[1])
        return target
    results = tree_map_only(torch.Tensor, GpuTensor, function(*plain[0], **plain[1]))
    if graph and not is_view:
        graph.record(function, (args, kwargs), plain, results)
    return results


def _is_pinned(x):
    return getattr(x.untyped_storage(), "is_page_locked", False)


def _pin(x):
    assert x.is_cpu, "only dense CPU tensors can be pinned"
    x = x.clone()
    x.untyped_storage().is_page_locked = True
    return x


def _dispatch(func, args, kwargs):
    name, asked = func.overloadpacket.__name__, kwargs.get("device")
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    host = [x for x in tensors if not isinstance(x, GpuTensor)]
    from_gpu = len(host) < len(tensors)
    to_gpu = from_gpu if asked is None else torch.device(asked).type == "cuda"
    if name == "to":
        to_gpu |= any(isinstance(x, torch.device) and x.type == "cuda" for x in args)
    if kwargs.get("pin_memory"):
        return _pin(func(*args, **kwargs | {"pin_memory": False}))
    if not from_gpu and not to_gpu:
        return func(*args, **kwargs)
    if name in COMPOSITE:
        with _Mode():
            if (out := func.decompose(*args, **kwargs)) is not NotImplemented:
                return out
    in_place, waits = func._schema.is_mutable, name in READS_BACK
    if name in ("copy_", "_to_copy"):
        to_gpu = isinstance(args[0], GpuTensor) if in_place else to_gpu
        is_queued = (kwargs.get("non_blocking") or any(args[2:])) and all(map(_is_pinned, host))
        waits = (bool(host) or not to_gpu) and not is_queued
    elif name in INDEXING:
        if not isinstance(args[0], GpuTensor) or (args[2:] and not isinstance(args[2], GpuTensor) and args[2].ndim):
            raise RuntimeError(f"{func}: Expected all tensors to be on the same device")
        waits = any(i is not None and (not isinstance(i, GpuTensor) or i.dtype == torch.bool) for i in args[1])
    elif from_gpu and host and name != "_has_compatible_shallow_copy_type":
        takes_scalars = name not in ("cat", "stack", "_scaled_mm_v2") and not (in_place and args[0] is host[0])
        if not takes_scalars or any(x.ndim for x in host):
            raise RuntimeError(f"{func}: Expected all tensors to be on the same device, but found cuda:0 and cpu")
    if to_gpu and kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if waits:
        _wait()
    if not to_gpu:
        args, kwargs = tree_map_only(GpuTensor, lambda x: x.host, (args, kwargs))
        return func(*args, **kwargs)
    kwargs = kwargs if asked is None else kwargs | {"device": CPU}
    return _launch(REPLACED.get(name, func), args, kwargs, in_place, func.is_view)


class _Mode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})


def _scaled_mm(a, b, scale_a, recipe_a, swizzle_a, scale_b, recipe_b, swizzle_b, bias, dtype, axes=(), fast=False):
    seen.fast_accumulation.add(fast)
    assert a.dtype == b.dtype == torch.float8_e4m3fn and a.stride(1) == b.stride(0) == 1, "row-major x column-major"
    assert a.shape[1] % 16 == b.shape[1] % 16 == 0, f"cuBLAS needs multiples of 16: {a.shape} x {b.shape}"
    assert all(scale.dtype == torch.float32 and scale.is_contiguous() for scale in (*scale_a, *scale_b))
    if list(recipe_a) == list(recipe_b) == [F.ScalingType.RowWise.value]:
        assert (scale_a[0].shape, scale_b[0].shape, dtype) == ((len(a), 1), (1, b.shape[1]), torch.bfloat16)
    else:
        assert scale_a[0].numel() == scale_b[0].numel() == 1
    return (a.float() @ b.float() * scale_a[0] * scale_b[0]).to(dtype)


def _int_mm(a, b):
    assert a.shape[0] > 16 and a.shape[1] % 8 == b.shape[1] % 8 == 0
    return (a.double() @ b.double()).int()


def _widened(op):
    def run(*args, **kwargs):  # 16-bit matmuls and convolutions crawl on most processors.
        (dtype,) = {x.dtype for x in args if isinstance(x, torch.Tensor)}  # A GPU refuses mixed dtypes.
        return op(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs).to(dtype)

    return run


def _flash_attention(q, k, v):
    assert q.dtype != torch.float32, "FlashAttention only supports fp16 and bf16"
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q.float(), k.float(), v.float())
    return out.to(q.dtype), lse, None, None, 0, 0, *(torch.empty(0) for _ in range(3))


def _efficient_attention(q, k, v, bias, with_lse):
    assert q.shape[1] == k.shape[1], "It has no grouped heads."
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)
    return out, F.pad(lse, (0, -lse.shape[-1] % 32)), torch.empty(0), torch.empty(0)


REPLACED = {name: _widened(getattr(torch.ops.aten, name)) for name in ("mm", "addmm", "bmm", "convolution")}
REPLACED |= {"_scaled_mm_v2": _scaled_mm, "_int_mm": _int_mm}
REPLACED["_scaled_dot_product_flash_attention"] = _flash_attention
REPLACED["_scaled_dot_product_efficient_attention"] = _efficient_attention


def _as_kernel(function):
    """`function` as one operation on the GPU."""

    def run(*args, **kwargs):
        assert all(x.is_cuda for x in tree_leaves(args) if isinstance(x, torch.Tensor)), "a pointer to the host"
        with _disable_current_modes():
            return _launch(function, args, kwargs)

    return run


def _sdpa(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    def attend(q, k, v, mask):
        mask = mask if mask is None or mask.dtype == torch.bool else mask.float()
        return torch._C._nn.scaled_dot_product_attention(*(x.float() for x in (q, k, v)), mask, **options).to(q.dtype)

    options |= {"dropout_p": dropout_p, "is_causal": is_causal}
    if not isinstance(query, GpuTensor):
        return torch._C._nn.scaled_dot_product_attention(query, key, value, attn_mask, **options)
    assert query.dtype == key.dtype == value.dtype
    by_cudnn = query.dtype != torch.float32 and torch._C._get_sdp_priority_order()[0] == int(SDPBackend.CUDNN_ATTENTION)
    seen.seconds += 4 * query.numel() * key.shape[-2] / (CUDNN_FLOPS if by_cudnn else FLASH_FLOPS)
    if by_cudnn and (shape := (query.shape, key.shape, is_causal)) not in seen.cudnn_shapes:
        seen.cudnn_shapes.add(shape)  # It builds a plan for each.
        seen.seconds += PLANNING_SECONDS
    return _as_kernel(attend)(query, key, value, attn_mask)


def _flex_attention(query, key, value, block_mask, **_):
    """Like the compiled kernel, it reads the mask's lists of whole blocks."""

    def attend(q, k, v, counts, indices):
        is_listed = torch.arange(indices.shape[-1]) < counts[..., None]
        kept, side = torch.zeros_like(is_listed).scatter(-1, indices.long(), is_listed), block_mask.BLOCK_SIZE[0]
        mask = kept.repeat_interleave(side, -2).repeat_interleave(side, -1)[..., : k.shape[2]]
        k, v = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        scores = (q.float() @ k.mT / q.shape[-1] ** 0.5).masked_fill(~mask, -torch.inf)
        return (scores.softmax(-1) @ v).to(q.dtype), scores.logsumexp(-1)

    out, lse = _as_kernel(attend)(query, key, value, block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    return out, SimpleNamespace(lse=lse)


class _Stream:
    def __init__(self, *args, **kwargs):
        pass

    def synchronize(self):
        _wait()

    def wait_stream(self, other):
        pass


@contextlib.contextmanager
def _on_stream(stream):
    before, _thread.stream = getattr(_thread, "stream", None), stream
    try:
        yield
    finally:
        _thread.stream = before


class _Guard(contextlib.nullcontext):
    pass


def _reset_peaks(*_):
    seen.peak_bytes, seen.peak_reserved = seen.bytes, seen.reserved.total()


def _patch_torch():
    def nothing(*args, **kwargs):
        pass

    h100 = SimpleNamespace(is_integrated=False, name="simulated H100", major=9, minor=0, total_memory=MEMORY)
    for name in ("_lazy_init", "set_device", "graph_pool_handle"):
        setattr(torch.cuda, name, nothing)
    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_properties=lambda *_: h100,
        get_device_capability=lambda *_: (h100.major, h100.minor),
        get_device_name=lambda *_: h100.name,
        mem_get_info=lambda *_: (MEMORY - seen.reserved.total(), MEMORY),
        empty_cache=lambda: setattr(seen, "reserved", +_live),
        memory_reserved=lambda *_: seen.reserved.total(),
        max_memory_reserved=lambda *_: seen.peak_reserved,
        max_memory_allocated=lambda *_: seen.peak_bytes,
        reset_peak_memory_stats=lambda *_: vars(seen).update(
            peak_bytes=seen.bytes, peak_reserved=seen.reserved.total()
        ),
        synchronize=lambda *_: _wait(),
        is_current_stream_capturing=lambda: bool(getattr(_thread, "graph", None)),
        Stream=_Stream,
        current_stream=_Stream,
        stream=_on_stream,
        device=_Guard,
        device_of=_Guard,
        CUDAGraph=Graph,
    )
    torch.Tensor.pin_memory, torch.Tensor.is_pinned, F.scaled_dot_product_attention = _pin, _is_pinned, _sdpa
    backends = torch.backends.cuda
    backends.SDPAParams = lambda query, *_: query
    backends.can_use_cudnn_attention = backends.can_use_flash_attention = lambda query: query.dtype != torch.float32
    order = torch._C._get_sdp_priority_order()  # On an H100, torch prefers cuDNN.
    torch._C._set_sdp_priority_order(sorted(order, key=lambda backend: backend != int(SDPBackend.CUDNN_ATTENTION)))
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # A parameter cannot change its class in place.
    torch._C._ensureCUDADeviceGuardSet()
    if torch.version.cuda is None:  # A CPU build has no device guard for CUDA (1), so it borrows meta's (14).
        c10 = ctypes.CDLL(f"{torch.__path__[0]}/lib/libc10.so")
        guards = (ctypes.c_void_p * 15).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
        guards[1] = guards[14]


def _enter_mode():
    torch._C._set_only_lift_cpu_tensors(True)  # Or `torch.tensor` would copy to the GPU beneath every mode.
    _Mode().__enter__()


def install():
    import torch._dynamo  # noqa: F401  (These look for a GPU as they load.)
    from diffusers import AutoencoderKLWan, Cosmos3AVAEAudioTokenizer, Cosmos3OmniPipeline  # noqa: F401

    from cosmos3.model.attention import backends, sparse
    from cosmos3.quant.kernels import dispatch, selfcheck, variants
    from cosmos3.runtime.placement import Placement

    def start(thread, start=threading.Thread.start):  # A mode belongs to one thread.
        thread.run = lambda run=thread.run: (_enter_mode(), run())
        start(thread)

    def choose(device=None, *args, choose=Placement.choose, **kwargs):  # Meta's guard would complete a bare "cuda".
        return choose(GPU if device in (None, "auto", "cuda") else device, *args, **kwargs)

    _patch_torch()
    threading.Thread.start, Placement.choose = start, choose
    variants.Variant.kernel = lambda variant: _as_kernel(selfcheck.reference(variant.op))
    dispatch._on_gpu, dispatch._trusted = lambda x: isinstance(x, GpuTensor), lambda *_: True
    sparse._compiled_flex = lambda: _flex_attention
    backends.seconds_per_call = lambda call, _: (call(), 1.0)[1]  # All tie, so that no test depends on a timing.
    backends.time = SimpleNamespace(perf_counter=lambda: seen.seconds)
    _enter_mode()

"""Python takes longer to launch a short pass's kernels than the GPU takes to run them, as with images and actions.

So passes of up to 2,048 tokens are replayed from CUDA graphs, when the whole generator stays on one GPU.
`COSMOS3_CUDA_GRAPHS=0` turns this off. If a capture fails, or its replay differs from an ordinary pass, graphs turn off
with a warning.

A CUDA graph spans from one attention to the next, as a graph of `torch.compile` does. Attention stays outside, so no
graph depends on a prompt. Up to 16 kinds of pass are kept, which differ in size, precision, pairing or adapter. When a
seventeenth arrives and one has long been idle, all are captured anew: dropping a single graph would free a cuBLAS
workspace that the others use.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cosmos3.errors import warn
from cosmos3.model.attention.branch import BranchContext
from cosmos3.model.block import Block
from cosmos3.model.config import ModelConfig
from cosmos3.model.generator import Generator, Packing, PassPlan
from cosmos3.model.lora import Lora
from cosmos3.model.streams import Rope
from cosmos3.quant.precision import Pairing, Precision

SWITCH = "COSMOS3_CUDA_GRAPHS"  # 0 turns them off.
MAX_TOKENS = 2048  # Above this, kernels outlast their launches, and graphs would only hold memory.
MAX_KINDS = 16  # Of pass: a count of tokens, their pairing, a precision and an adapter.
IDLE_PASSES = 500  # A full set of kinds gives way only once one has gone unused for so many: captures are slow.
TOLERANCE = 1e-2  # Relative L2. A replay should be exact, but cuBLAS is free to sum in another order.
MAX_COMPILED = 64  # Each half of a block has a graph for each format and precision, which can pass torch's limit of 8.


class Buffers(NamedTuple):
    """All that graphs hand on. It lies outside their memory pool, so they can share that and replay in any order."""

    x: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    cos: Tensor
    sin: Tensor

    @classmethod
    @torch.inference_mode(False)  # Or only inference mode could write to them.
    def of(cls, config: ModelConfig, x: Tensor, rope: Rope) -> "Buffers":
        heads = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
        qkv = (x.new_zeros(MAX_TOKENS, count, config.head_dim) for count in heads)
        return cls(x.new_zeros(MAX_TOKENS, x.shape[1]), *qkv, *(y.new_zeros(MAX_TOKENS, y.shape[1]) for y in rope))

    @staticmethod
    def nbytes(config: ModelConfig, itemsize: int) -> int:
        qkv = (config.num_attention_heads + 2 * config.num_key_value_heads) * config.head_dim
        return MAX_TOKENS * ((config.hidden_size + qkv) * itemsize + config.head_dim * 4)


@dataclass
class CapturedPass:
    buffers: Buffers
    graphs: list[torch.cuda.CUDAGraph]  # One before each attention, and one after the last.
    last_used: int


@dataclass
class Captures:
    """The graphs of one set of blocks. They are only ever dropped all at once.

    Destroying a graph frees the cuBLAS workspace of the stream that captured it, which the others still use
    (pytorch/pytorch#193402).
    """

    buffers: Buffers
    pool: "torch.cuda._POOL_HANDLE"
    passes: dict[Hashable, CapturedPass] = field(default_factory=dict)


@dataclass
class GraphedGenerator(Generator):
    """The first pass of each kind runs as usual, and its result checks the graphs that the later ones replay."""

    resident: Callable[[], Sequence[Block]] = field(kw_only=True)  # All blocks if all stay on the device, else none.

    def __post_init__(self) -> None:
        # By the last block, which is the first to leave the device. Graphs read the blocks' memory, so they go with it.
        self._captures: weakref.WeakKeyDictionary[Block, Captures] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()
        self._is_on = os.environ.get(SWITCH) != "0"
        self._clock = 0

    def run_blocks(
        self,
        x: Tensor,
        rope: Rope,
        contexts: Sequence[Sequence[BranchContext]],
        plan: PassPlan,
        packing: Packing,
        lora: Lora | None,
    ) -> Tensor:
        if not (self._is_on and x.is_cuda and len(x) <= min(MAX_TOKENS, packing.chunk_rows)) or torch.is_grad_enabled():
            return super().run_blocks(x, rope, contexts, plan, packing, lora)
        packing = replace(packing, skipped=())  # Replaying the graphs of the other steps saves more.
        run = functools.partial(super().run_blocks, x, rope, contexts, plan, packing, lora)
        kind = packing.spans, plan.precision, lora and weakref.ref(lora)
        with self._lock, torch.cuda.device(x.device):
            self._clock += 1
            captures = self._captures.get(blocks[-1]) if (blocks := self.resident()) else None
            if captures and kind in captures.passes:
                return self._replay(captures.passes[kind], x, rope, contexts, plan, packing)
            start, expected = x.clone(), run()  # This also loads the blocks, and compiles and checks the kernels.
            if not (blocks := self.resident()) or _has_hooks(blocks):
                return expected
            try:
                if (captures := self._room_for_a_kind(blocks, x, rope)) and expected.isfinite().all():
                    captured = self._capture(captures, blocks, packing, plan.precision, lora)
                    _require_close(self._replay(captured, start, rope, contexts, plan, packing), expected)
                    captures.passes[kind] = captured
            except RuntimeError as error:  # CUDA's errors, and running out of memory.
                self._is_on = False
                self._captures.clear()
                warn(f"CUDA graphs failed on {x.device} ({error}). Short passes run without them, more slowly.")
            return expected

    def _room_for_a_kind(self, blocks: Sequence[Block], x: Tensor, rope: Rope) -> Captures | None:
        captures = self._captures.get(blocks[-1])
        if captures is not None:
            if len(captures.passes) < MAX_KINDS:
                return captures
            if all(self._clock - captured.last_used < IDLE_PASSES for captured in captures.passes.values()):
                return None
        for stale in self._captures.values():  # Also of blocks that have left the device, but are not yet collected.
            stale.passes.clear()
        captures = Captures(Buffers.of(self.config, x, rope), torch.cuda.graph_pool_handle())
        self._captures[blocks[-1]] = captures
        return captures

    def _capture(
        self, captures: Captures, blocks: Sequence[Block], packing: Packing, precision: Precision, lora: Lora | None
    ) -> CapturedPass:
        x, q, k, v, cos, sin = buffers = Buffers(*(buffer[: len(packing.held)] for buffer in captures.buffers))

        def options(index: int, pairing: Pairing) -> tuple:
            return precision.of_block(index, pairing), lora.generator[index] if lora else None

        def up_to_attention(index: int) -> None:
            for rows, pairing in packing.chunks:
                if index > 0:
                    x[rows] = self.after_attention(blocks[index - 1], x[rows], q[rows], *options(index - 1, pairing))
                if index < len(blocks):
                    projected = self.before_attention(
                        blocks[index], x[rows], Rope(cos, sin).of(rows), *options(index, pairing)
                    )
                    q[rows], k[rows], v[rows] = projected[:3]

        graphs = [torch.cuda.CUDAGraph() for _ in range(len(blocks) + 1)]
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                for index, graph in enumerate(graphs):
                    up_to_attention(index)  # Libraries allocate for each stream, which they must not do in a capture.
                    # `torch.cuda.graph` would wait for the GPU and empty torch's cache for each of them.
                    graph.capture_begin(captures.pool, capture_error_mode="thread_local")
                    try:
                        up_to_attention(index)
                    finally:
                        graph.capture_end()
        finally:
            self._stream.synchronize()
        return CapturedPass(buffers, graphs, self._clock)

    def _replay(
        self,
        captured: CapturedPass,
        x: Tensor,
        rope: Rope,
        contexts: Sequence[Sequence[BranchContext]],
        plan: PassPlan,
        packing: Packing,
    ) -> Tensor:
        buffers, captured.last_used = captured.buffers, self._clock
        for buffer, values in zip((buffers.x, buffers.cos, buffers.sin), (x, *rope), strict=True):
            buffer.copy_(values)
        for index, graph in enumerate(captured.graphs[:-1]):
            graph.replay()
            self.attend(*buffers[1:4], [own[index] for own in contexts], plan.attention.of_block(index), packing)
        captured.graphs[-1].replay()
        return x.copy_(buffers.x)

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()


def _has_hooks(blocks: Sequence[Block]) -> bool:
    """A replay would not run them."""
    return any(module._forward_pre_hooks or module._forward_hooks for block in blocks for module in block.modules())


def _require_close(replayed: Tensor, expected: Tensor) -> None:
    error = float((replayed.float() - expected.float()).norm())
    if not error <= TOLERANCE * float(expected.float().norm()):
        raise RuntimeError("a replay gave another result than the plain pass")


def _compiled(half: Callable[..., Any]) -> Callable[..., Any]:
    """One compilation serves every block, since weights are inputs, and every length, since rows are dynamic."""
    compiled = torch.compile(half, fullgraph=True)

    def call(block: Block, x: Tensor, other: Tensor | Rope, *options: Any) -> Any:
        for tensor in (x, *(other if isinstance(other, Rope) else (other,))):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        with torch._dynamo.config.patch(recompile_limit=MAX_COMPILED):
            return compiled(block, x, other, *options)

    return call


@dataclass
class CompiledGenerator(GraphedGenerator):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.before_attention = _compiled(Block.before_attention)
        self.after_attention = _compiled(Block.after_attention)

    def run_blocks(self, *args: Any) -> Tensor:
        with self._lock:  # Compiling is not safe for two threads.
            return super().run_blocks(*args)

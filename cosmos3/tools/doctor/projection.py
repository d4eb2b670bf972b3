"""How long a request would take on a card: its real code runs on the `meta` device, and each operation is priced.

The request's own plans say which steps run, at which precision, which blocks are sparse and which stream. Left out
are Python's time, the solver, sound and action tokens, encoding the input, guardrails and writing the video.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from cosmos3.checkpoint.config import Checkpoint, VaeConfig
from cosmos3.model.attention.branch import BlockAttention, PassAttention
from cosmos3.model.block import Block, Tower
from cosmos3.model.config import ModelConfig
from cosmos3.model.generator import Branch, Generator, PassPlan
from cosmos3.model.heads import Heads
from cosmos3.model.reasoner import PromptKV, Reasoner
from cosmos3.model.streams import Stream
from cosmos3.pipelines.attention import AttentionSchedule
from cosmos3.pipelines.footprint import Footprint
from cosmos3.pipelines.memory import plan_memory
from cosmos3.pipelines.precision import PrecisionSchedule
from cosmos3.pipelines.skipping import planned_passes
from cosmos3.quant import ops
from cosmos3.quant.cards import CARDS, Card
from cosmos3.quant.formats import Format
from cosmos3.quant.kernels.variants import HOMES
from cosmos3.quant.precision import A16, Precision
from cosmos3.request.schema import Request
from cosmos3.runtime.codecs import TILE_OVERLAP, VideoCodec
from cosmos3.runtime.placement import Placement

META, DTYPE = torch.device("meta"), torch.bfloat16
PROMPT_TOKENS = 1500  # Of each prompt, as in NVIDIA's samples.
Grid = tuple[int, int, int]  # Of latents: time, height, width.
Decoder = Callable[[VideoCodec, Tensor], Iterator[Tensor]]
WITHOUT_KERNEL = {"empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view", "lift_fresh"}
MATMULS = {
    torch.float8_e4m3fn: ("fp8_matmul", 1),
    torch.int8: ("int8_matmul", 1),
    torch.float4_e2m1fn_x2: ("fp4_matmul", 2),
}


@dataclass(frozen=True)
class Rates:
    """All that is assumed. The defaults are an H100's, and are fitted to the times that NVIDIA publishes for it."""

    matmul: float = 720e12  # In FLOP/s.
    fp8_matmul: float = 1250e12
    int8_matmul: float = 1250e12
    fp4_matmul: float = 0.0
    attention: float = 650e12
    convolution: float = 500e12
    memory: float = 2.7e12  # In bytes/s.
    link: float = 16e9  # From the host's memory, through pinned buffers.
    launch: float = 2e-6  # The seconds of the shortest kernel.
    kept_blocks: float = 1 / 6  # The share of the video's key blocks that Sol-Attn attends to exactly.
    sparse_efficiency: float = 0.6  # The FLOP/s of its kernel, over those of dense attention.
    speedup_8bit: float = 1.0  # Of 8-bit attention over dense. Its values keep 16 bits, so 1.33 is the most possible.

    @classmethod
    def of(cls, card: Card) -> "Rates":
        """Any card is taken to reach the same shares of its peaks as an H100 does."""
        h100, fitted = CARDS["h100"], cls()
        speed = card.bfloat16 / h100.bfloat16
        per_quantized_peak = fitted.fp8_matmul / h100.fp8
        return cls(
            matmul=fitted.matmul * speed,
            fp8_matmul=per_quantized_peak * card.fp8,
            int8_matmul=per_quantized_peak * card.int8,
            fp4_matmul=per_quantized_peak * card.fp4,
            attention=fitted.attention * speed,
            convolution=fitted.convolution * speed,
            memory=fitted.memory * card.bandwidth / h100.bandwidth,
        )


@dataclass(frozen=True)
class Operation:
    kind: str  # The field of `Rates` that bounds it.
    flops: int
    bytes: int  # Read and written, each once.

    def seconds(self, rates: Rates) -> float:
        return max(self.flops / getattr(rates, self.kind), self.bytes / rates.memory, rates.launch)


Count = Counter[Operation]


def seconds(count: Count, rates: Rates) -> float:
    return sum(times * operation.seconds(rates) for operation, times in count.items())


def only(kind: str, count: Count) -> Count:
    return Counter({operation: times for operation, times in count.items() if operation.kind == kind})


def repeated(count: Count, times: int) -> Count:
    return Counter({operation: times * each for operation, each in count.items()})


def counted(run: Callable[[], Any]) -> Count:
    """The operations of code on the `meta` device, as a GPU would launch them."""
    recorder = _Recorder()
    with torch.no_grad(), ExitStack() as stack:
        # A GPU has one kernel for each of these. On `meta` they would fall apart into many operations.
        fused = [(ops, name) for name in HOMES if hasattr(ops, name)]
        for module, name in (*fused, (F, "rms_norm"), (F, "scaled_dot_product_attention")):
            stack.enter_context(mock.patch.object(module, name, recorder.as_one(getattr(module, name))))
        with recorder:
            run()
    return recorder.count


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.count: Count = Counter()
        self._is_inside_kernel = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if not func.is_view and name not in WITHOUT_KERNEL:
            self._record(name, args, out)
        return out

    def as_one(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            if self._is_inside_kernel:
                return function(*args, **kwargs)
            with _disable_current_modes(), mock.patch.object(self, "_is_inside_kernel", True):
                out = function(*args, **kwargs)
            self._record(function.__name__, args, out)
            return out

        return run

    def _record(self, name: str, args: Any, out: Any) -> None:
        if not _bytes(out):  # It ran on the host.
            return
        if name in ("mm", "addmm", "_int_mm") or "scaled_mm" in name:
            left = args[name == "addmm"]
            kind, values_per_element = MATMULS.get(left.dtype, ("matmul", 1))
            operation = Operation(kind, 2 * out.numel() * left.shape[1] * values_per_element, _bytes(args, out))
        elif "attention" in name:  # A causal one is counted in full; only the prompt's is.
            operation = Operation("attention", 4 * args[0].numel() * args[1].shape[2], _bytes(args[0], args[:3]))
        elif name == "convolution":
            operation = Operation(name, 2 * out.numel() * args[1].shape[1:].numel(), _bytes(args, out))
            if args[2] is not None:  # torch adds the bias after cuDNN's kernel.
                self._record("add_", out, out)
        else:
            operation = Operation("memory", 0, _bytes(args) if name == "copy_" else _bytes(args, out))
        self.count[operation] += 1


def _bytes(*values: Any) -> int:
    return sum(x.numel() * x.element_size() for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_meta)


@dataclass(frozen=True)
class Tracer:
    """Counts what one tower does, from one of its blocks."""

    config: ModelConfig
    tower: Tower
    formats: tuple[tuple[str, Format], ...]
    prompt_tokens: int

    def block(self) -> Block:
        with META:
            block = Block(self.config, self.tower, dict(self.formats))
        block.assign(block.state_dict())  # As loading does, which finds the linears that share an input.
        return block

    @functools.cache  # noqa: B019  (Equal tracers share their counts.)
    def one_pass(self, precision: Precision, grid: Grid, branches: int, is_sparse: bool) -> tuple[Count, Count]:
        """What one guidance branch, or so many paired ones, take outside the blocks, and in each."""
        config, block = self.config, self.block()
        with META:
            heads = Heads(config).place(META, DTYPE)
            stream = Stream("vision", torch.empty(1, config.latent_channel, *grid), 24.0)
            keys = (torch.empty(self.prompt_tokens, config.num_key_value_heads, config.head_dim, dtype=DTYPE),)
        paired = [Branch([stream], PromptKV(keys, keys), 500, paired=index > 0) for index in range(branches)]
        plan = PassPlan(precision, PassAttention(sparse_blocks=frozenset([0] if is_sparse else [])))
        return _growth(lambda blocks: Generator(config, heads, [block] * blocks)(paired, plan))

    @functools.cache  # noqa: B019
    def reading(self, precision: Precision) -> Count:
        """Of both prompts."""
        table, block, prompts = torch.empty(1, self.config.hidden_size), self.block(), [[0] * self.prompt_tokens] * 2
        first, more = _growth(
            lambda n: Reasoner(self.config, table, [block] * n, META, DTYPE).read(prompts, precision), 1
        )
        return first + repeated(more, self.config.num_hidden_layers - 1)


@dataclass(frozen=True)
class Cost:
    """The operations of one request."""

    passes: int
    tokens: int
    prompt_tokens: int
    attention: dict[BlockAttention, Count]  # The generator's, as if dense, by how it really runs.
    rest: Count  # Of both towers.
    decoding: Count
    streamed_share: float  # Of the generator's blocks.
    streamed_bytes: int  # Over all passes. Each block is copied while the one before it runs.
    reloaded_bytes: int  # Of the weights that left the device after the request before.

    def parts(self, rates: Rates) -> tuple[float, float, float]:
        """The seconds of attention, of the rest of the transformer with any wait for weights, and of decoding."""
        attention = sum(seconds(count, rates) * self._share(method, rates) for method, count in self.attention.items())
        rest = seconds(self.rest, rates)
        waiting = max(self.streamed_bytes / rates.link - self.streamed_share * (attention + rest), 0)
        return attention, rest + waiting + self.reloaded_bytes / rates.link, seconds(self.decoding, rates)

    def seconds(self, rates: Rates) -> float:
        return sum(self.parts(rates))

    def _share(self, method: BlockAttention, rates: Rates) -> float:
        """Of dense attention's time. Choosing blocks, and standing in for the others, is counted in `rest`."""
        if method.is_sparse:
            keys = self.prompt_tokens + self.tokens * rates.kept_blocks
            return keys / (self.prompt_tokens + self.tokens) / rates.sparse_efficiency
        return 1 / rates.speedup_8bit if method.in_8_bits else 1


def project(
    checkpoint: Checkpoint,
    placement: Placement,
    request: Request,
    prompt_tokens: int = PROMPT_TOKENS,
    decode: Decoder = VideoCodec.decode,
) -> Cost:
    """For a model that is loaded, and has made one such clip already."""
    config, formats = checkpoint.model, checkpoint.declared_formats
    generator = Tracer(config, "generator", tuple(formats["generator"][0].items()), prompt_tokens)
    reasoner = Tracer(config, "reasoner", tuple(formats["reasoner"][0].items()), prompt_tokens)
    footprint = Footprint(checkpoint, placement, request, prompt_tokens)
    memory = plan_memory(checkpoint, placement, request)
    precisions = PrecisionSchedule.of(request, formats, placement.hardware)
    schedule = AttentionSchedule.planned(checkpoint, placement, request)
    passes = planned_passes(checkpoint, request)
    time, height, width = footprint.latent_grid
    grid = (time * (1 + request.num_controls), height, width)

    attention: dict[BlockAttention, Count] = defaultdict(Counter)
    rest = reasoner.reading(precisions.reasoner if precisions.runs_natively else A16).copy()
    sweeps = 0  # Over the weights.
    for step, branches in enumerate(passes):
        if not branches:
            continue
        precision = precisions.at(step) if precisions.runs_natively else A16
        paired = branches if precision.native and memory.pairs_branches else 1
        count = request.num_chunks * branches // paired
        sweeps += request.num_chunks if branches * footprint.tokens <= memory.chunk_rows else count
        heads, dense = generator.one_pass(precision, grid, paired, False)
        rest += repeated(heads, count)
        methods = Counter(map(schedule.at(step, precision).of_block, range(config.num_hidden_layers)))
        for method, blocks in methods.items():
            _, block = generator.one_pass(precision, grid, paired, method.is_sparse)
            rest += repeated(block - only("attention", block), count * blocks)
            attention[method] += repeated(only("attention", dense), count * blocks)

    tiles, tile = 1, memory.vae_tile
    if tile is not None:
        down, across = (len(range(0, max(side - TILE_OVERLAP, 1), tile - TILE_OVERLAP)) for side in (height, width))
        tiles, height, width = down * across, min(height, tile), min(width, tile)
    decoding = repeated(_decoding(checkpoint.vae, (time, height, width), decode), tiles * request.num_chunks)

    sizes = footprint.blocks("generator")
    streamed = sizes[memory.blocks_denoising :]
    reloaded = sum(sizes[memory.blocks_throughout : memory.blocks_denoising])
    if not memory.reasoner_stays:
        reloaded += sum(footprint.blocks("reasoner"))
    weights = len(streamed) / len(sizes), sweeps * sum(streamed), reloaded
    return Cost(sum(passes) * request.num_chunks, footprint.tokens, prompt_tokens, attention, rest, decoding, *weights)


@functools.cache
def _decoding(vae: VaeConfig, grid: Grid, decode: Decoder) -> Count:
    from diffusers import AutoencoderKLWan

    channels = 3 * (vae.patch_size or 1) ** 2
    statistics = {"latents_mean": [0.0] * vae.z_dim, "latents_std": [1.0] * vae.z_dim}
    config = asdict(vae) | statistics | {"dim_mult": list(vae.dim_mult)}
    with META:
        modules = AutoencoderKLWan(**config, in_channels=channels, out_channels=channels, is_residual=True)
        codec = VideoCodec(modules.bfloat16())
    chunks = decode(codec, torch.empty(1, vae.z_dim, *grid, device=META, dtype=DTYPE))
    counts = [counted(lambda: next(chunks)) for _ in range(min(grid[0], 3))]  # By the third, the history is full.
    return sum(counts, repeated(counts[-1], grid[0] - len(counts)))


def _growth(run: Callable[[int], Any], size: int = 0) -> tuple[Count, Count]:
    """The count at this size, and what one more adds."""
    count = counted(lambda: run(size))
    return count, counted(lambda: run(size + 1)) - count

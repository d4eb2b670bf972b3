"""The 720p clip on one H100, lever by lever: a projection from counted operations, not a measurement.

python -m benchmarks.projection

The request's own plan says which steps run, at which precision, and which blocks are sparse. Left out are Python's
time, the solver, guardrails, and writing the video.
"""

import functools
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.meta_trace import DTYPE, META, PROMPT_TOKENS, empty_vae
from benchmarks.operations import Count, Rates, counted, only, repeated, seconds
from benchmarks.random_checkpoint import NANO, WAN_VAE, write_configs
from cosmos3.checkpoint.config import Checkpoint, open_checkpoint
from cosmos3.checkpoint.source import locate
from cosmos3.model.attention.branch import BlockAttention, PassAttention
from cosmos3.model.block import Block, Tower
from cosmos3.model.config import ModelConfig
from cosmos3.model.generator import Branch, Generator, PassPlan
from cosmos3.model.heads import Heads
from cosmos3.model.reasoner import PromptKV, Reasoner
from cosmos3.model.streams import Stream
from cosmos3.pipelines.attention import AttentionSchedule
from cosmos3.pipelines.footprint import Footprint
from cosmos3.pipelines.precision import PrecisionSchedule
from cosmos3.pipelines.resolve import resolve
from cosmos3.pipelines.skipping import planned_passes
from cosmos3.quant.formats import Format
from cosmos3.quant.precision import Precision
from cosmos3.request.sources import parse_source
from cosmos3.runtime.codecs import VideoCodec
from cosmos3.runtime.placement import Placement

Grid = tuple[int, int, int]  # Of latents: time, height, width.
Settings = dict[str, Any]  # A request's fields, and "format" and "vae".

BASE: Settings = {"format": Format.DENSE, "vae": "diffusers"}
CLIP: Settings = {"resolution": "720", "num_frames": 189, "num_inference_steps": 35}
LEVERS: dict[str, Settings] = {
    "BF16, diffusers' VAE": {},
    "FP8 3/3": {"format": Format.FP8},
    "Our VAE": {"vae": "cosmos3"},
    "`pass_budget=0.4`": {"pass_budget": 0.4},
    "`sparse_attention=True`": {"sparse_attention": True},
    "`attention_8bit=True`, which needs FP8": {"format": Format.FP8, "attention_8bit": True},
}
# Seconds for 189 frames on one H100, from docs/reference/inference_benchmarks in NVIDIA/cosmos. FP8 is with sound.
PUBLISHED = {
    ("720", Format.DENSE): {"SGLang": 195.9, "vLLM-Omni": 202.3, "NVIDIA's PyTorch": 207.8},
    ("720", Format.FP8): {"SGLang": 181.2, "vLLM-Omni": 184.7},
    ("480", Format.DENSE): {"vLLM-Omni": 58.2, "NVIDIA's PyTorch": 59.8},
    ("256", Format.DENSE): {"vLLM-Omni": 7.0, "NVIDIA's PyTorch": 7.6},
}
FAST: Settings = {"format": Format.FP8, "vae": "cosmos3", "pass_budget": 0.4}
FLOP_RATES = ("matmul", "fp8_matmul", "attention", "convolution")
DOUBTS = {
    "kept_blocks": ("The share of video blocks that sparse attention keeps", 0.1, 0.3),
    "sparse_efficiency": ("Its kernel's FLOP/s, over dense attention's", 0.8, 0.4),
    "speedup_8bit": ("The speed of 8-bit attention over dense, 1.33 at most", 1.33, 0.7),
}


@dataclass(frozen=True)
class Clip:
    """The operations of one request."""

    passes: int
    tokens: int
    attention: dict[BlockAttention, Count]  # The generator's, as if dense, by how it really runs.
    rest: Count  # Of both towers.
    decoding: Count

    def parts(self, rates: Rates) -> tuple[float, float, float]:
        attention = sum(seconds(count, rates) * self._share(method, rates) for method, count in self.attention.items())
        return attention, seconds(self.rest, rates), seconds(self.decoding, rates)

    def seconds(self, rates: Rates) -> float:
        return sum(self.parts(rates))

    def _share(self, method: BlockAttention, rates: Rates) -> float:
        """Of dense attention's time. Choosing blocks, and standing in for the others, is counted in `rest`."""
        if method.is_sparse:
            keys = PROMPT_TOKENS + self.tokens * rates.kept_blocks
            return keys / (PROMPT_TOKENS + self.tokens) / rates.sparse_efficiency
        return 1 / rates.speedup_8bit if method.in_8_bits else 1


class Projection:
    def __init__(self, config: ModelConfig, vae: dict[str, Any]) -> None:
        self.config, self.vae = config, vae
        for name in ("_checkpoint", "_pass", "_reading", "_decoding"):
            setattr(self, name, functools.cache(getattr(self, name)))

    def clip(self, settings: Settings) -> Clip:
        fields = BASE | CLIP | settings
        fmt, vae = fields.pop("format"), fields.pop("vae")
        checkpoint, placement = self._checkpoint(fmt), Placement.choose("cuda:99", DTYPE)
        request = resolve(parse_source(fields, "the projection"), "files", checkpoint.profile)
        footprint = Footprint(checkpoint, placement, request, PROMPT_TOKENS)
        precisions = PrecisionSchedule.of(request, checkpoint.declared_formats, META)
        schedule = AttentionSchedule.planned(checkpoint, placement, request)
        passes = planned_passes(checkpoint, request)
        attention: dict[BlockAttention, Count] = defaultdict(Counter)
        rest = self._reading(fmt, precisions.reasoner).copy()
        for step, count in enumerate(passes):
            precision = precisions.at(step)
            paired = max(count, 1) if precision.native and request.guidance_rounding != "separate" else 1
            count //= paired
            trace = functools.partial(self._pass, fmt, precision, footprint.latent_grid, paired)
            heads, dense = trace(False)
            rest += repeated(heads, count)
            for method in map(schedule.at(step, precision).of_block, range(self.config.num_hidden_layers)):
                _, block = trace(method.is_sparse)
                rest += repeated(block - only("attention", block), count)
                attention[method] += repeated(only("attention", dense), count)
        return Clip(sum(passes), footprint.tokens, attention, rest, self._decoding(vae, footprint.latent_grid))

    def _checkpoint(self, fmt: Format) -> Checkpoint:
        with tempfile.TemporaryDirectory() as folder:
            write_configs(Path(folder), self.config, fmt, self.vae)
            return open_checkpoint(locate(folder))

    def _block(self, tower: Tower, fmt: Format) -> Block:
        with META:
            block = Block(self.config, tower, self._checkpoint(fmt).declared_formats[tower][0])
        block.assign(block.state_dict())  # As loading does, which finds the linears that share an input.
        return block

    def _pass(self, fmt: Format, precision: Precision, grid: Grid, paired: int, is_sparse: bool) -> tuple[Count, Count]:
        """What one guidance branch, or so many paired ones, take outside the blocks, and in each."""
        config, block = self.config, self._block("generator", fmt)
        with META:
            heads = Heads(config).place(META, DTYPE)
            stream = Stream("vision", torch.empty(1, config.latent_channel, *grid), 24.0)
            keys = (torch.empty(PROMPT_TOKENS, config.num_key_value_heads, config.head_dim, dtype=DTYPE),)
        branches = [Branch([stream], PromptKV(keys, keys), 500, paired=index > 0) for index in range(paired)]
        plan = PassPlan(precision, PassAttention(sparse_blocks=frozenset([0] if is_sparse else [])))
        return _growth(lambda blocks: Generator(config, heads, [block] * blocks)(branches, plan), 0)

    def _reading(self, fmt: Format, precision: Precision) -> Count:
        config, block = self.config, self._block("reasoner", fmt)
        reasoner = Reasoner(config, torch.empty(1, config.hidden_size), [block] * config.num_hidden_layers, META, DTYPE)
        return counted(lambda: reasoner.read([[0] * PROMPT_TOKENS] * 2, precision))

    def _decoding(self, by: str, grid: Grid) -> Count:
        time, *area = grid
        with META:
            codec = VideoCodec(vae := empty_vae(self.vae))

        latents = torch.empty(1, vae.z_dim, time, *area, device=META, dtype=DTYPE)

        def by_diffusers() -> Iterator[torch.Tensor]:
            vae.clear_cache()  # Its own `decode` would copy the whole clip again for each latent.
            for index, latent in enumerate(latents.split(1, 2)):
                yield vae.decoder(latent, feat_cache=vae._feat_map, feat_idx=[0], first_chunk=index == 0)

        chunks = codec.decode(latents) if by == "cosmos3" else by_diffusers()
        counts = [counted(lambda: next(chunks)) for _ in range(min(time, 3))]  # By the third, the history is full.
        return sum(counts, repeated(counts[-1], time - len(counts)))


def _growth(run: Callable[[int], Any], size: int) -> tuple[Count, Count]:
    """The count at this size, and what one more adds."""
    count = counted(lambda: run(size))
    return count, counted(lambda: run(size + 1)) - count


def report(projection: Projection, rates: Rates) -> Iterator[str]:
    """Tables and sentences, each as docs/benchmarks.md has it."""
    rows = ["| Speed-up | Alone | With those above | Passes | Attention | The rest | Decoding |", "|---" * 7 + "|"]
    stack: Settings = {}
    for name, lever in LEVERS.items():
        stack |= lever
        stacked = projection.clip(stack)
        alone = projection.clip(lever).seconds(rates)
        parts = " | ".join(f"{part:.1f}" for part in stacked.parts(rates))
        rows.append(f"| {name} | {alone:.1f} | {stacked.seconds(rates):.1f} | {stacked.passes} | {parts} |")
    yield "\n".join(rows)

    all_steps, fast = (_pairing_seconds(projection, rates, settings) for settings in (LEVERS["FP8 3/3"], FAST))
    yield f"Paired rounding is counted. It adds {all_steps:.2f} s to FP8 3/3, and {fast:.2f} s under `pass_budget=0.4`."

    rows = ["| Unchecked assumption | Taken as | The last row would be |", "|---" * 3 + "|"]
    for name, (meaning, *values) in DOUBTS.items():
        cells = (f"{stacked.seconds(replace(rates, **{name: value})):.1f} s at {value}" for value in values)
        rows.append(f"| {meaning} | {getattr(rates, name):.2g} | {'; '.join(cells)} |")
    yield "\n".join(rows)

    matmul, fp8, attention, convolution = (f"{getattr(rates, kind) / 1e12:,.0f}" for kind in FLOP_RATES)
    yield (
        f"The assumed rates are {matmul} TFLOP/s for BF16 matmuls, {fp8} for FP8, {attention} for attention, "
        f"{convolution} for convolutions, and\n{rates.memory / 1e12:.1f} TB/s."
    )

    rows = ["| 189 frames | Projected | Published |", "|---" * 3 + "|"]
    for (resolution, fmt), peers in PUBLISHED.items():
        ours = projection.clip({"resolution": resolution, "format": fmt}).seconds(rates)
        theirs = ", ".join(f"{peer} {time}" for peer, time in peers.items())
        rows.append(f"| {resolution}p, {'BF16' if fmt is Format.DENSE else 'FP8 3/3'} | {ours:.1f} | {theirs} |")
    yield "\n".join(rows)


def _pairing_seconds(projection: Projection, rates: Rates, settings: Settings) -> float:
    separate = projection.clip(settings | {"guidance_rounding": "separate"})
    return projection.clip(settings).seconds(rates) - separate.seconds(rates)


def headline(projection: Projection, rates: Rates) -> str:
    """The README's sentences."""
    dense = projection.clip({}).seconds(rates)
    fast = projection.clip(FAST).seconds(rates)
    sparse = projection.clip(FAST | {"sparse_attention": True})
    at_dinov2 = sparse.seconds(replace(rates, kept_blocks=0.3))
    return (
        f"{dense:.0f} s in BF16; **{fast:.0f} s** with FP8, our VAE and `pass_budget=0.4`. Sparse attention makes that "
        f"{sparse.seconds(rates):.0f} s if it keeps 1/{1 / rates.kept_blocks:.0f} of the blocks, or {at_dinov2:.0f} s "
        "at the 30% that it kept on DINOv2."
    )


if __name__ == "__main__":
    nano = Projection(NANO, WAN_VAE)
    print("Projected seconds on one H100.", *report(nano, Rates()), headline(nano, Rates()), sep="\n\n")

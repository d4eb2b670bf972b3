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
from benchmarks.operations import Count, Rates, counted, flops, only, repeated, seconds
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
from cosmos3.pipelines.precision import PrecisionPlan
from cosmos3.pipelines.skipping import planned_passes
from cosmos3.quant.formats import Format
from cosmos3.quant.precision import Precision
from cosmos3.request.resolve import resolve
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
    "our VAE": {"vae": "cosmos3"},
    "pass_budget=0.4": {"pass_budget": 0.4},
    "sparse_attention=True": {"sparse_attention": True},
    "attention_8bit=True (needs FP8)": {"format": Format.FP8, "attention_8bit": True},
}
# Seconds for 189 frames on one H100, from docs/reference/inference_benchmarks in NVIDIA/cosmos. FP8 is with sound.
PUBLISHED = {
    ("720", Format.DENSE): {"SGLang": 195.9, "vLLM-Omni": 202.3, "NVIDIA's PyTorch": 207.8},
    ("720", Format.FP8): {"SGLang": 181.2, "vLLM-Omni": 184.7},
    ("480", Format.DENSE): {"vLLM-Omni": 58.2, "NVIDIA's PyTorch": 59.8},
    ("256", Format.DENSE): {"vLLM-Omni": 7.0, "NVIDIA's PyTorch": 7.6},
}
DOUBTS = {"kept_blocks": (0.1, 0.3), "sparse_efficiency": (0.8, 0.4), "speedup_8bit": (1.33, 0.7)}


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
        for name in ("_pass", "_reading", "_decoding"):
            setattr(self, name, functools.cache(getattr(self, name)))

    def clip(self, settings: Settings) -> Clip:
        fields = BASE | CLIP | settings
        fmt, vae = fields.pop("format"), fields.pop("vae")
        checkpoint, placement = self._checkpoint(fmt), Placement.choose("cuda:99", DTYPE)
        request = resolve(parse_source(fields, "the projection"), "files", checkpoint.profile)
        footprint = Footprint(checkpoint, placement, request, PROMPT_TOKENS)
        precisions = PrecisionPlan.of(request, checkpoint.declared_formats, META)
        schedule = AttentionSchedule.planned(checkpoint, placement, request)
        passes = planned_passes(checkpoint, request)
        attention: dict[BlockAttention, Count] = defaultdict(Counter)
        rest = self._reading(fmt, precisions.reasoner).copy()
        for step, count in enumerate(passes):
            trace = functools.partial(self._pass, fmt, precision := precisions.at(step), footprint.latent_grid)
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

    def _pass(self, fmt: Format, precision: Precision, grid: Grid, is_sparse: bool) -> tuple[Count, Count]:
        """What one guidance branch takes outside the blocks, and in each."""
        config, block = self.config, self._block("generator", fmt)
        with META:
            heads = Heads(config).place(META, DTYPE)
            stream = Stream("vision", torch.empty(1, config.latent_channel, *grid), 24.0)
            keys = (torch.empty(PROMPT_TOKENS, config.num_key_value_heads, config.head_dim, dtype=DTYPE),)
        branch = Branch([stream], PromptKV(keys, keys), 500)
        plan = PassPlan(precision, PassAttention(sparse_blocks=frozenset([0] if is_sparse else [])))
        return _growth(lambda blocks: Generator(config, heads, [block] * blocks)([branch], plan), 0)

    def _reading(self, fmt: Format, precision: Precision) -> Count:
        config, block = self.config, self._block("reasoner", fmt)
        reasoner = Reasoner(config, torch.empty(1, config.hidden_size), [block] * config.num_hidden_layers, META, DTYPE)
        return counted(lambda: reasoner.read([[0] * PROMPT_TOKENS] * 2, precision))

    def _decoding(self, by: str, grid: Grid) -> Count:
        time, *area = grid
        with META:
            codec = VideoCodec(vae := empty_vae(self.vae))

        def decode(length: int) -> None:
            latents = torch.empty(1, vae.z_dim, length, *area, device=META, dtype=DTYPE)
            if by == "cosmos3":
                list(codec.decode(latents))
                return
            vae.clear_cache()  # Its own `decode` would copy the whole clip again for each latent.
            for index, latent in enumerate(latents.split(1, 2)):
                vae.decoder(latent, feat_cache=vae._feat_map, feat_idx=[0], first_chunk=index == 0)

        start, each = _growth(decode, first := min(time, 3))  # By then the history is full.
        return start + repeated(each, time - first)


def _growth(run: Callable[[int], Any], size: int) -> tuple[Count, Count]:
    """The count at this size, and what one more adds."""
    count = counted(lambda: run(size))
    return count, counted(lambda: run(size + 1)) - count


def report(projection: Projection, rates: Rates) -> Iterator[str]:
    assumed = ", ".join(f"{name} {value:.3g}" for name, value in vars(rates).items())
    yield f"Projected seconds on one H100. Assumed: {assumed}.\n"
    yield "| Lever | Alone | Stacked | Passes | Attention | The rest | Decoding |\n|---|---|---|---|---|---|---|"
    stack: Settings = {}
    for name, lever in LEVERS.items():
        alone, stacked = projection.clip(lever), projection.clip(stack := stack | lever)
        parts = " | ".join(f"{part:.1f}" for part in stacked.parts(rates))
        yield f"| {name} | {alone.seconds(rates):.1f} | {stacked.seconds(rates):.1f} | {stacked.passes} | {parts} |"

    yield "\n| The last row, if | is | or |\n|---|---|---|"
    for name, values in DOUBTS.items():
        cells = (f"{value}: {stacked.seconds(replace(rates, **{name: value})):.1f} s" for value in values)
        yield f"| {name} | {' | '.join(cells)} |"

    yield "\n| Decoder | TFLOP | GB outside convolutions | Launches | Seconds |\n|---|---|---|---|---|"
    for by in ("diffusers", "cosmos3"):
        count = projection.clip({"vae": by}).decoding
        moved = sum(operation.bytes for operation in only("memory", count).elements()) / 1e9
        yield f"| {by} | {flops(count) / 1e12:.0f} | {moved:.0f} | {count.total()} | {seconds(count, rates):.1f} |"

    yield "\n| Calibration, with diffusers' VAE | Projected | Published |\n|---|---|---|"
    for (resolution, fmt), peers in PUBLISHED.items():
        ours = projection.clip({"resolution": resolution, "format": fmt}).seconds(rates)
        theirs = ", ".join(f"{peer} {time} ({ours / time - 1:+.0%})" for peer, time in peers.items())
        yield f"| {resolution}p, {fmt} | {ours:.1f} | {theirs} |"


if __name__ == "__main__":
    for line in report(Projection(NANO, WAN_VAE), Rates()):
        print(line, flush=True)

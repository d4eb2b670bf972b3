"""Seconds and peak memory for whole clips from a random model: diffusers, then each of our levers."""

import gc
import math
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from accelerate import init_empty_weights
from diffusers import AutoencoderKLWan, Cosmos3OmniPipeline, Cosmos3OmniTransformer
from torch import Tensor

from benchmarks.random_checkpoint import held_checkpoints
from cosmos3.api.pipeline import Cosmos3Pipeline
from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.tokenizer import Tokenizer
from cosmos3.checkpoint.weights import Weights
from cosmos3.engine.local import InlineEngine
from cosmos3.model.config import ModelConfig
from cosmos3.pipelines.solver import build_scheduler, settings_of
from cosmos3.quant.formats import Format
from cosmos3.request.documents import read_mapping
from cosmos3.request.sizes import SIZES
from cosmos3.runtime.model import Model
from cosmos3.runtime.placement import Placement
from cosmos3.tools.doctor.published import NANO, WAN_VAE

DTYPE = torch.bfloat16
ROW_SECONDS = 30  # No row starts with less time left.
TIMED_CHUNKS = 3  # Of decoding: from the third on, all are alike.
NOTES = """
*  Extrapolated. The whole loop ran, but each kind of pass only once, and the VAE on three latent frames.
   Their times stand for the others.
Peak memory is what torch reserved. Weights are random.
That changes no pass's work, but real ones will give sea_cache another count of passes."""


class Row(NamedTuple):
    name: str
    format: Format | None  # None: diffusers, in BF16.
    fields: Mapping[str, Any] = {}
    compile: bool = False


STACKED = {"pass_budget": 0.4, "sparse_attention": True, "attention_8bit": True}
ROWS = (
    Row("diffusers, BF16", None),
    Row("BF16", Format.DENSE),
    Row("FP8 3/3", Format.FP8),
    Row("FP8 3/3, separate rounding", Format.FP8, {"guidance_rounding": "separate"}),
    Row("FP8 + pass_budget=0.4", Format.FP8, {"pass_budget": 0.4}),
    Row("FP8 + sparse_attention", Format.FP8, {"sparse_attention": True}),
    Row("FP8 + sea_cache=0.25", Format.FP8, {"sea_cache": 0.25}),
    Row("FP8 + attention_8bit", Format.FP8, {"attention_8bit": True}),
    Row("FP8 + all but sea_cache", Format.FP8, STACKED, compile=True),
    Row("FP8 + compile", Format.FP8, compile=True),
)


@dataclass(frozen=True)
class Job:
    """By default NVIDIA's text-to-video benchmark, largest size first."""

    config: ModelConfig = NANO
    vae: dict[str, Any] = field(default_factory=WAN_VAE.copy)
    sizes: Sequence[tuple[int, int]] = tuple(SIZES[tier]["16,9"] for tier in ("720", "480", "256"))
    frames: int = 189
    steps: int = 35
    prompt_tokens: int = 1500  # Of the prompt, and of the negative prompt.
    rows: Sequence[Row] = ROWS


class Timing(NamedTuple):
    seconds: float
    passes: int
    peak_bytes: int
    is_whole: bool


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


@dataclass
class Shortcuts:
    """Stands in for repeated work, and adds up the time that it would have taken."""

    seconds: dict[Hashable, float] = field(default_factory=dict)
    runs: Counter[Hashable] = field(default_factory=Counter)
    saved: float = 0.0

    def run(self, kind: Hashable, work: Callable[[], Any], stand_in: Any, times: int = 1) -> Any:
        if self.runs[kind] == times:
            self.saved += self.seconds[kind]
            return stand_in
        start, result = now(), work()
        self.seconds[kind] = now() - start
        self.runs[kind] += 1
        return result


class Ours:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, placement: Placement) -> None:
        self.model = Model(checkpoint, placement, weights)
        self.pipe = Cosmos3Pipeline(InlineEngine(self.model))
        self.pipe.set_progress_bar_config(disable=True)

    def clip(self, call: dict[str, Any]) -> int:
        """Returns the count of passes."""
        return self.pipe(**call, seed=0).record["run"]["passes"]

    def shorten(self, shortcuts: Shortcuts, patches: ExitStack) -> None:
        run_blocks, decode = self.model.generator.run_blocks, self.model.video.decode

        def run_each_kind_once(x: Tensor, rope: Any, contexts: Any, plan: Any, packing: Any, lora: Any) -> Tensor:
            return shortcuts.run((packing.spans, plan), lambda: run_blocks(x, rope, contexts, plan, packing, lora), x)

        def decode_the_start(latents: Tensor, tile: int | None, tiny_path: str | None = None) -> Iterator[Tensor]:
            chunks, frames, decoding = decode(latents, tile, tiny_path), None, object()
            for _ in range(latents.shape[2]):  # Tiles are all decoded for the first chunk.
                if (frames := shortcuts.run(decoding, lambda: next(chunks, None), frames, TIMED_CHUNKS)) is not None:
                    yield frames

        patches.enter_context(patch.object(self.model.generator, "run_blocks", run_each_kind_once))
        patches.enter_context(patch.object(self.model.video, "decode", decode_the_start))


class Diffusers:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, device: torch.device) -> None:
        root = checkpoint.source.root
        with init_empty_weights(include_buffers=False):
            model = Cosmos3OmniTransformer.from_config(settings_of(read_mapping(root / "transformer" / "config.json")))
        tensors = {
            name: tensor.to(device, torch.float32 if name.split(".")[0] in model._keep_in_fp32_modules else DTYPE)
            for name, tensor in weights.shards.read(model.state_dict()).items()
        }
        model.requires_grad_(False).load_state_dict(tensors, assign=True)
        self.pipe = Cosmos3OmniPipeline(
            transformer=model.eval(),
            text_tokenizer=Tokenizer(checkpoint.source).inner,
            vae=AutoencoderKLWan.from_pretrained(root / "vae", torch_dtype=DTYPE),
            scheduler=build_scheduler(checkpoint.scheduler),
            enable_safety_checker=False,
        ).to(device)
        self.pipe.set_progress_bar_config(disable=True)

    def clip(self, call: dict[str, Any]) -> int:
        passes: list[None] = []
        with self.pipe.transformer.register_forward_pre_hook(lambda *_: passes.append(None)):
            self.pipe(**call, generator=torch.Generator().manual_seed(0))
        return len(passes)

    def shorten(self, shortcuts: Shortcuts, patches: ExitStack) -> None:
        def repeat_last_output(module: torch.nn.Module, times: int) -> None:
            forward, kind, last = module.forward, object(), None

            def run(*args: Any, **kwargs: Any) -> Any:
                nonlocal last
                last = shortcuts.run(kind, lambda: forward(*args, **kwargs), last, times)
                return last

            patches.enter_context(patch.object(module, "forward", run))

        repeat_last_output(self.pipe.transformer, 1)
        repeat_last_output(self.pipe.vae.decoder, TIMED_CHUNKS)


def time_clip(engine: Ours | Diffusers, call: dict[str, Any], shortcuts: Shortcuts | None) -> Timing:
    with ExitStack() as patches:
        if shortcuts:
            engine.shorten(shortcuts, patches)
        torch.cuda.reset_peak_memory_stats()
        start, passes = now(), engine.clip(call)
        seconds = now() - start + (shortcuts.saved if shortcuts else 0)
    return Timing(seconds, passes, torch.cuda.max_memory_reserved(), shortcuts is None)


def time_row(engine: Ours | Diffusers, call: dict[str, Any], warm_up: Shortcuts, until: float) -> Timing:
    """Of the whole clip if that would end by `until`."""
    time_clip(engine, call, warm_up)  # Loads blocks, compiles and lets cuDNN plan, for the kinds of pass that are new.
    estimate = time_clip(engine, call, Shortcuts())
    return time_clip(engine, call, None) if time.monotonic() + estimate.seconds <= until else estimate


def clip_table(job: Job, device: torch.device, deadline: float) -> Iterator[str]:
    """Each row may spend an equal share of the time that is left. One that fails says FAILED."""
    with tempfile.TemporaryDirectory() as folder:
        stored = held_checkpoints(Path(folder), job.config, (Format.DENSE, Format.FP8), job.vae, device)
        tokenizer = Tokenizer(stored[Format.DENSE][0].source).inner
        prompt = tokenizer.decode(tokenizer.encode("A red ball falls. " * job.prompt_tokens)[: job.prompt_tokens])
        call = {"prompt": prompt, "negative_prompt": prompt.replace("ball", "square"), "output_type": "pt"}
        call |= {"num_frames": job.frames, "num_inference_steps": job.steps, "guidance_scale": 6.0}
        loaded: dict[Hashable, tuple[Ours | Diffusers, Shortcuts]] = {}

        def measure(row: Row, height: int, width: int, until: float) -> Timing:
            if (key := (row.format, row.compile)) not in loaded:
                loaded.clear()  # One model at a time, so that the peak is its own.
                gc.collect()
                torch.cuda.empty_cache()
                if row.format is None:
                    loaded[key] = Diffusers(*stored[Format.DENSE], device), Shortcuts()
                else:
                    loaded[key] = Ours(*stored[row.format], Placement(device, DTYPE, compile=row.compile)), Shortcuts()
            engine, warm_up = loaded[key]
            return time_row(engine, {**call, **row.fields, "height": height, "width": width}, warm_up, until)

        left = len(job.sizes) * len(job.rows)
        for height, width in job.sizes:
            title, baseline = f"{width}x{height}, {job.frames} frames, {job.steps} steps", math.nan
            yield f"\n{title:<36}{'seconds':>9} {'vs diffusers':>13}{'passes':>8}{'peak GB':>9}"
            for row in job.rows:
                spare, left = deadline - time.monotonic(), left - 1
                if spare < ROW_SECONDS:
                    yield f"{row.name:<36}skipped: out of time"
                    continue
                try:
                    timing = measure(row, height, width, time.monotonic() + spare / (left + 1))
                except torch.OutOfMemoryError:
                    yield f"{row.name:<36}skipped: out of memory"
                except Exception as error:  # Whatever it is, the other rows are still worth having.
                    yield f"{row.name:<36}FAILED: {type(error).__name__}: {' '.join(str(error).split())[:500]}"
                else:
                    baseline = timing.seconds if row.format is None else baseline
                    seconds = f"{timing.seconds:>9.1f}{' ' if timing.is_whole else '*'}"
                    ratio = "" if math.isnan(baseline) else f"{baseline / timing.seconds:.2f}x"
                    yield f"{row.name:<36}{seconds}{ratio:>13}{timing.passes:>8}{timing.peak_bytes / 1e9:>9.1f}"
        loaded.clear()
    yield NOTES

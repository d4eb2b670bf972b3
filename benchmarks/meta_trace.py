"""The real model code at real sizes on the `meta` device, counting the bytes of every tensor alive."""

import tempfile
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cosmos3.checkpoint.config import Checkpoint, open_checkpoint
from cosmos3.checkpoint.source import locate
from cosmos3.model.block import Block, Tower
from cosmos3.model.config import ModelConfig
from cosmos3.model.generator import Branch, Generator, PassPlan
from cosmos3.model.heads import Heads
from cosmos3.model.reasoner import Reasoner
from cosmos3.model.streams import Stream
from cosmos3.pipelines.footprint import OVERHEAD, SOLVER_COPIES
from cosmos3.pipelines.memory import plan_memory
from cosmos3.pipelines.resolve import resolve
from cosmos3.quant.formats import Format
from cosmos3.quant.precision import A16, NATIVE
from cosmos3.request.sources import parse_source
from cosmos3.runtime.codecs import VideoCodec
from cosmos3.runtime.placement import Placement
from cosmos3.runtime.residency import STREAMED_BLOCKS, MemoryPlan
from cosmos3.tools.doctor.published import NANO, SUPER, WAN_VAE, write_configs

META, DTYPE = torch.device("meta"), torch.bfloat16
PROMPT_TOKENS = 1500
GPUS = {
    "Nano FP8 in 16 GB": (NANO, Format.FP8, "16GB"),
    "Nano NVFP4 in 10 GB": (NANO, Format.NVFP4, "10GB"),
    "Super FP8 in 48 GB": (SUPER, Format.FP8, "48GB"),
}


class LiveBytes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **kwargs or {})
        for tensor in tree_leaves(out):
            if (
                isinstance(tensor, torch.Tensor)
                and tensor.is_meta
                and id(storage := tensor.untyped_storage()) not in self.sizes
            ):
                self.sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, id(storage))
        self.peak = max(self.peak, sum(self.sizes.values()))
        return out


def plan_and_trace(config: ModelConfig, fmt: Format, budget: str) -> tuple[MemoryPlan, int]:
    """For 720p and 189 frames. The traced peak includes the planner's allowance for the CUDA context."""
    with tempfile.TemporaryDirectory() as folder:
        write_configs(Path(folder), config, fmt, WAN_VAE)
        checkpoint = open_checkpoint(locate(folder))
    prompts = dict.fromkeys(("prompt", "negative_prompt"), "word" * PROMPT_TOKENS)
    request = resolve(parse_source(prompts, "the trace"), "files", checkpoint.profile)
    plan = plan_memory(checkpoint, Placement.choose("cuda:99", DTYPE, budget), request)
    with torch.no_grad(), LiveBytes() as live:
        _run(checkpoint, plan)
    return plan, live.peak + OVERHEAD["cuda"]


def _run(checkpoint: Checkpoint, plan: MemoryPlan) -> None:
    """Every block is alike, so the generator's passes run one; the others only take their memory."""
    config, count = checkpoint.model, checkpoint.model.num_hidden_layers

    def blocks(tower: Tower, number: int) -> list[Block]:
        with META:
            return [Block(config, tower, checkpoint.declared_formats[tower][0]) for _ in range(number)]

    with META:
        codec = VideoCodec(empty_vae(WAN_VAE))
        heads = Heads(config).place(META, DTYPE)
        latents = [torch.empty(1, config.latent_channel, 48, 45, 80) for _ in range(SOLVER_COPIES)]
    reading, resident = (
        blocks("reasoner", count if plan.reasoner_stays else STREAMED_BLOCKS),
        blocks("generator", plan.blocks_preparing),
    )
    embedding = torch.empty(1, config.hidden_size)
    prompts = Reasoner(config, embedding, reading[:1] * count, META, DTYPE).read([[0] * PROMPT_TOKENS] * 2, A16)
    del reading[count if plan.reasoner_stays else 0 :]
    resident += blocks(
        "generator", plan.blocks_denoising - len(resident) + STREAMED_BLOCKS * (plan.blocks_denoising < count)
    )
    branch = Branch([Stream("vision", latents[0], 24.0)], prompts[0], 500)
    together = [branch, replace(branch, paired=True)] if plan.pairs_branches else [branch]
    for precision, branches in ((A16, [branch]), (NATIVE, together)):
        Generator(config, heads, resident[:1])(branches, PassPlan(precision), plan.chunk_rows)
    del resident[plan.blocks_decoding :]
    # The decoder's history is full after three latents, and tiles are blended on the host.
    for _ in codec.decode(latents[0][:, :, :3, : plan.vae_tile, : plan.vae_tile]):
        pass


def empty_vae(config: dict[str, Any]) -> AutoencoderKLWan:
    default = torch.get_default_dtype()
    torch.set_default_dtype(DTYPE)
    try:
        return AutoencoderKLWan(**config)
    finally:
        torch.set_default_dtype(default)

"""Milliseconds per layer and per step of the generator in each precision, on random weights."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from cosmos3.model.attention.branch import PassAttention
from cosmos3.model.block import Block
from cosmos3.model.config import ModelConfig
from cosmos3.model.generator import Branch, Generator, PassPlan
from cosmos3.model.heads import Heads
from cosmos3.model.reasoner import PromptKV
from cosmos3.model.streams import Stream
from cosmos3.quant.formats import Format
from cosmos3.quant.kernels.variants import QUANTIZED
from cosmos3.quant.precision import A16, NATIVE
from cosmos3.quant.registry import LINEARS

DTYPE = torch.bfloat16


class Workload(NamedTuple):
    name: str
    latents: tuple[int, int, int]  # time, height, width
    prompt_tokens: int = 1500


# Smallest first: on a slow GPU, time runs out on the last.
WORKLOADS = (
    Workload("256p image", (1, 12, 20)),
    Workload("256p, 189 frames", (48, 12, 20)),
    Workload("720p, 189 frames", (48, 45, 80)),
)


def random_weights(fmt: Format, in_features: int, out_features: int, device: torch.device) -> dict[str, Tensor]:
    weight = torch.randn(out_features, in_features, dtype=DTYPE, device=device) / in_features**0.5
    return LINEARS[fmt].pack(weight, torch.full((), 6.0, device=device))


def random_block(config: ModelConfig, fmt: Format, device: torch.device) -> Block:
    with device:
        block = Block(config, "generator", {name: fmt for group in config.linear_shapes.values() for name in group})
    tensors = block.state_dict()
    for group, shapes in config.linear_shapes.items():
        for name, shape in shapes.items():
            tensors |= {f"{group}.{name}.{key}": x for key, x in random_weights(fmt, *shape, device).items()}
    block.assign(tensors)
    return block


def random_branches(config: ModelConfig, workload: Workload, device: torch.device) -> list[Branch]:
    """Both guidance branches."""
    stream = Stream("vision", torch.randn(1, config.latent_channel, *workload.latents, device=device), rate=24.0)
    keys = torch.randn(workload.prompt_tokens, config.num_key_value_heads, config.head_dim, dtype=DTYPE, device=device)
    layers = (keys,) * config.num_hidden_layers
    return [Branch([stream], PromptKV(layers, layers), timestep=500.0)] * 2


class Setting(NamedTuple):
    name: str
    format: Format
    plan: PassPlan
    paired: bool = False


def settings(native: Sequence[Format]) -> Iterator[Setting]:
    yield Setting("BF16", Format.DENSE, PassPlan(A16))
    for fmt in QUANTIZED:
        yield Setting(f"{fmt} {fmt.label(native=False)}", fmt, PassPlan(A16))
        if fmt in native:
            name = f"{fmt} {fmt.label(native=True)}"
            yield Setting(f"{name}, separate", fmt, PassPlan(NATIVE))
            yield Setting(f"{name}, paired", fmt, PassPlan(NATIVE), paired=True)
            in_8_bits = PassPlan(NATIVE, PassAttention(in_8_bits=True))
            yield Setting(f"{name}, paired, 8-bit attention", fmt, in_8_bits, paired=True)


def seconds_of(generator: Generator, branches: Sequence[Branch], precision: PassPlan) -> float:
    start = time.perf_counter()
    velocity = generator(branches, precision)[-1][0]
    if not velocity.isfinite().all():  # Reading this also waits for the GPU.
        raise FloatingPointError("The generator's output is not finite.")
    return time.perf_counter() - start


def time_layer_and_step(
    heads: Heads, block: Block, branches: Sequence[Branch], precision: PassPlan, allowance: float
) -> tuple[float, float, bool]:
    """Seconds for a layer and a step, and whether that step ran. It does not if it would exceed `allowance`."""

    def seconds(layers: int) -> float:
        # One block stands for all. It is far larger than the GPU's cache, so its weights are read anew each time.
        return seconds_of(Generator(heads.config, heads, [block] * layers), branches, precision)

    start, depth = time.monotonic(), heads.config.num_hidden_layers
    seconds(1)  # Compiles, and lets cuDNN plan.
    around = min(seconds(0) for _ in range(2))
    layer = max(seconds(2) - around, 0) / 2
    if (step := around + depth * layer) > allowance - (time.monotonic() - start):
        return layer, step, False
    step = seconds(depth)
    return max(step - around, 0) / depth, step, True


def timing_table(
    config: ModelConfig, device: torch.device, native: Sequence[Format], workloads: Sequence[Workload], deadline: float
) -> Iterator[str]:
    """Each row may spend an equal share of the time that is left, and none starts after `deadline`."""
    with device:
        heads = Heads(config).place(device, DTYPE)
    rows = list(settings(native))
    for workload in workloads:
        yield f"\n{workload.name + ', both branches':<36}{'ms/layer':>10}{'ms/step':>11}{'speed-up':>10}"
        prompted, negative = random_branches(config, workload, device)
        baseline = None
        for index, (name, fmt, precision, paired) in enumerate(rows):
            if (allowance := (deadline - time.monotonic()) / (len(rows) - index)) <= 0:
                yield f"{name:<36}skipped: out of time"
                continue
            try:
                block = random_block(config, fmt, device)
                branches = [prompted, replace(negative, paired=paired)]
                layer, step, ran = time_layer_and_step(heads, block, branches, precision, allowance)
            except torch.OutOfMemoryError:
                yield f"{name:<36}skipped: out of memory"
                continue
            except Exception as error:
                yield f"{name:<36}FAILED: {type(error).__name__}: {error}"
                continue
            baseline = step if fmt is Format.DENSE else baseline
            ratio = f"{baseline / step:>9.2f}x" if baseline else ""
            yield f"{name:<36}{1e3 * layer:>10.2f}{1e3 * step:>11.1f}{ratio}{'' if ran else '  (from 2 layers)'}"

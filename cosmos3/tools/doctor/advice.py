"""The ways in which a card can run a request, what each would cost, and which to choose."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from cosmos3.batch.samples import Overrides, Resolver
from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.quantization import Quantization
from cosmos3.errors import InputError, collect_warnings
from cosmos3.pipelines.attention import AttentionSchedule
from cosmos3.pipelines.footprint import Footprint
from cosmos3.pipelines.memory import plan_memory
from cosmos3.pipelines.precision import PrecisionSchedule
from cosmos3.pipelines.resolve import read_inputs
from cosmos3.quant.cards import Card, nearest_card
from cosmos3.quant.formats import Format
from cosmos3.quant.policy import Cosmos3MixedPrecisionConfig
from cosmos3.request.files import Sample
from cosmos3.request.schema import Request
from cosmos3.runtime.placement import Placement
from cosmos3.tools.doctor.operations import Rates
from cosmos3.tools.doctor.projection import project
from cosmos3.tools.doctor.published import NAME

PROCESS_BYTES = 2 * 10**9  # In the host's memory: Python, torch and CUDA's libraries.
VAE_BYTES = 14 * 10**8
# Each speed-up's fields and flags. A row has those of the rows above it too.
SPEEDUPS: list[tuple[dict[str, Any], list[str]]] = [
    ({}, []),
    ({"pass_budget": 0.4}, ["--pass-budget", "0.4"]),
    ({"sparse_attention": True}, ["--sparse-attention"]),
]
ACCURACY = (  # A test compares this with what `python -m benchmarks.projection` prints.
    "Times are projections, and none was measured. Against 18 times that NVIDIA publishes for 7 other GPUs, the "
    "median error is 12% and the worst 41%."
)


@dataclass(frozen=True)
class WeightsOption:
    """One format in which the model can run."""

    label: str
    checkpoint: Checkpoint
    downloaded: Checkpoint
    flags: list[str] | None  # That choose it. None if `cosmos3 quantize` has to make it first.


@dataclass(frozen=True)
class RunChoice:
    weights: WeightsOption
    speedup_flags: list[str]
    middle_step: str  # Its precision on this card.
    seconds: float
    gpu_bytes: int
    host_bytes: int  # With the weights that are read again for each clip. With less, they come from the disk.
    download_bytes: int
    losses: list[str]


def advise(
    checkpoint: Checkpoint, placement: Placement, sample: Sample, overrides: Overrides, request_flags: Sequence[str]
) -> Iterator[str]:
    """A table of choices for the named or present GPU, and then a command. There is nothing to say of a CPU."""

    def request_on(own: Checkpoint) -> Request:
        request, _ = read_inputs(Resolver(overrides, own.profile)(sample)[0], own)
        return request

    card = placement.card
    if placement.device.type == "cuda" and placement.is_present:
        card = nearest_card(torch.cuda.get_device_name(placement.device))
        if card is None:
            yield "This GPU's rates are not known. For times, name a similar one with --gpu, and give --max-memory."
    if card is None:
        return
    if Footprint(checkpoint, placement, request_on(checkpoint), 0).history:
        yield "Times are not projected for a model that keeps a history. `make gpu-check` measures them."
        return
    yield f"\nChoices on the {card}"
    yield from _describe(_choices(checkpoint, placement, card, request_on), card, request_flags)


def _formats(checkpoint: Checkpoint) -> Iterator[WeightsOption]:
    source, stored = checkpoint.source, checkpoint.quantization
    flags = ["--model", source.name, *(["--revision", source.revision] if source.revision else [])]

    def quantized(quantization: Quantization) -> Checkpoint:
        profile = replace(checkpoint.profile, policy=quantization.policy)
        return replace(checkpoint, quantization=quantization, profile=profile)

    if stored.at_load:
        yield WeightsOption(
            stored.at_load.upper(), checkpoint, quantized(Quantization()), [*flags, "--quantization", stored.at_load]
        )
        return
    yield WeightsOption("BF16" if stored.is_dense else stored.default.name, checkpoint, checkpoint, flags)
    if not stored.is_dense:
        return
    policy = Cosmos3MixedPrecisionConfig()
    match = NAME.fullmatch(source.name)
    has_fp8_copy = match is not None and match.lastindex == 1
    if has_fp8_copy:
        copy = quantized(Quantization(policy, Format.FP8))
        yield WeightsOption("FP8", copy, copy, ["--model", f"{source.name}-FP8"])
    for name in ("int8",) if has_fp8_copy else ("fp8", "int8"):
        at_load = quantized(stored.quantized_at_load(name, source.name))
        yield WeightsOption(name.upper(), at_load, checkpoint, [*flags, "--quantization", name])
    yield WeightsOption("NVFP4", quantized(Quantization(policy, Format.NVFP4)), checkpoint, None)


def _choices(
    checkpoint: Checkpoint, placement: Placement, card: Card, request_on: Callable[[Checkpoint], Request]
) -> list[RunChoice]:
    """Those that fit. `request_on` gives the user's request, with its media read, as a checkpoint resolves it."""
    found, refusals = [], []
    for weights in _formats(checkpoint):
        with collect_warnings([]):  # The table says what they would.
            try:
                request = request_on(weights.checkpoint)
                plan_memory(weights.checkpoint, placement, request)
            except InputError as error:
                refusals.append(error)
                continue
            flags: list[str] = []
            for fields, own_flags in SPEEDUPS:
                faster = request.with_fields(**fields)
                if not fields or _applies(weights.checkpoint, placement, request, faster):
                    request, flags = faster, flags + own_flags
                    found.append(_choice(weights, placement, card, request, flags))
    if not found:
        raise refusals[0]
    return found


def _applies(checkpoint: Checkpoint, placement: Placement, request: Request, faster: Request) -> bool:
    """A speed-up that the user chose stays as it is, and a few steps leave none to skip."""
    if faster.sparse_attention != request.sparse_attention:
        return bool(AttentionSchedule.planned(checkpoint, placement, faster).sparse_blocks)
    return faster.pass_budget != request.pass_budget and not (
        _skips_steps(request) or request.rollout or request.num_inference_steps < 10
    )


def _skips_steps(request: Request) -> bool:
    return request.pass_budget < 1 or request.sea_cache > 0


def _choice(weights: WeightsOption, placement: Placement, card: Card, request: Request, flags: list[str]) -> RunChoice:
    checkpoint = weights.checkpoint
    memory = plan_memory(checkpoint, placement, request)
    cost = project(checkpoint, placement, request)
    precision = PrecisionSchedule.of(request, checkpoint.declared_formats, placement.hardware)
    streamed = Footprint(checkpoint, placement, request, 0).blocks("generator")[memory.blocks_denoising :]
    host = PROCESS_BYTES + cost.reloaded_bytes + sum(streamed)
    losses = {
        "quantized": not checkpoint.quantization.is_dense,
        "skipped steps": _skips_steps(request),
        "sparse": request.sparse_attention,
        "tiles": memory.vae_tile is not None,
    }
    return RunChoice(
        weights,
        flags,
        precision.label(request.num_inference_steps // 2),
        cost.seconds(Rates.of(card)),
        memory.peak_bytes,
        host,
        _stored_bytes(Footprint(weights.downloaded, placement, request, 0)),
        [name for name, applies in losses.items() if applies],
    )


def _stored_bytes(footprint: Footprint) -> int:
    config = footprint.checkpoint.model
    tables = 2 * config.vocab_size * config.hidden_size * 2  # The embedding and the language head, in 16 bits.
    return sum(footprint.blocks("reasoner")) + sum(footprint.blocks("generator")) + tables + VAE_BYTES


def _recommended(found: Sequence[RunChoice]) -> RunChoice:
    """The fastest that adds one lossy setting at most: how they combine on NVIDIA's weights is unmeasured."""
    given = found[0].weights

    def added(choice: RunChoice) -> int:
        is_converted = choice.weights is not given
        return is_converted + sum(flag.startswith("--") for flag in choice.speedup_flags)

    ready = [choice for choice in found if choice.weights.flags is not None] or found
    return min(ready, key=lambda choice: (max(added(choice), 1), "tiles" in choice.losses, choice.seconds))


def _describe(found: Sequence[RunChoice], card: Card, request_flags: Sequence[str]) -> Iterator[str]:
    best = _recommended(found)
    rows = [("", "Weights", "Middle step", "Add", "Seconds", "GPU GB", "Host GB", "Download GB", "Lossy")]
    for choice in found:
        sizes = (f"{size / 1e9:.1f}" for size in (choice.gpu_bytes, choice.host_bytes, choice.download_bytes))
        cells = choice.weights.label, choice.middle_step, " ".join(choice.speedup_flags), f"{choice.seconds:,.1f}"
        rows.append(("*" if choice is best else "", *cells, *sizes, ", ".join(choice.losses) or "no"))  # type: ignore[arg-type]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
    yield ""
    for weights in {choice.weights.label: choice.weights for choice in found}.values():
        how = "make it with `cosmos3 quantize --format nvfp4`" if weights.flags is None else shlex.join(weights.flags)
        yield f"{weights.label}: {how}"
    yield "Host GB keeps in memory the weights that each clip reads again. With less, they come from the disk."
    if card.shares_memory:
        yield "This GPU shares its memory with the host. The plan leaves room for the system, and counts weights once."
    yield ACCURACY
    yield ""
    yield "Recommended (*): the fastest that adds one lossy setting at most. `cosmos3 compare` shows what others cost."
    model = best.weights.flags or ["--model", "YOUR_NVFP4_FOLDER"]
    yield shlex.join(["cosmos3", "generate", *model, *request_flags, *best.speedup_flags])

"""`cosmos3 doctor` before any weights load: the machine, a run's plan, the ways to run it, and which to choose."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch

from cosmos3.batch.samples import Overrides, Resolver
from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.quantization import Quantization
from cosmos3.engine.record import installed_version
from cosmos3.errors import InputError, collect_warnings
from cosmos3.pipelines.attention import AttentionSchedule
from cosmos3.pipelines.footprint import Footprint
from cosmos3.pipelines.memory import plan_memory
from cosmos3.pipelines.precision import PrecisionSchedule
from cosmos3.pipelines.resolve import read_inputs
from cosmos3.pipelines.skipping import planned_passes
from cosmos3.quant.cards import Card, nearest_card
from cosmos3.quant.formats import Format, cpu_has_fast_bfloat16, runs_natively
from cosmos3.quant.int8 import fastest_kernel
from cosmos3.quant.kernels.dispatch import kernel_report
from cosmos3.quant.policy import Cosmos3MixedPrecisionConfig
from cosmos3.request.files import Sample
from cosmos3.request.schema import Request
from cosmos3.runtime.placement import Placement
from cosmos3.tools.doctor.projection import Rates, project
from cosmos3.tools.doctor.published import NAME
from cosmos3.tools.page import as_table

PACKAGES = ("cosmos3", "torch", "triton", "diffusers", "transformers", "cosmos-guardrail")
PROCESS_BYTES = 2 * 10**9  # In the host's memory: Python, torch and CUDA's libraries.
VAE_BYTES = 14 * 10**8
SPEEDUPS: dict[str, dict[str, Any]] = {
    "--pass-budget 0.4": {"pass_budget": 0.4},
    "--sparse-attention": {"sparse_attention": True},
}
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
    speedups: tuple[str, ...]  # Their flags.
    seconds: float
    is_tiled: bool
    cells: dict[str, str]  # Its row in the table.


def describe_machine(placement: Placement) -> dict[str, str]:
    device, budget = placement.device, placement.budget()
    facts = {package: installed_version(package) or "not installed" for package in PACKAGES}
    facts["memory to use"] = "unknown; give --max-memory" if budget is None else f"{budget / 1e9:.1f} GB"
    if placement.card is not None:
        major, minor = placement.card.capability
        return {"device": f"{placement.card}, sm_{major}{minor}, by name", "memory to use": facts["memory to use"]}
    if not placement.is_present:
        return facts | {"device": f"{device}, which is not in this machine, so its kernels are unknown"}
    if device.type == "cpu":
        facts["device"] = f"cpu, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} thread(s)"
        facts["bfloat16 matmul"] = "native" if cpu_has_fast_bfloat16() else "computed in float32, which is faster here"
        facts["FP8, NVFP4 matmul"] = "true rounding, computed in float32"
        facts["INT8 matmul"] = fastest_kernel().__name__
    else:
        major, minor = torch.cuda.get_device_capability(device)
        facts["device"] = f"{torch.cuda.get_device_name(device)}, sm_{major}{minor}"
        for fmt in (fmt for fmt in Format if fmt.capability):
            facts[f"{fmt.name} matmul"] = "native" if runs_natively(fmt, device) else "absent: steps run at A16"
    by_kernel: dict[str, list[str]] = {}
    for op, kernel in kernel_report(device).items():
        by_kernel.setdefault(kernel, []).append(op)
    return facts | {"kernels": "; ".join(f"{kernel}: {', '.join(ops)}" for kernel, ops in by_kernel.items())}


def describe_run(checkpoint: Checkpoint, placement: Placement, request: Request) -> dict[str, str]:
    request, _ = read_inputs(request, checkpoint)
    plan = plan_memory(checkpoint, placement, request)
    blocks = checkpoint.model.num_hidden_layers
    passes = planned_passes(checkpoint, request) * request.num_chunks
    trace = PrecisionSchedule.of(request, checkpoint.declared_formats, placement.hardware).trace(passes)
    is_untimed = not placement.is_present and request.attention_backend == "auto"
    backend = AttentionSchedule.of(checkpoint, placement, request).backend  # What the run will choose, by timing.
    return {
        "request": f"{request.mode}, {request.width}x{request.height}, {request.num_frames} frame(s)",
        "steps": ", ".join(f"{len(list(steps))} x {label}" for label, steps in groupby(trace)),
        "attention": "the fastest exact backend, by timing on that GPU" if is_untimed else backend,
        "planned peak": f"{plan.peak_bytes / 1e9:.2f} GB in {placement.dtype_name}",
        "reasoner": "stays" if plan.reasoner_stays else "streams, and leaves once the prompt is read",
        "generator": f"{plan.blocks_denoising} of {blocks} blocks stay, {plan.blocks_decoding} while the VAE decodes",
        "linears": f"up to {plan.chunk_rows} tokens at once",
        "VAE": "whole frames" if plan.vae_tile is None else f"blended tiles of {plan.vae_tile} latents",
    }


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
            found.append(_choice(weights, placement, card, request, ()))
            for flag, fields in SPEEDUPS.items():  # A row has those of the rows above it too.
                faster = request.with_fields(**fields)
                if _applies(weights.checkpoint, placement, request, faster):
                    request = faster
                    found.append(_choice(weights, placement, card, request, (*found[-1].speedups, flag)))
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


def _choice(
    weights: WeightsOption, placement: Placement, card: Card, request: Request, speedups: tuple[str, ...]
) -> RunChoice:
    checkpoint = weights.checkpoint
    memory = plan_memory(checkpoint, placement, request)
    cost = project(checkpoint, placement, request)
    precision = PrecisionSchedule.of(request, checkpoint.declared_formats, placement.hardware)
    streamed = Footprint(checkpoint, placement, request, 0).blocks("generator")[memory.blocks_denoising :]
    seconds = cost.seconds(Rates.of(card))
    losses = {
        "quantized": not checkpoint.quantization.is_dense,
        "skipped steps": _skips_steps(request),
        "sparse": request.sparse_attention,
        "tiles": memory.vae_tile is not None,
    }
    cells = {
        "Weights": weights.label,
        "Middle step": precision.label(request.num_inference_steps // 2),
        "Add": " ".join(speedups),
        "Seconds": f"{seconds:,.1f}",
        "GPU GB": f"{memory.peak_bytes / 1e9:.1f}",
        "Host GB": f"{(PROCESS_BYTES + cost.reloaded_bytes + sum(streamed)) / 1e9:.1f}",
        "Download GB": f"{_stored_bytes(Footprint(weights.downloaded, placement, request, 0)) / 1e9:.1f}",
        "Lossy": ", ".join(name for name, applies in losses.items() if applies) or "no",
    }
    return RunChoice(weights, speedups, seconds, losses["tiles"], cells)


def _stored_bytes(footprint: Footprint) -> int:
    config = footprint.checkpoint.model
    tables = 2 * config.vocab_size * config.hidden_size * 2  # The embedding and the language head, in 16 bits.
    return sum(footprint.blocks("reasoner")) + sum(footprint.blocks("generator")) + tables + VAE_BYTES


def _recommended(found: Sequence[RunChoice]) -> RunChoice:
    """The fastest that adds one lossy setting at most: how they combine on NVIDIA's weights is unmeasured."""

    def added(choice: RunChoice) -> int:
        is_converted = choice.weights is not found[0].weights
        return is_converted + len(choice.speedups)

    ready = [choice for choice in found if choice.weights.flags is not None] or found
    return min(ready, key=lambda choice: (max(added(choice), 1), choice.is_tiled, choice.seconds))


def _describe(found: Sequence[RunChoice], card: Card, request_flags: Sequence[str]) -> Iterator[str]:
    best = _recommended(found)
    rows = [{"": "*" if choice is best else ""} | choice.cells for choice in found]
    yield from as_table(rows, left=["Weights", "Middle step", "Add", "Lossy"])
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
    yield " ".join([shlex.join(["cosmos3", "generate", *model, *request_flags]), *best.speedups])

"""For `cosmos3 doctor`: the machine and a run's plan, in words."""

from itertools import groupby

import torch

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.engine.record import installed_version
from cosmos3.pipelines.attention import AttentionSchedule
from cosmos3.pipelines.memory import plan_memory
from cosmos3.pipelines.precision import PrecisionSchedule
from cosmos3.pipelines.resolve import read_inputs
from cosmos3.pipelines.skipping import planned_passes
from cosmos3.quant.formats import Format, cpu_has_fast_bfloat16, runs_natively
from cosmos3.quant.int8 import fastest_kernel
from cosmos3.quant.kernels.dispatch import kernel_report
from cosmos3.request.schema import Request
from cosmos3.runtime.placement import Placement

PACKAGES = ("cosmos3", "torch", "triton", "diffusers", "transformers", "cosmos-guardrail")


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

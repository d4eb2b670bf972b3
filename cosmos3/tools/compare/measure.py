"""What each row costs in quality and buys in time, and which one to pick."""

import base64
import io
import statistics
from collections.abc import Sequence
from typing import Any

from tqdm.auto import tqdm

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.media.write import Clip, encode
from cosmos3.runtime.model import Model
from cosmos3.tools.compare.rows import REFERENCE, Setting
from cosmos3.tools.experiment import Experiment, Trial, make_room, run_trial
from cosmos3.tools.metrics import MAX_PSNR, Estimate, flicker, is_faster, psnr, relative_l2, ssim
from cosmos3.tools.sensitivity import has_native_matmul, step_errors

FORMAT_VERSION = 1
FIGURES = ("psnr", "ssim", "flicker", "action_error", "seconds", "clip_seconds", "passes")
MIN_SAMPLES = 5  # To pick a row.

Figures = dict[str, Any]


def compare(experiment: Experiment, rows: Sequence[Setting], floor: float) -> tuple[Figures, list[dict[str, str]]]:
    """Return the figures, and for each sample a data URL of each row's clip. The first row is the reference.

    Each sample runs under every row in turn, so that a machine whose speed drifts slows them alike.
    """
    checkpoints = {row.checkpoint.weights_key: row.checkpoint for row in rows}
    models = {key: Model(checkpoint, experiment.placement) for key, checkpoint in checkpoints.items()}
    by_model = [(model, row) for key, model in models.items() for row in rows if row.checkpoint.weights_key == key]
    samples, clips, last = [], [], None
    for index, request in enumerate(tqdm(experiment.requests, "comparing", unit="sample", disable=None)):
        runs, urls = dict.fromkeys(row.name for row in rows), {}
        for model, row in by_model:
            trial = run_trial(model, row.requests[index], idle=last)
            last = model
            if row.name == REFERENCE:
                base = trial
            runs[row.name] = _run_figures(trial, base)
            urls[row.name] = _data_url(trial, request.fps)
        sample = {name: getattr(request, name) for name in ("name", "prompt", "seed", "mode", "fps")}
        sample |= {"num_frames": len(base.frames), "reference_seconds": base.seconds}
        samples.append(sample | {REFERENCE: runs.pop(REFERENCE), "policies": runs})
        clips.append(urls)
    native_steps = {}
    for model in models.values():
        if has_native_matmul(model.checkpoint, model.device):
            make_room(model, last)
            last = model
            request = experiment.requests_under(checkpoint=model.checkpoint)[0]
            native_steps[describe(model.checkpoint)] = step_errors(model, request)
    summary = {row.name: _summary(samples, row) for row in rows}
    reference = describe(experiment.reference)
    if experiment.reference.quantization.is_dense:
        reference += " (dense)"
    else:
        reference = f"{'the same weights' if len(models) == 1 else reference} at A16 in every step"
    return {
        "format_version": FORMAT_VERSION,
        "model": experiment.checkpoint.source.name,
        "reference": reference,
        "device": str(experiment.placement.device),
        "dtype": experiment.placement.dtype_name,
        "verdict": judge(samples, summary, floor),
        "reference_summary": summary.pop(REFERENCE),
        "summary": summary,
        "native_steps": native_steps,
        "samples": samples,
    }, clips


def judge(samples: Sequence[Figures], summary: dict[str, Figures], floor: float) -> Figures:
    """Of the rows that hold `floor`, the closest to the reference among those that are as fast as the fastest."""
    verdict: Figures = {"min_psnr": floor, "pick": None, "notes": [], "beaten_by": {}}
    if any(sample["mode"] == "inverse_dynamics" for sample in samples):
        text = "No pick: inverse dynamics makes no frames, so PSNR cannot judge it. Go by the action error."
        return verdict | {"text": text}
    if len(samples) < MIN_SAMPLES:
        text = f"Too few samples to pick: {len(samples)}, where it takes {MIN_SAMPLES}."
        more = f"PSNR can vary by several dB between clips. Give more with -i, or add --set num_outputs={MIN_SAMPLES}."
        return verdict | {"text": text, "notes": [more]}

    times = {name: [run["clip_seconds"] for run in _runs_of(samples, name)] for name in summary}
    psnrs = {name: Estimate(run.get("psnr", MAX_PSNR) for run in _runs_of(samples, name)) for name in summary}
    speedups = {name: row["speedup"] for name, row in summary.items()}
    fastest_first = sorted(summary, key=speedups.__getitem__, reverse=True)
    holding = [name for name in fastest_first if psnrs[name].holds(floor)]
    as_fast = [name for name in summary if name in holding and not is_faster(times[holding[0]], times[name])]
    pick = max(as_fast, key=lambda name: psnrs[name].mean)
    for name in fastest_first:
        if speedups[name] > speedups[pick]:
            fate = "too near the floor for so few samples to tell" if psnrs[name].mean >= floor else "below the floor"
            reason = "lead is within the noise" if name in holding else f"mean of {psnrs[name].mean:.1f} dB is {fate}"
            verdict["notes"].append(f"{name} ran {speedups[name]:.2f}x as fast as the reference, but its {reason}.")
        for other in fastest_first:
            if is_faster(times[other], times[name]) and psnrs[other].exceeds(psnrs[name]):
                verdict["beaten_by"].setdefault(name, other)
    text = f"Keep the reference: nothing here is clearly faster and holds a mean of {floor:g} dB."
    if pick != REFERENCE:
        text = (
            f"Pick {pick}: {speedups[pick]:.2f}x as fast as the reference, "
            f"at {psnrs[pick].mean:.1f} dB on average and {psnrs[pick].lowest:.1f} dB on its worst clip."
        )
    return verdict | {"pick": pick, "text": text}


def describe(checkpoint: Checkpoint) -> str:
    name = "@".join(filter(None, (checkpoint.source.name, checkpoint.source.revision)))
    return f"{name} in {checkpoint.quantization.at_load}" if checkpoint.quantization.at_load else name


def _runs_of(samples: Sequence[Figures], name: str) -> list[Figures]:
    return [sample[REFERENCE] if name == REFERENCE else sample["policies"][name] for sample in samples]


def _run_figures(trial: Trial, base: Trial) -> Figures:
    work = {name: getattr(trial, name) for name in ("seconds", "clip_seconds", "passes")}
    work["precision_trace"] = trial.trace
    if trial is base:
        return work
    action_error = None
    if trial.action is not None and base.action is not None:
        action_error = float((trial.action - base.action).square().mean())
    same_steps = len(trial.steps) == len(base.steps)  # Otherwise they lie at other noise levels.
    return work | {
        "psnr": psnr(trial.frames, base.frames),
        "ssim": ssim(trial.frames, base.frames),
        "flicker": flicker(trial.frames, base.frames),
        "action_error": action_error,
        "error_by_step": list(map(relative_l2, trial.steps, base.steps)) if same_steps else [],
    }


def _summary(samples: Sequence[Figures], row: Setting) -> Figures:
    runs = _runs_of(samples, row.name)
    summary: Figures = {"model": describe(row.checkpoint), "flags": row.flags, "is_default": row.is_default}
    for name in FIGURES:
        summary[name] = None
        if values := [run[name] for run in runs if run.get(name) is not None]:
            estimate = Estimate(values)
            summary[name] = {"mean": estimate.mean, "error": estimate.error, "std": statistics.pstdev(values)}
    reference_seconds = statistics.fmean(run["clip_seconds"] for run in _runs_of(samples, REFERENCE))
    summary["speedup"] = reference_seconds / summary["clip_seconds"]["mean"]
    if row.name != REFERENCE:
        worst = min(range(len(runs)), key=lambda index: runs[index]["psnr"])
        summary["worst"] = {"sample": samples[worst]["name"], "psnr": runs[worst]["psnr"]}
        curves = [run["error_by_step"] for run in runs if len(run["error_by_step"]) == len(runs[0]["error_by_step"])]
        summary["error_by_step"] = [statistics.fmean(step) for step in zip(*curves, strict=True)]
    return summary


def _data_url(trial: Trial, fps: float) -> str:
    suffix, media_type = (".png", "image/png") if len(trial.frames) == 1 else (".mp4", "video/mp4")
    file = io.BytesIO()
    encode(Clip([trial.frames], fps, video_quality=9), file, suffix)
    return f"data:{media_type};base64,{base64.b64encode(file.getvalue()).decode()}"

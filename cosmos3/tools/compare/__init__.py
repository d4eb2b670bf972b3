"""`cosmos3 compare`: what each row costs in quality and buys in time, and which one to pick."""

import statistics
from collections.abc import Collection, Hashable, Sequence
from itertools import chain

from tqdm.auto import tqdm

from cosmos3.tools.compare.report import Figures, data_url
from cosmos3.tools.compare.rows import REFERENCE, Setting, describe
from cosmos3.tools.experiment import Experiment, Models, Trial
from cosmos3.tools.metrics import MAX_PSNR, Estimate, flicker, is_faster, psnr, relative_l2, ssim
from cosmos3.tools.sensitivity import has_native_matmul, step_errors

FORMAT_VERSION = 1
FIGURES = ("psnr", "ssim", "flicker", "action_error", "seconds", "clip_seconds", "passes")
MIN_SAMPLES = 5  # To pick a row.


def compare(experiment: Experiment, rows: Sequence[Setting], floor: float) -> tuple[Figures, list[dict[str, str]]]:
    """Return the figures, and for each sample a data URL of each row's clip. The first row is the reference.

    Each sample runs under every row in turn, so that a machine whose speed drifts slows them alike.
    """
    by_weights: dict[Hashable, list[Setting]] = {}  # Changing models reloads weights.
    for row in rows:
        by_weights.setdefault(row.checkpoint.weights_key, []).append(row)
    checkpoints = [own[0].checkpoint for own in by_weights.values()]
    models = Models(checkpoints, experiment.placement)
    runs: dict[str, list[Figures]] = {row.name: [] for row in rows}
    samples, clips = [], []
    for index, request in enumerate(tqdm(experiment.requests, "comparing", unit="sample", disable=None)):
        urls = {}
        for row in chain(*by_weights.values()):
            trial = models.run(row.checkpoint, row.requests[index])
            if row.name == REFERENCE:
                base = trial
            runs[row.name].append(_run_figures(trial, base))
            urls[row.name] = data_url(trial.frames, request.fps)
        policies = {name: own[index] for name, own in runs.items()}
        sample = {name: getattr(request, name) for name in ("name", "prompt", "seed", "mode", "fps")}
        sample |= {"num_frames": len(base.frames), "reference_seconds": base.seconds}
        samples.append(sample | {REFERENCE: policies.pop(REFERENCE), "policies": policies})
        clips.append(urls)
    native_steps = {}
    for checkpoint in checkpoints:
        if has_native_matmul(checkpoint, experiment.placement.device):
            request = experiment.requests_under(checkpoint=checkpoint)[0]
            native_steps[describe(checkpoint)] = step_errors(models.on_device(checkpoint), request)
    summary = {row.name: _summary(row, runs) for row in rows}
    reference = describe(experiment.reference)
    if experiment.reference.quantization.is_dense:
        reference += " (dense)"
    else:
        reference = f"{'the same weights' if len(checkpoints) == 1 else reference} at A16 in every step"
    return {
        "format_version": FORMAT_VERSION,
        "model": experiment.checkpoint.source.name,
        "reference": reference,
        "device": str(experiment.placement.device),
        "dtype": experiment.placement.dtype_name,
        "verdict": judge(runs, floor, {request.mode for request in experiment.requests}),
        "reference_summary": summary.pop(REFERENCE),
        "summary": summary,
        "native_steps": native_steps,
        "samples": samples,
    }, clips


def judge(runs: dict[str, list[Figures]], floor: float, modes: Collection[str]) -> Figures:
    """Of the rows that hold `floor`, the closest to the reference among those that are as fast as the fastest."""
    verdict: Figures = {"min_psnr": floor, "pick": None, "notes": [], "beaten_by": {}}
    if "inverse_dynamics" in modes:
        text = "No pick: inverse dynamics makes no frames, so PSNR cannot judge it. Go by the action error."
        return verdict | {"text": text}
    if len(runs[REFERENCE]) < MIN_SAMPLES:
        text = f"Too few samples to pick: {len(runs[REFERENCE])}, where it takes {MIN_SAMPLES}."
        more = f"PSNR can vary by several dB between clips. Give more with -i, or add --set num_outputs={MIN_SAMPLES}."
        return verdict | {"text": text, "notes": [more]}

    times = {name: [run["clip_seconds"] for run in own] for name, own in runs.items()}
    psnrs = {name: Estimate(run.get("psnr", MAX_PSNR) for run in own) for name, own in runs.items()}
    speedups = {name: _speedup(runs, name) for name in runs}
    fastest_first = sorted(runs, key=speedups.__getitem__, reverse=True)
    holding = [name for name in fastest_first if psnrs[name].holds(floor)]
    as_fast = [name for name in runs if name in holding and not is_faster(times[holding[0]], times[name])]
    pick = max(as_fast, key=lambda name: psnrs[name].mean)
    for name in fastest_first:
        if speedups[name] > speedups[pick]:
            fate = psnrs[name].shortfall(floor)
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


def _speedup(runs: dict[str, list[Figures]], name: str) -> float:
    return sum(run["clip_seconds"] for run in runs[REFERENCE]) / sum(run["clip_seconds"] for run in runs[name])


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


def _summary(row: Setting, all_runs: dict[str, list[Figures]]) -> Figures:
    runs = all_runs[row.name]
    summary: Figures = {"model": describe(row.checkpoint), "flags": row.flags, "is_default": row.is_default}
    for name in FIGURES:
        summary[name] = None
        if values := [run[name] for run in runs if run.get(name) is not None]:
            estimate = Estimate(values)
            summary[name] = {"mean": estimate.mean, "error": estimate.error, "std": statistics.pstdev(values)}
    summary["speedup"] = _speedup(all_runs, row.name)
    if row.name != REFERENCE:
        worst = min(range(len(runs)), key=lambda index: runs[index]["psnr"])
        summary["worst"] = {"sample": row.requests[worst].name, "psnr": runs[worst]["psnr"]}
        curves = [run["error_by_step"] for run in runs if len(run["error_by_step"]) == len(runs[0]["error_by_step"])]
        summary["error_by_step"] = [statistics.fmean(step) for step in zip(*curves, strict=True)]
    return summary

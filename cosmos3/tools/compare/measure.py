"""What each candidate costs in quality, and buys in time."""

import base64
import io
import statistics
from collections.abc import Sequence
from typing import Any

from tqdm.auto import tqdm

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.media.write import Clip, encode
from cosmos3.request.schema import Request
from cosmos3.runtime.model import Model
from cosmos3.runtime.placement import Placement
from cosmos3.tools import metrics
from cosmos3.tools.compare.candidates import Candidate
from cosmos3.tools.trials import Trial, exact, run_trial

FORMAT_VERSION = 1
FIGURES = ("psnr", "ssim", "flicker", "action_error", "seconds", "clip_seconds", "passes")
REFERENCE = "reference"  # The name of its row.


def compare(
    reference: Checkpoint, samples: Sequence[Request], candidates: Sequence[Candidate], placement: Placement
) -> tuple[dict[str, Any], list[dict[str, str]]]:
    """Return the figures, and for each sample a data URL of each run's clip.

    Each sample runs under every candidate in turn, so that a machine whose speed drifts slows them alike.
    """
    checkpoints = {each.source.root: each for each in (reference, *(each.checkpoint for each in candidates))}
    models = {root: Model(checkpoint, placement) for root, checkpoint in checkpoints.items()}
    by_model = sorted(candidates, key=lambda candidate: list(models).index(candidate.checkpoint.source.root))
    last = base_model = models[reference.source.root]
    rows: list[dict[str, Any]] = []
    clips = []
    for index, request in enumerate(tqdm(samples, "comparing", unit="sample", disable=None)):
        base, last = run_trial(base_model, exact(base_model, request), idle=last), base_model
        runs, urls = dict.fromkeys(each.name for each in candidates), {REFERENCE: _data_url(base, request)}
        for candidate in by_model:
            model = models[candidate.checkpoint.source.root]
            trial, last = run_trial(model, candidate.requests[index], idle=last), model
            runs[candidate.name], urls[candidate.name] = _figures(trial, base), _data_url(trial, request)
        about = {name: getattr(request, name) for name in ("name", "prompt", "seed", "mode", "fps")}
        about |= {"num_frames": len(base.frames), "reference_seconds": base.seconds}
        rows.append(about | {REFERENCE: _work(base), "policies": runs})
        clips.append(urls)
    summary = {
        each.name: {"model": describe(each.checkpoint), "flags": each.flags} | _summary(rows, each.name)
        for each in candidates
    }
    name, is_dense = describe(reference), reference.quantization.policy is None
    weights = "the same weights" if len(models) == 1 else name
    return {
        "format_version": FORMAT_VERSION,
        "reference": f"{name} (dense)" if is_dense else f"{weights} at A16 in every step",
        "device": str(placement.device),
        "dtype": placement.dtype_name,
        "reference_summary": _spreads([row[REFERENCE] for row in rows]) | {"speedup": 1.0},
        "summary": summary,
        "samples": rows,
    }, clips


def describe(checkpoint: Checkpoint) -> str:
    return "@".join(filter(None, (checkpoint.source.name, checkpoint.source.revision)))


def runs_of(samples: Sequence[dict[str, Any]], name: str) -> list[dict[str, Any]]:
    return [sample[REFERENCE] if name == REFERENCE else sample["policies"][name] for sample in samples]


def _work(trial: Trial) -> dict[str, Any]:
    times = {"seconds": trial.seconds, "clip_seconds": trial.clip_seconds}
    return times | {"passes": trial.passes, "precision_trace": trial.trace}


def _figures(trial: Trial, base: Trial) -> dict[str, Any]:
    action_error = None
    if trial.action is not None and base.action is not None:
        action_error = float((trial.action - base.action).square().mean())
    same_steps = len(trial.steps) == len(base.steps)  # Otherwise they lie at other noise levels.
    return _work(trial) | {
        "psnr": metrics.psnr(trial.frames, base.frames),
        "ssim": metrics.ssim(trial.frames, base.frames),
        "flicker": metrics.flicker(trial.frames, base.frames),
        "action_error": action_error,
        "error_by_step": list(map(metrics.relative_l2, trial.steps, base.steps)) if same_steps else [],
    }


def _spreads(runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    def spread(values: list[float]) -> dict[str, float] | None:
        return {"mean": statistics.fmean(values), "std": statistics.pstdev(values)} if values else None

    return {name: spread([run[name] for run in runs if run.get(name) is not None]) for name in FIGURES}


def _summary(samples: Sequence[dict[str, Any]], name: str) -> dict[str, Any]:
    runs = runs_of(samples, name)
    curves = [run["error_by_step"] for run in runs if len(run["error_by_step"]) == len(runs[0]["error_by_step"])]
    worst = min(samples, key=lambda sample: sample["policies"][name]["psnr"])
    theirs, own = (sum(run["clip_seconds"] for run in each) for each in (runs_of(samples, REFERENCE), runs))
    return _spreads(runs) | {
        "speedup": theirs / own,
        "worst": {"sample": worst["name"], "psnr": worst["policies"][name]["psnr"]},
        "error_by_step": [statistics.fmean(step) for step in zip(*curves, strict=True)],
    }


def _data_url(trial: Trial, request: Request) -> str:
    suffix, media_type = (".png", "image/png") if len(trial.frames) == 1 else (".mp4", "video/mp4")
    encode(Clip([trial.frames], request.fps, video_quality=9), file := io.BytesIO(), suffix)
    return f"data:{media_type};base64,{base64.b64encode(file.getvalue()).decode()}"

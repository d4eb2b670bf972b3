"""What each policy costs in quality, and buys in time."""

import base64
import io
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from cosmos3.errors import InputError
from cosmos3.media.write import Clip, encode
from cosmos3.quant.policy import POLICY_KEY
from cosmos3.request.files import read_config
from cosmos3.request.schema import SPEEDUP_FIELDS, Request
from cosmos3.request.sources import ConfigSource, parse_source, stack
from cosmos3.runtime.model import Model
from cosmos3.tools import metrics
from cosmos3.tools.trials import ALL_A16, Trial, exact, run_trial

FORMAT_VERSION = 1
FIGURES = ("psnr", "ssim", "flicker", "action_error", "seconds")
POLICY_FIELDS = {"policy", *SPEEDUP_FIELDS}
NAMED_POLICIES: dict[str, dict[str, Any]] = {
    "checkpoint": {},
    "native": {POLICY_KEY: {"enabled": False}},
    "a16": {POLICY_KEY: vars(ALL_A16)},
    "attention8": {"attention_8bit": True},
    "sparse": {"sparse_attention": True},
}
SKIP_RULES = {"budget": "pass_budget", "sea": "sea_cache", "cache": "step_cache"}
SPEC_HELP = (
    "checkpoint, native, a16, FIRST/LAST or a config file, "
    "then +budget=SHARE, +sea=THRESHOLD, +cache=THRESHOLD, +sparse or +attention8 if wanted"
)


def parse_policy(spec: str) -> ConfigSource:
    source, parts = f"--policy {spec}", [spec] if Path(spec).is_file() else spec.split("+")
    configs = []
    for part in parts:
        fields: dict[str, Any]
        if steps := re.fullmatch(r"(\d+)/(\d+)", part):
            fields = {POLICY_KEY: {"first_steps": int(steps[1]), "last_steps": int(steps[2])}}
        elif rule := re.fullmatch(rf"({'|'.join(SKIP_RULES)})=(.*)", part):
            fields = {SKIP_RULES[rule[1]]: rule[2]}
        elif part in NAMED_POLICIES:
            fields = NAMED_POLICIES[part]
        elif Path(part).is_file():
            configs.append(read_config(Path(part)))
            continue
        else:
            raise InputError(f"{source}: {part!r} is no policy and no file. Use {SPEC_HELP}.")
        configs.append(parse_source(fields, source))
    config = stack(configs, source)
    if others := sorted(config.fields.keys() - POLICY_FIELDS):
        raise config.error(others[0], "would differ between the runs compared. Give it with --config or --set.")
    return config


def compare(
    model: Model, reference: Model, samples: Sequence[Request], policies: Mapping[str, Sequence[Request]]
) -> tuple[dict[str, Any], list[dict[str, str]]]:
    """Return the figures, and for each sample a data URL of each run's clip. `policies` holds each one's samples."""
    rows: list[dict[str, Any]] = []
    clips = []
    for index, request in enumerate(tqdm(samples, "comparing", unit="sample", disable=None)):
        base = run_trial(reference, exact(reference, request), idle=model)
        figures, urls = {}, {"reference": _data_url(base, request)}
        for name, requests in policies.items():
            trial = run_trial(model, requests[index], idle=reference)
            figures[name], urls[name] = _figures(trial, base), _data_url(trial, request)
        about = {"name": request.name, "prompt": request.prompt, "seed": request.seed}
        rows.append(about | {"reference_seconds": base.seconds, "policies": figures})
        clips.append(urls)
    dense = reference.checkpoint.quantization.policy is None
    return {
        "format_version": FORMAT_VERSION,
        "model": model.checkpoint.source.name,
        "reference": f"{reference.checkpoint.source.name} (dense)"
        if dense
        else "the same weights at A16 in every step",
        "device": str(model.device),
        "dtype": model.placement.dtype_name,
        "summary": {name: _summary([row["policies"][name] for row in rows]) for name in policies},
        "samples": rows,
    }, clips


def _figures(trial: Trial, base: Trial) -> dict[str, Any]:
    action_error = None
    if trial.action is not None and base.action is not None:
        action_error = float((trial.action - base.action).square().mean())
    return {
        "psnr": metrics.psnr(trial.frames, base.frames),
        "ssim": metrics.ssim(trial.frames, base.frames),
        "flicker": metrics.flicker(trial.frames, base.frames),
        "action_error": action_error,
        "seconds": trial.seconds,
        "error_by_step": list(map(metrics.relative_l2, trial.steps, base.steps)),
        "precision_trace": trial.trace,
    }


def _summary(runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    def spread(values: list[float]) -> dict[str, float] | None:
        return {"mean": statistics.fmean(values), "std": statistics.pstdev(values)} if values else None

    summary = {name: spread([run[name] for run in runs if run[name] is not None]) for name in FIGURES}
    curves = [run["error_by_step"] for run in runs if len(run["error_by_step"]) == len(runs[0]["error_by_step"])]
    return summary | {"error_by_step": [statistics.fmean(step) for step in zip(*curves, strict=True)]}


def _data_url(trial: Trial, request: Request) -> str:
    suffix, media_type = (".png", "image/png") if len(trial.frames) == 1 else (".mp4", "video/mp4")
    encode(Clip([trial.frames], request.fps, video_quality=9), file := io.BytesIO(), suffix)
    return f"data:{media_type};base64,{base64.b64encode(file.getvalue()).decode()}"

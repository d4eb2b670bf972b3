"""The rows of a comparison. `--policy` names each by its parts, joined by plus signs: `3/3+budget=0.4`."""

import json
import os.path
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cosmos3.batch.samples import for_each
from cosmos3.checkpoint.config import Checkpoint, open_checkpoint
from cosmos3.checkpoint.source import locate
from cosmos3.errors import InputError, warn
from cosmos3.pipelines.skipping import planned_passes
from cosmos3.quant.policy import ALL_NATIVE, POLICY_KEY, Cosmos3MixedPrecisionConfig
from cosmos3.quant.tuned import write_policy
from cosmos3.request.files import read_config
from cosmos3.request.schema import NO_SPEEDUPS, SPEEDUP_FIELDS, Request
from cosmos3.request.sources import ConfigSource, parse_source, stack
from cosmos3.tools.experiment import ALL_A16, Experiment, exact

REFERENCE = "reference"  # The name of the first row.
NAMED: dict[str, dict[str, Any]] = {
    "checkpoint": {},
    "native": write_policy(ALL_NATIVE),
    "a16": write_policy(ALL_A16),
    "paired": {"guidance_rounding": "paired"},
    "separate": {"guidance_rounding": "separate"},
    "attention8": {"attention_8bit": True},
    "sparse": {"sparse_attention": True},
}
VALUED = {"steps": "num_inference_steps", "budget": "pass_budget", "sea": "sea_cache"}
MODEL = "model="
DEFAULT_BUDGETS = (0.6, 0.4)
MAY_DIFFER = {"policy", "guidance_rounding", "num_inference_steps", *SPEEDUP_FIELDS}
SHAPE_FIELDS = {"mode", "num_frames", "height", "width"}


@dataclass(frozen=True)
class Setting:
    name: str
    checkpoint: Checkpoint
    requests: list[Request]  # One for each sample.
    flags: str  # Those that make `cosmos3 generate` run it.
    is_default: bool  # Whether it runs it without them.


def plan_rows(experiment: Experiment, specs: Sequence[str]) -> list[Setting]:
    """The reference, and a row for each spec. All are checked before any weights load."""
    rows = for_each(dict.fromkeys(specs or _default_specs(experiment)), lambda spec: _parse_row(experiment, spec))
    reference = experiment.reference.source
    is_one_model = all(row.checkpoint.source.root == reference.root for row in rows)
    if not experiment.reference.quantization.is_dense and not is_one_model:
        warn(
            f"The reference is {reference.name} at A16, which favours its own weights over the other "
            "checkpoints'. Name the dense one with --reference."
        )
    return [_reference_row(experiment), *rows]


def describe(checkpoint: Checkpoint) -> str:
    name = "@".join(filter(None, (checkpoint.source.name, checkpoint.source.revision)))
    return f"{name} in {checkpoint.quantization.at_load}" if checkpoint.quantization.at_load else name


def _default_specs(experiment: Experiment) -> list[str]:
    """A quantized model's usual policies. For a dense one, pass budgets, each beside as few plain steps."""
    checkpoint, requests = experiment.checkpoint, experiment.requests
    specs = []
    if checkpoint.quantization.policy is not None:
        specs = ["native", "3/3"]
        if requests[0].policy not in (ALL_NATIVE, Cosmos3MixedPrecisionConfig(3, 3)):
            specs.append("checkpoint")
        if experiment.reference is not checkpoint:
            specs.append("a16")
    elif not any(request.speedups for request in requests):
        steps = min(request.num_inference_steps for request in requests)
        for budget in DEFAULT_BUDGETS:
            if all(_can_skip(checkpoint, request, budget) for request in requests):
                specs.append(f"budget={budget}")
            if int(budget * steps) and not checkpoint.profile.fixed_sigmas:
                specs.append(f"steps={int(budget * steps)}")
    return specs or ["checkpoint"]


def _can_skip(checkpoint: Checkpoint, request: Request, budget: float) -> bool:
    try:
        return 0 in planned_passes(checkpoint, request.with_fields(pass_budget=budget))
    except InputError:  # The steps that are never skipped already take more.
        return False


def _reference_row(experiment: Experiment) -> Setting:
    checkpoint = experiment.reference
    fields = {name: NO_SPEEDUPS[name] for request in experiment.requests for name in request.speedups}
    if checkpoint.quantization.policy is not None:
        fields["policy"] = ALL_A16
    flags = [] if checkpoint is experiment.checkpoint else ["--model", checkpoint.source.name]
    requests = [exact(checkpoint, request) for request in experiment.requests]
    return _row(experiment, REFERENCE, checkpoint, requests, flags + _flags(fields))


def _parse_row(experiment: Experiment, spec: str) -> Setting:
    source = f"--policy {spec}"
    parts = list(_parts(spec))
    models = [part.removeprefix(MODEL) for part in parts if part.startswith(MODEL)]
    settings = [part for part in parts if not part.startswith(MODEL)]
    if len(models) > 1 or "" in models:
        raise InputError(f"{source}: give one checkpoint after {MODEL}, and each other one in a policy of its own.")
    config = stack([_parse_part(part, source) for part in settings], source)
    checkpoint, flags = _other_checkpoint(experiment, models[0], source) if models else (experiment.checkpoint, [])
    requests = experiment.requests_under(config, checkpoint=checkpoint)
    if changed := _differences(requests, experiment.requests_under(checkpoint=checkpoint)):
        problem = f"{changed[0]} would differ between the runs compared"
        raise InputError(f"{source}: {problem}. Give it with --config or --set.")
    is_file = len(settings) == 1 and config.sources and source not in config.sources.values()
    flags += ["--config", *settings] if is_file else _flags(config.fields)
    return _row(experiment, spec, checkpoint, requests, flags)


def _row(
    experiment: Experiment, name: str, checkpoint: Checkpoint, requests: list[Request], flags: list[str]
) -> Setting:
    records = experiment.dry_run(checkpoint, requests, name if name == REFERENCE else f"--policy {name}")
    return Setting(name, checkpoint, requests, shlex.join(flags), is_default=records == experiment.records)


def _parts(spec: str) -> Iterator[str]:
    """A plus sign within the name of a file or folder that exists joins nothing."""
    pieces = spec.split("+")
    while pieces:
        names = ("+".join(pieces[:count]) for count in range(len(pieces), 1, -1))
        part = next((name for name in names if os.path.exists(name.removeprefix(MODEL))), pieces[0])  # noqa: PTH110
        del pieces[: part.count("+") + 1]
        yield part


def _parse_part(part: str, source: str) -> ConfigSource:
    if steps := re.fullmatch(r"(\d{1,9})/(\d{1,9})", part):
        return parse_source({POLICY_KEY: {"first_steps": int(steps[1]), "last_steps": int(steps[2])}}, source)
    if valued := re.fullmatch(rf"({'|'.join(VALUED)})=(.*)", part):
        return parse_source({VALUED[valued[1]]: valued[2]}, source)
    if part in NAMED:
        return parse_source(NAMED[part], source)
    if os.path.isfile(part):  # noqa: PTH113  (pathlib's raises if the name is too long)
        return read_config(Path(part))
    if os.path.isdir(part):  # noqa: PTH112
        raise InputError(f"{source}: {part!r} is a folder. For a checkpoint, write {MODEL}{part}.")
    raise InputError(
        f"{source}: {part!r} is no policy and no file. Use {', '.join(NAMED)}, FIRST/LAST, a config file, steps=N, "
        "budget=SHARE, sea=THRESHOLD or model=CHECKPOINT, and join several with +."
    )


def _other_checkpoint(experiment: Experiment, name: str, source: str) -> tuple[Checkpoint, list[str]]:
    """And its flags. Its stored defaults may make other requests of the same samples."""
    revision = None
    if "@" in name and not os.path.isdir(name):  # noqa: PTH112
        name, revision = name.rsplit("@", 1)
    checkpoint = open_checkpoint(locate(name, revision))
    experiment.check_architecture(checkpoint, source)
    changed = _differences(experiment.requests_under(checkpoint=checkpoint), experiment.requests)
    problem = f"{source}: its defaults differ from those of {experiment.checkpoint.source.name} in {', '.join(changed)}"
    if SHAPE_FIELDS.intersection(changed):
        raise InputError(f"{problem}. Give every run the same with --set.")
    if changed:
        warn(f"{problem}, which lowers its PSNR. Give every run the same with --set.")
    return checkpoint, ["--model", name, *(["--revision", revision] if revision else [])]


def _differences(requests: Sequence[Request], others: Sequence[Request]) -> list[str]:
    if len(requests) != len(others):
        return ["num_outputs"]
    pairs = list(zip(requests, others, strict=True))
    names = Request.model_fields.keys() - MAY_DIFFER
    return sorted(name for name in names if any(getattr(a, name) != getattr(b, name) for a, b in pairs))


def _flags(fields: dict[str, Any]) -> list[str]:
    flags = []
    for name, value in fields.items():
        if name == "policy":
            flags += ["--additional-config", json.dumps(write_policy(value))]
        elif name in VALUED.values():
            flags += [f"--{name.replace('_', '-')}", str(value)]
        else:
            flags += ["--set", f"{name}={value if isinstance(value, str) else json.dumps(value, default=str)}"]
    return flags

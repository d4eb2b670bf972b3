"""What `--policy` names: a precision policy, speed-ups, a step count and a checkpoint, joined by plus signs."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.errors import InputError
from cosmos3.pipelines.skipping import planned_passes
from cosmos3.quant.policy import POLICY_KEY
from cosmos3.quant.tuned import write_policy
from cosmos3.request.files import read_config
from cosmos3.request.schema import Request
from cosmos3.request.sources import ConfigSource, parse_source, stack
from cosmos3.tools.trials import ALL_A16

NAMED_POLICIES: dict[str, dict[str, Any]] = {
    "checkpoint": {},
    "native": {POLICY_KEY: {"enabled": False}},
    "a16": {POLICY_KEY: vars(ALL_A16)},
    "attention8": {"attention_8bit": True},
    "sparse": {"sparse_attention": True},
}
VALUED = {"steps": "num_inference_steps", "budget": "pass_budget", "sea": "sea_cache"}
MODEL = "model="
DEFAULT_SHARES = (0.6, 0.4)  # Of the passes, on a dense model.
SPEC_HELP = (
    "checkpoint, native, a16, FIRST/LAST, a config file, steps=N, budget=SHARE, sea=THRESHOLD, "
    "sparse, attention8 or model=CHECKPOINT, and join several with +"
)


@dataclass(frozen=True)
class Spec:
    config: ConfigSource
    model: str | None  # None: the one of --model.
    revision: str | None
    flags: str  # Those that give `cosmos3 generate` the same settings.


def parse_spec(spec: str) -> Spec:
    source, parts = f"--policy {spec}", list(_parts(spec))
    models = [part.removeprefix(MODEL) for part in parts if part.startswith(MODEL)]
    if len(models) > 1 or "" in models:
        raise InputError(f"{source}: give one checkpoint after {MODEL}, and each other one in a policy of its own.")
    settings = [part for part in parts if not part.startswith(MODEL)]
    config = stack([_config(part, source) for part in settings], source)
    model, revision = next(iter(models), None), None
    if model is not None and "@" in model and not os.path.isdir(model):  # noqa: PTH112  (pathlib's raises if too long)
        model, revision = model.rsplit("@", 1)
    flags = [*(["--model", model] if model else []), *(["--revision", revision] if revision else [])]
    is_file = len(settings) == 1 and config.sources and source not in config.sources.values()
    return Spec(config, model, revision, shlex.join(flags + (["--config", *settings] if is_file else _flags(config))))


def parse_policy(spec: str) -> ConfigSource:
    return parse_spec(spec).config


def default_specs(checkpoint: Checkpoint, requests: Sequence[Request], has_reference: bool) -> list[str]:
    """A quantized model's usual policies. For a dense one, pass budgets, each beside as few plain steps."""
    if checkpoint.quantization.policy is not None:
        return ["native", "3/3", *(["a16"] if has_reference else [])]
    if any(request.speedups for request in requests):
        return ["checkpoint"]
    specs, steps = [], min(request.num_inference_steps for request in requests)
    for share in DEFAULT_SHARES:
        if all(_can_skip(checkpoint, request, share) for request in requests):
            specs.append(f"budget={share}")
        if int(share * steps) and not checkpoint.profile.fixed_sigmas:
            specs.append(f"steps={int(share * steps)}")
    return specs or ["checkpoint"]


def _can_skip(checkpoint: Checkpoint, request: Request, share: float) -> bool:
    try:
        return 0 in planned_passes(checkpoint, request.model_copy(update={"pass_budget": share}))
    except InputError:  # The steps that are never skipped already take more.
        return False


def _parts(spec: str) -> Iterator[str]:
    """A plus sign within the name of a file or folder that exists joins nothing."""
    pieces = spec.split("+")
    while pieces:
        names = ("+".join(pieces[:count]) for count in range(len(pieces), 1, -1))
        part = next((name for name in names if os.path.exists(name.removeprefix(MODEL))), pieces[0])  # noqa: PTH110
        del pieces[: part.count("+") + 1]
        yield part


def _config(part: str, source: str) -> ConfigSource:
    if steps := re.fullmatch(r"(\d{1,9})/(\d{1,9})", part):
        return parse_source({POLICY_KEY: {"first_steps": int(steps[1]), "last_steps": int(steps[2])}}, source)
    if valued := re.fullmatch(rf"({'|'.join(VALUED)})=(.*)", part):
        return parse_source({VALUED[valued[1]]: valued[2]}, source)
    if part in NAMED_POLICIES:
        return parse_source(NAMED_POLICIES[part], source)
    if os.path.isfile(part):  # noqa: PTH113
        return read_config(Path(part))
    fix = f"For a checkpoint, write {MODEL}{part}" if os.path.isdir(part) else f"Use {SPEC_HELP}"  # noqa: PTH112
    raise InputError(f"{source}: {part!r} is no policy and no file. {fix}.")


def _flags(config: ConfigSource) -> list[str]:
    flags = []
    for name, value in config.fields.items():
        if name == "policy":
            flags += ["--additional-config", json.dumps(write_policy(value))]
        elif name in VALUED.values():
            flags += [f"--{name.replace('_', '-')}", str(value)]
        else:
            flags += ["--set", f"{name}={value if isinstance(value, str) else json.dumps(value, default=str)}"]
    return flags

"""A sample file holds the [fields](request-fields.md) of samples, and a config file holds fields for all of them.

Both are in the format of NVIDIA's cosmos-framework, whose own files work unchanged. A `.json`, `.yaml` or `.toml` file
holds one sample or one config, and a `.jsonl` file holds a sample on each line. `--set` gives one field, with a dotted
key and a YAML value, but takes prompts, names and paths as they are written.
"""

import glob
import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any

from cosmos3.errors import InputError, warn
from cosmos3.quant.policy import POLICY_KEY, PolicyChange
from cosmos3.quant.tuned import POLICY_KEYS, TunedPolicy
from cosmos3.request.documents import (
    MAX_VALUES,
    VERBATIM_KEYS,
    as_mapping,
    parse_json,
    parse_yaml,
    read_document,
    read_mapping,
    read_text,
)
from cosmos3.request.migrations import upgrade
from cosmos3.request.schema import SPEEDUP_FIELDS
from cosmos3.request.sources import FIELDS, FLAG_NAMES, PATH_FIELDS, RENAMED, ConfigSource, parse_source, stack
from cosmos3.request.tables import TABLE_SUFFIXES, table_rows
from cosmos3.request.text import split_reasoning

REPORT_KEYS = ("precision_trace", "pinned_share", "peak_bytes", "run")  # What a record adds to its request.
SAMPLE_SUFFIXES = (".json", ".jsonl", ".yaml", ".yml", ".toml", *TABLE_SUFFIXES)
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
VERBATIM_FIELDS = (*VERBATIM_KEYS, *PATH_FIELDS, "image", "video")
# They decide how far a speed-up moves a clip, so a plan carries those that it was tuned with.
SAMPLER_FIELDS = ("guidance_scale", "guidance_interval", "normalize_cfg", "sigma_grid", "flow_shift", "scheduler")
PLAN_FIELDS = ("num_inference_steps", *SAMPLER_FIELDS, *SPEEDUP_FIELDS, "policy")
# Of vLLM-Omni's deploy files.
DEPLOY_KEYS = ("stages", "base_config")
TOPOLOGY = ("pipeline", "async_chunk", "distributed_executor_backend", "stage_id", "model_class_name")  # Always one.
FLAGS = {"guardrails": "--guardrails or --no-guardrails", "dtype": "--dtype", "devices": "--device or --parallel"}


@dataclass(frozen=True)
class Sample:
    config: ConfigSource
    default_name: str
    file: Path | None = None
    run: dict[str, Any] | None = None  # If the file is a run record: what ran it.
    unset: frozenset[str] = frozenset()  # And the fields that it ran without.


def expand(pattern: str) -> list[Path]:
    if os.path.lexists(pattern) or not set(pattern) & set("*?["):
        return [Path(pattern)]
    if not (found := sorted(glob.glob(pattern, recursive=True))):  # noqa: PTH207  (pathlib's takes no absolute one)
        raise InputError(f"{pattern}: matches no file. Check the pattern.")
    return list(map(Path, found))


def sample_readers(path: Path) -> list[Callable[[], Sample]]:
    """A function for each sample of a file, so that one bad line does not hide the next."""
    if path.suffix.lower() not in SAMPLE_SUFFIXES:
        fix = f"Name the files in it, as in '{path}/*.json'" if path.is_dir() else "Rename it"
        fix = "Save the sheet as CSV UTF-8" if path.suffix.lower() in WORKBOOK_SUFFIXES else fix
        raise InputError(f"{path}: a sample file's name must end in one of {', '.join(SAMPLE_SUFFIXES)}. {fix}.")
    if path.suffix.lower() not in (".jsonl", *TABLE_SUFFIXES):
        return [lambda: parse_sample(read_document(path), str(path), path.stem, path)]

    def read(source: str, document: Callable[[], Any], index: int) -> Sample:
        return parse_sample(document(), source, f"{path.stem}_{index}", path)

    rows = table_rows(path) if path.suffix.lower() in TABLE_SUFFIXES else _json_lines(path)
    return [partial(read, source, document, index) for index, (source, document) in enumerate(rows)]


def read_config(path: Path) -> ConfigSource:
    if not (fields := read_mapping(path)):
        warn(f"{path}: is empty, so it changes nothing.")
    if fields.keys() & DEPLOY_KEYS:
        fields = deployed_fields(path)
    return parse_fields(upgrade(fields, str(path)), str(path), path.parent)


def parse_fields(fields: Mapping[str, Any], source: str, folder: Path = Path()) -> ConfigSource:
    """As `parse_source`, but the error lists every bad field, and the reasoner's own fields pass unchecked."""
    fields, reasoning = split_reasoning(_under_own_names(fields, source))
    try:
        return stack([parse_source(fields, source, folder), ConfigSource(source, reasoning)], source)
    except InputError as error:
        faults = [str(error)]
    for key, value in fields.items():
        try:
            parse_source({key: value}, source, folder)
        except InputError as error:
            faults.append(str(error))
    raise InputError("\n".join(dict.fromkeys(faults)))


def read_prompt(path: Path) -> str:
    """A prompt from a text file, or from a JSON file as one line of JSON."""
    prompt = json.dumps(read_document(path)) if path.suffix.lower() == ".json" else read_text(path).strip()
    return parse_source({"prompt": prompt}, str(path)).fields["prompt"]


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Turn `--set a.b=1` into `{"a": {"b": 1}}`. Values are YAML, but a text field's is taken as written."""
    fields: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        *parents, leaf = key.strip().split(".")
        if not equals or not leaf:
            raise InputError(f"--set {assignment}: write it as KEY=VALUE, such as num_frames=9.")
        target = fields
        for parent in parents:
            empty = PolicyChange() if parent == POLICY_KEY else {}
            target = as_mapping(target.setdefault(parent, empty), f"--set {parent}")
        target[leaf] = text if leaf in VERBATIM_FIELDS or leaf.endswith("_path") else parse_yaml(text, f"--set {key}")
    return fields


def _json_lines(path: Path) -> list[tuple[str, Callable[[], Any]]]:
    if (text := read_text(path)).count("\n") > MAX_VALUES:
        raise InputError(f"{path}: has more than {MAX_VALUES:,} lines. Split it.")
    lines = [(f"{path}, line {n}", line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines or lines[0][1].strip() in ("[", "{"):
        problem = "is one JSON value over many lines" if lines else "holds no sample"
        raise InputError(f"{path}: {problem}. Write one JSON object on each line.")
    return [(source, partial(parse_json, line, source)) for source, line in lines]


def parse_sample(document: Any, source: str, default_name: str, path: Path | None = None) -> Sample:
    """Its relative paths start at the folder of its file, if it has one."""
    if isinstance(document, list):
        raise InputError(
            f"{source}: holds a list, but a sample is one object. Write several as lines of a .jsonl file."
        )
    fields = upgrade(as_mapping(document, source), source)
    folder = Path() if path is None else path.parent
    if "run" not in fields:
        return Sample(parse_fields(fields, source, folder), default_name, path)
    run = as_mapping(fields["run"], f"{source}: run")
    fields = {key: value for key, value in fields.items() if key not in REPORT_KEYS}
    unset = frozenset(key for key, value in fields.items() if value is None)
    return Sample(parse_fields(fields, source, folder), default_name, path, run, unset)


def _under_own_names(fields: Mapping[str, Any], source: str) -> dict[str, Any]:
    renamed = {key: value for key, value in fields.items() if key not in FLAG_NAMES}
    for key, name in FLAG_NAMES.items():
        if fields.get(key) is not None:
            if renamed.get(name) is not None:
                other = next(k for k in fields if k != key and FLAG_NAMES.get(k, k) == name)
                raise InputError(f"{source}: {key} and {other} are two names of one field. Keep one.")
            renamed[name] = fields[key]
    return renamed


def overridden_parts(config: ConfigSource, sample: ConfigSource, flags: ConfigSource) -> dict[str, str]:
    """If `config` is a plan of `tune`'s: a warning for each field that `sample` replaces and no flag settles."""
    planned, own = config.fields, sample.fields
    if not (planned.keys() & SPEEDUP_FIELDS or isinstance(planned.get("policy"), TunedPolicy)):
        return {}
    warnings = {}
    for name in PLAN_FIELDS:
        if name in planned and name not in flags.fields and own.get(name, planned[name]) != planned[name]:
            if name == "policy":
                what, fix = "its precision policy overrides that of", ""
            else:
                what = f"{name} is {own[name]}, which overrides the {planned[name]} of"
                fix = f", or set {name} with a flag"
            warnings[name] = (
                f"{sample.source}: {what} the plan {config.sources[name]}, so the plan's speed and quality do not "
                f"hold. Remove it from every sample that sets it{fix}."
            )
    return warnings


def deployed_fields(path: Path) -> dict[str, Any]:
    """`--config` also takes a deploy file of vLLM-Omni with one entry in `stages`, and follows its `base_config`.

    The precision policy is the stage's `additional_config`, merged from `engine_extras`, the stage itself and
    `engine_args`, where the later wins. `default_sampling_params` and its `extra_args` become request fields. Any other
    setting, such as `devices` or `guardrails`, has no effect and is named in a warning.
    """
    document = _with_bases(path, ())
    own = document.pop("stages")

    def take(mapping: dict[str, Any], key: str) -> dict[str, Any]:
        return dict(as_mapping(mapping.pop(key, None) or {}, f"{path}: {key}"))

    extras = take(own, "engine_extras")
    arguments = take(own, "engine_args")
    stage = reduce(_merged, (document, extras, own, arguments))  # Weakest first.
    fields = {key: stage.pop(key) for key in ("additional_config", *POLICY_KEYS) if key in stage}
    sampling = take(stage, "default_sampling_params")
    model = take(stage, "model_config")
    extra = take(sampling, "extra_args")
    for key, value in (sampling | extra).items():
        if key == "format_prompt_as_json":
            fields["action_caption"] = "json" if value else "text"
        elif (name := RENAMED.get(key, key)) in FIELDS:
            fields[name] = value
        else:
            stage[key] = value
    for key in stage | model:
        if key not in TOPOLOGY:
            warn(f"{path}: {key} has no effect here." + (f" Use {FLAGS[key]}." if key in FLAGS else ""))
    return fields


def _with_bases(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    """`stages` in the result is the one stage."""
    document = read_mapping(path)
    if path.resolve() in children:
        raise InputError(f"{path}: base_config leads back to this file. Remove it.")
    stages = document.get("stages") or [{}]
    if not isinstance(stages, list) or len(stages) != 1:
        raise InputError(f"{path}: stages must be a list of one stage, as Cosmos3 runs in one. Keep that one.")
    document["stages"] = as_mapping(stages[0], f"{path}: stages")
    if (base := document.pop("base_config", None)) is None:
        return document
    return _merged(_with_bases(path.parent / str(base), (*children, path.resolve())), document)


def _merged(weaker: Any, stronger: Any) -> Any:
    if not (isinstance(weaker, dict) and isinstance(stronger, dict)):
        return stronger
    return weaker | {key: _merged(weaker.get(key), value) for key, value in stronger.items()}

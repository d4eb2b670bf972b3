"""The one call that runs a batch, for Python and the command line alike."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cosmos3.batch.report import BatchReport, SampleOutcome
from cosmos3.batch.samples import Faults, Overrides, SampleInput, read_samples
from cosmos3.errors import InputError
from cosmos3.request.files import Sample, parse_fields, read_config
from cosmos3.request.sources import ConfigSource

if TYPE_CHECKING:  # They import torch, which a faulty sample file should not have to wait for.
    from cosmos3.api.engine import Frontend
    from cosmos3.batch.runner import Runner
    from cosmos3.engine.interface import Engine

PLACEMENT = ("device", "dtype", "max_memory", "compile", "parallel")
LOAD_OPTIONS = ("revision", "quantization", *PLACEMENT, "replicas", "ray_address", "enable_safety_checker")


def generate_batch(
    samples: SampleInput | Iterable[SampleInput],
    output: str | os.PathLike[str] = "outputs",
    *,
    model: str | os.PathLike[str] | Frontend | None = None,
    config: str | os.PathLike[str] | Overrides | None = None,
    overwrite: bool = False,
    keep_going: bool = False,
    dry_run: bool = False,
    episodes: Iterable[int] | None = None,
    camera: str | None = None,
    on_sample: Callable[[SampleOutcome], object] = lambda outcome: None,
    **fields: Any,
) -> BatchReport:
    """Make the samples that `output` lacks, as `cosmos3 generate -i` does, and return a `BatchReport`.

    - `samples` is one or a list of these: a dict of request fields, a run record, a sample file, a table, a glob, a
      LeRobot dataset or an output folder. Dicts come after files, give media as paths, and are named
      `sample_<position>` unless they have a `name`.
    - `output` is a folder, or one file.
    - `model` is a checkpoint's name, which is loaded only if something is left to make. It may also be a loaded
      pipeline, engine or replicas, which stays open, and whose own settings count as defaults.
    - `fields` are request fields. They beat the samples, which beat the config file `config`.
    - With a checkpoint's name, `fields` may also say how to load it: `revision`, `quantization`, `device`, `dtype`,
      `max_memory`, `compile`, `parallel`, `replicas`, `ray_address` and `enable_safety_checker`.
    - `overwrite`, `keep_going`, `dry_run`, `episodes` and `camera` are the command's flags, by which error messages
      name them. `episodes` takes numbers, such as `range(10)`.
    - `on_sample` is called with each `SampleOutcome` as its sample ends, possibly on another thread.

    Samples have the command's defaults on any model, so the command can resume a folder that Python began. Bad input
    raises one `InputError` that lists every fault. A sample that fails while it runs raises nothing, so check the
    report's `failed`. Records name the checkpoint, and not the weights that a trainer has sent since, so use a new
    folder after each update.
    """
    report = BatchReport(dry_run, on_sample)
    options = {name: fields.pop(name) for name in LOAD_OPTIONS if name in fields}
    overrides = read_overrides(config, fields, "generate_batch")
    if model is None or isinstance(model, str | os.PathLike):
        make_runner = partial(_runner_by_name, model, options)
    else:
        _check_loaded(model, options)
        make_runner = partial(_runner_on, model)
        overrides = replace(overrides, config=model.over_defaults(overrides.config))
    if isinstance(samples, str | os.PathLike | Mapping | Sample):
        samples = [samples]
    with Faults() as faults:  # Leaving the block raises those that were not passed over.
        found = read_samples(list(samples), overrides, faults, camera, episodes)
        if found:
            with make_runner(found, report) as runner:
                runner.run(found, overrides, Path(output), faults, overwrite=overwrite, keep_going=keep_going)
    return report


def recorded_model(model: Any, revision: str | None, run: dict[str, Any]) -> tuple[Any, str | None]:
    """The checkpoint and the revision that were given, or else those of a record's `run`."""
    if model is not None or not run:
        return model, revision
    # A branch on the Hub moves, so it is the commit that is fetched again.
    from_hub = not str(run.get("commit")).startswith("local-") and not Path(run["model"]).is_dir()
    return run["model"], revision or run.get("commit" if from_hub else "revision")


def read_overrides(config: str | os.PathLike[str] | Overrides | None, fields: dict[str, Any], caller: str) -> Overrides:
    if isinstance(config, Overrides):  # From the command line, whose errors name its flags.
        return config
    defaults = ConfigSource("the config file") if config is None else read_config(Path(config))
    return Overrides(defaults, parse_fields(fields, caller), None if config is None else Path(config))


def _runner_by_name(model: Any, options: dict[str, Any], samples: list[Sample], report: BatchReport) -> Runner:
    """If the samples are run records, what ran them stands in for the options that are not given."""
    from cosmos3.batch.runner import BackgroundEncoder, Runner
    from cosmos3.engine.loader import Capacity, Loader
    from cosmos3.parallel.workers import lead_or_follow
    from cosmos3.runtime.placement import Placement

    runs = [sample.run for sample in samples if sample.run and isinstance(sample.run.get("model"), str)]
    if len({str([run.get(key) for key in ("commit", "quantization", "dtype")]) for run in runs}) > 1:
        raise InputError("These run records come from different checkpoints or dtypes. Run them separately.")
    run = runs[0] if runs else {}
    given = {name: value for name, value in options.items() if value is not None}
    given.setdefault("dtype", run.get("dtype"))
    placement = Placement.choose(**{name: given[name] for name in PLACEMENT if name in given})
    uses_ray = "replicas" in given or "ray_address" in given
    if not report.is_dry_run and "ray_address" not in given:
        placement.require_present()
        if not uses_ray:
            lead_or_follow(placement.layout, placement.device)  # Under torchrun, only rank 0 comes back.
    name, revision = recorded_model(model, given.get("revision"), run)
    quantization = given.get("quantization", run.get("quantization") if model is None else None)
    guardrails, capacity = given.get("enable_safety_checker"), Capacity(exclusive_media=True)
    loader = Loader.open(name, revision, placement, guardrails, capacity, quantization=quantization)

    def start(replicas: int) -> AbstractContextManager[Engine]:
        from cosmos3.cluster.launch import Hosting, launch  # These import diffusers, which is slow.
        from cosmos3.engine.local import LocalEngine

        if uses_ray:
            return closing(launch(loader, Hosting(replicas, given.get("ray_address"))))
        return closing(LocalEngine(loader, encode=BackgroundEncoder()))

    return Runner(loader, start, given.get("replicas", 1), report)


def _check_loaded(model: Any, options: dict[str, Any]) -> None:
    from cosmos3.api.engine import Frontend

    if not isinstance(model, Frontend):
        raise InputError(f"model is {model!r:.80}. Give a checkpoint's name, or a pipeline, an engine or replicas.")
    for name in options:
        raise InputError(f"{name} says how to load a checkpoint, but model is loaded. Pass it to from_pretrained.")


def _runner_on(model: Frontend, samples: list[Sample], report: BatchReport) -> Runner:
    from cosmos3.batch.runner import Runner
    from cosmos3.cluster.router import Router

    assert model.loader is not None
    replicas = len(model.engine.alive) if isinstance(model.engine, Router) else 1
    return Runner(model.loader, lambda _: nullcontext(model.engine), max(replicas, 1), report)

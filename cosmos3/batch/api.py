"""The one call that runs a batch, for Python and the command line alike."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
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
    from cosmos3.engine.loader import Loader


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
    revision: str | None = None,
    device: Any = None,
    dtype: Any = None,
    max_memory: str | int | None = None,
    compile: bool = False,
    parallel: str | Mapping[str, int] | None = None,
    replicas: int | None = None,
    ray_address: str | None = None,
    enable_safety_checker: bool | None = None,
    **fields: Any,
) -> BatchReport:
    """Make the samples that `output` lacks, as `cosmos3 generate -i` does. See docs/datasets.md.

    A sample is a dict of request fields, a sample file, a table, a glob or a LeRobot dataset. `fields` beat the
    samples, which beat the file `config`. `model` is a checkpoint's name, or a loaded pipeline, engine or replicas.
    """
    report = BatchReport(dry_run, on_sample)
    options = LoadOptions(
        revision, device, dtype, max_memory, compile, parallel, replicas, ray_address, enable_safety_checker
    )
    overrides = _overrides(config, fields)
    if model is None or isinstance(model, str | os.PathLike):
        if not dry_run:
            options.lead_or_follow()
        make_runner = partial(options.runner, model)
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


@dataclass(frozen=True)
class LoadOptions:
    """How to load a checkpoint that is given by its name."""

    revision: str | None = None
    device: Any = None
    dtype: Any = None
    max_memory: str | int | None = None
    compile: bool = False
    parallel: str | Mapping[str, int] | None = None
    replicas: int | None = None
    ray_address: str | None = None
    enable_safety_checker: bool | None = None

    @property
    def uses_ray(self) -> bool:
        return self.replicas is not None or self.ray_address is not None

    def lead_or_follow(self) -> None:
        """Under torchrun, only rank 0 comes back from this."""
        if self.parallel is not None and not self.uses_ray:
            from cosmos3.parallel import workers
            from cosmos3.runtime.placement import Placement

            placement = Placement.choose(self.device, self.dtype, self.max_memory, self.compile, self.parallel)
            placement.require_present()
            workers.lead_or_follow(placement.layout, placement.device)

    def runner(self, model: str | os.PathLike[str] | None, samples: list[Sample], report: BatchReport) -> Runner:
        """If the samples are run records, what ran them stands in for the options that are not given."""
        from cosmos3.batch.runner import Runner
        from cosmos3.engine.loader import Capacity, Loader
        from cosmos3.runtime.placement import Placement

        runs = [sample.run for sample in samples if sample.run and isinstance(sample.run.get("model"), str)]
        if len({(str(run.get("commit")), str(run.get("dtype"))) for run in runs}) > 1:
            raise InputError("These run records come from different checkpoints or dtypes. Run them separately.")
        run = runs[0] if runs else {}
        dtype = self.dtype or run.get("dtype")
        placement = Placement.choose(self.device, dtype, self.max_memory, self.compile, self.parallel)
        name, revision = recorded_model(model, self.revision, run)
        loader = Loader.open(name, revision, placement, self.enable_safety_checker, Capacity(exclusive_media=True))
        if not report.is_dry_run and self.ray_address is None:
            placement.require_present()
        replicas = 1 if self.replicas is None else self.replicas
        return Runner(loader, partial(self._start, loader), replicas, report)

    def _start(self, loader: Loader, replicas: int) -> AbstractContextManager[Engine]:
        from cosmos3.batch.runner import BackgroundEncoder
        from cosmos3.cluster.launch import Hosting, launch
        from cosmos3.engine.local import LocalEngine

        if self.uses_ray:
            return closing(launch(loader, Hosting(replicas, self.ray_address)))
        return closing(LocalEngine(loader, encode=BackgroundEncoder()))


def recorded_model(model: Any, revision: str | None, run: dict[str, Any]) -> tuple[Any, str | None]:
    """The checkpoint and the revision that were given, or else those of a record's `run`."""
    if model is not None or not run:
        return model, revision
    # A branch on the Hub moves, so it is the commit that is fetched again.
    from_hub = not str(run.get("commit")).startswith("local-") and not Path(run["model"]).is_dir()
    return run["model"], revision or run.get("commit" if from_hub else "revision")


def _overrides(config: str | os.PathLike[str] | Overrides | None, fields: dict[str, Any]) -> Overrides:
    if isinstance(config, Overrides):  # From the command line, whose errors name its flags.
        return config
    defaults = ConfigSource("the config file") if config is None else read_config(Path(config))
    return Overrides(defaults, parse_fields(fields, "generate_batch"), None if config is None else Path(config))


def _check_loaded(model: Any, options: LoadOptions) -> None:
    from cosmos3.api.engine import Frontend

    if not isinstance(model, Frontend):
        raise InputError(f"model is {model!r:.80}. Give a checkpoint's name, or a pipeline, an engine or replicas.")
    for name, value in vars(options).items():
        if value != getattr(LoadOptions, name):
            raise InputError(f"{name} says how to load a checkpoint, but model is loaded. Pass it to from_pretrained.")


def _runner_on(model: Frontend, samples: list[Sample], report: BatchReport) -> Runner:
    from cosmos3.api.replicas import Cosmos3Replicas
    from cosmos3.batch.runner import Runner

    assert model.loader is not None
    replicas = model.dp_size() if isinstance(model, Cosmos3Replicas) else 1
    return Runner(model.loader, lambda _: nullcontext(model.engine), max(replicas, 1), report)

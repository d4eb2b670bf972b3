"""The one call that scores robot policies in a world model, for Python and the command line alike."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import Timeout
from tqdm import tqdm

from cosmos3.api.engine import Frontend
from cosmos3.api.episodes import check_dataset_folder, save_episodes
from cosmos3.api.pipeline import start_inline
from cosmos3.batch.api import read_overrides
from cosmos3.batch.samples import Faults, Overrides, SampleInput, read_samples
from cosmos3.engine.interface import Engine
from cosmos3.engine.loader import Loader
from cosmos3.errors import InputError, suggest, warn, whole_number
from cosmos3.media.atomic import check_writable, locked, write_text
from cosmos3.request.sources import ConfigSource
from cosmos3.runtime.placement import Placement
from cosmos3.tools.evaluate.episodes import PolicyTrial, Rules, Scene, run_trials
from cosmos3.tools.evaluate.policies import FunctionLike, UserFunction
from cosmos3.tools.evaluate.report import PAGE, RESULTS, as_page, summarise
from cosmos3.tools.judge import Judge

ModelLike = str | os.PathLike[str] | Frontend | Loader | None


def evaluate(
    policies: Mapping[str, FunctionLike],
    scenes: SampleInput | Iterable[SampleInput],
    output: str | os.PathLike[str] = "evaluation",
    *,
    model: ModelLike = None,
    success: FunctionLike | None = None,
    judge: str | None = None,
    judge_model: ModelLike = None,
    max_episode_steps: int = 20,
    replan_steps: int | None = None,
    num_envs: int = 16,
    real: Mapping[str, float] | None = None,
    dataset: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    episodes: Iterable[int] | None = None,
    camera: str | None = None,
    config: str | os.PathLike[str] | Overrides | None = None,
    **fields: Any,
) -> dict[str, Any]:
    """Run each policy in each scene of a world model, and return what `evaluation.json` holds.

    The keywords are the flags of [`cosmos3 evaluate`](commands.md#cosmos3-evaluate), and request fields. `policies`
    maps names to functions or servers' addresses, and `scenes` are samples, as for `generate_batch`. `model` is a
    checkpoint's name, or a loaded pipeline, engine or replicas.

    In the result, `policies` maps each name, best first, to its `successes`, `episodes`, `rate`, `interval`, `real` and
    `clearly_beats`. `pairs` has the test of each two policies, `agreement` has `pearson` and `mmrv`, `problems`
    describes the errors, and `episodes` lists every episode with its `clip`.
    """
    output, real = Path(output), real or {}
    _check_policies(policies, real)
    if (success is None) == (not judge):
        raise InputError("Give one test of success: a function as success, or a question as judge.")
    max_episode_steps = whole_number("max_episode_steps", max_episode_steps)
    num_envs = whole_number("num_envs", num_envs)
    replan_steps = None if replan_steps is None else whole_number("replan_steps", replan_steps)
    check_writable(output / RESULTS, overwrite=True)
    if dataset is not None:
        check_dataset_folder(Path(dataset))
    overrides = read_overrides(config, fields, "evaluate")
    if isinstance(model, Frontend):
        overrides = replace(overrides, config=model.over_defaults(overrides.config))
    world = _World(model)
    read = _read_scenes(scenes, overrides, world.loader, camera, episodes)
    reasoner = world if judge_model is None else _World(judge_model)
    asked = Judge(reasoner.loader, judge, "--judge-model") if judge else None

    with ExitStack() as stack:
        opened = {name: UserFunction.open(f"policy {name!r}", given, stack) for name, given in policies.items()}
        test = None if success is None else UserFunction.open("the test of success", success, stack)
        rules = Rules(test, max_episode_steps, replan_steps)
        folder = output / "episodes"
        trials = [PolicyTrial(name, opened[name], scene, rules, folder) for scene in read for name in opened]
        output.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(locked(output / RESULTS))
        except Timeout:
            raise InputError(f"{output}: another evaluation is writing here. Wait, or choose another folder.") from None
        _simulate(world, trials, num_envs, overwrite)
        if asked:
            _ask(asked, reasoner, trials)
        results = summarise(trials, real, world.loader.checkpoint.source.name, output)
        write_text(output / RESULTS, json.dumps(results, indent=2) + "\n")
        write_text(output / PAGE, as_page(results))
    for problem in results["problems"]:
        warn(problem)
    finished = [trial.as_episode() for trial in trials if trial.error is None]
    if dataset is not None and finished:
        save_episodes(finished, dataset)
    return results


class _World:
    """A checkpoint whose weights are loaded only while there is work for them, unless the caller has loaded them."""

    def __init__(self, model: ModelLike) -> None:
        self.engine = model.engine if isinstance(model, Frontend) else None
        known = model.loader if isinstance(model, Frontend) else model
        self.loader = known if isinstance(known, Loader) else Loader.open(known, None, Placement.choose())

    def start(self) -> AbstractContextManager[Engine]:
        if self.engine is not None:
            return nullcontext(self.engine)
        self.loader.placement.require_present()
        return closing(start_inline(self.loader))


def _check_policies(policies: Mapping[str, FunctionLike], real: Mapping[str, float]) -> None:
    if not (isinstance(policies, Mapping) and policies and all(isinstance(name, str) for name in policies)):
        raise InputError("policies must map one or more names to functions or addresses, as {'mine': act} does.")
    for name, rate in real.items():
        if name not in policies:
            raise InputError(f"real: there is no policy {name!r}. {suggest(name, policies)}")
        if not 0 <= rate <= 1:
            raise InputError(f"real: the rate of {name!r} is {rate}. Give a share from 0 to 1.")
    if len(real) == 1:
        raise InputError("real: one rate cannot be ranked. Give those of two or more policies.")


def _read_scenes(
    given: Any, overrides: Overrides, loader: Loader, camera: str | None, episodes: Iterable[int] | None
) -> list[Scene]:
    inputs = [given] if isinstance(given, str | os.PathLike | Mapping) else list(given)
    # In this mode a dataset's episode gives its first frame, its task and its rate.
    as_policy = replace(overrides, config=overrides.around(ConfigSource("evaluate", {"mode": "policy"})))
    with Faults() as faults:
        samples = read_samples(inputs, as_policy, faults, camera, episodes)
        scenes = faults.each(samples, lambda sample: Scene.of(sample, overrides, loader))
    if not scenes:
        raise InputError("There are no scenes. Give a table, sample files or a LeRobot dataset with -i.")
    [(name, count)] = Counter(scene.request.name for scene in scenes).most_common(1)
    if count > 1:
        raise InputError(f"{count} scenes are called {name!r}. Give each a name of its own.")
    return scenes


def _simulate(world: _World, trials: Sequence[PolicyTrial], at_once: int, overwrite: bool) -> None:
    if not overwrite:
        for trial in trials:
            trial.load()
    due = [trial for trial in trials if not trial.outcome]
    finished = len(trials) - len(due)
    if finished:
        warn(f"{finished} episode(s) are kept from an earlier run. If a policy has new weights, use overwrite.")
    if not due:
        return
    with world.start() as engine, tqdm(total=len(trials), initial=finished, unit="episode", disable=None) as bar:
        for _ in run_trials(engine, due, at_once):
            bar.update()


def _ask(judge: Judge, reasoner: _World, trials: Sequence[PolicyTrial]) -> None:
    """Another question or judge looks at the same clips again."""
    asked = [judge.question, reasoner.loader.checkpoint.source.digest]
    due = [trial for trial in trials if trial.outcome and trial.outcome.get("asked") != asked]
    if not due:
        return
    with reasoner.start() as engine:
        for trial in tqdm(due, unit="clip", disable=None):
            with trial.guarded():
                [[answer]] = engine.run([judge.job(trial.clip, trial.scene.request.prompt)])
                score = judge.probability_of_yes(answer)
                trial.store(asked=asked, score=score, is_success=score >= 0.5)

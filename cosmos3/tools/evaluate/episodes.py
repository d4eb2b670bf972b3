"""An evaluation's episodes: the scenes that they start from, how they run in shared passes, and how they are stored."""

import hashlib
import json
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor

from cosmos3.api.call import SOURCE
from cosmos3.api.episodes import RecordedEpisode
from cosmos3.api.rollout import Rollout, check_rollout_fields, step_together
from cosmos3.batch.planning import input_digests
from cosmos3.batch.samples import Overrides
from cosmos3.engine.interface import Engine, EngineStopped
from cosmos3.engine.loader import Loader
from cosmos3.errors import GenerationError, InputError
from cosmos3.media.atomic import atomic, write_text
from cosmos3.media.write import clip_of, encode
from cosmos3.pipelines.stepping import first_state
from cosmos3.request.files import Sample
from cosmos3.request.schema import Request
from cosmos3.request.sources import ConfigSource, parse_source, stack
from cosmos3.tools.evaluate.policies import Observation, UserFunction

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Scene:
    config: ConfigSource
    request: Request
    identity: Any  # All that decides how the world answers a policy.

    @classmethod
    def of(cls, sample: Sample, overrides: Overrides, loader: Loader) -> Self:
        checkpoint = loader.checkpoint
        given = overrides.around(sample.config)
        name = given.fields.get("name", sample.default_name)
        own = {"name": name, "seed": given.fields.get("seed", _seed_from(name))}
        own |= checkpoint.profile.in_motion(given)  # As in an environment.
        config = stack([given, parse_source(own, given.source)], given.source)
        try:
            request = first_state(checkpoint, config, None).request
        except InputError as error:
            problem = str(error).removeprefix(f"{SOURCE}: ").removesuffix(" Give it to rollout or reset.")
            raise InputError(problem if given.source in problem else f"{given.source}: {problem}") from None
        fields = config.fields | input_digests(request)  # Files count by their contents, so that they may move.
        config.fields.pop("vision_path", None)  # A rollout takes it as its image.
        check_rollout_fields(config)
        world = [checkpoint.source.digest, checkpoint.quantization.for_record, loader.placement.dtype_name]
        return cls(config, request, [fields, world])


@dataclass(frozen=True)
class Rules:
    success: UserFunction | None  # None if a judge decides afterwards.
    max_steps: int
    replan_steps: int | None


@dataclass(eq=False)
class PolicyTrial:
    """One policy in one scene. Its files are named after all that it depends on, so another setting replaces none."""

    name: str
    policy: UserFunction
    scene: Scene
    rules: Rules
    folder: Path
    outcome: dict[str, Any] = field(default_factory=dict)  # Empty until it has run to its end.
    error: str | None = None

    def __post_init__(self) -> None:
        rules = self.rules
        settings = [rules.success and rules.success.identity, rules.max_steps, rules.replan_steps]
        identity = [FORMAT_VERSION, self.name, self.policy.identity, self.scene.identity, settings]
        key = hashlib.sha256(json.dumps(identity, sort_keys=True, default=repr).encode()).hexdigest()
        self.clip = self.folder / f"{key[:24]}.mp4"

    def load(self) -> None:
        with suppress(FileNotFoundError, ValueError):  # Missing or damaged, so it runs again.
            self.outcome = json.loads(self.clip.with_suffix(".json").read_bytes()) if self.clip.exists() else {}

    def store(self, **outcome: Any) -> None:
        self.outcome |= outcome
        write_text(self.clip.with_suffix(".json"), json.dumps(self.outcome))

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """An error ends this trial alone, unless it has stopped the engine."""
        try:
            yield
        except EngineStopped:
            raise
        except (InputError, GenerationError) as error:
            self.error = str(error).removeprefix(f"{SOURCE}: ")

    def as_episode(self) -> RecordedEpisode:
        request, actions = self.scene.request, self.outcome["actions"]
        origin = {"policy": self.name, "scene": request.name} | self.outcome["origin"]
        prompts, rewards = (request.prompt,) * len(actions), (0.0,) * len(actions)
        episode = RecordedEpisode(str(self.clip), request.fps, origin, request.domain_name, actions, prompts, rewards)
        return episode.judged(float(self.outcome["is_success"]), self.outcome["is_success"])


class _Running:
    def __init__(self, trial: PolicyTrial, rollout: Rollout) -> None:
        self.trial, self.rollout = trial, rollout
        self.steps = 0
        self.chunks: list[Tensor] = []  # What is left of the policy's latest answer.

    def plan(self) -> None:
        if self.chunks:
            return
        policy = self.trial.policy
        answer = policy(self._observation())
        if isinstance(answer, Mapping):
            answer = answer.get("actions", answer.get("action"))
        if answer is None:
            raise InputError(f"{policy.label} gave no actions. Return rows, or a dict with them under 'actions'.")
        rows = self.rollout.check_actions(answer, f"the actions of {policy.label}")
        length = self.rollout.chunk_shape[0]
        if len(rows) == 1:
            rows = rows.expand(length, -1)
        if len(rows) < length:
            raise InputError(f"{policy.label} gave {len(rows)} rows. Give one row to hold, or at least {length}.")
        self.chunks = list(rows.split(length))[: len(rows) // length][: self.trial.rules.replan_steps]

    def after_step(self) -> None:
        del self.chunks[0]
        self.steps += 1
        trial = self.trial
        is_success: Any = trial.rules.success is not None and trial.rules.success(self._observation())
        is_success = is_success.tolist() if hasattr(is_success, "tolist") else is_success
        if is_success not in (True, False):
            raise InputError(f"the test of success gave {is_success!r:.80}. Return True or False.")
        if is_success or self.steps == trial.rules.max_steps:
            [episode] = self.rollout.episodes
            with atomic(trial.clip) as scratch, scratch.open("wb") as file:
                encode(clip_of([np.stack(episode.frames)], None, self.rollout.record), file, ".mp4")
            trial.store(origin=episode.origin, actions=np.stack(episode.actions).tolist(), is_success=bool(is_success))

    def _observation(self) -> Observation:
        request = self.trial.scene.request
        frame_index = self.steps * self.rollout.chunk_shape[0]
        return {
            "observation/image": self.rollout.frame,
            "prompt": request.prompt,
            "scene": request.name,
            "extra": dict(request.extra),
            "frame_index": frame_index,
            "seed": policy_seed(request.name, request.seed, frame_index),
        }


def run_trials(engine: Engine, trials: Sequence[PolicyTrial], at_once: int) -> Iterator[PolicyTrial]:
    """Yield each as it ends, with an outcome or an error. Another then takes its place in the passes."""
    waiting = _begun(engine, trials)
    running: list[_Running] = []
    while running := running + list(islice(waiting, at_once - len(running))):
        alike = defaultdict(list)
        for run in running:
            if run.trial.error is None:
                with run.trial.guarded():
                    run.plan()
                    alike[run.rollout.chunk_shape, run.trial.scene.request.size].append(run)
        for group in alike.values():
            _step(group)
        ended = [run for run in running if run.trial.outcome or run.trial.error]
        running = [run for run in running if run not in ended]
        yield from (run.trial for run in ended)


def _begun(engine: Engine, trials: Sequence[PolicyTrial]) -> Iterator[_Running]:
    """A scene's policies are forks of one rollout, so they see the same first frame and draw the same noise."""
    for scene, group in groupby(trials, lambda trial: trial.scene):
        rollout = Rollout(engine, scene.config, scene.request.vision_path, keep_episodes=True)
        for trial in group:
            with trial.guarded():
                _ = rollout.frame  # It begins on first use.
            yield _Running(trial, rollout.fork())


def _step(runs: Sequence[_Running]) -> None:
    try:
        step_together([run.rollout for run in runs], [run.chunks[0] for run in runs])
    except (InputError, GenerationError):  # None has moved, so each tries alone.
        for run in runs:
            with run.trial.guarded():
                run.rollout.step(run.chunks[0])
    for run in runs:
        if run.trial.error is None:
            with run.trial.guarded():
                run.after_step()


def policy_seed(scene: str | None, seed: int | None, frame_index: int) -> int:
    """It differs from call to call, and not from policy to policy."""
    return _seed_from(f"{scene} {seed} {frame_index}")


def _seed_from(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace")) >> 1

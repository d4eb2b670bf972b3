"""Candidates, and their generations: as few as will do, counted, and saved as they are made so that `tune` resumes."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor
from tqdm.auto import tqdm

from cosmos3.batch.planning import input_digests
from cosmos3.media.atomic import atomic
from cosmos3.quant.tuned import Policy, TunedPolicy, write_policy
from cosmos3.request.schema import NO_SPEEDUPS, Request
from cosmos3.tools.experiment import Experiment, Models, Trial, exact
from cosmos3.tools.metrics import MAX_PSNR, Estimate, psnr
from cosmos3.tools.sensitivity import error_shares

PROGRESS_VERSION = 4  # Part of each saved measurement's name, so that another release never misreads one.
SENSITIVITY_GENERATIONS = 8  # What one sample's probes and forks cost, rounded up.
REPEATS = 3  # Of a timing.
GROUP = 4  # Clips between two looks at the mean.
# One clip in several changes course and loses 15 dB, so a few that agree prove little: stop early only when far off.
MIN_SPREAD, MIN_TO_PASS, FAR_ABOVE, FAR_BELOW = 3.0, 8, 3.0, 1.0

Saved = dict[str, Tensor]


class OutOfGenerationsError(Exception):
    """The next measurement would go over the limit."""


@dataclass(frozen=True)
class Candidate:
    """One choice of what a plan sets. The fields are a request's, but `policy` counts the steps of the full run."""

    num_inference_steps: int
    policy: TunedPolicy | None = None
    pass_budget: float = 1.0
    sea_cache: float = 0.0
    attention_8bit: bool = False
    attention_backend: str = "auto"
    sparse_attention: bool = False
    dense_attention_layers: tuple[int, ...] = ()

    @classmethod
    def full(cls, request: Request) -> "Candidate":
        """Every step computed, at A16."""
        steps = request.num_inference_steps
        return cls(steps, None if request.policy is None else TunedPolicy(steps, tuple(range(steps))))

    @classmethod
    def given(cls, request: Request) -> "Candidate":
        """The same, with the speed-ups that the user set."""
        return replace(cls.full(request), **{name: getattr(request, name) for name in request.speedups})

    @property
    def own_policy(self) -> TunedPolicy | None:
        """For the steps that are taken."""
        return self.policy and as_tuned(self.policy, self.num_inference_steps)

    @property
    def speedups(self) -> dict[str, Any]:
        """Those that are on."""
        return {name: value for name, value in vars(self).items() if value != NO_SPEEDUPS.get(name, value)}

    def having(self, field: str, value: Any) -> "Candidate":
        return replace(self, **{field: value})

    def applied_to(self, request: Request) -> Request:
        return request.with_fields(**vars(self) | {"policy": self.own_policy})

    def to_fields(self) -> dict[str, Any]:
        """As a config file holds it. `pass_budget` is always there, and so marks the file as a plan."""
        steps = {"num_inference_steps": self.num_inference_steps, "pass_budget": self.pass_budget}
        return steps | self.speedups | (write_policy(self.own_policy) if self.own_policy else {})

    def __str__(self) -> str:
        parts = ["1 step" if self.num_inference_steps == 1 else f"{self.num_inference_steps} steps"]
        parts += [name if value is True else f"{name}={value}" for name, value in self.speedups.items()]
        if policy := self.own_policy:
            count = len(policy.a16_steps)
            parts.append({0: "native", policy.num_steps: "A16"}.get(count, f"{count} at A16"))
            parts += [f"{len(policy.pinned_layers)} pinned"] if policy.pinned_layers else []
        return ", ".join(parts)


def as_tuned(policy: Policy, num_steps: int) -> TunedPolicy:
    """What `policy` does in a run of `num_steps`."""
    a16_steps = tuple(step for step in range(num_steps) if policy.use_high_precision(step, num_steps))
    pinned = policy.pinned_layers if isinstance(policy, TunedPolicy) and len(a16_steps) < num_steps else ()
    return TunedPolicy(num_steps, a16_steps, pinned, policy.reasoner)


@dataclass(frozen=True)
class Score:
    """Of one clip."""

    psnr: float
    seconds: float  # Of the denoising alone.
    clip_seconds: float
    passes: int
    trace: list[str]


class Quality(Estimate):
    """A candidate's PSNR."""

    def __init__(self, scores: Sequence[Score]) -> None:
        super().__init__(score.psnr for score in scores)
        self.scores = scores

    def is_settled(self, floor: float) -> bool:
        """Whether more clips would hardly change the verdict."""
        distance = (self.mean - floor) / max(self.error, MIN_SPREAD / math.sqrt(self.count))
        return distance < -FAR_BELOW or (self.count >= MIN_TO_PASS and distance > FAR_ABOVE)


class Measurements:
    """One that was saved counts as if it were made now, so a resumed search takes the same path as an unbroken one.

    A `clip` is a request as the user gave it. Beside a quantized model, the reference runs candidates with no policy.
    """

    def __init__(self, experiment: Experiment, progress: Path, limit: int) -> None:
        checkpoint, reference, placement = experiment.checkpoint, experiment.reference, experiment.placement
        self.experiment = experiment
        self.models = Models([checkpoint, reference], placement)
        self.has_dense = reference is not checkpoint
        weights = [checkpoint.source.digest, reference.source.digest, *checkpoint.quantization.for_record.values()]
        self._setup = [PROGRESS_VERSION, *weights, repr(placement)]
        self.progress, self.limit = progress, limit
        self.used, self.ran_out = 0, False
        self._counted: set[Path] = set()
        self.bar = tqdm(desc="tuning", total=limit, unit="generation", disable=None, leave=False)

    @contextmanager
    def keeping(self, generations: int) -> Iterator[None]:
        """Leave these for later. The block ends where it would need one of them."""
        self.limit -= generations
        try:
            with suppress(OutOfGenerationsError):
                yield
        finally:
            self.limit += generations

    def is_reference(self, candidate: Candidate, clip: Request) -> bool:
        return not self.has_dense and candidate == Candidate.full(clip)

    def assess(self, candidate: Candidate, clips: Sequence[Request], floor: float) -> Quality:
        """On as many of the clips as it takes to tell whether it holds `floor`."""
        scores: list[Score] = []
        for start in range(0, len(clips), GROUP):
            scores += self.scores(candidate, clips[start : start + GROUP])
            if Quality(scores).is_settled(floor):
                break
        return Quality(scores)

    def scores(self, candidate: Candidate, clips: Sequence[Request]) -> list[Score]:
        references = [self._reference(clip) for clip in clips]  # Together, as changing models reloads weights.
        return [
            _read(reference if self.is_reference(candidate, clip) else self._trial(candidate, clip, reference))
            for clip, reference in zip(clips, references, strict=True)
        ]

    def times(
        self, candidates: Sequence[Candidate], clips: Sequence[Request], figure: str
    ) -> dict[Candidate, list[float]]:
        """Each one's `figure` on each clip, timed anew. They take turns, so that a machine slows down for all alike."""
        times: dict[Candidate, list[float]] = {candidate: [] for candidate in candidates}
        for repeat, clip in enumerate(clips):
            for candidate, own in times.items():
                score = _read(self._trial(candidate, clip, None, f"time{repeat}"))
                own.append(getattr(score, figure))
        return times

    def sensitivity(self, clip: Request) -> Saved:
        """The shares of the error by step and by layer unit, and the PSNR of the all-A16 run."""
        reference = self._reference(clip)

        def compute() -> Saved:
            shares = error_shares(self.models.on_device(self.experiment.checkpoint), clip, self.bar.refresh)
            score = psnr(shares.pop("frames").numpy(), load_file(reference)["frames"].numpy())
            return shares | {"psnr": torch.tensor(score, dtype=torch.float64)}

        return load_file(self._saved("sensitivity", clip, compute, SENSITIVITY_GENERATIONS))

    def discard(self) -> None:
        for measurement in self.progress.glob("*-*.safetensors"):
            measurement.unlink()
        with suppress(OSError):  # Someone else's files are in it.
            self.progress.rmdir()

    def _reference(self, clip: Request) -> Path:
        """Only references are saved with their frames."""
        request = exact(self.experiment.reference, clip)

        def compute() -> Saved:
            trial = self.models.run(self.experiment.reference, request)
            return _pack(trial, MAX_PSNR) | {"frames": torch.from_numpy(trial.frames)}

        return self._saved("reference", request, compute)

    def _trial(self, candidate: Candidate, clip: Request, reference: Path | None, kind: str = "") -> Path:
        is_dense_rival = candidate.policy is None and clip.policy is not None
        request = candidate.applied_to(clip)

        def compute() -> Saved:
            trial = self.models.run(
                self.experiment.reference if is_dense_rival else self.experiment.checkpoint, request
            )
            return _pack(trial, psnr(trial.frames, load_file(reference)["frames"].numpy()) if reference else math.nan)

        return self._saved(reference.stem if reference else kind, request, compute)

    def _saved(self, kind: str, request: Request, compute: Callable[[], Saved], generations: int = 1) -> Path:
        about = [*self._setup, request.to_fields(), input_digests(request)]
        path = self.progress / f"{kind}-{hashlib.sha256(json.dumps(about).encode()).hexdigest()[:32]}.safetensors"
        if path in self._counted:
            return path
        if self.used + generations > self.limit:
            self.ran_out = True
            raise OutOfGenerationsError
        self.used += generations
        if not path.exists():
            data = save({name: tensor.contiguous() for name, tensor in compute().items()})
            with atomic(path) as scratch:
                scratch.write_bytes(data)
        self._counted.add(path)
        self.bar.update(generations)
        return path


def _pack(trial: Trial, decibels: float) -> Saved:
    text = json.dumps([decibels, trial.seconds, trial.clip_seconds, trial.passes, trial.trace])
    return {"score": torch.tensor(list(text.encode()), dtype=torch.uint8)}


def _read(path: Path) -> Score:
    return Score(*json.loads(load_file(path)["score"].numpy().tobytes()))

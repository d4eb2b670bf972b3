"""The generations that `tune` makes: as few as will do, counted, and saved as they are made so that it can resume."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor
from tqdm.auto import tqdm

from cosmos3.batch.planning import input_digests
from cosmos3.media.atomic import atomic
from cosmos3.request.schema import Request
from cosmos3.runtime.model import Model
from cosmos3.tools.experiment import Experiment, Trial, exact, make_room, run_trial
from cosmos3.tools.metrics import MAX_PSNR, Estimate, psnr
from cosmos3.tools.sensitivity import error_shares
from cosmos3.tools.tune.candidates import Candidate

PROGRESS_VERSION = 4  # Part of each saved measurement's name, so that another release never misreads one.
SENSITIVITY_GENERATIONS = 8  # What one sample's probes and forks cost, rounded up.
GROUP = 4  # Clips between two looks at the mean.
# One clip in several changes course and loses 15 dB, so a few that agree prove little: stop early only when far off.
MIN_SPREAD, MIN_TO_PASS, FAR_ABOVE, FAR_BELOW = 3.0, 8, 3.0, 1.0

Saved = dict[str, Tensor]


class OutOfGenerationsError(Exception):
    """The next measurement would go over the limit."""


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

    A `clip` is a request as the user gave it. With `dense`, the reference's weights run the candidate.
    """

    def __init__(self, experiment: Experiment, progress: Path, limit: int) -> None:
        self.model = Model(experiment.checkpoint, experiment.placement)
        self.has_dense = experiment.reference is not experiment.checkpoint
        self.reference = Model(experiment.reference, experiment.placement) if self.has_dense else self.model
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

    def scores(self, candidate: Candidate, clips: Sequence[Request], dense: bool = False) -> list[Score]:
        references = [self._reference(clip) for clip in clips]  # Together, as changing models reloads weights.
        return [
            _read(reference if self.is_reference(candidate, clip) else self._trial(candidate, clip, dense, reference))
            for clip, reference in zip(clips, references, strict=True)
        ]

    def timed(self, candidate: Candidate, clip: Request, repeat: int, dense: bool = False) -> Score:
        """Each `repeat` is timed anew. Its PSNR is not measured."""
        return _read(self._trial(candidate, clip, dense, None, f"time{repeat}"))

    def sensitivity(self, clip: Request) -> Saved:
        """The shares of the error by step and by layer unit, and the PSNR of the all-A16 run."""
        reference = self._reference(clip)

        def compute() -> Saved:
            make_room(self.model, self.reference)
            shares = error_shares(self.model, clip, self.bar.refresh)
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
        request = exact(self.reference.checkpoint, clip)

        def compute() -> Saved:
            trial = run_trial(self.reference, request, idle=self.model)
            return _pack(trial, MAX_PSNR) | {"frames": torch.from_numpy(trial.frames)}

        return self._saved("reference", request, compute)

    def _trial(self, candidate: Candidate, clip: Request, dense: bool, reference: Path | None, kind: str = "") -> Path:
        model, idle = (self.reference, self.model) if dense else (self.model, self.reference)
        request = candidate.applied_to(clip)

        def compute() -> Saved:
            trial = run_trial(model, request, idle)
            return _pack(trial, psnr(trial.frames, load_file(reference)["frames"].numpy()) if reference else math.nan)

        return self._saved(reference.stem if reference else kind, request, compute)

    def _saved(self, kind: str, request: Request, compute: Callable[[], Saved], generations: int = 1) -> Path:
        digests = [model.digest for model in (self.model, self.reference)]
        digests += self.model.checkpoint.quantization.for_record.values()
        about = [PROGRESS_VERSION, *digests, repr(self.model.placement), request.to_fields(), input_digests(request)]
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

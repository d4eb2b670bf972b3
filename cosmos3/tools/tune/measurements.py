"""The generations that `tune` makes: counted, and saved as they are made, so that a search resumes."""

import hashlib
import json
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
from cosmos3.pipelines.skipping import SKIPPED
from cosmos3.request.schema import Request
from cosmos3.runtime.model import Model
from cosmos3.tools.metrics import MAX_PSNR, psnr
from cosmos3.tools.trials import Trial, make_room, run_trial
from cosmos3.tools.tune import sensitivity
from cosmos3.tools.tune.candidate import Candidate

PROGRESS_VERSION = 3  # Part of each saved measurement's name, so that another release never misreads one.
SENSITIVITY_GENERATIONS = 8  # What one sample's probes and forks cost, rounded up.

Saved = dict[str, Tensor]


class OutOfGenerationsError(Exception):
    """The next measurement would go over the limit."""


@dataclass(frozen=True)
class Outcome:
    psnr: float
    seconds: float  # Of the whole clip.
    passes: int
    computed: list[bool]  # Of each step.


class Measurements:
    """One that was saved counts as if it were made now, so a resumed search takes the same path as an unbroken one.

    A `clip` is a request as the user gave it. Only references are saved with their frames.
    """

    def __init__(self, model: Model, reference: Model, progress: Path, limit: int) -> None:
        self.model, self.reference, self.progress, self.limit = model, reference, progress, limit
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
        return self.model is self.reference and candidate == Candidate.full(clip)

    def outcomes(self, candidate: Candidate, clips: Sequence[Request], dense: bool = False) -> list[Outcome]:
        """With `dense`, the reference's weights run the candidate."""
        references = [self._reference(clip) for clip in clips]  # Together, as changing models reloads weights.
        return [self._outcome(candidate, *pair, dense) for pair in zip(clips, references, strict=True)]

    def seconds(self, candidate: Candidate, clip: Request, repeat: int, dense: bool = False) -> tuple[float, float]:
        """Of denoising, and of the whole clip. Each `repeat` is timed anew."""
        model, request = self.reference if dense else self.model, candidate.applied_to(clip)

        def compute() -> Saved:
            trial = self._run(model, request)
            return {"seconds": torch.tensor([trial.seconds, trial.clip_seconds])}

        denoising, whole = load_file(self._saved(f"time{repeat}", model, request, compute))["seconds"].tolist()
        return denoising, whole

    def sensitivity(self, clip: Request) -> Saved:
        """The shares of the error by step and by layer unit, and the PSNR of the all-A16 run."""
        reference = self._reference(clip)

        def compute() -> Saved:
            make_room(self.model, self.reference)
            measured = sensitivity.measure(self.model, clip, self.bar.refresh)
            score = psnr(measured.pop("frames").numpy(), load_file(reference)["frames"].numpy())
            return measured | {"psnr": torch.tensor(score, dtype=torch.float64)}

        return load_file(self._saved("sensitivity", self.model, clip, compute, SENSITIVITY_GENERATIONS))

    def discard(self) -> None:
        for measurement in self.progress.glob("*-*.safetensors"):
            measurement.unlink()
        with suppress(OSError):  # Someone else's files are in it.
            self.progress.rmdir()

    def _reference(self, clip: Request) -> Path:
        is_dense = self.reference is not self.model
        request = Candidate.full(clip.model_copy(update={"policy": None}) if is_dense else clip).applied_to(clip)

        def compute() -> Saved:
            trial = self._run(self.reference, request)
            return _facts(trial, MAX_PSNR) | {"frames": torch.from_numpy(trial.frames)}

        return self._saved("reference", self.reference, request, compute)

    def _outcome(self, candidate: Candidate, clip: Request, reference: Path, dense: bool) -> Outcome:
        model, request = self.reference if dense else self.model, candidate.applied_to(clip)

        def compute() -> Saved:
            trial = self._run(model, request)
            return _facts(trial, psnr(trial.frames, load_file(reference)["frames"].numpy()))

        is_reference = self.is_reference(candidate, clip)
        saved = load_file(reference if is_reference else self._saved("outcome", model, request, compute, 1, reference))
        return Outcome(float(saved["psnr"]), float(saved["seconds"]), int(saved["passes"]), saved["computed"].tolist())

    def _run(self, model: Model, request: Request) -> Trial:
        return run_trial(model, request, idle=self.reference if model is self.model else self.model)

    def _saved(
        self,
        kind: str,
        model: Model,
        request: Request,
        compute: Callable[[], Saved],
        generations: int = 1,
        reference: Path | None = None,
    ) -> Path:
        commits = [each.checkpoint.source.commit for each in (model, self.reference)]
        about = (*commits, repr(model.placement), request.to_fields(), input_digests(request))
        key = hashlib.sha256(json.dumps([PROGRESS_VERSION, reference and reference.name, *about]).encode()).hexdigest()
        if (path := self.progress / f"{kind}-{key[:32]}.safetensors") in self._counted:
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


def _facts(trial: Trial, score: float) -> Saved:
    figures = {"psnr": score, "seconds": trial.clip_seconds, "passes": trial.passes}
    saved = {name: torch.tensor(value, dtype=torch.float64) for name, value in figures.items()}
    return saved | {"computed": torch.tensor([label != SKIPPED for label in trial.trace])}

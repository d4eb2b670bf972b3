"""Choosing the steps and layers that stay at A16, for a budget of steps or a floor of quality."""

import hashlib
import json
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor
from tqdm.auto import tqdm

from cosmos3.batch.planning import input_digests
from cosmos3.errors import InputError
from cosmos3.media.atomic import atomic
from cosmos3.quant.policy import Cosmos3MixedPrecisionConfig
from cosmos3.quant.tuned import Policy, TunedPolicy
from cosmos3.request.schema import Request
from cosmos3.runtime.model import Model
from cosmos3.tools.metrics import psnr
from cosmos3.tools.trials import exact, make_room, run_trial
from cosmos3.tools.tune import sensitivity

MAX_PINNED_SHARE = 0.1
MAX_ATTEMPTS = 3  # At a quality floor, each of which is one run per sample.
RUNS_PER_SAMPLE = 10
PROGRESS_VERSION = 2  # Part of each saved measurement's name, so that another release never misreads one.


@dataclass(frozen=True)
class Tuned:
    policy: TunedPolicy
    psnr: float
    a16_psnr: float  # The best that any policy can be expected to do.
    plain: Cosmos3MixedPrecisionConfig  # The best first/last policy with as many A16 steps.
    plain_psnr: float | None  # None if no run was left to measure it.


class Tuner:
    """Each measurement is saved in `progress` as it is made, so an interrupted search goes on where it stopped."""

    def __init__(self, model: Model, reference: Model, requests: Sequence[Request], progress: Path) -> None:
        self.model, self.reference, self.requests, self.progress = model, reference, requests, progress
        self.num_steps = requests[0].num_inference_steps
        total = RUNS_PER_SAMPLE * self.num_steps * len(requests)
        self.bar = tqdm(desc="tuning", total=total, unit="step", disable=None, leave=False)
        shares, scores = [], []
        for request in requests:
            measured = self._sensitivity(request)
            scores.append(psnr(measured["frames"].numpy(), self._target(request)))
            shares.append((measured["steps"].numpy(), measured["layers"].numpy()))
        self.a16_psnr = statistics.fmean(scores)
        # Geometric means, as PSNR is a logarithm: one unstable sample should not decide for all.
        self.steps, self.layers = (np.exp(np.log(by_sample).mean(0)) for by_sample in zip(*shares, strict=True))

    def for_steps(self, count: int) -> Tuned:
        policy, plain = self._policy(count), self._plain(count)
        return Tuned(policy, self._score(policy), self.a16_psnr, plain, self._score(plain))

    def for_quality(self, floor: float) -> Tuned:
        """Look for the fewest A16 steps, placing each attempt by what the last one measured."""
        if self.a16_psnr < floor:
            raise InputError(
                f"--min-psnr {floor} cannot be met: with every step at A16 these samples reach {self.a16_psnr:.2f} dB. "
                "Lower it, or use a wider format."
            )
        left = np.append(np.cumsum(np.sort(self.steps))[::-1], 0)  # The error that remains with n steps at A16.
        count, failed, passed = min(6, self.num_steps - 1), -1, self.num_steps
        scores = {self.num_steps: self.a16_psnr}
        for _ in range(MAX_ATTEMPTS):
            scores[count] = self._score(self._policy(count))
            failed, passed = (failed, count) if scores[count] >= floor else (count, passed)
            if failed + 1 == passed:
                break
            added = max(_squared_error(scores[count]) - _squared_error(self.a16_psnr), 1e-12) * left / left[count]
            enough = int(np.argmax(_squared_error(self.a16_psnr) + added <= _squared_error(floor)))
            count = min(max(enough, failed + 1), passed - 1)
        return Tuned(self._policy(passed), scores[passed], self.a16_psnr, self._plain(passed), None)

    def _policy(self, count: int) -> TunedPolicy:
        steps = sorted(np.argsort(-self.steps, kind="stable")[:count].tolist())
        return TunedPolicy(self.num_steps, tuple(steps), self._pinned() if count < self.num_steps else ())

    def _pinned(self) -> tuple[str, ...]:
        """The units with the most error per FLOP, while they fit the share."""
        units, shares = sensitivity.layer_units(self.model.config, self.num_steps), self.model.config.group_shares
        costs = np.array([sum(shares[name.rsplit(".", 1)[1]] for name in unit) for unit in units])
        chosen: list[int] = []
        for index in np.argsort(-self.layers / costs, kind="stable"):
            if costs[[*chosen, index]].sum() <= MAX_PINNED_SHARE:
                chosen.append(index)
        return tuple(name for index in sorted(chosen) for name in units[index])

    def _plain(self, count: int) -> Cosmos3MixedPrecisionConfig:
        first = min(range(count + 1), key=lambda first: self.steps[first : self.num_steps - count + first].sum())
        return Cosmos3MixedPrecisionConfig(first, count - first)

    def _score(self, policy: Policy) -> float:
        def of_sample(request: Request) -> float:
            frames = self._frames(self.model, request.model_copy(update={"policy": policy}))
            return psnr(frames, self._target(request))

        return statistics.fmean(map(of_sample, self.requests))

    def _target(self, request: Request) -> np.ndarray:
        if self.reference is self.model:
            return self._sensitivity(request)["frames"].numpy()
        return self._frames(self.reference, exact(self.reference, request))

    def _sensitivity(self, request: Request) -> dict[str, Tensor]:
        def compute() -> dict[str, Tensor]:
            make_room(self.model, self.reference)
            return sensitivity.measure(self.model, request, self.bar.update)

        return self._saved("sensitivity", self.model, request, compute)

    def _frames(self, model: Model, request: Request) -> np.ndarray:
        def compute() -> dict[str, Tensor]:
            frames = run_trial(model, request, idle=self.reference if model is self.model else self.model).frames
            self.bar.update(self.num_steps)
            return {"frames": torch.from_numpy(frames)}

        return self._saved("frames", model, request, compute)["frames"].numpy()

    def _saved(
        self, kind: str, model: Model, request: Request, compute: Callable[[], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        about = (
            model.checkpoint.source.commit,
            model.device.type,
            model.placement.dtype_name,
            request.to_fields(),
            input_digests(request),
        )
        key = hashlib.sha256(json.dumps([PROGRESS_VERSION, *about]).encode()).hexdigest()[:32]
        if not (path := self.progress / f"{kind}-{key}.safetensors").exists():
            data = save({name: tensor.contiguous() for name, tensor in compute().items()})
            with atomic(path) as scratch:
                scratch.write_bytes(data)
        return load(path.read_bytes())


def _squared_error(decibels: float) -> float:
    return 10 ** (-decibels / 10)

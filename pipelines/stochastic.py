"""Steps with known probabilities, for reinforcement learning: Flow-GRPO's `sde` (Liu et al., 2025), and `cps`."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.errors import InputError
from cosmos3.model.streams import Stream
from cosmos3.pipelines.solver import Solver
from cosmos3.request.schema import Request


@dataclass(frozen=True)
class Transition:
    """One step: the next latents are `of_latents` * latents + `of_velocity` * velocity + `std` * noise."""

    of_latents: float
    of_velocity: float
    std: float

    @classmethod
    def at(cls, request: Request, sigmas: list[float], step: int) -> "Transition":
        now, then, level = sigmas[step], sigmas[step + 1], request.rollout_noise_level
        chosen, stride = request.rollout_sde_step_indices, then - now
        if request.rollout_sde_type == "ode" or (chosen is not None and step not in chosen):
            return cls(1.0, stride, 0.0)
        if request.rollout_sde_type == "cps":
            std = then * math.sin(level * math.pi / 2)
            kept = math.sqrt(then**2 - std**2)  # Of the noise that the latents hold.
            return cls(1 - then + kept, kept * (1 - now) - now * (1 - then), std)
        variance = level**2 * now / (1 - sigmas[max(step, 1)])  # It has no bound at 1, where the first step begins.
        drift = variance / (2 * now)
        return cls(1 + drift * stride, (1 + drift * (1 - now)) * stride, math.sqrt(-variance * stride))

    def mean(self, latents: Tensor, velocity: Tensor) -> Tensor:
        return self.of_latents * latents + self.of_velocity * velocity

    def log_prob(self, deviation: Tensor, no_const: bool) -> Tensor:
        """The mean over elements. A step that draws nothing has 0."""
        squares = deviation.square().mean()
        if not self.std:
            return 0 * squares
        return -squares if no_const else -squares / (2 * self.std**2) - math.log(self.std * math.sqrt(2 * math.pi))


@dataclass(frozen=True)
class Trajectory:
    """The path that a sample took. Its tensors are float32, on the host."""

    log_probs: Tensor  # [steps]
    latents: dict[int, Tensor]  # What each step began from, then the result; each [1, channels, time, height, width]
    timesteps: Tensor  # [steps], as the transformer was given them
    sigmas: Tensor  # [steps + 1]
    token_ids: list[tuple[int, ...]]  # The prompt's, then the negative prompt's if any step is guided
    _transitions: list[Transition]
    _noisy_frames: Tensor
    _no_const: bool

    def log_prob(self, step: int, velocity: Tensor) -> Tensor:
        """The step's log-probability under a model whose guided velocity at `latents[step]` this is. Differentiable."""
        if not {step, step + 1} <= self.latents.keys():
            raise InputError(
                f"Step {step} needs latents {step} and {step + 1}, but those kept are {list(self.latents)!s:.200}. "
                "Choose another step, or change rollout_return_step_indices."
            )
        before, after = (self.latents[index].to(velocity.device) for index in (step, step + 1))
        if velocity.shape != before.shape:
            raise InputError(f"velocity has shape {tuple(velocity.shape)}, but must have {tuple(before.shape)}.")
        transition = self._transitions[step]
        deviation = after - transition.mean(before, velocity.float())
        return transition.log_prob(deviation[:, :, self._noisy_frames], self._no_const)


class StochasticSolver(Solver):
    """It takes only its sigmas from the scheduler, and remembers its path."""

    _sigmas: Tensor

    def __init__(self, checkpoint: Checkpoint, request: Request, generator: torch.Generator, like: Any = None) -> None:
        super().__init__(checkpoint, request, generator, like)
        sigmas = torch.as_tensor(self._sigmas, dtype=torch.float32)
        # From just under 1, as Cosmos3's schedules begin, an `sde` step would multiply the latents several times over.
        self._sigmas = torch.cat([torch.ones(1), sigmas[1:]])
        if len(sigmas) != request.num_inference_steps + 1 or sigmas[0] > 1 or not (self._sigmas.diff() < 0).all():
            raise InputError(
                f"{request.name}: rollout needs sigmas that fall at every step, from at most 1, and this scheduler's "
                "do not. Use the checkpoint's scheduler, or fewer steps."
            )
        self._request, self._generator, levels = request, generator, self._sigmas.tolist()
        self._transitions = [Transition.at(request, levels, step) for step in range(request.num_inference_steps)]
        self._latents: dict[int, Tensor] = {}
        self._deviations: list[Tensor] = []  # For each step, the root mean square of each frame's deviation.

    @property
    def timesteps(self) -> Tensor:
        return self._sigmas[:-1] * self.scheduler.config.num_train_timesteps

    def advance(self, latents: Tensor, velocity: Tensor, index: int) -> Tensor:
        transition, deviation = self._transitions[index], torch.zeros_like(latents)
        if transition.std:
            noise = torch.randn(latents.shape, generator=self._generator, device=self._generator.device)
            deviation = transition.std * noise.to(latents.device)
        self._keep(index, latents)
        self._deviations.append(deviation.square().mean((0, 1, 3, 4)).sqrt())
        return transition.mean(latents, velocity) + deviation

    def trajectory(self, result: Stream, token_ids: list[tuple[int, ...]]) -> Trajectory:
        self._keep(len(self._transitions), result.latents)
        # Given frames are put back after every step, so what was drawn for them does not count.
        noisy, no_const = result.noisy_steps().cpu(), self._request.rollout_log_prob_no_const
        steps = zip(self._transitions, torch.stack(self._deviations).cpu(), strict=True)
        log_probs = torch.stack([transition.log_prob(sizes[noisy], no_const) for transition, sizes in steps])
        return Trajectory(
            log_probs, self._latents, self.timesteps, self._sigmas, token_ids, self._transitions, noisy, no_const
        )

    def _keep(self, index: int, latents: Tensor) -> None:
        if (wanted := self._request.rollout_return_step_indices) is None or index in wanted:
            self._latents[index] = latents.to("cpu", copy=True)


def solver_of(request: Request) -> type[Solver]:
    return StochasticSolver if request.rollout else Solver

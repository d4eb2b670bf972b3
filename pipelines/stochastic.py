"""Steps with known probabilities, for reinforcement learning: Flow-GRPO's `sde` (Liu et al., 2025), and `cps`."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.errors import InputError
from cosmos3.model.streams import Stream
from cosmos3.pipelines.solver import Solver, UniPCSolver, scheduler_for
from cosmos3.request.pending import CHUNK, PendingRequest
from cosmos3.request.schema import ACTION_MODES, NO_SPEEDUPS, SKIP_FIELDS, Request, StochasticPart


@dataclass(frozen=True)
class Transition:
    """One step: the next latents are `of_latents` * latents + `of_velocity` * velocity + `std` * noise."""

    of_latents: float
    of_velocity: float
    std: float

    @classmethod
    def at(cls, settings: StochasticPart, sigmas: list[float], step: int) -> "Transition":
        now, then = sigmas[step], sigmas[step + 1]
        stride = then - now
        level, chosen = settings.rollout_noise_level, settings.rollout_sde_step_indices
        if settings.rollout_sde_type == "ode" or (chosen is not None and step not in chosen):
            return cls(1.0, stride, 0.0)
        if settings.rollout_sde_type == "cps":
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
    """The random steps of one sample, which is an output's `trajectory` under `rollout=True`.

    Policy-gradient methods such as Flow-GRPO train on it. The tensors are float32, in host memory that the memory plan
    does not count; `rollout_return_step_indices` keeps fewer. It covers images and silent videos. Skipped steps,
    callbacks, actions, sound, transfer, and distilled or causal checkpoints are refused.

    The steps are SGLang's. They replace the scheduler's solver and keep its sigmas, except that the first is raised to
    1. The log-probabilities are those of the model that sampled. If that is quantized or uses lossy attention, a dense
    trainer's ratio starts near 1 but not at it.
    """

    log_probs: Tensor
    """For each step, the mean over the denoised elements. It is 0 for a step that draws no noise."""
    latents: dict[int, Tensor]
    """By number, what each step began from, and then the result. Each is `[1, channels, time, height, width]`."""
    timesteps: Tensor
    """Each step's timestep, as the transformer was given it."""
    sigmas: Tensor
    """Each step's noise level, and then the final one."""
    token_ids: list[tuple[int, ...]]
    """The prompt's tokens, and then the negative prompt's if any step is guided."""
    _transitions: list[Transition]
    _noisy_frames: Tensor
    _no_const: bool

    def log_prob(self, step: int, velocity: Tensor) -> Tensor:
        """Give the step's log-probability, with its gradient, under the model that predicted this `velocity`.

        Compute the velocity from `latents[step]`, `timesteps[step]` and `token_ids`, with the same guidance. The policy
        ratio is then `(path.log_prob(step, velocity) - path.log_probs[step]).exp()`.
        """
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

    def __init__(self, scheduler: Any, generator: torch.Generator, settings: StochasticPart) -> None:
        super().__init__(scheduler, generator)
        steps = len(scheduler.timesteps)
        sigmas = torch.as_tensor(self._sigmas, dtype=torch.float32)
        # From just under 1, as Cosmos3's schedules begin, an `sde` step would multiply the latents several times over.
        self._sigmas = torch.cat([torch.ones(1), sigmas[1:]])
        if len(sigmas) != steps + 1 or sigmas[0] > 1 or not (self._sigmas.diff() < 0).all():
            raise InputError(
                f"{settings.name}: rollout needs sigmas that fall at every step, from at most 1, and this scheduler's "
                "do not. Use the checkpoint's scheduler, or fewer steps."
            )
        self.timesteps = self._sigmas[:-1] * scheduler.config.num_train_timesteps
        self._settings, self._generator = settings, generator
        levels = self._sigmas.tolist()
        self._transitions = [Transition.at(settings, levels, step) for step in range(steps)]
        self._latents: dict[int, Tensor] = {}
        self._deviations: list[Tensor] = []  # For each step, the root mean square of each frame's deviation.

    def advance(self, latents: Tensor, velocity: Tensor, index: int) -> Tensor:
        transition = self._transitions[index]
        deviation = torch.zeros_like(latents)
        if transition.std:
            noise = torch.randn(latents.shape, generator=self._generator, device=self._generator.device)
            deviation = transition.std * noise.to(latents.device)
        self._keep(index, latents)
        self._deviations.append(deviation.square().mean((0, 1, 3, 4)).sqrt())
        return transition.mean(latents, velocity) + deviation

    def trajectory(self, result: Stream, token_ids: list[tuple[int, ...]]) -> Trajectory:
        self._keep(len(self._transitions), result.latents)
        # Given frames are put back after every step, so what was drawn for them does not count.
        noisy = result.noisy_steps().cpu()
        no_const = self._settings.rollout_log_prob_no_const
        steps = zip(self._transitions, torch.stack(self._deviations).cpu(), strict=True)
        log_probs = torch.stack([transition.log_prob(sizes[noisy], no_const) for transition, sizes in steps])
        return Trajectory(
            log_probs, self._latents, self.timesteps, self._sigmas, token_ids, self._transitions, noisy, no_const
        )

    def _keep(self, index: int, latents: Tensor) -> None:
        wanted = self._settings.rollout_return_step_indices
        if wanted is None or index in wanted:
            self._latents[index] = latents.to("cpu", copy=True)


def make_solver(checkpoint: Checkpoint, request: Request, generator: torch.Generator, like: Any = None) -> Solver:
    scheduler = scheduler_for(checkpoint, request, like)
    if request.rollout:
        return StochasticSolver(scheduler, generator, request.stochastic)
    kind = UniPCSolver if UniPCSolver.replaces(scheduler) else Solver
    return kind(scheduler, generator)


def resolve_stochastic(pending: PendingRequest, returns_trajectory: bool) -> None:
    """What would make the log-probabilities wrong is refused."""
    fields = pending.fields
    if not fields.get("rollout"):
        pending.drop(StochasticPart.own_fields(), "without rollout")
        return
    _refuse_other_paths(pending)
    steps = fields["num_inference_steps"]
    for name, last in (("rollout_sde_step_indices", steps - 1), ("rollout_return_step_indices", steps)):
        highest = max(fields.get(name, ()), default=0)
        if highest > last:
            raise pending.error(name, f"holds {highest}, but with {steps} steps it goes from 0 to {last}. Lower it.")
    settings = StochasticPart.model_construct(**fields)
    kind, level, chosen = settings.rollout_sde_type, settings.rollout_noise_level, settings.rollout_sde_step_indices
    if kind == "ode":
        pending.drop(["rollout_noise_level", "rollout_sde_step_indices"], "when rollout_sde_type is 'ode'")
    elif kind == "cps" and level > 1:
        raise pending.error("rollout_noise_level", f"is {level:g}, but under 'cps' 1 replaces all the noise. Lower it.")
    elif not settings.rollout_log_prob_no_const:
        fix = "or set rollout_log_prob_no_const"
        if level == 0:
            raise pending.error("rollout_noise_level", f"is 0, so no step has a density. Raise it, {fix}.")
        if kind == "cps" and (chosen is None or steps - 1 in chosen):
            problem = "is 'cps', whose last step draws no noise and so has no density"
            raise pending.error("rollout_sde_type", f"{problem}. Leave it out of rollout_sde_step_indices, {fix}.")
    if not returns_trajectory:
        pending.warn("rollout", "returns its log-probabilities and latents only in Python.")
        fields["rollout_return_step_indices"] = ()


def _refuse_other_paths(pending: PendingRequest) -> None:
    """A trajectory is one run of steps over one video, each with the model's own velocity."""
    fields = pending.fields
    for name in pending.speedups_on(SKIP_FIELDS):
        fix = f"Set it to {NO_SPEEDUPS[name]:g}."
        raise pending.error(name, f"cannot go with rollout, as a skipped step is not the model's. {fix}")
    if pending.model.fixed_sigmas:
        raise pending.error("rollout", f"is set, but {pending.model.name} is distilled for its own sampler. Remove it.")
    others = {
        pending.mode: pending.mode in ACTION_MODES,
        "transfer": pending.hints,
        "sound": fields.get("enable_sound"),
        "several chunks": fields.get(CHUNK, fields["num_frames"]) < fields["num_frames"],
    }
    for other in filter(others.get, others):
        raise pending.error("rollout", f"covers images and silent videos, not {other}. Remove one of the two.")

"""The resumable optimisation loop that trains both the VAE and the transformer."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

Loss = Callable[[int, random.Random], Tensor]  # (step, that step's random numbers) -> scalar


@dataclass(frozen=True)
class Plan:
    steps: int
    learning_rate: float
    seed: int = 0
    save_every: int = 100

    def rate_at(self, step: int) -> float:
        """A short warm-up, a plateau, then a linear decay over the last 60% of the run."""
        return self.learning_rate * min((step + 1) / 40, 1.0, (self.steps - step) / (0.6 * self.steps))


def orthogonalize(matrices: Tensor) -> Tensor:  # [count, rows, columns]
    """Push all singular values towards 1 with the quintic Newton-Schulz iteration of Muon (Jordan et al., 2024)."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon:
    """Orthogonalized momentum in float32: torch's own version works in BF16, which most CPUs only emulate."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        groups = defaultdict(list)
        for weight in weights:
            groups[weight.shape].append(weight)
        self.groups = list(groups.values())
        self.momenta = [torch.zeros(len(group), *group[0].flatten(1).shape) for group in self.groups]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for group, momentum in zip(self.groups, self.momenta, strict=True):
            gradient = torch.stack([(torch.zeros_like(w) if w.grad is None else w.grad).flatten(1) for w in group])
            momentum.lerp_(gradient, 0.08)
            # This scale gives the update the size of Adam's, so one learning rate serves both.
            scale = 0.2 * max(momentum.shape[1:]) ** 0.5
            for weight, update in zip(group, orthogonalize(gradient.lerp(momentum, 0.92)), strict=True):
                weight.mul_(1 - 0.02 * rate).sub_(update.reshape(weight.shape), alpha=rate * scale)


def fit(model: nn.Module, matrices: list[Tensor], loss_at: Loss, plan: Plan, file: Path) -> None:
    """Train `matrices` with Muon and the rest with Adam, continuing from `file` if it exists.

    Each step is seeded from its number, so a resumed run sees the same data as an unbroken one.
    """
    taken = {id(weight) for weight in matrices}
    rest = [weight for weight in model.parameters() if weight.requires_grad and id(weight) not in taken]
    muon, adam = Muon(matrices), torch.optim.Adam(rest, betas=(0.9, 0.98), fused=True)
    first, seconds = 0, 0.0
    if file.exists():
        saved = torch.load(file)
        model.load_state_dict(saved["model"])
        adam.load_state_dict(saved["adam"])
        muon.momenta, first, seconds = saved["muon"], saved["step"], saved["seconds"]
    started, losses = time.monotonic() - seconds, []
    for step in range(first, plan.steps):
        rng = random.Random(f"{plan.seed}/{step}")
        torch.manual_seed(rng.getrandbits(63))
        model.zero_grad()
        loss = loss_at(step, rng)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        adam.param_groups[0]["lr"] = plan.rate_at(step)
        adam.step()
        muon.step(plan.rate_at(step))
        losses.append(loss.item())
        if (step + 1) % plan.save_every == 0 or step + 1 == plan.steps:
            seconds = time.monotonic() - started
            state = {"model": model.state_dict(), "adam": adam.state_dict(), "muon": muon.momenta}
            save(state | {"step": step + 1, "seconds": seconds}, file)
            print(
                f"{file.stem} {step + 1}/{plan.steps}: loss {sum(losses) / len(losses):.4f}, {seconds:.0f} s",
                flush=True,
            )
            losses.clear()


def save(value: object, file: Path) -> None:
    """Write through a rename, so that an interrupted run never leaves half a file."""
    partial = file.with_suffix(".partial")
    torch.save(value, partial)
    partial.replace(file)

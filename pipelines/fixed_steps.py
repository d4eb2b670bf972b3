"""The sampler that causal checkpoints were distilled for. Its noise depends only on the seed and the frame."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.model.streams import Stream, upload
from cosmos3.pipelines.inputs import Inputs
from cosmos3.request.schema import Request

FRAME_SEEDS, STEP_SEEDS = 1_000_003, 9_176  # NVIDIA's strides.
TIMESTEPS = 1000


@dataclass(frozen=True)
class FixedSteps:
    """Each step predicts the clean latents, and adds fresh noise for the next."""

    sigmas: tuple[float, ...]
    timesteps: Tensor
    seed: int

    def sigma(self, index: int) -> float:
        return self.sigmas[index] if index < len(self.sigmas) else 0.0

    def advance(self, latents: Tensor, velocity: Tensor, index: int) -> Tensor:
        clean = torch.add(latents, velocity, alpha=-self.sigma(index))
        if not (sigma := self.sigma(index + 1)):
            return clean
        return clean.lerp_(_noise(latents, self.seed + STEP_SEEDS * (index + 1), torch.float32), sigma)


def begin_fixed_steps(
    checkpoint: Checkpoint, request: Request, _: Inputs, generator: torch.Generator, streams: Sequence[Stream], __: int
) -> tuple[list[Stream], list[FixedSteps]]:
    (vision,), sigmas = streams, checkpoint.profile.fixed_sigmas
    if (seed := request.seed) is None:  # The caller's generator is a used one, or on a GPU.
        seed = int(torch.randint(2**32, (), generator=generator, device=generator.device))
    if not vision.is_given:
        vision = replace(vision, latents=_noise(vision.latents, seed + vision.first_step, torch.bfloat16))
    timesteps = torch.tensor(sigmas, device="cpu") * TIMESTEPS
    return [vision], [FixedSteps(sigmas, timesteps, seed + FRAME_SEEDS * vision.first_step)]


def _noise(like: Tensor, seed: int, dtype: torch.dtype) -> Tensor:
    generator = torch.Generator().manual_seed(seed % 2**64)
    return upload(torch.randn(like.shape, generator=generator, dtype=dtype, device="cpu").float(), like.device)

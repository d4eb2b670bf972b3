"""The initial noise, drawn as each peer draws it, so that a seed means what its users expect."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cosmos3.errors import InputError, warn
from cosmos3.model.streams import Stream
from cosmos3.pipelines.inputs import Inputs
from cosmos3.request.schema import Request


def noise_generator(request: Request, inputs: Inputs) -> torch.Generator:
    """A seed draws on the CPU, so that it gives the same clip on every device."""
    if inputs.generator is not None:
        return inputs.generator
    assert request.seed is not None, "Seeds are resolved before a request reaches the loop."
    return torch.Generator().manual_seed(request.seed)


def add_noise(
    streams: Sequence[Stream], request: Request, inputs: Inputs, generator: torch.Generator, chunk: int = 0
) -> list[Stream]:
    """Noise is drawn in order and at full shape, and then what is given overwrites it."""

    def draw(stream: Stream) -> Tensor:
        shape = tuple(stream.latents.shape)
        if chunk == 0 and (start := (inputs.start or {}).get(stream.kind)) is not None:
            if start.shape != shape:
                raise InputError(f"The {stream.kind} latents have shape {tuple(start.shape)}, but must have {shape}.")
            return start
        if request.noise_source == "numpy":
            if (seed := request.seed) is None:  # The caller's generator is a used one, or on a GPU.
                seed = int(torch.randint(2**32, (), generator=generator, device=generator.device))
            return torch.from_numpy(np.random.RandomState((seed + chunk) % 2**32).standard_normal(shape))
        return torch.randn(shape, generator=generator, device=generator.device)

    for kind in sorted((inputs.start or {}).keys() - {stream.kind for stream in streams}):
        warn(f"{request.name}: {kind}_latents has no effect, as this request makes no {kind}.")
    return [replace(s, latents=torch.where(s.noisy_mask(), draw(s).to(s.latents), s.latents)) for s in streams]

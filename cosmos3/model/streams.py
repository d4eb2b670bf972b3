"""The token streams that the generator denoises, where their tokens lie in time and space, and the rotary embedding."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cosmos3.model.config import ModelConfig

FRAMES_PER_LATENT = 4
TIME_AXIS = {"vision": 2, "sound": 1, "action": 0}


@dataclass(frozen=True)
class Stream:
    """One modality of one sample. A generation mode is a choice of streams and of their clean time steps."""

    kind: Literal["vision", "sound", "action"]
    latents: Tensor  # float32. Vision [1, channels, time, height, width]; sound [channels, time]; action [time, dim]
    rate: float  # Per second: video frames, sound latents or actions.
    clean: tuple[int, ...] = ()  # Time steps that are given, not denoised.
    domain: int | tuple[int, ...] = 0  # Actions only: the embodiment's row in the action heads, or each step's,
    width: int | None = None  # and how many columns it uses.
    first_step: int = 0  # Where the stream starts on its clock: action i leads to frame i + 1.
    clips_before: int = 0  # Vision only: how many clips like it come first on the clock.
    is_null: bool = False  # Actions only: the rows stand for no action, so attention takes no values from them.

    @property
    def length(self) -> int:
        return self.latents.shape[TIME_AXIS[self.kind]]

    @property
    def is_given(self) -> bool:
        return len(self.clean) == self.length

    def noisy_steps(self) -> Tensor:  # [time] bool, not to be changed
        return _noisy_steps(self.length, self.clean, self.latents.device)

    def noisy_mask(self) -> Tensor:
        """True where the latents are denoised; it broadcasts against them. Not to be changed."""
        return _noisy_mask(self.kind, self.latents.shape, self.clean, self.width, self.latents.device)

    def with_noisy(self, values: Tensor) -> Stream:
        """Its latents become `values`, except where they are given. It may overwrite `values`."""
        if self.kind != "vision" or self.clean not in ((), (0,)):
            return replace(self, latents=torch.where(self.noisy_mask(), values, self.latents))
        given = len(self.clean)
        latents = values.contiguous()
        latents[:, :, :given] = self.latents[:, :, :given]
        return replace(self, latents=latents)

    def grid(self, config: ModelConfig) -> tuple[int, int, int]:
        """Tokens along time, height and width."""
        if self.kind != "vision":
            return self.length, 1, 1
        height, width = self.latents.shape[-2:]
        return self.length, -(-height // config.latent_patch_size), -(-width // config.latent_patch_size)

    def steps(self, start: int, stop: int) -> Stream:
        """These time steps, as given ones."""
        latents = self.latents.narrow(TIME_AXIS[self.kind], start, stop - start)
        domain = self.domain if isinstance(self.domain, int) else self.domain[start:stop]
        clean = tuple(range(stop - start))
        return replace(self, latents=latents, clean=clean, domain=domain, first_step=self.first_step + start)

    def is_like(self, other: Stream) -> bool:
        """Whether they differ only in their latents' values."""
        return vars(self) | {"latents": self.latents.shape} == vars(other) | {"latents": other.latents.shape}

    @staticmethod
    def joined(streams: Sequence[Stream]) -> Stream:
        """Like ones, one after another in time."""
        first, count = streams[0], len(streams)
        latents = torch.cat([stream.latents for stream in streams], TIME_AXIS[first.kind])
        clean = tuple(index * first.length + step for index in range(count) for step in first.clean)
        domain = first.domain if isinstance(first.domain, int) else first.domain * count
        return replace(first, latents=latents, clean=clean, domain=domain)

    def to_tokens(self, config: ModelConfig) -> Tensor:  # [time, tokens per time step, features]
        if self.kind != "vision":
            return (self.latents.T if self.kind == "sound" else self.latents)[:, None]
        (time, rows, columns), patch = self.grid(config), config.latent_patch_size
        height, width = self.latents.shape[-2:]
        padded = F.pad(self.latents[0], (0, -width % patch, 0, -height % patch))
        patches = padded.reshape(-1, time, rows, patch, columns, patch)
        return torch.einsum("cthpwq->thwpqc", patches).reshape(time, rows * columns, -1)

    def from_tokens(self, tokens: Tensor, config: ModelConfig) -> Tensor:
        """The inverse of `to_tokens`, for `[tokens, features]`."""
        if self.kind != "vision":
            return tokens.T if self.kind == "sound" else tokens
        (time, rows, columns), patch = self.grid(config), config.latent_patch_size
        height, width = self.latents.shape[-2:]
        patches = torch.einsum("thwpqc->cthpwq", tokens.view(time, rows, columns, patch, patch, -1))
        return patches.reshape(1, -1, time, rows * patch, columns * patch)[..., :height, :width]

    def positions(self, prompt_length: int, config: ModelConfig) -> Tensor:  # [tokens, 3] float32, not to be changed
        """Streams share one clock, which starts a fixed margin after the prompt."""
        clock = self.kind, self.rate, self.first_step, self.clips_before, self.is_null
        return _positions(self.grid(config), *clock, prompt_length, config, self.latents.device)


# Every step of a request asks for the same masks and positions, so the latest stay on the device.
# They are made outside inference mode, as a later pass may take gradients.
@functools.lru_cache(256)
@torch.inference_mode(False)
def _noisy_steps(length: int, clean: tuple[int, ...], device: torch.device) -> Tensor:
    return upload(torch.tensor([step not in clean for step in range(length)], device="cpu"), device)


@functools.lru_cache(64)
@torch.inference_mode(False)
def _noisy_mask(
    kind: str, shape: torch.Size, clean: tuple[int, ...], width: int | None, device: torch.device
) -> Tensor:
    time = TIME_AXIS[kind]
    mask = _noisy_steps(shape[time], clean, device).view([-1 if axis == time else 1 for axis in range(len(shape))])
    return mask if width is None else mask & (torch.arange(shape[-1], device=device) < width)


@functools.lru_cache(64)
@torch.inference_mode(False)
def _positions(
    grid: tuple[int, int, int],
    kind: str,
    rate: float,
    first_step: int,
    clips_before: int,
    is_null: bool,
    prompt_length: int,
    config: ModelConfig,
    device: torch.device,
) -> Tensor:
    time, rows, columns = (torch.arange(size, dtype=torch.float32, device="cpu") for size in grid)
    time = time + first_step
    if is_null:  # The first frame's rows all take the time of that frame.
        time[:FRAMES_PER_LATENT] = first_step + FRAMES_PER_LATENT - 1
    if config.enable_fps_modulation and (len(time) > 1 or kind == "vision"):  # A chunk may be one frame of many.
        steps_per_second = rate / (FRAMES_PER_LATENT if kind == "vision" else 1)
        time = time / steps_per_second * (config.base_fps / (1 if kind == "sound" else FRAMES_PER_LATENT))

    def starting_at(origin: int) -> Tensor:
        corner = 0 if config.unified_3d_mrope_reset_spatial_ids else origin
        return torch.cartesian_prod(time + origin, rows + corner, columns + corner)

    origin = prompt_length + config.unified_3d_mrope_temporal_modality_margin
    for _ in range(clips_before):
        origin = math.ceil(starting_at(origin).max()) + 1
    return upload(starting_at(origin), device)


class Rope(NamedTuple):
    cos: Tensor  # [tokens, head_dim // 2] float32
    sin: Tensor

    def of(self, rows: slice) -> Rope:
        return Rope(self.cos[rows], self.sin[rows])


def rope_at(positions: Tensor, config: ModelConfig) -> Rope:
    """For `positions` `[tokens, 3]` float32: time, height and width."""
    axes, frequencies = _channels(config, positions.device)
    angles = positions.index_select(1, axes) * frequencies
    return Rope(angles.cos(), angles.sin())


@functools.lru_cache(16)
def _channels(config: ModelConfig, device: torch.device) -> tuple[Tensor, Tensor]:
    """The axis and the frequency of each. Frequencies take turns among the axes; time gets those left over."""
    # Computed on the host in float32, as in training: at position 15,000 the last bit of a frequency shows.
    with torch.device("cpu"):
        index = torch.arange(config.head_dim // 2)
        frequencies = 1.0 / config.rope_theta ** (2 * index.float() / config.head_dim)
        axes = torch.where(index < 3 * torch.tensor(config.rope_axes_dim)[index % 3], index % 3, 0)
    return upload(axes, device), upload(frequencies, device)


def upload(x: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory makes the host wait until the GPU is idle. One from pinned memory is only queued."""
    return x.contiguous().pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device)

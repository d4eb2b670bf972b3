"""The noise that a chunk starts from, and the solver that takes it away."""

import copy
import functools
import inspect
import math
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.errors import InputError, warn
from cosmos3.model.streams import Stream, upload
from cosmos3.pipelines.inputs import Inputs
from cosmos3.request.schema import Request, SamplingPart

MAX_KEPT_NOISE = 2**20
MAX_TABLE = 100_000  # Schedulers build lists as long as their order and their count of timesteps.
# diffusers checks few of a scheduler's settings, so a bad one fails wherever it is first used.
UNSUITABLE = (TypeError, ValueError, AttributeError, LookupError, ArithmeticError, RuntimeError, ImportError)
UNIPC = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "predict_x0": True, "thresholding": False}
UNIPC |= {"solver_order": 2, "solver_type": "bh2", "solver_p": None, "lower_order_final": True, "disable_corrector": []}


def noise_generator(seed: int | None, inputs: Inputs) -> torch.Generator:
    """A seed draws on the CPU, so that it gives the same clip on every device."""
    if inputs.generator is not None:
        return inputs.generator
    assert seed is not None, "Seeds are resolved before a request reaches the loop."
    return torch.Generator().manual_seed(seed)


def seed_or_draw(seed: int | None, generator: torch.Generator) -> int:
    """A request has no seed if the caller's generator is a used one, or on a GPU."""
    return int(torch.randint(2**32, (), generator=generator, device=generator.device)) if seed is None else seed


def add_noise(
    streams: Sequence[Stream], sampling: SamplingPart, start: dict[str, Tensor], generator: torch.Generator, chunk: int
) -> list[Stream]:
    """As each peer draws it, so that a seed means what its users expect. `start` holds the caller's own, by kind."""

    def draw(stream: Stream) -> Tensor:
        shape = tuple(stream.latents.shape)
        if chunk == 0 and (own := start.get(stream.kind)) is not None:
            if own.shape != shape:
                raise InputError(f"The {stream.kind} latents have shape {tuple(own.shape)}, but must have {shape}.")
            return own
        if sampling.noise_source == "numpy":
            seed = (seed_or_draw(sampling.seed, generator) + chunk) % 2**32
            noise = _numpy_noise if math.prod(shape) <= MAX_KEPT_NOISE else _numpy_noise.__wrapped__
            return noise(seed, math.prod(shape)).view(shape)
        return torch.randn(shape, generator=generator, device=generator.device)

    for kind in sorted(start.keys() - {stream.kind for stream in streams}):
        warn(f"{sampling.name}: {kind}_latents has no effect, as this request makes no {kind}.")
    # Noise is drawn in order and at full shape, and then what is given overwrites it.
    return [stream.with_noisy(draw(stream).to(stream.latents)) for stream in streams]


def draw_ahead(checkpoint: Checkpoint, request: Request, seed: int) -> None:
    """Keep the video's noise for `request` under another seed. Drawing it is most of the host's work for a policy."""
    latent_pixels = math.prod(request.size) // checkpoint.profile.pixels_per_latent**2
    count = checkpoint.model.latent_channel * request.latent_frames * latent_pixels
    if request.noise_source == "numpy" and count <= MAX_KEPT_NOISE:
        _numpy_noise(seed, count)


@functools.lru_cache(8)
def _numpy_noise(seed: int, count: int) -> Tensor:  # Not to be changed.
    return torch.from_numpy(np.random.RandomState(seed).standard_normal(count)).float()


class Solver:
    """A scheduler of diffusers. Each stream of each request has its own, since they keep history."""

    def __init__(self, scheduler: Any, generator: torch.Generator) -> None:
        self.scheduler = scheduler
        self.timesteps: Tensor = scheduler.timesteps
        self._sigmas = getattr(scheduler, "sigmas", ())  # These stay on the host.
        draws_noise = "generator" in inspect.signature(scheduler.step).parameters
        self._options = {"generator": generator} if draws_noise else {}

    def sigma(self, index: int) -> float:
        return float(self._sigmas[index])

    def advance(self, latents: Tensor, velocity: Tensor, index: int) -> Tensor:
        timestep = self.timesteps[index]
        moved = self.scheduler.step(velocity[None], timestep, latents[None], return_dict=False, **self._options)
        return moved[0][0]


class _Coefficients(NamedTuple):  # Of one step of UniPC.
    ratio: Tensor  # Of its two sigmas.
    gain: Tensor  # Of the predicted clean latents.
    back: Tensor | None  # Where the step before began, in lengths of this one. None in a first-order step.
    corrector: Sequence[Tensor | float]  # The weights of its slope, if it has one, and of the next prediction's drop.


class UniPCSolver(Solver):
    """UniPC (Zhao et al., 2023) as the checkpoints set it. It gives diffusers' bits with far fewer operations."""

    _previous: tuple[_Coefficients, Tensor, Tensor, Tensor | None] | None = None

    @staticmethod
    def replaces(scheduler: Any) -> bool:
        return type(scheduler).__name__ == "UniPCMultistepScheduler" and UNIPC.items() <= scheduler.config.items()

    def advance(self, latents: Tensor, velocity: Tensor, index: int) -> Tensor:
        before = self.sigma(index - 1) if 0 < index < len(self.timesteps) - 1 else None
        step = _coefficients(before, self.sigma(index), self.sigma(index + 1), latents.device)
        clean = torch.mul(velocity, -self.sigma(index), out=torch.empty_like(latents)).add_(latents)
        if self._previous is None:
            result, slope = latents * step.ratio, None
        else:  # The corrector takes the step before again, from that step's first-order result and slope.
            last, last_clean, result, slope = self._previous
            drop = last_clean.sub_(clean)
            correction = drop * last.corrector[-1]
            if slope is not None:
                correction += slope.mul_(last.corrector[0])
            result = correction.mul_(last.gain).add_(result).mul_(step.ratio)
            slope = None if step.back is None else drop.div_(step.back)
        self._previous = step, clean, result, slope
        result += clean * step.gain
        return result if slope is None else (slope * (step.gain / 2)).add_(result)


@functools.lru_cache(256)
def _coefficients(before: float | None, start: float, end: float, device: torch.device) -> _Coefficients:
    """In float32, on the latents' device and in diffusers' order, as the last bits depend on all three."""
    sigmas = upload(torch.tensor([before or start, start, end], device="cpu"), device)
    log_snr = [(1 - sigma).log() - sigma.log() for sigma in sigmas]
    h = log_snr[1] - log_snr[2]
    phi1 = h.expm1()
    ratio, gain = sigmas[2] / sigmas[1], (sigmas[2] - 1) * phi1
    if before is None:
        return _Coefficients(ratio, gain, None, [-0.5])
    back = (log_snr[1] - log_snr[0]) / h
    phi2 = phi1 / h - 1
    phi3 = phi2 / h - 0.5
    one = torch.ones_like(back)
    powers = torch.stack([one, one, back, one]).view(2, 2)
    of_slope, of_rise = torch.linalg.solve_ex(powers, torch.stack([phi2, 2 * phi3]) / phi1).result
    return _Coefficients(ratio, gain, back, [of_slope, -of_rise])


def build_scheduler(config: dict[str, Any]) -> Any:
    import diffusers  # It is slow to import, and a dry run is quick.

    name = str(config.get("_class_name"))
    cls = getattr(diffusers, name, None) if name.endswith("Scheduler") else None
    if not (isinstance(cls, type) and issubclass(cls, diffusers.SchedulerMixin)):
        raise InputError(f"scheduler: _class_name is {name!r}, which diffusers lacks. Use UniPCMultistepScheduler.")
    for key, value in settings_of(config).items():
        if isinstance(value, int | float) and key.endswith(("order", "steps")) and value > MAX_TABLE:
            raise InputError(f"scheduler: {key} is {value!r:.80}, but must be at most {MAX_TABLE:,}.")
    try:
        return _new_scheduler(cls, settings_of(config))
    except UNSUITABLE as error:
        raise InputError(f"scheduler: {name} does not take these settings ({error!s:.200}). Change them.") from None


def _new_scheduler(kind: Any, settings: dict[str, Any]) -> Any:
    """A copy of an unused one, as `from_config` takes longer than a policy's small steps. Their histories are lists."""
    scheduler = copy.copy(_unused_scheduler(kind, pickle.dumps(settings)))
    vars(scheduler).update({name: value.copy() for name, value in vars(scheduler).items() if type(value) is list})
    return scheduler


@functools.lru_cache(16)
def _unused_scheduler(kind: Any, pickled_settings: bytes) -> Any:
    return kind.from_config(pickle.loads(pickled_settings))


def settings_of(config: Any) -> dict[str, Any]:
    """Without a distilled checkpoint's sigmas, which are in its profile, and which diffusers would warn of."""
    return {key: value for key, value in config.items() if key[:1] != "_" and key != "fixed_step_sampler_config"}


def scheduler_for(checkpoint: Checkpoint, request: Request, like: Any = None) -> Any:
    """With its timesteps set. `like` is a scheduler whose class and config are used in place of the request's."""
    template = like or build_scheduler(request.scheduler or checkpoint.scheduler)
    # diffusers' transfer takes no notice of the checkpoint's choice.
    native_grid = request.sigma_grid == "native" or (checkpoint.use_native_flow_schedule and not request.hints)
    try:
        return _with_timesteps(template, request.sampling, checkpoint.profile.fixed_sigmas, native_grid)
    except UNSUITABLE as error:
        raise InputError(f"{request.name}: the scheduler cannot run this request ({error}). Change it.") from None


def _with_timesteps(template: Any, sampling: SamplingPart, fixed_sigmas: Sequence[float], native_grid: bool) -> Any:
    settings, steps = settings_of(template.config), sampling.num_inference_steps
    if sampling.sigma_grid == "native" and "use_karras_sigmas" in settings:
        settings["use_karras_sigmas"] = False
    shift = "flow_shift" if "flow_shift" in settings else "shift"
    if sampling.flow_shift not in (None, settings.get(shift)):
        settings[shift] = sampling.flow_shift
        if settings.get("use_karras_sigmas"):
            warn(f"{sampling.name}: flow_shift has no effect on Karras sigmas. Set sigma_grid to 'native'.")
    scheduler = _new_scheduler(type(template), settings)
    if fixed_sigmas:
        scheduler.set_timesteps(sigmas=list(fixed_sigmas))
    elif native_grid:
        first = 1 - 1 / settings["num_train_timesteps"]
        scheduler.set_timesteps(steps, sigmas=np.linspace(first, 0, steps + 1)[:-1])
    else:
        scheduler.set_timesteps(steps)
    if len(scheduler.timesteps) != steps:
        raise ValueError(f"it takes {len(scheduler.timesteps)} iterations for {steps} steps")
    # Left to find its place by timestep, it would skip a step whenever the first two round to one integer.
    scheduler.set_begin_index(0)
    return scheduler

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
    return [stream.with_noisy(draw(stream).to(stream.latents, copy=True)) for stream in streams]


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
        self._generator = generator

    def sigma(self, index: int) -> float:
        return self._levels[index]

    @functools.cached_property
    def _levels(self) -> list[float]:
        return torch.as_tensor(self._sigmas, dtype=torch.float64, device="cpu").tolist()

    def advance(self, latents: Tensor, velocity: Tensor, index: int) -> Tensor:
        """The result is the caller's to overwrite."""
        draws_noise = "generator" in inspect.signature(self.scheduler.step).parameters
        options = {"generator": self._generator} if draws_noise else {}
        moved = self.scheduler.step(velocity[None], self.timesteps[index], latents[None], return_dict=False, **options)
        return moved[0][0]


class _Coefficients(NamedTuple):  # Of one step of UniPC. They are floats on a CPU.
    ratio: Tensor | float  # Of its two sigmas.
    gain: Tensor | float  # Of the predicted clean latents.
    back: Tensor | float | None = None  # Where the step before began, in lengths of this one. Of the second order.
    of_slope: Tensor | float = 0.0  # The corrector's weight of this step's slope, if it has one,
    of_drop: Tensor | float = -0.5  # and of the next prediction's drop.


class UniPCSolver(Solver):
    """UniPC (Zhao et al., 2023) as the checkpoints set it. It gives diffusers' bits with far fewer operations."""

    _previous: tuple[_Coefficients, Any, Any, Any] | None = None

    @staticmethod
    def replaces(scheduler: Any) -> bool:
        return type(scheduler).__name__ == "UniPCMultistepScheduler" and UNIPC.items() <= scheduler.config.items()

    def advance(self, latents: Tensor, velocity: Tensor, index: int) -> Tensor:
        sigma, velocity = self.sigma(index), velocity.contiguous()
        before = self.sigma(index - 1) if 0 < index < len(self.timesteps) - 1 else None
        step = _coefficients(before, sigma, self.sigma(index + 1), latents.device)
        if not latents.is_cpu:
            return self._move(latents, velocity, sigma, step)
        # NumPy rounds alike, and takes half the time over so little work for each value. The loop reports overflows.
        with np.errstate(all="ignore"):
            return torch.from_numpy(self._move(latents.detach().numpy(), velocity.numpy(), sigma, step))

    def _move(self, latents: Any, velocity: Any, sigma: float, step: _Coefficients) -> Any:
        """For tensors or arrays."""
        clean = velocity * -sigma
        clean += latents
        if self._previous is None:
            result, slope = latents * step.ratio, None
        else:  # The corrector takes the step before again, from that step's first-order result and slope.
            last, drop, last_result, slope = self._previous
            drop -= clean
            result = drop * last.of_drop
            if slope is not None:
                slope *= last.of_slope
                result += slope
            result *= last.gain
            result += last_result
            del last_result  # Its memory is in the cache, and the next array gets it.
            result *= step.ratio
            slope = None
            if step.back is not None:
                drop /= step.back
                slope = drop
        self._previous = step, clean, result, slope
        result += clean * step.gain
        if slope is None:
            return result * 1  # A copy, as the next step reads it.
        moved = slope * (step.gain / 2)
        moved += result
        return moved


@functools.lru_cache(256)
def _coefficients(before: float | None, start: float, end: float, device: torch.device) -> _Coefficients:
    """In float32, on the latents' device and in diffusers' order, as the last bits depend on all three."""
    sigmas = upload(torch.tensor([before or start, start, end], device="cpu"), device)
    log_snr = [(1 - sigma).log() - sigma.log() for sigma in sigmas]
    h = log_snr[1] - log_snr[2]
    phi1 = h.expm1()
    values = [sigmas[2] / sigmas[1], (sigmas[2] - 1) * phi1]
    if before is not None:
        back = (log_snr[1] - log_snr[0]) / h
        phi2 = phi1 / h - 1
        phi3 = phi2 / h - 0.5
        one = torch.ones_like(back)
        powers = torch.stack([one, one, back, one]).view(2, 2)
        of_slope, of_rise = torch.linalg.solve_ex(powers, torch.stack([phi2, 2 * phi3]) / phi1).result
        values += [back, of_slope, -of_rise]
    return _Coefficients(*(value.item() if value.is_cpu else value for value in values))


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


def _new_scheduler(kind: Any, settings: dict[str, Any], **grid: Any) -> Any:
    """A copy of an unused one, as making one takes longer than a policy's small steps. Their histories are lists."""
    scheduler = copy.copy(_unused_scheduler(kind, pickle.dumps((settings, grid))))
    vars(scheduler).update({name: value.copy() for name, value in vars(scheduler).items() if type(value) is list})
    return scheduler


@functools.lru_cache(16)
def _unused_scheduler(kind: Any, pickled: bytes) -> Any:
    settings, grid = pickle.loads(pickled)
    scheduler = kind.from_config(settings)
    if grid:
        scheduler.set_timesteps(**grid)
    return scheduler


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
    grid: dict[str, Any] = {"num_inference_steps": steps}
    if fixed_sigmas:
        grid = {"sigmas": list(fixed_sigmas)}
    elif native_grid:
        first = 1 - 1 / settings["num_train_timesteps"]
        grid["sigmas"] = np.linspace(first, 0, steps + 1)[:-1]
    scheduler = _new_scheduler(type(template), settings, **grid)
    if len(scheduler.timesteps) != steps:
        raise ValueError(f"it takes {len(scheduler.timesteps)} iterations for {steps} steps")
    # Left to find its place by timestep, it would skip a step whenever the first two round to one integer.
    scheduler.set_begin_index(0)
    return scheduler

"""diffusers' schedulers: one private copy for each stream of each request, since they keep history."""

import inspect
from typing import Any

import diffusers
import numpy as np
import torch
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.errors import InputError, warn
from cosmos3.model.streams import upload
from cosmos3.request.schema import Request

MAX_TABLE = 100_000  # Schedulers build lists as long as their order and their count of timesteps.
# diffusers checks few of a scheduler's settings, so a bad one fails wherever it is first used.
UNSUITABLE = (TypeError, ValueError, AttributeError, LookupError, ArithmeticError, RuntimeError, ImportError)


def build_scheduler(config: dict[str, Any]) -> Any:
    name = str(config.get("_class_name"))
    cls = getattr(diffusers, name, None) if name.endswith("Scheduler") else None
    if not (isinstance(cls, type) and issubclass(cls, diffusers.SchedulerMixin)):
        raise InputError(f"scheduler: _class_name is {name!r}, which diffusers lacks. Use UniPCMultistepScheduler.")
    for key, value in settings_of(config).items():
        if isinstance(value, int | float) and key.endswith(("order", "steps")) and value > MAX_TABLE:
            raise InputError(f"scheduler: {key} is {value!r:.80}, but must be at most {MAX_TABLE:,}.")
    try:
        return getattr(diffusers, name).from_config(settings_of(config))
    except UNSUITABLE as error:
        raise InputError(f"scheduler: {name} does not take these settings ({error!s:.200}). Change them.") from None


def settings_of(config: Any) -> dict[str, Any]:
    """Without a distilled checkpoint's sigmas, which are in its profile, and which diffusers would warn of."""
    return {key: value for key, value in config.items() if key[:1] != "_" and key != "fixed_step_sampler_config"}


class Solver:
    def __init__(self, checkpoint: Checkpoint, request: Request, generator: torch.Generator, like: Any = None) -> None:
        """`like` is a scheduler whose class and config are used in place of the request's."""
        try:
            self.scheduler = _scheduled(
                like or build_scheduler(request.scheduler or checkpoint.scheduler), checkpoint, request
            )
        except InputError:
            raise
        except UNSUITABLE as error:
            raise InputError(f"{request.name}: the scheduler cannot run this request ({error}). Change it.") from None
        self._sigmas = getattr(self.scheduler, "sigmas", ())  # These stay on the host.
        stochastic = "generator" in inspect.signature(self.scheduler.step).parameters
        self._options = {"generator": generator} if stochastic else {}

    @property
    def timesteps(self) -> Tensor:
        return self.scheduler.timesteps

    def sigma(self, index: int) -> float:
        return float(self._sigmas[index])

    def advance(self, latents: Tensor, velocity: Tensor, index: int) -> Tensor:
        if type(self.scheduler) is diffusers.UniPCMultistepScheduler and self.scheduler.sigmas.device != latents.device:
            # It would copy six of them in every step, and wait for the GPU each time.
            self.scheduler.sigmas = upload(self.scheduler.sigmas, latents.device)
        step = self.scheduler.step
        return step(velocity[None], self.timesteps[index], latents[None], return_dict=False, **self._options)[0][0]


def _scheduled(template: Any, checkpoint: Checkpoint, request: Request) -> Any:
    settings, steps = settings_of(template.config), request.num_inference_steps
    if request.sigma_grid == "native" and "use_karras_sigmas" in settings:
        settings["use_karras_sigmas"] = False
    shift = "flow_shift" if "flow_shift" in settings else "shift"
    if request.flow_shift not in (None, settings.get(shift)):
        settings[shift] = request.flow_shift
        if settings.get("use_karras_sigmas"):
            warn(f"{request.name}: flow_shift has no effect on Karras sigmas. Set sigma_grid to 'native'.")
    scheduler = type(template).from_config(settings)
    if sigmas := checkpoint.profile.fixed_sigmas:
        scheduler.set_timesteps(sigmas=list(sigmas))
    # diffusers' transfer takes no notice of the checkpoint's choice.
    elif request.sigma_grid == "native" or (checkpoint.use_native_flow_schedule and not request.hints):
        first = 1 - 1 / settings["num_train_timesteps"]
        scheduler.set_timesteps(steps, sigmas=np.linspace(first, 0, steps + 1)[:-1])
    else:
        scheduler.set_timesteps(steps)
    if len(scheduler.timesteps) != steps:
        raise ValueError(f"it takes {len(scheduler.timesteps)} iterations for {steps} steps")
    # Left to find its place by timestep, it would skip a step whenever the first two round to one integer.
    scheduler.set_begin_index(0)
    return scheduler

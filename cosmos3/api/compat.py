"""The parts of diffusers' pipeline surface that are not the call itself."""

import threading
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from torch import Tensor

from cosmos3.errors import InputError
from cosmos3.pipelines.loop import State

_MEMORY = "pass max_memory= to from_pretrained: the memory plan then offloads and tiles as needed"
DONE_ANOTHER_WAY = {
    "enable_model_cpu_offload": _MEMORY,
    "enable_sequential_cpu_offload": _MEMORY,
    "enable_group_offload": _MEMORY,
    "enable_vae_tiling": _MEMORY,
    "enable_attention_slicing": _MEMORY,
    "vae": _MEMORY,
    "enable_cache": "pass sea_cache= to the call",
    "transformer": "pass sea_cache= to the call for caching, and compile=True or max_memory= to from_pretrained",
}


@dataclass
class _Running:
    state: State | None = None
    interrupt: bool = False


class DiffusersSurface:
    """What step callbacks read and set on the pipeline. Each thread sees its own call."""

    def __init__(self) -> None:
        self._threads = threading.local()
        self._progress: dict[str, Any] = {}

    def __getattr__(self, name: str) -> NoReturn:
        instead = f" Instead, {DONE_ANOTHER_WAY[name]}." if name in DONE_ANOTHER_WAY else ""
        raise AttributeError(f"Cosmos3Pipeline has no {name}.{instead}")

    def set_progress_bar_config(self, **options: Any) -> None:
        """Options for tqdm, such as `disable=True`."""
        self._progress = options

    @property
    def _running(self) -> _Running:
        return vars(self._threads).setdefault("running", _Running())

    @property
    def interrupt(self) -> bool:
        return self._running.interrupt

    @property
    def _interrupt(self) -> bool:
        return self.interrupt

    @_interrupt.setter
    def _interrupt(self, value: bool) -> None:
        self._running.interrupt = value

    @property
    def num_timesteps(self) -> int | None:
        return None if (state := self._running.state) is None else state.total_steps

    @property
    def current_timestep(self) -> Tensor | None:
        state = self._running.state
        return None if state is None else state.solvers[0].timesteps[state.chunk_step - 1]

    @property
    def guidance_scale(self) -> float | None:
        return None if (state := self._running.state) is None else state.request.guidance_scale

    @property
    def _guidance_scale(self) -> float | None:
        return self.guidance_scale

    @_guidance_scale.setter
    def _guidance_scale(self, value: float) -> None:
        raise InputError("Guidance cannot be changed during a call. Pass guidance_interval=(low, high) to the call.")

    @property
    def do_classifier_free_guidance(self) -> bool:
        return self.guidance_scale not in (None, 1)

    def _call_back(self, callback: Any, names: list[str], state: State) -> bool:
        """Run `callback_on_step_end`, and return whether it asked to stop."""
        vision = state.streams[0]
        running = self._threads.running = _Running(state)
        try:
            changed = callback(self, state.index - 1, self.current_timestep, dict.fromkeys(names, vision.latents))
        finally:
            self._threads.running = _Running()
        if changed and "latents" in changed:
            state.streams = [replace(vision, latents=changed["latents"].float()), *state.streams[1:]]
        return running.interrupt

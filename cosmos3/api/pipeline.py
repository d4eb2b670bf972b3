"""The pipeline: diffusers' call and surface, over an engine that runs on the caller's thread."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from tqdm.auto import tqdm

from cosmos3.api import call
from cosmos3.api.engine import Cosmos3Output, Frontend
from cosmos3.engine.interface import Engine, MediaJob
from cosmos3.engine.loader import Capacity, Loader
from cosmos3.engine.local import InlineEngine
from cosmos3.errors import InputError, suggest, warn
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.solver import build_scheduler
from cosmos3.pipelines.state import State
from cosmos3.request.sources import ConfigSource, parse_source, stack
from cosmos3.runtime.codecs import SoundCodec
from cosmos3.runtime.model import Model
from cosmos3.runtime.placement import Placement

OUTPUT_TYPES = {"pil": "pil", "np": "np", "pt": "pt", "latent": "latents"}  # diffusers' names, and the engine's.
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


class Cosmos3Outputs(list[Cosmos3Output]):
    """One output for each of a list of prompts. A list of one also reads as its output, as in diffusers."""

    def __getattr__(self, name: str) -> Any:
        if len(self) == 1 and not name.startswith("__"):
            return getattr(self[0], name)
        raise AttributeError(f"A list of prompts gives a list of outputs. Use outputs[i].{name}.")


class _Callback(threading.local):
    """What a step callback reads and sets on the pipeline. Each thread sees its own call."""

    state: State | None = None
    interrupt = False


class Cosmos3Pipeline(Frontend):
    """Generates video, images, sound and actions, on the thread that calls it. Threads may share one.

    A script for diffusers' `Cosmos3OmniPipeline` runs once you change the class name, and the same `generator` gives
    the same result. A scheduler that you assign to `pipe.scheduler` takes effect and is recorded. In place of
    diffusers' methods for offloading, tiling and caching, pass `max_memory` to `from_pretrained` and `sea_cache` to the
    call.
    """

    engine: InlineEngine

    def __init__(
        self, engine: InlineEngine, loader: Loader | None = None, defaults: ConfigSource | None = None
    ) -> None:
        super().__init__(engine, loader, defaults)
        self.scheduler = build_scheduler(engine.checkpoint.scheduler)
        self._own_scheduler = call.scheduler_config(self.scheduler)
        self._callback = _Callback()
        self._progress: dict[str, Any] = {}

    def __call__(
        self,
        prompt: str | Sequence[str] | None = None,
        negative_prompt: str | Sequence[str] | None = None,
        image: Any = None,
        video: Any = None,
        condition_frame_indexes_vision: Iterable[int] | None = None,
        condition_video_keep: str | None = None,
        num_frames: int | None = None,
        height: int | None = None,
        width: int | None = None,
        fps: float | None = None,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        *,
        seed: int | None = None,
        additional_config: Mapping[str, Any] | None = None,
        generator: torch.Generator | Sequence[torch.Generator] | None = None,
        action: Any = None,
        control_videos: Mapping[str, Any] | None = None,
        latents: Tensor | None = None,
        sound_latents: Tensor | None = None,
        action_latents: Tensor | None = None,
        output_type: str = "pil",
        return_dict: bool = True,
        callback_on_step_end: Callable[..., dict[str, Any] | None] | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
        enable_safety_check: bool = True,
        mixed_precision_format: str | None = None,
        mixed_precision_first_steps: int | None = None,
        mixed_precision_last_steps: int | None = None,
        mixed_precision_reasoner_policy: str | None = None,
        **fields: Any,
    ) -> Any:
        """Generate a `Cosmos3Output`, from diffusers' keywords and any [request field](request-fields.md).

        `image` and `video` may also be paths, `seed` may take the place of `generator`, and `additional_config` holds a
        precision policy. The call differs from that of diffusers in these ways:

        - A list of prompts gives a list of outputs, whose seeds count up, where diffusers uses only the first. `image`
          or `video` may then hold one for each prompt. A single one serves them all, and a flat list of frames is one
          video.
        - A `num_frames` that is not 4k + 1 is rounded up with a warning, where diffusers shortens the clip.
        - An image or a video still conditions the clip when `latents` are given.
        - Actions of another length than the chunk are refused, where diffusers pads or cuts them.
        - A control token in a prompt, such as `<|im_end|>`, stays text.
        """
        if output_type not in OUTPUT_TYPES:
            raise InputError(f"{call.SOURCE}: output_type is {output_type!r}. {suggest(output_type, OUTPUT_TYPES)}")
        names = list(getattr(callback_on_step_end, "tensor_inputs", callback_on_step_end_tensor_inputs))
        if set(names) - {"latents"}:
            raise InputError(f"{call.SOURCE}: callback_on_step_end_tensor_inputs is {names}. Only 'latents' exists.")
        if seed is not None and generator is not None:
            raise InputError(f"{call.SOURCE}: seed and generator are both given. Keep one.")
        named = {
            "condition_frame_indexes_vision": condition_frame_indexes_vision,
            "condition_video_keep": condition_video_keep,
            "num_frames": num_frames,
            "height": height,
            "width": width,
            "fps": fps,
            "num_inference_steps": num_inference_steps,
            "guidance_scale": guidance_scale,
            "seed": seed,
        }
        fields |= {name: value for name, value in named.items() if value is not None}
        start = {"vision": latents, "sound": sound_latents, "action": action_latents}
        inputs = Inputs(start={kind: x for kind, x in start.items() if x is not None}, scheduler=self.scheduler)
        if action is not None:
            if image is not None or video is not None:
                raise InputError(f"{call.SOURCE}: with action, give the image or video inside it.")
            fields |= call.action_fields(action, fields)
            image, video = action.image, action.video
        hints, controls = call.take_controls(control_videos)
        media = call.media_per_prompt(fields, image, video, prompt)
        checkpoint = self.engine.checkpoint
        amended = call.policy_from_keywords(
            self.defaults.fields.get("policy", checkpoint.profile.policy),
            mixed_precision_format,
            mixed_precision_first_steps,
            mixed_precision_last_steps,
            mixed_precision_reasoner_policy,
        )
        given = call.parse_call(fields | amended | {"additional_config": additional_config})
        inputs = replace(inputs, control_videos=controls)
        given = self.over_defaults(call.with_controls(given, hints))
        samples = call.samples(checkpoint, prompt, negative_prompt, generator, given, media, inputs)
        if samples[0][0].rollout and (callback_on_step_end or not return_dict):
            raise InputError(
                f"{call.SOURCE}: rollout cannot go with callback_on_step_end, which may change the latents, or with "
                "return_dict=False, which has no place for the trajectory. Remove one."
            )

        outputs: list[Any] = []
        for request, inputs in samples:
            job = MediaJob(request, inputs, output=OUTPUT_TYPES[output_type], guardrails=enable_safety_check)
            output = self._run(job, callback_on_step_end, names)
            as_tuple = (output.video, output.sound, output.action) if action else (output.video, output.sound)
            outputs.append(output if return_dict else as_tuple)
        return Cosmos3Outputs(outputs) if isinstance(prompt, list | tuple) else outputs[0]

    def to(
        self, device: str | int | torch.device | torch.dtype | None = None, dtype: torch.dtype | None = None
    ) -> Self:
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        engine, old = self.engine, self.engine.model.placement
        device = old.device if device is None else device
        new = Placement.choose(device, dtype or old.dtype, old.max_memory, old.compile, old.layout)
        new.require_present()
        if new != old:
            self.engine = InlineEngine(Model(engine.checkpoint, new), engine.guardrail, engine.capacity)
            self.loader = self.loader and replace(self.loader, placement=new)
            engine.guardrail.device = new.device
        return self

    @classmethod
    def _host(cls, placement: Placement, **hosting: Any) -> Callable[[Loader], Engine]:
        super()._host(placement, **hosting)
        return start_inline

    def over_defaults(self, given: ConfigSource) -> ConfigSource:
        # A scheduler that was assigned to the pipeline is a default too.
        assigned = {}
        config = call.scheduler_config(self.scheduler)
        if config != self._own_scheduler:
            assigned = {"scheduler": config, "flow_shift": config.get("flow_shift", config.get("shift"))}
        return stack([self.defaults, parse_source(assigned, "pipe.scheduler"), given], call.SOURCE)

    def _run(self, job: MediaJob, callback: Callable[..., Any] | None, names: list[str]) -> Cosmos3Output:
        """With a progress bar, and with tensors where diffusers returns them."""

        def after_step(state: State) -> bool:
            if state.trace:
                bar.set_postfix_str(state.trace[-1], refresh=False)
            bar.update()
            return callback is not None and self._call_back(callback, names, state)

        options: dict[str, Any] = {"total": job.request.total_steps, "unit": "step", "desc": job.request.name}
        with tqdm(**options | self._progress) as bar:
            output = Cosmos3Output.of(self.engine.generate(job, after_step))
        if job.output == "latents":
            output.video = torch.from_numpy(output.video).to(self.device)
        if output.sound is not None and self.sound_tokenizer is not None:
            output.sound = torch.from_numpy(output.sound).to(self.device, self.sound_tokenizer.tokenizer.dtype)
        if output.action is not None:
            output.action = [torch.from_numpy(output.action)]
        return output

    def _call_back(self, callback: Callable[..., Any], names: list[str], state: State) -> bool:
        """Run `callback_on_step_end`, and return whether it asked to stop."""
        vision = state.streams[0]
        self._callback.state = state
        try:
            changed = callback(self, state.index - 1, self.current_timestep, dict.fromkeys(names, vision.latents))
            if changed and "latents" in changed:
                state.streams = [replace(vision, latents=changed["latents"].float()), *state.streams[1:]]
            return self.interrupt
        finally:
            self._callback.state = None
            self._callback.interrupt = False

    # The rest is what scripts and callbacks for diffusers expect of a pipeline.

    def __getattr__(self, name: str) -> NoReturn:
        instead = f" Instead, {DONE_ANOTHER_WAY[name]}." if name in DONE_ANOTHER_WAY else ""
        raise AttributeError(f"Cosmos3Pipeline has no {name}.{instead}")

    def set_progress_bar_config(self, **options: Any) -> None:
        """Set the progress bar's options for tqdm, such as `disable=True`."""
        self._progress = options

    @property
    def device(self) -> torch.device:
        return self.engine.model.device

    @property
    def dtype(self) -> torch.dtype:
        return self.engine.model.placement.dtype

    @property
    def sound_tokenizer(self) -> SoundCodec | None:
        """The codec for sound, if the checkpoint has one. Its `config` holds the `sampling_rate`."""
        return self.engine.model.sound

    @property
    def num_timesteps(self) -> int | None:
        state = self._callback.state
        return None if state is None else state.total_steps

    @property
    def current_timestep(self) -> Tensor | None:
        state = self._callback.state
        return None if state is None else state.solvers[0].timesteps[state.chunk_step - 1].clone()

    @property
    def do_classifier_free_guidance(self) -> bool:
        return self.guidance_scale not in (None, 1)

    @property
    def guidance_scale(self) -> float | None:
        state = self._callback.state
        return None if state is None else state.request.guidance_scale

    @guidance_scale.setter
    def guidance_scale(self, value: float) -> None:
        raise InputError("Guidance cannot be changed during a call. Pass guidance_interval=(low, high) to the call.")

    @property
    def interrupt(self) -> bool:
        return self._callback.interrupt

    @interrupt.setter
    def interrupt(self, value: bool) -> None:
        self._callback.interrupt = value

    _guidance_scale, _interrupt = guidance_scale, interrupt  # diffusers' callbacks set these.


def start_inline(loader: Loader) -> InlineEngine:
    if loader.capacity.max_queue != Capacity.max_queue:
        warn("from_pretrained: max_queue has no effect, as a pipeline runs each call at once.")
    guardrail = loader.guardrail  # It too may fail, so it comes before the weights.
    return InlineEngine(Model(loader.checkpoint, loader.placement), guardrail, loader.capacity)

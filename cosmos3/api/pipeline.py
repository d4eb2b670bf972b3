"""The Python entry point."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from cosmos3.api import call
from cosmos3.api.compat import DiffusersSurface
from cosmos3.api.guardrail import Guardrail
from cosmos3.api.loader import Loader
from cosmos3.api.output import OUTPUT_TYPES, Cosmos3Output, Cosmos3Outputs, as_output_type
from cosmos3.api.rollout import Rollout
from cosmos3.api.run import run
from cosmos3.errors import InputError, suggest
from cosmos3.parallel.workers import lead_or_follow
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.solver import build_scheduler
from cosmos3.quant.tuned import read_policy
from cosmos3.request.resolve import resolve_defaults
from cosmos3.request.sources import ConfigSource, parse_source, stack
from cosmos3.runtime.codecs import SoundCodec
from cosmos3.runtime.model import Model
from cosmos3.runtime.placement import Placement


class Cosmos3Pipeline(DiffusersSurface):
    """Generates video, images, sound and actions. Make one with `from_pretrained`; threads may share it."""

    def __init__(self, model: Model, standing: ConfigSource, guardrail: Guardrail) -> None:
        super().__init__()
        self._model, self._standing, self._guardrail = model, standing, guardrail
        self.scheduler = build_scheduler(model.checkpoint.scheduler)
        self._own_scheduler = call.scheduler_config(self.scheduler)

    @classmethod
    def from_pretrained(
        cls,
        path_or_hub_name: str | os.PathLike[str] | None = None,
        *,
        revision: str | None = None,
        device: str | int | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        additional_config: Mapping[str, Any] | None = None,
        enable_safety_checker: bool | None = None,
        max_memory: str | int | None = None,
        compile: bool = False,
        parallel: str | Mapping[str, int] | None = None,
        safety_checker: Any = None,
        torch_dtype: torch.dtype | None = None,
        device_map: str | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Load a folder, a Hub repository, "tiny-world" or "tiny-sim". With no name, load tiny-world in FP8.

        With `parallel`, under `torchrun`, this returns only on rank 0. The others work for it, and exit when it does.
        """
        if device_map not in (None, "auto", "cpu") and not str(device_map).startswith("cuda"):
            raise InputError(f"device_map is {device_map!r}. Name one device, and pass max_memory= to fit it.")
        placement = Placement.choose(
            device_map if device is None else device, dtype or torch_dtype, max_memory, compile, parallel
        )
        placement.require_present()
        lead_or_follow(placement.layout, placement.device)
        standing = _policy_source(additional_config, "from_pretrained")
        hub = {"token": token, "local_files_only": local_files_only, "cache_dir": cache_dir}
        loader = Loader.open(path_or_hub_name, revision, placement, enable_safety_checker, None, safety_checker, **hub)
        resolve_defaults(standing, "python", loader.checkpoint.profile)  # Refuses a policy that does not suit it.
        guardrail = loader.guardrail  # It too may fail, so it comes before the weights.
        return cls(Model(loader.checkpoint, placement), standing, guardrail)

    @property
    def device(self) -> torch.device:
        return self._model.device

    @property
    def dtype(self) -> torch.dtype:
        return self._model.placement.dtype

    @property
    def sound_tokenizer(self) -> SoundCodec | None:
        """Its `config` holds the `sampling_rate`."""
        return self._model.sound

    def to(
        self, device: str | int | torch.device | torch.dtype | None = None, dtype: torch.dtype | None = None
    ) -> Self:
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        old = self._model.placement
        new = Placement.choose(
            old.device if device is None else device, dtype or old.dtype, old.max_memory, old.compile, old.layout
        )
        new.require_present()
        if new != old:
            self._model = Model(self._model.checkpoint, new)
            self._guardrail.device = new.device
        return self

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
        """Generate, with the keywords of diffusers' `Cosmos3OmniPipeline` and any field of docs/requests.md.

        Returns a `Cosmos3Output`, or a list of them for a list of prompts, whose seeds count up from `seed`.
        With such a list, `image` or `video` may hold one for each prompt.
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
        amended = call.policy_from_keywords(
            self._standing.fields.get("policy", self._model.checkpoint.profile.policy),
            mixed_precision_format,
            mixed_precision_first_steps,
            mixed_precision_last_steps,
            mixed_precision_reasoner_policy,
        )
        _policy_source(additional_config, call.SOURCE)
        given = parse_source(fields | amended | {"additional_config": additional_config}, call.SOURCE)
        inputs = replace(inputs, control_videos=controls)
        given = self._under_standing(call.with_controls(given, hints))
        samples = call.samples(self._model.checkpoint, prompt, negative_prompt, generator, given, media, inputs)
        if samples[0][0].rollout and (callback_on_step_end or not return_dict):
            raise InputError(
                f"{call.SOURCE}: rollout cannot go with callback_on_step_end, which may change the latents, or with "
                "return_dict=False, which has no place for the trajectory. Remove one."
            )

        guardrail = self._guardrail if enable_safety_check else Guardrail()
        after_step = functools.partial(self._call_back, callback_on_step_end, names) if callback_on_step_end else None
        outputs: list[Any] = []
        for request, inputs in samples:
            result, record = run(self._model, request, inputs, guardrail, self._progress, after_step)
            pictures = result.latents if output_type == "latent" else as_output_type(result.frames, output_type)
            actions = None if result.action is None else [result.action]
            output = Cosmos3Output(
                pictures, result.sound, actions, record["precision_trace"], record, result.trajectory
            )
            outputs.append(output if return_dict else (pictures, result.sound, actions)[: 3 if action else 2])
        return Cosmos3Outputs(outputs) if isinstance(prompt, list | tuple) else outputs[0]

    def rollout(
        self, prompt: str | None = None, *, image: Any = None, seed: int | None = None, **fields: Any
    ) -> Rollout:
        """Run one prompt chunk after chunk: a simulator, a robot's closed loop, or a long clip. It takes any field."""
        _policy_source(fields.get("additional_config"), call.SOURCE)
        given = self._under_standing(call.rollout_source(prompt, seed, fields))
        return Rollout(self._model, self._guardrail, given, image)

    def _under_standing(self, given: ConfigSource) -> ConfigSource:
        """`given` on top of what was set on the pipeline: its policy, and a scheduler if one was assigned."""
        assigned = {}
        if (config := call.scheduler_config(self.scheduler)) != self._own_scheduler:
            assigned = {"scheduler": config, "flow_shift": config.get("flow_shift", config.get("shift"))}
        return stack([self._standing, parse_source(assigned, "pipe.scheduler"), given], call.SOURCE)


def _policy_source(additional_config: Mapping[str, Any] | None, source: str) -> ConfigSource:
    if isinstance(additional_config, Mapping):
        read_policy(additional_config)  # In Python a bad policy raises what `Cosmos3MixedPrecisionConfig` raises.
    return parse_source({"additional_config": additional_config}, source)

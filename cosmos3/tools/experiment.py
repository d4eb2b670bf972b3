"""What `compare` and `tune` share: samples, a checkpoint, its reference, and making and timing one clip."""

import time
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cosmos3.batch.planning import Planner
from cosmos3.batch.samples import Overrides, for_each, load_samples, resolve_samples
from cosmos3.checkpoint.config import Checkpoint, open_checkpoint
from cosmos3.checkpoint.source import locate
from cosmos3.errors import InputError
from cosmos3.media.atomic import check_writable
from cosmos3.media.pixels import to_bytes
from cosmos3.model.generator import PassPlan
from cosmos3.pipelines import loop
from cosmos3.pipelines.attention import AttentionSchedule
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.precision import PrecisionSchedule
from cosmos3.pipelines.resolve import read_inputs
from cosmos3.quant.policy import Cosmos3MixedPrecisionConfig
from cosmos3.request.files import Sample
from cosmos3.request.schema import NO_SPEEDUPS, Request
from cosmos3.request.sources import ConfigSource, stack
from cosmos3.request.types import MAX_STEPS
from cosmos3.runtime.model import Model
from cosmos3.runtime.placement import Placement

ALL_A16 = Cosmos3MixedPrecisionConfig(first_steps=MAX_STEPS, last_steps=0)


class Experiment:
    """Checks all that it can without weights."""

    def __init__(
        self, checkpoint: Checkpoint, placement: Placement, overrides: Overrides, files: list[str], dense: str | None
    ) -> None:
        if not files and "prompt" not in overrides.flags.fields:
            raise InputError("There are no samples. Give sample files with -i, or --prompt TEXT.")
        placement.require_present()
        self.checkpoint, self.placement, self.overrides = checkpoint, placement, overrides
        self.reference = checkpoint
        if dense is not None:
            self.reference = open_checkpoint(locate(dense))
            if not self.reference.quantization.is_dense:
                raise InputError(f"--reference {dense} is quantized. Give the dense one, or none to use all-A16.")
            self.check_architecture(self.reference, f"--reference {dense}")
        elif checkpoint.quantization.at_load:
            self.reference = open_checkpoint(checkpoint.source)
        self.samples = load_samples(files) or [Sample(ConfigSource("the command line"), "sample")]
        self.requests = self.requests_under()
        self._planners: dict[Hashable, Planner] = {}
        self.records = self.dry_run(checkpoint, self.requests)

    def requests_under(self, *configs: ConfigSource, checkpoint: Checkpoint | None = None) -> list[Request]:
        overrides = replace(self.overrides, flags=stack([self.overrides.flags, *configs], "the flags"))
        return resolve_samples(self.samples, overrides, (checkpoint or self.checkpoint).profile)

    def dry_run(self, checkpoint: Checkpoint, requests: list[Request], source: str = "") -> list[dict[str, Any]]:
        """The records that the requests would leave. It refuses, and warns of, what `generate` would."""
        planner = self._planners.setdefault(checkpoint.weights_key, Planner(checkpoint, self.placement, dry_run=False))
        plans = for_each(requests, lambda request: planner.request(request, source or request.name))
        for plan in plans:
            filled = plan.request.with_fields(**{name: plan.record[name] for name in plan.from_media})
            AttentionSchedule.of(checkpoint, self.placement, filled)
        return [plan.record for plan in plans]

    def check_architecture(self, other: Checkpoint, source: str) -> None:
        if (other.model, other.vae) != (self.checkpoint.model, self.checkpoint.vae):
            raise InputError(
                f"{source}: has another architecture than {self.checkpoint.source.name}, so their clips would have "
                "nothing in common. Use checkpoints made from one model, and give one of them with --model."
            )

    def check_output(self, path: Path, suffixes: Sequence[str], overwrite: bool, *other_inputs: str) -> None:
        if path.suffix.lower() not in suffixes:
            raise InputError(f"{path}: the file name must end in {' or '.join(suffixes)}.")
        configs = [self.overrides.config, self.overrides.flags, *(sample.config for sample in self.samples)]
        inputs: list[Path | str | None] = [
            *other_inputs,
            self.overrides.config_file,
            *(sample.file for sample in self.samples),
        ]
        inputs += [named for config in configs for named in config.paths]
        inputs += [named for request in self.requests for named in request.media_paths.values()]
        if path.resolve() in {Path(each).resolve() for each in inputs if each is not None}:
            raise InputError(f"{path}: is an input, and would be overwritten. Choose another output with -o.")
        check_writable(path, overwrite)


@dataclass(frozen=True)
class Trial:
    frames: np.ndarray  # uint8 [frames, height, width, 3]
    action: Tensor | None
    steps: list[Tensor]  # All noisy latents after each step, flattened.
    trace: list[str]
    passes: int
    seconds: float  # Of the denoising alone.
    clip_seconds: float  # Of the whole clip: encoding the inputs, reading the prompt, denoising and decoding.


def exact(checkpoint: Checkpoint, request: Request) -> Request:
    """The request without anything lossy that can be turned off."""
    policy = None if checkpoint.quantization.policy is None else ALL_A16
    return request.with_fields(policy=policy, **NO_SPEEDUPS)


class Models:
    """They take turns on the device, since a memory plan counts on all of it."""

    def __init__(self, checkpoints: Iterable[Checkpoint], placement: Placement) -> None:
        distinct = {checkpoint.weights_key: checkpoint for checkpoint in checkpoints}
        self._models = {key: Model(checkpoint, placement) for key, checkpoint in distinct.items()}
        self._current: Model | None = None
        self._warm: set[Hashable] = set()  # The kinds of pass that it has run.

    def on_device(self, checkpoint: Checkpoint) -> Model:
        model = self._models[checkpoint.weights_key]
        if self._current and self._current is not model:
            self._current.residency.evict()
            self._warm.clear()
        self._current = model
        return model

    def run(self, checkpoint: Checkpoint, request: Request) -> Trial:
        """The times are those of a warm model, without reading or writing files."""
        model = self.on_device(checkpoint)
        request, inputs = read_inputs(request, checkpoint)
        self._warm_up(model, request, inputs)
        began = now(model.device)
        state = loop.prepare(model, request, inputs)
        for _ in model.blocks["generator"]:  # Under a tight memory plan, some left for the last clip's decoding.
            pass
        preparing = now(model.device) - began
        denoising, steps = 0.0, []
        while not state.done:
            began = now(model.device)
            loop.step(model, [state])
            denoising += now(model.device) - began
            steps.append(noisy_latents(state))
        began = now(model.device)
        frames, action = decoded(model, state)
        decoding = now(model.device) - began
        return Trial(frames, action, steps, state.trace, state.passes, denoising, preparing + denoising + decoding)

    def _warm_up(self, model: Model, request: Request, inputs: Inputs) -> None:
        """Run each new kind of pass, and decode: first runs load weights, compile and pick kernels."""
        policy = PrecisionSchedule.of(request, model.weights.formats, model.device)
        attention = AttentionSchedule.of(model.checkpoint, model.placement, request)
        precisions = map(policy.at, range(request.num_inference_steps))
        plans = {PassPlan(precision, attention.at(step, precision)) for step, precision in enumerate(precisions)}
        shape = request.mode, request.size, request.chunk_frames, request.num_controls, request.enable_sound
        work = shape, request.lora_path, request.guidance_scale, request.guidance_rounding, policy.reasoner
        if new := [plan for plan in plans if (work, plan) not in self._warm]:
            state = loop.prepare(model, request, inputs)
            for plan in new:
                loop.velocities(model, [state], plan)
            loop.step(model, [state])  # For the solver.
            decoded(model, state)
            self._warm.update((work, plan) for plan in new)


def noisy_latents(state: loop.State) -> Tensor:
    return torch.cat([stream.latents.flatten() for stream in state.streams if not stream.is_given]).cpu()


def decoded(model: Model, state: loop.State) -> tuple[np.ndarray, Tensor | None]:
    result = loop.finish(model, state)
    return np.concatenate([to_bytes(chunk) for chunk in result.frames]), result.action


def now(device: torch.device) -> float:
    """The time, once the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()

"""Evidence that a checkpoint runs correctly here: one step beside diffusers, and the thresholds in NVIDIA's samples."""

import copy
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from accelerate.hooks import attach_align_device_hook
from diffusers import Cosmos3OmniPipeline, Cosmos3OmniTransformer
from PIL import Image
from torch import Tensor

from cosmos3.checkpoint.causal import without_causal_marks
from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.export import transformer_config
from cosmos3.checkpoint.shards import Shards
from cosmos3.engine.interface import Conversation, MediaJob, TextJob
from cosmos3.engine.local import InlineEngine
from cosmos3.errors import InputError
from cosmos3.media.pixels import frame_size
from cosmos3.media.read import video_frames, video_timing
from cosmos3.model.generator import PassPlan
from cosmos3.model.streams import FRAMES_PER_LATENT
from cosmos3.pipelines import loop
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.modes.action import first_window
from cosmos3.pipelines.modes.robot import fit_canvas
from cosmos3.pipelines.resolve import read_inputs, resolve
from cosmos3.pipelines.solver import build_scheduler, settings_of
from cosmos3.quant.precision import A16
from cosmos3.request.documents import parse_json, read_text
from cosmos3.request.files import Sample
from cosmos3.request.locations import is_url, local_file, media_kind
from cosmos3.request.profile import ModelProfile
from cosmos3.request.schema import Request
from cosmos3.request.sources import parse_source
from cosmos3.request.text import Sampling
from cosmos3.runtime.model import Model
from cosmos3.tools.metrics import psnr, relative_l2

PROMPT = "A robot arm lifts a red cup from a wooden table."
LATENT_GRID = (2, 6, 8)  # Time, height, width: small, since reading the weights is what costs.
SHORT_CLIP = (17, 12, 20)  # Frames, and latents in height and width: 320x192 in Nano.
FLOAT32_TOLERANCE = 1e-3  # Far above the effect of summing in another order, far below that of one wrong tensor.
# The same for both sides, so that what differs is the transformer; a distilled schedule could not take one step.
SCHEDULER = {"_class_name": "UniPCMultistepScheduler", "prediction_type": "flow_prediction", "use_flow_sigmas": True}
# NVIDIA's framework stores Nano's logits for this question in its tests. The first token leads the next by 4.8.
NANO_NAME = re.compile(r"Cosmos3-Nano(-FP8)?", re.IGNORECASE)
NANO_WIDTH = 4096
NANO_QUESTION = "Describe a modern robotics research laboratory in one sentence."
NANO_FIRST_TOKEN, NANO_LEAD = 32, 4.8125
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Check:
    name: str
    value: float
    limit: float
    higher_is_better: bool = False

    @property
    def passed(self) -> bool:
        return self.value >= self.limit if self.higher_is_better else self.value <= self.limit

    def __str__(self) -> str:
        bound = "at least" if self.higher_is_better else "at most"
        return f"{self.value:.3g}, {bound} {self.limit:.3g}: {'pass' if self.passed else 'FAIL'}"


def short_clip(request: Request, checkpoint: Checkpoint) -> Request:
    """The default request, cut down so that it is quick to run three times."""
    frames, height, width = SHORT_CLIP
    unit = checkpoint.profile.pixels_per_latent
    limits = {"num_frames": frames, "height": height * unit, "width": width * unit}
    size = {name: min(getattr(request, name) or limit, limit) for name, limit in limits.items()}
    return request.with_fields(**size, prompt=request.prompt or PROMPT)


def compare_with_diffusers(model: Model) -> Check:
    """The velocity of one A16 step against diffusers' in float32, on the same weights dequantized."""
    own = model.checkpoint.profile
    unit = own.pixels_per_latent
    model = copy.copy(model)  # The same weights, without the defaults that only one side would read.
    model.checkpoint = replace(
        model.checkpoint,
        scheduler=SCHEDULER,
        use_native_flow_schedule=False,
        profile=ModelProfile(own.name, pixels_per_latent=unit),
    )
    time, height, width = LATENT_GRID
    call = {
        "prompt": PROMPT,
        "num_frames": FRAMES_PER_LATENT * (time - 1) + 1,
        "height": height * unit,
        "width": width * unit,
        "num_inference_steps": 1,
        "guidance_scale": 1.0,
    }
    request = resolve(parse_source(call | {"seed": 0}, "doctor"), "python", model.checkpoint.profile)
    state = loop.prepare(model, request, Inputs())
    ours = loop.velocities(model, [state], PassPlan(A16))[0][0].cpu()
    model.residency.evict()  # Makes room for diffusers.
    noise, dtype = state.streams[0].latents, model.placement.dtype
    exact = _diffusers_velocity(model, torch.float32, call, noise)
    limit = FLOAT32_TOLERANCE
    if dtype != torch.float32:  # What 16 bits cost depends on the weights, so diffusers' own loss sets the limit.
        limit += 2 * relative_l2(_diffusers_velocity(model, dtype, call, noise), exact)
    return Check("relative L2", relative_l2(ours.flatten(), exact), limit)


def compare_first_token(model: Model) -> Check | None:
    """Only for a checkpoint with Nano's name and width, as a fine-tuned one may answer otherwise."""
    if not NANO_NAME.fullmatch(Path(model.checkpoint.source.name).name) or model.config.hidden_size != NANO_WIDTH:
        return None
    question = Conversation([{"role": "user", "content": NANO_QUESTION}])
    job = TextJob(question, Sampling(max_tokens=1, temperature=0, logprobs=20))
    [answer] = InlineEngine(model).submit(job).result()
    logprobs = {token.id: token.logprob or 0.0 for token in answer.tokens[0].likeliest}
    own = logprobs.pop(NANO_FIRST_TOKEN, -math.inf)
    # Half of the lead leaves room for other kernels and for quantized weights.
    return Check("lead in logits", own - max(logprobs.values()), NANO_LEAD / 2, higher_is_better=True)


def _diffusers_velocity(model: Model, dtype: torch.dtype, call: dict[str, Any], noise: Tensor) -> Tensor:
    pipe = diffusers_pipeline(model, dtype)
    seen = []
    pipe.transformer.register_forward_hook(lambda _, __, outputs: seen.append(outputs[0][0]))
    pipe(**call, latents=noise.clone(), output_type="latent")
    return seen[0].flatten().cpu()


class Dequantized(Mapping[str, Tensor]):
    """Each tensor as a dense checkpoint would hold it. It shares no code with the linears that it is to check."""

    def __init__(self, shards: Shards) -> None:
        self.shards = shards

    def __getitem__(self, key: str) -> Tensor:
        names = (key + ending for ending in ("", "_scale", "_scale_2", "_levels", "_zeros", "_rotation"))
        stored = self.shards.read(name for name in names if name in self)
        if (scale := stored.get(f"{key}_scale")) is None:
            return stored[key]
        if f"{key}_levels" in stored:
            values = stored[f"{key}_levels"][stored[key].int()].view(*scale.shape, -1) * scale[..., None]
            values += stored.get(f"{key}_zeros", torch.zeros(1))[..., None]
        elif stored[key].dtype == torch.uint8:
            codes = torch.stack((stored[key] & 15, stored[key] >> 4), -1).view(*scale.shape, -1)
            values = torch.tensor([*E2M1, *(-value for value in E2M1)])[codes.int()]
            values *= (scale.float() * stored[f"{key}_scale_2"])[..., None]
        else:
            values = stored[key].float() * scale.float()
        if (rotation := stored.get(f"{key}_rotation")) is not None:
            values = values.view(-1, len(rotation)) @ rotation
        return values.view(len(stored[key]), -1)

    def __contains__(self, key: object) -> bool:
        return key in self.shards.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.shards.entries)

    def __len__(self) -> int:
        return len(self.shards.entries)


def diffusers_pipeline(model: Model, dtype: torch.dtype) -> Any:
    """It holds one layer's weights at a time, and borrows the tokenizer and the VAE of `model`."""
    stored, _ = transformer_config(model.checkpoint.source)
    config = settings_of(without_causal_marks(stored))  # diffusers runs a causal model's weights as Nano's.
    config.pop("quantization_config", None)
    config["action_gen"] = model.config.action_gen
    with init_empty_weights(include_buffers=False):
        transformer = Cosmos3OmniTransformer.from_config(config)
    for name, parameter in transformer.named_parameters():
        if name.split(".")[0] not in transformer._keep_in_fp32_modules:
            parameter.data = parameter.data.to(dtype)
    weights = Dequantized(model.weights.shards)
    attach_align_device_hook(transformer, execution_device=model.device, offload=True, weights_map=weights)
    pipe = Cosmos3OmniPipeline(
        transformer=transformer.eval(),
        text_tokenizer=model.tokenizer.inner,
        vae=model.video.vae,
        scheduler=build_scheduler(model.checkpoint.scheduler),
        enable_safety_checker=False,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


@dataclass(frozen=True)
class Thresholds:
    """What a sample's `extra` asks: a video near the one that it starts from, and actions near the recorded ones."""

    request: Request
    psnr_min: float | None
    mse_max: float | None
    actions: Tensor | None  # [chunk, width]

    @classmethod
    def of(cls, sample: Sample, request: Request) -> "Thresholds":
        """Check all that scoring will need."""
        request = first_window(request)  # The thresholds are for one chunk.
        source = sample.config.source
        folder = sample.file.parent if sample.file else Path()
        psnr_min = _threshold(request, "golden_psnr_min", ("forward_dynamics", "policy"), source)
        mse_max = _threshold(request, "golden_mse_max", ("inverse_dynamics", "policy"), source)
        path = request.vision_path or ""
        if psnr_min is not None and (media_kind(path) != "video" or len(video_timing(path).shown) < request.num_frames):
            raise InputError(
                f"{source}: extra.golden_psnr_min compares the output with vision_path, so that must be a video of "
                f"at least {request.num_frames} frames. Give one, or remove the threshold."
            )
        return cls(request, psnr_min, mse_max, None if mse_max is None else _golden_actions(request, source, folder))

    def score(self, model: Model) -> list[Check]:
        if self.psnr_min is None and self.mse_max is None:
            return []
        request, inputs = read_inputs(self.request, model.checkpoint)
        # Nothing is shown or saved, and a blurred face would only lower the score.
        job = MediaJob(request, inputs, output="latents" if self.psnr_min is None else "frames")
        [result] = InlineEngine(model).submit(job).result()
        checks = []
        if self.psnr_min is not None:
            decibels = psnr(result.content, _true_clip(request, model.checkpoint))
            checks.append(Check("PSNR in dB", decibels, self.psnr_min, higher_is_better=True))
        if self.mse_max is not None:
            assert result.action is not None and self.actions is not None
            error = np.square(result.action - self.actions.numpy()).mean()
            checks.append(Check("action MSE", float(error), self.mse_max))
        return checks


def _threshold(request: Request, name: str, modes: tuple[str, ...], source: str) -> float | None:
    if (value := request.extra.get(name)) is None:
        return None
    if request.mode not in modes:
        raise InputError(f"{source}: extra.{name} applies to {' and '.join(modes)}, not {request.mode}. Remove it.")
    with suppress(ValueError):
        if math.isfinite(threshold := float(str(value))):
            return threshold
    raise InputError(f"{source}: extra.{name} is {value!r:.80}, but must be a number.")


def _golden_actions(request: Request, source: str, folder: Path) -> Tensor:
    if not isinstance(path := request.extra.get("golden_action_path"), str):
        raise InputError(f"{source}: extra.golden_mse_max needs extra.golden_action_path. Name the true actions.")
    rows = parse_json(read_text(local_file(path if is_url(path) else str(folder / path))), path)
    with suppress(TypeError, ValueError):
        actions = torch.tensor(rows, dtype=torch.float32)
        if actions.shape == (request.action_chunk_size, request.raw_action_dim):
            return actions
    raise InputError(
        f"{source}: extra.golden_action_path {path} must hold {request.action_chunk_size} rows of "
        f"{request.raw_action_dim} numbers, as the prediction does. Check action_chunk_size and domain_name."
    )


def _true_clip(request: Request, checkpoint: Checkpoint) -> np.ndarray:
    """The input video, scaled and cut as its first frame was."""
    assert request.vision_path is not None
    frames = []
    for frame in video_frames(request.vision_path, slice(request.num_frames)):
        canvas = fit_canvas(request, frame_size(frame), checkpoint.profile.pixels_per_latent)
        scaled = np.asarray(frame.resize(canvas.content[::-1], Image.Resampling.BICUBIC))
        frames.append(scaled[: canvas.output[0], : canvas.output[1]])
    return np.stack(frames)

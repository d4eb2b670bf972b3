"""Scoring a sample against the thresholds that NVIDIA's files carry in `extra`."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.engine.interface import MediaJob
from cosmos3.engine.local import InlineEngine
from cosmos3.errors import InputError
from cosmos3.media.fetch import local_file
from cosmos3.media.pixels import frame_size
from cosmos3.media.read import video_frames, video_timing
from cosmos3.pipelines.canvas import fit_canvas
from cosmos3.pipelines.inputs import read_inputs
from cosmos3.request.documents import parse_json, read_text
from cosmos3.request.files import Sample
from cosmos3.request.resolve import media_kind
from cosmos3.request.rules.action import first_window
from cosmos3.request.schema import Request
from cosmos3.request.sources import is_url
from cosmos3.runtime.model import Model
from cosmos3.tools.doctor.parity import Check
from cosmos3.tools.metrics import psnr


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
        source, folder = sample.config.source, sample.file.parent if sample.file else Path()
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
            clip = result.content
            checks.append(Check("PSNR in dB", psnr(clip, _true_clip(request, model.checkpoint)), self.psnr_min, True))
        if self.mse_max is not None:
            assert result.action is not None and self.actions is not None
            checks.append(
                Check("action MSE", float(np.square(result.action - self.actions.numpy()).mean()), self.mse_max)
            )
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

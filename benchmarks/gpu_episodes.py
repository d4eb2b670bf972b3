"""Causal checkpoints on a GPU: tiny-sim against the CPU, then frames a second and memory at NVIDIA's sizes.

One row times a robot's policy.
"""

import gc
import os
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from benchmarks.gpu_clips import DTYPE, ROW_SECONDS, now
from benchmarks.random_checkpoint import held_checkpoints
from cosmos3 import Cosmos3Pipeline
from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.weights import Weights
from cosmos3.engine.cache import PromptMemo
from cosmos3.engine.interface import MediaJob
from cosmos3.engine.local import InlineEngine
from cosmos3.model import graphs
from cosmos3.model.config import ModelConfig
from cosmos3.model.streams import FRAMES_PER_LATENT
from cosmos3.pipelines import loop
from cosmos3.pipelines.inputs import Frame, Inputs
from cosmos3.pipelines.observations import Droid, robot_for
from cosmos3.pipelines.resolve import read_inputs, resolve
from cosmos3.quant.formats import Format
from cosmos3.request.profile import CausalEmbodiment, CausalProfile
from cosmos3.request.sources import parse_source
from cosmos3.runtime.model import Model
from cosmos3.runtime.placement import Placement
from cosmos3.tools.doctor.published import NANO, WAN_VAE
from cosmos3.tools.metrics import relative_l2

PROMPT = "A red ball moves right."
TOLERANCE = 1e-3  # Relative L2 in float32, after each chunk has built on the rounding of those before.
SIGMAS = (1.0, 15 / 16, 5 / 6, 5 / 8)
ROW_WIDTH = 59
BIMANUAL = CausalProfile(2, 64, 8, embodiments={"robot": CausalEmbodiment(15, ROW_WIDTH)}, default_embodiment="robot")
TRANSFER = CausalProfile(1, 30, 3, hints=("depth",))
ONE_AND_ONE = {"cosmos3_mixed_precision": {"first_steps": 1, "last_steps": 1}}
TWO_NATIVE_STEPS = {"num_inference_steps": 2, "cosmos3_mixed_precision": {"first_steps": 0, "last_steps": 0}}
NOTES = "Each is timed once its window is full, with the clean passes and decoding. Encoding a control is left out."


class Row(NamedTuple):
    name: str
    causal: CausalProfile | None  # None: a policy.
    size: tuple[int, int]
    format: Format = Format.DENSE
    fields: Mapping[str, Any] = {}
    has_graphs: bool = True


ROWS = (
    Row("Sim-Bimanual, BF16", BIMANUAL, (352, 640)),
    Row("Sim-Bimanual, FP8 1/1", BIMANUAL, (352, 640), Format.FP8, ONE_AND_ONE),
    Row("Sim-Transfer, BF16", TRANSFER, (480, 832)),
    Row("Policy-DROID, FP8 0/0, 2 steps", None, Droid.picture_size, Format.FP8, TWO_NATIVE_STEPS),
    Row("Sim-Bimanual, BF16, no CUDA graphs", BIMANUAL, (352, 640), has_graphs=False),
)


@dataclass(frozen=True)
class Job:
    config: ModelConfig = NANO
    vae: dict[str, Any] = field(default_factory=WAN_VAE.copy)
    rows: Sequence[Row] = ROWS
    timed_chunks: int = 6
    compared_rows: int = 48  # Of actions for tiny-sim: several times its window.


def distance_from_cpu(device: torch.device, rows: int) -> float:
    """Of a tiny-sim clip's latents."""
    actions, clips = torch.linspace(-1, 1, 2 * rows).view(rows, 2), []
    for where in (device, "cpu"):
        pipe = Cosmos3Pipeline.from_pretrained("tiny-sim", device=where, dtype="float32", enable_safety_checker=False)
        pipe.set_progress_bar_config(disable=True)
        clips.append(pipe(PROMPT, actions=actions, seed=0, output_type="latent").video.cpu())
    return relative_l2(*clips)


def causal_model(row: Row, checkpoint: Checkpoint, weights: Weights, device: torch.device) -> Model:
    """The causal checkpoints have Nano's tensors, and differ only in their configs."""
    assert row.causal is not None
    profile = replace(checkpoint.profile, causal=row.causal, fixed_sigmas=SIGMAS)
    checkpoint = replace(checkpoint, profile=profile)
    with patch.dict(os.environ, {} if row.has_graphs else {graphs.SWITCH: "0"}):
        return Model(checkpoint, Placement(device, DTYPE), weights)


def time_episode(model: Model, row: Row, timed_chunks: int) -> tuple[float, int, int]:
    """Frames a second, and the peak bytes as measured and as planned."""
    assert row.causal and row.causal.chunk_size and row.causal.window_frames
    size, (height, width) = row.causal.chunk_size, row.size
    # Two chunks after the window fills, cuDNN has a plan for each kind of pass.
    count = FRAMES_PER_LATENT * size * (row.causal.window_frames // size + 2 + timed_chunks)
    fields = {"prompt": PROMPT, "seed": 0, "height": height, "width": width, **row.fields}
    frames: list[Frame] = [Image.new("RGB", (width, height))] * (1 + count)
    controls = dict.fromkeys(row.causal.hints, frames)
    fields |= {hint: {} for hint in controls} or {"actions": torch.zeros(count, ROW_WIDTH)}
    request = resolve(parse_source(fields, row.name), "python", model.checkpoint.profile)
    torch.cuda.reset_peak_memory_stats()
    state = loop.prepare(model, *read_inputs(request, model.checkpoint, Inputs(control_videos=controls)))
    history, ends = None, []
    while not state.done:
        loop.step(model, [state])
        if state.error is not None:
            raise state.error
        if state.is_chunk_done:
            model.residency.for_decoding(state.memory)
            with torch.no_grad():
                [(_, history)] = model.video.decode_on([state.streams[0].latents], [history])
            ends.append(now())
    rate = FRAMES_PER_LATENT * size * timed_chunks / (ends[-1] - ends[-1 - timed_chunks])
    return rate, torch.cuda.max_memory_reserved(), state.memory.peak_bytes


def time_policy(model: Model, fields: Mapping[str, Any], rounds: int) -> float:
    """The median milliseconds from a DROID observation to its actions, with the job that the server would run."""
    sensors = {"image": np.zeros((*Droid.picture_size, 3), np.uint8), "joint_position": [0] * 7, "gripper_position": 0}
    observation = {"prompt": "Lift the cup."} | {f"observation/{name}": value for name, value in sensors.items()}
    robot = robot_for(model.checkpoint, parse_source(fields, "the benchmark"), observation)
    engine, memo, times = InlineEngine(model), PromptMemo(), []
    for _ in range(1 + rounds):  # The first loads the weights, and reads the prompt.
        start = now()
        engine.run([MediaJob(*robot.observe(observation), output="actions", prompt_memo=memo)])
        times.append(now() - start)
    return 1000 * statistics.median(times[1:])


def figures_of(row: Row, job: Job, checkpoint: Checkpoint, weights: Weights, device: torch.device) -> str:
    if row.causal is None:
        model = Model(checkpoint, Placement(device, DTYPE), weights)
        return f"{time_policy(model, row.fields, job.timed_chunks):>9.0f} ms a chunk"
    rate, peak, plan = time_episode(causal_model(row, checkpoint, weights, device), row, job.timed_chunks)
    return f"{rate:>9.1f}{peak / 1e9:>9.1f}{plan / 1e9:>12.1f}"


def episode_table(job: Job, device: torch.device, deadline: float) -> Iterator[str]:
    """A line that fails says FAILED."""
    distance = distance_from_cpu(device, job.compared_rows)
    yield f"\n{'ok' if distance <= TOLERANCE else 'FAILED':<9}tiny-sim is {distance:.1e} from the CPU's result"
    yield f"\n{'Causal episodes':<36}{'frames/s':>9}{'peak GB':>9}{'planned GB':>12}"
    with tempfile.TemporaryDirectory() as folder:
        stored = held_checkpoints(Path(folder), job.config, {row.format for row in job.rows}, job.vae, device)
        for row in job.rows:
            if deadline - time.monotonic() < ROW_SECONDS:
                yield f"{row.name:<36}skipped: out of time"
                continue
            try:
                figures = figures_of(row, job, *stored[row.format], device)
            except torch.OutOfMemoryError:
                yield f"{row.name:<36}skipped: out of memory"
            except Exception as error:  # Whatever it is, the other rows are still worth having.
                yield f"{row.name:<36}FAILED: {type(error).__name__}: {' '.join(str(error).split())[:500]}"
            else:
                yield f"{row.name:<36}{figures}"
            gc.collect()  # One model at a time, so that the peak is its own.
            torch.cuda.empty_cache()
    yield NOTES

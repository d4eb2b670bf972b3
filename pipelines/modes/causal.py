"""A causal checkpoint makes the first frame, and then a chunk of frames at a time, each attending to those before.

**NVIDIA's real weights have not run, and none of this has run on a GPU.** The tests compare small random checkpoints
with SGLang's functions. Exports differ, so the sizes below are read from the checkpoint.

| `nvidia/Cosmos3-Nano-…` | Follows | Frames in a chunk | Window and sinks, in latent frames |
|---|---|---|---|
| `Sim-Bimanual` | a first image, and robot or camera actions | 8 | 64 and 8 |
| `Sim-Transfer` | one `edge`, `blur`, `depth` or `seg` video | 4 | 30 and 3 |

Every preset takes SGLang's defaults, except that each chunk has all four steps, as in NVIDIA's code. SGLang gives later
chunks two, which is `frame_sigma_schedules=[[1, 0.9375, 0.8333, 0.625], [1, 0.8333]]`. NVIDIA says that the release
needs four, so compare before you rely on two. Noise is drawn on the CPU, so a seed gives another clip than it does in
SGLang.

The precision policy starts anew in each chunk. **The default of three A16 steps at each end therefore leaves no native
step.** Set `first_steps` and `last_steps` to 1 to get two.

Guidance, the shift and the scheduler are fixed. Skipping steps, `sparse_attention`, `--parallel`, sound, given
`latents`, stochastic steps, `tune --a16-steps`, continuing a video, and the modes `policy`, `inverse_dynamics` and
`image2image` are refused. Frames are never decoded in tiles. diffusers has no history, so `doctor` compares the weights
in one pass without it, and `bench` leaves diffusers out.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.errors import InputError, warn
from cosmos3.model.attention.kv_cache import GROWTH
from cosmos3.model.generator import Branch, PassPlan
from cosmos3.model.history import MAX_REMEMBERED_FRAMES, BlockBuffers, CachedFrame, CleanPass, History
from cosmos3.model.lora import Lora
from cosmos3.model.streams import FRAMES_PER_LATENT, Stream, upload
from cosmos3.pipelines.footprint import Footprint
from cosmos3.pipelines.inputs import Inputs, mirrored
from cosmos3.pipelines.modes import transfer
from cosmos3.pipelines.modes.mode import Chunk, Frames, Mode, blank_stream
from cosmos3.pipelines.prompts import INVERSE_TEMPLATES, transfer_texts
from cosmos3.pipelines.solver import Solver, seed_or_draw
from cosmos3.pipelines.state import State
from cosmos3.request.pending import CHUNK, Defaults, PendingRequest
from cosmos3.request.profile import ModelProfile
from cosmos3.request.schema import SKIP_FIELDS, Request
from cosmos3.request.sources import ConfigSource
from cosmos3.runtime.residency import MemoryPlan

if TYPE_CHECKING:
    from cosmos3.runtime.model import Model
    from cosmos3.runtime.vae import VaeHistory

SGLANG_DEFAULTS = {  # Under every preset.
    "resolution": "480",
    "aspect_ratio": "16,9",
    "num_frames": 81,
    "view_point": "ego_view",
    "video_fit": "stretch",
    "prompt_format": "vllm-omni",
    "add_duration_template": True,
    "add_resolution_template": True,
    "emphasize_control_in_prompt": False,
}
CAUSAL_DEFAULTS: Defaults = tuple(("any", name, value, value, value) for name, value in SGLANG_DEFAULTS.items())
FRAME_SEEDS, STEP_SEEDS = 1_000_003, 9_176  # NVIDIA's strides.
TIMESTEPS = 1000
SIGMA_TOLERANCE = 0.01  # So that 5/6 can be written as 0.83.
MAX_DISTORTION = 0.03  # Of a control's shape, when Sim-Transfer was trained.
# How training resized each kind of control: labels and lines must not be blended.
RESIZING = {"edge": "nearest", "seg": "nearest", "depth": "bilinear", "blur": "bicubic"}

_filling = threading.Lock()  # Forks share their frames, and may run on different threads.


class FixedSteps(Solver):
    """The sampler that they were distilled for: each step predicts the clean latents, and adds fresh noise."""

    def __init__(self, sigmas: tuple[float, ...], seed: int) -> None:
        self.timesteps = torch.tensor(sigmas, device="cpu") * TIMESTEPS
        self._sigmas = (*sigmas, 0.0)
        self.seed = seed

    def advance(self, latents: Tensor, velocity: Tensor, index: int) -> Tensor:
        clean = torch.add(latents, velocity, alpha=-self.sigma(index))
        sigma = self.sigma(index + 1)
        if not sigma:
            return clean
        return clean.lerp_(_noise(latents, self.seed + STEP_SEEDS * (index + 1), torch.float32), sigma)


def begin_fixed_steps(vision: Stream, sigmas: tuple[float, ...], seed: int) -> tuple[Stream, FixedSteps]:
    """The noise depends only on the seed and the frame."""
    if not vision.is_given:
        vision = replace(vision, latents=_noise(vision.latents, seed + vision.first_step, torch.bfloat16))
    return vision, FixedSteps(sigmas, seed + FRAME_SEEDS * vision.first_step)


@dataclass(frozen=True, eq=False)
class Histories:
    """What a rollout goes on from: the generator's history, in a state between chunks, and the decoder's."""

    state: State
    decoder: VaeHistory

    @classmethod
    def after(cls, state: State, decoder: VaeHistory) -> Histories:
        return cls(replace(state, history=history_after(state), controls=[], streams=[]), decoder)

    def parts(self, model: Model) -> Iterator[tuple[object, int]]:
        """What takes device memory, with its bytes. Forks share the parts that they have in common."""
        state = self.state
        assert state.history is not None
        footprint = Footprint(model.checkpoint, model.placement, state.request, state.prompts[0].length)
        yield self, sum(frame.nbytes for window in self.decoder.values() for frame in window)
        yield from ((prompt, 2 * sum(keys.nbytes for keys in prompt.keys)) for prompt in state.prompts)
        yield state.history.buffers, footprint.buffer_margins + GROWTH * footprint.frame_history
        yield from ((frame, footprint.frame_history) for frame in state.history.frames)


class CausalRequest(Request):
    """Frame 0 is a chunk of its own, unless it is given, and chunks do not overlap."""

    latent_chunk_size: int

    @property
    def chunk_frames(self) -> int:
        return FRAMES_PER_LATENT * self.latent_chunk_size

    @property
    def num_chunks(self) -> int:
        later = math.ceil((self.latent_frames - 1) / self.latent_chunk_size)
        return later + (not self.condition_frame_indexes_vision)

    @property
    def total_steps(self) -> int:
        steps = super().total_steps
        if self.frame_sigma_schedules and not self.condition_frame_indexes_vision:  # Frame 0 takes its own number.
            steps += len(self.frame_sigma_schedules[0]) - self.num_inference_steps
        return steps


class CausalMode(Mode):
    defaults = CAUSAL_DEFAULTS
    request_type = CausalRequest
    diffusers_lacks = "history"

    def resolve_history(self, pending: PendingRequest) -> None:
        _resolve_window(pending)
        _resolve_schedules(pending)

    def resolve(self, pending: PendingRequest) -> None:
        where = on_causal(pending)
        pending.refuse_long_clip(f"{pending.model.name} is causal, and makes any num_frames in one go")
        lossy = (*SKIP_FIELDS, "sparse_attention")
        for name in pending.speedups_on(name for name in lossy if name in pending.given.fields):
            raise pending.error(name, f"cannot be used {where}: its chunks are short and take few steps. Remove it.")
        of_guidance = ("negative_prompt", "normalize_cfg", "control_guidance_interval", *INVERSE_TEMPLATES)
        pending.drop([*lossy, *of_guidance, "scheduler"], where)
        pending.force(where, noise_source="torch", sigma_grid="native", negative_metadata_mode="none")

    def begin_chunk(self, model: Model, state: State) -> None:
        history = history_after(state) if state.streams else state.history  # Under the prompt that made its frames.
        super().begin_chunk(model, state)
        request = state.request
        state.history = history or History(request.window_frames, request.sink_frames or 0, state.prompts[0].length)

    def begin_sampling(self, model: Model, state: State) -> None:
        seed = seed_or_draw(state.request.seed, state.generator)
        schedules = state.request.frame_sigma_schedules or (model.checkpoint.profile.fixed_sigmas,)
        sigmas = schedules[-1] if state.streams[0].first_step else schedules[0]
        state.precision = replace(state.precision, num_steps=len(sigmas))
        state.guidance_by_step = [state.guidance_by_step[0]] * len(sigmas)
        vision, solver = begin_fixed_steps(state.streams[0], sigmas, seed)
        state.streams, state.solvers = [vision], [solver]
        if state.history and vision.first_step == 0:  # Another seed of one request. They will share no frame.
            state.history = replace(state.history, buffers=BlockBuffers())

    @torch.no_grad()
    def before_pass(self, model: Model, states: Sequence[State]) -> None:
        """A clean pass gives keys and values to the frames that lack them, at the precision of a chunk's last step."""
        if not any(state.history and state.history.pending() for state in states):
            return
        with _filling:
            groups: dict[tuple[PassPlan, Lora | None, int], dict[CachedFrame, CleanPass]] = {}
            for state in states:
                plan = state.pass_plan(state.precision.num_steps - 1)
                group = groups.setdefault((plan, state.lora, state.memory.chunk_rows), {})
                group.update(state.history.pending() if state.history else {})
            for (plan, lora, chunk_rows), group in groups.items():
                branches = []
                for frame, (streams, prompt, seen) in group.items():
                    if frame.pending:  # Else an earlier group had it too.
                        frame.clear()
                        branches.append(Branch(streams, prompt, 0.0, history=seen, written=frame))
                model.generator.evaluate(branches, plan, chunk_rows, lora)
                for frame in group:
                    frame.pending = None

    def frames(
        self, model: Model, request: Request, inputs: Inputs, chunks: Sequence[Tensor], memory: MemoryPlan
    ) -> Frames:
        whole = torch.cat([latents.cpu() for latents in chunks], 2)
        return super().frames(model, request, inputs, [whole], memory)


class CausalTransfer(CausalMode, transfer.TransferMode):
    """Sim-Transfer takes exactly one hint, as `depth="depth.mp4"` or `control_videos={"depth": frames}` in Python.

    Over HTTP, send `control_reference` and `control_type`. The clip has the control's length and rate, and the nearest
    shape of the 480 tier, to which the control is stretched.
    """

    defaults = transfer.TRANSFER_DEFAULTS + CAUSAL_DEFAULTS

    def choose_name(self, said: ConfigSource, model: ModelProfile, kind: str | None, hints: list[str]) -> str:
        taken = model.required_hints
        fix = f"Give exactly one of {', '.join(taken)}."
        if not hints:
            raise said.error(taken[0], f"is not set, nor another hint, but {model.name} only follows a control. {fix}")
        if len(hints) > 1 or hints[0] not in taken:
            raise said.error(hints[-1], f"is a hint that {model.name} cannot follow here. {fix}")
        name = said.fields.get("mode", "video2video" if kind else "text2video")
        if not name.endswith("2video"):
            raise said.error("mode", f"is {name}, but {model.name} only follows a control video. Remove it.")
        return name

    def resolve(self, pending: PendingRequest) -> None:
        super().resolve(pending)
        fields, where = pending.fields, on_causal(pending)
        pending.drop([CHUNK], where)
        pending.force(where, control_guidance=1.0, control_attention="joint", share_vision_temporal_positions=True)
        pending.force(where, num_conditional_frames=0, num_first_chunk_conditional_frames=0)
        has_control_files = all(hint.control_path for hint in pending.hints.values())
        if pending.has_input and has_control_files and not fields["show_input"]:
            warn(f"{pending.given.source}: the input video has no effect {where}: it reads only the control.")
            fields.pop("vision_path", None)
            pending = replace(pending, has_input=False)
        transfer.resolve_transfer(pending, shape_from_control="aspect_ratio" not in pending.given.fields)
        fields.pop(CHUNK, None)

    def read_inputs(self, request: Request, checkpoint: Checkpoint, inputs: Inputs) -> tuple[Request, Inputs]:
        request, inputs = transfer.read_controls(request, inputs)
        check_causal(request, checkpoint.profile, inputs)
        assert inputs.controls is not None
        height, width = inputs.controls.first.size
        ratios = height * request.size[1], width * request.size[0]
        distortion = max(ratios) / min(ratios) - 1
        if request.video_fit == "stretch" and distortion > MAX_DISTORTION:
            warn(
                f"{request.name}: the control is stretched by {distortion:.0%} to {request.width}x{request.height}, "
                f"more than the {MAX_DISTORTION:.0%} of training. Set video_fit to crop, or height and width."
            )
        return request, inputs

    def chunk(self, model: Model, request: Request, inputs: Inputs, index: int, previous: Frames) -> Chunk:
        vision = blank_stream(model, request, chunk_range(request, inputs, index))
        return Chunk(transfer_texts(request, as_one_clip=True), [vision])

    def begin_chunk(self, model: Model, state: State) -> None:
        """The control goes into the history first, at the positions of the frames that follow it."""
        latents = state.inputs.control_latents
        if latents is None:
            latents = _encode_control(model, state.request, state.inputs)
            state.inputs = replace(state.inputs, control_latents=latents)
        super().begin_chunk(model, state)
        assert state.history is not None
        vision = state.streams[0]
        known = upload(latents[:, :, vision.first_step : vision.first_step + vision.length], model.device)
        control = replace(vision, latents=known, clean=tuple(range(vision.length)))
        state.history = state.history.then([[control]], state.prompts[0])


def on_causal(pending: PendingRequest) -> str:
    return f"on {pending.model.name}, which is causal"


def check_causal(request: Request, model: ModelProfile, inputs: Inputs) -> None:
    if inputs.start:
        reason = f"{model.name} draws each chunk's own"
        raise InputError(f"{request.name}: latents cannot be given, as {reason}. Give a seed.")
    count = FRAMES_PER_LATENT * max(inputs.first_frame - 1, 0) + request.num_frames
    if request.window_frames is None and count > MAX_REMEMBERED_FRAMES:
        raise InputError(
            f"{request.name}: would reach {count} frames, but {model.name} has no window, and remembers "
            f"{MAX_REMEMBERED_FRAMES} at most. Make fewer, or set window_frames."
        )


def frames_made(request: Request, inputs: Inputs) -> range:
    """A request's latent frames, on the clock of its rollout. One that takes up a rollout has its first already."""
    return range(inputs.first_frame, max(inputs.first_frame, 1) + request.latent_frames - 1)


def chunk_range(request: Request, inputs: Inputs, index: int) -> range:
    """The latent frames of a request's chunk. Frame 0 is a chunk of its own, and the last may be short."""
    assert request.latent_chunk_size is not None
    frames, size = frames_made(request, inputs), request.latent_chunk_size
    if frames[0] > 0:
        return frames[index * size :][:size]
    return frames[1 + (index - 1) * size :][:size] if index else frames[:1]


def history_after(state: State) -> History:
    """With the frames of its finished chunk, each with its share of the actions."""
    assert state.history is not None
    count = state.streams[0].length
    shares = [(stream, stream.length // count) for stream in (*state.controls, *state.streams)]
    frames = [[stream.steps(at * size, (at + 1) * size) for stream, size in shares] for at in range(count)]
    return state.history.then(frames, state.prompts[0])


def _resolve_window(pending: PendingRequest) -> None:
    fields, model, causal = pending.fields, pending.model.name, pending.model.causal
    size = fields.setdefault("latent_chunk_size", causal.chunk_size)
    if size != causal.chunk_size:
        raise pending.error("latent_chunk_size", f"is {size}, but that of {model} is {causal.chunk_size}. Remove it.")
    window = fields.setdefault("window_frames", causal.window_frames)
    if window is None:
        pending.drop(["sink_frames"], "without window_frames")
        return
    if causal.hints and size != 1:
        raise pending.error("window_frames", f"needs chunks of 1 latent frame, but {model} has {size}. Remove it.")
    sinks = fields.setdefault("sink_frames", causal.sink_frames)
    if window - sinks < 2:
        name = "sink_frames" if "sink_frames" in pending.given.fields else "window_frames"
        problem = f"leaves no recent frame: the window of {window} holds {sinks} sinks and the frame being made"
        raise pending.error(name, f"{problem}. Make window_frames at least sink_frames + 2.")


def _resolve_schedules(pending: PendingRequest) -> None:
    name = "frame_sigma_schedules"
    trained = pending.model.fixed_sigmas
    schedules = []
    for asked in pending.fields.get(name, ()):
        sigmas = tuple(sigma for sigma in trained if any(abs(sigma - each) < SIGMA_TOLERANCE for each in asked))
        if len(sigmas) != len(asked) or sigmas[0] != trained[0] or list(asked) != sorted(asked, reverse=True):
            choices = ", ".join(f"{sigma:.4g}" for sigma in trained)
            raise pending.error(name, f"has {list(asked)!r:.80}. Take the first and any others of {choices}, in order.")
        schedules.append(sigmas)
    if schedules:
        pending.fields[name] = tuple(schedules)


def _encode_control(model: Model, request: Request, inputs: Inputs) -> Tensor:
    """All of it, onto the host. Played backwards, its end fills the last latent frame."""
    assert inputs.controls is not None
    (name,) = request.hints
    played = mirrored(range(request.num_frames), request.num_frames + (1 - request.num_frames) % FRAMES_PER_LATENT)
    pieces = [played[:1], *(played[start : start + transfer.PIECE] for start in range(1, len(played), transfer.PIECE))]
    pixels = (inputs.controls.pixels(name, piece, request, RESIZING[name]) for piece in pieces)
    return torch.cat([latents.cpu() for latents in model.video.encode_pieces(pixels)], 2)


def _noise(like: Tensor, seed: int, dtype: torch.dtype) -> Tensor:
    generator = torch.Generator().manual_seed(seed % 2**64)
    return upload(torch.randn(like.shape, generator=generator, dtype=dtype, device="cpu").float(), like.device)

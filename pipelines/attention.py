"""How each step of a request attends."""

import math
from dataclasses import dataclass, replace
from typing import Any

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.errors import InputError, warn
from cosmos3.model.attention import backends, sparse
from cosmos3.model.attention.branch import PassAttention
from cosmos3.pipelines.footprint import Footprint, estimated_tokens
from cosmos3.quant.precision import Precision
from cosmos3.request.schema import Request, SpeedPart
from cosmos3.runtime.placement import Placement

# With fewer video tokens to denoise, dense attention is about as fast. Measured on a CPU, published for a GPU.
MIN_SPARSE_TOKENS = {"cpu": 2048, "cuda": 12000}
MAX_DENSE_STEPS = 10  # The early steps lay out the scene, so up to a third of the steps stay exact.
EPISODE_CHUNKS = 100  # Assumed when choosing a backend: an episode's length is not known when it begins.


@dataclass(frozen=True)
class AttentionSchedule:
    in_8_bits: bool
    backend: str = "sdpa"
    sparse_blocks: frozenset[int] = frozenset()
    sparse_steps: range = range(0)  # Of each chunk.

    @classmethod
    def planned(cls, checkpoint: Checkpoint, placement: Placement, request: Request) -> "AttentionSchedule":
        """What the configs alone decide, or an error if it cannot run. Nothing runs on a GPU."""
        _check_backend(placement, request.speed)
        schedule = cls(request.attention_8bit, request.attention_backend.replace("auto", "sdpa"))
        blocks = _sparse_blocks(checkpoint, placement, request)
        if not blocks:
            return schedule
        steps = request.num_inference_steps
        return replace(schedule, sparse_blocks=blocks, sparse_steps=range(min(steps // 3, MAX_DENSE_STEPS), steps))

    @classmethod
    def of(cls, checkpoint: Checkpoint, placement: Placement, request: Request) -> "AttentionSchedule":
        """For a run: on a GPU, kernels are checked and timed the first time that it meets their size."""
        schedule = cls.planned(checkpoint, placement, request)
        if placement.device.type == "cpu" and request.attention_8bit:
            warn(f"{request.name}: on a CPU attention_8bit only rounds as a GPU would, and is slower. Leave it off.")
        if placement.device.type == "cpu" or not placement.is_present:
            return schedule
        config = checkpoint.model
        sizes = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        heads = backends.HeadLayout(placement.device, placement.dtype, *sizes)
        work = _work(checkpoint, placement, request)
        backend = schedule.backend
        if request.attention_backend == "auto":
            backend = backends.fastest(heads, work)
        elif fault := backends.fault(backend, heads):
            raise InputError(f"{request.name}: attention_backend {backend!r} failed its check: {fault}. Use 'auto'.")
        if request.attention_8bit:
            ratio = backends.seconds("8bit", heads, work) / backends.seconds(backend, heads, work)
            if ratio > 1:
                warn(f"{request.name}: attention_8bit takes {ratio:.2f} times as long as {backend} here. Leave it off.")
        if schedule.sparse_blocks and not sparse.passes_check(*heads):
            return cls(schedule.in_8_bits, backend)
        return replace(schedule, backend=backend)

    def at(self, step: int, precision: Precision) -> PassAttention:
        """`step` counts from the start of its chunk."""
        sparse_blocks = self.sparse_blocks if step in self.sparse_steps else frozenset()
        return PassAttention(self.backend, self.in_8_bits and precision.native, sparse_blocks)

    def facts(self) -> dict[str, Any]:
        """For the run record."""
        first_sparse = self.sparse_steps[0] if self.sparse_steps else None
        return {"attention_backend": self.backend, "sparse_attention_from_step": first_sparse}


def _work(checkpoint: Checkpoint, placement: Placement, request: Request) -> backends.AttentionWork:
    footprint = Footprint(checkpoint, placement, request, 0)
    prompt = estimated_tokens(max(map(len, request.prompts)))
    chunks = EPISODE_CHUNKS if footprint.history_tokens else request.num_chunks
    calls = chunks * request.num_inference_steps * checkpoint.model.num_hidden_layers
    return backends.AttentionWork(footprint.tokens, prompt, footprint.history_tokens, calls)


def _check_backend(placement: Placement, speed: SpeedPart) -> None:
    def obstacle(name: str) -> str | None:
        return backends.obstacle(name, placement.device, placement.dtype, placement.is_present)

    name = speed.attention_backend
    if name == "auto":
        return
    if backends.BACKENDS[name].is_lossy and speed.attention_8bit:
        raise InputError(f"{speed.name}: attention_backend {name!r} and attention_8bit do the same job. Keep one.")
    if reason := obstacle(name):
        usable = ["auto", *(other for other in backends.BACKENDS if not obstacle(other))]
        raise InputError(f"{speed.name}: attention_backend {name!r} {reason}. Use {' or '.join(map(repr, usable))}.")


def _sparse_blocks(checkpoint: Checkpoint, placement: Placement, request: Request) -> frozenset[int]:
    depth, dense = checkpoint.model.num_hidden_layers, request.dense_attention_layers
    if max(dense, default=0) >= depth:
        raise InputError(
            f"{request.name}: dense_attention_layers has {max(dense)}, but the model has {depth} layers. "
            f"Use numbers from 0 to {depth - 1}."
        )
    if not request.sparse_attention:
        return frozenset()
    if len(set(dense)) == depth:
        warn(f"{request.name}: sparse_attention has no effect, since dense_attention_layers names every layer.")
    tokens = _noisy_tokens(checkpoint, placement, request)
    least = MIN_SPARSE_TOKENS[placement.device.type]
    if tokens < least:
        warn(
            f"{request.name}: sparse_attention has no effect: this clip denoises {tokens:,} video tokens, "
            f"and on {placement.device.type} it pays from {least:,}."
        )
        return frozenset()
    return frozenset(range(depth)).difference(dense)


def _noisy_tokens(checkpoint: Checkpoint, placement: Placement, request: Request) -> int:
    """Of the video, in one chunk."""
    frames, *sides = Footprint(checkpoint, placement, request, 0).latent_grid
    given = frames if request.mode == "inverse_dynamics" else len(set(request.condition_frame_indexes_vision))
    return (frames - given) * math.prod(math.ceil(side / checkpoint.model.latent_patch_size) for side in sides)

"""How much of a run's final error comes from running each step, and each layer, natively.

Along one all-A16 run, every step is also evaluated natively, which gives the error that it would inject. A few
forks, each with one native step, show how much an injected error has grown by the end; between them that gain is
interpolated. Layers are too many for a fork each, so one more pass shows how much of each one's error lasts. Errors
of different steps and layers are taken to be independent, so their squares add.
"""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cosmos3.errors import InputError
from cosmos3.media.pixels import to_bytes
from cosmos3.model.attention.branch import PassAttention
from cosmos3.model.config import ModelConfig
from cosmos3.model.generator import PassPlan
from cosmos3.pipelines import loop
from cosmos3.pipelines.inputs import read_inputs
from cosmos3.quant.precision import A16, LINEAR_GROUPS, NATIVE, Precision, group_name
from cosmos3.quant.tuned import TunedPolicy
from cosmos3.request.schema import Request
from cosmos3.runtime.model import Model
from cosmos3.tools.trials import exact, noisy_latents

# Where the forks start, as a share of the steps. The gain falls fastest early, and together they cost 3.3 runs.
FORKS = (0.0, 0.08, 0.2, 0.45, 0.98)
# Layers are probed while the scene is still being laid out, and judged a little later. Shares of the steps, too.
PROBE_AT, JUDGE_AT = 0.35, 0.55
UNITS_PER_STEP = 1.05  # A unit takes two passes, so all of them cost about two runs.
TINY = 1e-30
EXACT = PassPlan(A16)


def layer_units(config: ModelConfig, num_steps: int) -> list[tuple[str, ...]]:
    """What is measured and pinned as one: a group of linears, or more where the budget cannot cover each."""
    names = [group_name(block, group) for block in range(config.num_hidden_layers) for group in LINEAR_GROUPS]
    size, block = math.ceil(len(names) / (UNITS_PER_STEP * num_steps)), len(LINEAR_GROUPS)
    if block % size:  # A unit is an even part of a block, or whole blocks.
        size = math.ceil(size / block) * block
    return [tuple(names[start : start + size]) for start in range(0, len(names), size)]


def measure(model: Model, request: Request, tick: Callable[[], object]) -> dict[str, Tensor]:
    """Return the shares of squared error by step and by layer unit, and the all-A16 frames. `tick` counts steps."""
    count, native = request.num_inference_steps, PassPlan(NATIVE, PassAttention(in_8_bits=request.attention_8bit))
    state = loop.prepare(model, *read_inputs(exact(model, request), model.checkpoint))
    if state.total_steps != count:
        raise InputError(f"{request.name}: runs in several chunks. Tune on a sample of one chunk.")
    fork_steps = sorted({int(position * count) for position in FORKS})
    injected, forks = [], []
    while not state.done:
        base = loop.velocities(model, [state], EXACT)[0]
        stride = state.sigma - state.solvers[0].sigma(state.index + 1)
        injected.append(_squared_distance(loop.velocities(model, [state], native)[0], base) * stride**2 + TINY)
        tick()
        if state.index == int(PROBE_AT * count):
            layers = torch.tensor(_lasting_errors(model, state, base, tick), dtype=torch.float64)
        if state.index in fork_steps:
            forks.append(_finish_with_one_native_step(model, state, request.attention_8bit, tick))
        loop.advance(state, base, "A16")
        tick()
    frames = [chunk.cpu() for chunk in loop.finish(model, state).frames]
    final = [_final_error(model, fork, state, frames) + TINY for fork in forks]
    gain = np.interp(range(count), fork_steps, np.log(np.array(final) / np.array(injected)[fork_steps]))
    steps = torch.tensor(injected * np.exp(gain))
    return {
        "steps": steps / steps.sum(),
        "layers": layers / layers.sum(),
        "frames": torch.from_numpy(np.concatenate([*map(to_bytes, frames)])),
    }


def _lasting_errors(model: Model, state: loop.State, base: list[Tensor], tick: Callable[[], object]) -> list[float]:
    """For each unit, how far running it natively in this step moves the clean result that a later step foresees.

    The velocity's own error would mislead: later steps remove what looks like noise, and keep what looks like content.
    """
    count = state.request.num_inference_steps
    skipped = max(int(JUDGE_AT * count), state.index + 1) - state.index

    def foreseen(velocities: list[Tensor]) -> list[Tensor]:
        sigma = state.solvers[0].sigma(state.index + skipped)
        pairs = zip(state.streams, velocities, strict=True)
        streams = [replace(stream, latents=stream.latents - (state.sigma - sigma) * v) for stream, v in pairs]
        later = replace(state, streams=streams, trace=state.trace + ["skipped"] * skipped)
        if later.done:
            return [stream.latents for stream in streams]
        tick()
        return [s.latents - sigma * v for s, v in zip(streams, loop.velocities(model, [later], EXACT)[0], strict=True)]

    unchanged, errors = foreseen(base), []
    for unit in layer_units(model.config, count):
        alone = Precision(native=True, pinned=model.checkpoint.profile.pinnable - set(unit))
        errors.append(
            _squared_distance(foreseen(loop.velocities(model, [state], PassPlan(alone))[0]), unchanged) + TINY
        )
        tick()
    return errors


def _squared_distance(changed: Iterable[Tensor], base: Iterable[Tensor]) -> float:
    return sum(float((new - old).square().sum()) for new, old in zip(changed, base, strict=True))


def _final_error(model: Model, fork: loop.State, base: loop.State, frames: list[Tensor]) -> float:
    """In pixels, since the VAE hides the noise that late steps leave far better than it hides a shifted object."""
    if base.streams[0].is_given:
        return _squared_distance([noisy_latents(fork)], [noisy_latents(base)])
    return _squared_distance((chunk.cpu() for chunk in loop.finish(model, fork).frames), frames)


def _finish_with_one_native_step(
    model: Model, state: loop.State, attention_8bit: bool, tick: Callable[[], object]
) -> loop.State:
    count = state.request.num_inference_steps
    policy = TunedPolicy(count, tuple(step for step in range(count) if step != state.index))
    fork = replace(state, solvers=copy.deepcopy(state.solvers), trace=list(state.trace))
    fork.precision = replace(state.precision, request=state.request.model_copy(update={"policy": policy}))
    fork.attention = replace(state.attention, in_8_bits=attention_8bit)
    while not fork.done:
        loop.step(model, [fork])
        tick()
    if fork.error is not None:
        raise fork.error
    return fork

"""What native steps cost, measured along one all-A16 run.

Each step of that run is also evaluated natively, at the same latents. The difference is the step's own error, which
the chaos of later steps cannot blur. `compare` and `doctor` report it, and `tune` ranks by it.

To rank the steps, a few forks, each with one native step, show how much such an error has grown by the end; between
them that gain is interpolated. Layers are too many for a fork each, so one more pass shows how much of each one's error
lasts. Errors of different steps and layers are taken to be independent, so their squares add.
"""

import copy
import math
import statistics
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.errors import InputError
from cosmos3.model.attention.branch import PassAttention
from cosmos3.model.config import ModelConfig
from cosmos3.model.generator import PassPlan
from cosmos3.pipelines import loop
from cosmos3.pipelines.resolve import read_inputs
from cosmos3.quant.formats import runs_natively
from cosmos3.quant.policy import Cosmos3MixedPrecisionConfig
from cosmos3.quant.precision import A16, LINEAR_GROUPS, NATIVE, Precision, group_name
from cosmos3.quant.tuned import TunedPolicy
from cosmos3.request.schema import NO_SPEEDUPS, Request
from cosmos3.runtime.model import Model
from cosmos3.tools.experiment import decoded, noisy_latents
from cosmos3.tools.page import as_table

# Where the forks start, as a share of the steps. The gain falls fastest early, and together they cost 3.3 runs.
FORKS = (0.0, 0.08, 0.2, 0.45, 0.98)
# Layers are probed while the scene is still being laid out, and judged a little later. Shares of the steps, too.
PROBE_AT, JUDGE_AT = 0.35, 0.55
UNITS_PER_STEP = 1.05  # A unit takes two passes, so all of them cost about two runs.
MAX_PINNED_SHARE = 0.1
# A step's error, over the true change from one step to the next. Extrapolating two steps ahead multiplies independent
# errors by 3.6, which up to the first stays below one step's change. NVIDIA saw flicker at about 0.6.
SAFE_RATIO, UNSAFE_RATIO = 0.25, 0.5
STEPS_A_LINE = 12
TINY = 1e-30
EXACT = PassPlan(A16)


def _prepare(model: Model, request: Request) -> loop.State:
    """With every step computed, the prompt read at A16, and memory planned for native steps."""
    plain = request.with_fields(policy=Cosmos3MixedPrecisionConfig(0, 0), **NO_SPEEDUPS)
    return loop.prepare(model, *read_inputs(plain, model.checkpoint))


def _a16_run(model: Model, state: loop.State) -> Iterator[list[Tensor]]:
    """Take `state` to the end of its chunk, and yield each step's guided velocity before it is applied."""
    while state.error is None and not state.is_chunk_done:
        velocity = _velocity(model, state, EXACT)
        yield velocity
        loop.advance(state, velocity, "A16")
    if state.error is not None:
        raise state.error


def _velocity(model: Model, state: loop.State, plan: PassPlan) -> list[Tensor]:
    [guided] = loop.velocities(model, [state], plan)
    return [velocity * stream.noisy_mask() for stream, velocity in zip(state.streams, guided, strict=True)]


def _squared_distance(changed: Sequence[Tensor], base: Sequence[Tensor]) -> float:
    return sum(float((new - old).square().sum()) for new, old in zip(changed, base, strict=True)) + TINY


def has_native_matmul(checkpoint: Checkpoint, device: torch.device) -> bool:
    formats = {fmt for block in checkpoint.declared_formats["generator"] for fmt in block.values()}
    return checkpoint.quantization.policy is not None and any(runs_natively(fmt, device) for fmt in formats)


def step_errors(model: Model, request: Request) -> dict[str, Any]:
    """Each step's native error under each rounding, its true change, and what they mean for skipping steps.

    Both are of the guided velocity, relative to its size. Only the first chunk is run.
    """
    state = _prepare(model, request.with_fields(guidance_rounding="auto"))
    roundings = ["paired", "separate"] if state.memory.pairs_branches else ["separate"]
    series: dict[str, list[float]] = {name: [] for name in ("true change", *roundings)}
    before = None
    for exact in _a16_run(model, state):
        size = sum(float(velocity.square().sum()) for velocity in exact) + TINY
        series["true change"].append(math.sqrt(_squared_distance(before, exact) / size) if before else 0.0)
        for rounding in roundings:
            rounded = replace(state, memory=replace(state.memory, pairs_branches=rounding == "paired"))
            native = _velocity(model, rounded, PassPlan(NATIVE))
            series[rounding].append(math.sqrt(_squared_distance(native, exact) / size))
        before = exact
    return {"sample": request.name, "by_step": series} | judge_skipping(request, series)


def judge_skipping(request: Request, series: dict[str, list[float]]) -> dict[str, Any]:
    """By the median over the steps that the policy runs natively. If it has none, over all that it could."""
    change, policy = series["true change"], request.policy
    steps = range(1, len(change))
    if not steps:
        return {"ratio": {}, "verdict": None, "text": "With a single step there is nothing to skip."}
    native = [step for step in steps if policy and not policy.use_high_precision(step, len(change))] or steps
    roundings = [name for name in ("paired", "separate") if name in series]
    ratios = {name: statistics.median(series[name][step] / change[step] for step in native) for name in roundings}
    own = "separate" if request.guidance_rounding == "separate" else roundings[0]
    if ratios[own] <= SAFE_RATIO:
        verdict, advice = "safe", "look safe together."
    elif ratios[own] < UNSAFE_RATIO:
        verdict, advice = "doubtful", "are doubtful together: look for flicker before you use both."
    else:
        verdict, advice = "unsafe", "are not safe together, and may flicker: skip steps only at A16, or skip none."
    others = "".join(f" ({ratios[name]:.2f} with {name})" for name in roundings if name != own)
    text = (
        f"Native steps and skipping {advice} With {own} rounding, a native step's error is typically "
        f"{ratios[own]:.2f} of the true change from one step to the next{others}. Up to {SAFE_RATIO} counts as safe."
    )
    return {"ratio": ratios, "verdict": verdict, "text": text}


def describe_step_errors(errors: dict[str, Any]) -> str:
    series = errors["by_step"]
    lines = [f"Each native step's error along the A16 run of {errors['sample']}, in % of the guided velocity"]
    for start in range(0, len(series["true change"]), STEPS_A_LINE):
        rows = []
        for name, values in series.items():
            shown = enumerate(values[start : start + STEPS_A_LINE], start)
            rows.append({"step": name} | {str(step): f"{100 * value:.2f}" if value else "-" for step, value in shown})
        lines += [f"  {line}" for line in as_table(rows, left=["step"])]
    return "\n".join([*lines, *textwrap.wrap(errors["text"], 100)])


def layer_units(config: ModelConfig, num_steps: int) -> list[tuple[str, ...]]:
    """What is measured and pinned as one: a group of linears, or more where the budget cannot cover each."""
    names = [group_name(block, group) for block in range(config.num_hidden_layers) for group in LINEAR_GROUPS]
    size = math.ceil(len(names) / (UNITS_PER_STEP * num_steps))
    if len(LINEAR_GROUPS) % size:  # A unit is an even part of a block, or whole blocks.
        size = math.ceil(size / len(LINEAR_GROUPS)) * len(LINEAR_GROUPS)
    return [tuple(names[start : start + size]) for start in range(0, len(names), size)]


def error_shares(model: Model, request: Request, tick: Callable[[], object]) -> dict[str, Tensor]:
    """The shares of the final squared error by step and by layer unit, and the A16 frames. `tick` shows progress."""
    count = request.num_inference_steps
    state = _prepare(model, request)
    if state.total_steps != count:
        raise InputError(f"{request.name}: runs in several chunks. Tune on a sample of one chunk.")
    plan = PassPlan(NATIVE, PassAttention(in_8_bits=request.attention_8bit))
    fork_steps = sorted({int(position * count) for position in FORKS})
    injected, forks = [], []
    for exact in _a16_run(model, state):
        native = _velocity(model, state, plan)
        stride = state.sigma - state.solvers[0].sigma(state.index + 1)
        injected.append(_squared_distance(native, exact) * stride**2 + TINY)
        if state.index == int(PROBE_AT * count):
            layers = torch.tensor(_lasting_errors(model, state, exact, tick), dtype=torch.float64)
        if state.index in fork_steps:
            forks.append(replace(state, solvers=copy.deepcopy(state.solvers), trace=list(state.trace)))
            loop.advance(forks[-1], native, "native")
            for _ in _a16_run(model, forks[-1]):
                tick()
        tick()
    outcome = _outcome(model, state)
    final = np.array([_squared_distance(_outcome(model, fork), outcome) for fork in forks])
    gain = np.interp(range(count), fork_steps, np.log(final / np.array(injected)[fork_steps]))
    steps = torch.tensor(injected * np.exp(gain))
    frames = torch.from_numpy(decoded(model, state)[0])
    return {"steps": steps / steps.sum(), "layers": layers / layers.sum(), "frames": frames}


def _outcome(model: Model, state: loop.State) -> list[Tensor]:
    """Pixels, since the VAE hides the noise that late steps leave far better than it hides a shifted object."""
    if state.streams[0].is_given:
        return [noisy_latents(state)]
    return [chunk.cpu() for chunk in loop.finish(model, state).frames]


def _lasting_errors(model: Model, state: loop.State, exact: list[Tensor], tick: Callable[[], object]) -> list[float]:
    """For each unit, how far running it natively in this step moves the clean result that a later step foresees.

    The velocity's own error would mislead: later steps remove what looks like noise, and keep what looks like content.
    """
    count = state.request.num_inference_steps
    skipped = max(int(JUDGE_AT * count) - state.index, 1)
    sigma = state.solvers[0].sigma(state.index + skipped)

    def foreseen(velocities: list[Tensor]) -> list[Tensor]:
        tick()
        pairs = zip(state.streams, velocities, strict=True)
        streams = [replace(stream, latents=stream.latents - (state.sigma - sigma) * v) for stream, v in pairs]
        later = replace(state, streams=streams, trace=state.trace + ["skipped"] * skipped)
        if later.done:
            return [stream.latents for stream in streams]
        return [stream.latents - sigma * v for stream, v in zip(streams, _velocity(model, later, EXACT), strict=True)]

    unchanged, errors = foreseen(exact), []
    for unit in layer_units(model.config, count):
        alone = PassPlan(Precision(native=True, pinned=model.checkpoint.profile.pinnable - set(unit)))
        errors.append(_squared_distance(foreseen(_velocity(model, state, alone)), unchanged))
    return errors


@dataclass
class Ranking:
    """Which steps and layers most need A16."""

    config: ModelConfig
    steps: np.ndarray
    layers: np.ndarray

    @classmethod
    def of(cls, config: ModelConfig, shares: Sequence[dict[str, Tensor]]) -> "Ranking":
        """By geometric means, as PSNR is a logarithm: one unstable sample should not decide for all."""
        steps, layers = (np.log([each[name].numpy() for each in shares]).mean(0) for name in ("steps", "layers"))
        return cls(config, np.exp(steps), np.exp(layers))

    def policy(self, count: int, pinned: tuple[str, ...] = ()) -> TunedPolicy:
        """The best with `count` A16 steps."""
        a16_steps = sorted(np.argsort(-self.steps, kind="stable")[:count].tolist())
        return TunedPolicy(len(self.steps), tuple(a16_steps), pinned if count < len(self.steps) else ())

    def plain(self, count: int) -> Cosmos3MixedPrecisionConfig:
        """The best first/last policy with `count` A16 steps."""
        native = len(self.steps) - count
        first = min(range(count + 1), key=lambda first: self.steps[first : first + native].sum())
        return Cosmos3MixedPrecisionConfig(first, count - first)

    def pins(self) -> list[tuple[str, ...]]:
        """Growing sets of layers, from none: the units with the most error per FLOP, while they fit the share."""
        units = layer_units(self.config, len(self.steps))
        costs = np.array([self.config.flop_share(unit) for unit in units])
        chosen: list[int] = []
        pins: list[tuple[str, ...]] = [()]
        for index in np.argsort(-self.layers / costs, kind="stable"):
            if costs[[*chosen, index]].sum() <= MAX_PINNED_SHARE:
                chosen.append(index)
                pins.append(tuple(name for each in sorted(chosen) for name in units[each]))
        return pins

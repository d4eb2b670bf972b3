"""Driving a request, or the steps of rollouts, through the loop."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from cosmos3.api.guardrail import Guardrail
from cosmos3.api.record import make_record
from cosmos3.engine.interface import Stepped
from cosmos3.media.pixels import to_bytes
from cosmos3.pipelines import loop, stepping
from cosmos3.pipelines.footprint import Footprint
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.memory import HEADROOM, plan_memory
from cosmos3.request.schema import Request
from cosmos3.runtime.model import Model


def run(
    model: Model,
    request: Request,
    inputs: Inputs,
    guardrail: Guardrail,
    progress: dict[str, Any],
    after_step: Callable[[loop.State], bool] | None = None,
    read_prompts: loop.PromptReader | None = None,
) -> tuple[loop.Result, dict[str, Any]]:
    """Return the result and its record. `progress` goes to tqdm; `after_step` returns True to stop early."""
    guardrail.check_prompt(request)
    options: dict[str, Any] = {"total": request.total_steps, "unit": "step", "desc": request.name}
    with tqdm(**options | progress) as bar:
        state = loop.prepare(model, request, inputs, read_prompts)
        while not state.done:
            loop.step(model, [state])
            bar.set_postfix_str(state.trace[-1], refresh=False)
            bar.update()
            if state.error is None and after_step is not None and after_step(state):
                break
    return conclude(model, state, guardrail)


def conclude(model: Model, state: loop.State, guardrail: Guardrail) -> tuple[loop.Result, dict[str, Any]]:
    result = loop.finish(model, state)
    facts = {}
    if result.sound is not None and model.sound is not None:
        facts["sound_sampling_rate"] = model.sound.config.sampling_rate
    return replace(result, frames=guardrail.check_frames(result.frames)), _record(model, state, guardrail, **facts)


def run_moves(
    model: Model, moves: Sequence[stepping.Move], guardrail: Guardrail, readers: Sequence[loop.PromptReader]
) -> list[Sequence[Stepped]]:
    """Their plans have one length, and share their passes: as many at a time as fit the memory."""
    for move in moves:
        screen_move(move, guardrail)
    plans = [(replace(m, plans=plan[None]), read) for m, read in zip(moves, readers, strict=True) for plan in m.plans]
    at_once, outcomes = _plans_at_once(model, moves[0]) if len(plans) > 1 else 1, []
    for start in range(0, len(plans), at_once):
        begun = [each for move, read in plans[start : start + at_once] for each in stepping.begin(model, move, read)]
        while running := [each for each in begun if not each.done]:
            stepping.step(model, running)
        outcomes += conclude_steps(model, begun, guardrail)
    in_order = iter(outcomes)
    return [[next(in_order) for _ in move.plans] for move in moves]


def _plans_at_once(model: Model, move: stepping.Move) -> int:
    plan = plan_memory(model.checkpoint, model.placement, move.request)
    need = Footprint(model.checkpoint, model.placement, move.request, 0)
    spare = (model.placement.budget() or 0) * HEADROOM[model.device.type] - plan.peak_bytes
    return 1 + max(int(spare // (move.added_bytes(model) + need.denoising(plan.chunk_rows))), 0)


def screen_move(move: stepping.Move, guardrail: Guardrail) -> None:
    if move.request.prompt != move.past.prompt:
        guardrail.check_prompt(move.request)


def conclude_steps(model: Model, continuations: Sequence[stepping.Continuation], guardrail: Guardrail) -> list[Stepped]:
    stepping.finish(model, continuations)
    outcomes = []
    for each in continuations:
        parts = each.frames
        if guardrail.is_on:
            checked = guardrail.check_frames(torch.from_numpy(part).permute(0, 3, 1, 2) / 255 for part in parts)
            parts = [to_bytes(part) for part in checked]
        record = {} if each.move.is_trial else _record(model, each.state, guardrail)
        outcomes.append(Stepped(np.concatenate(parts), each.past, record))
    return outcomes


def _record(model: Model, state: loop.State, guardrail: Guardrail, **more: Any) -> dict[str, Any]:
    facts = {"passes": state.passes, **state.attention.facts(), "guardrails": guardrail.is_on, **more}
    return make_record(model.checkpoint, model.placement, state.precision, state.memory, state.trace, **facts)

"""Driving one request through the loop."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tqdm.auto import tqdm

from cosmos3.api.guardrail import Guardrail
from cosmos3.api.record import make_record
from cosmos3.pipelines import loop
from cosmos3.pipelines.inputs import Inputs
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
    facts: dict[str, Any] = {"passes": state.passes, **state.attention.facts(), "guardrails": guardrail.is_on}
    if result.sound is not None and model.sound is not None:
        facts["sound_sampling_rate"] = model.sound.config.sampling_rate
    record = make_record(model.checkpoint, model.placement, state.precision, state.memory, state.trace, **facts)
    return replace(result, frames=guardrail.check_frames(result.frames)), record

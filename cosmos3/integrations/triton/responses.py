"""From a request's inputs to its responses' outputs, both as plain values by name."""

import base64
import json
from collections.abc import Callable, Mapping
from typing import Any

from cosmos3.engine.interface import TextDelta, TextJob
from cosmos3.integrations.hosting import render
from cosmos3.request.sampling import parse_sampling
from cosmos3.serve.errors import SOURCE, bad
from cosmos3.serve.service import Run, Service, check_count, parse_object

Values = dict[str, Any]
MEDIA_INFO = ("mode", "seed", "width", "height", "num_frames", "fps", "precision_trace")
# The OpenAI frontend sends some of these with every request. Any other value cannot be followed.
NEUTRAL = {"n": 1, "best_of": 1, "ignore_eos": False, "min_tokens": 0, "logprobs": None}


async def answer(service: Service, inputs: Mapping[str, Any], send: Callable[[Values], None]) -> Values:
    """Return the last response. Those before it, if the request streams, go to `send`."""
    if "text_input" not in inputs:
        raise bad("text_input", "is required.")
    check_count([value for value in inputs.values() if isinstance(value, str)], service.settings.limits.values)
    if "generation_parameters" not in inputs:
        return await _text(service, inputs, send)
    if "sampling_parameters" in inputs:
        raise bad("sampling_parameters", "asks for text, and generation_parameters for media. Keep one.")
    sent, warnings = parse_object(inputs["generation_parameters"], "generation_parameters"), list[str]()
    if "prompt" in sent:
        raise bad("prompt", "belongs in text_input.")
    [media] = await render(service, sent | {"prompt": inputs["text_input"]}, warnings, encoded=True)
    info = {name: media.record[name] for name in MEDIA_INFO} | {
        "media_type": "image/png" if media.record["num_frames"] == 1 else "video/mp4",
        "action": None if media.action is None else media.action.tolist(),
        "warnings": warnings,
    }
    # In base64, as Triton's HTTP route for such models carries only JSON.
    return {"media_output": base64.b64encode(bytes(media.content)).decode(), "media_info": json.dumps(info)}


async def _text(service: Service, inputs: Mapping[str, Any], send: Callable[[Values], None]) -> Values:
    streams, run = inputs.get("stream", False), Run(service)
    await run.place([_text_job(service, inputs)])
    async for _, event in run.events():
        if streams and isinstance(event, TextDelta) and event.text:
            send({"text_output": event.text})
    [completion] = run.outputs[0]
    last = {"text_output": "" if streams else completion.text, "finish_reason": completion.finish_reason}
    counts = {"num_input_tokens": completion.prompt_tokens, "num_output_tokens": completion.completion_tokens}
    return last | {name: count for name, count in counts.items() if inputs.get(f"return_{name}")}


def _text_job(service: Service, inputs: Mapping[str, Any]) -> TextJob:
    sent = parse_object(inputs.get("sampling_parameters", "{}"), "sampling_parameters")
    if inputs.get("return_logprobs"):
        raise bad("return_logprobs", "is not supported here. Use `cosmos3 serve`.")
    for name, neutral in NEUTRAL.items():
        if sent.pop(name, None) not in (None, neutral):
            raise bad(name, "is not supported here. Remove it.")
    if (structured := sent.pop("structured_outputs", None)) is not None:
        sent["json_schema"] = _as_object(_as_object(structured).get("json"))
    name = sent.pop("lora_name", None)
    adapter = service.choose_adapter(None, None if name is None else {"name": name})
    # As in the vLLM backend, the prompt is repeated unless the request streams or says otherwise.
    sent.setdefault("echo", not inputs.get("exclude_input_in_output", inputs.get("stream", False)))
    policy = service.settings.defaults.fields.get("policy")
    return TextJob(inputs["text_input"], parse_sampling(sent, SOURCE), reasoner=policy and policy.reasoner, **adapter)


def _as_object(value: Any) -> Values:
    """The frontend sends JSON within JSON."""
    if not isinstance(value, str | dict):
        raise bad("structured_outputs", 'must be {"json": SCHEMA}.')
    return parse_object(value, "structured_outputs") if isinstance(value, str) else value

"""Every tensor has the shape `[1]`. `text_input` is the prompt, to which no chat template is applied.

To ask for media, send `generation_parameters`, a JSON object with the fields of `POST /v1/videos`. Input media must be
data URLs, an adapter is `"lora": {"name": ...}`, and the [default limits](routes.md#limits) apply. The output
`media_output` is an MP4, or a PNG for one frame, in base64. `media_info` is JSON with `media_type`, `mode`, `seed`,
`width`, `height`, `num_frames`, `fps`, `precision_trace`, `action` and `warnings`.

Any other request asks for text, and gets `text_output` and a `finish_reason` of `stop` or `length`. It may have these:

- `sampling_parameters` is a JSON object with OpenAI's sampling fields, `top_k`, `repetition_penalty`, `lora_name`, and
  `structured_outputs` with a `json` schema. `n` must be 1, and `ignore_eos` false.
- `stream` sends the text in pieces.
- `exclude_input_in_output` leaves the prompt out of the text. By default, only a stream does that.
- `return_num_input_tokens` and `return_num_output_tokens` add `num_input_tokens` and `num_output_tokens` to the last
  response. `return_logprobs` must be false.
"""

import asyncio
import base64
import json
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cosmos3.engine.interface import TextDelta, TextJob
from cosmos3.engine.loader import Loader
from cosmos3.errors import collect_warnings
from cosmos3.integrations.triton import OPTIONS_FILE, OUTPUTS, read_version
from cosmos3.request.migrations import drop_step_cache
from cosmos3.request.sources import parse_source
from cosmos3.request.text import parse_sampling
from cosmos3.runtime.placement import Placement
from cosmos3.serve.bodies import reasoner_precision
from cosmos3.serve.errors import SOURCE, bad
from cosmos3.serve.parsing import UnsupportedFields, check_count, neutral, parse_object
from cosmos3.serve.rendering import render
from cosmos3.serve.service import Service, Settings, Submission, cancel_when, start_hosted, until

DTYPES = {"STRING": "object", "UINT32": "uint32"}
CODES = {400: "INVALID_ARG", 413: "INVALID_ARG", 429: "UNAVAILABLE", 499: "CANCELLED"}
MEDIA_INFO = ("mode", "seed", "width", "height", "num_frames", "fps", "precision_trace")
UNSUPPORTED = UnsupportedFields(  # The OpenAI frontend sends some of these with every request.
    harmless={}, essential=neutral("n best_of", 1) | neutral("ignore_eos min_tokens", False) | neutral("logprobs")
)
Values = dict[str, Any]  # A request's inputs or a response's outputs, by name.


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        import triton_python_backend_utils  # It exists only inside Triton.

        self.backend = triton_python_backend_utils
        folder = Path(args["model_repository"], args["model_version"])
        options, loras = read_version(folder)
        assigned = {"CPU": "cpu", "GPU": f"cuda:{args['model_instance_device_id']}"}.get(args["model_instance_kind"])
        placement = Placement.choose(assigned or options.device, options.dtype, options.max_memory, options.compile)
        defaults = parse_source(drop_step_cache(options.defaults, OPTIONS_FILE), OPTIONS_FILE, folder)
        settings = Settings(args["model_name"], loras=loras, defaults=defaults)
        loader = Loader.open(
            options.model, options.revision, placement, options.guardrails, quantization=options.quantization
        )
        self.service = start_hosted(loader, settings)

    async def execute(self, requests: Sequence[Any]) -> None:
        """As it is a coroutine, Triton hands over further requests while these run."""
        await asyncio.gather(*map(self._respond, requests))

    def finalize(self) -> None:
        self.service.engine.close()

    async def _respond(self, request: Any) -> None:
        backend = self.backend
        sender = request.get_response_sender()
        try:
            work = answer(self.service, _inputs(request), lambda values: sender.send(self._response(values)))
            last = self._response(await cancel_when(until(sender.is_cancelled), work))
        except Exception as error:  # Triton would leave the client waiting.
            failure = self.service.public(error)
            if failure.status >= 500:
                backend.Logger.log_error(traceback.format_exc())
            code = getattr(backend.TritonError, CODES.get(failure.status, "INTERNAL"))
            last = backend.InferenceResponse(error=backend.TritonError(failure.message, code))
        sender.send(last, backend.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def _response(self, values: Values) -> Any:
        arrays = {name: np.array([value], DTYPES[OUTPUTS[name]]) for name, value in values.items()}
        return self.backend.InferenceResponse([self.backend.Tensor(name, array) for name, array in arrays.items()])


def _inputs(request: Any) -> Values:
    values = {}
    for tensor in request.inputs():
        value = tensor.as_numpy().item()
        try:
            values[tensor.name()] = value.decode() if isinstance(value, bytes) else value
        except UnicodeDecodeError:
            raise bad(tensor.name(), "must be text in UTF-8.") from None
    return values


async def answer(service: Service, inputs: Mapping[str, Any], send: Callable[[Values], None]) -> Values:
    """Return the last response. Those before it, if the request streams, go to `send`."""
    if "text_input" not in inputs:
        raise bad("text_input", "is required.")
    check_count([value for value in inputs.values() if isinstance(value, str)], service.settings.limits.values)
    if "generation_parameters" not in inputs:
        return await _text(service, inputs, send)
    if "sampling_parameters" in inputs:
        raise bad("sampling_parameters", "asks for text, and generation_parameters for media. Keep one.")
    sent = parse_object(inputs["generation_parameters"], "generation_parameters")
    if "prompt" in sent:
        raise bad("prompt", "belongs in text_input.")
    warnings: list[str] = []
    with collect_warnings(warnings):
        [output] = await render(service, sent | {"prompt": inputs["text_input"]}, encoded=True)
    info = {name: output.record[name] for name in MEDIA_INFO} | {
        "media_type": "image/png" if output.record["num_frames"] == 1 else "video/mp4",
        "action": None if output.action is None else output.action.tolist(),
        "warnings": warnings,
    }
    # In base64, as Triton's HTTP route for such models carries only JSON.
    return {"media_output": base64.b64encode(output.content).decode(), "media_info": json.dumps(info)}


async def _text(service: Service, inputs: Mapping[str, Any], send: Callable[[Values], None]) -> Values:
    streams = inputs.get("stream", False)
    submission = Submission(service.engine)
    await submission.start([_text_job(service, inputs)])
    async for _, event in submission.progress():
        if streams and isinstance(event, TextDelta) and event.text:
            send({"text_output": event.text})
    [completion] = submission.futures[0].result()
    last = {"text_output": "" if streams else completion.text, "finish_reason": completion.finish_reason}
    counts = {"num_input_tokens": completion.prompt_tokens, "num_output_tokens": completion.completion_tokens}
    return last | {name: count for name, count in counts.items() if inputs.get(f"return_{name}")}


def _text_job(service: Service, inputs: Mapping[str, Any]) -> TextJob:
    sent = UNSUPPORTED.remove(parse_object(inputs.get("sampling_parameters", "{}"), "sampling_parameters"))
    if inputs.get("return_logprobs"):
        raise bad("return_logprobs", "is not supported here. Use `cosmos3 serve`.")
    if (structured := sent.pop("structured_outputs", None)) is not None:
        sent["json_schema"] = _as_object(_as_object(structured).get("json"))
    name = sent.pop("lora_name", None)
    adapter = service.choose_adapter(None, None if name is None else {"name": name})
    # As in the vLLM backend, the prompt is repeated unless the request streams or says otherwise.
    sent.setdefault("echo", not inputs.get("exclude_input_in_output", inputs.get("stream", False)))
    sampling = parse_sampling(sent, SOURCE)
    return TextJob(inputs["text_input"], sampling, reasoner=reasoner_precision(service, {}), **adapter)


def _as_object(value: Any) -> Values:
    """The frontend sends JSON within JSON."""
    if not isinstance(value, str | dict):
        raise bad("structured_outputs", 'must be {"json": SCHEMA}.')
    return parse_object(value, "structured_outputs") if isinstance(value, str) else value

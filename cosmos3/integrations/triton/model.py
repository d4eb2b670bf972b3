"""What Triton's Python backend loads. Only there can it be imported."""

import asyncio
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as backend

from cosmos3.engine.loader import Loader
from cosmos3.integrations.hosting import start_service, while_wanted
from cosmos3.integrations.triton.repository import OPTIONS_FILE, OUTPUTS, read_version
from cosmos3.integrations.triton.responses import Values, answer
from cosmos3.request.sources import parse_source
from cosmos3.runtime.placement import Placement
from cosmos3.serve.errors import ApiError, bad
from cosmos3.serve.settings import Settings

DTYPES = {"STRING": "object", "UINT32": "uint32"}
CODES = {400: "INVALID_ARG", 413: "INVALID_ARG", 429: "UNAVAILABLE", 499: "CANCELLED"}


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        folder = Path(args["model_repository"], args["model_version"])
        options, loras = read_version(folder)
        assigned = {"CPU": "cpu", "GPU": f"cuda:{args['model_instance_device_id']}"}.get(args["model_instance_kind"])
        placement = Placement.choose(assigned or options.device, options.dtype, options.max_memory, options.compile)
        defaults = parse_source(options.defaults, OPTIONS_FILE, folder)
        settings = Settings(args["model_name"], loras=loras, defaults=defaults)
        loader = Loader.open(options.model, options.revision, placement, options.guardrails)
        self.service = start_service(loader, settings)

    async def execute(self, requests: Sequence[Any]) -> None:
        """As it is a coroutine, Triton hands over further requests while these run."""
        await asyncio.gather(*map(self._respond, requests))

    def finalize(self) -> None:
        self.service.engine.close()

    async def _respond(self, request: Any) -> None:
        sender = request.get_response_sender()
        try:
            work = answer(self.service, _inputs(request), lambda values: sender.send(_response(values)))
            last = _response(await while_wanted(work, sender.is_cancelled))
        except Exception as error:  # Triton would leave the client waiting.
            if (failure := ApiError.of(error)).status >= 500:
                backend.Logger.log_error(traceback.format_exc())
            code = getattr(backend.TritonError, CODES.get(failure.status, "INTERNAL"))
            last = backend.InferenceResponse(error=backend.TritonError(failure.body["error"]["message"], code))
        sender.send(last, backend.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def _inputs(request: Any) -> Values:
    values = {}
    for tensor in request.inputs():
        value = tensor.as_numpy().item()
        try:
            values[tensor.name()] = value.decode() if isinstance(value, bytes) else value
        except UnicodeDecodeError:
            raise bad(tensor.name(), "must be text in UTF-8.") from None
    return values


def _response(values: Values) -> Any:
    arrays = {name: np.array([value], DTYPES[OUTPUTS[name]]) for name, value in values.items()}
    return backend.InferenceResponse([backend.Tensor(name, array) for name, array in arrays.items()])

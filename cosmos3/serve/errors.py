"""Errors in OpenAI's shape, which name the field at fault."""

import errno
import os
import re
from typing import Any

from fastapi.responses import JSONResponse

from cosmos3.engine.interface import Cancelled, Overloaded, TimedOut
from cosmos3.errors import GenerationError, InputError
from cosmos3.quant.tuned import POLICY_KEYS
from cosmos3.request.sampling import Sampling
from cosmos3.request.sources import FIELDS

SOURCE = "request"  # What the layers below call it, at the start of their messages.
RETRY_SECONDS = 2
TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
SHORTAGES = {errno.EMFILE: (503, "The server has too many open files.")}
SHORTAGES |= dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), (507, "The server's disk is full."))
# Fields that have another name over HTTP.
HTTP_NAMES = {
    "vision_path": "input_reference",
    "enable_sound": "generate_sound",
    "add_duration_template": "use_duration_template",
    "add_resolution_template": "use_resolution_template",
    "actions": "action",
    "mode": "action_mode",
    "lora_scale": "lora",
    "height": "size",
    "width": "size",
}
TEXT_NAMES = ("additional_config", "messages", "chat_template_kwargs", "max_completion_tokens", "n")
NAMES = {*FIELDS, *Sampling.model_fields, *POLICY_KEYS, *HTTP_NAMES.values(), *TEXT_NAMES}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.param = status, message, param

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        for code, (status, message) in SHORTAGES.items():  # By its text, as other errors wrap it and blame the file.
            if os.strerror(code) in str(error) and getattr(error, "status", None) != status:
                return cls(status, f"{message} Try again later.")
        if isinstance(error, ApiError):
            return error
        message = str(error).removeprefix(f"{SOURCE}: ")
        if isinstance(error, InputError):
            return cls(400, message.replace("vision_path", "input_reference"), _field_in(message))
        if isinstance(error, GenerationError):
            return cls({Overloaded: 429, Cancelled: 499, TimedOut: 504}.get(type(error), 500), message)
        return cls(500, "The server failed. Its log says why.")

    @property
    def body(self) -> dict[str, Any]:
        kind = TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        message, param = (text and text.encode(errors="replace").decode() for text in (self.message, self.param))
        return {"error": {"message": message, "type": kind, "param": param, "code": self.status}}

    def response(self) -> JSONResponse:
        # OpenAI's client repeats a 5xx unless told not to, and here that would repeat minutes of work.
        headers = {"Retry-After": str(RETRY_SECONDS)} if self.status in (429, 503) else {"X-Should-Retry": "false"}
        if self.status == 408:
            headers["Connection"] = "close"
        if self.status == 401:
            headers["WWW-Authenticate"] = 'Basic realm="cosmos3"'  # So that a browser asks for the key.
        return JSONResponse(self.body, self.status, headers)


def bad(param: str, problem: str) -> ApiError:
    return ApiError(400, f"{param} {problem}", param)


def _field_in(message: str) -> str | None:
    """Messages name the field at fault before any other."""
    if unknown := re.match(r"unknown field '([^']*)'", message):
        return unknown[1]
    name = next((word for word in re.findall(r"\w+", message) if word in NAMES or word.startswith("prompt_up")), None)
    return name and HTTP_NAMES.get(name, name)

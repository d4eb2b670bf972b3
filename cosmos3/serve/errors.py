"""Errors have OpenAI's shape, `{"error": {"message", "type", "param", "code"}}`, where `param` names the bad field.

Warnings come in a reply's `warnings`, or as JSON in its `X-Warnings` header. A field of OpenAI, vLLM or vLLM-Omni that
cosmos3 lacks is accepted at its neutral value, such as `min_p=0`. Any other value is refused if it would change the
reply, and otherwise gets a warning.
"""

import errno
import json
import os
import re
from typing import Any

from fastapi.responses import JSONResponse

from cosmos3.engine.interface import Cancelled, Overloaded, TimedOut
from cosmos3.errors import GenerationError, InputError
from cosmos3.quant.tuned import POLICY_KEYS
from cosmos3.request.sources import FIELDS
from cosmos3.request.text import Sampling

SOURCE = "request"  # What the layers below call it, at the start of their messages.
RETRY_SECONDS = 2
MAX_WARNINGS_HEADER = 4000
STATUSES = {Overloaded: 429, Cancelled: 499, TimedOut: 504}
TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
DISK_FULL = (507, "The server's disk is full. Delete some videos, or try again later.")
SHORTAGES = {
    errno.EMFILE: (503, "The server has too many open files. Try again later."),
    errno.ENOSPC: DISK_FULL,
    errno.EDQUOT: DISK_FULL,
    errno.EFBIG: DISK_FULL,
}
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
        self.status = status
        self.message = message.encode(errors="replace").decode()  # It may quote half of a surrogate pair.
        self.param = param and param.encode(errors="replace").decode()

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        for code, shortage in SHORTAGES.items():
            if os.strerror(code) in str(error):  # By its text, as other errors wrap it and blame the file.
                return cls(*shortage)
        if isinstance(error, ApiError):
            return error
        message = str(error).removeprefix(f"{SOURCE}: ")
        if isinstance(error, InputError):
            return cls(400, message.replace("vision_path", "input_reference"), _field_in(message))
        if isinstance(error, GenerationError):
            return cls(STATUSES.get(type(error), 500), message)
        return cls(500, "The server failed. Its log says why.")

    @property
    def body(self) -> dict[str, Any]:
        kind = TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.status}}

    def response(self) -> JSONResponse:
        # OpenAI's client repeats a 5xx unless told not to, and here that would repeat minutes of work.
        headers = {"Retry-After": str(RETRY_SECONDS)} if self.status in (429, 503) else {"X-Should-Retry": "false"}
        if self.status == 408:
            headers["Connection"] = "close"
        if self.status == 401:
            headers["WWW-Authenticate"] = 'Basic realm="cosmos3"'  # So that a browser asks for the key.
        return JSONResponse(self.body, self.status, headers)


EXPECTED = (ApiError, InputError, GenerationError)  # Any other error is a bug, and is logged.


def bad(param: str, problem: str) -> ApiError:
    return ApiError(400, f"{param} {problem}", param)


def warnings_header(warnings: list[str]) -> dict[str, str]:
    """As JSON in ASCII, since warnings quote the user."""
    kept = [warning[:300] for warning in warnings]
    while len(json.dumps(kept)) > MAX_WARNINGS_HEADER:
        kept.pop()
    return {"X-Warnings": json.dumps(kept)} if kept else {}


def _field_in(message: str) -> str | None:
    """Messages name the field at fault before any other."""
    if unknown := re.match(r"unknown field '([^']*)'", message):
        return unknown[1]
    for word in re.findall(r"\w+", message):
        if word in NAMES or word.startswith("prompt_up"):
            return HTTP_NAMES.get(word, word)
    return None

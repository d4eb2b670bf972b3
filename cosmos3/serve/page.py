"""The page at `/`, and what it needs to know of the model and of a job."""

import base64
import hashlib
import re
from importlib.resources import files
from typing import Any

from fastapi.responses import HTMLResponse, Response
from starlette.datastructures import Headers

from cosmos3.checkpoint.source import BUILT_IN_REVISIONS
from cosmos3.errors import collect_warnings
from cosmos3.request.resolve import resolve_defaults
from cosmos3.request.schema import Request
from cosmos3.serve.errors import ApiError
from cosmos3.serve.service import Service

SCHEDULE_FIELDS = ("first_steps", "last_steps", "reasoner")
CONTENT_POLICY = "default-src 'none'; connect-src 'self'; img-src blob: data:; media-src blob:; frame-ancestors 'none'"


def page_response(status: int = 200, name: str = "page") -> Response:
    """With its style and script inside, since a browser that has no key yet can fetch nothing else."""
    folder, policy = files("cosmos3.serve"), CONTENT_POLICY
    html = folder.joinpath(f"{name}.html").read_text(encoding="utf-8")
    for kind, suffix in (("style", "css"), ("script", "js")):
        policy += f"; {kind}-src"
        for part in re.findall(rf">(\w+\.{suffix})</{kind}>", html):
            text = folder.joinpath(part).read_text(encoding="utf-8")
            html = html.replace(f">{part}<", f">{text}<")
            policy += f" 'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
    return HTMLResponse(html, status, {"Content-Security-Policy": policy})


def refusal_response(refusal: ApiError, path: str, headers: Headers) -> Response:
    """The page asks for the key itself: the dialog that a Basic challenge opens cannot say that a key is wrong."""
    wants_page = path == "/" and "text/html" in headers.get("accept", "")
    if refusal.status != 401 or not (wants_page or "x-requested-with" in headers):
        return refusal.response()
    response = page_response(401) if wants_page else refusal.response()
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


def settings_of(request: Request) -> dict[str, Any]:
    """Dense weights have no schedule, and a tuned policy has no first and last steps."""
    schedule = request.policy and {name: getattr(request.policy, name, None) for name in SCHEDULE_FIELDS}
    return {
        "size": f"{request.width}x{request.height}",
        "num_inference_steps": request.num_inference_steps,
        "pass_budget": request.pass_budget,
        **({"cosmos3_mixed_precision": schedule} if schedule else {}),
    }


def about_model(service: Service) -> dict[str, Any]:
    """Whether it is built in, under any name; whether arrows can steer it; the settings of a video given none."""
    profile, causal = service.checkpoint.profile, service.checkpoint.profile.causal
    with collect_warnings([]):  # The server gave them when it started.
        request = resolve_defaults(service.settings.defaults, "http", profile)
    return {
        "built_in": any(service.checkpoint.source.root in each.values() for each in BUILT_IN_REVISIONS.values()),
        "playable": causal is not None and request.raw_action_dim == 2,
        **settings_of(request),
    }

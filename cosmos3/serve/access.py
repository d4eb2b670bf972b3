"""With `--api-key` or `COSMOS3_API_KEY`, every route but `/health` needs the key.

Send it in the `Authorization` header as `Bearer KEY`, as `Api-Key KEY`, or as a Basic password. Spaces around a key are
ignored. A browser's WebSocket can send no header, so it offers two subprotocols instead: `cosmos3`, and `key.` followed
by the key in lower-case hex. The page asks for the key, and keeps it until its tab closes.

Requests from another origin's pages are always refused. A server on loopback that has no key also refuses a `Host`
other than `localhost` or an address, so set a key behind a proxy that passes its own name.

A request may name a local file only under `--allowed-local-media-path`, after links are resolved. It may name a URL
only on a host in `--allowed-media-domains`, and redirects are checked too.
"""

import base64
import hashlib
import hmac
import re
from contextlib import suppress
from importlib.resources import files

from starlette.datastructures import Headers
from starlette.responses import HTMLResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from cosmos3.serve.errors import ApiError

# Names that no other site can point at this machine: localhost, and addresses.
LOCAL_HOST = re.compile(r"(localhost|[\d.]+|\[[\da-f:.]+\])(:\d+)?", re.IGNORECASE)
SUBPROTOCOL = "cosmos3"
OFFERED_KEY = re.compile(r"\bkey\.((?:[0-9a-f]{2})+)")
CONTENT_POLICY = "default-src 'none'; connect-src 'self'; img-src blob: data:; media-src blob:; frame-ancestors 'none'"


class Guard:
    def __init__(self, app: ASGIApp, key: str | None = None) -> None:
        self.app = app
        self.key = key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        respond = self.app
        if scope["type"] != "lifespan" and scope["path"] != "/health":
            respond = self._refusal(scope) or self.app
        await respond(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if self.key and not _has_key(headers, self.key):
            return _ask_for_key(scope["path"], headers)
        # Any page that the operator visits may post a form or open a WebSocket to loopback.
        if "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host"):
            return ApiError(403, "Pages from another origin may not use this server.").response()
        # Such a page can also point its own name at loopback, and so become the same origin.
        address, _ = scope.get("server") or ("", None)
        if not self.key and is_loopback(address) and not LOCAL_HOST.fullmatch(headers.get("host", "localhost")):
            problem = "The Host header is not localhost or an address. To serve a name, set --api-key."
            return ApiError(403, problem).response()
        return None


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def _has_key(headers: Headers, key: str) -> bool:
    """HTTP drops the spaces around a header's value, so they are no part of a key."""
    sent = _key_in(headers).strip()
    return sent != b"" and hmac.compare_digest(sent, key.encode().strip())


def _key_in(headers: Headers) -> bytes:
    """OpenAI's clients say Bearer, openpi's says Api-Key, and a browser sends the key as a password."""
    if offered := OFFERED_KEY.search(headers.get("sec-websocket-protocol", "")):
        return bytes.fromhex(offered[1])
    scheme, _, value = headers.get("authorization", "").encode("latin-1").partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value if scheme.lower() in (b"bearer", b"api-key") else b""


def _ask_for_key(path: str, headers: Headers) -> Response:
    """The page asks for the key itself: the dialog that a Basic challenge opens cannot say that a key is wrong."""
    refusal = ApiError(401, "The API key is missing or wrong. Send `Authorization: Bearer KEY`.")
    wants_page = path == "/" and "text/html" in headers.get("accept", "")
    response = page_response("page", 401) if wants_page else refusal.response()
    if wants_page or "x-requested-with" in headers:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def page_response(name: str, status: int = 200) -> Response:
    """With its style and script inside, since a browser that has no key yet can fetch nothing else."""
    folder = files("cosmos3.serve")
    policy = CONTENT_POLICY
    html = folder.joinpath(f"{name}.html").read_text(encoding="utf-8")
    for kind, suffix in (("style", "css"), ("script", "js")):
        policy += f"; {kind}-src"
        for part in re.findall(rf">(\w+\.{suffix})</{kind}>", html):
            text = folder.joinpath(part).read_text(encoding="utf-8")
            html = html.replace(f">{part}<", f">{text}<")
            digest = hashlib.sha256(text.encode()).digest()
            policy += f" 'sha256-{base64.b64encode(digest).decode()}'"
    return HTMLResponse(html, status, {"Content-Security-Policy": policy})

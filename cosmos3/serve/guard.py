"""What every request passes before it reaches a route: the key, the host and the origin."""

import base64
import hmac
import re
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from cosmos3.serve.errors import ApiError
from cosmos3.serve.page import refusal_response
from cosmos3.serve.settings import Settings

# Names that no other site can point at this machine: localhost, and addresses.
LOCAL_HOST = re.compile(r"(localhost|[\d.]+|\[[\da-f:.]+\])(:\d+)?", re.IGNORECASE)
# A browser's WebSocket can send no header. It offers this subprotocol, and the key in hex as a second one.
SUBPROTOCOL, OFFERED_KEY = "cosmos3", re.compile(r"\bkey\.((?:[0-9a-f]{2})+)")


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self.app, self.key = app, settings.api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/health":
            return await self.app(scope, receive, send)
        if refusal := self._refusal(Headers(scope=scope), (scope.get("server") or ("",))[0]):
            return await refusal_response(refusal, scope["path"], Headers(scope=scope))(scope, receive, send)
        await self.app(scope, receive, send)

    def _refusal(self, headers: Headers, address: str) -> ApiError | None:
        if self.key and not hmac.compare_digest(_key_in(headers), self.key.encode()):
            return ApiError(401, "The API key is missing or wrong. Send `Authorization: Bearer KEY`.")
        # Any page that the operator visits may post a form or open a WebSocket to loopback.
        if "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host"):
            return ApiError(403, "Pages from another origin may not use this server.")
        # Such a page can also point its own name at loopback, and so become the same origin.
        if not self.key and is_loopback(address) and not LOCAL_HOST.fullmatch(headers.get("host", "localhost")):
            return ApiError(403, "The Host header is not localhost or an address. To serve a name, set --api-key.")
        return None


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def _key_in(headers: Headers) -> bytes:
    """OpenAI's clients say Bearer, openpi's says Api-Key, and a browser sends the key as a password."""
    if offered := OFFERED_KEY.search(headers.get("sec-websocket-protocol", "")):
        return bytes.fromhex(offered[1])
    scheme, _, value = headers.get("authorization", "").encode("latin-1").partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value if scheme.lower() in (b"bearer", b"api-key") else b""

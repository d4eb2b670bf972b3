"""The review page, and the three routes behind it. It needs no model."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from pydantic import BaseModel, Field

from cosmos3.batch.decisions import Status, Verdict
from cosmos3.errors import InputError
from cosmos3.serve.access import Guard, page_response
from cosmos3.serve.errors import ApiError
from cosmos3.serve.parsing import parse_object, validate
from cosmos3.tools.review import Replaced, ReviewedClip, ReviewFolder

MAX_BODY_BYTES = 2**20
MAX_CLIPS = 1000  # Of one decision.
INDEX_SECONDS = 2.0  # A decision is stored at once. The index is rewritten whole, so it waits for a few.
PRIVATE = {"Cross-Origin-Resource-Policy": "same-origin", "X-Content-Type-Options": "nosniff"}


class Decided(BaseModel):
    clips: Annotated[list[tuple[str, str]], Field(max_length=MAX_CLIPS)]  # Names and digests.
    verdict: Verdict | None
    only_if: Status | None = None


def create_review_app(folder: ReviewFolder) -> FastAPI:
    has_news = asyncio.Event()

    async def keep_indexed() -> None:
        while await has_news.wait():
            await asyncio.sleep(INDEX_SECONDS)
            has_news.clear()
            await asyncio.to_thread(folder.index.update)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        indexer = asyncio.create_task(keep_indexed())
        yield
        indexer.cancel()
        folder.index.update()  # Here, as uvicorn ends the process if it was stopped by SIGTERM.

    app = FastAPI(lifespan=lifespan, openapi_url=None)

    @app.get("/")
    def page() -> Response:
        return page_response("review")

    @app.get("/clips")
    def clips() -> Response:
        listing = {"folder": folder.path.resolve().name, "clips": list(map(_described, folder.clips()))}
        return JSONResponse(listing, headers=PRIVATE | {"Cache-Control": "no-store"})

    @app.get("/media")
    def media(name: str, sha256: str) -> Response:
        return FileResponse(folder.clip(name, sha256).path, headers=PRIVATE)

    @app.post("/decisions")
    async def decide(request: Request) -> Response:
        length = request.headers.get("content-length", "")
        if not length.isdecimal() or int(length) > MAX_BODY_BYTES:
            raise ApiError(413, f"Send a Content-Length of at most {MAX_BODY_BYTES:,} bytes.")
        body = validate(Decided, parse_object((await request.body()).decode(errors="replace"), "body"))
        decided = await asyncio.to_thread(folder.decide, body.clips, body.verdict, body.only_if)
        has_news.set()
        return JSONResponse({"clips": list(map(_described, decided))})

    for kind in (ApiError, InputError, OSError):
        app.add_exception_handler(kind, _respond)
    app.add_middleware(Guard)
    return app


def _described(clip: ReviewedClip) -> dict[str, Any]:
    same = ("name", "sha256", "kind", "prompt", "decision", "scores", "is_rejected")
    # As text, since the page's numbers have only 53 bits.
    labels = {key: value if isinstance(value, str) else json.dumps(value) for key, value in clip.labels.items()}
    about = {"seed": str(clip.seed), "labels": labels, "is_replacement": "original_seed" in clip.run}
    about["round"] = clip.run.get("rejections_before", 0)  # The same for the replacements of one round.
    return {key: getattr(clip, key) for key in same} | about


async def _respond(_: Request, error: Exception) -> Response:
    if isinstance(error, OSError):
        return ApiError(500, f"The folder cannot be read or written ({error.strerror}).").response()
    return (ApiError(409, str(error)) if isinstance(error, Replaced) else ApiError.of(error)).response()

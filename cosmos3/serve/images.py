"""OpenAI's image generation and editing, with vLLM-Omni's fields."""

import asyncio
import base64
import io
import re
import time
import zipfile
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from PIL import Image

from cosmos3.engine.interface import Output
from cosmos3.serve.errors import bad
from cosmos3.serve.fields import from_form
from cosmos3.serve.intake import Intake
from cosmos3.serve.media import Uploads
from cosmos3.serve.rendering import Rendering, receive
from cosmos3.serve.service import Service, warnings_header
from cosmos3.serve.store import Store

IMAGE_KEYS = ("image", "image[]", "url", "url[]")
CHOICES: dict[str, tuple[Any, ...]] = {  # The first is the default.
    "output_format": ("png", "jpeg", "webp"),
    "response_format": ("b64_json", "file"),
    "stream": (False,),
    "num_frames": (1,),
}


def image_routes(service: Service, store: Store, intake: Intake) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/images/generations")
    async def generate(request: Request) -> Response:
        return await answer(request, intake.json(request))

    @router.post("/v1/images/edits")
    async def edit(request: Request) -> Response:
        return await answer(request, edit_fields(request))

    @asynccontextmanager
    async def edit_fields(request: Request) -> AsyncIterator[dict[str, Any]]:
        async with intake.form(request) as items:
            images = [value for key, value in items if key in IMAGE_KEYS]
            if len(images) != 1:
                raise bad("image", f"is given {len(images)} times, but the model edits one image.")
            sent = await asyncio.to_thread(from_form, [item for item in items if item[0] not in IMAGE_KEYS])
            sent["n"] = int(n) if re.fullmatch(r"[0-9]{1,9}", n := str(sent.get("n", 1))) else n
            sent |= {"input_reference": images[0], "mode": "image2image"}
            yield sent
            sent.clear()

    async def read(sent: dict[str, Any], uploads: Uploads) -> tuple[dict[str, Any], Rendering]:
        chosen = {name: sent.pop(name, values[0]) for name, values in CHOICES.items()}
        for name, value in chosen.items():
            if value not in CHOICES[name]:
                raise bad(name, f"is {value!r:.80}, but must be {' or '.join(map(repr, CHOICES[name]))}.")
        n = service.check_n(sent.pop("n", 1))
        sent |= {"num_frames": 1, "image_save_quality": sent.pop("output_compression", sent.get("image_save_quality"))}
        _, rendering = await receive(service, sent, uploads, [], n=n, output="frames", timeout=service.settings.timeout)
        if rendering.job.request.num_frames != 1:
            raise bad("extra_params", "ask for a video. Use /v1/videos.")
        return chosen, rendering

    async def answer(request: Request, body: AbstractAsyncContextManager[dict[str, Any]]) -> Response:
        with store.new_folder() as folder:
            async with body as sent:
                chosen, rendering = await read(sent, Uploads(service.settings, folder))
            rendering.http, kind = request, chosen["output_format"]
            await rendering.place()
            outputs = await rendering.finish()
        files = await asyncio.to_thread(lambda: [_encode(media, kind) for media in outputs])
        record = outputs[0].record
        if chosen["response_format"] == "file":
            headers = {"X-Precision-Trace": ",".join(record["precision_trace"])} | warnings_header(rendering.warnings)
            if len(files) == 1:
                return Response(files[0], headers=headers, media_type=f"image/{kind}")
            return Response(_zipped(files, kind), headers=headers, media_type="application/zip")
        data = [
            {
                "b64_json": base64.b64encode(file).decode(),
                "url": None,
                "revised_prompt": record["prompt"] if rendering.caption else None,
                "seed": media.record["seed"],
                "precision_trace": media.record["precision_trace"],
            }
            for file, media in zip(files, outputs, strict=True)
        ]
        about = {"output_format": kind, "size": f"{record['width']}x{record['height']}", "warnings": rendering.warnings}
        return JSONResponse({"created": int(time.time()), "data": data, **about})

    return router


def _encode(media: Output, kind: str) -> bytes:
    Image.fromarray(np.asarray(media.content)[0]).save(
        file := io.BytesIO(), kind, quality=media.record["image_save_quality"]
    )
    return file.getvalue()


def _zipped(files: list[bytes], kind: str) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for index, file in enumerate(files):
            archive.writestr(f"image_{index}.{kind}", file)
    return buffer.getvalue()

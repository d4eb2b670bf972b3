"""The routes for videos and images: OpenAI's, as vLLM-Omni extends them."""

import asyncio
import base64
import io
import json
import re
import time
import zipfile
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import FileResponse, JSONResponse
from PIL import Image

from cosmos3.engine.interface import Output
from cosmos3.serve.errors import ApiError, bad, warnings_header
from cosmos3.serve.intake import Body, Intake
from cosmos3.serve.jobs import JobRunner, JobStore, StoredJob
from cosmos3.serve.rendering import Rendering, read_request, revised_prompt
from cosmos3.serve.service import Service, cancel_when

POLL_AFTER_MS = "250"
IMAGE_CHOICES: dict[str, tuple[Any, ...]] = {  # The first is the default.
    "output_format": ("png", "jpeg", "webp"),
    "response_format": ("b64_json", "file"),
    "stream": (False,),
    "num_frames": (1,),
}


def video_routes(service: Service, jobs: JobRunner, intake: Intake) -> APIRouter:
    router = APIRouter(prefix="/v1/videos")
    store = jobs.store

    async def read(body: Body, folder: Path, timeout: float | None = None) -> Rendering:
        is_json = body.request.headers.get("content-type", "").startswith("application/json")
        async with intake.parsed(body, is_form=not is_json) as sent:
            return await read_request(service, sent, folder, timeout=timeout)

    def find(id: str, param: str = "video_id") -> StoredJob:
        if job := store.get(id):
            return job
        raise ApiError(404, f"There is no video {id!r:.80}. It may have expired.", param)

    @router.post("")
    async def create(body: Annotated[Body, Depends(intake.admit)]) -> Response:
        """Start a [job](#jobs) from a form or JSON, and return it at once."""
        with store.new_folder() as folder:
            rendering = await read(body, folder)
            return JSONResponse(await jobs.create(rendering, body.warnings))

    @router.post("/sync")
    async def create_and_wait(body: Annotated[Body, Depends(intake.admit)]) -> Response:
        """Make a clip and return the MP4, with the headers `X-Precision-Trace`, `X-Seed` and `X-Warnings`."""
        started = time.monotonic()
        with store.new_folder() as folder:
            rendering = await read(body, folder, service.settings.timeout)
            [output] = await cancel_when(body.disconnected(), rendering.outputs())
        if output.action is not None:
            body.warnings.append("The predicted action is not in this reply. POST to /v1/videos to get it.")
        headers = {
            "X-Request-Id": folder.name,
            "X-Model": json.dumps(rendering.fields["model"])[1:-1],  # Escaped to ASCII.
            "X-Inference-Time-S": f"{time.monotonic() - started:.3f}",
            "X-Seed": str(output.record["seed"]),
            "X-Precision-Trace": ",".join(output.record["precision_trace"]),
        }
        return Response(output.content, headers=headers | warnings_header(body.warnings), media_type="video/mp4")

    @router.get("")
    async def list_jobs(
        after: str | None = None,
        limit: Annotated[int | None, Query(ge=0, le=100)] = None,
        order: Literal["asc", "desc"] = "desc",
        unfinished: bool = False,
    ) -> Response:
        """List the jobs, newest first. It takes `after`, `limit` (at most 100), `order` and `unfinished=true`."""
        most = -1 if limit is None else limit + 1
        found = store.page(after and find(after, "after").id, most, order == "desc", unfinished)
        data = [jobs.view(job) for job in found[:limit]]
        ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
        return JSONResponse({"object": "list", "data": data, **ends, "has_more": len(found) > len(data)})

    @router.get("/{video_id}")
    async def retrieve(video_id: str) -> Response:
        """Give one job. A failed job also comes with status 200, unlike in vLLM-Omni, as OpenAI's client needs that."""
        return JSONResponse(jobs.view(find(video_id)), headers={"OpenAI-Poll-After-Ms": POLL_AFTER_MS})

    @router.get("/{video_id}/content")
    async def content(video_id: str, variant: str = "video") -> Response:
        """Download a job's MP4, or with `variant=input_reference` the file that it was sent."""
        job = find(video_id)
        if variant == "input_reference":
            if "vision_path" not in job.fields:
                raise ApiError(404, "This job was sent no input_reference.", "variant")
            return _file_response(store.root / job.id / job.fields["vision_path"], variant)
        if variant != "video":
            raise bad("variant", "must be 'video' or 'input_reference'.")
        if job.view["status"] == "failed":
            raise ApiError(422, f"The job failed: {job.view['error']['message']}")
        if job.view["status"] != "completed":
            raise ApiError(404, "The video is not ready yet.")
        return _file_response(jobs.video(job.id), job.id)

    @router.delete("/{video_id}")
    async def delete(video_id: str) -> Response:
        """Cancel a job, and remove it with its files."""
        await jobs.delete(find(video_id).id)
        return JSONResponse({"id": video_id, "deleted": True, "object": "video.deleted"})

    return router


def _file_response(path: Path, stem: str) -> Response:
    if not path.is_file():
        raise ApiError(404, "The file is gone from the server.")
    return FileResponse(path, filename=stem + path.suffix, headers={"X-Content-Type-Options": "nosniff"})


def image_routes(service: Service, store: JobStore, intake: Intake) -> APIRouter:
    router = APIRouter(prefix="/v1/images")

    @router.post("/generations")
    async def generate(body: Annotated[Body, Depends(intake.admit)]) -> Response:
        """Make `n` images, with the seeds `seed`, `seed + 1` and so on. `output_format` is `png`, `jpeg` or `webp`.
        `response_format` is `b64_json`, or `file` for the image itself or a ZIP file of several."""
        return await answer(body, is_edit=False)

    @router.post("/edits")
    async def edit(body: Annotated[Body, Depends(intake.admit)]) -> Response:
        """Edit the one `image` of a form as the prompt says. It replies as `/v1/images/generations` does."""
        return await answer(body, is_edit=True)

    async def answer(body: Body, is_edit: bool) -> Response:
        with store.new_folder() as folder:
            async with intake.parsed(body, is_form=is_edit) as sent:
                if is_edit:
                    _translate_edit(sent)
                chosen = _take_image_choices(sent)
                options = {"n": service.check_n(sent.pop("n", 1)), "timeout": service.settings.timeout}
                rendering = await read_request(service, sent, folder, output="frames", **options)
            if rendering.job.request.num_frames != 1:
                raise bad("extra_params", "ask for a video. Use /v1/videos.")
            outputs = await cancel_when(body.disconnected(), rendering.outputs())
        respond = _images_as_file if chosen["response_format"] == "file" else _images_as_json
        return await asyncio.to_thread(respond, outputs, chosen["output_format"], body.warnings)

    return router


def _translate_edit(sent: dict[str, Any]) -> None:
    given = [sent.pop(name) for name in ("image", "url") if name in sent]
    images = [image for each in given for image in (each if isinstance(each, list) else [each])]
    if len(images) != 1:
        raise bad("image", f"is given {len(images)} times, but the model edits one image.")
    sent |= {"input_reference": images[0], "mode": "image2image"}
    if re.fullmatch(r"[0-9]{1,9}", str(sent.get("n"))):
        sent["n"] = int(sent["n"])


def _take_image_choices(sent: dict[str, Any]) -> dict[str, Any]:
    chosen = {name: sent.pop(name, values[0]) for name, values in IMAGE_CHOICES.items()}
    for name, value in chosen.items():
        if value not in IMAGE_CHOICES[name]:
            raise bad(name, f"is {value!r:.80}, but must be {' or '.join(map(repr, IMAGE_CHOICES[name]))}.")
    sent["num_frames"] = 1
    if "output_compression" in sent:
        sent["image_save_quality"] = sent.pop("output_compression")
    return chosen


def _images_as_json(outputs: list[Output], kind: str, warnings: list[str]) -> Response:
    record = outputs[0].record
    data = [
        {
            "b64_json": base64.b64encode(_encode(output, kind)).decode(),
            "url": None,
            "revised_prompt": revised_prompt(output),
            "seed": output.record["seed"],
            "precision_trace": output.record["precision_trace"],
        }
        for output in outputs
    ]
    about = {"output_format": kind, "size": f"{record['width']}x{record['height']}", "warnings": warnings}
    return JSONResponse({"created": int(time.time()), "data": data, **about})


def _images_as_file(outputs: list[Output], kind: str, warnings: list[str]) -> Response:
    headers = {"X-Precision-Trace": ",".join(outputs[0].record["precision_trace"])} | warnings_header(warnings)
    if len(outputs) == 1:
        return Response(_encode(outputs[0], kind), headers=headers, media_type=f"image/{kind}")
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for index, output in enumerate(outputs):
            archive.writestr(f"image_{index}.{kind}", _encode(output, kind))
    return Response(file.getvalue(), headers=headers, media_type="application/zip")


def _encode(output: Output, kind: str) -> bytes:
    file = io.BytesIO()
    Image.fromarray(output.content[0]).save(file, kind, quality=output.record["image_save_quality"])
    return file.getvalue()

"""vLLM-Omni's video routes, which extend OpenAI's."""

import asyncio
import json
import time
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse, JSONResponse

from cosmos3.serve.errors import ApiError, bad
from cosmos3.serve.fields import from_form
from cosmos3.serve.intake import Intake
from cosmos3.serve.jobs import Jobs
from cosmos3.serve.media import Uploads
from cosmos3.serve.rendering import Rendering, receive
from cosmos3.serve.service import Service, warnings_header
from cosmos3.serve.store import Job

POLL_AFTER_MS = "250"


def video_routes(service: Service, jobs: Jobs, intake: Intake) -> APIRouter:
    router, store = APIRouter(prefix="/v1/videos"), jobs.store

    async def read(request: Request, folder: Path, **options: Any) -> tuple[dict[str, Any], Rendering]:
        uploads = Uploads(service.settings, folder)
        if request.headers.get("content-type", "").startswith("application/json"):
            async with intake.json(request) as sent:
                return await receive(service, sent, uploads, [], **options)
        async with intake.form(request) as items:
            return await receive(service, await asyncio.to_thread(from_form, items), uploads, [], **options)

    def find(id: str, param: str = "video_id") -> Job:
        if (job := store.get(id)) is None:
            raise ApiError(404, f"There is no video {id!r:.80}. It may have expired.", param)
        return job

    @router.post("")
    async def create(request: Request) -> Response:
        with store.new_folder() as folder:
            return JSONResponse(await jobs.create(*await read(request, folder), folder))

    @router.post("/sync")
    async def create_and_wait(request: Request) -> Response:
        started = time.monotonic()
        with store.new_folder() as folder:
            fields, rendering = await read(request, folder, timeout=service.settings.timeout)
            rendering.http = request  # Unlike a job, it ends when its client goes away.
            await rendering.place()
            [media] = await rendering.finish()
        if media.action is not None:
            rendering.warnings.append("The predicted action is not in this reply. POST to /v1/videos to get it.")
        headers = {
            "X-Request-Id": folder.name,
            "X-Model": json.dumps(fields["model"])[1:-1],  # Escaped to ASCII.
            "X-Inference-Time-S": f"{time.monotonic() - started:.3f}",
            "X-Seed": str(media.record["seed"]),
            "X-Precision-Trace": ",".join(media.record["precision_trace"]),
        }
        return Response(media.content, headers=headers | warnings_header(rendering.warnings), media_type="video/mp4")

    @router.get("")
    async def list_jobs(
        after: str | None = None,
        limit: Annotated[int | None, Query(ge=0, le=100)] = None,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        found = store.page(after and find(after, "after").id, -1 if limit is None else limit + 1, order == "desc")
        data = [jobs.view(job) for job in found[:limit]]
        ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
        return JSONResponse({"object": "list", "data": data, **ends, "has_more": len(found) > len(data)})

    @router.get("/{video_id}")
    async def retrieve(video_id: str) -> Response:
        return JSONResponse(jobs.view(find(video_id)), headers={"OpenAI-Poll-After-Ms": POLL_AFTER_MS})

    @router.get("/{video_id}/content")
    async def content(video_id: str, variant: str = "video") -> Response:
        job = find(video_id)
        if variant != "video":
            raise bad("variant", "must be 'video'.")
        if job.view["status"] == "failed":
            raise ApiError(422, f"The job failed: {job.view['error']['message']}")
        if job.view["status"] != "completed":
            raise ApiError(404, "The video is not ready yet.")
        return FileResponse(jobs.video(job.id), media_type="video/mp4", filename=job.view["file_name"])

    @router.delete("/{video_id}")
    async def delete(video_id: str) -> Response:
        await jobs.delete(find(video_id).id)
        return JSONResponse({"id": video_id, "deleted": True, "object": "video.deleted"})

    return router

"""The application: its routes, its errors, and what happens at start and stop."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.engine.interface import Engine
from cosmos3.errors import GenerationError, InputError, suggest
from cosmos3.serve.admission import Admission
from cosmos3.serve.errors import ApiError
from cosmos3.serve.guard import Guard
from cosmos3.serve.images import image_routes
from cosmos3.serve.intake import Intake
from cosmos3.serve.jobs import Jobs
from cosmos3.serve.live.route import live_routes
from cosmos3.serve.metrics import Timed, registry_for
from cosmos3.serve.page import about_model, page_response
from cosmos3.serve.robot import robot_routes
from cosmos3.serve.service import Service
from cosmos3.serve.settings import Settings
from cosmos3.serve.store import Store
from cosmos3.serve.text import text_routes
from cosmos3.serve.videos import video_routes

EXPECTED = (ApiError, InputError, GenerationError, HTTPException, RequestValidationError, ClientDisconnect)


def create_app(engine: Engine, checkpoint: Checkpoint, store: Store, settings: Settings) -> FastAPI:
    """When the application stops, it closes `engine` and `store`."""
    service = Service(engine, checkpoint, settings)
    jobs, intake, registry = Jobs(service, store), Intake(settings.limits), registry_for(engine)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        jobs.resume()
        sweeper = asyncio.create_task(jobs.sweep())
        yield
        sweeper.cancel()
        await jobs.suspend()
        await asyncio.to_thread(service.engine.close)
        store.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.state.engine = service.engine
    app.include_router(_about(service, registry))
    app.include_router(video_routes(service, jobs, intake))
    app.include_router(image_routes(service, store, intake))
    app.include_router(text_routes(service, intake))
    app.include_router(robot_routes(service))
    app.include_router(live_routes(service))
    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, partial(_respond, service))
    app.add_middleware(Admission, settings=settings, jobs=jobs.unfinished)
    app.add_middleware(Guard, settings=settings)
    app.add_middleware(Timed, registry=registry)
    return app


def _about(service: Service, registry: CollectorRegistry) -> APIRouter:
    router, name, started = APIRouter(), service.settings.name, int(time.time())

    @router.get("/")
    async def page() -> Response:
        return page_response()

    @router.get("/health")
    async def health() -> Response:
        is_well = service.engine.failure is None
        return JSONResponse({"status": "healthy" if is_well else "unhealthy"}, 200 if is_well else 503)

    @router.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    def offered() -> dict[str, dict[str, Any]]:
        about = {"object": "model", "created": started, "owned_by": "cosmos3", **about_model(service)}
        parents = {name: None} | dict.fromkeys(service.adapters(), name)
        return {id: {"id": id, "parent": parent, **about} for id, parent in parents.items()}

    @router.get("/v1/models")
    def models() -> Response:
        return JSONResponse({"object": "list", "data": list(offered().values())})

    @router.get("/v1/models/{id:path}")  # A Hub name holds a slash.
    def model(id: str) -> Response:
        if not id:
            return models()
        if id not in (known := offered()):
            raise ApiError(404, f"There is no model {id!r:.80}. {suggest(id, known)}", "model")
        return JSONResponse(known[id])

    return router


async def _respond(service: Service, _: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    elif isinstance(error, RequestValidationError):
        param = str(error.errors()[0]["loc"][-1])
        error = ApiError(400, f"{param}: {error.errors()[0]['msg']}.", param)
    elif isinstance(error, ClientDisconnect):
        error = ApiError(499, "The client went away.")
    return service.public(error).response()

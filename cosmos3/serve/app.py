"""The application: its routes, its metrics, and what happens at start and stop."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cosmos3.checkpoint.source import BUILT_IN_REVISIONS
from cosmos3.engine.interface import Engine
from cosmos3.errors import collect_warnings, suggest
from cosmos3.pipelines.modes import mode_of
from cosmos3.pipelines.resolve import resolve_defaults
from cosmos3.serve.access import Guard, page_response
from cosmos3.serve.actions import sglang_routes
from cosmos3.serve.errors import EXPECTED, ApiError
from cosmos3.serve.intake import Intake
from cosmos3.serve.jobs import JobRunner, JobStore
from cosmos3.serve.live import live_routes
from cosmos3.serve.media import image_routes, video_routes
from cosmos3.serve.rendering import describe_settings
from cosmos3.serve.robot import PolicyService, nvidia_routes, openpi_routes
from cosmos3.serve.service import Service, Settings
from cosmos3.serve.text import text_routes

BUCKETS = (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


def create_app(engine: Engine, store: JobStore, settings: Settings) -> FastAPI:
    """When the application stops, it closes `engine` and `store`."""
    service = Service(engine, settings)
    jobs = JobRunner(service, store)
    intake = Intake(settings, jobs.count_unfinished)
    registry = CollectorRegistry()
    registry.register(EngineCollector(engine))
    ProcessCollector(registry=registry)
    stages = Histogram("cosmos3_policy_seconds", "Time to an action", ["stage"], registry=registry, buckets=BUCKETS)
    policies = PolicyService(service, stages)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with jobs.running():
            yield
        await asyncio.to_thread(engine.close)
        store.close()

    async def respond(_: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, error.detail)
        elif isinstance(error, RequestValidationError):
            param = str(error.errors()[0]["loc"][-1])
            error = ApiError(400, f"{param}: {error.errors()[0]['msg']}.", param)
        elif isinstance(error, ClientDisconnect):
            error = ApiError(499, "The client went away.")
        return service.public(error).response()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.include_router(_status_routes(service, registry))
    app.include_router(video_routes(service, jobs, intake))
    app.include_router(image_routes(service, store, intake))
    app.include_router(text_routes(service, intake))
    for policy_routes in (openpi_routes, nvidia_routes, sglang_routes):
        app.include_router(policy_routes(policies, intake))
    app.include_router(live_routes(service), dependencies=[Depends(intake.admit_websocket)])
    for kind in (*EXPECTED, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, respond)
    app.add_middleware(Guard, key=settings.api_key)
    app.add_middleware(RouteTimer, registry=registry)
    return app


def _status_routes(service: Service, registry: CollectorRegistry) -> APIRouter:
    router = APIRouter()
    name = service.settings.name
    started = int(time.time())

    @router.get("/")
    async def page() -> Response:
        """Show the web page, which makes clips and lists every client's jobs. It fetches nothing from other sites."""
        return page_response("page")

    @router.get("/health")
    async def health() -> Response:
        """Answer 200 while the engine works, and 503 once it has failed. It needs no API key."""
        is_well = service.engine.failure is None
        return JSONResponse({"status": "healthy" if is_well else "unhealthy"}, 200 if is_well else 503)

    @router.get("/metrics")
    def metrics() -> Response:
        """Give the engine's counters and each route's times, for Prometheus."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    def offered() -> dict[str, dict[str, Any]]:
        about = {"object": "model", "created": started, "owned_by": "cosmos3", **_describe_model(service)}
        parents = {name: None} | dict.fromkeys(service.adapters(), name)
        return {id: {"id": id, "parent": parent, **about} for id, parent in parents.items()}

    @router.get("/v1/models")
    def models() -> Response:
        """List the model, and each adapter in `--lora-dir`. An entry has `built_in`, `playable`, `keep_seconds`, and
        the default `size`, `num_inference_steps`, `pass_budget` and `cosmos3_mixed_precision`."""
        return JSONResponse({"object": "list", "data": list(offered().values())})

    @router.get("/v1/models/{id:path}")  # A Hub name holds a slash.
    def model(id: str) -> Response:
        """Give one entry of that list."""
        if not id:
            return models()
        known = offered()
        if id not in known:
            raise ApiError(404, f"There is no model {id!r:.80}. {suggest(id, known)}", "model")
        return JSONResponse(known[id])

    return router


def _describe_model(service: Service) -> dict[str, Any]:
    """Whether it is built in, under any name; whether arrows can steer it; the settings of a video given none."""
    checkpoint = service.engine.checkpoint
    with collect_warnings([]):  # The server gave them when it started.
        request = resolve_defaults(service.settings.defaults, "http", checkpoint.profile)
    return {
        "built_in": any(checkpoint.source.root in each.values() for each in BUILT_IN_REVISIONS.values()),
        "playable": mode_of(request).is_real_time and request.raw_action_dim == 2,
        "keep_seconds": service.settings.keep_seconds,
        **describe_settings(request),
    }


class EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def collect(self) -> Iterator[Metric]:
        for name, value in self.engine.stats().items():
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield family(f"cosmos3_{name}", name.replace("_", " ").capitalize(), value)


class RouteTimer:
    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self.app = app
        self.seconds = Histogram(
            "cosmos3_http_seconds", "Time to a reply's end", ("route", "status"), registry=registry, buckets=BUCKETS
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        started = time.monotonic()
        status = 500

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, noting)
        finally:  # By the route's name, never the path: users' paths would be labels without end.
            route = getattr(scope.get("endpoint"), "__name__", "other")
            self.seconds.labels(route, status).observe(time.monotonic() - started)

"""The server answers as the policy of the robot that its settings or its checkpoint describe, in three protocols.

For a checkpoint that was post-trained on LIBERO, for example, start it with `--set domain_name=libero --set
action_stats_path=FILE`. A server that is set to one `domain_name` refuses requests for another, as its statistics would
not fit them.

Replies have `warnings` and `server_timing`. In that, `read_ms` is for decoding and checking the observation,
`prepare_ms` for the VAE and the prompt, `denoise_ms` for the steps, `decode_ms` for the result, and `wait_ms` for the
queue. `infer_ms` is their sum. `/metrics` has them as `cosmos3_policy_seconds`.
"""

import asyncio
import base64
import io
import itertools
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgpack
import numpy as np
from fastapi import APIRouter, Depends, Response, WebSocket, WebSocketDisconnect
from fastapi.responses import JSONResponse
from PIL import Image
from prometheus_client import Histogram
from pydantic import BaseModel, Field, StrictInt

from cosmos3.engine.interface import MediaJob, Output
from cosmos3.errors import InputError, collect_warnings
from cosmos3.media.read import read_image
from cosmos3.pipelines.observations import (
    RECIPE,
    Observation,
    Robot,
    array_from_map,
    array_to_map,
    robot_for,
    warn_if_never_native,
    without_clip_size,
)
from cosmos3.pipelines.solver import draw_ahead
from cosmos3.request.sizes import tier_of
from cosmos3.request.sources import ConfigSource, parse_source, stack
from cosmos3.serve.errors import EXPECTED, SOURCE, ApiError, bad
from cosmos3.serve.fields import Uploads, temporary_uploads
from cosmos3.serve.intake import Body, Intake
from cosmos3.serve.parsing import unpack_map, validate
from cosmos3.serve.rendering import check_limits
from cosmos3.serve.service import Limits, Service, Submission, cancel_when

REPLY_SECONDS = 0.005  # By then a reply has left.
DESCRIBED = {"domain_name", "action_chunk_size", "raw_action_dim", "fps"}


class Answer(NamedTuple):
    jobs: Sequence[MediaJob]
    outputs: list[Output]
    notes: dict[str, Any]  # For the reply: `server_timing` and `warnings`.


class PolicyService:
    """From observations to actions, for whichever robot the server's settings or the checkpoint describe."""

    def __init__(self, service: Service, stage_seconds: Histogram) -> None:
        self.service, self.settings, self.checkpoint = service, service.settings, service.engine.checkpoint
        self._stage_seconds = stage_seconds
        self._has_answered = False

    def given(self, fields: Mapping[str, Any]) -> ConfigSource:
        return stack([without_clip_size(self.settings.defaults), parse_source(fields, SOURCE)], SOURCE)

    def robot(self, fields: Mapping[str, Any], common: Mapping[str, Any], fallback: Mapping[str, Any]) -> Robot:
        """For a request that may name its own. The server's width and statistics must not be taken for another's."""
        name, served = fields.get("domain_name"), self.settings.defaults.fields.get("domain_name")
        if served is not None and isinstance(name, str) and name != served:
            raise bad("domain_name", f"is {name!r:.80}, but this server is set to {served!r}.")
        return Robot.described(self.checkpoint, self.given(fields), common, fallback)

    def job(self, robot: Robot, observation: Observation, output: str = "actions") -> MediaJob:
        request, inputs = robot.observe(observation)
        return MediaJob(request, inputs, output=output, timeout=self.settings.timeout)

    def check_batch(self, name: str, items: Any) -> None:
        if not isinstance(items, list | np.ndarray) or not 0 < len(items) <= self.settings.max_queue:
            raise bad(name, f"must be a list of 1 to {self.settings.max_queue}, the server's --max-queue.")

    async def answer(self, read: Callable[[], Sequence[MediaJob]]) -> Answer:
        """The jobs enter the engine together, and so share their passes. `read` may block."""
        began = time.perf_counter()
        warnings: list[str] = []
        with collect_warnings(warnings):
            jobs = await asyncio.to_thread(read)
            for job in jobs:
                check_limits(job.request, self.settings.limits)
            submission = Submission(self.service.engine, has_progress=False)
            await submission.start(jobs)
            seconds = {"read": time.perf_counter() - began}
            outputs = await submission.outputs()
        total = time.perf_counter() - began
        for stage, combine in (("prepare", sum), ("denoise", max), ("decode", max)):
            seconds[stage] = combine(output.seconds[stage] for output in outputs)
        seconds["wait"] = max(total - sum(seconds.values()), 0)
        seconds["infer"] = total  # openpi's word.
        for stage, value in seconds.items():
            self._stage_seconds.labels(stage).observe(value)
        if not self._has_answered:  # This one is for the operator, so it goes to the log.
            self._has_answered = True
            warn_if_never_native(jobs[0].request, self.checkpoint.profile)
        timing = {f"{stage}_ms": round(1000 * value, 2) for stage, value in seconds.items()}
        return Answer(jobs, outputs, {"server_timing": timing, "warnings": warnings})

    async def converse(
        self,
        socket: WebSocket,
        greeting: Any,
        respond: Callable[[dict[str, Any]], Awaitable[Any]],
        complaint: Callable[[str], Any],
    ) -> None:
        """One reply to each message. A text is sent as a text frame, which openpi's client raises."""
        most = self.settings.limits.values
        await socket.accept()
        with suppress(WebSocketDisconnect):
            await socket.send_bytes(pack(greeting))
            while (message := await socket.receive())["type"] == "websocket.receive":
                try:
                    reply = await respond(await asyncio.to_thread(unpack, message.pop("bytes", None), most))
                except EXPECTED as error:
                    reply = complaint(self.service.public(error).message)
                await (socket.send_text(reply) if isinstance(reply, str) else socket.send_bytes(pack(reply)))


def robolab_seeds() -> Iterator[int]:
    """Those that NVIDIA's server gives its requests, one after another."""
    generator = np.random.default_rng(0)
    while True:
        yield int(generator.integers(2**31))


def openpi_routes(policies: PolicyService, intake: Intake) -> APIRouter:
    """**openpi's client** connects to the WebSocket `/`, and sends an observation or `endpoint: "reset"`.

    ```python
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    policy = WebsocketClientPolicy("127.0.0.1", 8000)
    reply = policy.infer({"prompt": "A red ball moves left.", "observation/image": numpy.asarray(frame)})
    ```

    The reply is `{"action": array}`, as from NVIDIA's RoboLab server, and an error is a text frame. Each observation
    gets the next seed of that server's sequence. The WebSocket `/v1/realtime/robot/openpi` takes the same messages, but
    replies as vLLM-Omni does, with the bare array or `{"type": "error", "message": ...}`.
    """
    router = APIRouter(dependencies=[Depends(intake.admit_websocket)])
    settings = policies.settings
    seeds = itertools.pairwise(robolab_seeds())

    def metadata() -> dict[str, Any]:
        robot = robot_for(policies.checkpoint, policies.given({}), {})
        about = {"model": settings.name, "image_resolution": robot.picture_size}
        with suppress(InputError), collect_warnings([]):  # The first observation will say why it cannot act.
            about |= robot.request({}).model_dump(include=DESCRIBED)
        return about

    async def respond(is_robolab: bool, observation: dict[str, Any]) -> Any:
        endpoint = observation.get("endpoint", "infer")
        if not isinstance(endpoint, str) or endpoint not in ("infer", "reset"):
            raise InputError("endpoint must be 'infer' or 'reset'.")
        if endpoint == "reset":  # No state is kept between calls.
            return {"status": "reset successful"}
        seed, next_seed = next(seeds)
        given = policies.given({"seed": settings.defaults.fields.get("seed", seed)})
        robot = robot_for(policies.checkpoint, given, observation)
        [job], [output], notes = await policies.answer(lambda: [policies.job(robot, observation)])
        assert output.action is not None
        if job.request.seed == seed:  # While the robot moves.
            ahead = partial(draw_ahead, policies.checkpoint, job.request, next_seed)
            loop = asyncio.get_running_loop()
            loop.call_later(REPLY_SECONDS, loop.run_in_executor, None, ahead)
        actions = robot.actions(job.request, output.action)
        return {"action": actions, **notes} if is_robolab else actions

    @router.websocket("/v1/realtime/robot/openpi")
    @router.websocket("/")
    async def converse(socket: WebSocket) -> None:
        """Answer each observation of openpi's client with a chunk of actions."""
        is_robolab = socket.scope["route"].path == "/"
        complaint = str if is_robolab else lambda text: {"type": "error", "message": text}
        await policies.converse(socket, metadata(), partial(respond, is_robolab), complaint)

    return router


class Item(BaseModel):
    """What NVIDIA's LIBERO and RoboCasa clients send. `seed` is ours."""

    image: str
    prompt: str
    domain_name: str
    image_size: Annotated[StrictInt, Field(gt=0, le=2048)]
    state: Any = None
    seed: Any = None


def nvidia_routes(policies: PolicyService, intake: Intake) -> APIRouter:
    """**NVIDIA's LIBERO and RoboCasa clients** post JSON to `/predict` or `/`.

    A request has an `image` in base64, a `prompt`, a `domain_name` and an `image_size`, which is the height to resize
    to. It may add `state`, and a `seed` other than 0. The reply has `action` and `video`, but the video is empty unless
    the request sets `"return_video": true` or the server runs with `--policy-video`. A failure has status 200 and an
    `error`, as those clients expect. `/predict_batch` takes up to `--max-queue` such requests as `items`, and returns
    `actions`.
    """
    router = APIRouter()
    settings = policies.settings

    def job_for(sent: Any, uploads: Uploads, output: str) -> MediaJob:
        item = validate(Item, sent if isinstance(sent, dict) else {})
        image = read_picture(as_data_url(item.image), uploads, partial(_at_height, item.image_size, settings.limits))
        observation = {"prompt": item.prompt, "seed": item.seed, "observation/image": np.asarray(image)}
        if item.state is not None:
            observation["observation/state"] = item.state
        fields = {"domain_name": item.domain_name, "image_size": tier_of(image.height, image.width)}
        return policies.job(policies.robot(fields, {}, RECIPE), observation, output)

    def read(sent: dict[str, Any], is_batch: bool) -> list[MediaJob]:
        items: Any = sent.get("items") if is_batch else [sent]
        policies.check_batch("items", items)
        wants_video = not is_batch and sent.get("return_video", settings.policy_video) is True
        jobs = []
        with temporary_uploads(settings) as uploads:
            for index, item in enumerate(items):
                try:
                    jobs.append(job_for(item, uploads, "pil" if wants_video else "actions"))
                except EXPECTED as error:
                    raise InputError(f"items.{index}: {error}") if is_batch else error from None
        return jobs

    async def answer(body: Body, is_batch: bool) -> Response:
        if not body.request.headers.get("content-type", "").lower().startswith("application/json"):
            raise ApiError(415, "Content-Type must be application/json.")
        key = "actions" if is_batch else "action"
        async with intake.parsed(body) as sent:
            try:
                work = policies.answer(partial(read, sent, is_batch))
                _, outputs, notes = await cancel_when(body.disconnected(), work)
            except EXPECTED as error:  # NVIDIA's clients show only an error that comes with status 200.
                return JSONResponse({key: [], "error": policies.service.public(error).message})
        actions = [np.asarray(output.action).tolist() for output in outputs]
        if is_batch:
            return JSONResponse({key: actions, **notes})
        video = await asyncio.to_thread(lambda: [_as_base64(frame) for frame in outputs[0].content or ()])
        return JSONResponse({key: actions[0], "video": video, **notes})

    @router.post("/")
    @router.post("/predict")
    async def predict(body: Annotated[Body, Depends(intake.admit)]) -> Response:
        """Predict a chunk of actions from one picture, as NVIDIA's LIBERO and RoboCasa servers do."""
        return await answer(body, is_batch=False)

    @router.post("/predict_batch")
    async def predict_batch(body: Annotated[Body, Depends(intake.admit)]) -> Response:
        """Predict a chunk of actions for each of `items`, in shared passes."""
        return await answer(body, is_batch=True)

    @router.get("/info")
    def info() -> Response:
        """Give the settings with which `/predict` runs."""
        with collect_warnings([]):
            request = policies.robot({}, {}, RECIPE).request({})
        about = {
            "run_name": settings.name,
            "checkpoint": settings.name,
            "config_file": None,
            "config_file_type": None,
            "guidance": request.guidance_scale,
            "num_steps": request.num_inference_steps,
            "max_action_dim": policies.checkpoint.profile.action_dim,
            "action_stats_path": request.action_stats_path and Path(request.action_stats_path).name,
        }
        return JSONResponse(about | request.model_dump(include={*DESCRIBED, "seed"}))

    return router


def read_picture(source: Any, uploads: Uploads, fit: Callable[[Image.Image], Image.Image]) -> Image.Image:
    with uploads.hidden("image"):
        return read_image(str(uploads.folder / uploads.take(source, "image", suffix=".png")), fit)


def as_data_url(encoded: str) -> str:
    """It is in base64, and may be one already."""
    return f"data:;base64,{encoded.rpartition(',')[2]}"


def _at_height(height: int, limits: Limits, image: Image.Image) -> Image.Image:
    width = max(round(image.width * (height / image.height)), 1)
    if height * width > limits.pixels:
        raise bad("image_size", f"makes the image {width}x{height}, over the limit of {limits.pixels:,} pixels.")
    return image.resize((width, height), Image.Resampling.BILINEAR)


def _as_base64(frame: Image.Image) -> str:
    file = io.BytesIO()
    frame.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def pack(value: Any) -> bytes:
    return msgpack.packb(value, default=array_to_map)


def unpack(message: bytes | None, most: int = Limits.values) -> dict[str, Any]:
    def as_array(value: dict[Any, Any]) -> Any:
        if b"__npgeneric__" in value:
            return value[b"data"]
        # Objects would be pointers that the client chose.
        if b"__ndarray__" in value and (dtype := np.dtype(value[b"dtype"])).kind not in "buif":
            raise ValueError(f"an array holds {dtype}, not numbers")
        return array_from_map(value)

    return unpack_map(message, most, "an observation", as_array)

"""**SGLang's clients** post to `/v1/actions/generations`.

`input` holds the `task`, and an image, a list of images or, for `inverse_dynamics`, a video. `parameters` holds
`action_mode`, `domain_name`, `action_horizon` and the sampler's fields. The fallbacks are SGLang's: 832x480, 5 fps,
35 steps and seed 42. An image is cropped to that size, but a video is stretched. With `action_caption=text`, the
caption is the one of NVIDIA's training, not of its LIBERO server. The WebSocket `/v1/actions/realtime` first sends the
metadata, and then answers the same bodies in msgpack.
"""

import itertools
import time
import uuid
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Depends, Response, WebSocket
from fastapi.responses import JSONResponse
from PIL import Image, ImageOps
from pydantic import BaseModel

from cosmos3.engine.interface import MediaJob
from cosmos3.errors import warn
from cosmos3.pipelines.observations import Robot, as_array, as_bytes
from cosmos3.serve.errors import bad
from cosmos3.serve.fields import Uploads, temporary_uploads
from cosmos3.serve.intake import Body, Intake
from cosmos3.serve.parsing import validate, without_nulls
from cosmos3.serve.rendering import check_limits, describe_action, read_fields
from cosmos3.serve.robot import PolicyService, as_data_url, pack, read_picture, unpack
from cosmos3.serve.service import cancel_when

DEFAULTS = {"height": 480, "width": 832, "fps": 5, "num_inference_steps": 35, "guidance_scale": 1, "seed": 42}
FIXED = {"preset": "vllm-omni", "action_canvas": "size"}
RENAMED = {"action_horizon": "action_chunk_size", "action_view_point": "view_point", "action_fps": "fps"}
FIELDS = {*DEFAULTS, *RENAMED.values(), "domain_name", "domain_id", "raw_action_dim", "flow_shift"}
FIELDS |= {"action_normalization"}
MEDIA = ("image", "image_path", "input_reference", "image_reference", "video", "video_path", "video_reference")
MODES = ["policy", "inverse_dynamics"]


class ActionInput(BaseModel, extra="allow"):
    observation: dict[str, Any] = {}


class Runtime(BaseModel):
    response_format: Literal["envelope", "raw"] = "envelope"


class ActionBody(BaseModel):
    request_id: str | None = None
    input: ActionInput
    parameters: dict[str, Any] = {}
    runtime: Runtime = Runtime()


def sglang_routes(policies: PolicyService, intake: Intake) -> APIRouter:
    router = APIRouter(prefix="/v1/actions")
    settings, profile = policies.settings, policies.checkpoint.profile
    defaults = FIXED | {name: profile.defaults.fields.get(name, value) for name, value in DEFAULTS.items()}

    def read_parameters(parameters: Mapping[str, Any]) -> Robot:
        fields = {RENAMED.get(name, name): value for name, value in parameters.items()}
        if type(fields.get("num_frames")) is int:
            fields.setdefault("action_chunk_size", fields.pop("num_frames") - 1)
        known = FIELDS if "action_stats_path" in settings.defaults.fields else FIELDS - {"action_normalization"}
        for name in sorted(fields.keys() - known):
            warn(f"{name:.80} has no effect on this route.")
        return policies.robot({name: value for name, value in fields.items() if name in known}, defaults, {})

    def read(body: ActionBody) -> list[MediaJob]:
        sent = body.input.observation | (body.input.model_extra or {})
        parameters = without_nulls(body.parameters)
        mode = parameters.pop("action_mode", "policy")
        if not isinstance(mode, str) or mode not in MODES:
            raise bad("action_mode", f"is {mode!r:.80}, but must be one of {MODES}. /v1/videos makes videos.")
        media = [sent[name] for name in MEDIA if sent.get(name) is not None]
        if len(media) != 1:
            raise bad("input", "must hold one observation: an image or a list of them, or a video.")
        robot = read_parameters(parameters)
        request = robot.request({})
        check_limits(request, settings.limits)
        task = sent.get("task", sent.get("prompt", ""))
        with temporary_uploads(settings) as uploads:
            if mode == "inverse_dynamics":
                fields = request.model_dump(include={*FIELDS, *FIXED, "num_frames"}, exclude_none=True)
                fields |= {"mode": mode, "prompt": task, "vision_path": uploads.take(media[0], "video")}
                return [read_fields(policies.service, fields, uploads, output="actions", timeout=settings.timeout).job]
            images = _split(media[0])
            policies.check_batch("image", images)
            tasks = task if isinstance(task, list) else [task]
            if len(tasks) not in (1, len(images)):
                raise bad("task", f"has {len(tasks)} entries for {len(images)} images. Give one, or one for each.")
            needed = robot.settings.fields.get("observation_state", ())  # SGLang reads none, so others get none.
            state = {f"observation/{name}": sent[name] for name in needed if name in sent}
            if state and len(images) > 1:
                raise bad("image", "is a batch, but each image needs its own state. Use /predict_batch.")
            jobs = []
            for image, prompt in zip(images, itertools.cycle(tasks)):
                cropped = _cropped(image, uploads, *request.size)
                jobs.append(policies.job(robot, {"prompt": prompt, "observation/image": np.asarray(cropped), **state}))
            return jobs

    async def generate(sent: dict[str, Any], as_arrays: bool) -> dict[str, Any]:
        body = validate(ActionBody, sent if "input" in sent else sent | {"input": sent})
        jobs, outputs, notes = await policies.answer(lambda: read(body))
        actions = np.stack([np.asarray(output.action) for output in outputs])

        def convert(values: np.ndarray) -> Any:
            return values if as_arrays else values.tolist()

        about = describe_action(outputs[0])
        if body.runtime.response_format == "raw":
            return {"actions": convert(actions if len(actions) > 1 else actions[0]), **about, **notes}
        count, rows, width = actions.shape
        about |= {"type": "continuous", "dtype": "float32", "shape": [rows, width]}
        data = [
            {"index": index, "input_index": index, "candidate_index": 0, "action": about | {"values": convert(chunk)}}
            for index, chunk in enumerate(actions)
        ]
        usage = {"batch_size": count, "action_horizon": rows, "action_dim": width, "prefix_cache_hit": False}
        return {
            "id": body.request_id or f"act_{uuid.uuid4().hex}",
            "object": "action.generation",
            "created": int(time.time()),
            "model": settings.name,
            "data": data,
            "usage": usage | {"denoise_steps": jobs[0].request.num_inference_steps},
            **notes,
        }

    @router.post("/generations")
    async def generate_actions(body: Annotated[Body, Depends(intake.admit)]) -> Response:
        """Predict actions from images, or recover them from a video. The body is JSON, msgpack or a form."""
        headers = body.request.headers
        kind = headers.get("content-type", "").lower()
        wants_msgpack = "msgpack" in kind + headers.get("accept", "").lower()
        async with intake.parsed(body, "form" in kind, unpack if "msgpack" in kind else None) as sent:
            work = generate(_from_form(sent) if "form" in kind else sent, wants_msgpack)
            reply = await cancel_when(body.disconnected(), work)
        return Response(pack(reply), media_type="application/msgpack") if wants_msgpack else JSONResponse(reply)

    @router.get("/metadata")
    def metadata() -> dict[str, Any]:
        """Describe what `/v1/actions/generations` takes and gives."""
        fields = policies.robot({}, defaults, {}).settings.fields
        horizon = {"action_horizon": fields.get("action_chunk_size", 16)}
        widths = {"action_dim": fields.get("raw_action_dim"), "padded_action_dim": profile.action_dim}
        batches = {"batch_inputs": True, "max_batch_size": settings.max_queue, "batched_action_modes": ["policy"]}
        return {
            "object": "action.metadata",
            "model": settings.name,
            "policy_family": "cosmos3",
            "input": {"modalities": ["image", "video"], "state_dim": None},
            "output": {"action_type": "continuous", "dtype": "float32", **horizon, **widths},
            "defaults": {"action_mode": "policy", **horizon, **{name: fields.get(name) for name in DEFAULTS}},
            "capabilities": {"action_modes": MODES, "realtime_websocket": True, **batches},
        }

    @router.websocket("/realtime", dependencies=[Depends(intake.admit_websocket)])
    async def realtime(socket: WebSocket) -> None:
        """Send the metadata, and then answer the bodies of `/v1/actions/generations`, in msgpack."""
        await policies.converse(socket, metadata(), partial(generate, as_arrays=True), lambda text: {"error": text})

    return router


def _from_form(sent: dict[str, Any]) -> dict[str, Any]:
    observation = {name: sent.pop(name) for name in (*MEDIA, "task", "prompt") if name in sent}
    request_id, extra = sent.pop("request_id", None), sent.pop("extra_params", {})
    parameters = sent | (extra if isinstance(extra, dict) else {})
    if str(parameters.get("num_frames")).isdecimal():
        parameters["num_frames"] = int(str(parameters["num_frames"])[:9])
    return {"request_id": request_id, "input": observation, "parameters": parameters}


def _split(images: Any) -> list[Any] | np.ndarray:
    """One image may itself be nested lists."""
    depth, first = 0, images
    while isinstance(first, list) and first:
        depth, first = depth + 1, first[0]
    is_batch = getattr(images, "ndim", 0) == 4 or depth not in (0, 3)
    return images if is_batch else [images]


def _cropped(image: Any, uploads: Uploads, height: int, width: int) -> Image.Image:
    crop = partial(ImageOps.fit, size=(width, height), method=Image.Resampling.LANCZOS)
    if isinstance(image, dict) and "values" in image:
        try:
            values = as_array(image["values"])
            image = values.reshape(image.get("shape", values.shape))
        except (TypeError, ValueError):
            raise bad("image", "has values that do not fill its shape.") from None
    if isinstance(image, list | np.ndarray):
        return crop(Image.fromarray(as_bytes({"observation/image": image}, "image")))
    if isinstance(image, dict) and isinstance(image.get("b64_json"), str):
        image = as_data_url(image["b64_json"])
    return read_picture(image, uploads, crop)

"""From a client's `init` to a rollout at its first frame."""

import io
from dataclasses import replace
from functools import partial
from typing import Any

from PIL import Image
from starlette.datastructures import UploadFile

from cosmos3.api.rollout import Rollout
from cosmos3.checkpoint.causal import idle_row
from cosmos3.errors import InputError, warn
from cosmos3.media.read import read_image
from cosmos3.model.streams import FRAMES_PER_LATENT
from cosmos3.request.sources import ConfigSource, parse_source, stack
from cosmos3.serve import neutral
from cosmos3.serve.errors import SOURCE, bad
from cosmos3.serve.fields import FILE_FIELDS, REFERENCES, translate
from cosmos3.serve.live.actions import MAX_WAITING_ROWS, FreeRunning, LockStep, Row
from cosmos3.serve.live.messages import Init
from cosmos3.serve.media import Uploads, temporary_uploads
from cosmos3.serve.rendering import LENGTH_AND_SIZE, check_limits
from cosmos3.serve.service import Service

DEFAULT_SEED = 42
LENGTHS = ("num_frames", "max_frames", "seconds")
NOT_TAKEN = {*REFERENCES, *FILE_FIELDS, "control_reference", "action", "actions", "domain_names"}
NOT_TAKEN |= {"extra_params", "extra_args", "video_params"}


class World(Rollout):
    """A rollout within the server's limits."""

    def __init__(self, service: Service, given: ConfigSource, image: Image.Image | None) -> None:
        self.limits = service.settings.limits
        super().__init__(
            service.engine, given, image, service.settings.timeout, partial(check_limits, limits=self.limits)
        )

    @property
    def embodiment(self) -> str:
        return self.request.domain_name or ""

    def checked(self, rows: list[Any], name: str) -> list[Row]:
        """So that a bad row is refused when it comes, and never reaches a chunk."""
        if not 0 < len(rows) <= MAX_WAITING_ROWS:
            raise bad(name, f"has {len(rows)} rows, but must have 1 to {MAX_WAITING_ROWS}.")
        if not all(isinstance(row, list) for row in rows):
            raise bad(name, f"must be a list of rows, each of {self.chunk_shape[1]} numbers.")
        self.check_actions(rows, name)
        return rows


def open_world(service: Service, init: Init, warnings: list[str]) -> tuple[World, FreeRunning | LockStep]:
    """It reads the image and makes the first frame, so it blocks."""
    if service.checkpoint.profile.causal is None and not init.lock_step:
        raise bad("lock_step", f"must be true, as {service.settings.name} is not causal. Or serve tiny-sim.")
    with temporary_uploads(service.settings) as uploads, uploads.hidden(warnings):
        given = _request(service, init, uploads)
        image = None if init.first_frame is None else _image(init.first_frame, uploads)
    if image is None and service.checkpoint.profile.causal is None:
        raise bad("first_frame", f"is missing, and {service.settings.name} cannot start without one.")
    world = World(service, given, image)
    size = world.chunk_shape[0]
    actions = LockStep(size) if init.lock_step else FreeRunning(size, _idle(service, world))
    if (rows := init.condition_inputs.action_rows) is not None:
        actions.add_script(world.checked(rows, "condition_inputs.action_rows"), None)
    return world, actions


def _idle(service: Service, world: World) -> Row:
    try:
        return idle_row(service.checkpoint.source, service.checkpoint.profile, world.embodiment)
    except InputError as error:
        raise InputError(f"{error} Or set lock_step, which needs no idle action.") from None


def _request(service: Service, init: Init, uploads: Uploads) -> ConfigSource:
    defaults, limits, causal = service.settings.defaults, service.settings.limits, service.checkpoint.profile.causal
    sent = {"prompt": init.prompt, "seed": defaults.fields.get("seed", DEFAULT_SEED), **(init.model_extra or {})}
    sent = neutral.LIVE.remove(sent | init.condition_inputs.model_dump(exclude={"action_rows"}, exclude_none=True))
    for name in sent.keys() & NOT_TAKEN:
        raise bad(name, "is not taken here. Send fields at the top level, an image as first_frame, actions as events.")
    if "action_view_point" in sent:
        sent["view_point"] = sent.pop("action_view_point")
    fields = translate(sent, uploads)
    for name in fields.keys() & LENGTHS:
        del fields[name]
        warn(f"{name} has no effect: max_chunks sets the length.")
    if fields.pop("guardrails", None) is not None:
        warn("guardrails has no effect: live sessions follow the server's setting.")
    fields = service.choose_adapter(fields.pop("model", None), fields.pop("lora", None)) | fields
    own = parse_source(fields | {"name": SOURCE}, SOURCE, uploads.folder)
    if (pixels := own.fields.get("width", 1) * own.fields.get("height", 1)) > limits.pixels:  # Before any is made.
        raise bad("size", f"asks for {pixels:,} pixels, but this server's limit is {limits.pixels:,}.")
    most = max(limits.frames // FRAMES_PER_LATENT, (causal and causal.window_frames) or 0)
    if (window := own.fields.get("window_frames", 0)) > most:
        raise bad("window_frames", f"is {window}, but this server's limit is {most}.")
    for_clips = LENGTHS if causal else LENGTH_AND_SIZE
    kept = {name: value for name, value in defaults.fields.items() if name not in for_clips}
    return stack([replace(defaults, fields=kept), own], SOURCE)


def _image(source: Any, uploads: Uploads) -> Image.Image:
    if not isinstance(source, str | bytes):
        raise bad("first_frame", "must be an image file's bytes, or a URL.")
    name = uploads.take(
        UploadFile(io.BytesIO(source)) if isinstance(source, bytes) else source, "first_frame", suffix=".png"
    )
    return read_image(str(uploads.folder / name))

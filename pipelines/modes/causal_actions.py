"""Under actions, a causal checkpoint makes 4k + 1 frames from 4k rows.

Without an image, the first frame comes from the prompt, and without actions, `num_frames` sets the length. An image is
shrunk to fit the 480 tier and cut to multiples of 16, so 640x360 gives 640x352. `domain_name` picks one of the
checkpoint's embodiments.

A row of the released Sim-Bimanual has 59 values. The ego pose (9) comes first, and a camera uses only that. Then come
the wrist's pose (9), the fingertips (15) and the gripper (1), for the right hand and then the left. Older exports and
tiny-sim take the embodiment's raw values, and normalise them unless `action_normalization` is `none`.

For rows of 59, `action_path`, or `action` over HTTP, may also hold NVIDIA's action file. Its `domain_names` lists one
embodiment, or one for each row:

```text
{"action_space": "normalized_unified_v1", "action": [[...], ...], "domain_names": ["agibotworld"]}
```
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from cosmos3.checkpoint.causal import read_row_layout
from cosmos3.checkpoint.config import Checkpoint
from cosmos3.errors import InputError, suggest, warn
from cosmos3.media.pixels import Frame, compact, cover, fitted, frame_size, interpolate, to_bytes
from cosmos3.model.streams import FRAMES_PER_LATENT, Stream, upload
from cosmos3.pipelines.anchoring import Anchor
from cosmos3.pipelines.inputs import ActionScale, Inputs, with_frames
from cosmos3.pipelines.modes import causal, robot
from cosmos3.pipelines.modes.mode import Chunk, Frames, Simulator, blank_stream, require_finite
from cosmos3.pipelines.prompts import TEMPLATES, causal_texts
from cosmos3.pipelines.state import RolloutState, State
from cosmos3.request.pending import CLEAN_FRAMES, PendingRequest
from cosmos3.request.profile import CausalProfile, ModelProfile
from cosmos3.request.schema import ActionPart, Request
from cosmos3.request.sources import ConfigSource
from cosmos3.request.types import MAX_FRAMES

if TYPE_CHECKING:
    from cosmos3.runtime.model import Model

# The kinds of `vision_path` that each mode starts from.
STARTS_FROM = {"forward_dynamics": ("image", "video", None), "image2video": ("image",), "text2video": (None,)}
UNIFIED_SPACE = "normalized_unified_v1"
CAMERA, CAMERA_COLUMNS = "camera_pose", 9
DECODED_AT_ONCE = 8  # Latent frames of one clip, whose pixels are floats on the device until they are all made.


class CausalActions(causal.CausalMode, Simulator):
    needs_image = False
    is_real_time = True

    def choose_name(self, said: ConfigSource, model: ModelProfile, kind: str | None, hints: list[str]) -> str:
        if hints:
            fix = "Use a Sim-Transfer model."
            raise said.error(hints[0], f"is a transfer hint, but {model.name} follows actions. {fix}")
        without_actions = "image2video" if kind else "text2video"
        has_actions = said.fields.keys() & {"actions", "action_path"}
        name = said.fields.get("mode", "forward_dynamics" if has_actions else without_actions)
        if name not in STARTS_FROM:
            raise said.error("mode", f"is {name}, but {model.name} is causal. Use {' or '.join(STARTS_FROM)}.")
        if kind not in STARTS_FROM[name]:
            fix = "Give one image" if name == "image2video" else "Remove it"
            path = said.fields.get("vision_path", f"a {kind}" if kind else "not set")
            raise said.error("vision_path", f"is {path}, which does not suit {name} on {model.name}. {fix}.")
        return name

    def resolve(self, pending: PendingRequest) -> None:
        super().resolve(pending)
        fields, profile, where = pending.fields, pending.model.causal, causal.on_causal(pending)
        _resolve_embodiment(pending, profile)
        unused = ("action_state", "action_stats_path", "view_description", "condition_video_keep", "action_chunk_size")
        pending.drop([*unused, "idle_frames", *TEMPLATES], where)
        pending.force(where, use_system_prompt=False, add_duration_template=False, add_resolution_template=False)
        if fields.setdefault("action_caption", "json" if profile.has_json_caption else "text") == "text":
            pending.drop(["view_point"], "unless action_caption is json")
        if fields.get("action_normalization", "none") != "none":
            pending.drop(["action_normalization"], f"{where}: its manifest says how actions are normalised")
        if not profile.is_unified:
            pending.drop(["action_format"], f"on {pending.model.name}, whose rows are always per-frame motion")
        if pending.given.fields.get(CLEAN_FRAMES) and not pending.has_input:
            raise pending.error(CLEAN_FRAMES, "needs an image. Set vision_path, or remove it.")
        pending.force(where, condition_frame_indexes_vision=(0,) if pending.has_input else ())
        _resolve_shape(pending)
        _resolve_length(pending)

    def read_inputs(self, request: Request, checkpoint: Checkpoint, inputs: Inputs) -> tuple[Request, Inputs]:
        model = checkpoint.profile
        inputs = with_frames(request, inputs, partial(compact, partial(_content, request, model)))
        if inputs.frames is not None:
            request = robot.sized_by(request, _canvas(request, model, inputs))
        if request.mode == "forward_dynamics":
            inputs = replace(inputs, action_scale=_manifest_scale(request.action, model.causal))
            # No action leads to frame 0, so a request for that alone needs none.
            if request.num_frames > 1 or request.max_frames or request.actions or request.action_path:
                actions, domains = _read_actions(request, model.causal, inputs.actions)
                request = request.with_fields(num_frames=len(actions) + 1, max_frames=None)
                inputs = replace(inputs, actions=actions, domains=domains)
            if request.action_format == "motion":
                layout = read_row_layout(checkpoint.source, model, request.domain_name or "")
                inputs = _anchored(inputs, Anchor(layout))
        causal.check_causal(request, model, inputs)
        return request, inputs

    def chunk(self, model: Model, request: Request, inputs: Inputs, index: int, previous: Frames) -> Chunk:
        frames = causal.chunk_range(request, inputs, index)
        vision = blank_stream(model, request, frames)
        canvas = _canvas(request, model.checkpoint.profile, inputs)
        if inputs.frames is not None and frames[0] == 0:
            pixels = fitted(partial(_content, request, model.checkpoint.profile), inputs.frames[0])
            height, width = vision.latents.shape[-2:]
            known = model.video.encode(canvas.padded(pixels))[..., :height, :width].contiguous()
            vision = replace(vision, latents=known, clean=(0,))
        texts = causal_texts(request.prompt, request.action, canvas.size)
        return Chunk(texts, [vision], [_action_stream(model, request, inputs, frames)])

    def rollout_fields(self, given: ConfigSource) -> dict[str, Any]:
        for name in given.fields.keys() & {"num_frames", "max_frames"}:
            raise given.error(name, "does not apply to steps, which go on for as long as actions come. Remove it.")
        return {"mode": "forward_dynamics", "num_frames": 1}

    def split_actions(self, request: Request, actions: Tensor) -> Sequence[Tensor]:
        return [actions]

    def check_actions(self, request: Request, model: ModelProfile, rows: Any, source: str) -> Tensor:
        return _checked_rows(rows, request, model.causal, source)

    def continuation(self, start: RolloutState, model: ModelProfile, actions: Tensor) -> tuple[Request, Inputs]:
        if start.history is None:  # The step that makes frame 0.
            return start.request, start.inputs
        last = start.history.state
        request = start.request.with_fields(num_frames=1 + len(actions), condition_frame_indexes_vision=(0,))
        inputs = replace(last.inputs, actions=actions, first_frame=causal.frames_made(last.request, last.inputs).stop)
        causal.check_causal(request, model, inputs)
        return request, inputs if inputs.anchor is None else _anchored(inputs, inputs.anchor)

    def decode_steps(
        self, model: Model, states: Sequence[State], starts: Sequence[RolloutState], only_last: bool
    ) -> Iterator[tuple[np.ndarray, RolloutState]]:
        """A few clips at a time, so that the decoder's histories of those that are dropped never add up."""
        size = model.video.batch_size(states[0].streams[0].latents)
        for _, alike in groupby(range(len(states)), lambda index: states[index].request.tiny_decoder_path):
            indexes = list(alike)
            for first in indexes[::size]:
                batch = slice(first, min(first + size, indexes[-1] + 1))
                yield from _decode_together(model, states[batch], starts[batch], only_last)


@torch.no_grad()
def _decode_together(
    model: Model, states: Sequence[State], starts: Sequence[RolloutState], only_last: bool
) -> Iterator[tuple[np.ndarray, RolloutState]]:
    model.residency.for_decoding(states[0].memory)
    decoders = [start.history and start.history.decoder for start in starts]
    clips: list[list[np.ndarray]] = [[] for _ in states]
    for latents in zip(*(state.latents.split(DECODED_AT_ONCE, 2) for state in states), strict=True):
        decoded = model.video.decode_on(latents, decoders, states[0].request.tiny_decoder_path)
        decoders = [decoder for _, decoder in decoded]
        for clip, (frames, _) in zip(clips, decoded, strict=True):
            clip.append(to_bytes(require_finite(frames)[-1 if only_last else 0 :]))
    for state, start, clip, decoder in zip(states, starts, clips, decoders, strict=True):
        chunks = start.chunks + (state.request.num_frames - 1) // state.request.chunk_action_rows
        history = causal.Histories.after(state, decoder)
        yield np.concatenate(clip), replace(start, inputs=Inputs(), chunks=chunks, history=history)


def _resolve_embodiment(pending: PendingRequest, profile: CausalProfile) -> None:
    fields, known, model = pending.fields, profile.embodiments, pending.model.name
    domain = fields.get("domain_id")
    if domain is not None and "domain_name" not in pending.given.fields:
        names = [name for name in (profile.default_embodiment, *known) if known[name].domain == domain]
        if not names:
            domains = ", ".join(map(str, sorted({each.domain for each in known.values()})))
            raise pending.error("domain_id", f"is {domain}, which {model} was not trained on. Choose from: {domains}.")
        fields["domain_name"] = names[0]
    name = fields.setdefault("domain_name", profile.default_embodiment)
    if name not in known:
        raise pending.error("domain_name", f"is {name!r}, which {model} was not trained on. {suggest(name, known)}")
    for field, own in (("domain_id", known[name].domain), ("raw_action_dim", known[name].width)):
        if fields.setdefault(field, own) != own:
            raise pending.error(field, f"is {fields[field]}, but on {model} that of {name!r} is {own}. Remove it.")


def _resolve_shape(pending: PendingRequest) -> None:
    """An image keeps its own size within the canvas of a tier, unless a size is set."""
    fields = pending.fields
    if not pending.has_input:
        pending.drop(["image_size", "action_canvas"], "without an image")
        pending.resolve_size()
        return
    if "image_size" in pending.given.fields:
        pending.drop_defaults(["height", "width"])
    fields.setdefault("image_size", fields["resolution"])
    pending.drop(["aspect_ratio"], "beside an image, which sets the shape")
    if ("height" in fields) != ("width" in fields):
        pending.drop(["height", "width"], "beside an image, unless height and width are both set")
    if "height" in fields:
        fields.setdefault("action_canvas", "size")
    robot.resolve_canvas(pending)


def _resolve_length(pending: PendingRequest) -> None:
    fields = pending.fields
    follows_actions = pending.mode == "forward_dynamics"
    pending.refuse_transfer_fields(but=["max_frames"] if follows_actions else [])
    if not follows_actions:
        pending.drop(["actions", "action_path"], f"in {pending.mode}. Set mode to forward_dynamics")
    elif "num_frames" in pending.given.fields:
        pending.drop_defaults(["max_frames"])
        pending.refuse_both("max_frames", "num_frames")
    else:  # The actions will decide.
        fields.update(max_frames=min(fields.get("max_frames", MAX_FRAMES), MAX_FRAMES), num_frames=1)
    pending.refuse_both("actions", "action_path")
    pending.round_up_frames("num_frames")


def _canvas(request: Request, model: ModelProfile, inputs: Inputs) -> robot.Canvas:
    if inputs.frames is None:
        return robot.Canvas(*[request.size] * 4)
    return robot.fit_canvas(request, frame_size(inputs.frames[0]), model.pixels_per_latent, as_it_is=True)


def _content(request: Request, model: ModelProfile, image: Frame) -> Tensor:
    size = _canvas(request, model, Inputs(frames=[image])).content
    if request.action_canvas == "size" and request.video_fit == "crop":
        return cover([image], *size)
    return interpolate([image], *size, "bicubic")


def _manifest_scale(action: ActionPart, profile: CausalProfile) -> ActionScale | None:
    embodiment = profile.embodiments[action.domain_name or ""]
    if not embodiment.scale or action.action_normalization == "none":
        return None
    return ActionScale(torch.tensor(embodiment.offset), torch.tensor(embodiment.scale))


def _anchored(inputs: Inputs, start: Anchor) -> Inputs:
    rows, end = start.follow([] if inputs.actions is None else inputs.actions.tolist())
    return replace(inputs, anchored=torch.from_numpy(rows), anchor=end)


def _read_actions(request: Request, profile: CausalProfile, in_memory: Tensor | None) -> tuple[Tensor, tuple[int, ...]]:
    """The rows that will be followed, and the domain of each if the file names any."""
    source, stored = robot.given_rows(request.action, in_memory)
    if isinstance(stored, dict) and request.action_format == "motion":
        raise InputError(f"{source}: holds normalised rows, but action_format is motion. Give a plain array of rows.")
    rows, names = _unwrapped(stored, profile, source) if isinstance(stored, dict) else (stored, [])
    actions = _checked_rows(rows, request, profile, source, names)
    count = request.num_frames - 1
    if request.max_frames is not None:
        count = max(min(len(actions), request.max_frames - 1) // FRAMES_PER_LATENT, 1) * FRAMES_PER_LATENT
    if len(actions) < count:
        raise InputError(f"{source}: has {len(actions)} rows, but {count + 1} frames need {count}. Give more rows.")
    if len(actions) > count:
        fix = "For all, give a multiple of 4 rows, and leave num_frames and max_frames unset."
        warn(f"{source}: only the first {count} of its {len(actions)} rows are followed. {fix}")
    domains = [profile.embodiments[name].domain for name in names]
    return actions[:count], tuple(domains * count if len(domains) == 1 else domains[:count])


def _unwrapped(stored: dict[str, Any], profile: CausalProfile, source: str) -> tuple[Any, list[str]]:
    """NVIDIA's files of unified rows name the embodiment, of all rows or of each."""
    space = stored.get("action_space", UNIFIED_SPACE)
    if space != UNIFIED_SPACE or not profile.is_unified:
        taken = f"{UNIFIED_SPACE!r}" if profile.is_unified else "a plain array of raw rows"
        raise InputError(f"{source}: action_space is {space!r:.80}, but this checkpoint takes {taken}. Convert it.")
    rows, names = stored.get("action"), stored.get("domain_names") or []
    if not isinstance(rows, list):
        raise InputError(f"{source}: has no array of rows under 'action'. Add it.")
    if not isinstance(names, list) or len(names) not in (0, 1, len(rows)):
        raise InputError(f"{source}: domain_names must list one name, or one for each of the {len(rows)} rows.")
    names = [str(name).strip().lower() for name in names]
    if unknown := [name for name in names if name not in profile.embodiments]:
        raise InputError(f"{source}: domain_names has {unknown[0]!r:.80}. {suggest(unknown[0], profile.embodiments)}")
    return rows, names


def _checked_rows(
    rows: Any, request: Request, profile: CausalProfile, source: str, names: Sequence[str] = ()
) -> Tensor:
    width = request.raw_action_dim or 0
    is_normalised = profile.is_unified and request.action_format != "motion"
    units = "normalised " if is_normalised else ""
    fix = f"Write rows of {width} {units}values, one for each frame after the first."
    actions = robot.as_rows(rows, width, width, source, fix)
    if not profile.is_unified or not len(actions):
        return actions
    names = names or [request.domain_name or ""]
    for index, row in enumerate(rows):
        if names[index % len(names)] == CAMERA and any(row[CAMERA_COLUMNS:]):
            raise InputError(f"{source}: row {index} is a camera's, so all but its first 9 values must be 0.")
    largest = float(actions.abs().max())
    if is_normalised and largest > robot.LARGEST_NORMALISED:
        warn(f"{source}: the values look raw (one is {largest:g}). Normalise them, or set action_format to motion.")
    return actions


def _action_stream(model: Model, request: Request, inputs: Inputs, frames: range) -> Stream:
    """Four rows lead to each frame. Frame 0 has none, and takes the domain of the first."""
    assert model.config.action_dim and request.domain_id is not None
    count = FRAMES_PER_LATENT * len(frames)
    start = FRAMES_PER_LATENT * max(frames[0] - max(inputs.first_frame, 1), 0)
    rows = torch.zeros(count, model.config.action_dim, device="cpu")
    is_null = inputs.actions is None or frames[0] == 0
    if inputs.actions is not None and not is_null:
        given = (inputs.actions if inputs.anchored is None else inputs.anchored)[start : start + count]
        rows[:, : given.shape[1]] = given if inputs.action_scale is None else inputs.action_scale.normalise(given)
    domains = inputs.domains[start : start + (count if frames[0] else 1)] or (request.domain_id,)
    domain = domains if len(set(domains)) > 1 else domains[0]
    step = FRAMES_PER_LATENT * (frames[0] - 1) + 1
    latents = upload(rows, model.device)
    return Stream("action", latents, request.fps, tuple(range(count)), domain, first_step=step, is_null=is_null)

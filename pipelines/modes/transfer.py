"""A transfer is a clip that follows one or more control videos.

Each control is given as a **hint**: one of the fields `edge`, `blur`, `depth`, `seg` and `wsm`. With the extra
`transfer`, the first two can be computed from an input video. Python also takes diffusers' `control_videos`.

```python
pipe("A blue ball.", control_videos={"seg": video}, control_guidance=2.0)
pipe("A blue ball.", video=video, edge={"preset_edge_threshold": "low"}, blur={"weight": 0.5})
```

- The clip is as long as its first control, in the order above, up to `max_frames`. `num_frames` also cuts it, except
  under the `framework` preset. A shorter control runs back and forth.
- Without an input video, the first control gives the aspect ratio, except under the `diffusers` preset.
- A long transfer is made in chunks, each starting from the end of the one before. The precision policy applies to each
  chunk, and the trace covers them all. A dry run that lacks the control shows one chunk.
- Controls are read a chunk at a time. Finished chunks are kept as latents to save memory, so each is decoded twice.
- An output folder also gets each control as the model saw it, in `control_<hint>.mp4`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.errors import InputError, warn
from cosmos3.media.pixels import has_opencv
from cosmos3.model.streams import FRAMES_PER_LATENT
from cosmos3.pipelines.inputs import Controls, Footage, Inputs, mirrored
from cosmos3.pipelines.modes.mode import Chunk, Frames, Mode, given_clip, last_frames, vision_stream
from cosmos3.pipelines.modes.scene import SCENE_DEFAULTS
from cosmos3.pipelines.prompts import transfer_texts
from cosmos3.request.locations import media_kind
from cosmos3.request.pending import CHUNK, CLEAN_FRAMES, OVERLAP, Defaults, PendingRequest
from cosmos3.request.schema import ActionPart, Request
from cosmos3.request.sizes import SIZES, nearest_aspect_ratio
from cosmos3.request.types import MAX_FRAMES
from cosmos3.runtime.residency import MemoryPlan

if TYPE_CHECKING:
    from cosmos3.runtime.model import Model

# fmt: off
TRANSFER_DEFAULTS: Defaults = (
    # applies to  field                                 diffusers  framework   vLLM-Omni
    ("any",       "use_system_prompt",                  True,      True,       True),
    ("any",       "add_duration_template",              False,     True,       True),
    ("any",       "add_resolution_template",            False,     True,       True),
    ("any",       "negative_metadata_mode",             "none",    "same",     "same"),
    ("any",       "emphasize_control_in_prompt",        False,     True,       True),
    ("any",       "control_attention",                  "joint",   "weighted", "weighted"),
    ("any",       "num_video_frames_per_chunk",         None,      93,         93),
    ("any",       "num_conditional_frames",             1,         1,          1),
    ("any",       "num_first_chunk_conditional_frames", 0,         0,          0),
    ("any",       "max_frames",                         5000,      5000,       5000),
    ("any",       "share_vision_temporal_positions",    True,      True,       True),
    ("any",       "show_control_condition",             False,     False,      False),
    ("any",       "show_input",                         False,     False,      False),
    ("one hint",  "guidance_scale",                     6.0,       3.0,        3.0),
    ("one hint",  "control_guidance",                   1.0,       1.5,        1.5),
    ("one hint",  "flow_shift",                         None,      10.0,       10.0),
    ("seg alone", "control_guidance",                   1.0,       2.0,        2.0),
    ("wsm alone", "guidance_scale",                     6.0,       1.0,        1.0),
    ("wsm alone", "control_guidance",                   1.0,       3.0,        3.0),
    ("wsm alone", "fps",                                None,      10.0,       10.0),
    ("wsm alone", "num_video_frames_per_chunk",         None,      101,        101),
)
# fmt: on
FIRST_OVERLAP = "num_first_chunk_conditional_frames"
COMPUTABLE_HINTS = ("edge", "blur")
PROVISIONAL_FRAMES = 93
PIECE = 96  # Frames of a long video that are read at once. A multiple of 4.


class TransferMode(Mode):
    defaults = SCENE_DEFAULTS + TRANSFER_DEFAULTS

    def resolve(self, pending: PendingRequest) -> None:
        pending.refuse_long_clip("a transfer is as long as its control, and has one prompt")
        shape_from_control = not pending.has_input and pending.fields["preset"] != "diffusers"
        resolve_transfer(pending, shape_from_control)

    def read_inputs(self, request: Request, checkpoint: Checkpoint, inputs: Inputs) -> tuple[Request, Inputs]:
        request, inputs = read_controls(request, inputs)
        length = request.num_frames
        chunk = request.num_video_frames_per_chunk or length + (1 - length) % FRAMES_PER_LATENT
        chunk = 1 if length == 1 else chunk
        for name in (FIRST_OVERLAP, OVERLAP) if length > chunk else (FIRST_OVERLAP,):
            if (count := getattr(request, name)) >= chunk:
                raise InputError(
                    f"{request.name}: {name} is {count}, which leaves nothing to make in a chunk of {chunk} frames. "
                    f"Lower it, or raise {CHUNK}."
                )
        return request.with_fields(num_video_frames_per_chunk=chunk), inputs

    def chunk(self, model: Model, request: Request, inputs: Inputs, index: int, previous: Frames) -> Chunk:
        controls = inputs.controls
        assert controls is not None
        start = None
        if index and request.num_conditional_frames:
            start = last_frames(previous, request.num_conditional_frames) * 2 - 1
        elif not index and controls.input and (count := request.num_first_chunk_conditional_frames):
            start = controls.input.pixels(range(min(count, controls.input.length)), request)
        own = range(request.num_frames)[self.chunk_offset(request, index) :][: request.chunk_frames]
        frames = mirrored(own, request.chunk_frames)
        clips = [given_clip(model, request, controls.pixels(name, frames, request)) for name in request.hints]
        if start is None:
            clips.append(vision_stream(model, request))
        else:  # Only whole latents can be given.
            clips.append(given_clip(model, request, start[: len(start) - (len(start) - 1) % FRAMES_PER_LATENT]))
        if not request.share_vision_temporal_positions:
            clips = [replace(clip, clips_before=position) for position, clip in enumerate(clips)]
        return Chunk(transfer_texts(request), clips[-1:], clips[:-1])

    def frames(
        self, model: Model, request: Request, inputs: Inputs, chunks: Sequence[Tensor], memory: MemoryPlan
    ) -> Frames:
        """To the right of the input and the controls, if these are to be shown."""
        assert inputs.controls is not None
        panels = _panels(request, inputs.controls)
        for run in super().frames(model, request, inputs, chunks, memory):
            beside = list(islice(panels, len(run)))
            yield torch.cat([torch.stack(beside).to(run.device) / 2 + 0.5, run], dim=-1) if beside else run


def resolve_transfer(pending: PendingRequest, shape_from_control: bool) -> None:
    """A size that is set beats `shape_from_control`."""
    fields, hints = pending.fields, pending.hints
    pending.drop([name for name in ActionPart.own_fields() if name != "image_size"], "in transfer")
    for name, hint in hints.items():
        if hint.control_path is not None and media_kind(hint.control_path) is None:
            raise pending.error(name, f"has the control_path {hint.control_path}, which must name a video or an image.")
    _resolve_weights(pending)
    if not shape_from_control or fields.keys() & {"height", "width"}:
        pending.drop(["image_size"], "in a transfer whose size is set")
        pending.resolve_size()
    else:
        pending.drop(["aspect_ratio"], "in transfer without vision_path: the first control video sets it")
        fields.setdefault("image_size", fields["resolution"])
    control_paths = [hint.control_path for hint in hints.values()]
    _resolve_length(pending, control_paths[0] or fields.get("vision_path"))
    pending.drop([CLEAN_FRAMES, "condition_video_keep"], f"in transfer. Set {FIRST_OVERLAP}")
    if not pending.has_input:
        if fields[FIRST_OVERLAP]:
            raise pending.error(FIRST_OVERLAP, "needs an input video. Set vision_path.")
        pending.drop(["show_input"], "without vision_path")
    pending.leave_rate_to([fields.get("vision_path"), *control_paths])


def read_controls(request: Request, inputs: Inputs) -> tuple[Request, Inputs]:
    """Check the videos, and fill in the length and size that they decide."""
    video = request.vision_path or inputs.frames
    given = {}
    for name, hint in request.hints.items():
        if control := inputs.control_videos.get(name) or hint.control_path:
            given[name] = Footage.of(control, request)
        else:
            _check_computable(request.name, name, has_input=video is not None)
    source = Footage.of(video, request) if video else None
    first = given.get(next(iter(request.hints)), source)
    assert first is not None
    if first.total > first.length >= MAX_FRAMES - 1:  # The limit, or the default of max_frames.
        warn(f"{request.name}: transfer follows only the first {first.length} of its {first.total} frames. Split it.")
    for name, footage in given.items():
        if footage.length < first.length:
            warn(f"{request.name}: {name} has {footage.length} frames of {first.length}, so it runs back and forth.")
    request = request.with_fields(num_frames=first.length, max_frames=first.length)
    if request.image_size is not None:
        ratio = nearest_aspect_ratio(*first.size)
        height, width = SIZES[request.image_size][ratio]
        request = request.with_fields(aspect_ratio=ratio, height=height, width=width, image_size=None)
    return request, replace(inputs, controls=Controls(source, given, first))


def _panels(request: Request, controls: Controls) -> Iterator[Tensor]:  # [3, height, widths] for each frame, if any
    for start in range(0, request.num_frames, PIECE):
        piece = range(request.num_frames)[start : start + PIECE]
        shown = [controls.input.pixels(piece, request)] if request.show_input and controls.input else []
        if request.show_control_condition:
            shown += [controls.pixels(name, piece, request) for name in request.hints]
        if shown:
            yield from torch.cat(shown, dim=-1)


def _resolve_weights(pending: PendingRequest) -> None:
    weights = {hint.weight for hint in pending.hints.values()}
    if weights == {0}:
        first = next(iter(pending.hints))
        raise pending.error(first, "has weight 0, and so has every hint. Give one a positive weight.")
    if len(weights) > 1:
        if pending.given.fields.get("control_attention") == "joint":
            raise pending.error("control_attention", "is 'joint', which cannot weigh the hints. Use 'weighted'.")
        pending.fields["control_attention"] = "weighted"


def _resolve_length(pending: PendingRequest, first_path: str | None) -> None:
    fields = pending.fields
    asked = pending.given.fields.get("num_frames")
    if fields["preset"] != "framework":
        fields["max_frames"] = min(fields["max_frames"], asked or MAX_FRAMES)
    elif asked != fields["max_frames"]:  # In a run record they are equal.
        pending.drop(["num_frames"], "in transfer, which is as long as its first control video. Set max_frames")
    fields["max_frames"] = min(fields["max_frames"], MAX_FRAMES)
    if fields["max_frames"] == 1 or media_kind(first_path or "") == "image":
        fields[CHUNK] = 1
    if CHUNK in fields:
        pending.round_up_frames(CHUNK)
    fields["num_frames"] = min(fields.get(CHUNK, PROVISIONAL_FRAMES), fields["max_frames"])


def _check_computable(sample: str, hint: str, has_input: bool) -> None:
    if hint not in COMPUTABLE_HINTS:
        raise InputError(f"{sample}: {hint} has no control_path. Give one: only edge and blur can be computed.")
    if not has_input:
        raise InputError(f"{sample}: {hint} has no control_path, and there is no vision_path. Give either.")
    if not has_opencv():
        raise InputError(f"{sample}: computing {hint} needs OpenCV. Install cosmos3[transfer], or give a video.")

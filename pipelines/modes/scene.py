"""Images and videos, with or without sound: from text alone, or continuing or editing an image or a video."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from PIL import Image
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.media.pixels import Frame, compact, cover, fitted, frame_size, repeat_last, stretch, to_bytes
from cosmos3.media.read import read_sound
from cosmos3.model.streams import FRAMES_PER_LATENT, Stream
from cosmos3.pipelines.inputs import Inputs, frames_needed, with_frames
from cosmos3.pipelines.modes.mode import Chunk, Frames, Mode, given_clip, last_frames, vision_stream
from cosmos3.pipelines.prompts import scene_texts
from cosmos3.request.pending import CHUNK, CLEAN_FRAMES, OVERLAP, OWN, Defaults, PendingRequest
from cosmos3.request.schema import ActionPart, ClipPart, Request
from cosmos3.request.sizes import edit_size

if TYPE_CHECKING:
    from cosmos3.runtime.model import Model

# fmt: off
SCENE_DEFAULTS: Defaults = (
    # applies to        field                  diffusers  framework  vLLM-Omni
    ("video",           "num_inference_steps", 35,        35,        35),
    ("video",           "guidance_scale",      6.0,       6.0,       6.0),
    ("video",           "negative_prompt",     None,      OWN,       None),
    ("video",           "flow_shift",          None,      10.0,      10.0),
    ("video",           "num_frames",          189,       189,       189),
    ("video",           "resolution",          "720",     "720",     "720"),
    ("video",           "aspect_ratio",        "16,9",    "16,9",    "16,9"),
    ("video2video",     "use_system_prompt",   OWN,       False,     True),
    ("distilled video", "resolution",          "720",     "480",     "720"),
    ("edge video",      "guidance_scale",      6.0,       6.0,       5.0),
    ("edge video",      "flow_shift",          None,      10.0,      3.0),
    ("edge video",      "num_frames",          189,       121,       189),
    ("edge video",      "resolution",          "720",     "480",     "480"),
    ("image",           "num_inference_steps", 35,        50,        50),
    ("image",           "guidance_scale",      6.0,       4.0,       7.0),
    ("image",           "guidance_interval",   None,      None,      (399.0, 1001.0)),
    ("image",           "flow_shift",          None,      3.0,       3.0),
    ("image",           "resolution",          "720",     "720",     "768"),
    ("image",           "aspect_ratio",        "16,9",    "1,1",     "1,1"),
    ("distilled image", "resolution",          "720",     "768",     "768"),
    ("edge image",      "resolution",          "720",     "480",     "480"),
    ("image2image",     "num_inference_steps", 35,        35,        35),
    ("image2image",     "guidance_scale",      6.0,       6.0,       6.0),
    ("image2image",     "flow_shift",          None,      5.0,       5.0),
    ("image2image",     "use_system_prompt",   True,      True,      True),
)
# fmt: on
DEFAULT_CLEAN_FRAMES = {"image2video": (0,), "audio_image2video": (0,), "video2video": (0, 1)}
DEFAULT_OVERLAP = 5  # What video2video starts from: one frame alone shows no motion.


class SceneMode(Mode):
    defaults = SCENE_DEFAULTS

    def resolve(self, pending: PendingRequest) -> None:
        fields, mode = pending.fields, pending.mode
        if not self.is_chained:
            pending.refuse_long_clip(f"{mode} makes no long clips")
        is_long = self.is_chained and any(map(fields.get, ("num_chunks", "chunk_prompts", CHUNK)))
        pending.refuse_transfer_fields(but=[CHUNK, OVERLAP] if is_long else [])
        pending.drop(ActionPart.own_fields(), f"in {mode}")
        self._resolve_size(pending)
        if mode.endswith("2image"):
            pending.force(f"in {mode}", num_frames=1)
        pending.round_up_frames("num_frames")
        _resolve_clean_frames(pending)
        if mode == "video2video":
            pending.leave_rate_to([fields.get("vision_path")])
        if is_long:
            _resolve_chunks(pending)

    def read_inputs(self, request: Request, checkpoint: Checkpoint, inputs: Inputs) -> tuple[Request, Inputs]:
        inputs = with_frames(request, inputs, partial(_shrunk, request))
        if request.sound_path is not None:
            assert checkpoint.sound is not None
            rate, channels = checkpoint.sound.sampling_rate, checkpoint.sound.dec_out_channels
            count = max(int(request.num_frames / request.fps * rate), 1)
            inputs = replace(inputs, sound=torch.from_numpy(read_sound(request.sound_path, rate, channels, count)))
        return request, inputs

    def chunk(self, model: Model, request: Request, inputs: Inputs, index: int, previous: Frames) -> Chunk:
        if index:
            assert request.num_conditional_frames
            # In 8 bits, so that a long clip equals its chunks made one by one.
            saved = list(to_bytes(last_frames(previous, request.num_conditional_frames)))
            vision = given_clip(model, request, stretch(saved, *request.size))
        elif inputs.frames is not None:
            known = model.video.encode(repeat_last(_fitted(request, inputs.frames), frames_needed(request)))
            vision = vision_stream(model, request, known, request.condition_frame_indexes_vision)
        else:
            vision = vision_stream(model, request)
        sound = [_sound_stream(model, request, inputs.sound)] if request.enable_sound else []
        return Chunk(scene_texts(request, index), [vision, *sound])

    def _resolve_size(self, pending: PendingRequest) -> None:
        pending.resolve_size()


class EditMode(SceneMode):
    """In `image2image` the model reads a whole image, and then makes another after it.

    Name this mode in Python, because the call follows diffusers in ignoring an image when it makes one frame. The image
    keeps its shape, at 512 pixels on the long side and in multiples of 32, unless you set `height` and `width`, or both
    `resolution` and `aspect_ratio`.
    """

    def read_inputs(self, request: Request, checkpoint: Checkpoint, inputs: Inputs) -> tuple[Request, Inputs]:
        inputs = with_frames(request, inputs, partial(compact, partial(_to_edit, request)))
        assert inputs.frames is not None
        if request.height is None:
            height, width = edit_size(*frame_size(inputs.frames[0]))
            request = request.with_fields(height=height, width=width)
        return request, inputs

    def chunk(self, model: Model, request: Request, inputs: Inputs, index: int, previous: Frames) -> Chunk:
        assert inputs.frames is not None
        source = given_clip(model, request, fitted(partial(_to_edit, request), inputs.frames[0]))
        return Chunk(scene_texts(request), [replace(vision_stream(model, request), clips_before=1)], [source])

    def _resolve_size(self, pending: PendingRequest) -> None:
        shape = ("resolution", "aspect_ratio")
        if pending.fields.keys() & {"height", "width"} or pending.given.fields.keys() >= set(shape):
            pending.resolve_size()
        else:
            pending.drop(shape, "in image2image, unless resolution and aspect_ratio are both set")


def _resolve_clean_frames(pending: PendingRequest) -> None:
    fields, mode = pending.fields, pending.mode
    if mode != "video2video":
        pending.drop(["condition_video_keep"], f"in {mode}")
    if mode not in DEFAULT_CLEAN_FRAMES:
        pending.drop([CLEAN_FRAMES], f"in {mode}")
        return
    indexes = fields[CLEAN_FRAMES] = tuple(sorted(set(fields.get(CLEAN_FRAMES, DEFAULT_CLEAN_FRAMES[mode]))))
    latent_frames = (fields["num_frames"] - 1) // FRAMES_PER_LATENT + 1
    if not indexes or indexes[-1] >= latent_frames or len(indexes) == latent_frames:
        raise pending.error(
            CLEAN_FRAMES,
            f"is {list(indexes)}, but must name some, and not all, of the {latent_frames} latent frame(s) that "
            f"num_frames {fields['num_frames']} gives. Raise num_frames, or change the indexes.",
        )


def _resolve_chunks(pending: PendingRequest) -> None:
    """`num_chunks` or `chunk_prompts` makes a long clip: a chain of chunks, starting from text, an image or a video.

    The first chunk has `num_frames` frames. Each later one starts from the last 5 frames of the one before, and so adds
    5 fewer. It sees nothing older, so errors add up. A long clip has at most 5,001 frames and no sound, and its record
    holds the whole length. The precision policy applies to each chunk.

    `forward_dynamics` takes `action_chunk_size` rows a chunk, and sees one frame of the chunk before. Set `max_frames`
    in place of `num_chunks` to follow any number of rows. A causal checkpoint needs neither, as it takes any
    `num_frames`.

    In Python, a rollout has no limit on its length: `pipe.rollout(prompt).save("long.mp4", chunks=3)` writes the frames
    as they are made, in constant memory.
    """
    fields = pending.fields
    has_length = CHUNK in fields and "num_frames" in pending.given.fields
    fields.setdefault(CHUNK, fields["num_frames"])
    pending.round_up_frames(CHUNK)
    chunk = fields[CHUNK]
    overlap = fields.setdefault(OVERLAP, DEFAULT_OVERLAP)
    if overlap % FRAMES_PER_LATENT != 1:
        raise pending.error(OVERLAP, f"is {overlap}, but must be 4k+1, as only whole latents are given. Use 1 or 5.")
    if max(overlap, FRAMES_PER_LATENT * max(fields.get(CLEAN_FRAMES, [0])) + 1) >= chunk:
        name = CHUNK if CHUNK in pending.given.fields else "num_frames"
        raise pending.error(name, f"is {chunk}, which leaves a chunk no new frame. Raise it, or lower {OVERLAP}.")
    pending.resolve_long_clip(chunk, overlap, has_length)
    fields[CHUNK] = min(chunk, fields["num_frames"])
    if fields.get("enable_sound") and fields["num_frames"] > chunk:
        raise pending.error("enable_sound", "is set, but a clip of several chunks has no sound. Remove either.")


def _fitted(clip: ClipPart, frames: list[Frame]) -> Tensor:
    fit = stretch if clip.mode == "video2video" and clip.video_fit == "stretch" else cover
    return fit(frames, *clip.size)


def _to_edit(clip: ClipPart, image: Frame) -> Tensor:
    own = edit_size(*frame_size(image))
    size = own if clip.height is None else clip.size
    if isinstance(image, Image.Image) and size == own:
        image = image.resize(size[::-1], Image.Resampling.LANCZOS)  # At its own shape, nothing is cropped.
    return cover([image], *size)


def _shrunk(clip: ClipPart, frame: Frame) -> Frame:
    """A large frame as it will be fitted, so that a waiting job holds little. Fitting it again changes nothing."""
    if not isinstance(frame, Image.Image) or math.prod(frame.size) < 4 * math.prod(clip.size):
        return frame
    return Image.fromarray(to_bytes((_fitted(clip, [frame]) + 1) / 2)[0])


def _sound_stream(model: Model, clip: ClipPart, given: Tensor | None) -> Stream:
    assert model.sound is not None and model.config.sound_dim is not None
    if given is not None:
        known = model.sound.encode(given)
        return Stream("sound", known, model.config.sound_latent_fps, tuple(range(known.shape[1])))
    _ = model.sound.tokenizer  # Loaded now, so that a damaged one is found before the denoising.
    length = max(model.sound.latent_length(clip.num_frames / clip.fps), 1)
    latents = torch.zeros(model.config.sound_dim, length, device=model.device)
    return Stream("sound", latents, model.config.sound_latent_fps)

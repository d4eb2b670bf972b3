"""From the request that vLLM-Omni has parsed back to the fields that its client sent."""

import io
import re
import tempfile
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

import av
from PIL import Image

from cosmos3.errors import warn
from cosmos3.media.colour import as_viewed
from cosmos3.request.schema import HINTS
from cosmos3.serve.errors import bad

ASSUMED_FPS = 24  # What vLLM-Omni counts `seconds` in, and what we assume of frames that come without a rate.
SAME_NAMES = ("seed", "height", "width", "num_inference_steps", "max_sequence_length", "quality")
FOR_OTHER_MODELS = ("true_cfg_scale", "boundary_ratio", "strength", "sigmas", "enable_frame_interpolation")
CONTROL_UPLOAD = re.compile(r"vllm_omni_control_reference_\w+\.\w+")


def sent_fields(prompt: str | Mapping[str, Any], params: Any) -> dict[str, Any]:
    """`params` is an `OmniDiffusionSamplingParams`."""
    prompt = {"prompt": prompt} if isinstance(prompt, str) else prompt
    if params.seed is None or params.latents is not None:
        raise bad("seed", "is the only source of noise here. Give it in place of a generator or latents.")
    for name in FOR_OTHER_MODELS:
        if getattr(params, name):
            warn(f"{name} has no effect: this model has no such setting.")
    extra = {name: _with_upload(value) if name in HINTS else value for name, value in params.extra_args.items()}
    sent = {name: getattr(params, name) for name in SAME_NAMES} | {
        "prompt": prompt.get("prompt"),
        "negative_prompt": prompt.get("negative_prompt"),
        "guidance_scale": params.guidance_scale if params.guidance_scale_provided else None,
        "fps": params.frame_rate or params.fps or (ASSUMED_FPS if "duration" in extra else None),
        "num_frames": None if params.num_frames == 1 else params.num_frames,  # An absent one arrives as 1.
        "input_reference": _reference(prompt.get("multi_modal_data") or {}),
    }
    extra.pop("duration", None)  # It is `seconds`, which `num_frames` already reflects.
    if wants_image(prompt):
        sent |= {"num_frames": 1, "mode": sent["input_reference"] and "image2image"}
    return sent | {"extra_params": extra}


def wants_image(prompt: str | Mapping[str, Any]) -> bool:
    return not isinstance(prompt, str) and "image" in (prompt.get("modalities") or ())


def _reference(media: Mapping[str, Any]) -> bytes | None:
    """Decoded media as a lossless file, which then takes the same way as an upload to our own server."""
    given = {kind: value for kind, value in media.items() if value is not None}
    if not given:
        return None
    kind, value = given.popitem()
    frames = value if isinstance(value, list) else [value]
    is_one = not given and (len(frames) == 1 if kind == "image" else kind == "video" and len(frames) > 0)
    if not is_one or not all(isinstance(frame, Image.Image) for frame in frames):
        raise bad("input_reference", "must be one image or one video, and nothing beside it.")
    frames = [as_viewed(frame, "input_reference") for frame in frames]
    file = io.BytesIO()
    if kind == "image":
        frames[0].save(file, "png", compress_level=1)
    else:
        _write_video(frames, getattr(value, "fps", None) or ASSUMED_FPS, file)
    return file.getvalue()


def _write_video(frames: Sequence[Image.Image], fps: float, file: IO[bytes]) -> None:
    with av.open(file, "w", "avi") as container:
        stream = container.add_stream("ffv1", Fraction(fps).limit_denominator(1001))
        assert isinstance(stream, av.VideoStream)
        stream.width, stream.height = frames[0].size
        stream.pix_fmt = "bgr0"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


def _with_upload(hint: Any) -> Any:
    """vLLM-Omni passes an uploaded control by its path, in the field where a client could name any other file."""
    if isinstance(hint, Mapping) and isinstance(location := hint.get("control_path"), str):
        path = Path(location)
        if path.parent == Path(tempfile.gettempdir()) and CONTROL_UPLOAD.fullmatch(path.name) and path.is_file():
            return {**hint, "control_path": path.read_bytes()}
    return hint

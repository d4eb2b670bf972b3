"""Input files that the first release read wrongly, told by their headers or their first frame."""

import os
from contextlib import suppress
from pathlib import Path

import av
from PIL import ImageCms

from cosmos3.checkpoint.lora import IN_HEADER, lora_file
from cosmos3.checkpoint.shards import open_safetensors
from cosmos3.media.colour import HDR_CURVES, WIDE_PRIMARIES, has_alpha, to_srgb
from cosmos3.media.read import VIDEO_OPTIONS, is_mirrored
from cosmos3.media.sound import SOUND_OPTIONS
from cosmos3.pipelines.actions import read_scale
from cosmos3.request.pictures import open_picture, picture_kind
from cosmos3.request.schema import Request


def misread(request: Request) -> str | None:
    """What that release did to this request's files, which have been checked. URLs are not judged."""
    judges = {"lora_path": _adapter, "sound_path": _sound, "action_stats_path": lambda _: _statistics(request)}
    faults = [
        f"it {fault} {Path(path).name}"
        for field, path in request.media_paths.items()
        if field != "action_path" and os.path.exists(path)  # noqa: PTH110
        if (fault := judges.get(field, _picture if picture_kind(path) else _video)(path))
    ]
    return "; ".join(faults) or None


def _picture(path: str) -> str | None:
    with open_picture(path) as image, suppress(OSError, KeyError, ImageCms.PyCMSError):
        if (profile := image.info.get("icc_profile")) and to_srgb(profile):
            return "ignores the colour profile of"
    return None


def _video(path: str) -> str | None:
    with av.open(f"file:{path}", options=VIDEO_OPTIONS, metadata_errors="ignore") as container:
        frame = next(container.decode(stream := container.streams.video[0]))
        if is_mirrored(frame):
            return "ignores the mirroring of"
        if has_alpha(frame.format) or "alpha_mode" in map(str.lower, stream.metadata):
            return "ignores any transparency in"
        is_wide = stream.codec_context.color_primaries in WIDE_PRIMARIES
        return "ignores the wide gamut of" if is_wide and stream.codec_context.color_trc not in HDR_CURVES else None


def _sound(path: str) -> str | None:
    with av.open(f"file:{path}", options=SOUND_OPTIONS, metadata_errors="ignore") as container:
        return "has too loud a downmix of" if container.streams.audio[0].channels > 2 else None


def _adapter(path: str) -> str | None:
    with open_safetensors(lora_file(path)) as file:
        header, keys = file.metadata() or {}, file.keys()
        ranks = {str(file.get_slice(key).get_shape()[0]) for key in keys if "lora_A" in key or "down.weight" in key}
    if "lora_adapter_metadata" in header or any(key.endswith(".alpha") for key in keys):
        return None
    alphas = {header[key].removesuffix(".0") for key, field in IN_HEADER.items() if key in header and "alpha" in field}
    return "ignores the alpha in the header of" if alphas and alphas != ranks else None


def _statistics(request: Request) -> str | None:
    """Predicted actions were right; given ones were wrong wherever they left the constant."""
    takes_actions = request.mode == "forward_dynamics" or request.action_state
    if takes_actions and request.raw_action_dim and (read_scale(request).spread == 0).any():
        return "magnifies any motion in the constant columns of"
    return None

"""Transfer's control videos: given, or computed from the input video."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cosmos3.errors import InputError, warn
from cosmos3.media import filters
from cosmos3.media.pixels import Frame, to_bytes
from cosmos3.pipelines.footage import Footage
from cosmos3.request.hints import COMPUTABLE_HINTS, BlurHint, EdgeHint, Hint
from cosmos3.request.schema import Request
from cosmos3.request.sizes import SIZES, nearest_aspect_ratio
from cosmos3.request.types import FRAME_STRIDE, MAX_FRAMES

MAX_DISTORTION = 0.03  # Of a control's shape, when Sim-Transfer was trained.


@dataclass(frozen=True)
class Controls:
    input: Footage | None
    given: dict[str, Footage]  # By hint. The others are computed from the input.

    def pixels(self, name: str, indexes: Sequence[int], request: Request, mode: str | None = None) -> Tensor:
        if name in self.given:
            return self.given[name].pixels(indexes, request, mode)
        assert self.input is not None
        frames = to_bytes(self.input.pixels(indexes, request) / 2 + 0.5)
        computed = np.stack([_compute(request.hints[name], frame) for frame in frames])
        return torch.from_numpy(computed).permute(0, 3, 1, 2) / 127.5 - 1


def read_controls(
    request: Request, frames: Sequence[Frame] | None, in_memory: Mapping[str, Sequence[Frame]]
) -> tuple[Request, Controls]:
    """Check the videos, and fill in the length and size that they decide."""
    source = request.vision_path or frames
    sources = {name: in_memory.get(name) or hint.control_path for name, hint in request.hints.items()}
    for name in (name for name, control in sources.items() if control is None):
        _check_computable(name, request, has_input=source is not None)
    given = {name: Footage.of(control, request) for name, control in sources.items() if control}
    controls = Controls(Footage.of(source, request) if source else None, given)
    first = given.get(next(iter(sources)), controls.input)
    assert first is not None
    if first.total > first.length >= MAX_FRAMES - 1:  # The limit, or the default of max_frames.
        warn(f"{request.name}: transfer follows only the first {first.length} of its {first.total} frames. Split it.")
    for name, footage in given.items():
        if footage.length < first.length:
            warn(f"{request.name}: {name} has {footage.length} frames of {first.length}, so it runs back and forth.")
    request = request.model_copy(update=_decided(request, first))
    _check_overlap(request)
    if request.latent_chunk_size is not None:
        _compare_shapes(request, first.size)
    return request, controls


def _decided(request: Request, first: Footage) -> dict[str, Any]:
    whole = first.length + (1 - first.length) % FRAME_STRIDE
    chunk = 1 if first.length == 1 else request.num_video_frames_per_chunk or whole
    fields: dict[str, Any] = {"num_frames": first.length, "max_frames": first.length}
    if request.latent_chunk_size is None:
        fields["num_video_frames_per_chunk"] = chunk
    if request.image_size is not None:
        fields["aspect_ratio"] = ratio = nearest_aspect_ratio(*first.size)
        fields["height"], fields["width"] = SIZES[request.image_size][ratio]
        fields["image_size"] = None
    return fields


def _check_computable(name: str, request: Request, has_input: bool) -> None:
    if name not in COMPUTABLE_HINTS:
        raise InputError(f"{request.name}: {name} has no control_path. Give one: only edge and blur can be computed.")
    if not has_input:
        raise InputError(f"{request.name}: {name} has no control_path, and there is no vision_path. Give either.")
    if not filters.has_opencv():
        raise InputError(f"{request.name}: computing {name} needs OpenCV. Install cosmos3[transfer], or give a video.")


def _check_overlap(request: Request) -> None:
    several = request.num_frames > request.chunk_frames
    for name in ("num_first_chunk_conditional_frames", *(["num_conditional_frames"] if several else [])):
        if (count := getattr(request, name)) >= request.chunk_frames:
            raise InputError(
                f"{request.name}: {name} is {count}, which leaves nothing to make in a chunk of "
                f"{request.chunk_frames} frames. Lower it, or raise num_video_frames_per_chunk."
            )


def _compare_shapes(request: Request, source: tuple[int, int]) -> None:
    ratios = source[0] * request.size[1], source[1] * request.size[0]
    if request.video_fit == "stretch" and (distortion := max(ratios) / min(ratios) - 1) > MAX_DISTORTION:
        warn(
            f"{request.name}: the control is stretched by {distortion:.0%} to {request.width}x{request.height}, more "
            f"than the {MAX_DISTORTION:.0%} of training. Set video_fit to crop, or height and width."
        )


def _compute(hint: Hint, frame: np.ndarray) -> np.ndarray:
    if isinstance(hint, EdgeHint):
        return filters.edges(frame, hint.preset_edge_threshold)
    assert isinstance(hint, BlurHint)
    return filters.blurred(frame, hint.preset_blur_strength)

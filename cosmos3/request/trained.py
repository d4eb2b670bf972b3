"""The sizes that a model was trained on. Far outside them it still runs, but makes nonsense."""

import math
from dataclasses import dataclass

from cosmos3.errors import warn
from cosmos3.request.schema import ACTION_MODES, Request
from cosmos3.request.sizes import SIZES

FAR = 1.5  # Times a side, or a length.
ADVISED_FRAMES = {"256": (24, 400), "480": (24, 300), "720": (24, 200), "768": (24, 200)}  # By NVIDIA's framework.


@dataclass(frozen=True)
class TrainedSize:
    height: int
    width: int
    fewest_frames: int
    most_frames: int


def nvidia_sizes(largest_tier: str) -> tuple[TrainedSize, ...]:
    tiers = [tier for tier in ADVISED_FRAMES if int(tier) <= int(largest_tier)]
    return tuple(TrainedSize(*SIZES[tier]["16,9"], *ADVISED_FRAMES[tier]) for tier in tiers)


def warn_if_untrained(request: Request, model: str, sizes: tuple[TrainedSize, ...]) -> None:
    """`sizes` is smallest first, and empty if unknown. No sample is named, so that a batch says each thing once."""
    if not sizes:
        return
    scales = {size: math.sqrt(math.prod(request.size) / (size.height * size.width)) for size in sizes}
    nearest = min(sizes, key=lambda size: abs(math.log(scales[size])))
    is_padded = request.mode in ACTION_MODES and request.action_canvas == "tier"
    if scales[nearest] > FAR or (scales[nearest] < 1 / FAR and not is_padded):
        warn(
            f"{request.width}x{request.height} is far from the sizes that {model} was trained on, so expect a poor "
            f"result. The nearest is {nearest.width}x{nearest.height}."
        )
    if (frames := request.chunk_frames) == 1 or request.latent_chunk_size is not None:
        return
    if frames > FAR * nearest.most_frames:
        chunk = "action_chunk_size" if request.mode in ACTION_MODES else "num_video_frames_per_chunk"
        fix = f"Lower {chunk}" if getattr(request, chunk) else "For a long clip, set num_chunks"
        warn(f"{frames} frames at once are far more than the {nearest.most_frames} that {model} was trained on. {fix}.")
    elif frames < nearest.fewest_frames / FAR and request.mode not in ACTION_MODES:
        warn(f"{frames} frames are far fewer than the {nearest.fewest_frames} that {model} was trained on.")

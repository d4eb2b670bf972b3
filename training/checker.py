"""Reads colour, shape and motion from a clip's pixels alone, without knowing the prompt."""

import torch
from torch import Tensor

from training.prompts import Label
from training.scenes import COLOURS, SHAPES, SIZE, coverage, empty_room

MIN_AREA, MAX_AREA = 120, 560  # Pixels. One shape covers 240 to 380.
MIN_TRAVEL, MAX_DRIFT, MAX_JUMP = 12.0, 6.0, 10.0  # Pixels: along the motion, across it, and between two frames.


def foreground(video: Tensor) -> Tensor:  # [frames, 3, SIZE, SIZE] in [0, 1] -> [frames, SIZE, SIZE] bool
    return (video - empty_room()).abs().amax(1) > 0.35


def centroids(mask: Tensor) -> Tensor:  # [frames, 2] as (x, y); NaN for an empty frame
    grid = torch.arange(SIZE) + 0.5
    return torch.stack([mask.sum(1).float() @ grid, mask.sum(2).float() @ grid], dim=1) / mask.sum((1, 2))[:, None]


def track(video: Tensor) -> Tensor:
    """Where the shape is in each frame."""
    return centroids(foreground(video))


def read_motion(path: Tensor) -> str:
    x, y = (path - path[0]).T
    if path.diff(dim=0).norm(dim=1).max() > MAX_JUMP:
        return "unclear"
    if y.abs().max() < MAX_DRIFT and x[-1].abs() > MIN_TRAVEL:
        return "right" if x[-1] > 0 else "left"
    if x.abs().max() < MAX_DRIFT:
        rebound = y.max() - y[-1]
        if y.max() > MIN_TRAVEL and rebound > MIN_TRAVEL:
            return "bounce"
        if y[-1] > MIN_TRAVEL and rebound < MAX_DRIFT:
            return "down"
        if y[-1] < -MIN_TRAVEL and y.max() < MAX_DRIFT:
            return "up"
    return "unclear"


def overlap(mask: Tensor, shape: str) -> float:
    """Intersection over union with `shape` drawn at the same centroids."""
    middle = torch.full((1, 2), SIZE / 2)
    drawn = coverage(shape, centroids(mask) + middle - centroids(coverage(shape, middle) > 0.5)) > 0.5
    return float((mask & drawn).sum() / (mask | drawn).sum())


def read_look(video: Tensor) -> tuple[str, str] | None:  # [frames, 3, SIZE, SIZE] in [0, 1]
    """The colour and shape, or None unless every frame holds about one shape's worth of pixels."""
    mask = foreground(video)
    areas = mask.sum((1, 2))
    if areas.min() < MIN_AREA or areas.max() > MAX_AREA:
        return None
    paint = 255 * video.movedim(1, -1)[mask].median(0).values
    colour = min(COLOURS, key=lambda name: float((paint - torch.tensor(COLOURS[name])).norm()))
    return colour, max(SHAPES, key=lambda shape: overlap(mask, shape))


def read_clip(video: Tensor) -> Label | None:
    look = read_look(video)
    return None if look is None else Label(*look, read_motion(track(video)))

"""Edge and blur controls, computed with OpenCV at the settings that the model was trained on."""

from importlib.util import find_spec

import numpy as np

CANNY_THRESHOLDS = {
    "very_low": (20, 50),
    "low": (50, 100),
    "medium": (100, 200),
    "high": (200, 300),
    "very_high": (300, 400),
}
# By how much a frame is shrunk for the bilateral filter, and by how much afterwards.
BLUR_FACTORS = {"very_low": (1, 4), "low": (4, 4), "medium": (2, 10), "high": (1, 16), "very_high": (4, 16)}
# The filter's diameter, and its sigmas in colour and space, for a frame whose long side is 720.
BILATERAL, BILATERAL_SIDE = (30, 150, 100), 720


def has_opencv() -> bool:
    return find_spec("cv2") is not None


def edges(frame: np.ndarray, preset: str) -> np.ndarray:
    """Both take and return uint8 `[height, width, 3]`."""
    import cv2

    return np.repeat(cv2.Canny(frame, *CANNY_THRESHOLDS[preset])[..., None], 3, axis=2)


def blurred(frame: np.ndarray, preset: str) -> np.ndarray:
    import cv2

    if preset == "none":
        return frame
    (height, width, _), (first, second) = frame.shape, BLUR_FACTORS[preset]
    small = cv2.resize(frame, (width // first, height // first), interpolation=cv2.INTER_AREA)
    diameter, colour, space = (max(value * (max(small.shape[:2]) / BILATERAL_SIDE), 1) for value in BILATERAL)
    smooth = cv2.resize(cv2.bilateralFilter(small, round(diameter) | 1, colour, space), (width, height))
    coarse = cv2.resize(smooth, (max(width // second, 1), max(height // second, 1)), interpolation=cv2.INTER_CUBIC)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)

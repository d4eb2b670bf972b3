"""What a path in a request names: a file, a URL or an episode; an image or a video."""

import os
import re
import struct
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import urlsplit

from PIL import Image

from cosmos3.errors import InputError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif")
VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".gif", ".apng")
EPISODE_MARK = "#episode="
# Each holds either a still or an animation, so these files are told by their content.
ANIMATED_FORMATS = ("PNG", "WEBP", "GIF", "AVIF")  # The further frames of the others are pages and previews.
FORMATS = (*ANIMATED_FORMATS, "JPEG", "BMP", "TIFF")
HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftypheim", b"ftypheis", b"ftypmif1")
# What Pillow's plugins raise for a damaged file.
UNREADABLE = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    RuntimeError,
    ZeroDivisionError,
    IndexError,
    struct.error,
    Image.DecompressionBombError,
)


def is_url(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def media_kind(location: str) -> str | None:
    """A picture file that is here is told by its content, and all else by its name."""
    if is_episode(location):
        return "video"
    named = kind_by_name(location)
    if named and os.path.isfile(location):  # noqa: PTH113
        return picture_kind(location) or named
    return named


def kind_by_name(location: str) -> str | None:
    if is_episode(location):  # Where a mode takes no video, it stands for its first frame.
        return "image"
    suffix = PurePosixPath(urlsplit(location).path if is_url(location) else location).suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        return "image"
    return "video" if suffix in VIDEO_SUFFIXES else None


class EpisodePath(NamedTuple):
    """An episode of a LeRobot dataset is named as a file is: `FOLDER#episode=3`, or `FOLDER#episode=3&camera=top`."""

    root: Path
    number: int
    camera: str | None = None

    def __str__(self) -> str:
        return f"{self.root}{EPISODE_MARK}{self.number}" + (f"&camera={self.camera}" if self.camera else "")


def is_episode(location: str) -> bool:
    return EPISODE_MARK in Path(location).name and "://" not in location and not os.path.isfile(location)  # noqa: PTH113


def episode_path(location: str) -> EpisodePath:
    root, _, rest = location.rpartition(EPISODE_MARK)
    if not (match := re.fullmatch(r"([0-9]{1,9})(?:&camera=(.+))?", rest)):
        raise InputError(f"{location}: names no episode. Write FOLDER#episode=3, or FOLDER#episode=3&camera=NAME.")
    return EpisodePath(Path(root), int(match[1]), match[2])


def open_picture(path: str | Path) -> Image.Image:
    """Reads the header alone. Raises one of `UNREADABLE`, or `ImportError` for HEIC without its extra."""
    try:
        return Image.open(path, formats=FORMATS)
    except Image.UnidentifiedImageError:
        with Path(path).open("rb") as file:
            if file.read(12)[4:] not in HEIC_BRANDS:
                raise
    if find_spec("pillow_heif") is None:
        raise ImportError("is HEIC, which needs pillow-heif. Install cosmos3[heic], or save it as JPEG.")
    from pillow_heif import HeifImageFile

    return HeifImageFile(path)


def is_animation(image: Image.Image) -> bool:
    return image.format in ANIMATED_FORMATS and getattr(image, "is_animated", False)


def picture_kind(path: str | Path) -> str | None:
    """A still is an "image" and an animation a "video". None for what is no picture file."""
    try:
        with open_picture(path) as image:
            return "video" if is_animation(image) else "image"
    except ImportError:
        return "image"
    except UNREADABLE:
        return None

"""Picture files, told by their content: WebP, PNG, GIF and AVIF each hold either a still or an animation."""

import struct
from importlib.util import find_spec
from pathlib import Path

from PIL import Image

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

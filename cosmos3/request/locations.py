"""What a path in a request names: a file, a URL or an episode; an image or a video."""

import functools
import hashlib
import http.client
import os
import re
import secrets
import stat
import struct
import tempfile
import time
import urllib.request
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple
from urllib.parse import quote, urlsplit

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
MAX_DOWNLOAD_BYTES = 512 * 2**20
MAX_DOWNLOAD_SECONDS = 120.0
MAX_SILENCE_SECONDS = 20.0
HEADERS = {"User-Agent": "cosmos3"}  # Many hosts refuse urllib's own.
FAILURES = (OSError, ValueError, http.client.HTTPException)  # Of `open_url` and `save`.
_downloaded: dict[str, Path] = {}  # By URL. They last as long as the process.


def is_url(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def media_kind(location: str) -> str | None:
    """A picture file that is here, or has been downloaded, is told by its content, and all else by its name."""
    if is_episode(location):
        return "video"
    named = kind_by_name(location)
    file = _downloaded.get(location, location)
    if named and os.path.isfile(file):  # noqa: PTH113
        return picture_kind(file) or named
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


def local_file(location: str) -> Path:
    """The file itself, or its download."""
    if is_url(location):
        return download(location)
    if not os.path.isfile(location):  # noqa: PTH113  (pathlib's raises on a name that is too long)
        raise InputError(f"{location}: no such file. Relative paths start at the folder of the file that names them.")
    return Path(location)


def version_of(path: Path) -> tuple[int, ...] | None:
    """What changes when a file does, for the key of a cache. None if there is no such file."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def download(url: str) -> Path:
    """A download may have 512 MiB, and may take 120 seconds in all and 20 seconds without data."""
    if url not in _downloaded:
        path = Path(_download_folder().name) / secrets.token_hex(16)
        try:
            if not save(open_url(url), path, MAX_DOWNLOAD_BYTES):
                raise ValueError(f"it is larger than {MAX_DOWNLOAD_BYTES // 2**20} MiB")
        except FAILURES as error:
            path.unlink(missing_ok=True)
            raise InputError(f"{url}: cannot be downloaded ({error}). Save it yourself, and give its path.") from None
        _downloaded.setdefault(url, path)
    return _downloaded[url]


def open_url(url: str, check: Callable[[str], None] = lambda url: None) -> IO[bytes]:
    """`check` may refuse the address, and each one that it redirects to, before any contact."""

    class Redirects(urllib.request.HTTPRedirectHandler):
        def redirect_request(self, *request: Any) -> urllib.request.Request | None:
            check(request[-1])
            return super().redirect_request(*request)

    check(url)
    address = urllib.request.Request(quote(url, safe="%/:=&?~#+!$,;'@()*[]"), headers=HEADERS)
    return urllib.request.build_opener(Redirects).open(address, timeout=MAX_SILENCE_SECONDS)


def save(stream: IO[bytes], path: Path, limit: int) -> bool:
    """Copy and close a stream. False if it holds more than `limit` bytes."""
    deadline = time.monotonic() + MAX_DOWNLOAD_SECONDS
    read = getattr(stream, "read1", stream.read)  # It returns what has arrived, so a slow sender meets the deadline.
    with stream, path.open("wb") as file:
        while True:
            promised = getattr(stream, "length", 0) or 0  # What a response has yet to send.
            if file.tell() + promised > limit:
                return False
            if time.monotonic() > deadline:
                raise TimeoutError(f"it takes over {MAX_DOWNLOAD_SECONDS:.0f} seconds")
            if not file.write(read(2**20)):
                if promised:
                    raise ValueError("the connection closed early")
                return True


@functools.cache
def _download_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="cosmos3-")

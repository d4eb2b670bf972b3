"""A download may have 512 MiB, and may take 120 seconds in all and 20 seconds without data."""

import functools
import hashlib
import http.client
import os
import stat
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

from cosmos3.errors import InputError
from cosmos3.request.locations import is_url

MAX_DOWNLOAD_BYTES = 512 * 2**20
MAX_DOWNLOAD_SECONDS = 120.0
MAX_SILENCE_SECONDS = 20.0
HEADERS = {"User-Agent": "cosmos3"}  # Many hosts refuse urllib's own.
FAILURES = (OSError, ValueError, http.client.HTTPException)  # Of `open_url` and `save`.


def local_file(location: str) -> Path:
    """The file itself, or a download that lasts as long as the process."""
    if is_url(location):
        return _download(location)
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
def _downloads() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="cosmos3-")


@functools.cache
def _download(url: str) -> Path:
    path = Path(_downloads().name) / hashlib.sha256(url.encode()).hexdigest()
    try:
        if not save(open_url(url), path, MAX_DOWNLOAD_BYTES):
            raise ValueError(f"it is larger than {MAX_DOWNLOAD_BYTES // 2**20} MiB")
    except FAILURES as error:
        path.unlink(missing_ok=True)
        raise InputError(f"{url}: cannot be downloaded ({error}). Save it yourself, and give its path.") from None
    return path

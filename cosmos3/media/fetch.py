"""Media named by a path or an http(s) URL."""

import functools
import hashlib
import http.client
import os
import tempfile
import time
import urllib.request
from pathlib import Path
from urllib.parse import quote

from cosmos3.errors import InputError
from cosmos3.request.sources import is_url

MAX_DOWNLOAD_BYTES = 512 * 2**20
MAX_DOWNLOAD_SECONDS = 120.0
MAX_SILENCE_SECONDS = 20.0
HEADERS = {"User-Agent": "cosmos3"}  # Many hosts refuse urllib's own.


def local_file(location: str) -> Path:
    """The file itself, or a download that lasts as long as the process."""
    if is_url(location):
        return _download(location)
    if not os.path.isfile(location):  # noqa: PTH113  (pathlib's raises on a name that is too long)
        raise InputError(f"{location}: no such file. Relative paths start at the folder of the file that names them.")
    return Path(location)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.cache
def _downloads() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="cosmos3-")


@functools.cache
def _download(url: str) -> Path:
    path = Path(_downloads().name) / hashlib.sha256(url.encode()).hexdigest()
    deadline = time.monotonic() + MAX_DOWNLOAD_SECONDS
    try:
        address = urllib.request.Request(quote(url, safe="%/:=&?~#+!$,;'@()*[]"), headers=HEADERS)
        with urllib.request.urlopen(address, timeout=MAX_SILENCE_SECONDS) as response, path.open("wb") as file:
            while (size := file.tell() + (response.length or 0)) <= MAX_DOWNLOAD_BYTES and (data := response.read1()):
                file.write(data)
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it takes over {MAX_DOWNLOAD_SECONDS:.0f} seconds")
            if size > MAX_DOWNLOAD_BYTES:
                raise ValueError(f"it is larger than {MAX_DOWNLOAD_BYTES // 2**20} MiB")
            if response.length:
                raise ValueError("the connection closed early")
    except (OSError, ValueError, http.client.HTTPException) as error:
        path.unlink(missing_ok=True)
        raise InputError(f"{url}: cannot be downloaded ({error}). Save it yourself, and give its path.") from None
    return path

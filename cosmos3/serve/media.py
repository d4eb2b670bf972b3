"""The only way by which a request's media reaches the server: sent with it, or from where the operator allowed."""

import binascii
import io
import re
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

from cosmos3.errors import InputError
from cosmos3.media.fetch import FAILURES, open_url, save
from cosmos3.request.sources import is_url
from cosmos3.serve.errors import ApiError, bad
from cosmos3.serve.settings import Settings

IMAGE_MAGIC = (b"\x89PNG", b"\xff\xd8\xff", b"BM", b"II*\0", b"MM\0*")


@dataclass(frozen=True)
class Uploads:
    """One request's files. They are named for their fields, so no name that a user chose becomes a path."""

    settings: Settings
    folder: Path

    def take(self, source: Any, param: str, name: str | None = None, suffix: str | None = None) -> str:
        """Copy an upload, a data URL, a URL or a path into the folder, and return the copy's name."""
        path, limit = self.folder / (name or param), self.settings.limits.body_bytes
        try:
            if not save(self._open(source, param), path, limit):
                raise ApiError(413, f"{param} is over the limit of {limit:,} bytes.", param)
        except FAILURES as error:
            raise bad(param, f"cannot be read ({getattr(error, 'strerror', None) or error}).") from None
        with path.open("rb") as file:
            head = file.read(12)
        # The layers below tell an image from a video by the suffix, and then go by the content.
        suffix = suffix or (".png" if head.startswith(IMAGE_MAGIC) or head[8:] == b"WEBP" else ".mp4")
        return path.rename(path.with_name(path.name + suffix)).name

    @contextmanager
    def hidden(self, warnings: list[str], param: str | None = None) -> Iterator[None]:
        """Keep the folder out of messages, which then name the field."""
        try:
            yield
        except (InputError, ApiError) as error:
            failure = ApiError.of(InputError(self._hide(str(error))) if isinstance(error, InputError) else error)
            raise ApiError(failure.status, self._hide(failure.message), param or failure.param) from None
        warnings[:] = dict.fromkeys(map(self._hide, warnings))

    def _hide(self, text: str) -> str:
        """The copy's suffix is our guess, so it goes too."""
        return re.sub(rf"{re.escape(str(self.folder))}/([\w.]+)\.\w+", r"\1", text)

    def _open(self, source: Any, param: str) -> IO[bytes]:
        if hasattr(source, "file"):
            return source.file
        if not isinstance(source, str):
            raise bad(param, "must be an upload or a URL.")
        if source.startswith("data:"):
            start = source.find(",") + 1
            if not source.endswith(";base64,", 0, start):
                raise bad(param, "must be a data URL in base64.")
            return io.BytesIO(binascii.a2b_base64(source[start:]))
        if self.settings.uploads_only:
            raise bad(param, "is a path or a URL, which are not read here. Send the file itself, as a data URL.")
        if is_url(source):
            return open_url(source, lambda url: self._check_host(url, param))
        local = urllib.request.url2pathname(urlsplit(source).path) if source.startswith("file:") else source
        path = Path(local).resolve()  # Through links and `..`, before the comparison.
        if not any(path.is_relative_to(folder.resolve()) for folder in self.settings.allowed_folders):
            raise bad(param, "is a path outside the folders of --allowed-local-media-path. Upload the file.")
        if not path.is_file():
            raise bad(param, "names no file.")
        return path.open("rb")

    def _check_host(self, url: str, param: str) -> None:
        parts, allowed = urlsplit(url), {host.lower() for host in self.settings.allowed_hosts}
        # Parsers disagree on the host where there is an `@`, or a port that is no number, for which `port` raises.
        plain = is_url(url) and "@" not in parts.netloc and parts.port != 0
        if not plain or allowed.isdisjoint((parts.hostname, parts.netloc.lower())):
            raise bad(param, "is on a host that is not in --allowed-media-domains. Upload the file.")


@contextmanager
def temporary_uploads(settings: Settings) -> Iterator[Uploads]:
    with tempfile.TemporaryDirectory(prefix="cosmos3-") as folder:
        yield Uploads(settings, Path(folder))

"""Knowing files by their content, while reading each large one only once."""

import functools
import hashlib
import json
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from cosmos3.errors import GenerationError, InputError, warn
from cosmos3.media.atomic import write_text
from cosmos3.media.fetch import digest, version_of

SETTLED_SECONDS = 2  # File systems round their dates, so a file this young may change again and keep its date.
LARGE_BYTES = 2**24  # The digest of a smaller file is not worth storing.
READERS = 8


def cached_digest(path: Path) -> str:
    try:
        status = path.stat()
        if abs(time.time() - status.st_ctime) < SETTLED_SECONDS:
            return digest(path)
        return _settled_digest(path.resolve(), str(version_of(path)), status.st_size >= LARGE_BYTES)
    except OSError as error:
        raise InputError(f"{path}: cannot be opened ({error.strerror}). Check its mode and `ulimit -n`.") from None


@functools.lru_cache(4096)
def _settled_digest(path: Path, version: str, is_large: bool) -> str:
    if not is_large:
        return digest(path)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cosmos3", "digests")  # noqa: PTH111
    entry = cache / hashlib.sha256(os.fsencode(path)).hexdigest()
    with suppress(OSError, ValueError, KeyError):
        return str(json.loads(entry.read_text())[version])
    found = digest(path)
    try:
        write_text(entry, json.dumps({version: found}))
    except OSError as error:
        warn(f"{cache}: cannot be written ({error.strerror}), so every run hashes the weights. Set XDG_CACHE_HOME.")
    return found


class WatchedFiles:
    """Files as they were when a checkpoint was opened. Weights are mapped and read late, so they must stay so."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._versions = {path: version_of(path) for path in paths}
        self._mapped = {path for path in self._versions if path.suffix == ".safetensors"}
        self._digests: dict[Path, str] = {}
        self.ignored: set[Path] = set()
        self._changed: Path | None = None  # It is never forgiven, as caches may hold what was read meanwhile.

    def digests(self) -> dict[Path, str]:
        if not self._digests:
            with ThreadPoolExecutor(READERS) as readers:
                hashed = readers.map(cached_digest, self._versions)
                shown = tqdm(hashed, "hashing", len(self._versions), leave=False, unit="file", disable=None, delay=1)
                found = dict(zip(self._versions, shown, strict=True))
            self.require_unchanged()
            self._digests = found
        return self._digests

    def require_unchanged(self, also: Iterable[Path] = (), only_mapped: bool = False) -> None:
        """Any of `also` that was not there at first is a change too."""
        watched = self._mapped if only_mapped else self._versions
        paths = {*watched, *also} - self.ignored
        self._changed = self._changed or next((path for path in paths if not self._is_same(path)), None)
        if self._changed:
            raise GenerationError(f"{self._changed}: has changed since the checkpoint was opened. Load it again.")

    def _is_same(self, path: Path) -> bool:
        version = version_of(path)
        if version is None:
            return False
        if version != self._versions.get(path):  # As it also is after `chmod`, and on another machine.
            if path not in self._digests or cached_digest(path) != self._digests[path]:
                return False
            self._versions[path] = version
        return True

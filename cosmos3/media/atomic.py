"""Writing a file so that it is either whole or absent."""

import errno
import os
import secrets
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

from cosmos3.errors import InputError, warn

NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # What some clusters' file systems answer.
MAX_NAME_BYTES = 255


def check_writable(path: Path, overwrite: bool, option: str = "--overwrite") -> None:
    """Refuse now what would fail, or lose something, after minutes of work. Creates nothing."""
    try:
        if any(len(os.fsencode(part)) > MAX_NAME_BYTES for part in path.parts):  # Its folder may not exist yet.
            raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
        if path.is_dir():
            raise InputError(f"{path}: is a folder. Name a file.")
        if os.path.lexists(path) and not overwrite:
            raise InputError(f"{path}: exists. Choose another name, or pass {option}.")
        folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
        if not folder.is_dir():
            raise InputError(f"{path}: cannot be written, as {folder} is not a folder. Choose another place.")
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror}). Choose another place.") from None


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which becomes `path` if the block succeeds."""
    with atomic_group([path]) as scratches:
        yield scratches[path]


@contextmanager
def atomic_group(paths: Sequence[Path]) -> Iterator[dict[Path, Path]]:
    """Yield a scratch path for each. They are renamed in order once all are on the disk, so a full one loses none."""
    scratches = {}
    with ExitStack() as stack:
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
            for leftover in path.parent.glob(_scratch_name(path, "*")):  # Of a run that was killed.
                leftover.unlink(missing_ok=True)
            scratches[path] = path.with_name(_scratch_name(path, secrets.token_hex(4)))
            stack.callback(scratches[path].unlink, missing_ok=True)
        yield scratches
        for scratch in scratches.values():
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
        for path, scratch in scratches.items():
            scratch.replace(path)


@contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[bool]:
    """Keep other writers of `path` out, or raise `filelock.Timeout`. Yields False on a file system without locks.

    The lock ends with its process, at the latest.
    """
    file = path.with_name(_scratch_name(path, "lock")).with_suffix("")
    lock = FileLock(file, thread_local=False, fallback_to_soft=False)  # A soft lock would outlive a killed command.
    try:
        lock.acquire(blocking=wait)
    except OSError as error:
        if error.errno not in NO_LOCKS:
            raise
        warn(f"The output folder cannot be locked ({error.strerror}), so run one command at a time in it.")
    try:
        yield lock.is_locked
    finally:
        with suppress(OSError):  # Windows removes it on release.
            file.unlink()
        lock.release()


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def _scratch_name(path: Path, token: str) -> str:
    """Short, as the name of `path` may already be as long as the file system allows."""
    return f".{zlib.crc32(os.fsencode(path.name)):08x}.{token}.partial"


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a folder beside `path`, which takes that name only if the block completes."""
    remove_abandoned(path.parent)
    scratch = path.with_name(_scratch_name(path, secrets.token_hex(4)))
    with locked(scratch):
        try:
            scratch.mkdir(parents=True)
            yield scratch
            scratch.rename(path)
        except (OSError, SafetensorError) as error:  # They name the hidden folder, or nothing.
            raise OSError(f"{path}: cannot be written ({getattr(error, 'strerror', None) or error}).") from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def remove_abandoned(parent: Path) -> None:
    """The scratch folders of runs that were killed. One that is running holds its folder's lock."""
    for scratch in filter(Path.is_dir, parent.glob(f".*.{'[0-9a-f]' * 8}.partial")):
        with suppress(OSError), locked(scratch) as is_abandoned:
            if is_abandoned:
                shutil.rmtree(scratch)

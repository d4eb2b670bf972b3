"""Writing a file so that it is either whole or absent."""

import glob
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cosmos3.errors import InputError


def check_writable(path: Path, overwrite: bool, option: str = "--overwrite") -> None:
    """Refuse now what would fail, or lose something, after minutes of work. Creates nothing."""
    try:
        if path.is_dir():
            raise InputError(f"{path}: is a folder. Name a file.")
        if os.path.lexists(path) and not overwrite:
            raise InputError(f"{path}: exists. Choose another name, or pass {option}.")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        with _scratch_beside(folder / path.name) as probe:
            probe.touch()
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror}). Choose another place.") from None


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):  # Of a run that was killed.
        leftover.unlink(missing_ok=True)
    with _scratch_beside(path) as scratch:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


@contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield scratch
    finally:
        scratch.unlink(missing_ok=True)

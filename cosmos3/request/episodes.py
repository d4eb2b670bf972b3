"""An episode of a LeRobot dataset is named as a file is: `FOLDER#episode=3`, or `FOLDER#episode=3&camera=top`."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from cosmos3.errors import InputError

MARK = "#episode="


class EpisodePath(NamedTuple):
    root: Path
    number: int
    camera: str | None = None

    def __str__(self) -> str:
        return f"{self.root}{MARK}{self.number}" + (f"&camera={self.camera}" if self.camera else "")


def is_episode(location: str) -> bool:
    return MARK in Path(location).name and "://" not in location and not os.path.isfile(location)  # noqa: PTH113


def episode_path(location: str) -> EpisodePath:
    root, _, rest = location.rpartition(MARK)
    if not (match := re.fullmatch(r"([0-9]{1,9})(?:&camera=(.+))?", rest)):
        raise InputError(f"{location}: names no episode. Write FOLDER{MARK}3, or FOLDER{MARK}3&camera=NAME.")
    return EpisodePath(Path(root), int(match[1]), match[2])

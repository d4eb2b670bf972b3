"""Reading a LeRobot dataset in format v3.0, where many episodes share a Parquet file of rows and an MP4 per camera."""

from __future__ import annotations

import functools
import re
import string
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from cosmos3.errors import InputError, suggest
from cosmos3.media.fetch import version_of
from cosmos3.request.documents import read_mapping
from cosmos3.request.locations import EpisodePath, episode_path

if TYPE_CHECKING:
    import pyarrow as pa

VERSION = "v3.0"
INFO, STATS, TASKS, EPISODES = "meta/info.json", "meta/stats.json", "meta/tasks.parquet", "meta/episodes"
ACTION = "action"
MAX_EPISODES = 1_000_000
AGAIN = "Copy or download the dataset again."
M = TypeVar("M", bound=BaseModel)
Count = Annotated[int, Field(ge=0)]


class Feature(BaseModel):
    dtype: str
    shape: tuple[Count, ...]
    names: Any = None
    info: dict[str, Any] | None = None

    @property
    def is_camera(self) -> bool:
        is_depth = any((self.info or {}).get(key) for key in ("is_depth_map", "video.is_depth_map"))
        return self.dtype in ("video", "image") and not is_depth


class Info(BaseModel):
    fps: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    features: dict[str, Feature]
    total_episodes: Annotated[int, Field(ge=0, le=MAX_EPISODES)]
    data_path: str
    video_path: str | None = None
    robot_type: str | None = None


class FilePosition(BaseModel):
    """Where an episode's rows lie, or the frames of one of its cameras."""

    chunk_index: Count
    file_index: Count
    from_timestamp: Annotated[float, Field(ge=0, le=1e7)] = 0  # Seconds into the MP4.


@dataclass(frozen=True, eq=False)
class Dataset:
    root: Path
    info: Info
    episodes: dict[int, dict[str, Any]]  # Their rows in meta/episodes.

    @property
    def cameras(self) -> list[str]:
        return [key for key, feature in self.info.features.items() if feature.is_camera]

    def camera(self, name: str | None, option: str = "&camera=") -> str:
        """A camera's key. Its last part will do: `top` for `observation.images.top`."""
        found = [key for key in self.cameras if name is None or key.endswith(f".{name}")]
        if name in self.cameras or len(found) == 1:
            return name if name in self.cameras else found[0]
        if not self.cameras:
            raise InputError(f"{self.root}: has no colour camera, so there are no frames. Give another dataset.")
        problem = "several cameras" if name is None else f"no one camera called {name!r}"
        raise InputError(f"{self.root}: has {problem}. Choose with {option}: {', '.join(self.cameras)}.")

    @functools.cached_property
    def tasks(self) -> dict[int, str]:
        path = self.root / TASKS
        table = _read_table(path)
        # They are a pandas index, which older releases left unnamed.
        text = next((name for name in ("task", "__index_level_0__") if name in table.column_names), None)
        if text is None or "task_index" not in table.column_names:
            raise InputError(f"{path}: lacks the column task or task_index. {AGAIN}")
        return dict(zip(table["task_index"].to_pylist(), map(str, table[text].to_pylist()), strict=True))


@dataclass(frozen=True)
class Episode:
    dataset: Dataset
    number: int
    chosen_camera: str | None = None

    def __post_init__(self) -> None:
        known = self.dataset.episodes
        if self.number not in known:
            raise InputError(f"{self.dataset.root}: has no episode {self.number}. Use {min(known)} to {max(known)}.")

    def __str__(self) -> str:
        return str(EpisodePath(self.dataset.root, self.number, self.chosen_camera))

    @property
    def camera(self) -> str:
        return self.dataset.camera(self.chosen_camera)

    @property
    def length(self) -> int:
        return self.dataset.episodes[self.number]["length"]

    @property
    def has_video(self) -> bool:
        """Otherwise each row holds its frame as a picture file."""
        return self.dataset.info.features[self.camera].dtype == "video"

    def video(self) -> tuple[Path, float]:
        """The file, and the second of it at which the episode begins."""
        place = self._place(f"videos/{self.camera}/", FilePosition.model_fields)
        return self._file("video_path", place, video_key=self.camera), place.from_timestamp

    def column(self, key: str) -> pa.ChunkedArray:
        """A value for each frame."""
        features = self.dataset.info.features
        if key not in features:
            raise InputError(f"{self.dataset.root}: has no feature {key!r}. {suggest(key, features)}")
        path = self._file("data_path", self._place("data/", ("chunk_index", "file_index")))
        # Numbers are small, so a file's are read once for all its episodes.
        table = _rows(path, version_of(path), key, self.number if features[key].dtype == "image" else None)
        rows = table.take(np.flatnonzero(table["episode_index"].to_numpy() == self.number))
        if len(rows) != self.length or not np.array_equal(rows["frame_index"].to_numpy(), np.arange(len(rows))):
            raise InputError(f"{path}: does not hold rows 0 to {self.length - 1} of episode {self.number}. {AGAIN}")
        if rows[key].null_count:
            raise InputError(f"{path}: episode {self.number} has rows without {key}. {AGAIN}")
        return rows[key]

    def numbers(self, key: str) -> np.ndarray:  # [frames, width]
        rows = self.column(key).to_pylist()
        feature = self.dataset.info.features[key]
        try:
            return np.array(rows, feature.dtype).reshape(self.length, *feature.shape)
        except (TypeError, ValueError, OverflowError):
            declared = f"{list(feature.shape)} x {feature.dtype}"
            raise InputError(f"{self}: its rows of {key} are not the {declared} that {INFO} says. {AGAIN}") from None

    def pictures(self) -> list[bytes]:
        cells = self.column(self.camera).to_pylist()
        if not all(isinstance(cell, dict) and isinstance(cell.get("bytes"), bytes) for cell in cells):
            raise InputError(f"{self}: the rows of {self.camera} hold no pictures. {AGAIN}")
        return [cell["bytes"] for cell in cells]

    def tasks(self) -> list[str]:
        """For each frame."""
        indexes = self.column("task_index").to_pylist()
        if unknown := [index for index in indexes if index not in self.dataset.tasks]:
            raise InputError(f"{self.dataset.root / TASKS}: lacks task {unknown[0]}, of episode {self.number}. {AGAIN}")
        return [self.dataset.tasks[index] for index in indexes]

    def _place(self, prefix: str, names: Iterable[str]) -> FilePosition:
        row = self.dataset.episodes[self.number]
        source = f"{self.dataset.root / EPISODES}: episode {self.number}'s {prefix}"
        return _checked(FilePosition, {name: row.get(prefix + name) for name in names}, source)

    def _file(self, field: str, place: FilePosition, **more: str) -> Path:
        """A dataset may be a stranger's, so its template only fills in names, and stays inside it."""
        root = self.dataset.root
        template = getattr(self.dataset.info, field) or ""
        values = {"chunk_index": place.chunk_index, "file_index": place.file_index, **more}
        try:
            is_plain = all(
                name is None or (name in values and not conversion and re.fullmatch(r"(0?\d?d)?", spec or ""))
                for _, name, spec, conversion in string.Formatter().parse(template)
            )
            relative = PurePosixPath(template.format(**values) if is_plain else "")
        except ValueError:
            relative = PurePosixPath()
        if not relative.parts or relative.is_absolute() or ".." in relative.parts:
            raise InputError(
                f"{root / INFO}: {field} is {template!r:.120}, which leads to no file inside the dataset. "
                f"Write a relative path without '..', which uses only {', '.join(values)}."
            )
        if version_of(root / relative) is None:
            raise InputError(f"{root / relative}: is missing, but episode {self.number} lies in it. {AGAIN}")
        return root / relative


def is_dataset(folder: Path) -> bool:
    return version_of(folder / INFO) is not None


def open_dataset(root: Path) -> Dataset:
    if not is_dataset(root):
        raise InputError(f"{root}: is not a LeRobot dataset, as it has no {INFO}. Name the folder that holds meta/.")
    return _open(root, version_of(root / INFO))


def open_episode(location: str) -> Episode:
    root, number, camera = episode_path(location)
    return Episode(open_dataset(root), number, camera)


def require_pyarrow(source: Path) -> None:
    if find_spec("pyarrow") is None:
        raise InputError(f"{source}: a LeRobot dataset needs pyarrow. Install cosmos3[lerobot].")


@functools.lru_cache(8)
def _open(root: Path, _version: object) -> Dataset:
    stored = read_mapping(root / INFO)
    _check_format(root / INFO, stored)
    info = _checked(Info, stored, f"{root / INFO}: ")
    if not info.total_episodes:
        raise InputError(f"{root}: holds no episodes. Record some, or give another dataset.")
    if bad := [key for key in info.features if "/" in key or not key.strip(".") or not key.isprintable()]:
        raise InputError(f"{root / INFO}: the feature {bad[0]!r:.80} names a folder, so it may hold no '/'. Rename it.")
    rows = [row for path in sorted((root / EPISODES).glob("*/*.parquet")) for row in _read_table(path).to_pylist()]
    whole = (row for row in rows if all(type(row.get(key)) is int for key in ("episode_index", "length")))
    episodes = {row["episode_index"]: row for row in whole if row["length"] > 0}
    if not len(episodes) == len(rows) == info.total_episodes:
        raise InputError(
            f"{root / EPISODES}: describes {len(episodes)} episode(s) in {len(rows)} row(s), but {INFO} counts "
            f"{info.total_episodes}. If it is being recorded, call its finalize(). {AGAIN}"
        )
    return Dataset(root, info, episodes)


def _check_format(path: Path, stored: dict[str, Any]) -> None:
    version = str(stored.get("codebase_version"))
    if re.match(r"v?[12]\.", version):
        fix = "Convert a copy with lerobot's script convert_dataset_v21_to_v30, after bringing it to v2.1 if older."
        raise InputError(f"{path}: is in LeRobot's older format {version}, and cosmos3 reads {VERSION}. {fix}")
    if not re.match(r"v?3\.", version):
        raise InputError(f"{path}: codebase_version is {version:.40}, but cosmos3 reads {VERSION}. Upgrade cosmos3.")
    if (storage := stored.get("storage_format")) not in (None, "lerobot"):
        raise InputError(f"{path}: storage_format is {storage!r:.40}. Give a copy in Parquet and MP4 files.")


def _checked(model: type[M], values: dict[str, Any], source: str) -> M:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{source}{'.'.join(map(str, fault['loc']))} is wrong ({fault['msg']}). {AGAIN}") from None


@functools.lru_cache(8)
def _rows(path: Path, _version: object, key: str, episode: int | None) -> pa.Table:
    columns = list(dict.fromkeys(("episode_index", "frame_index", key)))
    return _read_table(path, columns, None if episode is None else [("episode_index", "=", episode)])


def _read_table(path: Path, columns: list[str] | None = None, filters: Any = None) -> pa.Table:
    """Without `columns`, all but the statistics."""
    require_pyarrow(path)
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as file:
            stored = pq.read_schema(file).names
        if missing := [name for name in columns or () if name not in stored]:
            raise InputError(f"{path}: lacks the column {missing[0]}. {AGAIN}")
        columns = columns or [name for name in stored if not name.startswith("stats/")]
        return pq.read_table(path, columns=columns, filters=filters, partitioning=None)
    except (OSError, pa.ArrowException) as error:
        reason = getattr(error, "strerror", None) or "it is cut short, a Git LFS pointer, or was never finalized"
        raise InputError(f"{path}: is not readable as Parquet ({reason}). {AGAIN}") from None

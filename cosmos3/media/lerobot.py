"""A LeRobot dataset is read from a local folder in format v3.0, and is never changed. This needs the extra `lerobot`.

Convert a copy of a v2.1 dataset with lerobot's `convert_dataset_v21_to_v30` script. The shorter layout of NVIDIA's
cookbook is read too. We checked against lerobot 0.4.4, and only the built-in models have labelled or generated
episodes, never NVIDIA's weights.

After `-i`, each episode is a sample with a name such as `pushes_000002`, and its task is the prompt. Of several
wordings, as in `Lift the cup | Pick the mug up`, the first is taken. The mode says what else is read:

| Flags | What is read | Purpose |
|---|---|---|
| `--set mode=inverse_dynamics` | the video | label it with actions |
| `--set mode=forward_dynamics` | the first frame and all the actions | see what they would do |
| `--set mode=policy` | the first frame | make up actions, and their video |
| `--set mode=image2video`, or `video2video` | the first frame, or the first five | continue it |
| `--set edge=true --prompt TEXT` | the video's edges | give the same motion a new look |

`FOLDER#episode=2`, or `FOLDER#episode=2&camera=top`, stands wherever the path of a video, a first frame or actions
does, except over HTTP. A camera is named by its key or by the key's last part. It may be stored as video or as images,
but depth maps are not read.

Actions are not converted between layouts, so the dataset's rows must be what the model was trained on. Setting
`action_normalization` to `quantile`, `minmax` or `meanstd` scales them both ways with the dataset's `meta/stats.json`,
and `quantile` is the default for the embodiments that NVIDIA trained normalised. If the model was trained with other
statistics, name them with `action_stats_path`.

As in LeRobot, a row shows the frame at its `timestamp`. An episode is refused if its rows run past its `to_timestamp`,
or if another episode claims the same frames. `data_path` and `video_path` must stay inside the dataset, but links in it
are followed, because the Hub's cache is made of them.

A dataset may have 1,000,000 episodes and tasks, and 100,000,000 values in the columns that are read from one Parquet
file. Only the first 5,001 frames of an episode are used, with a warning if it has more.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import BaseModel, Field

from cosmos3.errors import InputError, suggest, warn
from cosmos3.request.documents import read_mapping, validated
from cosmos3.request.locations import EpisodePath, episode_path, version_of
from cosmos3.request.types import is_plain_template

if TYPE_CHECKING:
    import pyarrow as pa

VERSION = "v3.0"
INFO, STATS, TASKS, EPISODES = "meta/info.json", "meta/stats.json", "meta/tasks.parquet", "meta/episodes"
ACTION = "action"
MAX_EPISODES = 1_000_000
MAX_PARQUET_VALUES = 100_000_000  # In the columns that are read from one file.
WORDINGS = re.compile(r"(?<=\s)\|(?=\s)")  # What NVIDIA's framework splits a task at.
EPISODE_COLUMNS = re.compile(r"episode_index|length|(data|videos/[^/]+)/\w+")
AGAIN = "Copy or download the dataset again."
Count = Annotated[int, Field(ge=0)]


class Feature(BaseModel):
    dtype: str
    shape: tuple[Count, ...]
    names: Any = None
    info: dict[str, Any] | None = None
    video_info: dict[str, Any] | None = None  # Its older place.

    @property
    def is_camera(self) -> bool:
        places = filter(None, (self.info, self.video_info))
        is_depth = any(place.get("is_depth_map") or place.get("video.is_depth_map") for place in places)
        return self.dtype in ("video", "image") and not is_depth


class Info(BaseModel):
    fps: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    features: dict[str, Feature]
    total_episodes: Count
    data_path: str
    video_path: str | None = None
    robot_type: str | None = None


class FilePosition(BaseModel):
    """Where an episode's rows lie, or the frames of one of its cameras."""

    chunk_index: Count
    file_index: Count
    from_timestamp: Annotated[float, Field(ge=0, le=1e7)]  # Seconds into the MP4.
    to_timestamp: float  # NaN if it is not stored.


@dataclass(frozen=True, eq=False)
class Dataset:
    root: Path
    info: Info
    columns: dict[str, np.ndarray]  # Of meta/episodes, as floats.
    episodes: dict[int, int]  # The row of each in those.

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

    def positions(self, prefix: str) -> dict[str, np.ndarray]:
        """A `FilePosition` for each episode. As in NVIDIA's framework, a column may have another name or be absent."""

        def first(*names: str, absent: float = 0) -> np.ndarray:
            stored = (self.columns[name] for name in names if name in self.columns)
            return next(stored, np.broadcast_to(absent, len(self.episodes)))

        return {
            "chunk_index": first(f"{prefix}chunk_index", f"{prefix}episode_chunk", "data/chunk_index"),
            "file_index": first(f"{prefix}file_index", f"{prefix}episode_file", "data/file_index"),
            "from_timestamp": first(f"{prefix}from_timestamp"),
            "to_timestamp": first(f"{prefix}to_timestamp", absent=math.nan),
        }

    @functools.cached_property
    def data_files(self) -> dict[int, list[Path]]:
        """The files that really hold each episode's rows, which lerobot's converter did not always name."""
        files: dict[int, list[Path]] = {}
        for path in sorted(self.root.glob("data/*/*.parquet")):
            with suppress(InputError):  # It concerns only the episodes that lie in it.
                for number in _read_table(path, ["episode_index"])[0].unique().to_pylist():
                    files.setdefault(number, []).append(path)
        return files

    @functools.cached_property
    def tasks(self) -> dict[int, pa.Scalar]:
        """Texts stay in Arrow until they are asked for, as all the rows may repeat one long text."""
        path = self.root / TASKS
        names = ("task", "__index_level_0__")  # They are a pandas index, which older releases left unnamed.
        table = _read_table(path, ["task_index"], names.__contains__, max_rows=MAX_EPISODES)
        text = next((name for name in names if name in table.column_names), None)
        if text is None:
            raise InputError(f"{path}: lacks the column task. {AGAIN}")
        return dict(zip(table["task_index"].to_pylist(), table[text], strict=True))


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
        return int(self.dataset.columns["length"][self.dataset.episodes[self.number]])

    @property
    def has_video(self) -> bool:
        """Otherwise each row holds its frame as a picture file."""
        return self.dataset.info.features[self.camera].dtype == "video"

    def video(self) -> tuple[Path, float, list[int]]:
        """The file, the second of it at which the episode begins, and how many frames past that each row's lies."""
        place = self._place(f"videos/{self.camera}/")
        path = self._file("video_path", place, video_key=self.camera)
        if version_of(path) is None:
            raise InputError(f"{path}: is missing, but episode {self.number} lies in it. {AGAIN}")
        offsets = self._frame_offsets()
        self._check_span(place, offsets)
        return path, place.from_timestamp, offsets

    def column(self, key: str) -> pa.ChunkedArray:
        """A value for each frame."""
        import pyarrow as pa

        features = self.dataset.info.features
        if key not in features:
            raise InputError(f"{self.dataset.root}: has no feature {key!r}. {suggest(key, features)}")
        path = self._file("data_path", self._place("data/"))
        rows = self._rows_in(path, key) if version_of(path) else None
        if rows is None or len(rows) != self.length:
            parts = [self._rows_in(other, key) for other in self.dataset.data_files.get(self.number, ())]
            rows = pa.concat_tables(parts, promote_options="permissive") if parts else rows
        if rows is None:
            raise InputError(f"{path}: is missing, but episode {self.number} lies in it. {AGAIN}")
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
        texts = {index: str(self.dataset.tasks[index].as_py() or "") for index in set(indexes)}
        return [texts[index] for index in indexes]

    def prompt(self) -> str:
        """The first wording of each of its tasks that is not blank."""
        wordings = (map(str.strip, WORDINGS.split(task)) for task in dict.fromkeys(self.tasks()))
        chosen = dict.fromkeys(next(filter(None, each), "") for each in wordings)
        return " ".join(filter(None, chosen))

    def _rows_in(self, path: Path, key: str) -> pa.Table:
        # Numbers are small, so a file's are read once for all its episodes.
        alone = self.number if self.dataset.info.features[key].dtype == "image" else None
        table, numbers = _rows_by_episode(path, version_of(path), key, alone)
        start, stop = np.searchsorted(numbers, [self.number, self.number + 1])
        return table[start:stop]

    def _frame_offsets(self) -> list[int]:
        """lerobot finds a row's frame by its timestamp, so a pause may be cut from the rows alone."""
        info = self.dataset.info
        if "timestamp" not in info.features:
            return list(range(self.length))
        offsets = np.rint(self.numbers("timestamp").ravel().astype(float) * info.fps)
        if not (np.isfinite(offsets).all() and (np.diff(offsets, prepend=-1) > 0).all()):
            raise InputError(
                f"{self.dataset.root}: episode {self.number}'s timestamp column must rise from 0 or later, by a frame "
                f"at {info.fps:g} fps or more in each row. Correct it, or leave the episode out."
            )
        return list(map(int, offsets))

    def _check_span(self, place: FilePosition, offsets: list[int]) -> None:
        """The rows must lie within the episode's part of the video, and no other episode may claim those frames."""
        dataset, prefix = self.dataset, f"videos/{self.camera}/"
        fps, source = dataset.info.fps, dataset.root / EPISODES
        begin, end = (place.from_timestamp + offset / fps for offset in (offsets[0], offsets[-1] + 1))
        spare = (place.to_timestamp - end) * fps  # In frames.
        if spare < -0.5:
            raise InputError(
                f"{source}: episode {self.number} has {self.length} rows, whose timestamp column runs to "
                f"{offsets[-1] / fps:g} s, but {prefix}to_timestamp gives it {place.to_timestamp - begin:g} s of "
                "video. Correct them, or leave the episode out."
            )
        if spare > 1.5:
            warn(f"{self}: its video has {spare:.0f} frames past its last row. Check that the two are in step.")
        others = dataset.positions(prefix)
        starts, stops = others["from_timestamp"], others["to_timestamp"]
        stops = np.where(np.isnan(stops), starts + dataset.columns["length"] / fps, stops)
        overlaps = (np.minimum(stops, end) - np.maximum(starts, begin)) * fps > 0.5
        overlaps &= (others["chunk_index"] == place.chunk_index) & (others["file_index"] == place.file_index)
        row = dataset.episodes[self.number]
        overlaps[row] = False
        if f"{prefix}from_timestamp" not in dataset.columns:  # Only their own rows say where the later ones begin.
            overlaps[row:] = False
        if overlaps.any():
            other = int(dataset.columns["episode_index"][overlaps.argmax()])
            raise InputError(
                f"{source}: episodes {self.number} and {other} both claim frames between {begin:g} and {end:g} s of "
                f"one video, so they overlap. Correct {prefix}file_index or from_timestamp, or leave both out."
            )

    def _place(self, prefix: str) -> FilePosition:
        row = self.dataset.episodes[self.number]
        values = {name: float(column[row]) for name, column in self.dataset.positions(prefix).items()}
        return validated(
            FilePosition, values, f"{self.dataset.root / EPISODES}: episode {self.number}'s {prefix}", AGAIN
        )

    def _file(self, field: str, place: FilePosition, **more: str) -> Path:
        """A dataset may be a stranger's, so its template only fills in names, and stays inside it."""
        root = self.dataset.root
        template = getattr(self.dataset.info, field) or ""
        values = {"chunk_index": place.chunk_index, "file_index": place.file_index, **more}
        values |= {"episode_chunk": place.chunk_index, "episode_file": place.file_index}  # As in NVIDIA's cookbook.
        try:
            is_plain = is_plain_template(template, values, r"(0?\d?d)?")
            relative = PurePosixPath(template.format(**values) if is_plain else "")
        except ValueError:
            relative = PurePosixPath()
        if not relative.parts or relative.is_absolute() or ".." in relative.parts:
            raise InputError(
                f"{root / INFO}: {field} is {template!r:.120}, which leads to no file inside the dataset. "
                f"Write a relative path without '..', which uses only {', '.join(values)}."
            )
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
    info = validated(Info, stored, root / INFO, AGAIN)
    if not info.total_episodes:
        raise InputError(f"{root}: holds no episodes. Record some, or give another dataset.")
    if info.total_episodes > MAX_EPISODES:
        raise InputError(f"{root / INFO}: total_episodes is over the limit of {MAX_EPISODES:,} episodes. Split it.")
    if bad := [key for key in info.features if "/" in key or not key.strip(".") or not key.isprintable()]:
        raise InputError(f"{root / INFO}: the feature {bad[0]!r:.80} names a folder, so it may hold no '/'. Rename it.")
    columns = _episode_columns(root / EPISODES)
    numbers = columns["episode_index"]
    whole = np.flatnonzero(np.isfinite(numbers) & np.isfinite(columns["length"]) & (columns["length"] >= 1))
    episodes = dict(zip(map(int, numbers[whole]), whole.tolist(), strict=True))
    if not len(episodes) == len(numbers) == info.total_episodes:
        raise InputError(
            f"{root / EPISODES}: describes {len(episodes)} episode(s) in {len(numbers)} row(s), but {INFO} counts "
            f"{info.total_episodes}. If it is being recorded, call its finalize(). {AGAIN}"
        )
    return Dataset(root, info, columns, episodes)


def _episode_columns(folder: Path) -> dict[str, np.ndarray]:
    """NaN stands for an empty cell, and for a column that one of the files lacks."""
    files, rows_left = [], MAX_EPISODES
    for path in sorted(folder.glob("*/*.parquet")):
        table = _read_table(path, ["episode_index", "length"], EPISODE_COLUMNS.fullmatch, max_rows=rows_left)
        files.append(table)
        rows_left -= len(table)
    columns = {"episode_index": np.empty(0), "length": np.empty(0)}
    for name in {name for table in files for name in table.column_names}:
        parts = [table[name] if name in table.column_names else np.full(len(table), math.nan) for table in files]
        try:
            columns[name] = np.concatenate([np.asarray(part, float) for part in parts])
        except (TypeError, ValueError):
            raise InputError(f"{folder}: the column {name} holds no numbers. {AGAIN}") from None
    return columns


def _check_format(path: Path, stored: dict[str, Any]) -> None:
    version = str(stored.get("codebase_version"))
    if re.match(r"v?[12]\.", version):
        fix = "Convert a copy with lerobot's script convert_dataset_v21_to_v30, after bringing it to v2.1 if older."
        raise InputError(f"{path}: is in LeRobot's older format {version}, and cosmos3 reads {VERSION}. {fix}")
    if not re.match(r"v?3\.", version):
        raise InputError(f"{path}: codebase_version is {version:.40}, but cosmos3 reads {VERSION}. Upgrade cosmos3.")
    if (storage := stored.get("storage_format")) not in (None, "lerobot"):
        raise InputError(f"{path}: storage_format is {storage!r:.40}. Give a copy in Parquet and MP4 files.")


@functools.lru_cache(8)
def _rows_by_episode(path: Path, _version: object, key: str, episode: int | None) -> tuple[pa.Table, np.ndarray]:
    """Sorted by episode, and the episode of each row."""
    table = _read_table(path, list(dict.fromkeys(("episode_index", "frame_index", key))), episode=episode)
    numbers = table["episode_index"].to_numpy()
    if numbers.dtype.kind not in "iuf":
        raise InputError(f"{path}: the column episode_index holds no numbers. {AGAIN}")
    order = np.argsort(numbers, kind="stable")
    return table.take(order), numbers[order]


def _read_table(
    path: Path,
    columns: list[str],
    is_wanted: Callable[[str], object] = lambda name: False,
    episode: int | None = None,
    max_rows: int = MAX_PARQUET_VALUES,
) -> pa.Table:
    """The `columns`, and those of the others that are wanted. A few bytes can stand for very many rows."""
    require_pyarrow(path)
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as stream:
            footer = pq.read_metadata(stream)
        stored = footer.schema.to_arrow_schema().names
        if missing := [name for name in columns if name not in stored]:
            raise InputError(f"{path}: lacks the column {missing[0]}. {AGAIN}")
        if footer.num_rows > max_rows:
            raise InputError(
                f"{path}: has {footer.num_rows:,} rows, over the limit of {max_rows:,}. Split the dataset."
            )
        columns = [*columns, *(name for name in stored if is_wanted(name) and name not in columns)]
        starts = tuple(f"{name}." for name in columns)
        leaves = [index for index, leaf in enumerate(footer.schema) if f"{leaf.path}.".startswith(starts)]
        groups = map(footer.row_group, range(footer.num_row_groups))
        if sum(group.column(leaf).num_values for group in groups for leaf in leaves) > MAX_PARQUET_VALUES:
            raise InputError(f"{path}: is over the limit of {MAX_PARQUET_VALUES:,} values. Write smaller files.")
        if episode is not None:
            return pq.read_table(path, columns=columns, filters=[("episode_index", "=", episode)], partitioning=None)
        texts = [leaf.path for leaf in footer.schema if leaf.path in columns]  # Others than texts ignore this.
        with pq.ParquetFile(pa.OSFile(str(path)), metadata=footer, read_dictionary=texts) as file:
            return file.read(columns, use_threads=False)
    except (OSError, pa.ArrowException) as error:
        reason = getattr(error, "strerror", None) or "it is cut short, a Git LFS pointer, or was never finalized"
        raise InputError(f"{path}: is not readable as Parquet ({reason}). {AGAIN}") from None

"""Writing episodes as a new LeRobot dataset, which appears whole or not at all."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from tqdm import tqdm

from cosmos3.errors import InputError
from cosmos3.media.atomic import atomic_folder, check_writable
from cosmos3.media.lerobot import EPISODES, INFO, STATS, TASKS, VERSION, is_dataset
from cosmos3.media.read import video_frames
from cosmos3.media.write import encode_for_training

DEFAULT_CAMERA = "observation.images.main"
BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
DATA_PATH, VIDEO_PATH = f"data/{FILE}.parquet", f"videos/{{video_key}}/{FILE}.mp4"
FILES_PER_CHUNK = 1000
SECONDS_PER_FILE = 300  # lerobot finds a frame by a float32 time, within 0.1 ms, which fails from about 1,000 s on.
ORIGINS, ORIGINS_VERSION = "meta/cosmos3.json", 1
# lerobot reads the tasks with pandas, and takes the texts from the index.
TASKS_AS_PANDAS = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
        for name, kind, dtype in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ],
}
QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
LEVELS = np.arange(256) / 255


@dataclass(frozen=True)
class NewEpisode:
    source: str  # What errors call it.
    origin: dict[str, Any]  # Its entry in meta/cosmos3.json.
    fps: float
    tasks: list[str]  # For each frame.
    cameras: dict[str, Any]  # The video of each: its location, or its frames as arrays.
    columns: dict[str, np.ndarray]  # [frames, width]
    is_resampled: bool = False  # The videos must be, to `fps`.
    names: dict[str, Any] = field(default_factory=dict)  # Of a column's values.
    robot_type: str | None = None
    labels: dict[str, Any] = field(default_factory=dict)  # Each is a column of meta/episodes, and has one type.
    check: Callable[[], object] = lambda: None  # Raises if its videos are no longer those that the columns describe.

    def frames(self, key: str) -> Iterator[Image.Image]:
        if not isinstance(self.cameras[key], str):
            return map(Image.fromarray, self.cameras[key])
        return video_frames(self.cameras[key], range(len(self.tasks)), self.fps if self.is_resampled else None)

    @property
    def layout(self) -> dict[str, str]:
        """What all of a dataset's episodes must agree on."""
        first = {key: next(video_frames(video, [0])) for key, video in self.cameras.items()}
        layout = {key: f"{frame.width}x{frame.height}" for key, frame in first.items()}
        return layout | {key: f"{rows.shape[1]} x {rows.dtype}" for key, rows in self.columns.items()}


def check_new_dataset(output: Path) -> None:
    outer = next(filter(is_dataset, output.resolve().parents), None)
    if outer is not None:
        raise InputError(f"{output}: lies inside the dataset {outer}, which is never changed. Choose another place.")
    if os.path.lexists(output):
        raise InputError(f"{output}: exists, and a dataset is only ever written new. Choose another name.")
    check_writable(output, overwrite=False)


def write_episodes(episodes: Sequence[NewEpisode], output: Path) -> None:
    """They agree in their layout and rate."""
    with atomic_folder(output) as folder, tqdm(total=len(episodes), unit="episode", disable=None) as bar:
        writer = _Writer(folder, episodes)
        for number, group in enumerate(_files(episodes)):
            chunk_index, file_index = divmod(number, FILES_PER_CHUNK)
            writer.add(group, {"chunk_index": chunk_index, "file_index": file_index})
            bar.update(len(group))
        writer.finish()


class _Writer:
    def __init__(self, folder: Path, episodes: Sequence[NewEpisode]) -> None:
        self.folder, self.episodes = folder, episodes
        self.rate = Fraction(episodes[0].fps).limit_denominator(1001)
        self.fps = self.rate.numerator if self.rate.denominator == 1 else float(self.rate)
        tasks = dict.fromkeys(task for episode in episodes for task in episode.tasks)
        self.tasks = {task: index for index, task in enumerate(tasks)}
        self.starts = np.cumsum([0, *(len(episode.tasks) for episode in episodes)]).tolist()
        self.columns = [self._columns(number) for number in range(len(episodes))]
        self.histograms = {key: np.zeros((3, 256), np.int64) for key in episodes[0].cameras}
        self.sizes: dict[str, tuple[int, int]] = {}
        self.rows: list[dict[str, Any]] = [{} for _ in episodes]  # Of meta/episodes.

    def add(self, group: range, place: dict[str, int]) -> None:
        """Write one Parquet file, and one MP4 for each camera."""
        tables = [pa.table({key: _as_arrow(rows) for key, rows in self.columns[number].items()}) for number in group]
        with pq.ParquetWriter(self._path(DATA_PATH.format(**place)), tables[0].schema) as file:
            for table in tables:  # A row group each, so that an episode can be read alone.
                file.write_table(table)
        for number in group:
            start, stop = self.starts[number : number + 2]
            tasks = list(dict.fromkeys(self.episodes[number].tasks))
            row = {"episode_index": number, "tasks": tasks, "length": stop - start} | _under("data", place)
            row |= {"dataset_from_index": start, "dataset_to_index": stop}
            row |= {f"extra.{label}": value for label, value in self.episodes[number].labels.items()}
            for key in self.histograms:
                begin, end = ((edge - self.starts[group.start]) / self.fps for edge in (start, stop))
                row |= _under(f"videos/{key}", place | {"from_timestamp": begin, "to_timestamp": end})
            for key, rows in self.columns[number].items():
                row |= _under(f"stats/{key}", row_statistics(rows))
            self.rows[number] = row | _under(EPISODES, dict.fromkeys(place, 0))
        for key in self.histograms:
            path = self._path(VIDEO_PATH.format(video_key=key, **place))
            encode_for_training(self._frames(group, key), self.rate, path)

    def finish(self) -> None:
        total = self.starts[-1]
        stats = {key: pixel_statistics(histogram, total) for key, histogram in self.histograms.items()}
        for key in self.columns[0]:
            stats[key] = row_statistics(np.concatenate([columns[key] for columns in self.columns]))
        self._dump(STATS, stats)
        first_file = FILE.format(chunk_index=0, file_index=0)
        pq.write_table(pa.Table.from_pylist(self.rows), self._path(f"{EPISODES}/{first_file}.parquet"))
        tasks = {"task_index": list(self.tasks.values()), "task": list(self.tasks)}
        pq.write_table(pa.table(tasks, metadata={"pandas": json.dumps(TASKS_AS_PANDAS)}), self._path(TASKS))
        origins = [episode.origin for episode in self.episodes]
        self._dump(ORIGINS, {"format_version": ORIGINS_VERSION, "episodes": origins})
        info = {
            "codebase_version": VERSION,
            "robot_type": self.episodes[0].robot_type,
            "total_episodes": len(self.episodes),
            "total_frames": total,
            "total_tasks": len(self.tasks),
            "chunks_size": FILES_PER_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "fps": self.fps,
            "splits": {"train": f"0:{len(self.episodes)}"},
            "data_path": DATA_PATH,
            "video_path": VIDEO_PATH,
            "features": self._features(),
        }
        self._dump(INFO, info)

    def _columns(self, number: int) -> dict[str, np.ndarray]:
        episode = self.episodes[number]
        frames = np.arange(len(episode.tasks))
        tasks = np.array([self.tasks[task] for task in episode.tasks])
        times = (frames / self.fps).astype(np.float32)
        own: list[np.ndarray] = [times, frames, np.full_like(frames, number), self.starts[number] + frames, tasks]
        return episode.columns | {key: values[:, None] for key, values in zip(BOOKKEEPING, own, strict=True)}

    def _frames(self, group: range, key: str) -> Iterator[np.ndarray]:
        """Their statistics are taken on the way."""
        for number in group:
            episode = self.episodes[number]
            histogram = np.zeros((3, 256), np.int64)
            for frame in episode.frames(key):
                if self.sizes.setdefault(key, frame.size) != frame.size:
                    raise InputError(f"{episode.source}: its {key} changes size midway. Save it at one size.")
                histogram += np.reshape(frame.histogram(), (3, 256))
                yield np.asarray(frame)
            episode.check()
            self.rows[number] |= _under(f"stats/{key}", pixel_statistics(histogram, len(episode.tasks)))
            self.histograms[key] += histogram

    def _features(self) -> dict[str, Any]:
        features: dict[str, Any] = {}
        for key, (width, height) in self.sizes.items():
            video = {"height": height, "width": width, "codec": "av1", "pix_fmt": "yuv420p", "is_depth_map": False}
            info = {f"video.{name}": value for name, value in (video | {"fps": self.fps, "channels": 3}).items()}
            features[key] = {"dtype": "video", "shape": [height, width, 3], "names": ["height", "width", "channels"]}
            features[key]["info"] = info | {"has_audio": False}
        for key, rows in self.columns[0].items():
            names = self.episodes[0].names.get(key)
            features[key] = {"dtype": str(rows.dtype), "shape": rows.shape[1:], "names": names}
        return features

    def _path(self, name: str) -> Path:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _dump(self, name: str, value: Any) -> None:
        self._path(name).write_text(json.dumps(value, indent=4) + "\n")


def _files(episodes: Sequence[NewEpisode]) -> Iterable[range]:
    """The episodes that share each file."""
    first, seconds = 0, 0.0
    for stop, episode in enumerate(episodes, 1):
        seconds += len(episode.tasks) / episode.fps
        if seconds >= SECONDS_PER_FILE or stop == len(episodes):
            yield range(first, stop)
            first, seconds = stop, 0.0


def _as_arrow(rows: np.ndarray) -> pa.Array:
    values = pa.array(rows.ravel())
    return values if rows.shape[1] == 1 else pa.FixedSizeListArray.from_arrays(values, rows.shape[1])


def _under(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in values.items()}


def row_statistics(rows: np.ndarray) -> dict[str, Any]:  # [frames, width]
    rows = rows.astype(np.float64)
    found = {"min": rows.min(0), "max": rows.max(0), "mean": rows.mean(0), "std": rows.std(0)}
    found |= dict(zip(QUANTILES, np.quantile(rows, list(QUANTILES.values()), axis=0), strict=True))
    return {name: values.tolist() for name, values in found.items()} | {"count": [len(rows)]}


def pixel_statistics(histogram: np.ndarray, frames: int) -> dict[str, Any]:  # [3, 256] counts of each level
    """For each colour, on a scale of 0 to 1, shaped [3, 1, 1]."""
    shares = histogram / histogram.sum(1, keepdims=True)
    below = histogram.cumsum(1)
    mean = shares @ LEVELS
    found = {"min": LEVELS[(below > 0).argmax(1)], "max": LEVELS[below.argmax(1)], "mean": mean}
    found["std"] = np.sqrt((shares * (LEVELS - mean[:, None]) ** 2).sum(1))
    found |= {name: LEVELS[(below >= share * below[:, -1:]).argmax(1)] for name, share in QUANTILES.items()}
    return {name: values[:, None, None].tolist() for name, values in found.items()} | {"count": [frames]}

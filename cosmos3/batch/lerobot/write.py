"""Writing episodes as a new LeRobot dataset, which appears whole or not at all."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

from cosmos3.batch.lerobot import statistics
from cosmos3.batch.lerobot.collect import BOOKKEEPING, NewEpisode
from cosmos3.errors import InputError
from cosmos3.media.atomic import atomic_folder, check_writable
from cosmos3.media.lerobot import EPISODES, INFO, STATS, TASKS, VERSION, is_dataset
from cosmos3.media.read import video_frames
from cosmos3.media.write import encode_for_training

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


def check_output(output: Path) -> None:
    if outer := next(filter(is_dataset, output.resolve().parents), None):
        raise InputError(f"{output}: lies inside the dataset {outer}, which is never changed. Give -o another place.")
    if os.path.lexists(output):
        raise InputError(f"{output}: exists, and a dataset is only ever written new. Choose another name with -o.")
    check_writable(output, overwrite=False)


def write_dataset(episodes: Sequence[NewEpisode], output: Path) -> None:
    with atomic_folder(output) as folder, tqdm(total=len(episodes), unit="episode", disable=None) as bar:
        writer = _Writer(folder, episodes)
        for number, group in enumerate(_files(episodes)):
            writer.add(group, dict(zip(("chunk_index", "file_index"), divmod(number, FILES_PER_CHUNK), strict=True)))
            bar.update(len(group))
        writer.finish()


class _Writer:
    def __init__(self, folder: Path, episodes: Sequence[NewEpisode]) -> None:
        self.folder, self.episodes = folder, episodes
        self.rate = Fraction(episodes[0].fps).limit_denominator(1001)
        self.fps = self.rate.numerator if self.rate.denominator == 1 else float(self.rate)
        self.tasks = {task: i for i, task in enumerate(dict.fromkeys(t for e in episodes for t in e.tasks))}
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
            for key in self.histograms:
                begin, end = ((edge - self.starts[group.start]) / self.fps for edge in (start, stop))
                row |= _under(f"videos/{key}", place | {"from_timestamp": begin, "to_timestamp": end})
            for key, rows in self.columns[number].items():
                row |= _under(f"stats/{key}", statistics.of_rows(rows))
            self.rows[number] = row | _under(EPISODES, dict.fromkeys(place, 0))
        for key in self.histograms:
            path = self._path(VIDEO_PATH.format(video_key=key, **place))
            encode_for_training(self._frames(group, key), self.rate, path)

    def finish(self) -> None:
        total = self.starts[-1]
        stats = {key: statistics.of_pixels(histogram, total) for key, histogram in self.histograms.items()}
        for key in self.columns[0]:
            stats[key] = statistics.of_rows(np.concatenate([columns[key] for columns in self.columns]))
        self._dump(STATS, stats)
        first_file = FILE.format(chunk_index=0, file_index=0)
        pq.write_table(pa.Table.from_pylist(self.rows), self._path(f"{EPISODES}/{first_file}.parquet"))
        tasks = {"task_index": list(self.tasks.values()), "task": list(self.tasks)}
        pq.write_table(pa.table(tasks, metadata={"pandas": json.dumps(TASKS_AS_PANDAS)}), self._path(TASKS))
        origins = [
            {"sample": e.result.name, "mode": e.mode, "seed": e.result.seed, "commit": e.result.run.get("commit")}
            for e in self.episodes
        ]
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
        frames, tasks = np.arange(len(episode.tasks)), np.array([self.tasks[task] for task in episode.tasks])
        times = (frames / self.fps).astype(np.float32)
        own: list[np.ndarray] = [times, frames, np.full_like(frames, number), self.starts[number] + frames, tasks]
        return episode.columns | {key: values[:, None] for key, values in zip(BOOKKEEPING, own, strict=True)}

    def _frames(self, group: range, key: str) -> Iterator[np.ndarray]:
        """Their statistics are taken on the way."""
        for number in group:
            episode, histogram = self.episodes[number], np.zeros((3, 256), np.int64)
            length, fps = len(episode.tasks), episode.fps if episode.is_resampled else None
            for frame in video_frames(episode.cameras[key], range(length), fps):
                if self.sizes.setdefault(key, frame.size) != frame.size:
                    raise InputError(f"{episode.cameras[key]}: changes its size midway. Save it at one size.")
                histogram += np.reshape(frame.histogram(), (3, 256))
                yield np.asarray(frame)
            self.rows[number] |= _under(f"stats/{key}", statistics.of_pixels(histogram, length))
            self.histograms[key] += histogram

    def _features(self) -> dict[str, Any]:
        features: dict[str, Any] = {}
        for key, (width, height) in self.sizes.items():
            video = {"height": height, "width": width, "codec": "av1", "pix_fmt": "yuv420p", "is_depth_map": False}
            info = {f"video.{name}": value for name, value in (video | {"fps": self.fps, "channels": 3}).items()}
            features[key] = {"dtype": "video", "shape": [height, width, 3], "names": ["height", "width", "channels"]}
            features[key]["info"] = info | {"has_audio": False}
        for key, rows in self.columns[0].items():
            features[key] = {
                "dtype": str(rows.dtype),
                "shape": rows.shape[1:],
                "names": self.episodes[0].names.get(key),
            }
        return features

    def _path(self, name: str) -> Path:
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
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

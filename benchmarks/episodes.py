"""How reading a video window by window grows with its length, and planning episodes with their dataset's size.

python -m benchmarks.episodes
"""

import io
import json
import shutil
import tempfile
import time
from contextlib import redirect_stderr
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cosmos3 import generate_batch
from cosmos3.media.read import video_frames
from cosmos3.media.write import encode_for_training

LENGTHS, WINDOW, SIDE = (401, 4001), 17, 128
EPISODES, PLANNED, FRAMES, FPS, ROUNDS = (100, 5000), 100, 33, 12, 2


def seconds_to_read(path: Path, length: int) -> float:
    start = time.process_time()
    for first in range(0, length - 1, WINDOW - 1):
        list(video_frames(str(path), slice(first, first + WINDOW)))
    return time.process_time() - start


def write_dataset(root: Path, count: int) -> None:
    """The hardest layout: one MP4 and one Parquet file for all, with a row group for each episode as in LeRobot."""
    (root / "meta/episodes/chunk").mkdir(parents=True)
    with av.open(root / "video.mp4", "w") as container:
        stream = container.add_stream(
            "libx264", FPS, {"g": "2", "preset": "ultrafast", "threads": "1"}, width=64, height=64
        )
        frame = av.VideoFrame.from_ndarray(np.zeros((96, 64), np.uint8), "yuv420p")
        for frame.pts in range(count * FRAMES):
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    numbers, frames = np.divmod(np.arange(count * FRAMES), FRAMES)
    rows = {"episode_index": numbers, "frame_index": frames, "task_index": numbers, "timestamp": frames / FPS}
    pq.write_table(pa.table(rows), root / "rows.parquet", row_group_size=FRAMES)
    edges = np.arange(count + 1) * FRAMES / FPS
    episodes: dict[str, Any] = {"episode_index": range(count), "length": [FRAMES] * count}
    episodes |= {"videos/top/from_timestamp": edges[:-1], "videos/top/to_timestamp": edges[1:]}
    pq.write_table(pa.table(episodes), root / "meta/episodes/chunk/file.parquet")
    tasks = {"task_index": range(count), "task": [f"Push ball {number}." for number in range(count)]}
    pq.write_table(pa.table(tasks), root / "meta/tasks.parquet")
    features = {name: {"dtype": str(column.dtype), "shape": [1]} for name, column in rows.items()}
    features["top"] = {"dtype": "video", "shape": [64, 64, 3]}
    info = {"codebase_version": "v3.0", "fps": FPS, "total_episodes": count, "features": features}
    (root / "meta/info.json").write_text(json.dumps(info | {"data_path": "rows.parquet", "video_path": "video.mp4"}))


def seconds_to_plan(dataset: Path, copy: Path) -> float:
    shutil.copytree(dataset, copy)  # So that nothing is cached from the round before.
    asked: dict[str, Any] = {"mode": "inverse_dynamics", "domain_name": "pusht", "episodes": range(PLANNED)}
    start = time.process_time()
    with redirect_stderr(io.StringIO()):
        report = generate_batch(copy, copy.with_suffix(".out"), dry_run=True, enable_safety_checker=False, **asked)
    assert [outcome.status for outcome in report] == ["to make"] * PLANNED
    return time.process_time() - start


def compare_planning() -> None:
    with tempfile.TemporaryDirectory() as folder:
        datasets = [Path(folder) / str(count) for count in EPISODES]
        for dataset, count in zip(datasets, EPISODES, strict=True):
            write_dataset(dataset, count)
        rounds = [[seconds_to_plan(each, Path(f"{each}-{turn}")) for each in datasets] for turn in range(ROUNDS)]
    few, many = np.min(rounds, axis=0)
    print(f"planning {PLANNED} episodes: {few:.2f} s of CPU in a dataset of {EPISODES[0]}, ", end="")
    print(f"and {many:.2f} s in one of {EPISODES[1]}, or {many / few:.2f} times as long")


def compare_reading() -> None:
    scene = np.random.default_rng(0).integers(256, size=(SIDE // 8, SIDE // 8, 3), dtype=np.uint8)
    scene, seconds = scene.repeat(8, 0).repeat(8, 1), []
    with tempfile.TemporaryDirectory() as folder:
        for length in LENGTHS:
            path = Path(folder) / f"{length}.mp4"
            encode_for_training((np.roll(scene, shift, 1) for shift in range(length)), Fraction(30), path)
            seconds.append(seconds_to_read(path, length))
            print(f"{length} frames: {seconds[-1]:.1f} s of CPU")
    print(f"{LENGTHS[1] / LENGTHS[0]:.0f} times the frames take {seconds[1] / seconds[0]:.1f} times as long")


if __name__ == "__main__":
    compare_planning()
    compare_reading()

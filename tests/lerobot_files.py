"""Small datasets in LeRobot's format v3.0, written without our writer. A frame's grey level tells which it is."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from footage import save_video
from PIL import Image

FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
FIRST = FILE.format(chunk_index=0, file_index=0)
TOP, STEP = "observation.images.top", 8


def grey_frames(count, side=32):
    return [np.full((side, side, 3), STEP * index % 256, np.uint8) for index in range(count)]


def numbers_of(frames):
    return [round(float(np.mean(frame)) / STEP) for frame in frames]


def png(frame):
    Image.fromarray(frame).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_dataset(root, lengths=(6, 9, 4), kind="video", cameras=(TOP,), fps=10, options=("-g", 5)):
    """Frame n of the whole dataset has the state n and the action (n, -n) / 10."""

    def path(name):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        return root / name

    starts, index = np.cumsum([0, *lengths]).tolist(), np.arange(sum(lengths))
    numbers, frames = np.repeat(range(len(lengths)), lengths), grey_frames(len(index))
    rows = {"episode_index": numbers, "frame_index": index - np.take(starts, numbers), "task_index": numbers}
    features = {key: {"dtype": "int64", "shape": [1]} for key in rows}
    rows["timestamp"] = np.float32(rows["frame_index"] / fps)
    features["timestamp"] = {"dtype": "float32", "shape": [1]}
    actions = np.float32([index, -index]).T / 10
    rows |= {"action": list(actions), "observation.state": np.float32(index)}
    features["action"] = {"dtype": "float32", "shape": [2], "names": ["x", "y"]}
    features["observation.state"] = {"dtype": "float32", "shape": [1]}
    episodes = {"episode_index": range(len(lengths)), "length": lengths}
    zeros = [0] * len(lengths)
    episodes |= {"data/chunk_index": zeros, "data/file_index": zeros}
    for key in cameras:
        features[key] = {"dtype": kind, "shape": [32, 32, 3]}
        if kind == "image":
            rows[key] = [{"bytes": png(frame), "path": None} for frame in frames]
        else:
            save_video(path(f"videos/{key}/{FIRST}.mp4"), frames, *options, fps=fps)
            episodes |= {f"videos/{key}/chunk_index": zeros, f"videos/{key}/file_index": zeros}
            episodes[f"videos/{key}/from_timestamp"] = [start / fps for start in starts[:-1]]
            episodes[f"videos/{key}/to_timestamp"] = [stop / fps for stop in starts[1:]]
    pq.write_table(pa.table(rows), path(f"data/{FIRST}.parquet"))
    pq.write_table(pa.table(episodes), path(f"meta/episodes/{FIRST}.parquet"))
    tasks = {"task_index": range(len(lengths)), "__index_level_0__": [f"Task {n}." for n in range(len(lengths))]}
    pq.write_table(pa.table(tasks), path("meta/tasks.parquet"))
    stats = {"min": actions.min(0), "max": actions.max(0), "q01": actions[1], "q99": actions[1] + 1}
    path("meta/stats.json").write_text(json.dumps({"action": {k: v.tolist() for k, v in stats.items()}}))
    info = {"codebase_version": "v3.0", "fps": fps, "total_episodes": len(lengths), "features": features}
    info |= {"data_path": f"data/{FILE}.parquet", "video_path": f"videos/{{video_key}}/{FILE}.mp4"}
    path("meta/info.json").write_text(json.dumps(info))
    return root

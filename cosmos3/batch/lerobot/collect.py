"""What each finished sample brings to a new dataset: its frames, its actions, and what stays true of its source."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from cosmos3.batch.index import Index
from cosmos3.batch.planning import input_digest
from cosmos3.batch.results import RECORD, SUMMARY, Result
from cosmos3.batch.samples import for_each
from cosmos3.errors import InputError, warn
from cosmos3.media.fetch import digest
from cosmos3.media.lerobot import ACTION, Episode, open_episode
from cosmos3.media.read import video_frames, video_timing
from cosmos3.pipelines.actions import stored_actions
from cosmos3.request.documents import read_mapping
from cosmos3.request.episodes import is_episode
from cosmos3.request.hints import HINTS

DEFAULT_CAMERA = "observation.images.main"
BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
NUMBERS = ("bool", "float16", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))


@dataclass(frozen=True)
class NewEpisode:
    result: Result
    mode: str
    fps: float
    tasks: list[str]  # For each frame.
    cameras: dict[str, str]  # The video of each.
    is_resampled: bool  # The videos must be, to `fps`.
    columns: dict[str, np.ndarray]  # [frames, width]
    names: dict[str, Any] = field(default_factory=dict)  # Of a column's values.
    robot_type: str | None = None

    @property
    def layout(self) -> dict[str, str]:
        """What all of a dataset's episodes must agree on."""
        first = {key: next(video_frames(video, [0])) for key, video in self.cameras.items()}
        layout = {key: f"{frame.width}x{frame.height}" for key, frame in first.items()}
        return layout | {key: f"{rows.shape[1]} x {rows.dtype}" for key, rows in self.columns.items()}


def collect(folders: Sequence[Path], camera: str | None) -> list[NewEpisode]:
    """The clips that are finished and not rejected. `camera` is the key that they get."""
    episodes = for_each([result for folder in folders for result in _clips(folder)], lambda r: _episode(r, camera))
    layouts = [episode.layout | {"fps": f"{episode.fps:.6g}"} for episode in episodes]
    needed = ("fps", ACTION, next(iter(episodes[0].cameras)))
    common = [key for key in layouts[0] if all(key in layout for layout in layouts)]
    for episode, layout in zip(episodes, layouts, strict=True):
        for key in (*needed, *common):
            if (own := layout.get(key, "missing")) != (first := layouts[0].get(key, "missing")):
                fix = "Give them one name with --camera" if "missing" in (own, first) and key != ACTION else None
                raise InputError(
                    f"{episode.result.path.parent}: its {key} is {own}, but that of {episodes[0].result.path.parent} "
                    f"is {first}, and a dataset's episodes must agree. {fix or 'Write them as separate datasets'}."
                )
    if partial := sorted({key for layout in layouts for key in layout}.difference(common)):
        warn(f"{', '.join(partial)}: left out, as only some of the episodes have it.")
    return [
        replace(episode, cameras=_only(episode.cameras, common), columns=_only(episode.columns, common))
        for episode in episodes
    ]


def _only(features: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: features[key] for key in keys if key in features}


def _clips(folder: Path) -> list[Result]:
    index = Index(folder)
    kept = index.kept()
    if rejected := len(index.results.all()) - len(kept):
        warn(f"{folder}: {rejected} rejected sample(s) are left out.")
    if not (clips := [result for result in kept if result.kind == "video"]):
        raise InputError(f"{folder}: holds no finished clip. Name a folder that `cosmos3 generate -o` wrote to.")
    if len(clips) < len(kept):
        warn(f"{folder}: {len(kept) - len(clips)} sample(s) that are not videos are left out.")
    return clips


def _episode(result: Result, camera: str | None) -> NewEpisode:
    record = read_mapping(result.path.with_name(RECORD))
    mode = "transfer" if any(record.get(hint) for hint in HINTS) else record["mode"]
    if record.get("show_input") or record.get("show_control_condition"):
        raise InputError(f"{result.path}: has other panels beside the clip. Make it without show_input and its like.")
    given = record.get("vision_path") or ""
    source = open_episode(given) if is_episode(given) else None
    # A labelled sample's own clip has been shrunk and through the VAE, so the dataset gets the real frames.
    video = _unchanged(result, record, "vision_path") if mode == "inverse_dynamics" else str(result.path)
    if mode != "inverse_dynamics" and digest(result.path) != result.sha256:
        raise InputError(f"{result.path}: is not the file that its record describes. Generate it again.")
    is_resampled = mode == "inverse_dynamics" and record["resample_video"]
    timing, actions = video_timing(video, record["fps"] if is_resampled else None), _actions(result, record, mode)
    # No action is known for the last frame, and none is made up.
    length = len(timing.shown) if actions is None else min(len(actions), max(len(timing.shown) - 1, 1))
    episode = NewEpisode(
        result,
        mode,
        timing.fps,
        [record["extra"].get("prompt_before_upsampling", result.prompt)] * length,
        {camera or (source.camera if source else DEFAULT_CAMERA): video},
        is_resampled,
        {} if actions is None else {ACTION: actions[:length]},
        robot_type=(source and source.dataset.info.robot_type) or record.get("domain_name"),
    )
    if source is None or not _moves_as(source, record, mode):
        return episode
    _unchanged(result, record, "vision_path")
    rate = record["fps"] if record["resample_video"] and mode != "forward_dynamics" else None
    shown = video_timing(given, rate).shown[:length]
    return _with_source(episode, source, shown) if len(shown) == length else episode


def _actions(result: Result, record: dict[str, Any], mode: str) -> np.ndarray | None:
    if mode == "forward_dynamics":
        rows = record["actions"] or stored_actions(_unchanged(result, record, "action_path"))
    elif mode in ("inverse_dynamics", "policy"):
        rows = read_mapping(result.path.with_name(SUMMARY))["outputs"][0]["content"]["action"]
    else:
        return None
    return np.array(rows, np.float32)


def _moves_as(source: Episode, record: dict[str, Any], mode: str) -> bool:
    """Whether the clip shows the source's own motion, so that its rows describe the clip too."""
    if mode == "forward_dynamics" and is_episode(path := record["action_path"] or ""):
        return (followed := open_episode(path)).dataset.root == source.dataset.root and followed.number == source.number
    # Edges and blur that are computed from the episode follow it. A control video of the user's may show anything.
    return mode == "inverse_dynamics" or any(record.get(hint) and not record[hint]["control_path"] for hint in HINTS)


def _with_source(episode: NewEpisode, source: Episode, shown: list[int]) -> NewEpisode:
    """`shown` is the source's row for each frame."""
    dataset, cameras, columns, names, left_out = source.dataset, dict(episode.cameras), dict(episode.columns), {}, []
    for key, feature in dataset.info.features.items():
        if key in (source.camera, *BOOKKEEPING):
            continue
        if key in columns:
            names[key] = feature.names if feature.shape == columns[key].shape[1:] else None
        elif feature.is_camera and episode.mode == "inverse_dynamics" and key not in cameras:
            cameras[key] = str(replace(source, chosen_camera=key))
        # An action leads to the source's next frame, so it is wrong at another rate.
        elif feature.dtype in NUMBERS and len(feature.shape) == 1 and (key != ACTION or shown[-1] == len(shown) - 1):
            columns[key], names[key] = source.numbers(key)[shown], feature.names
        else:
            left_out.append(key)
    if left_out:
        warn(f"{dataset.root}: the new dataset does not get its {', '.join(left_out)}.")
    tasks = source.tasks()
    return replace(episode, tasks=[tasks[row] for row in shown], cameras=cameras, columns=columns, names=names)


def _unchanged(result: Result, record: dict[str, Any], name: str) -> str:
    if input_digest(name, path := record[name]) != result.run["input_sha256"].get(name):
        raise InputError(f"{result.path.parent}: its {name} {path} has changed since. Run `cosmos3 generate` again.")
    return path

"""`cosmos3 lerobot` writes finished samples as the episodes of a new dataset. Their mode decides what each holds.

| Sample | Frames | `action` | Kept from a source episode |
|---|---|---|---|
| Inverse dynamics | the input's, at full size | model-labelled | the task, numeric features and other colour cameras |
| Forward dynamics | generated | as given | the task and numeric features |
| Transfer by the episode's edges or blur | generated | the source's | the task and numeric features |
| Policy | generated | predicted | nothing, as the motion is new |
| Any other | generated | none | nothing |

- Row i holds frame i and the action that leads from it to the next. No action is known for a clip's last frame, so the
  three action modes leave that frame out, and with it a source's last `next.done` or `next.reward`.
- The episodes must agree in size, rate and the width of their actions. A feature that cannot be carried over, such as
  depth, is named in a warning. Sound is left out.
- The clips keep their source's camera key, or get `observation.images.main`, unless `--camera` gives another.
- Frames are encoded again, as AV1 with a keyframe at every other frame, and `meta/stats.json` is computed anew.
- `meta/cosmos3.json`, at version 1, gives each episode's sample, mode, seed, checkpoint and labels. Each label is also
  a column of `meta/episodes`, such as `extra.weather`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cosmos3.batch.destinations import actions_of, unchanged_input
from cosmos3.batch.index import FinishedSample, Index, typed_rows
from cosmos3.batch.samples import for_each
from cosmos3.errors import InputError, warn
from cosmos3.media.lerobot import ACTION, Episode, open_episode
from cosmos3.media.lerobot_writer import BOOKKEEPING, DEFAULT_CAMERA, NewEpisode, check_new_dataset, write_episodes
from cosmos3.media.read import is_8_bit_colour, video_timing
from cosmos3.request.locations import is_episode
from cosmos3.request.schema import HINTS

NUMBERS = ("bool", "float16", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))


def write_dataset(folders: Sequence[Path], output: Path, camera: str | None) -> list[NewEpisode]:
    """An episode for each clip that is finished and not rejected. `camera` is the key that the clips get."""
    check_new_dataset(output)
    distinct = {folder.resolve(): folder for folder in folders}.values()
    clips = [clip for folder in distinct for clip in Index(folder).kept_videos()]
    episodes = _with_common_features(for_each(clips, lambda clip: _episode(clip, camera)))
    labels, _ = typed_rows([clip.labels for clip in clips])
    episodes = [replace(episode, labels=row) for episode, row in zip(episodes, labels, strict=True)]
    write_episodes(episodes, output)
    return episodes


def _with_common_features(episodes: list[NewEpisode]) -> list[NewEpisode]:
    layouts = [episode.layout | {"fps": f"{episode.fps:.6g}"} for episode in episodes]
    needed = ("fps", ACTION, next(iter(episodes[0].cameras)))
    common = [key for key in layouts[0] if all(key in layout for layout in layouts)]
    for episode, layout in zip(episodes, layouts, strict=True):
        for key in (*needed, *common):
            own, first = layout.get(key, "missing"), layouts[0].get(key, "missing")
            if own != first:
                fix = "Give them one name with --camera" if "missing" in (own, first) and key != ACTION else None
                raise InputError(
                    f"{episode.source}: its {key} is {own}, but that of {episodes[0].source} "
                    f"is {first}, and a dataset's episodes must agree. {fix or 'Write them as separate datasets'}."
                )
    if uncommon := sorted({key for layout in layouts for key in layout}.difference(common)):
        warn(f"{', '.join(uncommon)}: left out, as only some of the episodes have it.")
    return [
        replace(episode, cameras=_only(episode.cameras, common), columns=_only(episode.columns, common))
        for episode in episodes
    ]


def _only(features: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: features[key] for key in keys if key in features}


def _episode(result: FinishedSample, camera: str | None) -> NewEpisode:
    record = result.summary()["args"]
    mode = "transfer" if any(record.get(hint) for hint in HINTS) else record["mode"]
    if record.get("show_input") or record.get("show_control_condition"):
        raise InputError(f"{result.path}: has other panels beside the clip. Make it without show_input and its like.")
    given = record.get("vision_path") or ""
    source = open_episode(given) if is_episode(given) else None
    checked_video: Callable[[], str] = result.checked_path
    if mode == "inverse_dynamics":  # Its own clip has been shrunk and through the VAE, so the real frames are taken.
        checked_video = partial(unchanged_input, result, "vision_path", given)
    video = checked_video()
    is_resampled = mode == "inverse_dynamics" and record["resample_video"]
    timing = video_timing(video, record["fps"] if is_resampled else None)
    actions = actions_of(result)
    # No action is known for the last frame, and none is made up.
    length = len(timing.shown) if actions is None else min(len(actions), max(len(timing.shown) - 1, 1))
    origin = {"sample": result.name, "mode": mode, "seed": result.seed, "commit": result.run.get("commit")}
    episode = NewEpisode(
        str(result.path.parent),
        origin | ({"extra": result.labels} if result.labels else {}),
        timing.fps,
        [result.own_prompt] * length,
        {camera or (source.camera if source else DEFAULT_CAMERA): video},
        {} if actions is None else {ACTION: actions[:length]},
        is_resampled=is_resampled,
        robot_type=(source and source.dataset.info.robot_type) or record.get("domain_name"),
        check=checked_video,
    )
    if source is None or not _moves_as(source, record, mode):
        return episode
    unchanged_input(result, "vision_path", given)
    rate = record["fps"] if record["resample_video"] and mode != "forward_dynamics" else None
    shown = video_timing(given, rate).shown[:length]
    return _with_source(episode, source, shown) if len(shown) == length else episode


def _moves_as(source: Episode, record: dict[str, Any], mode: str) -> bool:
    """Whether the clip shows the source's own motion, so that its rows describe the clip too."""
    if mode == "forward_dynamics" and is_episode(record["action_path"] or ""):
        followed = open_episode(record["action_path"])
        return followed.dataset.root == source.dataset.root and followed.number == source.number
    # Edges and blur that are computed from the episode follow it. A control video of the user's may show anything.
    return mode == "inverse_dynamics" or any(record.get(hint) and not record[hint]["control_path"] for hint in HINTS)


def _with_source(episode: NewEpisode, source: Episode, shown: list[int]) -> NewEpisode:
    """`shown` is the source's row for each frame."""
    dataset = source.dataset
    cameras, columns = dict(episode.cameras), dict(episode.columns)
    names, left_out = {}, []
    if str(source) in cameras.values() and not _is_colour(source, source.camera):
        warn(f"{dataset.root}: {source.camera} is written as 8-bit colour. If it holds depths, label another camera.")
    for key, feature in dataset.info.features.items():
        if key in (source.camera, *BOOKKEEPING):
            continue
        if key in columns:
            names[key] = feature.names if feature.shape == columns[key].shape[1:] else None
        elif episode.origin["mode"] == "inverse_dynamics" and key not in cameras and _is_colour(source, key):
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


def _is_colour(source: Episode, key: str) -> bool:
    """Depths would not survive being encoded as colours, and not every dataset marks them."""
    feature = source.dataset.info.features[key]
    if not feature.is_camera or "depth" in key.lower() or len(feature.shape) != 3 or 1 in feature.shape:
        return False
    return is_8_bit_colour(str(replace(source, chosen_camera=key)))

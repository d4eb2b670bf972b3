"""A sample for each episode of a dataset. It names the episode by its path, so it runs and replays as any other."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from cosmos3.batch.samples import Overrides
from cosmos3.errors import InputError
from cosmos3.media.lerobot import ACTION, STATS, Dataset, Episode, open_dataset
from cosmos3.request.embodiments import EMBODIMENTS, named_domain
from cosmos3.request.episodes import episode_path, is_episode
from cosmos3.request.files import Sample
from cosmos3.request.hints import HINTS
from cosmos3.request.reasoning import REASONER
from cosmos3.request.schema import ACTION_MODES
from cosmos3.request.sources import parse_source, stack
from cosmos3.request.types import MAX_FRAMES

STARTS_FROM_A_FRAME = ("image2video", "audio_image2video", "forward_dynamics", "policy")


def episode_readers(
    root: Path, overrides: Overrides, camera: str | None, chosen: Sequence[range] | None
) -> list[Callable[[], Sample]]:
    """A function for each episode, so that a damaged one does not hide the next."""
    dataset, asked = open_dataset(root), stack([overrides.config, overrides.flags], "the flags").fields
    if not asked.keys() & {"mode", REASONER, *HINTS}:
        raise InputError(
            f"{root}: say what to make of its episodes. Add --set mode=inverse_dynamics to label them, or a mode that "
            "generates, such as forward_dynamics, policy or image2video."
        )
    if asked.get("mode") == "forward_dynamics" and ACTION not in dataset.info.features:
        raise InputError(f"{root}: has no {ACTION} for forward_dynamics to follow. Label it by inverse_dynamics first.")
    key = dataset.camera(camera, "--camera")
    numbers = sorted(dataset.episodes)
    if chosen is not None:
        numbers = sorted({Episode(dataset, number).number for part in chosen for number in part})
    shared = {name: value for name, value in _shared_fields(dataset, asked).items() if name not in asked}
    return [partial(_sample, Episode(dataset, number, key), asked.get("mode"), shared) for number in numbers]


def refuse_output_inside(output: Path, inputs: Iterable[str | Path]) -> None:
    for root in {episode_path(path).root for path in map(str, inputs) if is_episode(path)}:
        if output.resolve().is_relative_to(root.resolve()):
            raise InputError(
                f"{output}: lies inside the dataset {root}, which is never changed. Give -o another place."
            )


def _shared_fields(dataset: Dataset, asked: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if (mode := asked.get("mode")) in STARTS_FROM_A_FRAME:  # The other modes play the video, and take its rate.
        fields["fps"] = dataset.info.fps
    if mode == "forward_dynamics" and not asked.keys() & {"num_chunks", "num_frames"}:
        fields["max_frames"] = MAX_FRAMES  # It follows all the rows.
    known = EMBODIMENTS.get(named_domain(asked) or "")
    in_joints = known is not None and known.joint_width is not None and asked.get("raw_action_dim") == known.joint_width
    is_normalised = known is not None and known.scaling == "quantile" and not in_joints
    has_statistics = ACTION in dataset.info.features
    if mode in ACTION_MODES and ("action_normalization" in asked or (is_normalised and has_statistics)):
        fields["action_stats_path"] = dataset.root / STATS
    return fields


def _sample(episode: Episode, mode: str | None, shared: dict[str, Any]) -> Sample:
    root = episode.dataset.root
    fields = shared | {"prompt": " ".join(dict.fromkeys(episode.tasks())), "vision_path": str(episode)}
    if mode == "forward_dynamics":
        fields["action_path"] = str(Episode(episode.dataset, episode.number))
    name = f"{root.resolve().name}_{episode.number:06d}"
    return Sample(parse_source(fields, f"{root}, episode {episode.number}"), name)

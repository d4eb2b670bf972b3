"""What a rollout has stepped, kept as episodes and written as a LeRobot dataset."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from cosmos3.errors import InputError
from cosmos3.media.lerobot import ACTION, require_pyarrow


@dataclass(frozen=True, eq=False, repr=False)
class RecordedEpisode:
    """Action i, under prompt i, leads from frame i to frame i + 1, and earns reward i. Forks share their past."""

    frames: tuple[np.ndarray, ...] | str  # Or the video that holds them.
    fps: float
    origin: dict[str, Any]  # What made it, for meta/cosmos3.json.
    robot_type: str | None
    actions: tuple[np.ndarray, ...] = ()
    prompts: tuple[str, ...] = ()
    rewards: tuple[float, ...] = ()
    is_success: bool = False

    def __deepcopy__(self, _: object) -> Self:
        return self

    def extended(self, actions: np.ndarray, frames: np.ndarray, prompt: str) -> Self:
        return replace(
            self,
            frames=(*self.frames, *frames.copy()),
            actions=(*self.actions, *actions.copy()),
            prompts=self.prompts + (prompt,) * len(actions),
            rewards=self.rewards + (0.0,) * len(actions),
        )

    def judged(self, reward: float, is_success: bool) -> Self:
        """The verdict on its last frame."""
        return replace(self, rewards=(*self.rewards[:-1], reward), is_success=is_success)

    def columns(self) -> dict[str, np.ndarray]:  # [frames, width]
        """The final frame has a row too, which repeats the last action, as LeRobot's evaluator pads it."""
        is_done = np.arange(len(self.actions) + 1)[:, None] >= len(self.actions) - 1
        return {
            ACTION: np.array([*self.actions, self.actions[-1]], np.float32),
            "next.reward": np.array([*self.rewards, 0], np.float32)[:, None],
            "next.success": is_done & self.is_success,
            "next.done": is_done,
        }


def check_dataset_folder(folder: Path) -> None:
    require_pyarrow(folder)
    from cosmos3.media.lerobot_writer import check_new_dataset

    check_new_dataset(folder)


def save_episodes(episodes: Iterable[RecordedEpisode], folder: str | os.PathLike[str]) -> Path:
    """Write the `episodes` of a rollout or an environment as a new LeRobot dataset. It needs the extra `lerobot`.

    Each frame has a row, with `observation.images.main`, `action`, `next.reward`, `next.success` and `next.done`. A
    step's reward stands in the last row of its chunk, and a plain rollout has no rewards or success. The final frame's
    row repeats the last action, with a reward of 0.
    """
    folder = Path(folder)
    check_dataset_folder(folder)
    from cosmos3.media.lerobot_writer import DEFAULT_CAMERA, NewEpisode, write_episodes

    new = [
        NewEpisode(
            source=f"episode {number}",
            origin=episode.origin,
            fps=episode.fps,
            tasks=[*episode.prompts, episode.prompts[-1]],
            cameras={DEFAULT_CAMERA: episode.frames},
            columns=episode.columns(),
            robot_type=episode.robot_type,
        )
        for number, episode in enumerate(episodes)
    ]
    if not new:
        raise InputError(f"{folder}: there is no episode to write. Pass keep_episodes=True, and step first.")
    kinds = {f"rows of {episode.columns[ACTION].shape[1]} at {episode.fps:g} fps" for episode in new}
    if len(kinds) > 1:
        raise InputError(f"{folder}: the episodes have {' and '.join(sorted(kinds))}. Write a dataset for each kind.")
    write_episodes(new, folder)
    return folder

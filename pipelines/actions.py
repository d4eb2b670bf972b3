"""Rows of actions: checking them, and converting between a robot's units and the model's."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cosmos3.errors import InputError, warn
from cosmos3.media.fetch import local_file
from cosmos3.media.lerobot import ACTION, open_episode
from cosmos3.request.documents import as_mapping, parse_json, read_text
from cosmos3.request.episodes import is_episode
from cosmos3.request.schema import Request

STATISTICS = {
    "quantile": ("q01", "q99"),
    "quantile_rot": ("q01", "q99"),
    "minmax": ("min", "max"),
    "meanstd": ("mean", "std"),
}
LARGEST_NORMALISED = 10.0  # Scaled values pass 1 only in the outer 2% of the training data.
NO_SPREAD = 1e-8  # NVIDIA's framework divides by no less.
ROTATION_TOLERANCE = 1e-3


@dataclass(frozen=True)
class ActionScale:
    centre: Tensor  # [width]
    spread: Tensor  # Zero for a column that was constant in training, where the model saw only zeros.

    def normalise(self, raw: Tensor) -> Tensor:
        return torch.where(self.spread > 0, (raw - self.centre) / self.spread, 0)

    def to_raw(self, normalised: Tensor) -> Tensor:
        return normalised * self.spread + self.centre


def read_actions(request: Request, in_memory: Tensor | None, widest: int) -> Tensor:
    """The `[rows, width]` actions that forward dynamics follows, in the units they were given in."""
    source, rows = stored_rows(request, in_memory)
    if request.num_video_frames_per_chunk is None:
        actions = checked_rows(rows, request, source, request.action_chunk_size, widest)
    else:
        actions = _rows_of_long_clip(rows, request, source, widest)
    warn_if_raw(actions, request, source)
    return actions


def _rows_of_long_clip(rows: Any, request: Request, source: str, widest: int) -> Tensor:
    count, has = request.num_frames - 1, len(rows) if isinstance(rows, list | tuple) else None
    if has is not None and has < (1 if request.max_frames else count):
        fix = "Add rows, or set max_frames in place of num_chunks to follow all that there are."
        raise InputError(f"{source}: has {has} rows, but the clip needs {count}. {fix}")
    if has is not None and has > count:
        warn(f"{source}: only the first {count} of its {has} rows are followed.")
    return checked_rows(rows, request, source, None, widest)[:count]


def warn_if_raw(actions: Tensor, request: Request, source: str) -> None:
    if request.action_stats_path is None and len(actions) and (sign := _sign_of_raw_values(actions, request)):
        warn(
            f"{source}: the values look raw ({sign}), but the model takes normalised ones for "
            f"{request.domain_name!r}. Set action_stats_path to convert them."
        )


def stored_actions(location: str) -> Any:
    """Unchecked, from a JSON file or an episode."""
    if is_episode(location):
        return open_episode(location).numbers(ACTION).tolist()
    return parse_json(read_text(local_file(location)), location)


def stored_rows(request: Request, in_memory: Tensor | None) -> tuple[str, Any]:
    """How errors name the request's actions, and what it holds there, unchecked."""
    if (path := request.action_path) is not None:
        return path, stored_actions(path)
    if (rows := request.actions if in_memory is None else in_memory.tolist()) is None:
        raise InputError(f"{request.name}: forward_dynamics needs actions. Set action_path or actions.")
    return f"{request.name}: actions", rows


def checked_rows(rows: Any, request: Request, source: str, count: int | None, widest: int) -> Tensor:
    embodiment = request.embodiment
    in_joints = embodiment.joint_width is not None and request.raw_action_dim == embodiment.joint_width
    layout = "the joint positions, then the gripper" if in_joints else embodiment.layout
    fix = f"Write {f'{count} ' if count else ''}rows, each of {layout}."
    if not isinstance(rows, list | tuple) or not all(isinstance(row, list | tuple) for row in rows):
        raise InputError(f"{source}: is not an array of rows. {fix}")
    if count is not None and len(rows) != count:
        more = " For a long clip that follows them all, set max_frames." if len(rows) > count else ""
        raise InputError(f"{source}: has {len(rows)} rows, but action_chunk_size is {count}. {fix}{more}")
    width = request.raw_action_dim or min(max(len(rows[0]), 1), widest)
    for index, row in enumerate(rows):
        if len(row) != width:
            raise InputError(f"{source}: row {index} has {len(row)} values, but must have {width}. {fix}")
        if not are_numbers(row):
            raise InputError(f"{source}: row {index} holds something other than finite numbers. {fix}")
    actions = torch.tensor(rows, dtype=torch.float32).view(-1, width)
    if request.action_stats_path is not None:
        _compare_with_statistics(actions, request, source)
    return actions


def _compare_with_statistics(raw: Tensor, request: Request, source: str) -> None:
    scale = read_scale(request.model_copy(update={"raw_action_dim": raw.shape[1]}))
    fix = f"Check the units, and that {request.action_stats_path} describes this robot."
    moved = (scale.spread == 0) & ~torch.isclose(raw, scale.centre, atol=1e-6)
    if columns := moved.any(0).nonzero().flatten().tolist():
        warn(f"{source}: the statistics give column(s) {columns} no spread, so the values there are ignored. {fix}")
    sizes = scale.normalise(raw).abs()
    if columns := (sizes > LARGEST_NORMALISED).any(0).nonzero().flatten().tolist():
        warn(f"{source}: column(s) {columns} normalise to as much as {sizes.max():.3g}, where 1 is usual. {fix}")


def read_scale(request: Request) -> ActionScale:
    """A list per statistic: at the top, in a block of NVIDIA's framework, or under `action` as in LeRobot."""
    path, method, width = request.action_stats_path, request.action_normalization, request.raw_action_dim
    assert path and method and width
    stored = as_mapping(parse_json(read_text(local_file(path)), path), path)
    block = "global_raw" if method == "quantile_rot" else "global"
    stored = as_mapping(stored.get(block, stored.get(ACTION, stored)), path)
    lengths = (width, 2 * width) if request.domain_name == "umi" else (width,)  # Its file describes two arms.
    for name in STATISTICS[method]:
        if not (isinstance(values := stored.get(name), list) and len(values) in lengths and are_numbers(values)):
            raise InputError(
                f"{path}: {method} needs {name!r}, a list of {width} numbers. Give the statistics of "
                f"{request.domain_name!r}, or change action_normalization."
            )
    first, second = (torch.tensor(stored[name][:width], dtype=torch.float32) for name in STATISTICS[method])
    centre, spread = (first, second) if method == "meanstd" else ((first + second) / 2, (second - first) / 2)
    if (spread < 0).any():
        raise InputError(f"{path}: column {int(spread.argmin())} has a negative spread. Compute the statistics again.")
    return ActionScale(centre, spread * (spread > NO_SPREAD))


def are_numbers(values: list[Any] | tuple[Any, ...]) -> bool:
    """That float32 can hold."""
    return all(type(value) in (int, float) and abs(value) < 1e38 for value in values)


def _sign_of_raw_values(actions: Tensor, request: Request) -> str | None:
    embodiment = request.embodiment
    if embodiment.scaling == "raw":
        return None
    if (largest := float(actions.abs().max())) > LARGEST_NORMALISED:
        return f"one is {largest:g}"
    if embodiment.scaling == "quantile" and actions.shape[1] >= 9:
        # Scaling each column on its own leaves the first pose's rotation no longer a rotation.
        axes = actions[:, 3:9].view(-1, 2, 3)
        if (axes @ axes.mT - torch.eye(2)).abs().max() < ROTATION_TOLERANCE:
            return "every row holds an exact rotation"
    return None

"""What a robot gives the model: rows of actions in its own units, and a picture to fit on a canvas."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cosmos3.errors import InputError, warn
from cosmos3.media.lerobot import ACTION, open_episode
from cosmos3.pipelines.inputs import ActionScale
from cosmos3.request.documents import as_mapping, parse_json, read_text
from cosmos3.request.locations import is_episode, local_file
from cosmos3.request.pending import PendingRequest
from cosmos3.request.schema import ActionPart, Request
from cosmos3.request.sizes import nearest_canvas

STATISTICS = {
    "quantile": ("q01", "q99"),
    "quantile_rot": ("q01", "q99"),
    "minmax": ("min", "max"),
    "meanstd": ("mean", "std"),
}
LARGEST_NORMALISED = 10.0  # Scaled values pass 1 only in the outer 2% of the training data.
NO_SPREAD = 1e-8  # NVIDIA's framework divides by no less.
ROTATION_TOLERANCE = 1e-3


def stored_actions(location: str) -> Any:
    """Unchecked, from a JSON file or an episode."""
    if is_episode(location):
        return open_episode(location).numbers(ACTION).tolist()
    return parse_json(read_text(local_file(location)), location)


def given_rows(action: ActionPart, in_memory: Tensor | None) -> tuple[str, Any]:
    """How errors name the request's actions, and what it holds there, unchecked."""
    if action.action_path is not None:
        return action.action_path, stored_actions(action.action_path)
    rows = action.actions if in_memory is None else in_memory.tolist()
    if rows is None:
        raise InputError(f"{action.name}: forward_dynamics needs actions. Set action_path or actions.")
    return f"{action.name}: actions", rows


def as_rows(rows: Any, width: int | None, widest: int, source: str, fix: str) -> Tensor:
    """Without a `width`, the first row's counts."""
    if not isinstance(rows, list | tuple) or not all(isinstance(row, list | tuple) for row in rows):
        raise InputError(f"{source}: is not an array of rows. {fix}")
    width = width or min(max(len(rows[0]) if rows else 0, 1), widest)
    for index, row in enumerate(rows):
        if len(row) != width:
            raise InputError(f"{source}: row {index} has {len(row)} values, but must have {width}. {fix}")
        if not _are_numbers(row):
            raise InputError(f"{source}: row {index} holds something other than finite numbers. {fix}")
    return torch.tensor(rows, dtype=torch.float32).view(-1, width)


def checked_rows(rows: Any, action: ActionPart, source: str, widest: int, count: int | None = None) -> Tensor:
    """In the layout of the request's embodiment, and if it has statistics, in their units."""
    embodiment = action.embodiment
    in_joints = embodiment.joint_width is not None and action.raw_action_dim == embodiment.joint_width
    layout = "the joint positions, then the gripper" if in_joints else embodiment.layout
    fix = f"Write {f'{count} ' if count else ''}rows, each of {layout}."
    actions = as_rows(rows, action.raw_action_dim, widest, source, fix)
    if count not in (None, len(actions)):
        more = " For a long clip that follows them all, set max_frames." if len(actions) > count else ""
        raise InputError(f"{source}: has {len(actions)} rows, but action_chunk_size is {count}. {fix}{more}")
    if action.action_stats_path is not None:
        _compare_with_statistics(actions, action, source)
    return actions


def warn_if_raw(actions: Tensor, action: ActionPart, source: str) -> None:
    scaling = action.embodiment.scaling
    if action.action_stats_path is not None or scaling == "raw" or not len(actions):
        return
    largest = float(actions.abs().max())
    if largest > LARGEST_NORMALISED:
        sign = f"one is {largest:g}"
    elif scaling == "quantile" and actions.shape[1] >= 9 and _are_rotations(actions[:, 3:9].view(-1, 2, 3)):
        sign = "every row holds an exact rotation"  # Scaling each column on its own would have left none.
    else:
        return
    warn(
        f"{source}: the values look raw ({sign}), but the model takes normalised ones for {action.domain_name!r}. "
        "Set action_stats_path to convert them."
    )


def read_scale(action: ActionPart, width: int | None = None) -> ActionScale:
    """Many embodiments were trained on normalised actions, with each column's 1st to 99th percentile mapped to -1 to 1.

    To give and get raw values, set `action_stats_path` to a `normalizer_stats` file of NVIDIA's framework, a LeRobot
    dataset's `meta/stats.json`, or your own file, such as `{"q01": [-2, -2], "q99": [2, 2]}`.

    | `action_normalization` | Keys, which may lie in a `global` or `action` block |
    |---|---|
    | `quantile` | `q01` and `q99` |
    | `quantile_rot` | `q01` and `q99`, from the `global_raw` block if there is one |
    | `minmax` | `min` and `max` |
    | `meanstd` | `mean` and `std` |

    A column without spread reaches the model as 0, and is predicted as its constant. Without statistics, rows get a
    warning if they look raw, because a value passes 10 or they hold exact rotations. Other raw rows go unnoticed.
    """
    path, method = action.action_stats_path, action.action_normalization
    width = width or action.raw_action_dim
    assert path and method and width
    stored = as_mapping(parse_json(read_text(local_file(path)), path), path)
    block = "global_raw" if method == "quantile_rot" else "global"
    stored = as_mapping(stored.get(block, stored.get(ACTION, stored)), path)
    lengths = (width, 2 * width) if action.domain_name == "umi" else (width,)  # Its file describes two arms.
    for name in STATISTICS[method]:
        values = stored.get(name)
        if not (isinstance(values, list) and len(values) in lengths and _are_numbers(values)):
            raise InputError(
                f"{path}: {method} needs {name!r}, a list of {width} numbers. Give the statistics of "
                f"{action.domain_name!r}, or change action_normalization."
            )
    first, second = (torch.tensor(stored[name][:width], dtype=torch.float32) for name in STATISTICS[method])
    centre, spread = (first, second) if method == "meanstd" else ((first + second) / 2, (second - first) / 2)
    if (spread < 0).any():
        raise InputError(f"{path}: column {int(spread.argmin())} has a negative spread. Compute the statistics again.")
    return ActionScale(centre, spread * (spread > NO_SPREAD))


def _compare_with_statistics(raw: Tensor, action: ActionPart, source: str) -> None:
    scale = read_scale(action, raw.shape[1])
    fix = f"Check the units, and that {action.action_stats_path} describes this robot."
    moved = (scale.spread == 0) & ~torch.isclose(raw, scale.centre, atol=1e-6)
    if columns := moved.any(0).nonzero().flatten().tolist():
        warn(f"{source}: the statistics give column(s) {columns} no spread, so the values there are ignored. {fix}")
    sizes = scale.normalise(raw).abs()
    if columns := (sizes > LARGEST_NORMALISED).any(0).nonzero().flatten().tolist():
        warn(f"{source}: column(s) {columns} normalise to as much as {sizes.max():.3g}, where 1 is usual. {fix}")


def _are_numbers(values: list[Any] | tuple[Any, ...]) -> bool:
    """That float32 can hold."""
    return all(type(value) in (int, float) and abs(value) < 1e38 for value in values)


def _are_rotations(axes: Tensor) -> bool:
    return bool((axes @ axes.mT - torch.eye(2)).abs().max() < ROTATION_TOLERANCE)


class Canvas(NamedTuple):
    """Unless a size is set, a picture is never scaled up: it shrinks to a trained size, and is padded.

    Each is (height, width) in pixels.
    """

    source: tuple[int, int]  # The picture. diffusers first resizes it to whole latents; the framework does not.
    size: tuple[int, int]
    content: tuple[int, int]  # The part of the canvas that the picture covers.
    output: tuple[int, int]  # The whole latents within the content.

    def padded(self, content: Tensor) -> Tensor:
        below, right = (side - used for side, used in zip(self.size, self.content, strict=True))
        can_reflect = below < self.content[0] and right < self.content[1]
        return F.pad(content, (0, right, 0, below), "reflect" if can_reflect else "replicate")


def fit_canvas(request: Request, picture: tuple[int, int], pixels_per_latent: int, as_it_is: bool = False) -> Canvas:
    """`as_it_is`: whatever `video_fit` says, the picture is not resized first, and no portrait canvas is added."""

    def whole_latents(height: int, width: int) -> tuple[int, int]:
        unit = pixels_per_latent
        return max(height // unit, 1) * unit, max(width // unit, 1) * unit

    if request.action_canvas == "size":
        return Canvas(*[request.size] * 4)
    assert request.image_size is not None
    as_framework = request.video_fit == "crop" and not as_it_is
    height, width = picture if as_framework or as_it_is else whole_latents(*picture)
    size = nearest_canvas(request.image_size, height, width, with_portrait=as_framework)
    scale = min(size[0] / height, size[1] / width, 1.0)
    content = max(int(scale * height + 0.5), 1), max(int(scale * width + 0.5), 1)
    return Canvas((height, width), size, content, whole_latents(*content))


def resolve_canvas(pending: PendingRequest) -> None:
    fields, unit = pending.fields, pending.model.pixels_per_latent
    if "height" not in fields:
        pending.drop(["action_canvas"], "without height and width")
    elif fields.get("action_canvas") == "size":
        pending.drop(["image_size"], "beside a size, which is the canvas")
        for name in ("height", "width"):
            side = max(fields[name] // unit, 1) * unit
            if side != fields[name]:
                pending.warn(name, f"is rounded to {side}, a multiple of {unit}.")
            fields[name] = side


def sized_by(request: Request, canvas: Canvas) -> Request:
    height, width = canvas.output
    if request.height is not None and request.size != canvas.output:
        warn(f"{request.name}: height and width have no effect in {request.mode}: the input gives {width}x{height}.")
    return request.with_fields(height=height, width=width)

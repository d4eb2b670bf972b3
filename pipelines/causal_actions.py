"""The actions that a causal checkpoint follows: raw rows that its manifest normalises, or NVIDIA's unified rows."""

from typing import Any

import torch
from torch import Tensor

from cosmos3.errors import InputError, suggest, warn
from cosmos3.model.streams import FRAMES_PER_LATENT
from cosmos3.pipelines.actions import LARGEST_NORMALISED, ActionScale, are_numbers, stored_rows
from cosmos3.request.causal import CausalProfile
from cosmos3.request.schema import Request

UNIFIED_SPACE = "normalized_unified_v1"
CAMERA, CAMERA_COLUMNS = "camera_pose", 9


def manifest_scale(request: Request, causal: CausalProfile) -> ActionScale | None:
    embodiment = causal.embodiments[request.domain_name or ""]
    if not embodiment.scale or request.action_normalization == "none":
        return None
    return ActionScale(torch.tensor(embodiment.offset), torch.tensor(embodiment.scale))


def read_causal_actions(
    request: Request, causal: CausalProfile, in_memory: Tensor | None
) -> tuple[Tensor, tuple[int, ...]]:
    """The rows that will be followed, and the domain of each if the file names any."""
    source, stored = stored_rows(request, in_memory)
    rows, names = _unwrapped(stored, causal, source)
    actions, count = checked_actions(rows, request, causal, source, names), request.num_frames - 1
    if request.max_frames is not None:
        count = max(min(len(actions), request.max_frames - 1) // FRAMES_PER_LATENT, 1) * FRAMES_PER_LATENT
    if len(actions) < count:
        raise InputError(f"{source}: has {len(actions)} rows, but {count + 1} frames need {count}. Give more rows.")
    if len(actions) > count:
        fix = "For all, give a multiple of 4 rows, and leave num_frames and max_frames unset."
        warn(f"{source}: only the first {count} of its {len(actions)} rows are followed. {fix}")
    domains = [causal.embodiments[name].domain for name in names]
    return actions[:count], tuple(domains * count if len(domains) == 1 else domains[:count])


def _unwrapped(stored: Any, causal: CausalProfile, source: str) -> tuple[Any, list[str]]:
    """NVIDIA's files of unified rows name the embodiment, of all rows or of each."""
    if not isinstance(stored, dict):
        return stored, []
    space, names = stored.get("action_space", UNIFIED_SPACE), stored.get("domain_names") or []
    if space != UNIFIED_SPACE or not causal.is_unified:
        taken = f"{UNIFIED_SPACE!r}" if causal.is_unified else "a plain array of raw rows"
        raise InputError(f"{source}: action_space is {space!r:.80}, but this checkpoint takes {taken}. Convert it.")
    if not isinstance(rows := stored.get("action"), list):
        raise InputError(f"{source}: has no array of rows under 'action'. Add it.")
    if not isinstance(names, list) or len(names) not in (0, 1, len(rows)):
        raise InputError(f"{source}: domain_names must list one name, or one for each of the {len(rows)} rows.")
    names = [str(name).strip().lower() for name in names]
    if unknown := [name for name in names if name not in causal.embodiments]:
        raise InputError(f"{source}: domain_names has {unknown[0]!r:.80}. {suggest(unknown[0], causal.embodiments)}")
    return rows, names


def checked_actions(
    rows: Any, request: Request, causal: CausalProfile, source: str, names: list[str] | None = None
) -> Tensor:
    width, names = request.raw_action_dim or 0, names or [request.domain_name or ""]
    units = "normalised " if causal.is_unified else ""
    fix = f"Write rows of {width} {units}values, one for each frame after the first."
    if not isinstance(rows, list | tuple) or not all(isinstance(row, list | tuple) for row in rows):
        raise InputError(f"{source}: is not an array of rows. {fix}")
    for index, row in enumerate(rows):
        if len(row) != width:
            raise InputError(f"{source}: row {index} has {len(row)} values, but must have {width}. {fix}")
        if not are_numbers(row):
            raise InputError(f"{source}: row {index} holds something other than finite numbers. {fix}")
        if causal.is_unified and names[index % len(names)] == CAMERA and any(row[CAMERA_COLUMNS:]):
            raise InputError(f"{source}: row {index} is a camera's, so all but its first 9 values must be 0.")
    actions = torch.tensor(rows, dtype=torch.float32).view(-1, width)
    if causal.is_unified and len(actions) and (largest := float(actions.abs().max())) > LARGEST_NORMALISED:
        warn(f"{source}: the values look raw (one is {largest:g}), but this checkpoint takes normalised ones.")
    return actions

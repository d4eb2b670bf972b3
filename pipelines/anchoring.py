"""Sim-Bimanual takes normalised poses relative to an anchor, but `action_format="motion"` lets you write in metres.

A pose is a translation in OpenCV's axes, and then the first two columns of a rotation matrix. In a `normalized` row i,
it is the pose of frame i + 1 as seen from the anchor, which is frame `16 * (i // 16)`.

In `motion`, each pose is the step from the frame before, in its own axes, and six zeros mean no rotation. Grippers are
widths in metres, and fingertips are positions in the wrist's frame. So 32 rows with 0.01 in column 9 and 0.05 in column
33 move the right wrist by 32 cm, with its gripper 5 cm open. A fork carries its anchor along.

Columns that an embodiment lacks must be 0 in a normalised row, and are ignored in motion. The checkpoint does not list
them, so we take `hand_pose` to lack grippers, and every robot to lack fingertips.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from cosmos3.checkpoint.causal import NO_ROTATION, RowLayout, UnifiedRows
from cosmos3.errors import warn

ANCHOR_FRAMES = 16
UNIT = math.asinh(1)


@dataclass(frozen=True)
class Anchor:
    """Where a sequence of rows has come to. Its last row holds all of that, whichever way it was written."""

    layout: RowLayout
    count: int = 0
    last: np.ndarray | None = None  # As the checkpoint takes it.

    def follow(self, rows: Sequence[Sequence[float] | None], is_motion: bool = True) -> tuple[np.ndarray, Self]:
        """The rows as the checkpoint takes them, and where they end. None idles: it holds poses and grippers."""
        anchor = self
        made = np.zeros((len(rows), len(self.layout.still)), np.float32)
        for index, row in enumerate(rows):
            if row is None:
                made[index] = anchor._idle_row()
            else:
                made[index] = anchor._row_for(np.array(row)) if is_motion else row
            anchor = replace(anchor, count=anchor.count + 1, last=made[index])
        if is_motion and self.layout.unified:
            _warn_if_too_fast([row for row in rows if row is not None], self.layout.unified)
        return made, anchor

    def _idle_row(self) -> np.ndarray:
        still = self._row_for(self.layout.still)
        return still if self.last is None else np.where(self.layout.is_held, self.last, still)

    def _row_for(self, motion: np.ndarray) -> np.ndarray:
        unified = self.layout.unified
        if unified is None:
            return motion
        poses = _as_matrices(motion[unified.pose_columns])
        if self.last is not None and self.count % ANCHOR_FRAMES:
            before = unified.centre + unified.spread * np.sinh(UNIT * self.last.astype(float))
            poses = _as_matrices(before[unified.pose_columns]) @ poses
        raw = motion.astype(float)
        raw[unified.pose_columns] = np.concatenate([poses[:, :3, column] for column in (3, 0, 1)], 1)
        normalised = np.arcsinh((raw - unified.centre) / unified.spread) / UNIT
        return np.where(unified.is_present, normalised, 0)


def _as_matrices(poses: np.ndarray) -> np.ndarray:  # [poses, 9] -> [poses, 4, 4]
    """Each takes the rotation nearest to its two columns. Zeros stand for none."""
    columns = np.where(poses[:, 3:].any(1, keepdims=True), poses[:, 3:], NO_ROTATION)
    left, _, right = np.linalg.svd(columns.reshape(-1, 2, 3), full_matrices=False)
    x, y = (left @ right).swapaxes(0, 1)
    matrices = np.tile(np.eye(4), (len(poses), 1, 1))
    matrices[:, :3] = np.stack([x, y, np.cross(x, y), poses[:, :3]], -1)
    return matrices


def _warn_if_too_fast(motion: Sequence[Sequence[float]], unified: UnifiedRows) -> None:
    """Both kinds of row are equally wide, so only their values can show a mix-up."""
    translations = unified.pose_columns[:, :3]
    if any((np.abs(row)[translations] > unified.spread[translations]).any() for row in motion):
        warn(
            f"An action moves as far in one frame as training did in {ANCHOR_FRAMES}. Give metres a frame, or if the "
            "rows are normalised already, set action_format to normalized."
        )

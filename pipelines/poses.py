"""Rigid poses as 4x4 matrices, and as the model's nine numbers: a translation, then a rotation's first two columns."""

import numpy as np


def from_quaternions(positions: np.ndarray, quaternions: np.ndarray) -> np.ndarray:
    """`[n, 3]` and `[n, 4]` (x, y, z, w) to `[n, 4, 4]`."""
    unit = quaternions / np.linalg.norm(quaternions, axis=1, keepdims=True)
    turn = np.cross(np.eye(3), unit[:, None, :3])  # The matrix of the cross product with each vector part.
    return _assemble(positions, np.eye(3) + 2 * unit[:, 3, None, None] * turn + 2 * turn @ turn)


def to_quaternions(poses: np.ndarray) -> np.ndarray:
    """Each row of q q^T is a multiple of q; the one with the largest diagonal is the most exact (Shepperd, 1978)."""
    rotations = poses[:, :3, :3]
    trace = np.trace(rotations, axis1=1, axis2=2)
    outer = np.empty((len(poses), 4, 4))
    outer[:, :3, :3] = rotations + rotations.swapaxes(1, 2) + (1 - trace)[:, None, None] * np.eye(3)
    outer[:, 3, :3] = outer[:, :3, 3] = (rotations - rotations.swapaxes(1, 2))[:, (2, 0, 1), (1, 2, 0)]
    outer[:, 3, 3] = 1 + trace
    rows = outer[np.arange(len(poses)), outer.diagonal(axis1=1, axis2=2).argmax(1)]
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def to_rows(poses: np.ndarray) -> np.ndarray:
    return np.concatenate([poses[:, :3, column] for column in (3, 0, 1)], axis=1)


def from_rows(rows: np.ndarray) -> np.ndarray:
    """Predicted columns are not quite orthonormal, so the nearest rotation is taken."""
    first, second = rows[:, 3:6], rows[:, 6:9]
    left, _, right = np.linalg.svd(np.stack([first, second, np.cross(first, second)], axis=2))
    left[:, :, 2] *= np.sign(np.linalg.det(left @ right))[:, None]
    return _assemble(rows[:, :3], left @ right)


def _assemble(positions: np.ndarray, rotations: np.ndarray) -> np.ndarray:
    poses = np.tile(np.eye(4), (len(positions), 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = rotations, positions
    return poses

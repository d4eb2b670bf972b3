"""Policy-DROID takes the observations of NVIDIA's RoboLab server, and returns seven joint positions and the gripper.

- `observation/image` is resized to 640x540. In its place you may give `observation/wrist_image_left`,
  `observation/exterior_image_1_left` and `observation/exterior_image_2_left`, which are joined with the wrist on top.
- `observation/joint_position` has 7 values, or rows of them with the newest last.
- `observation/gripper_position` runs from 0 to 1. It is flipped for the model, and flipped back in the result.
- With `raw_action_dim` 10, which is NVIDIA's `midtrain` space, `observation/eef_pos` and `observation/eef_quat` replace
  the joints. A row of the result is then a position, a quaternion (x, y, z, w) and the gripper.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from cosmos3.errors import InputError
from cosmos3.request.schema import ActionPart

DOMAIN = "droid_lerobot"
IMAGE_SIZE = (540, 640)
JOINTS, JOINT_WIDTH, POSE_WIDTH = 7, 8, 10
CAMERAS = ("wrist_image_left", "exterior_image_1_left", "exterior_image_2_left")
DEFAULTS: dict[str, Any] = {
    "observation_cameras": CAMERAS,
    "raw_action_dim": JOINT_WIDTH,
    "action_chunk_size": 32,
    "image_size": "480",
    "fps": 15,
    "num_inference_steps": 4,
    "guidance_scale": 3,
    "flow_shift": 5,
    "action_caption": "text",
    "view_point": "concat_view",
    # The sentences that the policies were trained on.
    "view_description": "The top row is from the wrist-mounted camera. The bottom row contains two horizontally "
    "concatenated third-person perspective views of the scene from opposite sides, with the robot visible.",
}
EDGE_DEFAULTS = {"action_caption": "json", "guidance_interval": (960, 1001)}


def actions(request: ActionPart, predicted: np.ndarray) -> np.ndarray:
    """Float32 `[chunk, 8]`: seven joint positions, or a position and a quaternion, and then the gripper."""
    rows = predicted.astype(np.float64)
    arm, gripper = rows[:, :-1], 1 - rows[:, -1:]
    if request.raw_action_dim == POSE_WIDTH:  # Each row moves the gripper on from the row before.
        assert request.action_state is not None
        (start,) = _from_rows(np.array(request.action_state[-1:]))
        path = np.stack(list(accumulate(_from_rows(arm), np.matmul, initial=start)))[1:]
        arm = np.concatenate([path[:, :3, 3], _to_quaternions(path)], axis=1)
    return np.concatenate([arm, gripper], axis=1, dtype=np.float32)


def seeds(first: int = 0) -> Iterator[int]:
    """The seeds that NVIDIA's server gives its requests, one after another."""
    generator = np.random.default_rng(first)
    while True:
        yield int(generator.integers(2**31))


def state_row(read: Callable[[str, int], np.ndarray], width: int) -> np.ndarray:  # [1, width]
    """`read` gives one row of a sensor, by its name and width."""
    gripper = 1 - read("gripper_position", 1)  # The robot's 0 is the model's 1.
    if width != POSE_WIDTH:
        return np.hstack([read("joint_position", JOINTS), gripper])
    quaternion = read("eef_quat", 4)
    if np.linalg.norm(quaternion) < 1e-8:
        raise InputError("observation/eef_quat is zero. Give a rotation as x, y, z, w.")
    [pose] = _from_quaternions(read("eef_pos", 3), quaternion)
    return np.hstack([pose[:3, [3, 0, 1]].T.reshape(1, 9), gripper])  # The inverse of `_from_rows`.


def wrist_on_top(views: Sequence[np.ndarray], names: Sequence[str]) -> np.ndarray:
    """The wrist's view above the two outside ones, which have half its size."""
    if len(views) != len(CAMERAS):
        raise InputError(f"observation_cameras has {len(views)} names. Give DROID's wrist, then its two outside ones.")
    wrist, *outside = views
    height, width, _ = wrist.shape
    if width % 2 or height < 2:
        raise InputError(f"observation/{names[0]} is {width}x{height}. Give it an even width.")
    return np.vstack([wrist, np.hstack([resized(view, (height // 2, width // 2)) for view in outside])])


def resized(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Bilinear, without antialiasing, and rounded down: the pixels that NVIDIA's server would see."""
    if image.shape[:2] == size:
        return image
    pixels = F.interpolate(torch.from_numpy(image).permute(2, 0, 1)[None].float(), size, mode="bilinear")
    return pixels[0].permute(1, 2, 0).to(torch.uint8).numpy()


def _from_quaternions(positions: np.ndarray, quaternions: np.ndarray) -> np.ndarray:
    """`[n, 3]` and `[n, 4]` (x, y, z, w) to `[n, 4, 4]`."""
    unit = quaternions / np.linalg.norm(quaternions, axis=1, keepdims=True)
    turn = np.cross(np.eye(3), unit[:, None, :3])  # The matrix of the cross product with each vector part.
    return _assemble(positions, np.eye(3) + 2 * unit[:, 3, None, None] * turn + 2 * turn @ turn)


def _to_quaternions(poses: np.ndarray) -> np.ndarray:
    """Each row of q q^T is a multiple of q; the one with the largest diagonal is the most exact (Shepperd, 1978)."""
    rotations = poses[:, :3, :3]
    trace = np.trace(rotations, axis1=1, axis2=2)
    outer = np.empty((len(poses), 4, 4))
    outer[:, :3, :3] = rotations + rotations.swapaxes(1, 2) + (1 - trace)[:, None, None] * np.eye(3)
    outer[:, 3, :3] = outer[:, :3, 3] = (rotations - rotations.swapaxes(1, 2))[:, (2, 0, 1), (1, 2, 0)]
    outer[:, 3, 3] = 1 + trace
    rows = outer[np.arange(len(poses)), outer.diagonal(axis1=1, axis2=2).argmax(1)]
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def _from_rows(rows: np.ndarray) -> np.ndarray:
    """From a translation and a rotation's first two columns. Those are predicted, so the nearest rotation is taken."""
    first, second = rows[:, 3:6], rows[:, 6:9]
    left, _, right = np.linalg.svd(np.stack([first, second, np.cross(first, second)], axis=2))
    left[:, :, 2] *= np.sign(np.linalg.det(left @ right))[:, None]
    return _assemble(rows[:, :3], left @ right)


def _assemble(positions: np.ndarray, rotations: np.ndarray) -> np.ndarray:
    poses = np.tile(np.eye(4), (len(positions), 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = rotations, positions
    return poses

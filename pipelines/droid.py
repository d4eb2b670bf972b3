"""The Policy-DROID checkpoints, fed and read as NVIDIA's RoboLab policy server does it."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.errors import InputError
from cosmos3.media.pixels import LEVELS_ABOVE
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.resolve import read_inputs, resolve
from cosmos3.request.schema import ActionPart, Request
from cosmos3.request.sources import ConfigSource, parse_source, stack

SOURCE = "the observation"
IMAGE_SIZE = (540, 640)
OVERSHOOT = 0.25  # How far resizing or sharpening may take a picture past its range.
JOINTS, JOINT_WIDTH, POSE_WIDTH = 7, 8, 10
CAMERAS = ("wrist_image_left", "exterior_image_1_left", "exterior_image_2_left")
DEFAULTS = {
    "name": "droid",
    "mode": "policy",
    "seed": 0,
    "domain_name": "droid_lerobot",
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


def observe(
    observation: Mapping[str, Any], checkpoint: Checkpoint, given: ConfigSource | None = None
) -> tuple[Request, Inputs]:
    """A request that is ready for `prepare`. `given` beats the defaults; the observation's `seed` beats both.

    With `raw_action_dim` 10 the policy works on the gripper's pose, which NVIDIA calls the `midtrain` action space.
    """
    profile = checkpoint.profile
    defaults = parse_source(DEFAULTS | (EDGE_DEFAULTS if profile.is_edge else {}), "the DROID defaults")
    settings = stack([defaults, profile.action_defaults, given or ConfigSource(SOURCE)], SOURCE)
    prompt = observation.get("prompt", settings.fields.get("prompt"))
    if not isinstance(prompt, str):
        raise InputError(f"{SOURCE}: prompt must be a text that says what to do.")
    state = _state_row(observation, settings.fields["raw_action_dim"])
    seed = observation.get("seed")
    own = {"prompt": prompt, "action_state": state, "seed": seed.item() if isinstance(seed, np.generic) else seed}
    request = resolve(stack([settings, parse_source(own, SOURCE)], SOURCE), "files", profile, "image")
    return read_inputs(request, checkpoint, Inputs(frames=[_resized(_picture(observation), IMAGE_SIZE)]))


def actions(request: ActionPart, predicted: Tensor) -> np.ndarray:
    """Float32 `[chunk, 8]`: seven joint positions, or a position and a quaternion, and then the gripper."""
    rows = predicted.double().numpy()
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


def _state_row(observation: Mapping[str, Any], width: int) -> np.ndarray:  # [1, width]
    gripper = 1 - _reading(observation, "gripper_position", 1)  # The robot's 0 is the model's 1.
    if width != POSE_WIDTH:
        return np.hstack([_reading(observation, "joint_position", JOINTS), gripper])
    quaternion = _reading(observation, "eef_quat", 4)
    if np.linalg.norm(quaternion) < 1e-8:
        raise InputError(f"{SOURCE}: observation/eef_quat is zero. Give a rotation as x, y, z, w.")
    [pose] = _from_quaternions(_reading(observation, "eef_pos", 3), quaternion)
    return np.hstack([pose[:3, [3, 0, 1]].T.reshape(1, 9), gripper])  # The inverse of `_from_rows`.


def _reading(observation: Mapping[str, Any], name: str, width: int) -> np.ndarray:  # [1, width]
    """The latest of a sensor, which gives one, or several with the newest last."""
    values = _numbers(observation, name).astype(np.float32)
    rows = values.reshape(-1, 1) if width == 1 and values.ndim < 2 else np.atleast_2d(values)
    if rows.shape[1:] != (width,) or not len(rows):
        raise InputError(f"{SOURCE}: observation/{name} has shape {list(values.shape)}. Give rows of {width} values.")
    return rows[-1:]


def _picture(observation: Mapping[str, Any]) -> np.ndarray:
    """The composed image, or else the wrist's view above the two outside ones at half its size."""
    if "observation/image" in observation or not any(f"observation/{name}" in observation for name in CAMERAS):
        return _image(observation, "image")
    wrist, *outside = (_image(observation, name) for name in CAMERAS)
    height, width, _ = wrist.shape
    if width % 2 or height < 2:
        raise InputError(f"{SOURCE}: observation/{CAMERAS[0]} is {width}x{height}. Give it an even width.")
    return np.vstack([wrist, np.hstack([_resized(view, (height // 2, width // 2)) for view in outside])])


def _image(observation: Mapping[str, Any], name: str) -> np.ndarray:
    image = _numbers(observation, name)
    if image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise InputError(f"{SOURCE}: observation/{name} has shape {list(image.shape)}. Give [height, width, 3] bytes.")
    if image.dtype == np.uint8:
        return image.copy()
    low, high = float(image.min()), float(image.max())
    has_levels = image.dtype.kind in "iu" or high > LEVELS_ABOVE or (high > 1 and not (image % 1).any())
    white = 255 if has_levels else 1
    if max(-low, high - white) > OVERSHOOT * white:
        problem = f"holds {image.dtype} from {low:.3g} to {high:.3g}"
        raise InputError(f"{SOURCE}: observation/{name} {problem}. Give uint8, or floats from 0 to 1.")
    return (image.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)


def _numbers(observation: Mapping[str, Any], name: str) -> np.ndarray:
    if (key := f"observation/{name}") not in observation:
        raise InputError(f"{SOURCE}: {key} is missing. Add it.")
    try:
        values = np.asarray(observation[key])
    except ValueError:  # Its rows differ in length.
        values = np.asarray(np.nan)
    if values.dtype.kind not in "buif" or not np.isfinite(values).all():
        raise InputError(f"{SOURCE}: {key} must be an array of finite numbers.")
    return values


def _resized(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Bilinear, without antialiasing, and rounded down: the pixels that NVIDIA's server would see."""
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

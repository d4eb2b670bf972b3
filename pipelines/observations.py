"""An observation is what a robot sends to a policy. `Rollout.act` and the server take it as a mapping, as in openpi.

| Key | Value |
|---|---|
| `prompt` | The task, unless the rollout or the server has one. |
| `observation/image` | `[height, width, 3]` bytes, or floats that run to 1 or to 255. The limit is 4096x2304. |
| `observation/CAMERA` | Or one picture for each name in `observation_cameras`. They are joined from left to right. |
| `observation/state` | A row as wide as the actions, for a policy that was trained with the robot's state. |
| `seed` | Optional. |

`observation_state` names other keys to join into the state, and makes them required.

Request fields describe the robot: `domain_name`, `raw_action_dim`, `observation_cameras`, `observation_state`,
`action_stats_path` and the sampler's. Those that you give beat the `policy` block of `checkpoint.json`, which beats the
checkpoint's `cosmos3_defaults.json`, which beats the defaults below. Where no robot is named, it is DROID, or `pusht`
on tiny-world. Only `pusht` has run on trained weights.

- `pusht` gets 16 rows of 2, in 8 steps without guidance.
- `libero` gets 16 rows of 10, from the cameras `agentview_image` and `wrist_image`. It follows NVIDIA's recipe: 30
  steps, shift 5, 20 fps, `concat_view` and `idle_frames` 0. Set `action_stats_path`, which is read as `quantile_rot`,
  or its actions stay normalised.
- `robocasa` gets 32 rows of 15, from `agentview_left_image`, `wrist_image` and `state`, by the same recipe. Set
  `domain_id` to the one that you trained under, as NVIDIA's framework has used both 24 and 30.
- `droid_lerobot` gets 32 rows of 8, with 4 steps, guidance 3, shift 5, 15 fps and a text caption. Cosmos3-Edge takes a
  JSON caption, and uses guidance only above timestep 960.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.errors import InputError, warn
from cosmos3.media.pixels import LEVELS_ABOVE
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.resolve import read_inputs, resolve
from cosmos3.quant.policy import POLICY_KEY, Cosmos3MixedPrecisionConfig
from cosmos3.request.embodiments import EMBODIMENTS, named_domain
from cosmos3.request.profile import ModelProfile
from cosmos3.request.schema import ActionPart, Request
from cosmos3.request.sources import ConfigSource, parse_source, stack

SOURCE = "the observation"
Observation = Mapping[str, Any]  # `prompt`, `seed`, and what the sensors read, each as `observation/NAME`.
MAX_PIXELS = 4096 * 2304  # Of one camera.
OVERSHOOT = 0.25  # How far resizing or sharpening may take a picture past its range.
# How NVIDIA's post-training recipes are served.
RECIPE = {"fps": 20, "num_inference_steps": 30, "flow_shift": 5, "view_point": "concat_view", "idle_frames": 0}
DESCRIPTIONS: dict[str, dict[str, Any]] = {
    "pusht": {"num_inference_steps": 8, "guidance_scale": 1},
    "libero": {
        **RECIPE,
        "raw_action_dim": 10,
        "action_normalization": "quantile_rot",
        "observation_cameras": ("agentview_image", "wrist_image"),
    },
    # NVIDIA's framework has trained it as domain 24 and as 30, so the user has to say which.
    "robocasa": {
        **RECIPE,
        "raw_action_dim": 15,
        "action_chunk_size": 32,
        "observation_cameras": ("agentview_left_image", "wrist_image"),
        "observation_state": ("state",),
    },
}
DROID_DOMAIN = "droid_lerobot"
DROID_CAMERAS = ("wrist_image_left", "exterior_image_1_left", "exterior_image_2_left")
JOINTS, POSE_WIDTH = 7, 10
DROID: dict[str, Any] = {
    "observation_cameras": DROID_CAMERAS,
    "raw_action_dim": JOINTS + 1,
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
EDGE_DROID = {"action_caption": "json", "guidance_interval": (960, 1001)}


@dataclass(frozen=True)
class Robot:
    checkpoint: Checkpoint
    settings: ConfigSource
    picture_size: ClassVar[tuple[int, int] | None] = None  # If all pictures are resized to one.

    @classmethod
    def described(
        cls, checkpoint: Checkpoint, given: ConfigSource, common: Mapping[str, Any], fallback: Mapping[str, Any]
    ) -> Self:
        """`given` beats what the checkpoint says of this robot, which beats its description, which beats `common`.

        `fallback` describes a robot that `DESCRIPTIONS` lacks.
        """
        model = checkpoint.profile
        name = _served_domain(model, given)
        description = {**common, **DESCRIPTIONS.get(name, fallback)}
        own = {"name": "policy", "mode": "policy", "seed": 0, "domain_name": name, **description}
        layers = [parse_source(own, f"the defaults for {name}")]
        if named_domain(model.defaults.fields) == name:
            layers.append(without_clip_size(model.defaults))
        if named_domain(model.action_defaults.fields) in (None, name):
            layers.append(model.action_defaults)
        settings = stack([*layers, given], SOURCE)
        unused = {
            "action_normalization": "action_stats_path" not in settings.fields,
            "image_size": settings.fields.get("action_canvas") == "size",
        }
        for field, is_unused in unused.items():
            if is_unused and field not in given.fields:  # Or the user would be warned of a default.
                settings.fields.pop(field, None)
        return cls(checkpoint, settings)

    def request(self, own: Mapping[str, Any]) -> Request:
        """What it runs with. The size is unknown until there is a picture."""
        config = stack([self.settings, parse_source(own, SOURCE)], SOURCE)
        return resolve(config, "files", self.checkpoint.profile, "image")

    def observe(self, observation: Observation) -> tuple[Request, Inputs]:
        """A request that is ready for `prepare`. The observation's `prompt` and `seed` beat the settings."""
        prompt = observation.get("prompt", self.settings.fields.get("prompt"))
        if not isinstance(prompt, str):
            raise InputError(f"{SOURCE}: prompt must be a text that says what to do.")
        seed = observation.get("seed")
        seed = seed.item() if isinstance(seed, np.generic) else seed
        request = self.request({"prompt": prompt, "seed": seed, "action_state": self._state(observation)})
        return read_inputs(request, self.checkpoint, Inputs(frames=[self._picture(observation)]))

    @staticmethod
    def actions(request: ActionPart, predicted: np.ndarray) -> np.ndarray:  # [chunk, width] float32
        return predicted

    def _state(self, observation: Observation) -> np.ndarray | None:  # [1, width]
        optional = ["state"] if "observation/state" in observation else []
        names = self.settings.fields.get("observation_state") or optional
        if not names:
            return None
        row = np.hstack([_numbers(observation, name).reshape(1, -1) for name in names], dtype=float)
        width = self.request({}).raw_action_dim
        if row.shape[1] != width:
            keys = " and ".join(f"observation/{name}" for name in names)
            raise InputError(f"{SOURCE}: the state in {keys} has {row.shape[1]} values. Give one row of {width}.")
        return row

    def _picture(self, observation: Observation) -> np.ndarray:
        cameras = self.settings.fields.get("observation_cameras", ())
        is_whole = "observation/image" in observation and "image" not in cameras
        if is_whole or not cameras:
            return as_bytes(observation, "image")
        if not any(f"observation/{name}" in observation for name in cameras):
            keys = ", ".join(f"observation/{name}" for name in cameras)
            raise InputError(f"{SOURCE}: observation/image is missing. Add it, or each camera: {keys}.")
        return self._joined([as_bytes(observation, name) for name in cameras], cameras)

    def _joined(self, views: list[np.ndarray], names: Sequence[str]) -> np.ndarray:
        if len({len(view) for view in views}) > 1:
            heights = " and ".join(str(len(view)) for view in views)
            raise InputError(f"{SOURCE}: {' and '.join(names)} are {heights} pixels high. Give them one height.")
        return np.hstack(views)


class Droid(Robot):
    """Policy-DROID takes the observations of NVIDIA's RoboLab server, and returns seven joints and the gripper.

    - `observation/image` is resized to 640x540. In its place you may give `observation/wrist_image_left`,
      `observation/exterior_image_1_left` and `observation/exterior_image_2_left`, which are joined with the wrist on
      top.
    - `observation/joint_position` has 7 values, or rows of them with the newest last.
    - `observation/gripper_position` runs from 0 to 1. It is flipped for the model, and flipped back in the result.
    - With `raw_action_dim` 10, which is NVIDIA's `midtrain` space, `observation/eef_pos` and `observation/eef_quat`
      replace the joints. A row of the result is then a position, a quaternion (x, y, z, w) and the gripper.
    """

    picture_size: ClassVar[tuple[int, int]] = (540, 640)

    @staticmethod
    def actions(request: ActionPart, predicted: np.ndarray) -> np.ndarray:
        rows = predicted.astype(np.float64)
        arm, gripper = rows[:, :-1], 1 - rows[:, -1:]
        if request.raw_action_dim == POSE_WIDTH:  # Each row moves the gripper on from the row before.
            assert request.action_state is not None
            (start,) = _from_rows(np.array(request.action_state[-1:]))
            path = np.stack(list(accumulate(_from_rows(arm), np.matmul, initial=start)))[1:]
            arm = np.concatenate([path[:, :3, 3], _to_quaternions(path)], axis=1)
        return np.concatenate([arm, gripper], axis=1, dtype=np.float32)

    def _state(self, observation: Observation) -> np.ndarray:
        gripper = 1 - _reading(observation, "gripper_position", 1)  # The robot's 0 is the model's 1.
        if self.settings.fields["raw_action_dim"] != POSE_WIDTH:
            return np.hstack([_reading(observation, "joint_position", JOINTS), gripper])
        quaternion = _reading(observation, "eef_quat", 4)
        if np.linalg.norm(quaternion) < 1e-8:
            raise InputError("observation/eef_quat is zero. Give a rotation as x, y, z, w.")
        [pose] = _from_quaternions(_reading(observation, "eef_pos", 3), quaternion)
        return np.hstack([pose[:3, [3, 0, 1]].T.reshape(1, 9), gripper])  # The inverse of `_from_rows`.

    def _picture(self, observation: Observation) -> np.ndarray:
        return _resized(super()._picture(observation), self.picture_size)

    def _joined(self, views: list[np.ndarray], names: Sequence[str]) -> np.ndarray:
        """The wrist's view above the two outside ones, which have half its size."""
        if len(views) != len(DROID_CAMERAS):
            fix = "Give DROID's wrist, then its two outside ones."
            raise InputError(f"observation_cameras has {len(views)} names. {fix}")
        wrist, *outside = views
        height, width, _ = wrist.shape
        if width % 2 or height < 2:
            raise InputError(f"observation/{names[0]} is {width}x{height}. Give it an even width.")
        return np.vstack([wrist, np.hstack([_resized(view, (height // 2, width // 2)) for view in outside])])


def robot_for(checkpoint: Checkpoint, given: ConfigSource, observation: Observation) -> Robot:
    """A robot without a description is served as DROID if its observation is DROID's."""
    name = _served_domain(checkpoint.profile, given)
    if name == DROID_DOMAIN or (name not in DESCRIPTIONS and "observation/gripper_position" in observation):
        return Droid.described(checkpoint, given, DROID, EDGE_DROID if checkpoint.profile.is_edge else {})
    return Robot.described(checkpoint, given, {}, {})


def _served_domain(model: ModelProfile, given: ConfigSource) -> str:
    """The one that is named, or else DROID. The built-in models have no head for that."""
    named = (named_domain(config.fields) for config in (given, model.action_defaults, model.defaults))
    has_droid = model.action_domains > EMBODIMENTS[DROID_DOMAIN].domain
    return next(filter(None, named), DROID_DOMAIN if has_droid else "pusht")


def without_clip_size(config: ConfigSource) -> ConfigSource:
    """A server's or a checkpoint's length and size are for clips, unless it makes the size a policy's canvas."""
    names = ("num_frames",) if config.fields.get("action_canvas") == "size" else ("num_frames", "height", "width")
    fields = {name: value for name, value in config.fields.items() if name not in names}
    return ConfigSource(config.source, fields, config.sources)


def warn_if_never_native(request: Request, model: ModelProfile) -> None:
    """The default schedule was made for the many steps of a video."""
    schedule, steps = request.policy, request.num_inference_steps
    if not isinstance(schedule, Cosmos3MixedPrecisionConfig) or schedule is not model.policy:
        return
    if all(schedule.use_high_precision(step, steps) for step in range(steps)):
        edge = (steps - 1) // 2
        warn(
            f"With {steps} steps, the default {schedule.first_steps}/{schedule.last_steps} schedule leaves no native "
            f"step. For faster and less exact actions, set {POLICY_KEY} to first_steps {edge} and last_steps {edge}."
        )


def as_bytes(observation: Observation, name: str) -> np.ndarray:
    """Floats run to 1, as openpi reads them, unless they are plainly levels up to 255."""
    image = _numbers(observation, name)
    if image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise InputError(f"{SOURCE}: observation/{name} has shape {list(image.shape)}. Give [height, width, 3] bytes.")
    if image.size > 3 * MAX_PIXELS:
        raise InputError(f"{SOURCE}: observation/{name} is over the limit of {MAX_PIXELS:,} pixels. Scale it down.")
    if image.dtype == np.uint8:
        return image.copy()
    low, high = float(image.min()), float(image.max())
    has_levels = image.dtype.kind in "iu" or high > LEVELS_ABOVE or (high > 1 and not (image % 1).any())
    white = 255 if has_levels else 1
    if max(-low, high - white) > OVERSHOOT * white:
        problem = f"holds {image.dtype} from {low:.3g} to {high:.3g}"
        raise InputError(f"{SOURCE}: observation/{name} {problem}. Give uint8, or floats from 0 to 1.")
    return (image.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)


def array_to_map(array: np.ndarray) -> dict[bytes, Any]:
    """As openpi's protocol sends an array in msgpack."""
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def array_from_map(value: dict[Any, Any]) -> Any:
    """Any other map stays as it is."""
    if b"__ndarray__" not in value:
        return value
    return np.frombuffer(value[b"data"], value[b"dtype"]).reshape(value[b"shape"]).copy()  # It refuses objects.


def _reading(observation: Observation, name: str, width: int) -> np.ndarray:  # [1, width]
    """The latest of a sensor, which gives one, or several with the newest last."""
    values = _numbers(observation, name).astype(np.float32)
    rows = values.reshape(-1, 1) if width == 1 and values.ndim < 2 else np.atleast_2d(values)
    if rows.shape[1:] != (width,) or not len(rows):
        raise InputError(f"{SOURCE}: observation/{name} has shape {list(values.shape)}. Give rows of {width} values.")
    return rows[-1:]


def as_array(value: Any) -> np.ndarray:
    """A list with a text in it is refused first, as NumPy would make every number as wide as that text."""
    if isinstance(value, list | tuple):
        items = np.asarray(value, object)
        if any(isinstance(item, str | bytes) for item in items.flat):
            raise TypeError("It holds a text.")
    return np.asarray(value)


def _numbers(observation: Observation, name: str) -> np.ndarray:
    if (key := f"observation/{name}") not in observation:
        raise InputError(f"{SOURCE}: {key} is missing. Add it.")
    try:
        values = as_array(observation[key])
    except (TypeError, ValueError):  # Its rows differ in length, or it holds something else.
        values = np.asarray(np.nan)
    if values.dtype.kind not in "buif" or (values.dtype.kind == "f" and not np.isfinite(values).all()):
        raise InputError(f"{SOURCE}: {key} must be an array of finite numbers.")
    return values


def _resized(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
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

"""The robots and vehicles whose actions the model knows."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple


class Embodiment(NamedTuple):
    domain: int  # Its row in the action heads.
    width: int | None  # None: the data set decides, so only given actions can tell.
    layout: str
    scaling: Literal["quantile", "raw"] | None = None  # What the model was trained on, where NVIDIA says.
    joint_width: int | None = None  # Of the rows that its joint-space policies use.
    fps: int | None = None  # The default of its data set in NVIDIA's framework.

    def takes(self, width: int | None) -> bool:
        return None in (width, self.width) or width in (self.width, self.joint_width)


_POSE = "a pose (translation 3, rotation 6)"
_ARM = f"{_POSE}, then the gripper"
_TWO_ARMS = f"{_ARM}, for each of two arms"
_HANDS = "the camera's pose, then each wrist's pose and fingertips, right first"
_HUMANOID = "the head's pose (9), the right arm's pose and gripper (10), then the left arm's (10)"

EMBODIMENTS = {
    name: embodiment
    for names, embodiment in (
        ("av", Embodiment(1, 9, _POSE, "raw")),
        ("camera_pose", Embodiment(2, 9, _POSE, "raw")),
        ("hand_pose", Embodiment(3, None, _HANDS, "quantile", fps=15)),
        ("pusht", Embodiment(4, 2, "x, y")),
        ("libero", Embodiment(5, None, "translation, rotation in the data set's format, gripper", "quantile", fps=20)),
        ("umi", Embodiment(6, 10, _ARM, "quantile", fps=10)),
        ("bridge_orig_lerobot", Embodiment(7, 10, _ARM, "quantile", fps=5)),
        ("droid_lerobot", Embodiment(8, 10, _ARM, "quantile", joint_width=8, fps=15)),
        ("robomind-franka", Embodiment(8, 10, _ARM, "quantile", fps=10)),
        ("embodiment_b galbot", Embodiment(9, 30, "30 values in the data set's order")),
        ("robomind-franka-dual", Embodiment(12, 20, f"{_TWO_ARMS}, left first", "quantile", fps=10)),
        ("robomind-ur", Embodiment(13, 10, _ARM, "quantile", fps=10)),
        ("agibotworld", Embodiment(15, 29, _HUMANOID, "quantile", fps=10)),
        ("embodiment_c_gripper embodiment_c_gripper_ext", Embodiment(15, 29, _HUMANOID, "quantile")),
        ("agibot_gear_gripper agibot_gear_gripper_ext", Embodiment(15, 29, _HUMANOID, "quantile")),
        ("xdof_yam molmoact2_yam abc_yam", Embodiment(16, 20, _TWO_ARMS)),
        ("robotwin", Embodiment(17, 14, "6 joints and the gripper, for the left arm and then the right")),
        ("fractal", Embodiment(20, 10, _ARM, "quantile", fps=3)),
        ("drawanything", Embodiment(21, 3, "3 values in the data set's order")),
        ("behavior1k_lerobot", Embodiment(22, 23, "base 3, trunk 4, arms 14, grippers 2")),
        ("maniparena", Embodiment(23, 20, _TWO_ARMS)),
    )
    for name in names.split()
}


def embodiment_of(name: str, domain_id: int | None) -> Embodiment:
    """A name that is not in the table is the user's own robot."""
    if name in EMBODIMENTS:
        return EMBODIMENTS[name]
    assert domain_id is not None
    return Embodiment(domain_id, None, "raw_action_dim values")


def named_domain(fields: Mapping[str, Any]) -> str | None:
    """`domain_name`, or for a `domain_id` alone, the first embodiment that has it and fits `raw_action_dim`."""
    if "domain_name" in fields or "domain_id" not in fields:
        return fields.get("domain_name")
    domain, width = fields["domain_id"], fields.get("raw_action_dim")
    fitting = (name for name, known in EMBODIMENTS.items() if known.domain == domain and known.takes(width))
    return next(fitting, f"domain_{domain}")

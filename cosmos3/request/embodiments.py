"""The robots and vehicles whose actions the model knows."""

from typing import NamedTuple


class Embodiment(NamedTuple):
    domain: int  # Its row in the action heads.
    width: int | None  # None: the data set decides, so only given actions can tell.
    layout: str


_POSE = "a pose (translation 3, rotation 6)"
_ARM = f"{_POSE}, then the gripper"
_TWO_ARMS = f"{_ARM}, for each of two arms"
_HUMANOID = "the head's pose (9), the right arm's pose and gripper (10), then the left arm's (10)"

EMBODIMENTS = {
    name: embodiment
    for names, embodiment in (
        ("av", Embodiment(1, 9, _POSE)),
        ("camera_pose", Embodiment(2, 9, _POSE)),
        ("hand_pose", Embodiment(3, None, "the camera's pose, then each wrist's pose and fingertips, right first")),
        ("pusht", Embodiment(4, 2, "x, y")),
        ("libero", Embodiment(5, None, "translation, rotation in the data set's format, gripper")),
        ("umi", Embodiment(6, 10, _ARM)),
        ("bridge_orig_lerobot", Embodiment(7, 10, _ARM)),
        ("droid_lerobot robomind-franka", Embodiment(8, 10, _ARM)),
        ("embodiment_b galbot", Embodiment(9, 30, "30 values in the data set's order")),
        ("robomind-franka-dual", Embodiment(12, 20, f"{_TWO_ARMS}, left first")),
        ("robomind-ur", Embodiment(13, 10, _ARM)),
        ("agibotworld embodiment_c_gripper embodiment_c_gripper_ext", Embodiment(15, 29, _HUMANOID)),
        ("agibot_gear_gripper agibot_gear_gripper_ext", Embodiment(15, 29, _HUMANOID)),
        ("xdof_yam molmoact2_yam abc_yam", Embodiment(16, 20, _TWO_ARMS)),
        ("robotwin", Embodiment(17, 14, "6 joints and the gripper, for the left arm and then the right")),
        ("fractal", Embodiment(20, 10, _ARM)),
        ("drawanything", Embodiment(21, 3, "3 values in the data set's order")),
        ("behavior1k_lerobot", Embodiment(22, 23, "base 3, trunk 4, arms 14, grippers 2")),
        ("maniparena", Embodiment(23, 20, _TWO_ARMS)),
    )
    for name in names.split()
}

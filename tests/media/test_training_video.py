"""The videos of LeRobot datasets."""

import os
from fractions import Fraction

import numpy as np

from cosmos3.media.write import encode_for_training


def test_encoding_leaves_the_caller_its_scheduling(tmp_path):
    """Only root is allowed real-time scheduling, as in most containers."""
    encode_for_training(np.zeros((2, 64, 64, 3), np.uint8), Fraction(10), tmp_path / "episode.mp4")
    assert os.sched_getscheduler(0) not in (os.SCHED_FIFO, os.SCHED_RR)

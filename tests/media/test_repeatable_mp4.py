"""The same frames give the same file, or a run record would not replay."""

import os
import subprocess
import sys

ENCODE = """
import hashlib, io
import numpy as np
from cosmos3.media.write import Clip, encode
for height, width in [(32, 32), (32, 48), (64, 64), (48, 80), (96, 160), (192, 320)]:
    scene = np.random.default_rng(0).integers(0, 256, (height // 4, width // 4, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    encode(Clip([np.stack([np.roll(scene, step, 1) for step in range(9)])], 24), file := io.BytesIO(), ".mp4")
    print(height, width, hashlib.sha256(file.getvalue()).hexdigest())
"""


def test_an_mp4_does_not_depend_on_what_the_heap_holds():
    """glibc fills new memory from `MALLOC_PERTURB_`. x264's AVX-512 code reads some that it never wrote."""
    digests = [
        subprocess.check_output([sys.executable, "-c", ENCODE], env=os.environ | {"MALLOC_PERTURB_": fill}).splitlines()
        for fill in ("1", "128", "255")
    ]
    assert len(digests[0]) == 6 and digests[0] == digests[1] == digests[2]

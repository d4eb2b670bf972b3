"""How the time to read a video window by window, as inverse dynamics does, grows with its length.

python -m benchmarks.episodes
"""

import tempfile
import time
from fractions import Fraction
from pathlib import Path

import numpy as np

from cosmos3.media.read import video_frames
from cosmos3.media.write import encode_for_training

LENGTHS, WINDOW, SIDE = (401, 4001), 17, 128


def seconds_to_read(path: Path, length: int) -> float:
    start = time.process_time()
    for first in range(0, length - 1, WINDOW - 1):
        list(video_frames(str(path), slice(first, first + WINDOW)))
    return time.process_time() - start


def main() -> None:
    scene = np.random.default_rng(0).integers(256, size=(SIDE // 8, SIDE // 8, 3), dtype=np.uint8)
    scene, seconds = scene.repeat(8, 0).repeat(8, 1), []
    with tempfile.TemporaryDirectory() as folder:
        for length in LENGTHS:
            path = Path(folder) / f"{length}.mp4"
            encode_for_training((np.roll(scene, shift, 1) for shift in range(length)), Fraction(30), path)
            seconds.append(seconds_to_read(path, length))
            print(f"{length} frames: {seconds[-1]:.1f} s of CPU")
    print(f"{LENGTHS[1] / LENGTHS[0]:.0f} times the frames take {seconds[1] / seconds[0]:.1f} times as long")


if __name__ == "__main__":
    main()

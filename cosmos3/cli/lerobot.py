"""Write generated or labelled clips as a new LeRobot dataset.

Each finished clip that is not rejected becomes an episode. The dataset appears whole or not at all.
[Files](files.md#writing-a-lerobot-dataset) says what it holds.
"""

import argparse
import re
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="FOLDER", help="output folders of `cosmos3 generate`")
    add("-o", "--output", type=Path, required=True, metavar="DATASET", help="a folder that does not exist yet")
    add("--camera", type=_camera_key, metavar="KEY", help="the clips' camera key (default: the source's camera)")


def run(args: argparse.Namespace) -> int:
    from cosmos3.media.lerobot import require_pyarrow

    require_pyarrow(args.output)
    from cosmos3.batch.lerobot import write_dataset

    episodes = write_dataset(args.folders, args.output, args.camera)
    features = [*episodes[0].cameras, *episodes[0].columns]
    frames = sum(len(episode.tasks) for episode in episodes)
    print(f"wrote {len(episodes)} episode(s), {frames} frames: {', '.join(features)}", file=sys.stderr)
    print(args.output)
    return 0


def _camera_key(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}", text):
        raise argparse.ArgumentTypeError("must be a name such as observation.images.top")
    return text if "." in text else f"observation.images.{text}"

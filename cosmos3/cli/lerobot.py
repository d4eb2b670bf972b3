"""Write generated or labelled clips as a new LeRobot dataset."""

import argparse
import re
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="FOLDER", help="output folders of `cosmos3 generate`")
    add("-o", "--output", type=Path, required=True, metavar="DATASET", help="a folder that does not exist yet")
    add("--camera", type=_camera_key, metavar="KEY", help="the clips' feature (default: the source's camera)")


def add_episode_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("LeRobot", "With a dataset's folder after -i, each episode is a sample.")
    group.add_argument("--episodes", type=_ranges, metavar="LIST", help="such as 0-9,12 (default: all)")
    group.add_argument("--camera", metavar="KEY", help="which one, if the dataset has several")


def run(args: argparse.Namespace) -> int:
    from cosmos3.media.lerobot import require_pyarrow

    require_pyarrow(args.output)
    from cosmos3.batch.lerobot.collect import collect
    from cosmos3.batch.lerobot.write import check_output, write_dataset

    check_output(args.output)
    episodes = collect(list({folder.resolve(): folder for folder in args.folders}.values()), args.camera)
    write_dataset(episodes, args.output)
    features, frames = [*episodes[0].cameras, *episodes[0].columns], sum(len(episode.tasks) for episode in episodes)
    print(f"wrote {len(episodes)} episode(s), {frames} frames: {', '.join(features)}", file=sys.stderr)
    print(args.output)
    return 0


def _camera_key(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}", text):
        raise argparse.ArgumentTypeError("must be a name such as observation.images.top")
    return text if "." in text else f"observation.images.{text}"


def _ranges(text: str) -> list[range]:
    matches = [re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", part) for part in text.split(",")]
    ranges = [range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0) for match in matches]
    if not all(ranges):
        raise argparse.ArgumentTypeError("must be episode numbers and rising ranges, such as 0-9,12")
    return ranges

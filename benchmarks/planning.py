"""How a batch's bookkeeping grows with its rows: planning a CSV, resuming it, indexing it and listing it for review.

One clip is generated. The finished folders hold copies of it, under records of their own.
"""

import argparse
import io
import json
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from cosmos3 import Cosmos3Review
from cosmos3.batch.index import RECORD, SUMMARY, Index
from cosmos3.cli import main as cosmos3

SIZES = (1_000, 10_000)


def generate(table: Path, output: Path, *flags: str, expect: str) -> None:
    with redirect_stdout(io.StringIO()), redirect_stderr(errors := io.StringIO()):
        cosmos3(["generate", "--no-guardrails", "-i", str(table), "-o", str(output), *flags])
    assert expect in errors.getvalue(), errors.getvalue()


def write_table(path: Path, count: int) -> Path:
    rows = (f"row_{row},A red ball falls {row}.,{row},{row % 7}\n" for row in range(count))
    path.write_text("name,prompt,seed,extra.group\n" + "".join(rows))
    return path


def fill(folder: Path, sample: Path, count: int) -> Path:
    clip, summary = (sample / "vision.mp4").read_bytes(), json.loads((sample / SUMMARY).read_text())
    [label] = summary["args"]["extra"].values()
    for row in range(count):
        (place := folder / f"row_{row}").mkdir(parents=True)
        own = {"name": place.name, "prompt": f"A red ball falls {row}.", "seed": row}
        record = summary["args"] | own | {"extra": {"group": type(label)(row % 7)}}
        (place / RECORD).write_text(json.dumps(record, indent=2))
        (place / SUMMARY).write_text(json.dumps(summary | {"args": record}, indent=2))
        (place / "vision.mp4").write_bytes(clip)
    return folder


def tasks(root: Path, count: int) -> dict[str, Callable[[], object]]:
    table, folder = write_table(root / f"{count}.csv", count), fill(root / str(count), root / "one" / "row_0", count)
    return {
        "plan, nothing made": lambda: generate(table, root / "none", "--dry-run", expect=f"0 done, {count} to make"),
        "resume, all made": lambda: generate(table, folder, expect=f"made 0, skipped {count}, failed 0"),
        "rebuild the index": lambda: Index(folder).update(),
        "list for review": lambda: Cosmos3Review(folder).clips(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="the least time of these is shown")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder to work in, which is left behind")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (root := args.keep or Path(scratch)).mkdir(exist_ok=True)
        generate(write_table(root / "1.csv", 1), root / "one", expect="made 1")
        small, large = (tasks(root, count) for count in SIZES)
        print(f"{'CPU seconds':<20}{SIZES[0]:>8,}{SIZES[1]:>8,}   ratio")
        for name in small:
            seconds = [[cpu_seconds(task[name]) for task in (small, large)] for _ in range(args.rounds)]
            few, many = map(min, zip(*seconds, strict=True))
            print(f"{name:<20}{few:8.2f}{many:8.2f}{many / few:8.1f}", flush=True)


def cpu_seconds(task: Callable[[], object]) -> float:
    start = time.process_time()
    task()
    return time.process_time() - start


if __name__ == "__main__":
    main()

"""What it costs to refuse a file that is past a limit: the whole command's seconds and its peak of memory.

python -m benchmarks.limits [NAME...]
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing import get_context
from pathlib import Path

MILLION = 1_000_000


def text(content: Callable[[], str]) -> Callable[[Path], object]:
    return lambda path: path.write_text(content())


def labels(count: int) -> str:
    return "prompt" + "".join(f",extra.{number}" for number in range(count)) + "\n"


def parquet(path: Path, rows: int, names: list[str], cell: object = 1) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    path.parent.mkdir(parents=True, exist_ok=True)
    column = pa.DictionaryArray.from_arrays(pa.repeat(0, rows), [cell])
    pq.write_table(pa.table([column] * len(names), names), path, store_schema=False)


def dataset(root: Path, claimed: int = 1, episodes: int = 1, values: int = 1) -> None:
    parquet(root / "meta/episodes/chunk/file.parquet", episodes, ["episode_index", "length"])
    parquet(root / "meta/tasks.parquet", 1, ["task_index", "task"])
    parquet(root / "rows.parquet", values, ["episode_index", "frame_index", "task_index"])
    features = {"top": {"dtype": "video", "shape": [64, 64, 3]}, "task_index": {"dtype": "int64", "shape": [1]}}
    info = {"codebase_version": "v3.0", "fps": 10, "total_episodes": claimed, "features": features}
    (root / "meta/info.json").write_text(json.dumps(info | {"data_path": "rows.parquet"}))


def aliases(levels: int) -> str:
    lines = [f"  a{level}: &a{level} [{f'*a{level - 1},' * 9}]" for level in range(1, levels)]
    return "\n".join(["extra:", "  a0: &a0 1", *lines])


FILES: dict[str, Callable[[Path], object]] = {
    "5,000 columns.csv": text(lambda: labels(5000) + "a\n" * 100_000),
    "1,000 columns of short rows.csv": text(lambda: labels(999) + "a\n" * 999_000),
    "a row of 19,000,000 cells.csv": text(lambda: "prompt,seed\n" + "," * 19 * MILLION),
    "120,000,000 lines.csv": text(lambda: "prompt\n" + "a\n" * 120 * MILLION),
    "300 MB.json": text(lambda: " " * 300 * MILLION),
    "120,000,000 values.json": text(lambda: "[" + "1," * 120 * MILLION + "1]"),
    "80,000,000 lines.jsonl": text(lambda: "{}\n" * 80 * MILLION),
    "aliases.yaml": text(lambda: aliases(12)),
    "2 MB.yaml": text(lambda: "a: 1\n" * 400_000),
    "deep.toml": text(lambda: "a." * 400_000 + "a = 1"),
    "5,000 columns.parquet": lambda path: parquet(path, 5000, labels(5000).strip().split(",")),
    "20,000,000 rows.parquet": lambda path: parquet(path, 20 * MILLION, ["seed"]),
    "a repeated long text.parquet": lambda path: parquet(path, MILLION, ["prompt"], "a" * 100_000),
    "a repeated short text.parquet": lambda path: parquet(path, MILLION, labels(29).strip().split(","), "a" * 8),
    "dataset that claims 5,000,000 episodes": lambda path: dataset(path, claimed=5 * MILLION),
    "dataset that lists 5,000,000 episodes": lambda path: dataset(path, episodes=5 * MILLION),
    "dataset of 40,000,000 rows in a file": lambda path: dataset(path, values=40 * MILLION),
}


def write(name: str, path: Path) -> None:
    FILES[name](path)


def main() -> None:
    print(f"{'':42}{'CPU s':>6}{'MB':>6}")
    for name in sys.argv[1:] or FILES:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / name
            # In another process, as a child's peak starts at its parent's.
            writer = get_context("fork").Process(target=write, args=(name, path))
            writer.start()
            writer.join()
            command = [sys.executable, "-m", "cosmos3", "generate", "--dry-run", "--set=mode=policy", "-i", str(path)]
            with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
                assert process.stderr is not None
                error = process.stderr.read()
                _, status, usage = os.wait4(process.pid, 0)
        assert os.waitstatus_to_exitcode(status) == 2, error
        cause = error.strip().rpartition(": ")[2]
        print(f"{name:42}{usage.ru_utime + usage.ru_stime:6.1f}{usage.ru_maxrss / 1000:6.0f}  {cause}", flush=True)


if __name__ == "__main__":
    main()

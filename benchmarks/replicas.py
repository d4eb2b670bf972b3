"""One batch through `generate` in one process and on replicas, with a core each. Run it on an idle machine."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROMPTS = ("The red circle moves left.", "The cyan triangle floats up.", "The red circle falls.")


def run(batch: Path, output: Path, *flags: str) -> list[float]:
    """The seconds from the start to each finished sample, whose path the command prints."""
    command = [sys.executable, "-m", "cosmos3", "generate", "--device=cpu", "--no-guardrails", *flags]
    environment, started = os.environ | {"OMP_NUM_THREADS": "1"}, time.perf_counter()
    with subprocess.Popen([*command, "-i", batch, "-o", output], stdout=subprocess.PIPE, env=environment) as child:
        assert child.stdout is not None
        ends = [time.perf_counter() - started for _ in child.stdout]
    if child.returncode:
        raise SystemExit(child.returncode)
    return ends


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--samples", type=int, default=24)
    args = parser.parse_args()
    if args.samples < 2 * args.replicas:
        parser.error("--samples must be at least twice --replicas.")
    with tempfile.TemporaryDirectory() as scratch:
        one, many, batch = (Path(scratch) / name for name in ("one", "many", "batch.jsonl"))
        samples = [{"name": f"s{i}", "prompt": PROMPTS[i % len(PROMPTS)], "seed": i} for i in range(args.samples)]
        batch.write_text("\n".join(map(json.dumps, samples)))
        runs = {"one process": run(batch, one), "replicas": run(batch, many, f"--replicas={args.replicas}")}
        same = sum(clip.read_bytes() == (many / clip.relative_to(one)).read_bytes() for clip in one.glob("*/*.mp4"))
    # The clock starts when each replica has made a sample, which leaves out starting Ray and loading.
    rates = [(args.samples - args.replicas) / (ends[-1] - ends[args.replicas - 1]) for ends in runs.values()]
    for (name, ends), rate in zip(runs.items(), rates, strict=True):
        print(f"{name}: first after {ends[0]:.1f} s, last after {ends[-1]:.1f} s, {rate:.2f} samples/s once warm")
    whole = runs["one process"][-1] / runs["replicas"][-1]
    print(f"{args.replicas} replicas: {rates[1] / rates[0]:.2f}x once warm, {whole:.2f}x with the start")
    print(f"{same} of {args.samples} clips are identical")


if __name__ == "__main__":
    main()

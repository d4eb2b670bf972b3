"""A batch that the first release finished: tests/data/version-1/batch holds it as that release wrote it."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT

NAMES = ["text", "window", "long", "short", "fast", "control", "continued", "set-rate"]
WRONG = {
    "long": "it labels 17 frames of a video that has 49",
    "short": "it labels 17 frames of a video that has 9",
    "fast": "it takes a video of 36 fps for one of 12.0",
    "control": "it takes a video of 10 fps for one of 12.0",
    "continued": "it takes a video of 10 fps for one of 12.0",
}


@pytest.fixture
def generate(cli, tmp_path):
    shutil.copytree(ROOT / "tests/data/version-1/batch", tmp_path, dirs_exist_ok=True)
    return lambda *args: cli("generate", "--no-guardrails", "-i", "samples.jsonl", "-o", "made", *args)


def files():
    return {path: path.read_bytes() for path in Path("made").rglob("*") if path.is_file()}


def warned(done):
    return dict(re.findall(r"made/(.*)/vision\.\w+: was made before a correction: (.*)\. Pass --overwrite", done.err))


def test_it_is_skipped_and_only_wrong_results_are_named(generate):
    before, done = files(), generate()
    assert (done.code, done.out, files()) == (0, "", before) and f"skipped {len(NAMES)} " in done.err
    assert warned(done) == WRONG


def test_overwrite_makes_only_the_wrong_ones_again_and_only_once(generate):
    done = generate("--overwrite")
    assert done.code == 0 and {Path(line).parent.name for line in done.out.split()} == set(WRONG)
    assert len(json.loads(Path("made/long/sample_args.json").read_text())["run"]["action"]) == 48
    again = generate("--overwrite")
    assert (again.code, again.out, warned(again), warned(generate())) == (0, "", {}, {})


@pytest.mark.parametrize(("change", "field"), [("seed=1", "seed"), ("fps=15", "fps")])
def test_another_request_is_still_refused(generate, change, field):
    done = generate("--set", change)
    assert done.code == 2 and done.err.count(f"was made with another {field}") == len(NAMES)


def test_a_wrong_result_that_lacks_a_file_is_made_again_and_kept(generate):
    old = Path("made/long/vision.mp4").read_bytes()
    Path("made/long/sample_outputs.json").unlink()
    assert generate().out.split() == ["made/long/vision.mp4"]
    assert [path.read_bytes() for path in Path("made/long").glob("vision.old-*")] == [old]


@pytest.mark.parametrize("name", ["long", "short", "fast", "control", "continued"])
def test_a_record_replays_with_the_values_it_holds(generate, cli, name):
    text = re.sub(r'(_path": ")/[^"]*/', r"\1", Path(f"made/{name}/sample_args.json").read_text())
    Path("record.json").write_text(text)
    assert cli("generate", "--no-guardrails", "-i", "record.json", "-o", "again.mp4").code == 0
    then, now = json.loads(text), json.loads(Path("again.json").read_text())
    assert all(then[key] == now[key] for key in ("num_frames", "fps", "precision_trace"))
    assert np.allclose(then["run"].get("action", 0), now["run"].get("action", 0), atol=0.05)

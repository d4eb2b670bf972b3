"""Files as the first release wrote them, in tests/data/version-1. Decoding and encoding have changed in their last
bits since, so a replay is close to the stored clip, not equal to it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from engine_rig import eventually, serving
from helpers import ROOT, decode


@pytest.fixture
def generate(cli, tmp_path):
    shutil.copytree(ROOT / "tests/data/version-1", tmp_path, dirs_exist_ok=True)
    return lambda *args: cli("generate", "--no-guardrails", *args)


def distance(one, other):
    return np.abs(decode(one).astype(int) - decode(other)).mean()


def trace(record):
    return json.loads(Path(record).read_text())["precision_trace"]


def test_a_mixed_batch_is_skipped_and_resumed(generate):
    old, batch = shutil.copytree("mixed", Path("old")), ("-i", "mixed.jsonl", "-o", "mixed")
    done = generate(*batch)
    assert (done.code, done.out) == (0, "") and "\nmade 0, skipped 3, failed 0 in " in done.err
    assert Path("mixed/metadata.jsonl").read_text().count("\n") == 3
    assert generate(*batch, "--set=max_new_tokens=3").err.count("another max_new_tokens") == 2
    Path("mixed/sampled/reasoner_text.txt").unlink()
    Path("mixed/clip/sample_outputs.json").unlink()
    assert generate(*batch).out.split() == ["mixed/sampled/reasoner_text.txt", "mixed/clip/vision.mp4"]
    assert Path("mixed/sampled/reasoner_text.txt").read_bytes() == (old / "sampled/reasoner_text.txt").read_bytes()
    assert distance("mixed/clip/vision.mp4", old / "clip/vision.mp4") < 2


def test_a_reasoner_record_replays(generate):
    assert generate("-i", "mixed/answer/sample_args.json", "-o", "again.txt").code == 0
    assert Path("again.txt").read_bytes() == Path("mixed/answer/reasoner_text.txt").read_bytes() != b""


@pytest.mark.parametrize(
    ("name", "flags", "labels"),
    [
        ("tuned", ("--config", "policy.yaml"), ["W8A8", "W8A8", "W8A16", "W8A16"]),
        ("int8", ("--model", "int8"), ["W8A16", "W8A8", "W8A8", "W8A16"]),
    ],
)
def test_a_tuned_policy_and_an_int8_checkpoint_give_their_clips_again(generate, name, flags, labels):
    assert "skipped 1" in generate("-i", "clip.json", *flags, "-o", f"{name}.mp4").err
    model = flags if name == "int8" else ()  # The record names the folder in which it lay then.
    for output, args in (("fresh", ("-i", "clip.json", *flags)), ("replay", ("-i", f"{name}.json", *model))):
        done = generate(*args, "-o", f"{output}.mp4")
        assert done.code == 0 and "will differ" not in done.err
        assert trace(f"{output}.json") == trace(f"{name}.json") == labels
    assert Path("fresh.mp4").read_bytes() == Path("replay.mp4").read_bytes()
    assert generate("-i", "clip.json", *flags, "--seed", 1, "-o", "other.mp4").code == 0
    assert distance("replay.mp4", f"{name}.mp4") < distance("other.mp4", f"{name}.mp4") / 3


def test_a_jobs_folder_is_served_and_its_queued_job_finished(generate, tmp_path):
    """It holds one request twice: finished, to be kept for a century, and still queued."""
    [stored] = (folder := tmp_path / "jobs").glob("*/video.mp4")
    content, [queued] = stored.read_bytes(), {path.name for path in folder.glob("video_*")} - {stored.parent.name}
    with serving("tiny-world", folder) as server:
        assert {job["id"] for job in server.http.get("/v1/videos").json()["data"]} == {stored.parent.name, queued}
        assert server.http.get(f"/v1/videos/{stored.parent.name}/content").content == content
        eventually(lambda: server.http.get(f"/v1/videos/{queued}").json()["status"] in ("completed", "failed"))
        Path("resumed.mp4").write_bytes(server.http.get(f"/v1/videos/{queued}/content").content)
    assert distance("resumed.mp4", stored) < 2

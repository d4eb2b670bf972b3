"""Inverse dynamics labels a whole video, in windows of the trained length."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from engine_rig import eventually, mp4, serving
from footage import save_video
from helpers import decode
from oracle import frames

from cosmos3 import Cosmos3Warning
from cosmos3.pipelines import inputs
from cosmos3.serve.service import Limits

ROBOT = dict(mode="inverse_dynamics", domain_name="pusht", image_size=256, num_inference_steps=2, guidance_scale=1)
VIDEO = frames(49, 32, 48)


@pytest.fixture
def label(checkpoints, load):
    pipe = load(checkpoints() / "dense")
    call = ROBOT | dict(image_size=None, action_canvas="size", height=32, width=48)  # No padding to encode.
    return lambda video, seed=0, **fields: pipe(
        "Push", video=video, seed=seed, noise_source="numpy", output_type="pt", **call | fields
    )


@pytest.fixture
def generate(cli, checkpoints):
    return lambda *args: cli("generate", "--model", checkpoints() / "dense", "--no-guardrails", *args)


def write_sample(count, **fields):
    save_video("in.mp4", np.stack(VIDEO[:count]), fps=24, lossless=True)
    Path("in.json").write_text(json.dumps(ROBOT | {"prompt": "Push", "vision_path": "in.mp4", "seed": 0} | fields))


@pytest.mark.parametrize(("count", "starts"), [(49, (0, 16, 32)), (36, (0, 16, 19)), (18, (0, 1))])
def test_each_row_is_that_of_a_whole_window_alone(label, count, starts):
    whole = label(VIDEO[:count])
    assert (whole.action[0].shape, len(whole.video), whole.record["num_frames"]) == ((count - 1, 2), count, count)
    for index, start in enumerate(starts):
        alone, first = label(VIDEO[start : start + 17], seed=index), 16 * index
        assert torch.equal(whole.action[0][first : start + 16], alone.action[0][first - start :])
        assert torch.equal(whole.video[first + 1 : start + 17], alone.video[first - start + 1 :])


def test_a_video_shorter_than_a_window_gets_no_rows_for_frames_that_it_lacks(label):
    with pytest.warns(Cosmos3Warning, match="has 7 frame.*17 are needed"):
        short = label(VIDEO[:7])
    assert len(short.video) == 7
    assert torch.equal(short.action[0], label(VIDEO[:7] + VIDEO[6:7] * 10).action[0][:6])


def test_a_file_is_labelled_as_planned_and_its_record_repeats_it(generate):
    write_sample(49, guidance_scale=2)
    (plan,) = generate("-i", "in.json", "--dry-run").lines
    done, again = generate("-i", "in.json", "-o", "one.mp4"), generate("-i", "one.json", "-o", "two.mp4")
    assert all(run.code == 0 and run.err.startswith("made 1,") for run in (done, again))
    for record in (plan, json.loads(Path("one.json").read_text())):
        assert (record["num_frames"], len(record["precision_trace"]), record["run"]["passes"]) == (49, 6, 12)
    assert np.shape(json.loads(Path("one.action.json").read_text())) == (48, 2) and len(decode("one.mp4")) == 49
    assert Path("one.action.json").read_text() == Path("two.action.json").read_text()
    assert "skipped 1" in generate("-i", "in.json", "-o", "one.mp4").err


@pytest.mark.parametrize(("fields", "count"), [({"num_frames": 17}, 17), ({"max_frames": 30}, 30)])
def test_a_cut_is_named(generate, fields, count):
    write_sample(49, **fields)
    done = generate("-i", "in.json", "--dry-run")
    assert done.lines[0]["num_frames"] == count and f"only the first {count} of its 49 frames" in done.err


@pytest.mark.parametrize("sample", [ROBOT | {"vision_path": "in.mp4"}, {"depth": "in.mp4", "height": 32, "width": 32}])
def test_the_limit_is_named(generate, sample):
    save_video("in.mp4", np.zeros((5004, 16, 16, 3), np.uint8), fps=24)
    Path("in.json").write_text(json.dumps(sample | {"num_inference_steps": 1}))
    done = generate("-i", "in.json", "--dry-run")
    assert f"only the first {done.lines[0]['num_frames']} of its 5004 frames" in done.err


def test_a_file_is_read_a_window_at_a_time(label, tmp_path, monkeypatch):
    read, counts = inputs.video_frames, []

    def counted(*args):
        counts.append(len(images := list(read(*args))))
        return iter(images)

    monkeypatch.setattr(inputs, "video_frames", counted)
    path = save_video(tmp_path / "in.mp4", np.stack(VIDEO[:23]), fps=24, lossless=True)
    assert torch.equal(label(path, action_chunk_size=4).action[0], label(VIDEO[:23], action_chunk_size=4).action[0])
    assert max(counts) == 5


def test_a_state_is_given_to_the_first_window_alone(label):
    with pytest.warns(Cosmos3Warning, match="action_state.*only the first"):
        stated = label(VIDEO[:9], action_chunk_size=4, action_state=[[0.5, 0.5]]).action[0]
    assert torch.equal(stated[4:], label(VIDEO[:9], action_chunk_size=4).action[0][4:])
    assert torch.equal(stated[:4], label(VIDEO[:5], action_chunk_size=4, action_state=[[0.5, 0.5]]).action[0])


def test_the_server_labels_a_whole_upload_within_its_limit(checkpoints, tmp_path):
    extra = {"action_mode": "inverse_dynamics", "domain_name": "pusht", "image_size": 256}
    data = {"prompt": "Push", "num_inference_steps": "1", "extra_params": json.dumps(extra)}
    with serving(checkpoints() / "dense", tmp_path, limits=Limits(frames=49)) as server:
        fits, long = (server.http.post("/v1/videos", data=data, files={"input_reference": mp4(n)}) for n in (49, 50))
        url = f"/v1/videos/{fits.json()['id']}"
        job = eventually(lambda: (job := server.http.get(url).json())["completed_at"] and job)
    assert (np.shape(job["action"]["data"]), len(job["precision_trace"])) == ((48, 2), 3)
    assert long.status_code == 400 and "50 frames, but this server's limit is 49" in long.text

"""A video keeps its speed, or a warning says that it does not."""

import json
import warnings
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from footage import save_video
from oracle import frames

from cosmos3 import Cosmos3Warning, InputError

VIDEO = frames(27, 32, 32)
QUICK = dict(num_inference_steps=1, guidance_scale=1, seed=0)
SIZE = dict(height=32, width=32)
ROBOT = dict(mode="inverse_dynamics", domain_name="pusht", image_size=256, action_chunk_size=4)
# Each way to give a video that is played.
USES = {
    "control": lambda path: SIZE | {"depth": path},
    "control with a default rate": lambda path: SIZE | {"wsm": path, "num_video_frames_per_chunk": 9},
    "continued": lambda path: SIZE | {"vision_path": path, "num_frames": 9},
    "labelled": lambda path: ROBOT | {"vision_path": path},
}


@pytest.fixture
def video(tmp_path):
    return lambda fps, images=VIDEO[:9]: save_video(tmp_path / f"{fps}.mp4", np.stack(images), fps=fps, lossless=True)


@pytest.fixture
def generate(cli, checkpoints):
    def run(samples, *args):
        Path("in.jsonl").write_text("\n".join(json.dumps(QUICK | {"prompt": "x"} | sample) for sample in samples))
        return cli("generate", "--model", checkpoints() / "dense", "--no-guardrails", "-i", "in.jsonl", *args)

    return run


@pytest.fixture
def pipe(checkpoints, load):
    return load(checkpoints() / "dense")


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("fps", [10, 36])
def test_the_rate_is_kept_where_none_is_set(generate, video, use, fps):
    done = generate([USES[use](video(fps))], "-o", "out.mp4")
    assert (done.code, json.loads(Path("out.json").read_text())["fps"]) == (0, fps) and "warning" not in done.err
    with av.open("out.mp4") as container:
        assert container.duration / av.time_base == pytest.approx(9 / fps, abs=0.01)


@pytest.mark.parametrize("use", USES)
def test_a_rate_that_is_set_is_used_with_a_warning(generate, video, use):
    sample = USES[use](video(10))
    done = generate([sample, sample | {"fps": 24}, sample | {"fps": 10.01}], "--dry-run")
    assert [plan["fps"] for plan in done.lines] == [10, 24, 10.01]
    assert done.err.count("warning") == 1 and "10.mp4: has 10 fps, but is played at 24, so 2.4x as fast" in done.err


@pytest.mark.parametrize("use", USES)
def test_resampling_equals_a_video_shot_at_that_rate(pipe, video, use):
    def run(path, **fields):
        with warnings.catch_warnings(action="error", category=Cosmos3Warning):
            return pipe("x", output_type="pt", **QUICK, **USES[use](path), **fields)

    resampled, shot = run(video(36, VIDEO), fps=12, resample_video=True), run(video(12, VIDEO[::3]))
    assert torch.equal(resampled.video, shot.video) and resampled.record["fps"] == 12
    assert use != "labelled" or torch.equal(resampled.action[0], shot.action[0])


def test_controls_of_two_rates_are_named_or_brought_in_step(pipe, video):
    call, fast = dict(prompt="x", output_type="latent", depth=video(12, VIDEO[::3]), **QUICK, **SIZE), video(36, VIDEO)
    with pytest.warns(Cosmos3Warning, match="36.mp4: has 36 fps, but is played at 12"):
        pipe(**call, seg=fast)
    assert torch.equal(pipe(**call, seg=fast, resample_video=True).video, pipe(**call, seg=call["depth"]).video)


def test_an_episode_at_another_rate_than_the_trained_one_is_named(generate, cli, video):
    sample = USES["labelled"](video(36))
    arm = generate([sample | {"domain_name": "bridge_orig_lerobot"}], "--dry-run")
    generate([sample], "--dry-run")
    tiny_world = cli("generate", "-i", "in.jsonl", "--dry-run")
    assert "has 36 fps, but the model learned these actions at 5" in arm.err
    assert "at 12, so a row covers 0.33x the usual time. Set fps to 12 and resample_video" in tiny_world.err
    assert tiny_world.lines[0]["fps"] == 36


def test_a_long_clip_keeps_the_rate_of_the_video_it_continues(pipe, video):
    rollout = pipe.rollout("x", num_frames=9, **QUICK, **SIZE)
    assert len(list(rollout.frames(2, video(10)))) == 13 and rollout.record["fps"] == 10


def test_a_rate_that_no_request_can_hold_is_refused(pipe, video):
    with pytest.raises(InputError, match="2000.mp4: has 2000 fps.*Set fps"):
        pipe("x", **QUICK, **USES["continued"](video(2000)))


def test_a_single_frame_has_no_rate(generate, cli, video):
    generate([USES["continued"](video(100, VIDEO[:1]))], "--dry-run")
    assert cli("generate", "-i", "in.jsonl", "--dry-run").lines[0]["fps"] == 12  # The default of tiny-world.


def test_resampling_needs_a_file(pipe):
    with pytest.warns(Cosmos3Warning, match="resample_video has no effect"):
        pipe("x", video=VIDEO[:5], resample_video=True, num_frames=9, **QUICK, **SIZE)

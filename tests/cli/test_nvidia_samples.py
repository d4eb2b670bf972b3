"""NVIDIA's own sample files, from a folder beside the checkout. Their media is never fetched."""

import json

import numpy as np
import pytest
from footage import save_video
from helpers import ROOT, decode
from oracle import frames

SAMPLES = ROOT.parent / "shared" / "samples"
pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="NVIDIA's sample files are not in ../shared/samples")

KEYS = ("mode", "num_inference_steps", "guidance_scale", "flow_shift", "num_frames", "fps", "height", "width")
# From each file, and the framework's defaults/<mode>/sample_args.json. None depends on the media.
EXPECTED = {
    "t2i.json": ("text2image", 50, 4, 3, 1, 24, 960, 960),
    "t2v.json": ("text2video", 35, 6, 10, 189, 24, 720, 1280),
    "t2vs.json": ("text2video", 35, 6, 10, 189, 24, 720, 1280),
    "i2v.json": ("image2video", 35, 6, 10, 189, 24, 720, 1280),
    "v2v.json": ("video2video", 35, 6, 10, 189, None, 720, 1280),
    "transfer_edge.json": ("video2video", 50, 3, 10, None, 30, None, None),
    "action_forward_dynamics_av.json": ("forward_dynamics", 30, 1, 10, 61, 10, None, None),
    "action_forward_dynamics_camera.json": ("forward_dynamics", 30, 1, 5, 61, 30, None, None),
    "action_inverse_dynamics_robot.json": ("inverse_dynamics", 30, 1, 10, None, 5, None, None),
    "action_policy_robot.json": ("policy", 30, 1, 10, 17, 5, None, None),
    "action_policy_batch.jsonl": ("policy", 30, 1, 10, 61, 10, None, None),
}


def samples_of(name):
    text = (SAMPLES / name).read_text()
    return [json.loads(line) for line in text.splitlines() if line] if name.endswith("l") else [json.loads(text)]


@pytest.mark.parametrize("name", EXPECTED)
def test_dry_run_gives_the_frameworks_values(checkpoints, cli, name):
    done = cli("generate", "--model", checkpoints() / "fp8", "-i", SAMPLES / name, "--dry-run")
    assert done.code == 0, done.err
    assert tuple(done.lines[0][key] for key in KEYS) == EXPECTED[name]
    assert [plan["prompt"] for plan in done.lines] == [sample.get("prompt") for sample in samples_of(name)]
    assert ("is not a local file" in done.err) == (not name.startswith("t2"))


@pytest.mark.parametrize("name", EXPECTED)
def test_it_runs_with_local_media_at_a_small_size(checkpoints, cli, tmp_path, name):
    sample = samples_of(name)[0] | {"name": "small", "num_steps": 1}
    save_video(tmp_path / "in.mp4", np.stack(frames(5, 32, 48)))
    frames(1, 32, 48)[0].save(tmp_path / "in.png")
    if "vision_path" in sample:
        sample["vision_path"] = "in.mp4" if sample["vision_path"].endswith(".mp4") else "in.png"
    if "action_chunk_size" in sample:
        sample |= {"image_size": 256, "action_path": str(SAMPLES / "av_traj_left.json")}
        if sample["model_mode"] == "inverse_dynamics":
            sample["action_chunk_size"] = 4
    else:
        sample |= {"height": 32, "width": 48} | ({} if name == "t2i.json" else {"num_frames": 9})
    if "edge" in sample:
        (tmp_path / "text.json").write_text('{"subject": "a cube"}')
        sample |= {"prompt_path": "text.json", "negative_prompt_file": "text.json", "num_video_frames_per_chunk": 5}
        sample["edge"]["control_path"] = "in.mp4"
    (tmp_path / "small.json").write_text(json.dumps(sample))
    done = cli("generate", "--model", checkpoints() / "fp8", "-i", "small.json", "-o", "out")
    assert done.code == 0, done.err
    record = json.loads((tmp_path / "out" / "small" / "sample_args.json").read_text())
    (made,) = (tmp_path / "out" / "small").glob("vision.*")
    assert decode(made).shape == (record["num_frames"], 32, 48, 3)
    assert record["negative_prompt"] == ('{"subject": "a cube"}' if "edge" in sample else "")

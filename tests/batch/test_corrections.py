"""A batch that the first release finished: tests/data/version-1/batch holds it as that release wrote it."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from footage import ffmpeg
from helpers import ROOT, SMALL_FLAGS, edit_json

BATCH = ROOT / "tests/data/version-1/batch"
COUNT = len((BATCH / "samples.jsonl").read_text().splitlines())
WRONG = {
    "long": "it labels 17 frames of a video that has 49",
    "short": "it labels 17 frames of a video that has 9",
    "fast": "it takes a video of 36 fps for one of 12.0",
    "control": "it takes a video of 10 fps for one of 12.0",
    "continued": "it takes a video of 10 fps for one of 12.0",
    "adobe": "it ignores the colour profile of adobe.png",
    "mirrored": "it ignores the mirroring of mirrored.mp4",
    "transparent": "it ignores any transparency in transparent.mov",
    "alpha-4": "it ignores the alpha in the header of alpha-4.safetensors",
    "no-spread": "it magnifies any motion in the constant columns of statistics.json",
    "still": "it does not read still.gif as the image that it is",
}
MOVING = f"{WRONG['control']}; it does not read moving.webp as the video that it is"
WRONG |= dict.fromkeys(("animated", "animated-control"), MOVING)


@pytest.fixture
def generate(cli, tmp_path):
    shutil.copytree(BATCH, tmp_path, dirs_exist_ok=True)
    return lambda *args: cli("generate", "--no-guardrails", "-i", "samples.jsonl", "-o", "made", *args)


def files():
    return {path: path.read_bytes() for path in Path("made").glob("*/*")}


def warned(done):
    pattern = r"made/(.*)/vision\.\w+: was made before a correction: (.*)\. Pass --overwrite"
    return dict(re.findall(pattern, done.err))


def test_it_is_skipped_and_only_wrong_results_are_named(generate):
    before, done = files(), generate()
    assert (done.code, done.out, files()) == (0, "", before) and f"skipped {COUNT}," in done.err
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
    assert done.code == 2 and done.err.count(f"was made with another {field}") == COUNT


def test_a_wrong_result_that_lacks_a_file_is_made_again_and_kept(generate):
    old = Path("made/long/vision.mp4").read_bytes()
    Path("made/long/sample_outputs.json").unlink()
    assert generate().out.split() == ["made/long/vision.mp4"]
    assert [path.read_bytes() for path in Path("made/long").glob("vision.old-*")] == [old]


@pytest.mark.parametrize("name", ["long", "short", "fast", "control", "continued", "adobe"])
def test_a_record_replays_with_the_values_it_holds(generate, cli, name):
    text = re.sub(r'(_path": ")/[^"]*/', r"\1", Path(f"made/{name}/sample_args.json").read_text())
    Path("record.json").write_text(text)
    done = cli("generate", "--no-guardrails", "-i", "record.json", "-o", "again.mp4")
    assert done.code == 0 and ("before a correction, so the output will differ" in done.err) == (name == "adobe")
    then, now = json.loads(text), json.loads(Path("again.json").read_text())
    assert all(then[key] == now[key] for key in ("num_frames", "fps", "precision_trace"))
    assert np.allclose(then["run"].get("action", 0), now["run"].get("action", 0), atol=0.05)


def as_version_1(cli, *args, **fields):
    """Make a result, and turn its record into the first release's. The batch's model cannot make these."""
    command = ("generate", "--no-guardrails", "--prompt", "x", "-o", "out.mp4", *args)
    assert cli(*command).code == 0
    edit_json(Path("out.json"), lambda record: (record["run"].pop("results_version"), record.update(fields)))
    return cli(*command)


@pytest.mark.parametrize("channels", [2, 6])
def test_a_sound_that_was_mixed_down_is_named(cli, checkpoints, channels):
    ffmpeg("-f", "lavfi", "-i", "sine=duration=0.3", "-ac", channels, "in.wav")
    flags = ("--set=enable_sound=true", "--set=sound_path=in.wav", *SMALL_FLAGS)
    done = as_version_1(cli, "--model", checkpoints("b") / "dense", *flags)
    assert "skipped 1" in done.err and ("too loud a downmix of in.wav" in done.err) == (channels == 6)


def test_a_distilled_checkpoints_old_default_size_is_skipped(cli, editable):
    steps = {"_class_name": "FlowMatchEulerDiscreteScheduler", "fixed_step_sampler_config": {"t_list": [1.0]}}
    (model := editable("dense")).joinpath("scheduler/scheduler_config.json").write_text(json.dumps(steps))
    done = as_version_1(cli, "--model", model, "--set=mode=text2video", "--num-frames", 1, height=720, width=1280)
    assert "skipped 1" in done.err and "it is at tier 720, but the checkpoint's own is 480" in done.err


@pytest.mark.parametrize("word", ["<|im_end|>", "<b>"])
def test_a_prompt_with_a_control_token_is_named(cli, checkpoints, word):
    done = as_version_1(cli, "--model", checkpoints() / "dense", f"--negative-prompt=a {word}", *SMALL_FLAGS)
    assert "skipped 1" in done.err and (f"it reads {word} in a prompt" in done.err) == (word != "<b>")

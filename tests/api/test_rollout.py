"""Closed loops, long clips, and the sample scripts that show them."""

import gc
import re
import runpy
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT, decode
from oracle import frames
from PIL import Image

from cosmos3 import Cosmos3Warning, InputError

POLICY = dict(domain_name="pusht", action_chunk_size=4, image_size=256, num_inference_steps=2)
CLIP = dict(height=32, width=32, num_frames=9, num_inference_steps=2)
VIEWS = frames(3, 32, 32)


@pytest.fixture
def pipe(checkpoints, load):
    return load(checkpoints() / "fp8")


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(type(owner), name)
    monkeypatch.setattr(type(owner), name, lambda *args: calls.append(name) or original(*args))
    return calls


def test_a_rollout_acts_as_calls_do_but_reads_the_prompt_once_and_decodes_nothing(pipe, monkeypatch):
    calls = [pipe("Push.", image=view, mode="policy", seed=5 + index, **POLICY) for index, view in enumerate(VIEWS)]
    reads, decodes = (
        count_calls(monkeypatch, pipe.engine.model.reasoner, "read"),
        count_calls(monkeypatch, pipe.engine.model.video, "decode"),
    )
    rollout = pipe.rollout("Push.", seed=5, **POLICY)
    for view, call in zip(VIEWS, calls, strict=True):
        assert np.array_equal(rollout.act(view), call.action[0])
    assert (len(reads), len(decodes)) == (1, 0)
    assert np.array_equal(rollout.predicted_video(), calls[-1].video)
    assert len(rollout.predicted_video()) == 5


def test_a_state_changes_the_actions_and_is_no_part_of_them(pipe):
    one, other = (pipe.rollout("Push.", seed=0, **POLICY).act(VIEWS[0], state) for state in ([0, 1], [1, 0]))
    assert one.shape == (4, 2) and not np.allclose(one, other)


def test_a_long_clip_continues_each_chunk_from_the_last(pipe):
    first = pipe("Rain.", seed=3, **CLIP).video
    second = pipe("Rain.", video=first[-5:], seed=4, **CLIP).video
    assert np.array_equal(list(pipe.rollout("Rain.", seed=3, **CLIP).frames(2)), [*first, *second[5:]])
    assert len(list(pipe.rollout("Rain.", condition_frame_indexes_vision=[0], **CLIP).frames(2, VIEWS[0]))) == 17


def test_a_long_clip_of_actions_is_the_image_and_its_steps(pipe):
    rollout, rows = pipe.rollout("Push.", image=VIEWS[0], seed=3, **POLICY), np.linspace(-1, 1, 18).reshape(9, 2)
    with pytest.warns(Cosmos3Warning, match="the last 1 rows do not fill a chunk"):
        made = list(rollout.frames([rows[:3], rows[3:]]))
    assert np.array_equal(made, [rollout.frame, *rollout.step(rows)]) and len(made) == 9


def test_a_long_clip_holds_no_more_as_it_grows(pipe):
    def alive():
        gc.collect()
        return sum(type(item) in (torch.Tensor, Image.Image) for item in gc.get_objects())

    held = [alive() for index, _ in enumerate(pipe.rollout("Rain.", **CLIP).frames(6)) if index in (12, 28)]
    assert held[1] <= held[0]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda pipe: pipe.rollout("x", enable_sound=True), "enable_sound does not apply to a rollout"),
        (lambda pipe: pipe.rollout("x").act(VIEWS[0]), "domain_name is None"),
        (lambda pipe: pipe.rollout("x", **POLICY).act(VIEWS[0], [1, 2, 3]), "action_state: row 0 has 3 values"),
        (lambda pipe: pipe.rollout("x", **CLIP).save("never.mp4", 0), "chunks is empty"),
        (
            lambda pipe: next(pipe.rollout("x", condition_frame_indexes_vision=[1], **CLIP).frames(2)),
            "must be the first",
        ),
    ],
)
def test_bad_rollouts_are_refused(pipe, use, message):
    with pytest.raises(InputError, match=message):
        use(pipe)


@pytest.fixture
def script(tmp_path, monkeypatch, capsys):
    def run(name, *args):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *args])
        monkeypatch.setattr(sys, "path", list(sys.path))
        runpy.run_path(str(ROOT / "samples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_tiny_world_follows_its_actions(script):
    predicted, still = map(float, re.findall(r"([\d.]+) px", script("follow_actions.py")))
    assert predicted < still / 5


def test_the_closed_loop_moves_the_ball_right(script, tmp_path):
    x, y = map(float, re.findall(r"x=([\d.]+) y=([\d.]+)", script("closed_loop.py"))[-1])
    assert x > 33 and abs(y - 30) < 10
    assert Image.open(tmp_path / "expected.gif").size == (64, 64)


def test_the_long_clip_script_writes_every_chunk(script, tmp_path):
    script("long_clip.py")
    assert decode(tmp_path / "long_clip.mp4").shape == (65, 64, 64, 3)


def test_the_planner_reaches_its_goals(script):
    assert "1 of 1 in the model, 1 in the true simulator" in script("plan_to_goal.py", "1")

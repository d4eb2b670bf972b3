"""Long clips as request fields. The oracle is the same chunks, asked for one by one."""

import json
import warnings

import numpy as np
import pytest

from cosmos3 import Cosmos3Pipeline
from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.source import locate
from cosmos3.cli import main
from cosmos3.engine.guardrail import Guardrail
from cosmos3.errors import Cosmos3Warning, InputError
from cosmos3.media.read import read_video
from cosmos3.pipelines.resolve import resolve, warn_if_untrained
from cosmos3.request.profile import ModelProfile
from cosmos3.request.sizes import nvidia_sizes
from cosmos3.request.sources import parse_source

QUICK = dict(num_inference_steps=2, noise_source="numpy")
PROMPTS = ["A red ball moves right.", "A red ball rises."]
PUSH = dict(mode="forward_dynamics", domain_name="pusht", image_size=256, num_inference_steps=2, noise_source="numpy")


@pytest.fixture(scope="module")
def pipe():
    pipe = Cosmos3Pipeline.from_pretrained("tiny-world", enable_safety_checker=False)
    pipe.set_progress_bar_config(disable=True)
    return pipe


@pytest.fixture(scope="module")
def clip(pipe):
    return pipe(PROMPTS[0], seed=9, **QUICK).video


def resolved(model="tiny-world", **fields):
    return resolve(parse_source(fields, "s"), "files", open_checkpoint(locate(model, None)).profile)


@pytest.mark.parametrize("start", ["text", "image", "video"])
def test_it_equals_its_chunks_made_one_by_one(pipe, clip, start):
    media = {"text": {}, "image": dict(image=clip[0]), "video": dict(video=clip)}[start]
    frames = pipe(PROMPTS[0], seed=3, **media, **QUICK).video
    for seed in (4, 5):
        frames += pipe(PROMPTS[1], seed=seed, video=frames[-5:], **QUICK).video[5:]
    long = pipe(None, chunk_prompts=PROMPTS, num_chunks=3, seed=3, **media, **QUICK).video
    assert len(long) == 41 and np.array_equal(np.stack(long), np.stack(frames))


def test_forward_dynamics_follows_any_number_of_rows(pipe, clip):
    rows = np.random.default_rng(0).uniform(-1, 1, (21, 2))
    frames = pipe("Push.", image=clip[0], actions=rows[:16], seed=3, **PUSH).video
    held = np.concatenate([rows[16:], rows[[-1] * 11]])
    frames += pipe("Push.", image=frames[-1], actions=held, seed=4, **PUSH).video[1:]
    long = pipe("Push.", image=clip[0], actions=rows, max_frames=5000, seed=3, **PUSH)
    assert len(long.video) == 22 and np.array_equal(np.stack(long.video), np.stack(frames[:22]))
    with pytest.raises(InputError, match="has 21 rows, but the clip needs 32"):
        pipe("Push.", image=clip[0], actions=rows, num_chunks=2, **PUSH)
    with pytest.raises(InputError, match="has 21 rows.*set max_frames"):
        pipe("Push.", image=clip[0], actions=rows, **PUSH)


def test_records_of_a_table_replay_and_are_skipped(tmp_path, clip, capsys):
    clip[0].save(tmp_path / "a.png")
    (tmp_path / "a.json").write_text(json.dumps([[0.5, 0]] * 18))
    (tmp_path / "t.csv").write_text(
        "name,prompt,chunk_prompts.2,num_chunks,mode,image,action_path,domain_name,max_frames\n"
        'turn,A red ball falls.,"A red ball, rising.",3\n'
        "push,Push.,Push on.,,forward_dynamics,a.png,a.json,pusht,100\n"
    )
    command = ["generate", "-i", str(tmp_path / "t.csv"), "-o", str(tmp_path / "out"), "--steps", "2"]
    assert main(command) == 0 == main(command)
    assert "made 0, skipped 2" in capsys.readouterr().err
    for name, count, prompt in (("turn", 41, "A red ball, rising."), ("push", 19, "Push on.")):
        record, again = tmp_path / "out" / name / "sample_args.json", tmp_path / f"{name}.mp4"
        with warnings.catch_warnings(action="error", category=Cosmos3Warning):
            assert main(["generate", "-i", str(record), "-o", str(again), "--no-guardrails"]) == 0
        assert again.read_bytes() == record.with_name("vision.mp4").read_bytes()
        stored = json.loads(record.read_text())
        assert (stored["num_frames"], stored["chunk_prompts"][1]) == (count, prompt)
        assert len(read_video(str(again), 100, "first", None)) == count


@pytest.mark.parametrize(
    ("fields", "frames", "chunks"),
    [
        (dict(num_chunks=1), 17, 1),
        (dict(chunk_prompts=PROMPTS), 29, 2),
        (dict(num_chunks=3, num_frames=13, num_conditional_frames=1), 37, 3),
        (dict(num_frames=33, num_video_frames_per_chunk=17), 33, 3),
        (dict(num_frames=33, num_video_frames_per_chunk=17, num_chunks=2), 29, 2),
    ],
)
def test_lengths(fields, frames, chunks):
    request = resolved(**fields)
    assert (request.num_frames, request.num_chunks) == (frames, chunks)
    assert resolved(**request.to_fields()) == request


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(num_chunks=1, chunk_prompts=PROMPTS), "2 prompts for 1 chunk"),
        (dict(num_chunks=2, num_frames=1), "text2image makes no long clips"),
        (dict(num_chunks=2, num_frames=5), "leaves a chunk no new frame"),
        (dict(num_chunks=2, num_conditional_frames=4), "must be 4k\\+1"),
        (dict(num_chunks=500), "past 5001. Ask for 416 chunks"),
        (dict(num_chunks=2, enable_sound=True), "has no sound"),
        (dict(num_chunks=2, rollout=True), "not several chunks"),
        (dict(num_chunks=2, depth="a.mp4"), "as long as its control"),
        (dict(num_chunks=2, model="tiny-sim"), "is causal"),
    ],
)
def test_refusals(fields, message):
    with pytest.raises(InputError, match=message):
        resolved(**fields)


def test_the_guardrail_reads_every_chunks_prompt():
    class Checker:
        def check_text_safety(self, prompt):
            return prompt != "blocked"

    guardrail = Guardrail(Checker())
    assert not guardrail.refusals([resolved(prompt="fine")])
    with pytest.raises(InputError, match="blocked this prompt"):
        guardrail.check_prompt(resolved(chunk_prompts=["fine", "blocked"]))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(height=256, width=256), "256x256 is far from the sizes that tiny-world was trained on.*64x64"),
        (dict(num_frames=49), "49 frames at once are far more than the 17.*num_chunks"),
        (dict(num_frames=5), "far fewer"),
    ],
)
def test_a_size_far_from_the_trained_ones_is_warned_of(pipe, fields, message):
    with pytest.warns(Cosmos3Warning, match=message):
        pipe("A ball.", num_inference_steps=1, guidance_scale=1, output_type="latent", **fields)


def test_a_transfer_is_told_to_shorten_its_chunk():
    request = resolved(depth="a.mp4", height=256, width=256, num_video_frames_per_chunk=901)
    with pytest.warns(Cosmos3Warning, match="Lower num_video_frames_per_chunk"):
        warn_if_untrained(request, ModelProfile("Nano", trained_sizes=nvidia_sizes("768")))


@pytest.mark.parametrize(
    ("height", "width", "frames", "is_far"),
    [
        (720, 1280, 189, False),
        (256, 256, 401, False),
        (1024, 1024, 1, False),
        (720, 1280, 401, True),
        (2160, 3840, 1, True),
    ],
)
def test_nvidias_own_sizes_are_not(height, width, frames, is_far):
    with warnings.catch_warnings(record=True, action="always") as caught:
        warn_if_untrained(
            resolved(height=height, width=width, num_frames=frames),
            ModelProfile("Nano", trained_sizes=nvidia_sizes("768")),
        )
    assert len(caught) == is_far

"""Image editing, given sound, actions in a robot's own units, and the DROID policies."""

import json
import shutil
import warnings

import numpy as np
import oracle
import pytest
import torch
from episodes import first_chunk, observe
from footage import ffmpeg, listen
from helpers import decode
from oracle import frames, relative_l2
from scipy.spatial.transform import Rotation

from cosmos3 import Cosmos3Warning, InputError
from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.source import locate
from cosmos3.media.read import read_sound
from cosmos3.pipelines import loop
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.observations import DROID_CAMERAS, Droid
from cosmos3.pipelines.resolve import read_inputs, resolve
from cosmos3.request.sources import parse_source
from tests.pipelines.test_transfer import modular

IMAGE = frames(1, 32, 48)[0]
ARM = dict(domain_name="bridge_orig_lerobot", action_chunk_size=4, image_size=256, num_inference_steps=2, seed=0)
LOW, HIGH = np.linspace(-0.3, 0.1, 10), np.linspace(0.2, 1.0, 10)


@pytest.fixture
def pipe(checkpoints, load):
    return load(checkpoints("b") / "dense")


def test_editing_matches_diffusers_given_the_frameworks_layout(checkpoints, pipe):
    """diffusers cannot edit. Its transfer of one frame is the same sequence, once the target is a tick later."""
    theirs = modular(checkpoints("b") / "dense")
    segment = theirs._prepare_vision_segment
    theirs._prepare_vision_segment = lambda mrope_offset, **rest: segment(
        mrope_offset=mrope_offset + (not rest["condition_frame_indexes"]), **rest
    )
    call = dict(prompt="Make it red", height=32, width=48, num_inference_steps=3, use_system_prompt=False)
    expected = theirs(**call, control_videos={"seg": [IMAGE]}, generator=torch.manual_seed(0), output_type="pt")
    ours = pipe(**call, mode="image2image", image=IMAGE, add_resolution_template=False, seed=0, output_type="pt")
    assert relative_l2(ours.video, expected.get("videos")) < 1e-4


def test_an_edit_keeps_the_images_shape(checkpoints, cli, tmp_path):
    frames(1, 100, 300)[0].save(tmp_path / "in.png")
    flags = ("--prompt", "x", "--image", "in.png", "--num-frames", 1, "--dry-run")
    (plan,) = cli("generate", "--model", checkpoints() / "dense", *flags).lines
    assert (plan["mode"], plan["height"], plan["width"], plan["flow_shift"]) == ("image2image", 160, 512, 5)


def tone(path, hertz=440, seconds=1.0):
    ffmpeg("-f", "lavfi", "-i", f"sine={hertz}:sample_rate=44100:duration={seconds}", path)
    return str(path)


@pytest.mark.parametrize("suffix", [".wav", ".flac", ".mp3"])
def test_sound_is_resampled_spread_and_padded(tmp_path, suffix):
    sound = read_sound(tone(tmp_path / f"tone{suffix}", seconds=0.5), 16000, 2, 16000)
    expected = np.sin(2 * np.pi * 440 * np.arange(8000) / 16000) / 8  # FFmpeg's sine has this amplitude.
    assert sound.shape == (2, 16000) and not sound[:, 8600:].any()
    assert np.abs(sound[:, 800:7200] - expected[800:7200]).max() < 0.01


def test_a_given_sound_is_kept_and_steers_the_video(checkpoints, pipe, tmp_path):
    call = dict(mode="audio_image2video", image=IMAGE, height=32, width=48, num_frames=9, fps=10, seed=0)
    low, high = (tone(tmp_path / f"{hertz}.wav", hertz) for hertz in (200, 3000))
    out, other = (pipe("x", **call, num_inference_steps=2, sound_path=path, output_type="pt") for path in (low, high))
    codec = oracle.load(checkpoints("b") / "dense").sound_tokenizer
    with torch.no_grad():
        expected = codec.decode(codec.encode(torch.tensor(listen(low, 16000)[None, :, :14400])).latent_dist.mean)[0]
    assert relative_l2(out.sound, expected) < 1e-2
    assert relative_l2(out.video[1:], other.video[1:]) > 1e-4
    assert listen(out.save(tmp_path / "out.mp4"), 16000).shape[1] >= 14400


def test_bad_sounds_are_refused(checkpoints, load, pipe, tmp_path):
    (text := tmp_path / "words.wav").write_text("words")
    call = dict(prompt="x", mode="audio_image2video", image=IMAGE, sound_path=text)
    with pytest.raises(InputError, match="words.wav: is not a readable sound"):
        pipe(**call)
    with pytest.raises(InputError, match="has no encoder"):
        load(checkpoints("a") / "dense")(**call)


@pytest.mark.parametrize(
    ("method", "statistics"),
    [
        (None, {"q01": LOW, "q99": HIGH}),
        ("quantile_rot", {"global": {"q01": LOW - 1, "q99": HIGH}, "global_raw": {"q01": LOW, "q99": HIGH}}),
        ("minmax", {"global": {"min": LOW, "max": HIGH}}),
        ("meanstd", {"mean": (LOW + HIGH) / 2, "std": (HIGH - LOW) / 2}),
    ],
)
def test_raw_actions_are_converted_in_and_out(pipe, tmp_path, method, statistics):
    (file := tmp_path / "stats.json").write_text(json.dumps(statistics, default=list))
    raw, call = dict(action_stats_path=file, action_normalization=method), dict(ARM, image=IMAGE, output_type="latent")

    def follow(rows, **fields):
        return pipe("x", mode="forward_dynamics", actions=np.stack(rows), **call, **fields).video

    scaled = follow([np.full(10, value) for value in (-1.0, 1.0, 0.0, 1.0)])
    assert relative_l2(follow([LOW, HIGH, (LOW + HIGH) / 2, HIGH], **raw), scaled) < 1e-5
    normalised, converted = (pipe("x", mode="policy", **call, **fields).action[0].numpy() for fields in ({}, raw))
    assert np.allclose(converted, LOW + (normalised + 1) / 2 * (HIGH - LOW), atol=1e-5)


def read(checkpoint, **fields):
    given = parse_source(ARM | {"mode": "forward_dynamics"} | fields, "test")
    return read_inputs(resolve(given, "files", checkpoint.profile, "image"), checkpoint, Inputs([IMAGE]))


def test_values_that_look_raw_get_a_warning(pipe):
    checkpoint, turns = pipe.engine.model.checkpoint, Rotation.from_rotvec(np.linspace(-0.05, 0.05, 12).reshape(4, 3))
    poses = np.hstack([np.full((4, 3), 0.01), turns.as_matrix().swapaxes(1, 2).reshape(4, 9)[:, :6]])
    arm = np.hstack([poses, np.ones((4, 1))]).round(4)
    with pytest.warns(Cosmos3Warning, match="look raw .every row holds an exact rotation.*action_stats_path"):
        read(checkpoint, actions=arm)
    with pytest.warns(Cosmos3Warning, match="look raw .one is 310"):
        read(checkpoint, domain_name="pusht", actions=[[200, 310]] * 4)
    with warnings.catch_warnings(action="error"):
        read(checkpoint, actions=2 * (arm - LOW) / (HIGH - LOW) - 1)
        read(checkpoint, domain_name="av", actions=poses)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(actions=[[0] * 7] * 4), "row 0 has 7 values, but must have 10. Write 4 rows, each of a pose"),
        (dict(actions=[[0] * 10] * 3), "has 3 rows, but action_chunk_size is 4"),
        (dict(actions=[[float("nan")] * 10] * 4), "rows of finite numbers"),
        (dict(actions=[[1e300] * 10] * 4), "other than finite numbers"),
        (dict(), "needs actions"),
        (dict(mode="policy", action_stats_path={"q01": [0] * 9, "q99": [1] * 9}), "'q01', a list of 10 numbers"),
        (dict(mode="policy", action_stats_path={"q01": [1] * 10, "q99": [0] * 10}), "negative spread"),
    ],
)
def test_bad_actions_are_refused(pipe, tmp_path, fields, message):
    if "action_stats_path" in fields:
        (tmp_path / "stats.json").write_text(json.dumps(fields["action_stats_path"]))
        fields = fields | {"action_stats_path": tmp_path / "stats.json"}
    with pytest.raises(InputError, match=message):
        read(pipe.engine.model.checkpoint, **fields)


def test_a_python_action_record_repeats_without_warnings(checkpoints, pipe, cli, tmp_path):
    IMAGE.save(path := tmp_path / "in.png")
    out = pipe("x", mode="forward_dynamics", image=path, actions=torch.linspace(-1, 1, 40).view(4, 10), **ARM)
    out.save(tmp_path / "record.json")
    done = cli("generate", "--model", checkpoints("b") / "dense", "-i", "record.json", "-o", "again.mp4")
    assert done.code == 0 and "effect" not in done.err and "differ" not in done.err
    assert np.array_equal(decode(tmp_path / "again.mp4"), decode(out.save(tmp_path / "first.mp4")))


OBSERVATION = {
    "prompt": "Lift the cup",
    "observation/image": np.asarray(frames(1, 54, 64)[0]),
    "observation/joint_position": np.arange(7.0),
    "observation/gripper_position": 0.25,
}


def test_droid_runs_as_nvidias_server_does(checkpoints, load):
    model = load(checkpoints() / "dense").engine.model
    request, inputs = observe(OBSERVATION, model.checkpoint)
    assert (request.num_inference_steps, request.guidance_scale, request.flow_shift, request.fps) == (4, 3, 5, 15)
    chunk = first_chunk(model, request, inputs)
    assert chunk.texts.positive.startswith("Lift the cup. This video contains concatenated views")
    assert chunk.texts.positive.endswith("2.0 seconds long and is of 15 FPS. This video is of 544x736 resolution.")
    vision, action = chunk.streams
    assert (vision.latents.shape[2:], action.length, action.clean) == ((9, 33, 40), 33, (0,))
    assert action.latents[0, :8].tolist() == [0, 1, 2, 3, 4, 5, 6, 0.75]
    assert action.positions(0, model.config)[0, 0] == vision.positions(0, model.config)[0, 0]

    small = {"action_chunk_size": 4, "image_size": 256, "num_inference_steps": 1}
    request, inputs = observe(OBSERVATION, model.checkpoint, parse_source(small, "test"))
    loop.step(model, [state := loop.prepare(model, request, inputs)])
    reply = load(checkpoints() / "dense").rollout(seed=0, **small).act(OBSERVATION)
    rows = state.streams[1].latents[1:].numpy()
    assert reply.dtype == np.float32 and np.allclose(reply, np.hstack([rows[:, :7], 1 - rows[:, 7:8]]))


def test_droid_on_edge_takes_json_an_interval_and_the_manifest(checkpoints, tmp_path):
    path = shutil.copytree(checkpoints("edge") / "dense", tmp_path / "edge")
    manifest = {"action_chunk_size": 16, "conditioning_fps": 10.0, "domain_name": "droid_lerobot"}
    (path / "checkpoint.json").write_text(json.dumps({"policy": manifest}))
    checkpoint = open_checkpoint(locate(path))
    request, _ = observe(OBSERVATION | {"seed": np.int64(9)}, checkpoint)
    assert (request.action_caption, request.guidance_interval) == ("json", (960, 1001))
    assert (request.action_chunk_size, request.fps, request.seed) == (16, 10, 9)
    assert resolve(parse_source({"mode": "wam"}, "test"), "files", checkpoint.profile, "image").fps == 10
    assert (
        resolve(parse_source({"mode": "wam", "domain_name": "av"}, "test"), "files", checkpoint.profile, "image").fps
        == 24
    )


def test_droid_poses_compose_as_scipys_do(checkpoints):
    turns, shifts = Rotation.random(33, rng=0), np.random.default_rng(0).normal(size=(33, 3))
    observation = OBSERVATION | {"observation/eef_pos": shifts[0], "observation/eef_quat": turns[0].as_quat()}
    checkpoint = open_checkpoint(locate(checkpoints() / "dense"))
    request, _ = observe(observation, checkpoint, parse_source({"raw_action_dim": 10}, "test"))
    rows = np.hstack([shifts, turns.as_matrix().swapaxes(1, 2).reshape(33, 9)[:, :6], np.zeros((33, 1))])
    assert np.allclose(request.action_state[0][:9], rows[0, :9], atol=1e-6)
    turn, position = turns[0], shifts[0]
    for index, row in enumerate(Droid.actions(request, rows[1:]), 1):
        turn, position = turn * turns[index], position + turn.apply(shifts[index])
        assert np.allclose(row[:3], position, atol=1e-4) and row[7] == 1
        assert Rotation.from_quat(row[3:7]).approx_equal(turn, atol=1e-5)


BYTES = OBSERVATION["observation/image"]
DARK = BYTES // 40


@pytest.mark.parametrize("names", [["image"], DROID_CAMERAS])
@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        *((BYTES.astype(kind) / 255, BYTES) for kind in ("float16", "float32", "float64")),
        *((BYTES.astype(kind), BYTES) for kind in ("float32", "int64")),
        ((BYTES / 255).tolist(), BYTES),
        (DARK.astype("float32"), DARK),
        (np.where(BYTES > 127, 1.04, -0.03), (BYTES > 127).astype("uint8") * 255),  # As a resize overshoots.
        (BYTES > 127, (BYTES > 127).astype("uint8") * 255),
    ],
)
def test_a_picture_of_any_type_is_seen_as_its_bytes(checkpoints, names, sent, meant):
    checkpoint = open_checkpoint(locate(checkpoints() / "dense"))
    blind = {key: value for key, value in OBSERVATION.items() if key != "observation/image"}

    def seen(image):
        return observe(blind | {f"observation/{name}": image for name in names}, checkpoint)[1].frames[0]

    assert np.array_equal(seen(sent), seen(meant))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observation/image": BYTES / 127.5 - 1}, "image holds float64 from -"),
        ({"observation/image": (BYTES.astype("float32") - 115) / 58}, "image holds float32 from -"),
        ({"observation/image": BYTES.astype("uint16") * 257}, "image holds uint16 from"),
        ({"prompt": None}, "prompt must be a text"),
        ({"observation/image": np.zeros((3, 8, 8))}, r"image has shape \[3, 8, 8\]"),
        ({"observation/joint_position": [0] * 6}, "Give rows of 7 values"),
        ({"observation/joint_position": [[0] * 7, [0]]}, "must be an array of finite numbers"),
        ({"observation/gripper_position": "open"}, "must be an array of finite numbers"),
    ],
)
def test_bad_observations_are_refused(checkpoints, change, message):
    with pytest.raises(InputError, match=message):
        observe(OBSERVATION | change, open_checkpoint(locate(checkpoints() / "dense")))

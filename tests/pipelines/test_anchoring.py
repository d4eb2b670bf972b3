"""Per-frame motion on Sim-Bimanual, read back with SGLang's functions."""

import hashlib
import json
import math
import os
import shutil
from types import SimpleNamespace

import msgpack
import msgspec
import numpy as np
import pytest
import torch
from engine_rig import serving
from episodes import IMAGE, with_conditioning, with_statistics
from hypothesis import given
from hypothesis import strategies as st
from sglang_oracle import SIMULATION, definitions
from websockets.sync.client import connect

from cosmos3 import Cosmos3Env
from cosmos3.checkpoint.causal import MANIFEST, read_row_layout
from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.source import locate
from cosmos3.errors import Cosmos3Warning, InputError
from cosmos3.pipelines.anchoring import Anchor
from cosmos3.pipelines.modes import causal_actions

POSES = (0, 9, 34)  # Their first columns: the ego's, and the wrists'.
GRIPPERS = [33, 58]
PRESENT = {
    "agibotworld": [*range(18), *range(33, 43), 58],
    "camera_pose": range(9),
    "hand_pose": [*range(33), *range(34, 58)],
}
SIZE = {"height": 32, "width": 64}
CENTIMETRE = np.zeros(59)  # The right wrist's, along x, with its gripper 5 cm open.
CENTIMETRE[[9, 33]] = 0.01, 0.05


@pytest.fixture(scope="module")
def root(checkpoints, tmp_path_factory):
    return with_statistics(checkpoints() / "bimanual", tmp_path_factory.mktemp("anchoring") / "model")


@pytest.fixture(scope="module")
def theirs(root):
    names = "ROT6D_IDENTITY CAMERA_EMBODIMENT UNIFIED_ACTION_DIM UnifiedNormalizer resolve_export_file"
    scope = {"msgspec": msgspec, "math": math, "os": os, "json": json, "hashlib": hashlib}
    dreams = definitions("configs/models/dits/cosmos_dreams.py", *names.split(), "load_unified_normalizer", **scope)
    contract = SimpleNamespace(normalizer=SimpleNamespace(source={"artifact_path": "stats.json"}))
    normalizer = dreams.load_unified_normalizer(root, contract)
    frustum = definitions(f"{SIMULATION}/frustum.py")

    def poses(rows, column):
        """Of every frame, the first included, in the world. SGLang reads whichever pose comes first."""
        stats = {"offset": normalizer.offset[column:], "scale": normalizer.scale[column:]}
        return frustum.recover_unified_camera_poses(torch.as_tensor(rows)[:, column:], **stats).numpy()

    return SimpleNamespace(normalizer=normalizer, poses=poses)


def start(root, embodiment="agibotworld"):
    checkpoint = open_checkpoint(locate(root))
    return Anchor(read_row_layout(checkpoint.source, checkpoint.profile, embodiment))


@pytest.fixture(scope="module")
def starts(root):
    return {name: start(root, name) for name in PRESENT}


@pytest.fixture
def seen(monkeypatch):
    """The rows that reach the model."""
    rows, make = [], causal_actions._action_stream

    def watch(*args):
        stream = make(*args)
        rows.extend([] if stream.is_null else stream.latents[:, :59].tolist())
        return stream

    monkeypatch.setattr(causal_actions, "_action_stream", watch)
    return rows


def random_motion(count, seed):
    """Rows, and each pose's steps as matrices."""
    rng = np.random.default_rng(seed)
    rows, steps = rng.uniform(-0.03, 0.03, (count, 59)), np.tile(np.eye(4), (len(POSES), count, 1, 1))
    for column, own in zip(POSES, steps, strict=True):
        turns = torch.from_numpy(rng.normal(0, 0.2, (count, 3, 3)))
        own[:, :3, :3], own[:, :3, 3] = torch.matrix_exp(turns - turns.mT), rows[:, column : column + 3]
        rows[:, column + 3 : column + 9] = own[:, :3, :2].swapaxes(1, 2).reshape(count, 6)
    return rows, steps


@given(st.lists(st.integers(0, 21), min_size=1, max_size=5), st.integers(0, 99), st.sampled_from(list(PRESENT)))
def test_any_split_gives_the_rows_that_sglang_reads_as_that_motion(starts, theirs, lengths, seed, name):
    motion, steps = random_motion(sum(lengths) + 1, seed)
    anchor, parts = starts[name], []
    for part in np.split(motion, np.cumsum(lengths)):
        anchor.follow(-part)  # A fork.
        made, anchor = anchor.follow(part)
        parts.append(made)
    rows = np.concatenate(parts)
    assert np.array_equal(rows, starts[name].follow(motion)[0])
    for column, own in zip(POSES[: 1 if name == "camera_pose" else 3], steps, strict=False):
        poses = theirs.poses(rows, column)
        np.testing.assert_allclose(np.linalg.inv(poses[:-1]) @ poses[1:], own, atol=1e-5)
    present = np.isin(range(59), PRESENT[name])
    positions = ~np.isin(range(59), np.add.outer(POSES, range(9)))
    expected = np.array([theirs.normalizer.normalize(row) for row in motion.tolist()]) * present
    np.testing.assert_allclose(rows[::16], expected[::16], atol=1e-6)
    np.testing.assert_allclose(rows[:, positions], expected[:, positions], atol=1e-6)


@pytest.mark.parametrize("name", PRESENT)
def test_the_first_idle_row_is_sglangs(root, starts, theirs, name):
    stored = json.loads((root / "transformer/config.json").read_text())[MANIFEST]["conditioning"]["layout"]
    layout = SimpleNamespace(fields=[SimpleNamespace(**field) for field in stored["fields"]])
    assert starts[name].follow([None])[0][0] == pytest.approx(theirs.normalizer.identity_row(layout, embodiment=name))


@given(st.integers(1, 33), st.booleans())
def test_idling_holds_the_poses_and_the_grippers(starts, theirs, count, is_motion):
    motion, _ = random_motion(count, count)
    given = motion if is_motion else starts["agibotworld"].follow(motion)[0]
    rows, _ = starts["agibotworld"].follow([*given, *[None] * 20], is_motion)
    for column in POSES:
        poses = theirs.poses(rows, column)
        assert np.abs(poses[count:] - poses[count]).max() < 1e-5 < np.abs(poses[count] - poses[0]).max()
    assert (rows[count:, GRIPPERS] == rows[count - 1, GRIPPERS]).all()


def test_an_older_export_idles_as_in_sglang_but_holds_its_gripper(editable):
    fields = [{"name": "move", "offset": 0, "size": 3}, {"offset": 3, "size": 6, "representation": "rot6d_columns"}]
    layout = {"fields": [*fields, {"name": "gripper", "offset": 9, "size": 1}]}
    transform = {"type": "affine", "forward_clamp": False, "offset": [0] * 10, "scale": [1] * 10}
    raw = {"domain_id": 4, "raw_action_dim": 10, "layout": layout, "normalizer": {"transform": transform}}
    adapter = "runtime/entrypoints/openai/realtime/adapters/cosmos_dreams_realtime_adapter.py"
    idle = definitions(adapter, "ROT6D_COLUMNS", "idle_action_row").idle_action_row(SimpleNamespace(**raw))
    anchor = start(with_conditioning(editable("bimanual-raw"), embodiments={"pusht": raw}), "pusht")
    assert anchor.follow([None, [0.5] * 10, None])[0].tolist() == [idle, [0.5] * 10, [*idle[:9], 0.5]]


def test_a_centimetre_held_in_an_environment_gives_32_in_32_frames(root, load, theirs, seen):
    env = Cosmos3Env(load(root), "A robot.", image=IMAGE, **SIZE)
    env.reset(seed=0)
    for _ in range(4):
        env.step(CENTIMETRE)
    assert theirs.poses(seen, 9)[32, :3, 3] == pytest.approx([0.32, 0, 0], abs=1e-5)
    assert env.rollout.record["action_format"] == "motion"


def test_a_clip_steps_and_forks_give_the_model_the_same_rows(root, load, starts, seen):
    motion, _ = random_motion(24, 0)
    expected, _ = starts["agibotworld"].follow(motion.astype(np.float32).tolist())
    fields = {"image": IMAGE, "seed": 0, **SIZE}
    load(root)("A robot.", actions=motion, action_format="motion", output_type="latent", **fields)
    rollout = load(root).rollout("A robot.", action_format="motion", **fields)
    rollout.step(motion[:11])
    rollout.fork().step(motion[11:])
    rollout.predict([motion[11:]])
    rollout.step(motion[11:])
    load(root).rollout("A robot.", **fields).step(expected)  # Without the field, they pass as they are.
    assert np.array_equal(seen, np.concatenate([expected, expected, expected[8:], expected[8:], expected]))


@pytest.fixture(scope="module")
def play(root, tmp_path_factory):
    def play(chunks, script=None, held=None, **fields):
        init = {"type": "init", "prompt": "A robot.", "size": "64x32", "max_chunks": chunks, **fields}
        with connect(server.url.replace("http", "ws") + "/v1/realtime_video/generate") as socket:
            socket.send(msgpack.packb(init | {"condition_inputs": {"action_rows": script}}))
            if held is not None:
                socket.send(msgpack.packb({"type": "event", "kind": "action", "payload": held}))
            assert not [message for message in socket if message.startswith(b"\x82\xa4type\xa5error")]

    with serving(root, tmp_path_factory.mktemp("jobs")) as server:
        yield play


@pytest.mark.parametrize("fields", [{}, {"action_format": "motion"}])
def test_a_live_session_idles_where_its_script_ended(play, starts, seen, fields):
    motion = [CENTIMETRE.tolist()] * 5
    expected, _ = starts["agibotworld"].follow(motion + [None] * 19)
    play(3, motion if fields else expected[:5].tolist(), **fields)
    np.testing.assert_allclose(seen, expected, atol=1e-6)


def test_a_row_held_in_a_live_session_is_motion_unless_it_is_called_normalised(play, theirs, seen):
    play(8, held=CENTIMETRE.tolist())
    along_x = theirs.poses(seen, 9)[:, 0, 3]
    assert along_x[-1] - along_x[-33] == pytest.approx(0.32, abs=1e-5)
    play(4, held=CENTIMETRE.tolist(), action_format="normalized")
    assert seen[-1] == pytest.approx(CENTIMETRE)


def test_rows_of_the_other_kind_are_noticed(root, load, starts, tmp_path):
    with pytest.warns(Cosmos3Warning, match="set action_format to normalized"):
        starts["agibotworld"].follow([np.full(59, 0.9)])
    (path := tmp_path / "actions.json").write_text(json.dumps({"action": [[0] * 59] * 4}))
    with pytest.raises(InputError, match="holds normalised rows, but action_format is motion"):
        load(root)("A robot.", action_path=path, action_format="motion", **SIZE)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"normalizer": {"source": {"artifact_path": "../stats.json"}}}, "outside the checkpoint"),
        ({"normalizer": {"source": {"artifact_path": "gone.json"}}}, "gone.json"),
        ({"layout": {"fields": [], "pose_convention": "backward_framewise"}}, "pose_convention"),
    ],
)
def test_a_manifest_that_cannot_say_how_is_refused(root, tmp_path, fields, message):
    with pytest.raises(InputError, match=message):
        start(with_conditioning(shutil.copytree(root, tmp_path / "model"), **fields))

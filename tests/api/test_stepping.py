"""Stepping, forks and plans: on a pipeline, an engine and replicas, with either kind of checkpoint."""

import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from engine_rig import Rig, eventually, load_model, picture
from hypothesis import given, settings
from hypothesis import strategies as st

from cosmos3 import Cosmos3Engine, Cosmos3Pipeline, GenerationError, InputError
from cosmos3.engine.interface import Overloaded
from cosmos3.model import streams
from cosmos3.pipelines import loop
from cosmos3.pipelines.footprint import Footprint
from tests.cluster.test_replicas import gate, start  # noqa: F401

ORDINARY = dict(domain_name="pusht", action_chunk_size=4, image_size=256, num_inference_steps=2)
KINDS = {"ordinary": ("dense", ORDINARY), "causal": ("bimanual-raw", dict(window_frames=4, sink_frames=1))}
IMAGE = picture(size=(32, 32))
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (64, 2)).astype(np.float32)


@pytest.fixture(scope="module", params=["ordinary", "causal"])
def world(request, checkpoints, load):
    """Dense, as shared passes may flip a rounding in native steps. `frames` are those of three chunks."""
    path, fields = KINDS[request.param]
    path = checkpoints() / path

    def begin(owner=None, prompt="Push.", **more):
        return (owner or load(path)).rollout(prompt, **{"image": IMAGE, "seed": 3} | fields | more)

    chunk = begin().chunk_shape[0]
    rows = ACTIONS[: 3 * chunk]
    made = dict(first=begin().frame, frames=begin().step(rows))
    return SimpleNamespace(path=path, fields=fields, start=begin, chunk=chunk, rows=rows, **made)


@pytest.fixture(scope="module")
def engine(world):
    with Cosmos3Engine.from_pretrained(world.path, enable_safety_checker=False, max_queue=2) as engine:
        yield engine


@pytest.fixture(params=["pipeline", "engine"])
def owner(request, world, load):
    return load(world.path) if request.param == "pipeline" else request.getfixturevalue("engine")


def assert_close(frames, expected):
    """A shared pass sums in another order."""
    assert frames.shape == expected.shape
    assert np.abs(frames.astype(int) - expected).max() <= 1


def test_steps_on_an_ordinary_checkpoint_are_calls_that_start_from_the_last_frame(checkpoints, load):
    pipe, frame, expected = load(checkpoints() / "fp8"), IMAGE, []
    for index, rows in enumerate(ACTIONS[:8].reshape(2, 4, 2)):
        video = pipe("Push.", mode="forward_dynamics", image=frame, actions=rows, seed=3 + index, **ORDINARY).video
        expected, frame = [*expected, *video[1:]], video[-1]
    rollout = pipe.rollout("Push.", image=IMAGE, seed=3, **ORDINARY)
    assert np.array_equal(rollout.frame, IMAGE)
    assert np.array_equal(rollout.step(ACTIONS[:8]), expected)
    assert np.array_equal(rollout.frame, frame) and rollout.record["seed"] == 4


@pytest.mark.parametrize("first", [dict(image=IMAGE), dict(height=32, width=32)], ids=["image", "text"])
def test_steps_on_a_causal_checkpoint_are_one_call_with_all_the_actions(checkpoints, load, first):
    pipe, chunks = load(checkpoints() / "bimanual-raw"), ACTIONS[:40].reshape(5, 8, 2)
    expected, rollout = (
        pipe("Push.", actions=ACTIONS[:40], seed=3, **first).video,
        pipe.rollout("Push.", seed=3, **first),
    )
    assert np.array_equal([rollout.frame, *np.concatenate([rollout.step(rows) for rows in chunks])], expected)
    assert np.array_equal(list(rollout.frames(chunks)), expected)
    with pytest.raises(InputError, match="Give actions as chunks"):
        next(pipe.rollout("Push.", num_frames=9, **first).frames(2))


def test_frames_keep_their_size_when_the_output_lies_nearer_another_canvas(checkpoints, load):
    rollout = load(checkpoints() / "dense").rollout("Push.", image=picture(size=(793, 898)), **ORDINARY)
    assert rollout.step(ACTIONS[:8]).shape == (8, 288, 256, 3)
    assert {frame.size for frame in rollout.frames(ACTIONS[:8].reshape(2, 4, 2))} == {(256, 288)}


@settings(max_examples=5)
@given(cuts=st.lists(st.floats(0, 1), max_size=5))
def test_rows_may_come_in_any_portions(world, cuts):
    rollout, given, made = world.start(), 0, []
    for part in np.split(world.rows, sorted(int(cut * len(world.rows)) for cut in cuts)):
        made += list(rollout.step(part))
        given += len(part)
        assert len(made) == given // world.chunk * world.chunk
    assert np.array_equal(made, world.frames)


def test_a_row_may_be_a_list_an_array_or_a_tensor(world):
    rollout, forms = world.start(), (np.ndarray.tolist, list, torch.from_numpy, lambda row: [row])
    made = [rollout.step(forms[index % 4](row)) for index, row in enumerate(world.rows[: world.chunk])]
    assert np.array_equal(np.concatenate(made), world.frames[: world.chunk])


def test_a_fork_goes_on_alike_and_leaves_its_parent_untouched(world, owner):
    parent, cut = world.start(owner), world.chunk + 1
    assert np.array_equal(parent.step(world.rows[:cut]), world.frames[: world.chunk])
    with parent.fork() as other:
        assert not np.array_equal(other.step(-world.rows[cut:]), world.frames[world.chunk :])
    same = parent.fork()
    assert np.array_equal(parent.step(world.rows[cut:]), world.frames[world.chunk :])
    parent.close()
    assert np.array_equal(same.step(world.rows[cut:]), world.frames[world.chunk :])


def test_reset_starts_again_and_takes_a_new_start(world, owner):
    image = np.array(IMAGE)
    rollout = world.start(owner, image=image)
    image[:] = 0
    rollout.step(world.rows[: world.chunk + 1], prompt="Pull.")
    assert np.array_equal(rollout.reset(), world.first)
    assert np.array_equal(rollout.step(world.rows), world.frames)
    new = dict(image=picture(1, (32, 32)), prompt="Pull.", seed=9)
    rollout.reset(**new)
    assert np.array_equal(rollout.step(world.rows), world.start(**new).step(world.rows))


def test_plans_share_their_passes_and_give_the_frames_of_forks(world, owner, monkeypatch):
    rollout, cut = world.start(owner), world.chunk + 1
    rollout.step(world.rows[:cut])
    plans = np.stack([world.rows[cut:] * scale for scale in (1, -1, 0)])
    expected = np.stack([rollout.fork().step(plan) for plan in plans])
    sizes, velocities = [], loop.velocities
    monkeypatch.setattr(loop, "velocities", lambda *args: sizes.append(len(args[1])) or velocities(*args))
    assert_close(rollout.predict(plans), expected)
    assert set(sizes) == {3}
    assert_close(rollout.predict(plans, only_last=True), expected[:, -1])
    assert np.array_equal(rollout.step(world.rows[cut:]), world.frames[world.chunk :])


def test_a_new_prompt_holds_from_the_next_chunk_on(world, owner):
    rollout, chunk = world.start(owner), world.chunk
    rollout.step(world.rows[:chunk])
    at_once = rollout.fork().step(world.rows[chunk:], prompt="Pull it back.")
    assert not len(rollout.step([], prompt="Pull it back."))
    assert np.array_equal(rollout.step(world.rows[chunk:]), at_once)
    assert not np.array_equal(at_once, world.frames[chunk:]) and rollout.record["prompt"] == "Pull it back."


BAD = [
    (lambda r: r.step([[0, 0], [0, 0, 0]]), "actions: row 1 has 3 values, but must have 2"),
    (lambda r: r.step([0.0] * 8), "row 0 has 8 values"),
    (lambda r: r.step([[0, 0]] * 20 + [[0, np.nan]], prompt="Pull."), "row 20 holds something other than finite"),
    (lambda r: r.step(torch.tensor([np.inf, 0])), "finite numbers"),
    (lambda r: r.step(np.zeros((2, 2, 2))), "finite numbers"),
    (lambda r: r.step("left"), "not an array of rows"),
    (lambda r: r.step(None), "not an array of rows"),
    (lambda r: r.step(np.zeros((5001, 2))), "the limit is 5000"),
    (lambda r: r.step([0, 0], prompt=["Pull."]), "prompt is"),
    (lambda r: r.predict([]), "1 to 1024"),
    (lambda r: r.predict(np.zeros((2, 1, 2))), "plans end 2 rows into a chunk"),
    (lambda r: r.predict([[[0, 0]], [[0, 0]] * 2]), "one length"),
    (lambda r: r.predict(np.zeros((2, 3, 5))), r"plans\[0\]: row 0 has 5 values"),
    (lambda r: r.reset("missing.png", seed=1), "missing.png"),
    (lambda r: r.reset(seed=-1), "seed is -1"),
]


def test_bad_input_names_its_cause_and_changes_nothing(world, owner):
    rollout, cut = world.start(owner), world.chunk + 1
    rollout.step(world.rows[:cut])
    for use, message in BAD:
        with pytest.raises(InputError, match=message):
            use(rollout)
    assert np.array_equal(rollout.step(world.rows[cut:]), world.frames[world.chunk :])
    rollout.close()
    for use in (lambda: rollout.step([0, 0]), lambda: rollout.predict([world.rows]), rollout.reset, rollout.fork):
        with pytest.raises(InputError, match="rollout is closed"):
            use()


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("dense", ORDINARY, "image is missing"),
        ("dense", ORDINARY | dict(image=IMAGE, domain_name="libero"), "raw_action_dim must be set"),
        ("dense", ORDINARY | dict(image=IMAGE, seed=2**64 - 1), r"past 2\*\*64"),
        ("bimanual-raw", dict(image=IMAGE, num_frames=9), "num_frames does not apply to steps"),
    ],
)
def test_a_rollout_that_cannot_step_says_why(checkpoints, load, name, fields, message):
    with pytest.raises(InputError, match=message):
        load(checkpoints() / name).rollout("Push.", **fields).step(ACTIONS[:8])


def test_a_checkpoint_that_follows_controls_cannot_step(checkpoints):
    engine = Cosmos3Engine.from_pretrained(checkpoints() / "sim-transfer", enable_safety_checker=False)
    with engine, pytest.raises(InputError, match="follows a control video"):
        engine.rollout("Push.").reset()


def test_without_a_window_a_step_past_the_limit_changes_nothing(editable, load):
    ((path := editable("bimanual-raw")) / "config.json").write_text("{}")
    rollout = load(path).rollout("Push.", image=IMAGE, seed=3)
    rollout.step(ACTIONS[:9])
    expected = rollout.fork().step(ACTIONS[9:16])
    with pytest.raises(InputError, match=r"would reach 905 frames.* 901 at most"):
        rollout.step(np.zeros((895, 2)))
    assert np.array_equal(rollout.step(ACTIONS[9:16]), expected)


def test_a_step_that_fails_half_way_changes_nothing(world, owner, monkeypatch):
    rollout = world.start(owner)
    rollout.step(world.rows[: world.chunk])
    left, velocities = [rollout.record["num_inference_steps"] + 1], loop.velocities

    def failing(*args):
        left[0] -= 1
        return [[v * (np.nan if left[0] < 0 else 1) for v in own] for own in velocities(*args)]

    with monkeypatch.context() as patch, pytest.raises(GenerationError, match="not finite"):
        patch.setattr(loop, "velocities", failing)
        rollout.step(-world.rows)
    assert np.array_equal(rollout.step(world.rows[world.chunk :]), world.frames[world.chunk :])


def test_the_guardrail_sees_each_new_prompt_and_every_frame(world):
    prompts, blocks = [], []
    checker = SimpleNamespace(
        check_text_safety=lambda text: prompts.append(text) or text != "Bad.",
        check_video_safety=lambda frames: None if blocks else 255 - frames,
    )
    rollout, chunk = world.start(Cosmos3Pipeline.from_pretrained(world.path, safety_checker=checker)), world.chunk
    made = [rollout.step(world.rows[:chunk])]
    with pytest.raises(InputError, match="blocked this prompt"):
        rollout.step(world.rows[:chunk], prompt="Bad.")
    blocks.append(True)
    with pytest.raises(GenerationError, match="blocked the generated video"):
        rollout.predict([world.rows], only_last=True)
    with pytest.raises(GenerationError, match="blocked the generated video"):
        rollout.step(world.rows)
    blocks.clear()
    made.append(rollout.step(world.rows[chunk:]))
    assert np.array_equal(255 - np.concatenate(made), world.frames) and prompts == ["Push.", "Bad."]


def test_a_long_episode_holds_no_more_as_it_grows(world):
    def alive():
        streams._positions.cache_clear()  # It is bounded, but takes long to fill.
        gc.collect()
        return sum(type(item) in (torch.Tensor, loop.State) for item in gc.get_objects())

    rollout, held = world.start(), []
    for count in (3, 3):
        for _ in range(count):
            rollout.step(world.rows[: world.chunk])
        held.append((alive(), len(rollout.record["precision_trace"])))
    assert held[1][0] <= held[0][0] and held[1][1] == held[0][1]


def test_steps_wait_for_room_where_other_calls_are_refused(world, engine, gate):  # noqa: F811
    *rollouts, hasty = [world.start(engine) for _ in range(6)]
    for rollout in (*rollouts, hasty):
        rollout.reset()
    hasty._timeout = 0.05
    before = engine.stats()
    with ThreadPoolExecutor(len(rollouts)) as pool:
        steps = [pool.submit(rollout.step, world.rows) for rollout in rollouts]
        eventually(lambda: sum(engine.stats()[f"requests_{name}"] for name in ("waiting", "running")) == 2)
        with pytest.raises(Overloaded):
            engine.chat("What moves?")
        with pytest.raises(GenerationError, match="waited for room"):
            hasty.step(world.rows)
        gate.open.set()
        for step in steps:
            assert_close(step.result(), world.frames)
    done = {name: count - before[name] for name, count in engine.stats().items()}
    assert done["request_steps_total"] > done["steps_total"]


def test_closing_stops_a_step_on_another_thread(world, owner, gate):  # noqa: F811
    rollout = world.start(owner)
    with ThreadPoolExecutor(1) as pool:
        step = pool.submit(rollout.step, world.rows)
        assert gate.reached.wait(120)
        rollout.close()
        gate.open.set()
        with pytest.raises(InputError, match="rollout is closed"):
            step.result()


@pytest.fixture
def without_collector():
    """Memory on a GPU cannot wait for the cycle collector."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def histories_are_counted_and_freed(owner):
    def held():
        return owner.stats()["memory_rollouts_bytes"]

    rollout = owner.rollout("Push.", image=IMAGE, seed=3)
    rollout.step(ACTIONS)
    one, fork = held(), rollout.fork()
    assert one > 0 and owner.stats()["memory_reserved_bytes"] >= one
    rollout.predict([ACTIONS[:8]] * 2)
    fork.step(ACTIONS[:8])
    assert one < held()
    with pytest.raises(InputError):
        fork.step([0, 0, 0])
    rollout.close()
    eventually(lambda: 0 < held() <= one)
    del fork
    eventually(lambda: owner.stats()["memory_reserved_bytes"] == 0)


def test_an_engine_counts_histories_until_they_are_closed_or_dropped(checkpoints, without_collector):
    with Cosmos3Engine.from_pretrained(checkpoints() / "bimanual-raw", enable_safety_checker=False) as engine:
        histories_are_counted_and_freed(engine)
        rollout, budget = engine.rollout("Push.", image=IMAGE), engine.engine.budget
        rollout.reset()
        fork = rollout.fork()
        fork.step(ACTIONS[:8])
        budget.room = budget.held
        with pytest.raises(GenerationError, match="Open rollouts hold .* Close some"):
            rollout.step(ACTIONS[:8])
        fork.close()
        assert len(rollout.step(ACTIONS[:8])) == 8


def test_on_replicas_a_rollout_stays_with_its_history(checkpoints, load, start, without_collector):  # noqa: F811
    replicas = start(path := checkpoints() / "bimanual-raw")
    histories_are_counted_and_freed(replicas)
    expected = load(path).rollout("Push.", image=IMAGE, seed=3).step(ACTIONS[:16])
    rollouts = [replicas.rollout("Push.", image=IMAGE, seed=3) for _ in range(2)]
    for rollout in rollouts:
        assert np.array_equal([*rollout.step(ACTIONS[:8]), *rollout.fork().step(ACTIONS[8:16])], expected)
    lost, kept = sorted(rollouts, key=lambda rollout: rollout.record["run"]["replica"])
    replicas.engine.members[0].replica.close()
    with pytest.raises(GenerationError, match="history is gone: the replica that held it has stopped"):
        lost.step(ACTIONS[:8])
    assert np.array_equal(kept.step(ACTIONS[8:16]), expected[8:])
    replicas.sleep()
    replicas.wake_up()
    with pytest.raises(GenerationError, match="history is gone: the replica that held it slept"):
        kept.step(ACTIONS[:8])
    lost.reset()
    assert np.array_equal(lost.step(ACTIONS[:16]), expected)


def test_on_replicas_an_ordinary_rollout_outlives_its_replica(checkpoints, load, start):  # noqa: F811
    replicas = start()
    rollout = replicas.rollout("Push.", image=IMAGE, seed=3, **ORDINARY)
    first = rollout.step(ACTIONS[:4])
    replicas.engine.members[rollout.record["run"]["replica"]].replica.close()
    expected = load(checkpoints() / "fp8").rollout("Push.", image=IMAGE, seed=3, **ORDINARY).step(ACTIONS[:8])
    assert np.array_equal([*first, *rollout.step(ACTIONS[4:8])], expected)


def test_each_sample_of_a_causal_request_claims_a_history(checkpoints):
    rig, fields = Rig(load_model(checkpoints() / "bimanual-raw")), dict(domain_name="pusht", num_frames=33)
    some, more = (rig.tasks[rig.media(n=n, height=32, width=32, **fields)] for n in (1000, 1001))
    history = Footprint(rig.model.checkpoint, rig.model.placement, some.job.request, 0).history
    assert more.claim.own - some.claim.own >= history > 0

"""The Gymnasium environments, under Gymnasium's own checker and beside its own vector environment."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from engine_rig import picture
from gymnasium.spaces import Box
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode

import cosmos3
from cosmos3 import Cosmos3Env, Cosmos3VectorEnv, InputError
from cosmos3.media.lerobot import Episode, open_dataset
from cosmos3.media.read import video_frames
from cosmos3.pipelines import loop
from tests.api.test_stepping import IMAGE, assert_close, engine, owner, world  # noqa: F401
from training.scenes import Scene, render

# ruff: noqa: F811


def scene(generator):
    return picture(int(generator.integers(100)), (32, 32))


@pytest.mark.filterwarnings("error::UserWarning", "ignore:.*not having a spec")
def test_gymnasium_accepts_it(world, owner):
    check_env(Cosmos3Env(owner, "Push.", image=scene, render_mode="rgb_array", **world.fields))


@pytest.mark.filterwarnings("error::UserWarning:gymnasium", "ignore:.*not having a spec")
def test_gymnasium_accepts_tiny_sim_without_an_image(load):
    check_env(Cosmos3Env(load("tiny-sim"), "Push the red ball."))


def test_it_gives_the_frames_of_a_rollout_and_the_users_verdicts(world, load):
    env = Cosmos3Env(
        load(world.path),
        "Push.",
        image=IMAGE,
        reward=lambda observation, action: observation.mean() - action.sum(),
        terminated=lambda observation: np.array_equal(observation, world.frames[2 * world.chunk - 1]),
        max_episode_steps=3,
        action_space=Box(-1, 1, (world.chunk, 2)),
        **world.fields,
    )
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(world.rows[: world.chunk])
    assert np.array_equal(env.reset(seed=3)[0], world.first)
    for index, (rows, frames) in enumerate(zip(np.split(world.rows, 3), np.split(world.frames, 3), strict=True)):
        with pytest.raises(InputError, match="action has shape"):
            env.step(rows[0])
        with pytest.raises(InputError, match="Resize it"):
            env.reset(options={"image": picture(size=(64, 32))})
        observation, *verdicts, info = env.step(rows)
        assert np.array_equal(observation, frames[-1]) and np.array_equal(info["frames"], frames)
        assert verdicts == [frames[-1].mean() - rows.sum(), index == 1, index == 2]
    with pytest.raises(gymnasium.error.ResetNeeded, match="reached max_episode_steps, 3"):
        env.step(rows)


@pytest.fixture(scope="module")
def sim(load):
    return load("tiny-sim")


@pytest.mark.parametrize(
    ("world", "mode"),
    [*(("ordinary", mode) for mode in AutoresetMode), ("causal", AutoresetMode.NEXT_STEP)],
    indirect=["world"],
)
def test_the_vector_form_is_gymnasiums_own_in_shared_passes(world, load, monkeypatch, mode):
    pipe, settings = load(world.path), dict(image=scene, max_episode_steps=2, **world.fields)
    settings["reward"] = lambda observation, action: action[0]
    ours = Cosmos3VectorEnv(pipe, "Push.", num_envs=2, autoreset_mode=mode, **settings)
    theirs = gymnasium.vector.SyncVectorEnv([lambda: Cosmos3Env(pipe, "Push.", **settings)] * 2, autoreset_mode=mode)
    assert np.array_equal(ours.reset(seed=np.int64(5))[0], theirs.reset(seed=5)[0])
    steps = {AutoresetMode.NEXT_STEP: 4, AutoresetMode.SAME_STEP: 3, AutoresetMode.DISABLED: 2}[mode]
    actions = np.random.default_rng(0).uniform(-1, 1, (steps, 2, 2)).astype(np.float32)
    expected = [theirs.step(action) for action in actions]
    sizes, velocities = [], loop.velocities
    monkeypatch.setattr(loop, "velocities", lambda *args: sizes.append(len(args[1])) or velocities(*args))
    for action, (observations, *verdicts, info) in zip(actions, expected, strict=True):
        with pytest.raises(InputError, match="must have"):
            ours.step(action[:1])
        got = ours.step(action)
        assert_close(got[0], observations)
        assert np.array_equal(got[1:4], verdicts) and got[4].keys() == info.keys()
    assert set(sizes) == {2}
    if mode == AutoresetMode.DISABLED:
        ours.reset(options={"reset_mask": np.array([True, False])})
        with pytest.raises(gymnasium.error.ResetNeeded, match=r"\[1\] have ended"):
            ours.step(action)


def test_each_of_a_vector_has_its_own_scene_and_a_mask_resets_some(world, load):
    images = np.stack([picture(seed, (32, 32)) for seed in (1, 2)])
    envs = Cosmos3VectorEnv(load(world.path), ["A.", "B."], num_envs=2, image=list(images), **world.fields)
    first, second = (world.start(image=image).frame for image in images)
    assert np.array_equal(envs.reset(seed=np.array([7, 3]), options={"lerobot_new_rollout": True})[0], [first, second])
    assert envs.np_random_seed == (7, 3) and envs.call("task_description") == ("A.", "B.")
    options = {"reset_mask": np.array([False, True]), "image": images[::-1], "prompt": ["C.", "D."]}
    assert np.array_equal(envs.reset(options=options)[0], [first, first])
    assert envs.call("task") == ("A.", "D.") and "reset_mask" in options
    assert np.array_equal(envs.envs[0].reset()[0], first)
    for given, message in (
        (dict(seed=[1]), "seed has 1 entries for 2"),
        (dict(seed=0.5), "seed is 0.5"),
        (dict(options={"prompt": ["A."] * 3}), "prompt has 3 entries"),
        (dict(options={"prompt": "A.", "imag": 0}), "Did you mean 'image'"),
    ):
        with pytest.raises(InputError, match=message):
            envs.reset(**given)


def test_an_episodes_options_end_with_it(sim):
    env = Cosmos3Env(sim, "Push the red ball.")
    plain = env.reset(seed=1)[0]
    env.reset(options={"image": picture(size=(64, 64)), "prompt": "Push the blue square."})
    assert np.array_equal(env.reset(seed=1)[0], plain)


def stored(folder):
    """Each episode's frames, tasks and columns."""
    dataset = open_dataset(folder)
    for number in dataset.episodes:
        episode = Episode(dataset, number)
        columns = {key: episode.numbers(key).squeeze().tolist() for key in dataset.info.features if "next." in key}
        frames = np.stack(list(video_frames(str(episode))))
        yield SimpleNamespace(frames=frames, tasks=episode.tasks(), actions=episode.numbers("action"), columns=columns)


def test_a_rollout_keeps_what_it_stepped_and_a_fork_its_own(sim, tmp_path):
    rollout = sim.rollout("Push the red ball.", seed=0, keep_episodes=True)
    rows = np.linspace([-1, 1], [1, -1], 9, dtype=np.float32)
    frames = [rollout.frame, *rollout.step(rows[:6])]
    rollout.fork().step(-rows[:2])
    rollout.predict([rows[:2]])
    frames += list(rollout.step(rows[6:], prompt="Push it."))
    rollout.reset()
    rollout.reset()
    rollout.step(rows[:4])
    whole, short = stored(cosmos3.save_episodes(rollout.episodes, tmp_path / "set"))
    assert np.array_equal(whole.actions, [*rows[:8], rows[7]]) and len(short.frames) == 5
    assert whole.tasks == ["Push the red ball."] * 4 + ["Push it."] * 5
    distances = np.abs(whole.frames[:, None] - np.array(frames, float)).mean((2, 3, 4))
    assert distances.diagonal().max() < 3 < distances[0, 1]  # The video's coding, and one frame's motion.
    assert distances[-1].argmin() == 8
    for episodes, name, message in (
        (rollout.episodes, "set", "exists"),
        (sim.rollout("Push.").episodes, "new", "keep_episodes=True"),
        ([*rollout.episodes, replace(rollout.episodes[0], fps=5)], "new", "a dataset for each kind"),
    ):
        with pytest.raises(InputError, match=message):
            cosmos3.save_episodes(episodes, tmp_path / name)


def test_an_environment_keeps_rewards_and_success(sim, tmp_path):
    envs = Cosmos3VectorEnv(
        sim,
        "Push the red ball.",
        num_envs=2,
        image=render(Scene("red", "ball", torch.tensor([[32.0, 30.0]])))[0],
        reward=lambda frame, action: action[0],
        success=lambda frame: frame[:, 54:, 0].max() > 200,
        observe=lambda frame: {"pixels": frame, "agent_pos": frame.mean((0, 1))},
        max_episode_steps=2,
        keep_episodes=True,
    )
    assert envs.reset(seed=0)[0] in envs.observation_space
    observations, _, terminated, _, info = envs.step(np.array([[1, 0], [-0.5, 0]]))
    assert observations["agent_pos"].shape == (2, 3)
    assert terminated.tolist() == info["is_success"].tolist() == [True, False]
    envs.step(np.array([[1, 0], [-0.25, 0]]))
    won, lost = stored(cosmos3.save_episodes(envs.episodes, tmp_path / "set"))
    ends = [False] * 3 + [True] * 2
    assert won.columns == {"next.reward": [0, 0, 0, 1, 0], "next.success": ends, "next.done": ends}
    assert lost.columns["next.reward"] == [0, 0, 0, -0.5, 0, 0, 0, -0.25, 0]
    assert lost.columns["next.done"] == [False] * 4 + ends and not any(lost.columns["next.success"])


def test_without_gymnasium_only_making_one_fails(monkeypatch):
    monkeypatch.setattr(cosmos3, "find_spec", lambda name: None)
    exec("from cosmos3 import *", names := {})
    with pytest.raises(InputError, match=r"cosmos3\[gym\]"):
        names["Cosmos3Env"](None, "Push.", image=IMAGE)


def test_a_copy_steps_by_itself_on_the_same_weights(world, owner):
    env = Cosmos3Env(owner, "Push.", image=IMAGE, action_space=Box(-1, 1, (world.chunk, 2)), **world.fields)
    first, second, third = np.split(world.rows, 3)
    env.reset(seed=3)
    env.step(first)
    branch = copy.deepcopy(gymnasium.wrappers.TimeLimit(env, 5))
    branch.reset(seed=4)
    copy.deepcopy(env).step(third)
    for each in (copy.deepcopy(env), env):
        assert np.array_equal(each.step(second)[0], world.frames[2 * world.chunk - 1])
        each.close()
    branch.step(first)
    assert branch.unwrapped.rollout._engine is owner.engine


def test_a_registered_task_holds_the_pipeline(world, load, monkeypatch):
    monkeypatch.setattr(gymnasium.envs.registration, "registry", {})
    task = dict(pipe=load(world.path), prompt="Push.", image=IMAGE, **world.fields)
    entry_points = dict(entry_point="cosmos3:Cosmos3Env", vector_entry_point="cosmos3:Cosmos3VectorEnv")
    gymnasium.register("Push-v0", **entry_points, max_episode_steps=1, kwargs=task)
    env, envs = gymnasium.make("Push-v0"), gymnasium.make_vec("Push-v0", num_envs=2)
    assert np.array_equal(env.reset(seed=3)[0], envs.reset(seed=3)[0][0])
    ends = copy.deepcopy(envs).step(np.ones((2, 2)))
    assert_close(ends[0][0], env.step(np.ones(2))[0])
    assert ends[3].all() and isinstance(envs, Cosmos3VectorEnv)

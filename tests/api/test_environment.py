"""The Gymnasium environments, under Gymnasium's own checker and beside its own vector environment."""

import copy

import gymnasium
import numpy as np
import pytest
from engine_rig import picture
from gymnasium.spaces import Box
from gymnasium.utils.env_checker import check_env

import cosmos3
from cosmos3 import Cosmos3Env, Cosmos3VectorEnv, InputError
from cosmos3.pipelines import loop
from tests.api.test_stepping import IMAGE, assert_close, engine, owner, world  # noqa: F401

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


def test_the_vector_form_is_gymnasiums_own_in_shared_passes(world, load, monkeypatch):
    pipe, settings = load(world.path), dict(image=scene, max_episode_steps=2, **world.fields)
    settings["reward"] = lambda observation, action: action[0]
    ours = Cosmos3VectorEnv(pipe, "Push.", num_envs=3, **settings)
    theirs = gymnasium.vector.SyncVectorEnv([lambda: Cosmos3Env(pipe, "Push.", **settings)] * 3)
    assert np.array_equal(ours.reset(seed=5)[0], theirs.reset(seed=5)[0])
    actions = np.random.default_rng(0).uniform(-1, 1, (4, 3, 2)).astype(np.float32)
    expected = [theirs.step(action) for action in actions]
    sizes, velocities = [], loop.velocities
    monkeypatch.setattr(loop, "velocities", lambda *args: sizes.append(len(args[1])) or velocities(*args))
    for action, (observations, *verdicts, info) in zip(actions, expected, strict=True):
        with pytest.raises(InputError, match="must have"):
            ours.step(action[:2])
        got = ours.step(action)
        assert_close(got[0], observations)
        assert np.array_equal(got[1:4], verdicts) and got[4].keys() == info.keys()
    assert set(sizes) == {3}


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

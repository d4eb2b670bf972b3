"""A world model as a Gymnasium environment. The task is the user's: a reward, and when an episode ends."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from cosmos3.api.call import SOURCE
from cosmos3.api.engine import Frontend
from cosmos3.api.episodes import RecordedEpisode
from cosmos3.api.rollout import step_together
from cosmos3.errors import InputError, suggest, whole_number

Info = dict[str, Any]
Transition = tuple[Any, float, bool, bool, Info]
SCENE = ("image", "prompt")
IGNORED_OPTIONS = ("lerobot_new_rollout",)  # LeRobot's evaluator sends it to every environment.


class Cosmos3Env(gymnasium.Env[Any, np.ndarray]):
    """A world model as a Gymnasium environment. It needs the extra `gym`.

    One step is one chunk. The observation is the chunk's last frame, and `info["frames"]` holds them all.
    `copy.deepcopy` forks the world and never copies the model, so the `kwargs` of `gymnasium.register` may hold a
    pipeline. Register it with `entry_point="cosmos3:Cosmos3Env"` and `vector_entry_point="cosmos3:Cosmos3VectorEnv"`.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(
        self,
        pipe: Frontend,
        prompt: str,
        *,
        image: Any = None,
        reward: Callable[[np.ndarray, np.ndarray], float] = lambda frame, action: 0.0,
        terminated: Callable[[np.ndarray], bool] = lambda frame: False,
        success: Callable[[np.ndarray], bool] = lambda frame: False,
        observe: Callable[[np.ndarray], Any] = lambda frame: frame,
        max_episode_steps: int | None = None,
        action_space: Box | None = None,
        render_mode: str | None = None,
        **fields: Any,
    ) -> None:
        """`pipe` is a pipeline, an engine or replicas. `fields` are request fields, and `keep_episodes`.

        - `image` is the first frame, or a function that draws one from a NumPy generator at each reset. A causal
          checkpoint needs none.
        - `reward` is a function of the last frame and the action. `terminated` and `success` are functions of the last
          frame. Success also terminates the episode, and sets `info["is_success"]`.
        - `observe` turns the last frame into the observation, which is an array or a dict of arrays.
        - `max_episode_steps` truncates the episode, and a further `step` raises `ResetNeeded`.
        - `action_space` is a `Box` in the shape of a whole chunk, or of one row, which is then repeated. The default is
          one row from -1 to 1.
        - `render_mode` may be `"rgb_array"`.
        """
        if "seed" in fields:
            raise InputError(f"{SOURCE}: seed belongs to an episode. Give it to reset.")
        if render_mode not in (None, "rgb_array"):
            raise InputError(f"{SOURCE}: render_mode is {render_mode!r}. Use 'rgb_array', or leave it out.")
        if max_episode_steps is not None:
            max_episode_steps = whole_number(f"{SOURCE}: max_episode_steps", max_episode_steps)
        self._max_episode_steps = max_episode_steps  # LeRobot's evaluator reads it by this name.
        self._image = image
        self._reward, self._terminated, self._success = reward, terminated, success
        self._observe = observe
        self._steps: int | None = None
        fields = pipe.engine.checkpoint.profile.in_motion(pipe.defaults) | fields
        self.rollout = pipe.rollout(prompt, image=self._drawn(np.random.default_rng(0)), seed=0, **fields)
        chunk = self.rollout.chunk_shape
        self._start = self.rollout.fork()  # It has seen no episode's options.
        self.action_space = Box(-1, 1, chunk[1:], np.float32) if action_space is None else action_space
        if not isinstance(self.action_space, Box) or self.action_space.shape not in (chunk[1:], chunk):
            raise InputError(
                f"{SOURCE}: action_space is {action_space}. Give a Box of shape {chunk[1:]} for a row that is "
                f"repeated, or {chunk} for a whole chunk."
            )
        self.observation_space = _space_of(observe(self.rollout.frame))
        self.render_mode = render_mode
        self.metadata = self.metadata | {"render_fps": self.rollout.fps / chunk[0]}

    @property
    def task_description(self) -> str:
        return self.rollout.request.prompt

    task = task_description  # LeRobot asks for both.

    @property
    def episodes(self) -> list[RecordedEpisode]:
        """The episodes that `keep_episodes` has kept, for `save_episodes`. Each has `is_success`."""
        return self.rollout.episodes

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """Begin an episode, with the frames of a rollout of that seed. `options` may hold its `image` and `prompt`."""
        options = options or {}
        _check_options(options)
        seed = None if seed is None else whole_number(f"{SOURCE}: seed", seed, 0)
        super().reset(seed=seed)
        rollout = self._start.fork()
        rollout.episodes = self.episodes
        frame = rollout.reset(
            options["image"] if "image" in options else self._drawn(self.np_random),
            prompt=options.get("prompt"),
            seed=int(self.np_random.integers(2**31)) if seed is None else seed,
        )
        shape = self.rollout.frame.shape
        if frame.shape != shape:
            raise InputError(f"{SOURCE}: image gives frames of {frame.shape}, but they must be {shape}. Resize it.")
        self.rollout, self._steps = rollout, 0
        return self._observe(frame), {}

    def step(self, action: np.ndarray) -> Transition:
        return self._judge(action, self.rollout.step(self._rows(action)))

    def render(self) -> Any:
        return self.rollout.frame if self.render_mode else None

    def close(self) -> None:
        self.rollout.close()
        self._start.close()

    def _drawn(self, generator: np.random.Generator) -> Any:
        return self._image(generator) if callable(self._image) else self._image

    def _rows(self, action: np.ndarray) -> np.ndarray:
        if self._steps is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        if self._steps == self._max_episode_steps:
            raise gymnasium.error.ResetNeeded(f"The episode has reached max_episode_steps, {self._steps}. Call reset.")
        if (shape := np.shape(action)) != self.action_space.shape:
            raise InputError(f"{SOURCE}: action has shape {shape}, but must have {self.action_space.shape}.")
        return np.broadcast_to(action, self.rollout.chunk_shape)

    def _judge(self, action: np.ndarray, frames: np.ndarray) -> Transition:
        assert self._steps is not None
        self._steps += 1
        frame = frames[-1].copy()
        reward = float(self._reward(frame, action))
        is_success = bool(self._success(frame))
        is_over = is_success or bool(self._terminated(frame))
        if self.episodes:
            self.episodes[-1] = self.episodes[-1].judged(reward, is_success)
        info = {"frames": frames, "is_success": is_success}
        return self._observe(frame), reward, is_over, self._steps == self._max_episode_steps, info


class _Member(Cosmos3Env):
    """One of a vector, which files its options under the member itself, and hands it the frames of its next step."""

    own_frames: np.ndarray | None = None

    def reset(self, *, seed: int | None = None, options: dict[Any, Any] | None = None) -> tuple[Any, Info]:
        return super().reset(seed=seed, options=options and options.get(self, options))

    def step(self, action: np.ndarray) -> Transition:
        frames, self.own_frames = self.own_frames, None
        return super().step(action) if frames is None else self._judge(action, frames)


class Cosmos3VectorEnv(SyncVectorEnv):
    """`num_envs` of `Cosmos3Env`, whose steps share passes. It takes the same arguments.

    A prompt or an image may be a list with one for each environment, both here and in the `options` of `reset`. It is
    Gymnasium's `SyncVectorEnv`, so it has `autoreset_mode`, `call`, `get_attr` and `set_attr`.

    LeRobot's `eval_policy` takes it with `observe=lambda frame: {"pixels": frame}` and `autoreset_mode="SameStep"`. A
    world model reports no robot state, so if your policy needs `agent_pos`, have `observe` estimate it.
    """

    envs: list[_Member]  # type: ignore[assignment]

    def __init__(
        self,
        pipe: Frontend,
        prompt: str | Sequence[str],
        *,
        num_envs: int,
        image: Any = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        **settings: Any,
    ) -> None:
        self.num_envs = whole_number(f"{SOURCE}: num_envs", num_envs)
        scenes = zip(self._for_each("prompt", prompt), self._for_each("image", image), strict=True)
        makers = [partial(_Member, pipe, prompt, image=image, **settings) for prompt, image in scenes]
        super().__init__(makers, autoreset_mode=autoreset_mode)

    @property
    def episodes(self) -> list[RecordedEpisode]:
        """The kept episodes of all the environments. To free them, call `episodes.clear()` on each of `envs`."""
        return [episode for env in self.envs for episode in env.episodes]

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        """Environment i takes `seed` + i, or entry i of a list. With a `reset_mask`, only some are reset."""
        if isinstance(seed, Integral):
            seed = [int(seed) + index for index in range(self.num_envs)]
        seeds = self._for_each("seed", seed)
        options = options or {}
        _check_options(options.keys() - {"reset_mask"})
        listed = {name: self._for_each(name, options[name]) for name in SCENE if name in options}
        own: dict[Any, Any] = {}
        for index, env in enumerate(self.envs):
            own[env] = {name: values[index] for name, values in listed.items()}
        return super().reset(seed=seeds, options=options | own)

    def step(self, actions: Any) -> Any:
        if (shape := np.shape(actions)) != self.action_space.shape:
            raise InputError(f"{SOURCE}: actions have shape {shape}, but must have {self.action_space.shape}.")
        ended = np.flatnonzero(self._autoreset_envs).tolist()
        if ended and self.autoreset_mode == AutoresetMode.DISABLED:
            raise gymnasium.error.ResetNeeded(f"The environments {ended} have ended. Reset them with a reset_mask.")
        resets_now = ended if self.autoreset_mode == AutoresetMode.NEXT_STEP else []
        going = {index: env for index, env in enumerate(self.envs) if index not in resets_now}
        rows = [env._rows(actions[index]) for index, env in going.items()]
        made = step_together([env.rollout for env in going.values()], rows)
        for env, frames in zip(going.values(), made, strict=True):
            env.own_frames = frames
        return super().step(actions)

    def _for_each(self, name: str, value: Any) -> list[Any]:
        stacked_axes = 4 if name == "image" else 1
        if not isinstance(value, list | tuple | range) and getattr(value, "ndim", 0) != stacked_axes:
            return [value] * self.num_envs
        if len(value) != self.num_envs:
            raise InputError(f"{SOURCE}: {name} has {len(value)} entries for {self.num_envs} environments.")
        return list(value)


def _check_options(names: Iterable[str]) -> None:
    for name in set(names).difference(SCENE, IGNORED_OPTIONS):
        raise InputError(f"{SOURCE}: options has the unknown key {name!r}. {suggest(name, SCENE)}")


def _space_of(observation: Any) -> gymnasium.Space[Any]:
    if isinstance(observation, Mapping):
        return gymnasium.spaces.Dict({name: _space_of(part) for name, part in observation.items()})
    array = np.asarray(observation)
    low, high = (0, 255) if array.dtype == np.uint8 else (-np.inf, np.inf)
    return Box(low, high, array.shape, array.dtype.type)

"""A world model as a Gymnasium environment. The task is the user's: a reward, and when an episode ends."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from cosmos3.api.call import SOURCE
from cosmos3.api.engine import Frontend
from cosmos3.api.rollout import step_together
from cosmos3.errors import InputError, suggest

Info = dict[str, Any]
OPTIONS = ("image", "prompt")


class Cosmos3Env(gymnasium.Env[np.ndarray, np.ndarray]):
    """One step is one chunk, and its observation the chunk's last frame. See docs/simulation.md."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(
        self,
        pipe: Frontend,
        prompt: str,
        *,
        image: Any = None,
        reward: Callable[[np.ndarray, np.ndarray], float] = lambda observation, action: 0.0,
        terminated: Callable[[np.ndarray], bool] = lambda observation: False,
        max_episode_steps: int | None = None,
        action_space: Box | None = None,
        render_mode: str | None = None,
        **fields: Any,
    ) -> None:
        """`image` may be a function that draws one from a NumPy generator. `fields` go to `pipe.rollout`."""
        if "seed" in fields:
            raise InputError(f"{SOURCE}: seed belongs to an episode. Give it to reset.")
        if render_mode not in (None, "rgb_array"):
            raise InputError(f"{SOURCE}: render_mode is {render_mode!r}. Use 'rgb_array', or leave it out.")
        if max_episode_steps is not None and not (isinstance(max_episode_steps, int) and max_episode_steps > 0):
            raise InputError(f"{SOURCE}: max_episode_steps is {max_episode_steps!r}. Give a whole number from 1 up.")
        self._prompt, self._image = prompt, image
        self._reward, self._terminated, self._max_steps = reward, terminated, max_episode_steps
        self._steps: int | None = None
        self.rollout = pipe.rollout(prompt, image=self._drawn(np.random.default_rng(0)), seed=0, **fields)
        chunk = self.rollout.chunk_shape
        self.action_space = Box(-1, 1, chunk[1:], np.float32) if action_space is None else action_space
        if not isinstance(self.action_space, Box) or self.action_space.shape not in (chunk[1:], chunk):
            raise InputError(
                f"{SOURCE}: action_space is {action_space}. Give a Box of shape {chunk[1:]} for a row that is "
                f"repeated, or {chunk} for a whole chunk."
            )
        self.observation_space = Box(0, 255, self.rollout.frame.shape, np.uint8)
        self.render_mode = render_mode
        self.metadata = self.metadata | {"render_fps": self.rollout.fps / chunk[0]}

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        """`options` may hold this episode's `image` and `prompt`."""
        options = options or {}
        for name in options.keys() - OPTIONS:
            raise InputError(f"{SOURCE}: options has the unknown key {name!r}. {suggest(name, OPTIONS)}")
        super().reset(seed=seed)
        rollout = self.rollout.fork()
        frame = rollout.reset(
            options["image"] if "image" in options else self._drawn(self.np_random),
            prompt=options.get("prompt", self._prompt),
            seed=int(self.np_random.integers(2**31)) if seed is None else seed,
        )
        shape = self.observation_space.shape
        if frame.shape != shape:
            raise InputError(f"{SOURCE}: image gives frames of {frame.shape}, but observations are {shape}. Resize it.")
        self.rollout, self._steps = rollout, 0
        return frame, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Info]:
        return self._judge(action, self.rollout.step(self._rows(action)))

    def render(self) -> Any:
        return self.rollout.frame if self.render_mode else None

    def close(self) -> None:
        self.rollout.close()

    def _drawn(self, generator: np.random.Generator) -> Any:
        return self._image(generator) if callable(self._image) else self._image

    def _rows(self, action: np.ndarray) -> np.ndarray:
        if self._steps is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        if self._steps == self._max_steps:
            raise gymnasium.error.ResetNeeded(f"The episode has reached max_episode_steps, {self._steps}. Call reset.")
        if (shape := np.shape(action)) != self.action_space.shape:
            raise InputError(f"{SOURCE}: action has shape {shape}, but must have {self.action_space.shape}.")
        return np.broadcast_to(action, self.rollout.chunk_shape)

    def _judge(self, action: np.ndarray, frames: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Info]:
        assert self._steps is not None
        self._steps += 1
        observation = frames[-1].copy()
        reward = float(self._reward(observation, action))
        is_over = bool(self._terminated(observation))
        return observation, reward, is_over, self._steps == self._max_steps, {"frames": frames}


class Cosmos3VectorEnv(VectorEnv[np.ndarray, np.ndarray, np.ndarray]):
    """`num_envs` of `Cosmos3Env`, whose steps share passes. One that has ended is reset by the next step."""

    def __init__(self, pipe: Frontend, prompt: str, *, num_envs: int, **settings: Any) -> None:
        if not (isinstance(num_envs, int) and num_envs > 0):
            raise InputError(f"{SOURCE}: num_envs is {num_envs!r}. Give a whole number from 1 up.")
        self.envs = [Cosmos3Env(pipe, prompt, **settings) for _ in range(num_envs)]
        first = self.envs[0]
        self.num_envs, self.render_mode = num_envs, first.render_mode
        self.metadata = first.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_action_space, self.single_observation_space = first.action_space, first.observation_space
        self.action_space = batch_space(first.action_space, num_envs)
        self.observation_space = batch_space(first.observation_space, num_envs)
        self._has_ended = np.zeros(num_envs, bool)

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: Info | None = None
    ) -> tuple[np.ndarray, Info]:
        """Environment i takes `seed` + i, or entry i of a list."""
        if seed is None or isinstance(seed, int):
            seed = [None if seed is None else seed + index for index in range(self.num_envs)]
        if len(seed) != self.num_envs:
            raise InputError(f"{SOURCE}: seed has {len(seed)} entries for {self.num_envs} environments.")
        frames = [env.reset(seed=own, options=options)[0] for env, own in zip(self.envs, seed, strict=True)]
        self._has_ended[:] = False
        return np.stack(frames), {}

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Info]:
        if (shape := np.shape(actions)) != self.action_space.shape:
            raise InputError(f"{SOURCE}: actions have shape {shape}, but must have {self.action_space.shape}.")
        going = {index: env for index, env in enumerate(self.envs) if not self._has_ended[index]}
        rows = [env._rows(actions[index]) for index, env in going.items()]
        rollouts = [env.rollout for env in going.values()]
        frames = dict(zip(going, step_together(rollouts, rows), strict=True))
        results, infos = [], Info()
        for index, env in enumerate(self.envs):
            if index in going:
                *result, info = env._judge(actions[index], frames[index])
                infos = self._add_info(infos, info, index)
            else:
                result = [env.reset()[0], 0.0, False, False]
            results.append(result)
        observations, rewards, terminated, truncated = map(np.array, zip(*results, strict=True))
        self._has_ended = terminated | truncated
        return observations, rewards, terminated, truncated, infos

    def render(self) -> Any:
        return tuple(env.render() for env in self.envs)

    def close_extras(self, **_: Any) -> None:
        for env in self.envs:
            env.close()

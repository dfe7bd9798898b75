"""MuJoCo Playground, whose envs are JAX functions. Arrays pass to and from torch without a copy."""

import importlib
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from paceline import tree
from paceline.envs.adapters.simulators.shims import space_of
from paceline.tree import Tree


class Playground:
    """`inner` is one env, or what `wrap_for_brax_training` has made of one. Its actions are from -1 to 1.

    As with that wrapper's defaults, each env starts every episode from the state that it began with.
    """

    def __init__(self, inner: Any, num_envs: int) -> None:
        self._jax = jax = importlib.import_module("jax")
        self.inner, self.num_envs = inner, num_envs
        if not hasattr(inner, "episode_length"):
            wrap = importlib.import_module("mujoco_playground").wrapper.wrap_for_brax_training
            config = inner._config  # noqa: SLF001
            inner = wrap(_KeepingFinalObs(inner), config.episode_length, config.action_repeat)
        self._reset, self._step = jax.jit(inner.reset), jax.jit(inner.step)
        self._key: Any = None
        obs, _ = self.reset(seed=0)
        self.single_observation_space = space_of(obs)
        self.single_action_space = Box(-1, 1, (inner.action_size,), np.float32)
        self.device = tree.leaves(obs)[0].device

    def reset(self, *, seed: int | None) -> tuple[Tree, dict[str, Any]]:
        random = self._jax.random
        self._key = random.split(self._key)[0] if seed is None else random.PRNGKey(seed)
        self._state = self._reset(random.split(self._key, self.num_envs))
        return _in_torch(self._state.obs), {}

    def step(self, action: Tensor) -> tuple[Any, ...]:
        self._state = state = self._step(self._state, self._jax.dlpack.from_dlpack(action.contiguous()))
        obs, reward, done, truncation = _in_torch(
            (state.obs, state.reward, state.done, state.info["truncation"])
        )
        info = _in_torch(dict(state.metrics))
        if "final_obs" in state.info:
            info["final_obs"] = _in_torch(state.info["final_obs"])
        totals = state.info.get("episode_metrics", {})
        info["log"] = _in_torch({name: totals[name] for name in state.metrics if name in totals})
        truncated = truncation > 0
        return obs, reward, (done > 0) & ~truncated, truncated, info


class _KeepingFinalObs:
    """The wrapper that resets replaces the observation, but leaves `info` as it is."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def reset(self, key: Any) -> Any:
        return self._kept(self._env.reset(key))

    def step(self, state: Any, action: Any) -> Any:
        return self._kept(self._env.step(state, action))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    @staticmethod
    def _kept(state: Any) -> Any:
        return state.replace(info={**state.info, "final_obs": state.obs})


def _in_torch(arrays: Tree) -> Tree:
    return tree.map_leaves(from_dlpack, arrays)

"""Implements Gymnasium's Pendulum-v1 as a compiled batch."""

import math

import numpy as np
from gymnasium.spaces import Box

from paceline.envs.base import BatchedEnv
from paceline.envs.bound import BoundStep, unchanged
from paceline.envs.native.random import uniform
from paceline.jit import in_place_kernel
from paceline.jit.calls import BoundKernel

GRAVITY, DT = 10.0, 0.05
MAX_SPEED, MAX_TORQUE, MAX_STEPS = 8.0, 2.0, 200


class Pendulum(BatchedEnv):
    """Steps all envs in one kernel. `state` holds each env's angle and angular velocity."""

    def __init__(self, num_envs: int) -> None:
        high = np.array([1.0, 1.0, MAX_SPEED], np.float32)
        super().__init__(num_envs, Box(-high, high), Box(-MAX_TORQUE, MAX_TORQUE, (1,)))
        self.state = np.zeros((num_envs, 2))
        self.elapsed = np.zeros(num_envs, np.int64)
        self.streams = np.zeros(num_envs, np.uint64)

    def _reset(self, seeds: list[int] | None, mask: np.ndarray | None) -> None:
        if seeds is not None:
            self.streams[:] = seeds
        for env in range(self.num_envs) if mask is None else np.flatnonzero(mask):
            _reset_env(self.state, self.elapsed, self.streams, self.out.obs, env)

    def _step(self, action: np.ndarray, mask: np.ndarray | None) -> None:
        _advance(action, mask, *self._arrays())

    def _bind_step(self, action: np.ndarray) -> BoundStep:
        step = BoundKernel(_advance, action, None, *self._arrays())
        return BoundStep([step], unchanged(self, "state", "elapsed", "streams"))

    def _arrays(self) -> tuple[np.ndarray, ...]:
        out = self.out
        return self.state, self.elapsed, self.streams, out.obs, out.next_obs, out.reward, out.truncated


@in_place_kernel
def _reset_env(
    state: np.ndarray, elapsed: np.ndarray, streams: np.ndarray, obs: np.ndarray, env: int
) -> None:
    elapsed[env] = 0
    state[env, 0] = angle = uniform(streams, env, -math.pi, math.pi)
    state[env, 1] = speed = uniform(streams, env, -1.0, 1.0)
    obs[env, 0], obs[env, 1], obs[env, 2] = math.cos(angle), math.sin(angle), speed


@in_place_kernel
def _advance(
    action: np.ndarray,
    mask: np.ndarray | None,
    state: np.ndarray,
    elapsed: np.ndarray,
    streams: np.ndarray,
    obs: np.ndarray,
    next_obs: np.ndarray,
    reward: np.ndarray,
    truncated: np.ndarray,
) -> None:
    """Steps each env of `mask`, or all if that is None, and resets the envs whose episodes end."""
    for env in range(len(state)):
        if mask is not None and not mask[env]:
            continue
        angle, speed = state[env, 0], state[env, 1]
        torque = min(max(action[env, 0], -MAX_TORQUE), MAX_TORQUE)
        from_upright = (angle + math.pi) % (2 * math.pi) - math.pi
        reward[env] = -(from_upright**2 + 0.1 * speed**2 + 0.001 * torque**2)
        speed += (1.5 * GRAVITY * math.sin(angle) + 3.0 * torque) * DT
        state[env, 1] = speed = min(max(speed, -MAX_SPEED), MAX_SPEED)
        state[env, 0] = angle = angle + speed * DT
        for i, value in enumerate((math.cos(angle), math.sin(angle), speed)):
            obs[env, i] = next_obs[env, i] = value
        elapsed[env] += 1
        truncated[env] = elapsed[env] >= MAX_STEPS
        if truncated[env]:
            _reset_env(state, elapsed, streams, obs, env)

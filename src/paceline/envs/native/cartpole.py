"""Implements Gymnasium's CartPole-v1 as a compiled batch."""

import math

import numpy as np
from gymnasium.spaces import Box, Discrete

from paceline.envs.base import BatchedEnv
from paceline.envs.bound import BoundStep, unchanged
from paceline.envs.native.random import uniform
from paceline.jit import in_place_kernel
from paceline.jit.calls import BoundKernel, Call, When

GRAVITY, FORCE, DT = 9.8, 10.0, 0.02
POLE_MASS, TOTAL_MASS, HALF_LENGTH = 0.1, 1.1, 0.5
MAX_X, MAX_ANGLE, MAX_STEPS = 2.4, 12 * 2 * math.pi / 360, 500


class CartPole(BatchedEnv):
    """Steps all envs in one kernel. `state` holds each position, velocity, angle and angular velocity."""

    def __init__(self, num_envs: int) -> None:
        high = np.array([2 * MAX_X, np.inf, 2 * MAX_ANGLE, np.inf], np.float32)
        super().__init__(num_envs, Box(-high, high), Discrete(2))
        self.state = np.zeros((num_envs, 4))
        self.elapsed = np.zeros(num_envs, np.int64)
        self.streams = np.zeros(num_envs, np.uint64)

    def _reset(self, seeds: list[int] | None, mask: np.ndarray | None) -> None:
        if seeds is not None:
            self.streams[:] = seeds
        for env in range(self.num_envs) if mask is None else np.flatnonzero(mask):
            _reset_env(self.state, self.elapsed, self.streams, self.out.obs, env)

    def _step(self, action: np.ndarray, mask: np.ndarray | None) -> None:
        if not _advance(action, mask, *self._arrays()):
            _refuse_action()

    def _bind_step(self, action: np.ndarray) -> BoundStep:
        """This method is optional. It lets a collector take all of a rollout's steps without Python."""
        step = BoundKernel(_advance, action, None, *self._arrays())
        calls: list[Call] = [step, When(step.result, [_refuse_action], usual=True)]
        return BoundStep(calls, unchanged(self, "state", "elapsed", "streams"))

    def _arrays(self) -> tuple[np.ndarray, ...]:
        out = self.out
        results = (out.obs, out.next_obs, out.reward, out.terminated, out.truncated)
        return self.state, self.elapsed, self.streams, *results


def _refuse_action() -> None:
    raise ValueError("CartPole's actions are 0 and 1.")


@in_place_kernel
def _reset_env(
    state: np.ndarray, elapsed: np.ndarray, streams: np.ndarray, obs: np.ndarray, env: int
) -> None:
    elapsed[env] = 0
    for i in range(4):
        obs[env, i] = state[env, i] = uniform(streams, env, -0.05, 0.05)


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
    terminated: np.ndarray,
    truncated: np.ndarray,
) -> bool:
    """Steps each env of `mask` (None: all), and resets those that end. Returns false at a wrong action."""
    for env in range(len(state)):
        if mask is not None and not mask[env]:
            continue
        if not 0 <= action[env] <= 1:
            return False
        x, speed, angle, spin = state[env, 0], state[env, 1], state[env, 2], state[env, 3]
        cos, sin = math.cos(angle), math.sin(angle)
        push = ((2 * action[env] - 1) * FORCE + POLE_MASS * HALF_LENGTH * spin**2 * sin) / TOTAL_MASS
        angular = (GRAVITY * sin - cos * push) / (HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / TOTAL_MASS))
        linear = push - POLE_MASS * HALF_LENGTH * angular * cos / TOTAL_MASS
        new_state = (x + DT * speed, speed + DT * linear, angle + DT * spin, spin + DT * angular)
        for i, value in enumerate(new_state):
            obs[env, i] = next_obs[env, i] = state[env, i] = value
        elapsed[env] += 1
        reward[env] = 1.0
        terminated[env] = abs(state[env, 0]) > MAX_X or abs(state[env, 2]) > MAX_ANGLE
        truncated[env] = elapsed[env] >= MAX_STEPS
        if terminated[env] or truncated[env]:
            _reset_env(state, elapsed, streams, obs, env)
    return True

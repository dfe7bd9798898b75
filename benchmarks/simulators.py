"""Envs that the benchmarks share. Workers import this, so it must not import torch."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Text


class Idle(gymnasium.Env):
    """Does nothing, so that a step costs only what is done around it."""

    action_space = Discrete(2)

    def __init__(self, space, length=10**9):
        self.observation_space, self.length = space, length
        space.seed(0)
        self.obs = space.sample()

    def observe(self):
        return dict(self.obs) if type(self.obs) is dict else self.obs  # TorchRL writes into the dict

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), 0.0, self.t == self.length, False, {}


def flat():
    return Idle(Box(-1, 1, (8,)))


def nested():
    return Idle(Dict(a=Dict(b=Box(-1, 1, (4,)), c=Box(-1, 1, (4,))), d=Box(-1, 1, (4,))))


def talking():
    return Idle(Dict(state=Box(-1, 1, (4,)), text=Text(12)), length=1000)


def images():
    return Idle(Box(0, 255, (4, 84, 84), np.uint8))


class Busy(Idle):
    """Computes for `rounds` of a fixed sum at each step. A sleep would not compete for the cores."""

    def __init__(self, rounds):
        super().__init__(Box(-1, 1, (8,)))
        self.rounds = rounds

    def step(self, action):
        sum(range(self.rounds))
        return super().step(action)


def steered():
    env = flat()
    env.action_space = Box(-9, 9, (2,))
    return env

"""The user's code that the runs in runs-2.zip name. They were trained with it, so it must never change."""

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from pettingzoo import ParallelEnv

import paceline


class Noise(gymnasium.Env):
    """Observations are random, and the reward is higher the nearer the action is to 0.5."""

    observation_space = Box(-1, 1, (3,))
    action_space = Box(-1, 1, (1,))

    def observe(self):
        return self.np_random.uniform(-1, 1, 3).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), -float(abs(action[0] - 0.5)), False, False, {}


class Bytes(Noise):
    def __init__(self, shape):
        self.observation_space = Box(0, 255, tuple(shape), np.uint8)

    def observe(self):
        """One bright stripe in one channel, which compresses well."""
        image = np.zeros(self.observation_space.shape, np.uint8)
        row, channel = self.np_random.integers([image.shape[0], image.shape[2]])
        image[row, :, channel] = self.np_random.integers(100, 256)
        return image


class HalfBounded(Noise):
    action_space = Box(0, np.inf, (1,))


class Masked(Noise):
    observation_space = Dict(action_mask=MultiBinary(4), noise=Box(-1, 1, (3,)), hint=Box(-1, 1, (3,)))
    action_space = Discrete(4)

    def observe(self):
        self.mask = self.np_random.permutation(np.int8([1, 1, 0, 0]))
        return {"action_mask": self.mask, "noise": super().observe(), "hint": super().observe()}

    def step(self, action):
        assert self.mask[action]
        return self.observe(), float(action), False, False, {}


class Curriculum(Noise):
    """It counts its episodes, and pays more in later ones."""

    episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        return super().reset(seed=seed)

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + self.episodes / 10, *rest


class Goal(gymnasium.Env):
    observation_space = Dict(achieved_goal=Box(-9, 9, (1,)), desired_goal=Box(-9, 9, (1,)))
    action_space = Box(-1, 1, (1,))

    def observe(self):
        return {"achieved_goal": np.float32([self.position]), "desired_goal": np.float32([self.goal])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = 0.0, self.np_random.uniform(-2, 2)
        return self.observe(), {}

    def step(self, action):
        self.position += float(action[0]) / 2
        obs = self.observe()
        return obs, float(self.compute_reward(*obs.values(), {})), False, False, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return np.where(np.abs(achieved_goal - desired_goal).sum(-1) < 0.3, 0.0, -1.0)


class Game(ParallelEnv):
    """Each agent is paid for an action of its own. `possible_agents` is not in alphabetical order."""

    metadata = {}  # noqa: RUF012
    possible_agents = ["red_1", "blue_0", "red_0"]  # noqa: RUF012

    def observation_space(self, agent):
        return Box(-1, 1, (3 if agent.startswith("red") else 2,))

    def action_space(self, agent):
        return Discrete(3)

    def observe(self):
        shapes = {agent: self.observation_space(agent).shape for agent in self.agents}
        return {agent: self.rng.uniform(-1, 1, shape).astype(np.float32) for agent, shape in shapes.items()}

    def reset(self, seed=None, options=None):
        self.agents, self.rng, self.clock = list(self.possible_agents), np.random.default_rng(seed), 0
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.clock += 1
        agents, obs, is_over = self.agents, self.observe(), self.clock == 5
        rewards = {agent: float(actions[agent] == number) for number, agent in enumerate(agents)}
        self.agents = [] if is_over else agents
        return obs, rewards, dict.fromkeys(agents, is_over), dict.fromkeys(agents, False), {}


def normalized():
    return gymnasium.wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1"))


def batch_norm(space):
    return torch.nn.Sequential(torch.nn.Linear(space.shape[0], 4), torch.nn.BatchNorm1d(4), torch.nn.Tanh())


class DoubledLoss(paceline.PPOLoss):
    def forward(self, batch):
        loss, metrics = super().forward(batch)
        return 2 * loss, metrics

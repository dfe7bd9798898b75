"""Small, varied tasks to choose the off-policy defaults on. Each has a scripted `expert` to score against."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

STEERING = Box(-1, 1, (1,))


class Task(gymnasium.Env):
    """A subclass has `begin`, `observe`, `expert`, and `act`, which gives the reward and any end."""

    length = 50

    def __init__(self):
        self.reset(seed=0)
        obs = self._obs()
        vector = Box(-np.inf, np.inf, np.shape(self.observe()))
        is_masked = isinstance(obs, dict)
        self.observation_space = (
            Dict(x=vector, action_mask=MultiBinary(len(self.legal))) if is_masked else vector
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.random, self.t = self.np_random, 0
        self.begin()
        return self._obs(), {}

    def step(self, action):
        self.t += 1
        reward, over = self.act(float(action[0]) if np.ndim(action) else int(action))
        return self._obs(), float(reward), bool(over), self.t >= self.length, {}

    def _obs(self):
        x = np.float32(self.observe())
        return {"x": x, "action_mask": self.legal.astype(np.int8)} if hasattr(self, "legal") else x


class Offers(Task):
    """Immediate and noisy: each of five offers pays a linear function of the context."""

    action_space, noise, pay = Discrete(5), 5.0, 1.0
    weights = np.random.default_rng(1).normal(size=(5, 6)) / 2.5

    def begin(self):
        self.context = self.random.normal(size=6)

    def observe(self):
        return self.context

    def means(self):
        return self.weights @ self.context

    def expert(self):
        return self.means().argmax()

    def act(self, action):
        reward = self.pay * (self.means()[action] + self.noise * self.random.normal())
        self.begin()
        return reward, False


class MaskedOffers(Offers):
    """Immediate, with a mask, and paid in thousands."""

    noise, pay = 0.3, 1000.0

    def begin(self):
        super().begin()
        self.legal = self.random.permutation(5) < 3

    def expert(self):
        return np.where(self.legal, self.means(), -np.inf).argmax()


class Corridor(Task):
    """Sparse: the far end pays, and a step may slip."""

    action_space, length = Discrete(3), 40

    def begin(self):
        self.place = 0

    def observe(self):
        return [self.place]

    def expert(self):
        return 2

    def act(self, action):
        self.place = max(self.place + (action - 1) * (self.random.random() > 0.1), 0)
        return self.place == 14, self.place == 14


class Catch(Task):
    """Delayed: only the last of ten steps pays."""

    action_space = Discrete(3)

    def begin(self):
        self.ball, self.paddle = self.random.integers(9), 4

    def observe(self):
        return [self.ball, self.paddle, self.t]

    def expert(self):
        return 1 + np.sign(self.ball - self.paddle)

    def act(self, action):
        self.paddle = min(max(self.paddle + action - 1, 0), 8)
        return (self.t == 10) * (1 if self.ball == self.paddle else -1), self.t == 10


class Errand(Task):
    """Odd scales: places are near 50,000, and each step costs about a thousandth."""

    action_space, length = Discrete(4), 30

    def begin(self):
        self.place, self.goal = self.random.integers(7, size=(2, 2))

    def observe(self):
        return 5e4 + 100 * np.concatenate([self.place, self.goal])

    def expert(self):
        axis = np.abs(gap := self.goal - self.place).argmax()
        return 2 * axis + (gap[axis] > 0)

    def act(self, action):
        self.place[action // 2] = min(max(self.place[action // 2] + 2 * (action % 2) - 1, 0), 6)
        return 1e-3 * (0.5 * self.random.normal() - 1), (self.place == self.goal).all()


class Stock(Task):
    """Delayed and noisy: an order is paid for now, and can be sold from the next step."""

    action_space = Discrete(7)

    def begin(self):
        self.stock = 0

    def observe(self):
        return [self.stock]

    def expert(self):
        return min(max(7 - self.stock, 0), 6)

    def act(self, action):
        sold = min(self.stock, self.random.poisson(3))
        self.stock = min(self.stock - sold + action, 20)
        return 3 * sold - action - 0.3 * self.stock, False


class Aim(Task):
    """Continuous, immediate and noisy."""

    action_space = STEERING

    def begin(self):
        self.context = self.random.normal(size=3)

    def observe(self):
        return self.context

    def expert(self):
        return [np.tanh(self.context[0] - 0.5 * self.context[1])]

    def act(self, action):
        reward = 0.5 * self.random.normal() - (action - self.expert()[0]) ** 2
        self.begin()
        return reward, False


class Dock(Task):
    """Continuous and delayed: a mass is pushed for 15 steps, and pays by where it ends."""

    action_space = STEERING

    def begin(self):
        self.place, self.speed = self.random.uniform(-1, 1), 0.0

    def observe(self):
        return [self.place, self.speed, self.t]

    def expert(self):
        return [np.clip(-6 * self.place - 16 * self.speed, -1, 1)]

    def act(self, action):
        self.speed += 0.04 * action
        self.place += self.speed
        return -abs(self.place) * (self.t == 15), self.t == 15


class Boiler(Task):
    """Continuous, with a lag, noise and odd scales."""

    action_space = Box(0, 2000, (1,))

    def begin(self):
        self.kelvin, self.heat = self.random.uniform(285, 300), 0.0

    def observe(self):
        return [self.kelvin, self.heat]

    def expert(self):
        return [np.clip(800 + 900 * (293 - self.kelvin) - 1.2 * (self.heat - 800), 0, 2000)]

    def act(self, action):
        self.heat += 0.4 * (action - self.heat)
        self.kelvin += (self.heat - 800) / 1000 + 0.1 * self.random.normal()
        return -100 * abs(self.kelvin - 293), False


class Router(Offers):
    """Immediate, with rewards of 0 or 1."""

    action_space = Discrete(8)
    weights = np.random.default_rng(2).normal(size=(8, 6)) / 2

    def act(self, action):
        reward = self.random.logistic() < self.means()[action] - 1
        self.begin()
        return reward, False


class Lock(Task):
    """Sparse, with a mask: a wrong digit takes the lock back by one."""

    action_space, length, code = Discrete(4), 30, (2, 0, 3, 1, 1, 2)

    def begin(self):
        self.done = 0
        self._deal()

    def observe(self):
        return np.eye(7)[self.done]

    def expert(self):
        return self.code[self.done]

    def act(self, action):
        self.done = self.done + 1 if action == self.expert() else max(self.done - 1, 0)
        self._deal()
        return self.done == 6, self.done == 6

    def _deal(self):
        self.legal = (self.random.random(4) < 0.7) | (np.arange(4) == self.code[self.done % 6])


class Machine(Task):
    """Delayed and noisy: a repair costs now, and wear costs later."""

    action_space = Discrete(2)

    def begin(self):
        self.wear = 0.0

    def observe(self):
        return [self.wear]

    def expert(self):
        return int(self.wear > 0.7)

    def act(self, action):
        self.wear = 0.0 if action else self.wear + self.random.exponential(0.1)
        return self.random.normal() - self.wear - 3 * action, False


class Price(Aim):
    """Continuous and immediate: a sale is the less likely, the further the price is from the right one."""

    def act(self, action):
        reward = 20 * (self.random.random() < np.exp(-3 * (action - self.expert()[0]) ** 2))
        self.begin()
        return reward, False


class Drift(Task):
    """Continuous: hold a course against a wind."""

    action_space = STEERING

    def begin(self):
        self.place, self.wind = self.random.uniform(-1, 1, 2)

    def observe(self):
        return [1e-4 * self.place, self.wind]

    def expert(self):
        return [np.clip(-5 * self.place - 0.6 * self.wind, -1, 1)]

    def act(self, action):
        self.place = np.clip(
            self.place + 0.2 * (action + 0.6 * self.wind) + 0.02 * self.random.normal(), -3, 3
        )
        return -abs(self.place), False


TUNING = (Offers, MaskedOffers, Corridor, Catch, Errand, Stock, Aim, Dock, Boiler)
HELD_OUT = (Router, Lock, Machine, Price, Drift)

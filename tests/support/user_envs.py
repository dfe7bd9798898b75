"""Envs as their users would write them, with no regard to what can be compiled."""

import collections
import dataclasses
import enum
import io
import math
import random

import gymnasium
import numpy as np
from gymnasium import spaces


@dataclasses.dataclass(frozen=True)
class Costs:
    holding: float = 0.1
    stockout: float = 2.0
    fixed: float = 5.0


class Warehouse(gymnasium.Env):
    """Orders several products, each with a lead time of its own, against seasonal demand."""

    PRICES = np.array([10.0, 14.0, 6.0, 9.0])

    def __init__(self, horizon=52, capacity=400):
        self.n, self.horizon, self.capacity, self.costs = 4, horizon, capacity, Costs()
        self.lead_times, self.base_demand = np.array([1, 2, 3, 3]), np.array([12.0, 8.0, 20.0, 5.0])
        self.action_space = spaces.Box(0, 60, (self.n,))
        self.observation_space = spaces.Box(-np.inf, np.inf, (self.n * 5 + 2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock = self.np_random.integers(10, 40, self.n).astype(float)
        self.pipeline = np.zeros((self.lead_times.max(), self.n))
        self.recent, self.week = collections.deque(maxlen=4), 0
        return self._observe(), {}

    def step(self, action):
        orders = np.round(np.clip(action, self.action_space.low, self.action_space.high)).astype(int)
        self.stock += self.pipeline[0]
        self.pipeline = np.roll(self.pipeline, -1, axis=0)
        self.pipeline[-1] = 0
        self.pipeline[self.lead_times - 1, np.arange(self.n)] += orders
        if (total := self.stock.sum()) > self.capacity:
            self.stock = np.floor(self.stock * self.capacity / total)
        demand = self.np_random.poisson(self.base_demand * (1 + 0.3 * np.sin(2 * np.pi * self.week / 52)))
        sold = np.minimum(self.stock, demand)
        lost = demand - sold
        self.stock -= sold
        self.recent.append(demand)
        profit = (
            self.PRICES @ sold - 0.6 * np.dot(self.PRICES, orders) - self.costs.holding * self.stock.sum()
        )
        profit -= self.costs.stockout * np.sum(lost) + self.costs.fixed * np.count_nonzero(orders)
        self.week += 1
        info = {"service": sold.sum() / max(demand.sum(), 1), "lost": {"units": float(lost.sum())}}
        return self._observe(), profit / 100, False, self.week >= self.horizon, info

    def _observe(self):
        forecast = np.mean(self.recent, axis=0) if self.recent else self.base_demand
        phase = 2 * np.pi * self.week / 52
        parts = [self.stock / 100, self.pipeline.ravel() / 100, forecast / 20, [np.sin(phase), np.cos(phase)]]
        return np.concatenate(parts).astype(np.float32)


class Heading(enum.IntEnum):
    UP, RIGHT, DOWN, LEFT = range(4)


class Snake(gymnasium.Env):
    """Keeps its body in a deque of tuples, and has a method for its mask."""

    STEPS = {Heading.UP: (-1, 0), Heading.RIGHT: (0, 1), Heading.DOWN: (1, 0), Heading.LEFT: (0, -1)}  # noqa: RUF012

    def __init__(self, size=5):
        self.size, self.action_space = size, spaces.Discrete(4)
        self.observation_space = spaces.Box(0, 3, (size, size), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.body, self.heading = collections.deque([(2, 2)]), Heading.UP
        self._place_food()
        return self._board(), {}

    def _place_food(self):
        free = [(r, c) for r in range(self.size) for c in range(self.size) if (r, c) not in self.body]
        self.food = free[self.np_random.integers(len(free))]

    def action_masks(self):
        return [heading != (self.heading + 2) % 4 for heading in Heading]

    def step(self, action):
        self.heading = Heading(action)
        (r, c), (dr, dc) = self.body[0], self.STEPS[self.heading]
        head = (r + dr, c + dc)
        if not (0 <= head[0] < self.size and 0 <= head[1] < self.size) or head in self.body:
            return self._board(), -1, True, False, {"is_success": len(self.body) > 1, "cause": "crash"}
        self.body.appendleft(head)
        if head == self.food:
            self._place_food()
            return self._board(), 1, False, False, {}
        self.body.pop()
        return self._board(), 0, False, False, {}

    def _board(self):
        board = np.zeros((self.size, self.size), dtype=np.uint8)
        for cell in self.body:
            board[cell] = 1
        board[self.body[0]], board[self.food] = 2, 3
        return board


CLOCKS = []


class Customer:
    def __init__(self, work, patience=6):
        self.work, self.patience = work, patience


class HelpDesk(gymnasium.Env):
    """Has a queue of objects, a mode that is text, Dict actions, and draws from the global generators."""

    action_space = spaces.Dict(staff=spaces.Discrete(3), effort=spaces.Box(0, 1, ()))
    observation_space = spaces.Dict(queue=spaces.Box(0, np.inf, (3,)), open=spaces.Discrete(2))
    served_everywhere = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.queue, self.mode, self.clock, self.stats = [], "open", 0, {"served": 0, "left": 0}
        return self.observe(), {}

    def step(self, action):
        self.clock += 1
        CLOCKS.append(self.clock)
        self.mode = "lunch" if self.clock % 8 in (4, 5) else "open"
        for _ in range(np.random.poisson(1.2)):
            self.queue.append(Customer(random.uniform(0.5, 2)))
        reward = -0.3 * action["staff"]
        for customer in self.queue[: action["staff"] if self.mode == "open" else 0]:
            customer.work -= 0.5 + float(action["effort"])
        for customer in list(self.queue):
            customer.patience -= 1
            if customer.work <= 0 or not customer.patience:
                self.queue.remove(customer)
                self.stats["served" if customer.work <= 0 else "left"] += 1
                HelpDesk.served_everywhere += customer.work <= 0
                reward += 1 if customer.work <= 0 else -2
        return self.observe(), reward, False, self.clock == 24, dict(self.stats)

    def observe(self):
        work = [customer.work for customer in self.queue]
        summary = [len(work), sum(work), max(work, default=0.0)]
        return {"queue": np.array(summary, dtype="float32"), "open": int(self.mode == "open")}


class Drone(gymnasium.Env):
    """Flies among obstacles, with sub-steps, ray casting and a goal that may be missing."""

    action_space, observation_space = spaces.Box(-1, 1, (2,)), spaces.Box(-np.inf, np.inf, (14,))
    dt, substeps = 0.02, 5

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.pos, self.vel, self.angle, self.last_action = np.zeros(2), np.zeros(2), 0.0, None
        self.obstacles = self.np_random.uniform(-3, 3, (self.np_random.integers(2, 6), 2))
        self.goal = self.np_random.uniform(-1, 1, 2) if self.np_random.random() < 0.7 else None
        return self._get_obs(), {}

    def step(self, action):
        thrust, turn = action
        for _ in range(self.substeps):
            self.angle = (self.angle + 3 * turn * self.dt + math.pi) % math.tau - math.pi
            rotation = np.array(
                [[math.cos(self.angle), -math.sin(self.angle)], [math.sin(self.angle), math.cos(self.angle)]]
            )
            self.vel += self.dt * (
                rotation @ np.array([8 * thrust, 0.0]) - 0.2 * self.vel * np.linalg.norm(self.vel)
            )
            self.pos += self.dt * self.vel + self.np_random.normal(0, 1e-3, size=2)
        jerk = 0 if self.last_action is None else np.square(action - self.last_action).sum()
        self.last_action = action.copy()
        crashed = bool(
            np.any(np.linalg.norm(self.obstacles - self.pos, axis=1) < 0.3) or np.abs(self.pos).max() > 3
        )
        distance = 0.0 if self.goal is None else np.linalg.norm(self.goal - self.pos)
        return self._get_obs(), np.exp(-distance) - 0.1 * jerk - 10 * crashed, crashed, False, {}

    def _get_obs(self):
        angles = self.angle + np.linspace(0, 2 * np.pi, 8, endpoint=False)
        rays, offsets = np.stack([np.cos(angles), np.sin(angles)], axis=1), self.obstacles - self.pos
        along = rays @ offsets.T
        hits = (along > 0) & (np.sum(offsets**2, axis=1) - along**2 < 0.09)
        ranges = np.where(hits, along, 5.0).min(axis=1)
        goal = np.zeros(2) if self.goal is None else self.goal - self.pos
        return np.hstack((self.pos, self.vel, goal, ranges)).astype(np.float32)


class Trader(gymnasium.Env):
    """Reads a window of a long series, and keeps a history that grows."""

    action_space, observation_space = spaces.MultiDiscrete([3, 2]), spaces.Box(-np.inf, np.inf, (13,))

    def __init__(self, fee=0.001):
        self.prices = 100 * np.exp(np.random.default_rng(0).normal(0, 0.01, 5000).cumsum())
        self.config = {"fee": fee, "window": 10, "sizes": [0.1, 0.5]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = self.start = int(self.np_random.integers(20, 4000))
        self.cash, self.shares, self.history, self.trades = 1000, 0, [1000], []
        return self._obs(), {}

    @property
    def worth(self):
        return self.cash + self.shares * self.prices[self.t]

    def step(self, action):
        side, size = action[0] - 1, self.config["sizes"][action[1]]
        price = self.prices[self.t]
        if (
            amount := int(self.cash * size // price)
            if side > 0
            else -math.ceil(self.shares * size) * (side < 0)
        ):
            self.cash -= amount * price + abs(amount) * price * self.config["fee"]
            self.shares += amount
            self.trades.append({"t": self.t, "amount": amount, "price": round(price, 2)})
        self.t += 1
        self.history.append(self.worth)
        drawdown = 1 - self.worth / max(self.history)
        reward = math.log(self.history[-1] / self.history[-2]) - 0.01 * np.std(self.history[-5:]) / 1000
        return self._obs(), reward, drawdown > 0.2, self.t - self.start >= 30, {"worth": self.worth}

    def _obs(self):
        window = self.prices[self.t - self.config["window"] : self.t + 1]
        returns = np.diff(np.log(window))
        return np.array(
            [*returns, self.cash / self.worth, self.shares, window.mean() / window[-1]], np.float32
        )


class TicTacToe(gymnasium.Env):
    """Plays against random moves, and has its mask in `info`."""

    action_space, observation_space = spaces.Discrete(9), spaces.Box(-1, 1, (9,), np.int8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.board = np.zeros((3, 3), int)
        return self.board.flatten(), {"action_mask": self.board.flatten() == 0}

    def winner(self):
        lines = [*self.board.sum(0), *self.board.sum(1), np.trace(self.board), np.fliplr(self.board).trace()]
        return 1 if 3 in lines else -1 if -3 in lines else 0

    def step(self, action):
        row, column = divmod(action, 3)
        if self.board[row][column]:
            raise ValueError(f"Square {action} is taken.")
        self.board[row, column] = 1
        if not self.winner() and len(empty := np.argwhere(self.board == 0)):
            self.board[tuple(empty[self.np_random.choice(len(empty))])] = -1
        done = self.winner() != 0 or self.board.all()
        return self.board.flatten(), self.winner(), done, False, {"action_mask": (self.board == 0).ravel()}


class Tank(gymnasium.Env):
    """Is small enough for tests to change it in many ways. Only Python can write its notes."""

    action_space, observation_space = spaces.Discrete(3), spaces.Box(-np.inf, np.inf, (2,))
    outflow = 0.25

    def __init__(self, note_every=0, shared=None, fails_at=None):
        self.note_every, self.fails_at, self.notes = note_every, fails_at, io.StringIO()
        self.shared, self.gain, self.weights = shared, 1, np.ones(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.shared:
            self.shared["resets"] += 1
        self.levels, self.t = self.np_random.random(2), 0
        return self.levels, {}

    def step(self, action):
        self.t += 1
        self.levels += self.np_random.normal(action * self.gain - self.outflow, 0.1, 2)
        if self.note_every and self.t % self.note_every == 0:
            print(self.t, file=self.notes)
        if self.t == self.fails_at:
            raise RuntimeError(f"The tank has burst at step {self.t}.")
        reward = self.weights.sum() * (self.shared["resets"] if self.shared else 1) - abs(self.levels.sum())
        return self.levels, reward, False, self.t == 10, {"level": self.levels[0], "t": self.t}

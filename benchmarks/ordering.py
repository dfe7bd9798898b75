"""An env as a user would write it in NumPy, which imports nothing of Paceline's. A step takes about 50 µs."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box

PRODUCTS, DAYS = 4, 100
LONGEST_LEAD, LARGEST_ORDER, CAPACITY = 4, 20, 120


class Ordering(gymnasium.Env):
    """Orders products for one warehouse. Each has a lead time, and a demand that varies by weekday."""

    observation_space = Box(-np.inf, np.inf, (PRODUCTS * (LONGEST_LEAD + 2) + 2,), np.float32)
    action_space = Box(-1, 1, (PRODUCTS,), np.float32)

    def __init__(self):
        self.lead_times = np.array([1, 2, 3, 4])
        self.mean_demand = np.array([8.0, 5.0, 6.0, 3.0])
        self.price, self.cost = np.array([4.0, 6.0, 5.0, 9.0]), np.array([2.0, 3.0, 2.5, 4.0])
        self.holding_cost, self.shortage_cost, self.delivery_cost = 0.1, 1.0, 3.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = 0
        self.stock = self.np_random.integers(5, 20, PRODUCTS).astype(float)
        self.pipeline = np.zeros((LONGEST_LEAD, PRODUCTS))
        self.forecast = self.mean_demand.copy()
        return self._observe(), {}

    def step(self, action):
        order = np.round((np.clip(action, -1, 1) + 1) / 2 * LARGEST_ORDER)
        arrivals = self.pipeline[0].copy()
        self.pipeline[:-1] = self.pipeline[1:]
        self.pipeline[-1] = 0
        self.pipeline[self.lead_times - 1, np.arange(PRODUCTS)] += order

        room = max(CAPACITY - self.stock.sum(), 0)
        if arrivals.sum() > room:
            arrivals = np.floor(arrivals * room / arrivals.sum())
        self.stock += arrivals

        demand = self.np_random.poisson(self.mean_demand * (1 + 0.3 * np.sin(2 * np.pi * self.day / 7)))
        sales = np.minimum(self.stock, demand)
        self.stock -= sales
        self.forecast = 0.8 * self.forecast + 0.2 * demand

        profit = self.price @ sales - self.cost @ order - self.delivery_cost * np.count_nonzero(order)
        profit -= self.holding_cost * self.stock.sum() + self.shortage_cost * (demand - sales).sum()
        self.day += 1
        return self._observe(), float(profit), False, self.day >= DAYS, {"sales": float(sales.sum())}

    def _observe(self):
        weekday = 2 * np.pi * self.day / 7
        amounts = np.concatenate([self.stock, self.forecast, self.pipeline.ravel()]) / LARGEST_ORDER
        return np.concatenate([amounts, [np.sin(weekday), np.cos(weekday)]]).astype(np.float32)

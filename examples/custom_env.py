"""An env of your own, with a dict observation and an action mask. It needs nothing from Paceline.

paceline check examples/custom_env.py:Courier
paceline train ppo examples/custom_env.py:Courier --workers 2 --out runs/courier
paceline eval runs/courier --video courier.gif
"""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])


class Courier(gymnasium.Env):
    """Fetch a parcel and bring it home, on a grid. Each step costs 0.01; fetching and delivering pay 1."""

    def __init__(self, size=5):
        self.size = size
        self.action_space = Discrete(len(MOVES))
        self.observation_space = Dict(
            position=Box(0, size - 1, (2,)),
            parcel=Box(0, size - 1, (2,)),
            carrying=Discrete(2),
            action_mask=MultiBinary(len(MOVES)),  # this key's name is all that it takes
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.parcel = np.zeros(2, int), self.np_random.integers(1, self.size, 2)
        self.carrying, self.steps = False, 0
        return self.observe(), {}

    def step(self, action):
        assert self.legal_moves()[action], "Paceline never picks a masked action"
        self.position, self.steps = self.position + MOVES[action], self.steps + 1
        fetched = not self.carrying and (self.position == self.parcel).all()
        delivered = self.carrying and not self.position.any()
        self.carrying = self.carrying or fetched
        out_of_time = self.steps >= 10 * self.size  # truncated, not terminated: there was more to be had
        return self.observe(), float(fetched or delivered) - 0.01, delivered, out_of_time, {}

    def legal_moves(self):
        targets = self.position + MOVES
        return ((targets >= 0) & (targets < self.size)).all(1)

    def observe(self):
        return {
            "position": self.position.astype(np.float32),
            "parcel": self.parcel.astype(np.float32),
            "carrying": int(self.carrying),
            "action_mask": self.legal_moves().astype(np.int8),
        }

    def render(self):
        picture = np.full((self.size, self.size, 3), 240, np.uint8)
        picture[tuple(self.parcel)] = 240 if self.carrying else (200, 120, 0)
        picture[tuple(self.position)] = (0, 140, 60) if self.carrying else (0, 80, 200)
        return picture


if __name__ == "__main__":
    import paceline

    print("Return:", paceline.train("ppo", Courier, steps=30_000).mean_return)

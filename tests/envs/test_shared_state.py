"""Reading an env's source for state that its copies would share."""

import pytest

from paceline.envs.spreading.shared_state import find_in

MODULE = """
import itertools, random, numpy as np
from random import choice
from options import LEVELS
MAP, RNG, IDS = 0, 0, 0
NOISE = np.random.default_rng(0)
WEIGHTS = np.random.default_rng(1).normal(size=3)

class Tally:
    def tick(self):
        self.count += 1

class Shape:
    def __init__(self):
        self.size = 3

TALLY = Tally()
SHAPE = Shape()

class Env:
    seen = []
    history = []
    total = 0
    ids = itertools.count()

    def __init__(self):
        self.history = []

    def step(self, action):
        {}
"""


@pytest.mark.parametrize(
    ("line", "found"),
    [
        ("global MAP", "the global variable MAP"),
        ("MAP[action][0] = 1", "changes MAP[action]"),
        ("LEVELS.append(action)", "changes LEVELS"),
        ("Env.total += 1", "changes Env"),
        ("type(self).total += 1", "changes type(self)"),
        ("self.__class__.total = 1", "changes self.__class__"),
        ("self.seen.append(action)", "changes self.seen"),
        ("np.random.shuffle(action)", "np.random.shuffle"),
        ("return lambda: random.random()", "random.random"),
        ("choice([1, 2])", "with choice"),
        ("NOISE.normal()", "uses NOISE"),
        ("next(self.ids)", "self.ids"),
        ("TALLY.tick()", "uses TALLY"),
    ],
)
def test_shared_state_is_found(line, found):
    assert found in find_in(MODULE.format(line))


@pytest.mark.parametrize(
    "line",
    [
        "self.history.append(MAP[action] + WEIGHTS @ action + SHAPE.size + len(self.seen))",
        "self.total += 1",
        "grid = MAP.copy(); grid[0] = np.append(action, 1)",
        "self.rng = np.random.default_rng(3); random.Random(1).random(); self.np_random.random()",
        "random = self.rng; random.choice([1])",
        "dict(LEVELS).update(a=1); action[0] = next(iter(LEVELS))",
    ],
)
def test_an_envs_own_state_is_not(line):
    assert find_in(MODULE.format(line)) is None

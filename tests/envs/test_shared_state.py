"""Reading an env's source for state that its copies would share."""

from pathlib import Path

import pytest

from paceline.envs.spreading.shared_state import find_in

MODULE = """
import itertools, random, numpy as np
from random import choice
from options import LEVELS, SCHEDULE, SEEDED as DICE, Curriculum, get_pool, next_id
import options, pandas, pygame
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
CURRICULUM = Curriculum()
STATS, SIZE = {{}}, 3
START = np.zeros(2)
GRID = np.array([[0, 1], [1, 0]])
FRESH = {{"health": 3, "bag": []}}
LIVES = int("3")

def bump(counts, key):
    counts[key] += 1

@dataclass
class Player:
    cards: list = field(default_factory=list)

    def draw(self):
        self.cards.append(1)

class Env:
    seen = []
    history = []
    total = 0
    ids = itertools.count()

    def __init__(self, config, visits=[], size=3):
        self.history, self.stats, self.config, self.visits, self.size = [], STATS, config, visits, size

    @property
    def level(self):
        return LEVELS[0]

    def step(self, action):
        {}
"""
OPTIONS = """
import functools, numpy as np
SEEDED = np.random.default_rng(0)
SCHEDULE = []

class Base:
    def promote(self):
        self.stage += 1

class Curriculum(Base): ...

@functools.lru_cache()
def get_pool():
    return Curriculum()

def counter():
    n = 0
    def count_up():
        nonlocal n
        n += 1
    return count_up

next_id = counter()
"""


def find_with(line):
    Path("env.py").write_text(MODULE.format(line))
    Path("options.py").write_text(OPTIONS)
    return find_in([Path("env.py"), Path("options.py")], ["config"])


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
        ("CURRICULUM.promote()", "env.py uses CURRICULUM"),
        ("get_pool().promote()", "uses get_pool"),
        ("DICE.normal()", "uses DICE"),
        ("next_id()", "uses next_id"),
        ("options.SCHEDULE.pop()", "changes options.SCHEDULE"),
        ("self.stats['wins'] += 1", "changes self.stats"),
        ("self.config['stage']['width'] = 2", "changes self.config['stage']"),
        ("self.visits.append(action)", "changes self.visits"),
        ("self.seen += [action]", "changes self.seen"),
        ("self.level.solved = True", "changes self.level"),
        ("self.at = START; self.at += action", "changes self.at"),
        ("bump(self.stats, action)", "changes counts"),
        ("self.hero = FRESH.copy(); self.hero['bag'].append(1)", "changes self.hero['bag']"),
        ("shape = action or SHAPE; shape.size = 4", "changes shape"),
        ("for name, level in FRESH.items(): level.clear()", "changes level"),
        ("self.rng = np.random", "with np.random"),
        ("self.table.sample(1)", "with self.table.sample"),
        ("stats.norm.rvs()", "with stats.norm.rvs"),
    ],
)
def test_shared_state_is_found(line, found):
    assert found in find_with(line)


@pytest.mark.parametrize(
    "line",
    [
        "self.history.append(MAP[action] + WEIGHTS @ action + SHAPE.size + len(self.seen))",
        "self.total += 1",
        "grid = MAP.copy(); grid[0] = np.append(action, 1)",
        "self.rng = np.random.default_rng(3); random.Random(1).random(); self.np_random.random()",
        "random = self.rng; random.choice([1])",
        "dict(LEVELS).update(a=1); action[0] = next(iter(LEVELS))",
        "self.lives = LIVES; self.lives -= 1; self.left = self.config['steps']; self.left -= 1",
        "self.grid = GRID.copy(); self.grid[0][1] = 2; self.at = START.copy(); self.at += action",
        "self.hero = FRESH.copy(); self.hero['health'] -= 1; bump(self.hero, 'health')",
        "self.hero = copy.deepcopy(FRESH); self.hero['bag'].append(1); self.size += 1",
        "self.own = Curriculum(); self.own.promote(); pygame.display.update()",
        "self.table.sample(random_state=self.np_random); self.action_space.sample()",
    ],
)
def test_an_envs_own_state_is_not(line):
    assert find_with(line) is None

"""Small functions of a `State`, which the compiler must run exactly as Python does."""

# ruff: noqa: B905, C417, SIM

import bisect
import collections
import copy
import dataclasses
import enum
import functools
import heapq
import itertools
import logging
import math
import operator
import random

import numpy as np

TABLE = {"low": 0.5, "high": 2}
MOVES = {0: (0, 1), 1: (1, 0), 2: (0, -1)}
Point = collections.namedtuple("Point", "x y")
MASKED, EMPTY = np.ma.array([1.0, 2, 9], mask=[0, 0, 1]), {}
log = logging.getLogger("snippets")


class Move(enum.IntEnum):
    STAY, LEFT, RIGHT = range(3)


class Mode(enum.Enum):
    IDLE, BUSY = "idle", "busy"


@dataclasses.dataclass
class Job:
    size: float
    age: int = 0


@dataclasses.dataclass
class Order:
    amount: float
    tags: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.tags.append(self.amount > 0)


@dataclasses.dataclass(slots=True)
class Slotted:
    level: float


class Vector:
    def __init__(self, x, y=0.0):
        self.x, self.y = x, y

    def __add__(self, other):
        return Vector(self.x + other.x, self.y + other.y)

    def __rmul__(self, factor):
        return Vector(self.x * factor, self.y * factor)


class Cell(Point):
    def __add__(self, other):
        return Cell(self.x + other[0], self.y + other[1])


class Base:
    scale = 3

    def gain(self, value, /, offset=1, *, power=2):
        return (value + offset) ** power


class State(Base):
    """Has numbers and arrays of all common types. Values, lengths and some types depend on the seed."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.i, self.j, self.k = seed % 3, int(rng.integers(-9, 0)), np.int64(rng.integers(1, 9))
        self.x, self.y, self.f = rng.normal(), rng.uniform(1, 2), np.float32(rng.normal())
        self.flag, self.n, self.__secret = seed % 2 == 0, 5, 7
        self.a, self.b, self.long = rng.normal(size=5), rng.uniform(1, 2, 5), rng.normal(size=300)
        self.h, self.m = rng.normal(size=5).astype(np.float32), rng.normal(size=(3, 5))
        self.ints, self.grid = rng.integers(-4, 5, 5), rng.integers(0, 3, (4, 4), np.uint8)
        self.cube, self.ragged, self.alias = rng.normal(size=(2, 3, 4)), rng.normal(size=2 + seed), self.a[1:]
        self.mixed = [1, 2.5, np.float32(0.1), np.float64(3), True][seed % 5]
        self.maybe, self.pair = None if seed % 2 else seed, (seed, 1) if seed % 2 else np.array([0.5, seed])
        self.items, self.queue = [*rng.normal(size=2 + seed).tolist()], collections.deque([1.0] * seed, 3)
        self.cells, self.counts = {(0, 1), (seed, 2)}, collections.defaultdict(int, a=seed)
        self.jobs, self.slotted = [Job(rng.random(), age) for age in range(1 + seed)], Slotted(1.0)
        self.mode, self.name, self.point = list(Mode)[seed % 2], ["low", "high"][seed % 2], Point(seed, 0.5)
        self.shift, self.partial = (
            (lambda value, by=seed: value + by + seed),
            functools.partial(self.gain, power=3),
        )
        self.legacy, self.python_rng = np.random.RandomState(seed), random.Random(seed)

    @property
    def double(self):
        return 2 * self.x

    @double.setter
    def double(self, value):
        self.x = value / 2

    def gain(self, value, **options):
        return super().gain(value, self.scale, **options) + self.__secret

    def neighbours(self):
        for step in (-1, 1):
            if self.i + step >= 0:
                yield self.i + step

    @staticmethod
    def half(value):
        return value / 2


EXPRESSIONS = [
    lambda s: ([x**2 for x in s.long * s.long], [x**2 for x in s.long.astype(np.float32)], math.pow(s.x, 2)),
    lambda s: (np.rot90(s.m, s.j), np.fliplr(s.m), np.flipud(s.a), np.trace(s.grid), np.expand_dims(s.m, -1)),
    lambda s: (
        np.insert(s.ints, s.i - 1, s.y),
        np.delete(s.a, s.i - 1),
        np.delete(s.m, s.i, 0),
        np.r_[s.x, s.h],
    ),
    lambda s: (
        np.pad(s.grid, 1, constant_values=9),
        np.column_stack([s.a, s.h]),
        np.nan_to_num(s.h * np.inf),
    ),
    lambda s: (
        s.i + s.j,
        s.i - s.j,
        s.i * s.j,
        s.i / s.j,
        s.i // s.j,
        s.i % s.j,
        s.j**3,
        -s.j,
        1 << s.i,
        ~s.j,
    ),
    lambda s: (
        s.j // 2,
        s.j % 4,
        s.x // 0.3,
        s.x % -0.7,
        s.y**s.x,
        s.y**-2,
        2**s.j,
        divmod(s.j, 4),
        s.i & 1 | 4,
    ),
    lambda s: (
        s.f * 0.1,
        s.f * s.k,
        s.f + s.i,
        s.k / 2,
        s.k // 2,
        s.f**2,
        s.f > 0.1,
        s.flag + s.flag,
        s.k**2,
    ),
    lambda s: (
        s.mixed * 2,
        s.mixed / s.f,
        s.mixed + s.mixed,
        abs(-s.mixed),
        np.array([s.mixed, s.f]),
        s.mixed > 1,
    ),
    lambda s: (
        int(s.x * 9),
        float(s.k),
        bool(s.i),
        round(s.x * 9),
        round(s.x, 2),
        np.float32(s.x),
        np.int8(s.j),
    ),
    lambda s: (math.floor(s.x), math.ceil(s.f), math.atan2(s.x, s.y), math.hypot(s.x, 1), math.log(s.y, 2)),
    lambda s: (
        min(s.x, 0),
        max(s.i, s.f, 1.5),
        min(s.items),
        max(s.a),
        sum(s.queue),
        sum(s.h),
        sum(s.ints > 0),
    ),
    lambda s: (
        s.i and s.x,
        s.maybe or 4,
        not s.items,
        0 < s.i <= 1,
        s.maybe is None,
        s.flag is True,
        s.maybe == 2,
    ),
    lambda s: (
        np.sin(s.x),
        np.exp(s.f),
        np.tanh(s.h),
        np.log1p(s.b),
        np.arctan2(s.m, s.b),
        np.sign(s.a),
        s.b**s.a,
    ),
    lambda s: (
        s.h * 2.5,
        s.h * s.a,
        s.ints / 2,
        s.ints // 2,
        s.ints % 3,
        s.grid + 255,
        s.grid > -1,
        s.h**2,
        s.b**0.5,
    ),
    lambda s: (
        s.m + s.a,
        s.m[:, :1] * s.a,
        s.a - [1, 2, 3, 4, 5],
        ~(s.a > 0) & (s.ints != 0),
        -s.ints,
        s.ints**2,
    ),
    lambda s: (
        np.maximum(s.h, 0),
        np.minimum(s.ints, s.x),
        np.abs(s.ints),
        np.sqrt(s.k),
        np.floor(s.a),
        np.mod(s.a, 2),
    ),
    lambda s: (
        np.clip(s.x, -1, 0.5),
        np.clip(s.j, -3, 3),
        np.clip(s.h, -0.5, s.y),
        s.ints.clip(min=0),
        np.clip(s.f, 0, None),
    ),
    lambda s: (
        np.round(s.a),
        np.round(s.h, 2),
        np.round(s.x),
        s.ints.round(),
        s.a.astype(int),
        s.f.astype(int),
        s.a.item(0),
    ),
    lambda s: (
        np.where(s.a > 0, s.h, 0),
        np.where(s.flag, 1, s.x),
        np.where(s.m > 0),
        np.argwhere(s.grid == 1),
    ),
    lambda s: (
        s.a.sum(),
        s.long.sum(),
        s.m.sum(0),
        s.m.sum(axis=-1, keepdims=True),
        s.grid.sum(),
        np.prod(s.ints),
    ),
    lambda s: (
        s.h.mean(),
        s.ints.mean(),
        s.m.mean(0),
        s.long.std(),
        np.var(s.m, axis=1),
        np.mean(s.items),
        s.ragged.sum(),
    ),
    lambda s: (
        s.a.max(),
        np.min(s.m, 0),
        (s.m > 0).any(1),
        np.all(s.ints),
        s.a.argmax(),
        np.argmin(s.grid),
        s.m.argmax(1),
    ),
    lambda s: (
        s.m @ s.a,
        s.a @ s.b,
        s.m.T @ s.m,
        np.dot(s.ints, s.h),
        s.m[:, 0] @ s.m,
        np.outer(s.a, s.h),
        s.a.dot(s.a),
    ),
    lambda s: (
        np.linalg.norm(s.h),
        np.linalg.norm(s.m, axis=1),
        np.linalg.norm(s.ints, 1),
        np.cross(s.a[:3], s.b[2:]),
    ),
    lambda s: (
        np.linalg.solve(s.m @ s.m.T, s.a[:3]),
        np.interp(s.x, [0, 1], [2, 5]),
        np.sort(s.a)[-2:],
        np.median(s.a),
    ),
    lambda s: (
        s.a[s.i],
        s.a[-1 - s.i],
        s.a[s.i :],
        s.a[: s.j],
        s.a[::-2],
        s.m[s.i],
        s.m[..., s.i],
        s.m[None, 1:, ::2],
    ),
    lambda s: (
        s.a[s.a > 0],
        s.a[[0, -1]],
        s.a[s.ints],
        s.m[[0, 2], [1, s.i]],
        s.m[:, s.ints > 0],
        s.m[s.m > 0].sum(),
    ),
    lambda s: (
        s.cube[[0, 1], :, s.i],
        s.cube[:, [0, 2], [1, 3]],
        s.grid[tuple(s.ints[:2] % 4)],
        s.m[np.arange(3), s.i],
    ),
    lambda s: (
        np.concatenate([s.h, [s.x], (1, s.i)]),
        np.concatenate((s.m, s.m), 1),
        np.append(s.ragged, s.i),
    ),
    lambda s: (
        np.hstack([s.x, s.h]),
        np.vstack([s.m, s.a]),
        np.stack([s.a, s.b], -1),
        np.r_[s.x, s.a],
        np.tile(s.a, 2),
    ),
    lambda s: (
        np.roll(s.a, s.j),
        np.roll(s.m, 1),
        np.roll(s.m, -1, axis=1),
        np.diff(s.a),
        s.ints.cumsum(),
        np.flip(s.a),
    ),
    lambda s: (
        s.m.reshape(-1, 3),
        s.m.T.ravel(),
        s.m.T.flatten(),
        s.cube.transpose(2, 0, 1),
        s.ragged.shape,
        s.m.size,
    ),
    lambda s: (
        np.zeros(s.i + 1, int),
        np.ones((2, s.n)),
        np.full(2, s.f),
        np.zeros_like(s.h),
        np.eye(3)[s.i],
        np.arange(s.i),
    ),
    lambda s: (
        np.array([[s.i, 2], [s.x, s.flag]]),
        np.array(s.pair, np.float32),
        np.array(s.items),
        np.array([*s.queue, s.i]),
    ),
    lambda s: (
        np.array_equal(s.ints[:2], s.pair),
        np.allclose(s.a, s.a + 1e-9),
        np.isclose(s.x, 0, atol=1),
        np.isnan(s.h),
    ),
    lambda s: (
        int(np.count_nonzero(s.grid)),
        np.flatnonzero(s.ints),
        s.ints.tolist(),
        s.f.item(),
        np.ndim(s.x),
        len(s.m),
    ),
    lambda s: (
        [x * i for i, x in enumerate(s.a, 1) if x > 0],
        [a + b for a, b in zip(s.items, s.ints)],
        [*reversed(s.items)],
    ),
    lambda s: (
        any(x > 1 for x in s.long),
        all(j.age < 2 for j in s.jobs),
        next((i for i in range(5) if s.a[i] > 0), -1),
    ),
    lambda s: (
        max(s.jobs, key=lambda j: j.size).age,
        sorted(s.items),
        sorted(range(5), key=lambda i: -s.a[i]),
        [0] * s.i,
    ),
    lambda s: (
        TABLE[s.name] * s.x,
        MOVES[s.i][0],
        {0: 1.5, 1: 2}.get(s.i, -1),
        TABLE.get("none"),
        [1, 2.5, "a"][s.i],
    ),
    lambda s: (
        (s.i, 2) in s.cells,
        s.i in (0, 2),
        s.name in {"low"},
        s.i in s.ints,
        "a" in s.counts,
        (s.i, 1) == (1, 1),
    ),
    lambda s: (
        {k: v * s.x for k, v in TABLE.items()},
        sum(TABLE.values()),
        {"a": s.i, **TABLE},
        list(TABLE.keys()),
    ),
    lambda s: (
        s.i == Move.LEFT,
        Move(s.i).name,
        s.mode is Mode.IDLE,
        s.mode.value,
        s.a[Move.RIGHT],
        len(Move),
        f"{s.name}{s.x:.2f}",
    ),
    lambda s: (
        s.gain(s.x),
        s.gain(s.i, power=1),
        s.partial(2),
        s.shift(1),
        s.double,
        s.half(s.i),
        State.scale,
        [*s.neighbours()],
    ),
    lambda s: (
        s.point.x,
        Point(s.x, 1).x,
        s.point._replace(y=s.x),
        Job(s.x),
        Order(s.x),
        vars_of(2 * Vector(s.x) + Vector(1, s.y)),
    ),
    lambda s: (
        hasattr(s, "a"),
        getattr(s, "none", 3),
        isinstance(s.pair, tuple),
        isinstance(s.mixed, int | float),
        s.pair[1],
    ),
    lambda s: (
        s.rng.random(),
        s.rng.uniform(-1, s.b),
        s.rng.normal(s.a, 2),
        s.rng.standard_normal((2, 2)),
        s.rng.exponential(s.y),
    ),
    lambda s: (
        s.rng.integers(5),
        s.rng.integers(s.j, 4, size=3),
        s.rng.integers(0, s.ints + 5),
        s.rng.integers(3, endpoint=True),
    ),
    lambda s: (
        s.rng.poisson(s.b * 9),
        s.rng.poisson(3),
        s.rng.binomial(s.k * 30, 0.4),
        s.rng.gamma(2, s.y),
        s.rng.geometric(0.2),
    ),
    lambda s: (
        s.rng.choice(4),
        s.rng.choice([2, 5]),
        s.rng.choice(s.a, 3),
        s.rng.choice(5, p=s.b / s.b.sum()),
        s.rng.choice(s.m),
    ),
    lambda s: (
        s.rng.choice(9, 2, replace=False),
        s.rng.permutation(4),
        s.rng.beta(1, 2),
        s.rng.dirichlet(s.b),
        s.rng.lognormal(),
    ),
    lambda s: (
        s.legacy.randn(),
        s.legacy.randint(4),
        s.python_rng.gauss(0, 1),
        s.python_rng.choice(s.items),
        log.debug("%s", s.x),
        logging.info("%s", s.x),
    ),
    lambda s: (
        [a * b for a, b in itertools.product(s.items, (1, 2))],
        copy.deepcopy(s.items),
        list(map(abs, s.items)),
        s.items[-2:],
    ),
    lambda s: (
        np.divide(s.a, s.ints, out=np.full(5, 7.0), where=s.ints > 0),
        np.copyto(s.a, 0, where=s.h > 0),
    ),
    lambda s: (np.sum(MASKED), np.mean(MASKED), np.sum(MASKED * s.a[:3]), Cell(s.i, 1) + (1, 2)),  # noqa: RUF005
    lambda s: (np.round(s.a * 100, -1), np.linalg.norm(s.m, 1, axis=(0, 1))),
    lambda s: (
        bool(EMPTY.values()),
        sorted(s.counts.items()),
        max(TABLE.items(), key=operator.itemgetter(1)),
    ),
    lambda s: ([*enumerate(s.pair)], [*zip(s.pair, s.a)], [step * 2 for step in s.neighbours()]),
    lambda s: (any(map(lambda x: s.rng.random() < x, s.a)), next(iter(s.counts)), *map(min, s.a, s.b)),
]


def vars_of(vector):
    return vector.x, vector.y


def changes_arrays_through_views(s):
    s.alias[0] = 9
    s.a[1:] = s.a[:-1]
    row = s.m[s.i]
    row *= 2
    s.m[s.m < 0] = 0
    s.ints[[0, 0, 1]] += 1
    s.ints[2] = s.x * 10
    s.h += s.b
    s.grid[1:3, ::2] = [7, 8]
    s.b[[0, 1]] = s.b[[1, 0]]
    np.clip(s.cube, -1, 1, out=s.cube)
    s.long.fill(s.i)
    s.ragged.sort()
    np.fill_diagonal(s.grid, 9)
    np.add.at(s.ints, [0, 0], 1)
    s.rng.shuffle(s.b)
    return s.alias, row


def keeps_new_arrays_aliased(s):
    fresh = np.zeros(3)
    s.first = s.second = fresh
    s.tail = fresh[1:]
    fresh[1] = s.x
    s.second[2] += 1
    s.before = s.a
    s.a = s.a + 1
    either = s.a if s.flag else s.b
    either[0] = 5
    return s.first is s.second, s.tail.copy()


def changes_containers(s):
    s.items.append(s.items.pop(0) + s.i)
    s.items[-1] *= 2
    s.items += [s.x]
    s.queue.append(s.x)
    s.queue.append(s.y)
    s.cells.add((s.i, s.j))
    s.cells.discard((0, 1))
    s.counts[s.name] += 1
    del s.counts["a"]
    for job in s.jobs:
        job.age += 1
    s.jobs = [job for job in s.jobs if job.size > 0.3] + [Job(s.y)]
    s.jobs.sort(key=lambda job: job.size)
    heapq.heapify(s.items)
    heapq.heappush(s.items, s.y)
    bisect.insort(s.items, 0.0)
    s.slotted.level, s.double = s.x, 3
    return heapq.heappop(s.items), s.queue.popleft()


def builds_lists_and_dicts(s):
    parts, info = [], {"a": s.x}
    for i in range(s.n):
        parts.append(s.a[i] * i)
    parts[s.i] = 0
    same = parts
    same.extend(s.h[:2])
    first, *rest = parts
    if s.flag:
        info["b"] = rest
    info.update(c=first)
    return np.array(parts, np.float32), info


def loops_with_changing_types(s):
    total, position, best = 0, s.h, None
    for t in range(40 + s.i):
        if t % 3 == 0:
            continue
        previous, position = position, position + 0.1 * s.a
        total += previous[0]
        pair = [total, t]
        if best is None or pair[0] > best[0]:
            best = pair
        if total > 20:
            break
    else:
        total = -total
    while True:
        cell = s.rng.integers(4, size=2)
        if s.grid[cell[0], cell[1]] != 1:
            break
    return total, best, previous, cell


def returns_from_nested_loops(s):
    for row in range(len(s.grid)):
        for column, value in enumerate(s.grid[row]):
            if value == 2 and row >= s.i:
                return row, column
    return None


def nearest(s, target):
    return min(s.items, key=lambda item: abs(item - target)), any(item > target for item in s.items)


def calls_helpers_in_a_loop(s):
    return [nearest(s, target) for target in s.ragged]


def defines_functions(s):
    count = 0

    def visit(value, weight=2):
        nonlocal count
        count += 1
        return value * weight + s.x

    with np.errstate(divide="ignore"):
        results = [visit(x) for x in s.ragged]
    match s.i:
        case 0 | 2 if s.flag:
            kind = "even"
        case _:
            kind = "other"
    try:
        return results, count, kind
    except ValueError:
        return None


def changes_copies_of_rows(s):
    chosen, picked, position = s.rng.choice(s.m), s.m[np.array(s.i)], [1.0, 2.0]
    chosen += 1
    picked += 1
    position += s.a[:2]
    return chosen, picked, position


def iterates_lazily(s):
    room = 6.0
    fitting = (size for size in s.b if size < room)
    for size in filter(lambda size: size < room - 3, s.b):
        room -= size
    for size in fitting:
        room -= size
    for index, size in enumerate(s.queue):
        s.queue[(index + 1) % len(s.queue)] += size

    def fill(sizes):
        for size in sizes:
            s.y -= size

    fill(size for size in s.b if s.y > 0)
    first, second = map(int, s.b[:2])
    return room, dict(zip(TABLE, [first, second]))


STATEMENTS = [
    *(changes_copies_of_rows, iterates_lazily),
    *(changes_arrays_through_views, keeps_new_arrays_aliased, changes_containers, builds_lists_and_dicts),
    *(loops_with_changing_types, returns_from_nested_loops, calls_helpers_in_a_loop, defines_functions),
]

# Python raises in these, or needs what machine numbers lack, for the state of seed 0 at least.
BEYOND = [
    lambda s: (s.j - 2) * 2**62,
    lambda s: s.j // s.i,
    lambda s: s.x / (s.i * 1.0),
    lambda s: (s.i - 1.0) ** 0.5,
    lambda s: math.sqrt(s.i - 1),
    lambda s: s.a[s.i + 5],
    lambda s: s.a[s.i - 6],
    lambda s: s.a[s.ints + 10],
    lambda s: s.items[s.i + 2],
    lambda s: s.grid + (300 + s.i),
    lambda s: s.a + s.ragged,
    lambda s: s.a[s.a > 99].max(),
    lambda s: int(s.x * math.inf),
    lambda s: s.ints**s.j,
    lambda s: TABLE[s.mode.value],
    lambda s: s.rng.normal(0, s.j),
    lambda s: s.rng.choice(5, p=s.b),
    lambda s: s.queue.pop(),
    lambda s: s.nothing,
    lambda s: (lambda pairs: [*pairs, *pairs])(zip(s.a, s.b)),
    lambda s: sum((x for x in s.a * 2) if s.x > 0 else (x for x in s.b * 3)),
    lambda s: np.putmask(s.a, s.ragged > 0, 1),
    lambda s: np.add(s.a, 1, s.b),
    lambda s: np.nan_to_num(s.a, copy=False),
]

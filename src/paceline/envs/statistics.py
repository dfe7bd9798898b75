"""The running statistics of wrappers that normalise, such as Gymnasium's `NormalizeObservation`.

A policy only makes sense with the statistics that it was trained under. So they are pooled over the envs,
stored in the policy's file, and frozen wherever the policy is evaluated.
"""

import collections
import contextlib
import copy
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol, Self

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, VectorRewardWrapper

from paceline.envs.base import BatchedEnv
from paceline.errors import UsageError

_OF_REWARDS = ("return", "reward", "ret_")
_INLINE_NAMES = [re.compile(f"(?i)(^|_)({names})$") for names in ("mean", "var|variance|m2|std", "count|n")]
_KEEP_OBSERVATIONS = {
    *("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo"),
    *("NormalizeReward", "RewardTap", "VectorRewardTap", "SyncVectorEnv", "FrameStack"),
}


class _Running(Protocol):
    """Gymnasium's `RunningMeanStd`, or one of the many copies of it."""

    mean: np.ndarray
    var: np.ndarray
    count: float
    update: Callable[..., None] | None


@dataclasses.dataclass(frozen=True)
class Moments:
    """One wrapper's statistics. `count` is the number of samples that one env has seen, on average.

    `formula` is set if the policy sees just `clip((obs - mean) / sqrt(var + epsilon), low, high)`. It holds
    those three numbers, with None for no bound.
    """

    mean: np.ndarray
    var: np.ndarray
    count: float
    of_observations: bool
    formula: tuple[float, float | None, float | None] | None = None

    def to_json(self) -> dict[str, object]:
        return vars(self) | {"mean": self.mean.tolist(), "var": self.var.tolist()}

    @classmethod
    def from_json(cls, stored: dict) -> Self:
        mean, var = np.array(stored["mean"], float), np.array(stored["var"], float)
        if mean.shape != var.shape:
            raise ValueError("the mean and the variance of the env's statistics differ in shape")
        formula = None
        if stored["formula"]:
            epsilon, low, high = stored["formula"]
            formula = (float(epsilon), low and float(low), high and float(high))
        return cls(mean, var, float(stored["count"]), bool(stored["of_observations"]), formula)

    def normalize(self, obs: np.ndarray) -> np.ndarray:
        assert self.formula
        epsilon, low, high = self.formula
        scaled = (obs - self.mean) / np.sqrt(self.var + epsilon)
        return scaled.clip(-np.inf if low is None else low, np.inf if high is None else high).astype("f")


Statistics = dict[str, Moments]
"""By the wrapper's class and attribute, such as `NormalizeObservation.obs_rms`."""


def measure(env: BatchedEnv) -> list[tuple[str, Moments]]:
    """Returns the statistics of each env in this process."""
    found = []
    for place in _places(env):
        running, of_observations = place.running, not any(word in place.name for word in _OF_REWARDS)
        formula = _formula(place) if of_observations else None
        moments = np.array(running.mean, float), np.array(running.var, float), float(running.count)
        found.append((place.name, Moments(*moments, of_observations, formula)))
    return found


def pooled(measured: Iterable[Sequence[tuple[str, Moments]]]) -> Statistics:
    """Returns the mean and variance of all envs' samples together, given each process's `measure`."""
    groups = collections.defaultdict(list)
    for name, moments in (pair for pairs in measured for pair in pairs):
        groups[name].append(moments)
    statistics = {}
    for name, group in groups.items():
        counts = [one.count for one in group]
        weights = counts if sum(counts) > 0 else None
        mean = np.average([one.mean for one in group], 0, weights)
        var = np.average([one.var + (one.mean - mean) ** 2 for one in group], 0, weights)
        statistics[name] = dataclasses.replace(group[0], mean=mean, var=var, count=float(np.mean(counts)))
    return statistics


def assign(env: BatchedEnv, statistics: Statistics) -> None:
    """Has the wrappers in this process go on from these statistics."""
    for place in _places(env):
        if place.name in statistics:
            place.replace(_holding(place, statistics[place.name]))


def freeze(env: BatchedEnv, statistics: Statistics | None) -> None:
    """Until `thaw`, the wrappers in this process use these statistics, or their own, and update nothing."""
    undo: list[Callable[[], None]] = []
    env.thawing.append(undo)
    for place in _places(env):
        if statistics is None or place.name in statistics:
            still = _holding(place, statistics[place.name]) if statistics else copy.copy(place.running)
            still.update = _ignore
            place.replace(still)
            undo.append(functools.partial(place.replace, place.running))


def thaw(env: BatchedEnv) -> None:
    for undo in env.thawing.pop():
        undo()


@contextlib.contextmanager
def frozen(env: BatchedEnv, statistics: Statistics | None) -> Iterator[None]:
    """Within this, the wrappers of all processes are frozen."""
    env.in_each_process(freeze, statistics)
    yield
    env.in_each_process(thaw)  # not after an error, when a worker may be gone


@contextlib.contextmanager
def behind_normalizer(policy: object) -> Iterator[None]:
    """Within this, a policy with a built-in normaliser skips it, because the env has done that already."""
    members = getattr(policy, "__dict__", {})
    before = members.get("is_behind_normalizer", False)
    members["is_behind_normalizer"] = True
    try:
        yield
    finally:
        members["is_behind_normalizer"] = before


@contextlib.contextmanager
def as_trained(env: BatchedEnv, policy: object) -> Iterator[None]:
    """If `env` has the wrappers that a loaded policy was trained behind, they use its statistics, frozen."""
    trained = of_observations(getattr(policy, "env_statistics", {}))
    if trained and trained.keys() <= pooled(env.in_each_process(measure)).keys():
        with frozen(env, trained), behind_normalizer(policy):
            yield
    else:
        yield


def wrapper_of(name: str) -> str:
    """Returns the class's name in a key of `Statistics`."""
    return name.partition(".")[0]


def of_observations(statistics: Mapping[str, Moments]) -> Statistics:
    return {name: moments for name, moments in statistics.items() if moments.of_observations}


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where one env keeps running statistics. `outer` are the wrappers and transforms around `owner`."""

    name: str
    running: _Running
    replace: Callable[..., None]
    owner: object = None
    outer: Sequence[object] = ()


@dataclasses.dataclass
class _Inline:
    """The statistics of a wrapper or a transform of observations that keeps them in attributes of its own."""

    owner: object
    names: tuple[str, str, str]  # of the mean, the spread and the count
    mean: np.ndarray
    var: np.ndarray
    count: float
    update: Callable[..., None] | None = None  # `freeze` sets it

    @classmethod
    def of(cls, layer: object) -> "_Inline | None":
        members = getattr(layer, "__dict__", {})
        if not (isinstance(layer, gymnasium.ObservationWrapper) or hasattr(type(layer), "output_space")):
            return None
        mean, spread, count = (next(filter(pattern.search, members), "") for pattern in _INLINE_NAMES)
        if not (mean and spread and count and isinstance(members[mean], np.ndarray | np.floating | float)):
            return None
        samples, var = float(members[count]), np.array(members[spread], float)
        if spread.endswith("std"):
            var = var**2
        elif spread.lower().endswith("m2"):  # Welford's sum of squared deviations
            var = var / max(samples, 1)
        return cls(layer, (mean, spread, count), np.array(members[mean]), var, samples)

    def install(self) -> None:
        """Writes these to the owner. If they are frozen, that is repeated before each observation."""
        method = "observation" if isinstance(self.owner, gymnasium.ObservationWrapper) else "apply"
        vars(self.owner).pop(method, None)
        self._write()
        if self.update:
            vars(self.owner)[method] = functools.partial(self._frozen, getattr(self.owner, method))

    def _frozen(self, method: Callable[[object], object], obs: object) -> object:
        self._write()
        return method(obs)

    def _write(self) -> None:
        members, (mean, spread, count) = vars(self.owner), self.names
        value = np.sqrt(self.var) if spread.endswith("std") else self.var
        value = value * max(self.count, 1) if spread.lower().endswith("m2") else value
        members[mean], members[spread] = self.mean.copy(), np.array(value, self.mean.dtype)
        members[count] = round(self.count) if isinstance(members[count], int) else self.count


def _places(env: BatchedEnv) -> Iterator[_Place]:
    transforms = env.transform_chain()
    chains: list[tuple[object, Sequence[object]]] = [(x, transforms[:i]) for i, x in enumerate(transforms)]
    around = {id(inner): layer for layer in env.layers() for inner in _directly_inside(layer)}
    for layer in env.layers():
        wrappers, current = list[object](transforms), layer
        while (current := around.get(id(current))) is not None:
            wrappers.append(current)
        chains.append((layer, wrappers))
    for layer, outer in chains:
        twins = sum(type(other) is type(layer) for other in outer)
        for attribute, value in getattr(layer, "__dict__", {}).items():
            if _is_running(value):
                name = f"{type(layer).__name__}.{attribute}" + f".{twins}" * bool(twins)
                yield _Place(name, value, functools.partial(setattr, layer, attribute), layer, outer)
        if inline := _Inline.of(layer):
            yield _Place(f"{type(layer).__name__}.{inline.names[0]}", inline, _Inline.install, layer, outer)
        if isinstance(layer, AsyncVectorEnv):
            yield from _places_in_processes(layer)


def _places_in_processes(vector: AsyncVectorEnv) -> Iterator[_Place]:
    """Gymnasium's own worker processes can only be asked for attributes by name."""
    for name in ("NormalizeObservation.obs_rms", "NormalizeReward.return_rms"):
        attribute = name.partition(".")[2]
        if all(vector.call("has_wrapper_attr", attribute)):
            values = list(vector.get_attr(attribute))
            for index, running in enumerate(tuple(values)):
                yield _Place(name, running, functools.partial(_set_one, vector, attribute, values, index))


def _set_one(vector: AsyncVectorEnv, attribute: str, values: list, index: int, running: _Running) -> None:
    values[index] = running
    vector.set_attr(attribute, values)


def _directly_inside(layer: object) -> list[object]:
    members = getattr(layer, "__dict__", {})
    return members["envs"] if isinstance(layer, gymnasium.vector.SyncVectorEnv) else [members.get("env")]


def _is_running(value: object) -> bool:
    members = getattr(value, "__dict__", {})
    return (
        {"mean", "var", "count"} <= members.keys()
        and isinstance(members["mean"], np.ndarray | np.floating | float)
        and hasattr(value, "update")
    )


def _holding(place: _Place, moments: Moments) -> _Running:
    running, own = copy.copy(place.running), np.asarray(place.running.mean)
    if own.ndim and moments.mean.ndim and own.shape != moments.mean.shape:
        raise UsageError(
            f"The run's {place.name} has the shape {moments.mean.shape}, but this env's has {own.shape}."
        )
    running.mean, running.var = (np.array(x, own.dtype) for x in (moments.mean, moments.var))
    running.count = moments.count
    return running


def _ignore(*_: object) -> None:
    pass


def _formula(place: _Place) -> tuple[float, float | None, float | None] | None:
    """Returns None unless the wrapper is Gymnasium's, and those around it at most clip its observations."""
    kind = type(place.owner)
    if kind.__name__ != "NormalizeObservation" or not kind.__module__.startswith("gymnasium."):
        return None
    changing = [layer for layer in place.outer if not _keeps_observations(layer)]
    bounds = _bounds_of(changing[0], np.shape(place.running.mean)) if len(changing) == 1 else None
    if changing and not bounds:
        return None
    low, high = bounds or (None, None)
    return float(vars(place.owner)["epsilon"]), low, high


def _keeps_observations(layer: object) -> bool:
    of_others = gymnasium.ActionWrapper | gymnasium.RewardWrapper | VectorRewardWrapper
    if isinstance(layer, of_others | gymnasium.vector.VectorActionWrapper):
        return True
    if isinstance(layer, BatchedEnv) and layer.out.obs is vars(layer)["env"].out.obs:
        return True
    return type(layer).__name__ in _KEEP_OBSERVATIONS


@np.errstate(all="ignore")
def _bounds_of(layer: object, shape: tuple[int, ...]) -> tuple[float, float] | None:
    """Returns the bounds of a `TransformObservation` whose function turns out to be a clip."""
    if type(layer) is not gymnasium.wrappers.TransformObservation:
        return None
    low, high = (float(np.ravel(layer.func(np.full(shape, far, "f")))[0]) for far in (-1e30, 1e30))
    noise = np.random.default_rng(0).normal(size=shape)
    trials = [np.asarray(noise * scale, "f") for scale in (0.1, 1, -1, 10, -10, 1e3, -1e3)]
    is_clip = all(np.array_equal(layer.func(x.copy()), x.clip(low, high)) for x in trials)
    return (low, high) if is_clip else None

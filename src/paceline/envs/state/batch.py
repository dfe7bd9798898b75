"""The plain state of a batch of envs, in whichever processes they are.

Each single env is saved by itself, so that it can be put back under another number of workers. The rest of
a process's batch, such as its transforms or a simulator that steps all envs at once, is saved as one.
"""

import functools
import sys
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, TypedDict

from paceline.envs.base import BatchedEnv, layers_of
from paceline.envs.parallel import ParallelEnv
from paceline.envs.serial import SerialEnv
from paceline.envs.state import kinds
from paceline.envs.state.attributes import Cache, Saved, Tracker
from paceline.envs.state.outcome import Outcome
from paceline.envs.teams.env import TeamEnv
from paceline.envs.teams.zoo import Zoo

_MOST_FUNCTIONS = 500


class Share(TypedDict):
    """The state of the envs in one process."""

    ids: tuple[int, int]
    """The first env's number, and how many there are."""
    arguments: int
    """A digest of the `env_kwargs`."""
    singles: list[Saved]
    batch: Saved
    globals: dict[str, int]
    """The digests of those that have changed."""


class Envs(Protocol):
    """A `BatchedEnv`, or a collector."""

    def in_each_process(self, function, *args: object) -> list: ...  # type: ignore[no-untyped-def]


def track(envs: Envs) -> None:
    """Takes the envs' present state for the one that they were built with."""
    envs.in_each_process(_track)


def save(envs: Envs, only_first: bool = False) -> list[Share]:
    """Returns each process's state, or nothing for envs that are not tracked."""
    return [share for share in envs.in_each_process(_save, only_first) if share]


def restore(envs: Envs, shares: Sequence[Share]) -> Outcome:
    """Puts the attributes back. An env that has none of its own in `shares` gets those of another."""
    return Outcome.join(envs.in_each_process(_restore, shares))


def restore_afresh(envs: Envs, shares: Sequence[Share]) -> Outcome:
    """Does what `restore` does, for envs that are about to start new episodes from their seeds."""
    return Outcome.join(envs.in_each_process(_restore_afresh, shares)) if shares else Outcome()


class Globals:
    """Watches the module-level and enclosed variables that some functions use.

    These belong to the whole process, so they are not restored. But the user is told if they have changed.
    """

    def __init__(self, functions: Iterable[types.FunctionType], tracker: Tracker, cache: Cache) -> None:
        self._tracker, self._functions = tracker, list(dict.fromkeys(functions))
        for function in self._functions:  # which grows
            used = kinds.used_by(function).values()
            called = [x for value in used for x in kinds.functions_of(value) if x not in self._functions]
            if len(self._functions) < _MOST_FUNCTIONS:
                self._functions += [x for x in called if not kinds.is_library(str(x.__module__))]
        self._first = self._digests(cache)
        self.packages = {_package_behind(value) for value in self._used().values()}
        """Those that the functions call, or whose objects they use."""

    def save(self, cache: Cache) -> dict[str, int]:
        return {name: x for name, x in self._digests(cache).items() if x != self._first.get(name)}

    def compare(self, saved: Mapping[str, int]) -> Outcome:
        digests = self._digests({}) if saved else {}
        lost = [name for name, digest in saved.items() if digests.get(name, digest) != digest]
        return Outcome(is_whole=not lost, lost=lost)

    def _digests(self, cache: Cache) -> dict[str, int]:
        code = (*kinds.FUNCTIONS, types.ModuleType, type)
        data = {name: value for name, value in self._used().items() if not isinstance(value, code)}
        return {name: self._tracker.look_at(value, cache).digest for name, value in data.items()}

    def _used(self) -> dict[str, object]:
        return {name: x for function in self._functions for name, x in kinds.used_by(function).items()}


class CallbackState:
    """Saves and restores the attributes of callbacks that are objects. Make it before their first call."""

    def __init__(self, callbacks: Sequence[object]) -> None:
        code = [_code_of(callback) for callback in callbacks]
        owners = [getattr(one, "__self__", one) for one in code]
        self._tracker = Tracker([one for one in owners if kinds.is_simple(type(one), ())], {})
        functions = [function for one in code for function in kinds.functions_of(one)]
        self._globals = Globals([*functions, *self._tracker.functions()], self._tracker, {})

    def save(self) -> tuple[Saved, dict[str, int]]:
        return self._tracker.save({}), self._globals.save({})

    def restore(self, saved: tuple[Saved, dict[str, int]]) -> Outcome:
        """A callback that is not given again is no loss."""
        attributes = saved[0]
        given = {path: x for path, x in attributes["digests"].items() if self._tracker.has_root_of(path)}
        hidden = [name for name in attributes["hidden"] if self._tracker.has_root_of(name)]
        outcome = self._tracker.restore({**attributes, "digests": given, "hidden": hidden}, {})
        outcome.rebuilt = []  # the caller has built these, perhaps to differ
        return Outcome.join([outcome, self._globals.compare(saved[1])])


class _BatchTracker:
    """Follows the part of a batch that is in this process."""

    def __init__(self, env: BatchedEnv) -> None:
        self._ids, inner, cache = (env.first_env_id, env.num_envs), env.innermost_env, Cache()
        singles = single_envs(inner)
        self._singles = [Tracker(layers, cache) for layers in singles]
        roots = [*env.transform_chain(), *([] if isinstance(inner, ParallelEnv) else [inner])]
        roots += [] if singles or isinstance(inner, ParallelEnv) else inner.layers()
        others = [layer for layers in singles for layer in layers] + [inner] * isinstance(inner, ParallelEnv)
        # A robot simulator's tensors go with physics that cannot be saved. Its counters drive its curricula.
        self._batch = Tracker(roots, cache, others, only_numbers=bool(inner.as_robot))
        first = self._singles[0] if singles else self._batch
        self._globals = Globals([*first.functions(), *self._batch.functions()], first, cache)
        self._arguments = Tracker([], cache).look_at(sorted((env.built_from or {}).items()), {}).digest
        packages = {kinds.package_of(base) for layer in inner.layers() for base in type(layer).__mro__}
        # Whether no simulator can be keeping state where no attribute leads, as PyBullet does.
        self._is_transparent = all(map(_keeps_no_state, packages | self._globals.packages))
        self.cost = sum(tracker.cost for tracker in (*self._singles, self._batch))
        self.restored: Sequence[Share] = ()

    def save(self, only_first: bool) -> Share:
        cache = Cache()
        return Share(
            ids=self._ids,
            arguments=self._arguments,
            singles=[tracker.save(cache) for tracker in self._singles[: 1 if only_first else None]],
            batch=self._batch.save(cache),
            globals=self._globals.save(cache),
        )

    def restore(self, shares: Sequence[Share]) -> Outcome:
        self.restored, cache, (first, count) = shares, Cache(), self._ids
        by_id = {share["ids"][0] + i: x for share in shares for i, x in enumerate(share["singles"])}
        alike = [share for share in shares if bool(share["singles"]) == bool(self._singles)] or shares
        own = next((share for share in alike if tuple(share["ids"]) == self._ids), None)
        share = own or alike[first // count % len(alike)]
        is_new = share["arguments"] != self._arguments
        outcomes, spares = [], list(by_id.values())
        for number, tracker in enumerate(self._singles if spares else (), first):
            outcomes.append(tracker.restore(by_id.get(number) or spares[number % len(spares)], cache, is_new))
        if share["ids"][1] == count:
            outcomes.append(self._batch.restore(share["batch"], cache, is_new))
        else:
            outcomes.append(self._batch.restore_numbers(share["batch"], cache))
        is_whole = own is not None and self._is_transparent
        return Outcome.join([*outcomes, self._globals.compare(share["globals"]), Outcome(is_whole=is_whole)])


def cost_of(envs: Envs) -> int:
    """Returns about the microseconds that `save` takes, going by the state's size."""
    return max(envs.in_each_process(_cost))


def _tracker_of(env: BatchedEnv) -> _BatchTracker | None:
    return env.state_tracker if isinstance(env.state_tracker, _BatchTracker) else None


def _track(env: BatchedEnv) -> None:
    env.state_tracker = None if isinstance(env, ParallelEnv) else _BatchTracker(env)


def _save(env: BatchedEnv, only_first: bool) -> Share | None:
    tracker = None if only_first and env.first_env_id else _tracker_of(env)
    return tracker.save(only_first) if tracker else None


def _restore(env: BatchedEnv, shares: Sequence[Share]) -> Outcome:
    return tracker.restore(shares) if (tracker := _tracker_of(env)) and shares else Outcome()


def _restore_afresh(env: BatchedEnv, shares: Sequence[Share]) -> Outcome:
    if env.awaits_seeded_reset:  # the saved attributes may count on handles that the first reset makes
        seeds = env.seeds
        env.reset()
        env.seed(seeds)
    return _restore(env, shares)


def restore_again_here(env: BatchedEnv) -> None:
    """Undoes what has been done to this process's envs since the last `restore`, which it then forgets."""
    if (tracker := _tracker_of(env)) and tracker.restored:
        tracker.restore(tracker.restored)
        tracker.restored = ()


def _cost(env: BatchedEnv) -> int:
    return tracker.cost if (tracker := _tracker_of(env)) else 0


def single_envs(env: BatchedEnv) -> list[list[object]]:
    """Returns each env's layers, if the batch steps its envs one by one."""
    if isinstance(env, SerialEnv):
        return [layers_of(single) for single in env.envs]
    return env.games.layers() if isinstance(env, TeamEnv) and isinstance(env.games, Zoo) else []


def _package_behind(value: object) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0]
    has_own_module = isinstance(value, (type, *kinds.FUNCTIONS)) and hasattr(value, "__module__")
    return str((value if has_own_module else type(value)).__module__).partition(".")[0]


def _keeps_no_state(package: str) -> bool:
    is_pythons = package in sys.stdlib_module_names and "ctypes" not in package
    return is_pythons or package in kinds.PLAIN_PACKAGES or not kinds.is_library(package)


def _code_of(callback: object) -> object:
    """A setting's `Call` or a `partial` stands for the code inside it."""
    if isinstance(callback, functools.partial):
        return callback.func
    return vars(callback)["code"] if type(callback).__module__ == "paceline.envs.calls" else callback
